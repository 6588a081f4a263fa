"""Report what each loader worker reads and draws. `diagnose/audit/workers.py` compares the processes."""

from __future__ import annotations

import itertools
import random
import threading
from collections import Counter

import numpy

from samerun.frameworks import hashing, nesting
from samerun.frameworks.audit import Array, Fetch
from samerun.generators import global_generator
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Check, dataset_name
from samerun.probe.core import variables
from samerun.probe.core.generators import private_generators
from samerun.record.audit import FirstDraws, StreamRows, Subject

_MOST_BATCHES = 100
"""Of one worker."""


class FetchReports(Check):
    @override
    def begin(self) -> None:
        self._fetches: Counter[int] = Counter()
        self._before: dict[str, str] | None = None

    @override
    def forked(self) -> None:
        self.begin()

    def _generator_marks(self, fetch: Fetch) -> dict[str, str]:
        """The state of each generator that the data set may draw from, by the generator's name."""
        framework = self.audit.tracker.framework
        found = {"Python's random": global_generator(random), "numpy.random": global_generator(numpy.random)}
        # Paddle reads in a thread, while the model draws from the same generator.
        if threading.current_thread() is threading.main_thread():
            found[f"{framework.name}'s global generator"] = framework.generators.global_generator()
        held = itertools.chain(variables.walk_from("dataset", fetch.dataset), variables.walk_globals())
        found.update(private_generators(held, [framework]))
        return {name: access.mark(access.read()) for name, access in found.items()}

    @override
    def reading_batch(self, fetch: Fetch) -> None:
        self._fetches[id(fetch.dataset)] += 1
        # A stream's readers may rightly draw alike, to agree on an order that they then share out. Workers do so before
        # their first batch, and ranks may go on doing so.
        has_peers = fetch.worker is not None or (self.audit.state.rank() is not None and not fetch.is_stream)
        if has_peers and self._fetches[id(fetch.dataset)] == (2 if fetch.is_stream else 1):
            self._before = self._generator_marks(fetch)

    def _tables(self, batch: object) -> list[Array]:
        is_tensor = self.audit.fingerprint.is_tensor
        parts = nesting.find(batch, lambda each: is_tensor(each) or isinstance(each, numpy.ndarray))
        return rows.tables([self.audit.adapter.array(each) if is_tensor(each) else each for each in parts])

    def _report_draws(self, fetch: Fetch, before: dict[str, str], samples: object) -> None:
        rank, worker = self.audit.state.rank(), None if fetch.worker is None else fetch.worker.number
        dataset, digest = dataset_name(fetch.dataset), hashing.plain_digest(samples) >> 1
        for name, last in self._generator_marks(fetch).items():
            # A data set may make its generator only as it reads its first sample.
            if last != (first := before.get(name, "")):
                self.audit.session.report(
                    FirstDraws(dataset, rank, worker, digest, name, first + last, fetch.is_stream)
                )

    @override
    def batch_read(self, fetch: Fetch, batch: object) -> None:
        audit, worker, before, self._before = self.audit, fetch.worker, self._before, None
        samples = fetch.indices
        if worker is not None:
            audit.examined(Subject.WORKERS)
            is_compared = fetch.is_stream and self._fetches[id(fetch.dataset)] <= _MOST_BATCHES
            if is_compared and (found := self._tables(batch)):
                epoch = f"{audit.state.rank()}:{worker.base_seed}"
                samples = digests = [row >> 1 for row in rows.row_digests(found)]
                audit.session.report(
                    StreamRows(dataset_name(fetch.dataset), epoch, worker.number, digests, rows.is_varied(found[0]))
                )
        if before is not None:
            self._report_draws(fetch, before, samples)
