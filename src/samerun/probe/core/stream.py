"""The file that one process writes its steps to, and their comparison with an earlier run's."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from samerun.frameworks.protocols import State
from samerun.probe.core import lineage
from samerun.probe.session import Session
from samerun.record.events import Training
from samerun.record.resume import ResumePlan, update_difference
from samerun.record.secrets import recorded_variables
from samerun.record.steps import Step, StreamWriter, read_steps, stream_path

_LIBRARIES = ("numpy", "transformers", "accelerate", "lightning", "pandas", "tokenizers", "datasets", "torchvision")


class Stream:
    def __init__(self, session: Session, state: State) -> None:
        self.writer: StreamWriter | None = None
        """None until this process turns out to train."""
        self._session, self._state = session, state
        self._resume = session.plan.command if isinstance(session.plan.command, ResumePlan) else None
        self._expected: Iterator[Step] | None = None

    def open(self) -> StreamWriter:
        session = self._session
        if self.writer is None:
            self.writer = StreamWriter(session.folder, lineage.role(self._state.rank()))
            session.stream = self.writer.name
            # Real training may be recorded by a samerun on each host. A diagnosis must see all ranks.
            size = self._state.world_size() if session.plan.is_rerun else 1
            is_worker = bool(lineage.worker_number())
            session.report(
                Training(os.getpid(), session.stream, self._environment(), is_worker, session.is_elsewhere, size)
            )
            if session.plan.against is not None:
                path = stream_path(Path(session.plan.against), session.stream)
                start = self._resume.against_from if self._resume else 0
                self._expected = itertools.islice(read_steps(path) if path.exists() else (), start, None)
        return self.writer

    def write(self, step: Step) -> None:
        """Halts the run if the plan names an earlier run, and the step differs from that one's."""
        session = self._session
        self.open().write(step)
        session.exit_if_orphaned()
        if self._expected is not None:
            expected = next(self._expected, None)
            difference = update_difference if self._resume else Step.first_difference
            if expected is None or difference(step, expected) is not None:
                session.halt(differed=True)

    def _environment(self) -> dict[str, str]:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        return {
            "Python": sys.version.split()[0],
            **{name: str(version) for name, version in versions.items() if version},
            **self._state.environment(),
            **recorded_variables(os.environ),
        }
