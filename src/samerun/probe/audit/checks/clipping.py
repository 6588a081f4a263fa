"""Gradients that are clipped before they are complete, or while a gradient scaler's factor is still in them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from typing import Any

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake
from samerun.wording import counted

_MOST_CLIPS = 256
_NO_LIMIT = 1e6
"""A script that only wants the norm passes a limit such as infinity."""


class _Fault(Enum):
    """Each with what is wrong, and the fix."""

    EARLY = (
        "this call found no new gradients, and those of the later backward pass went unclipped",
        "clip between the last backward pass and the update",
    )
    NO_WEIGHTS = (
        "this call was given no weights, as by a generator that is used up, so nothing was clipped",
        "pass model.parameters() anew to each call",
    )
    PARTIAL = (
        "this call shrank a partial sum, to which a later backward pass added",
        "clip once for each update, after its last backward pass",
    )
    SCALED = (
        "this call clipped gradients that the scaler had not yet unscaled, so the true limit was smaller by its factor",
        "call scaler.unscale_(optimizer) before clipping",
    )


@dataclass
class _Clip:
    site: Site | None
    weights: set[int]
    passes: int
    """How many backward passes had ended."""
    witness: Tensor | None
    """A weight with a gradient."""
    digest: int
    """Of that gradient, after the call."""
    scaled: bool
    shrank: bool = False
    added_to: bool = False


class Clipping(Check):
    @override
    def begin(self) -> None:
        self._clips: list[_Clip] = []
        self._passes_at_update: ByIdentity[int] = ByIdentity()
        self._running: _Clip | None = None
        self._scale = 1.0
        self._witness: Tensor | None = None
        self._as_computed = 0
        """The digest of the witness's gradient, as the latest backward pass left it."""
        self._updates: Counter[Site | None] = Counter()
        self._faults: dict[tuple[Site | None, _Fault], list[int]] = {}

    def _gradient_digest(self, weight: Tensor | None) -> int:
        return self.audit.digest(None if weight is None else self.audit.state.gradient(weight))

    @override
    def scaling(self, scaler: Any, losses: object) -> None:
        self._scale = self.audit.adapter.loss_scale(scaler)

    @override
    def backward_begins(self, losses: object) -> None:
        for clip in self._clips:
            if clip.shrank and clip.passes == self.audit.passes:
                clip.added_to = self._gradient_digest(clip.witness) == clip.digest

    @override
    def backward_ended(self) -> None:
        self._as_computed = self._gradient_digest(self._witness)

    @override
    def clip_begins(self, weights: list[Tensor], limit: object) -> None:
        self._running = None
        if not isinstance(limit, int | float) or not limit < _NO_LIMIT:
            return
        audit = self.audit
        by_size = sorted(weights, key=lambda weight: math.prod(weight.shape))
        witness = next(filter(audit.has_gradient, by_size), None)
        before = self._gradient_digest(witness)
        allows_for_scale = limit >= max(100, self._scale / 100)
        is_as_computed = witness is not None and witness is self._witness and before == self._as_computed
        scaled = self._scale > 1 and is_as_computed and not allows_for_scale
        self._witness = witness
        self._running = _Clip(user_site(), set(map(id, weights)), audit.passes, witness, before, scaled)

    @override
    def clip_ended(self) -> None:
        if (clip := self._running) is not None:
            after = self._gradient_digest(clip.witness)
            clip.digest, clip.shrank = after, after != clip.digest
            self._clips = [*self._clips[-_MOST_CLIPS:], clip]

    def _fault(self, clips: list[_Clip], passes_before: int) -> tuple[_Clip, _Fault | None]:
        useful = [clip for clip in clips if clip.witness is not None and clip.passes > passes_before]
        if not useful:
            if not clips[-1].weights:
                return clips[-1], _Fault.NO_WEIGHTS
            return clips[-1], _Fault.EARLY if clips[-1].passes < self.audit.passes else None
        for clip in useful:
            if clip.scaled:
                return clip, _Fault.SCALED
            if clip.added_to and any(other is not clip and other.site == clip.site for other in useful):
                return clip, _Fault.PARTIAL
        return useful[-1], _Fault.PARTIAL if all(clip.added_to for clip in useful) else None

    @override
    def update_ended(self, update: Update) -> None:
        audit, optimizer = self.audit, update.optimizer
        passes_before, self._scale = self._passes_at_update.get(optimizer) or 0, 1.0
        self._passes_at_update.put(optimizer, audit.passes)
        own = set(map(id, audit.state.optimized(optimizer))) if self._clips else set()
        clips = [clip for clip in self._clips if not clip.weights or not own.isdisjoint(clip.weights)]
        if not clips:
            return
        self._clips = [clip for clip in self._clips if clip.weights and own.isdisjoint(clip.weights)]
        clip, fault = self._fault(clips, passes_before)
        self._updates[clip.site] += 1
        if fault is not None:
            self._faults.setdefault((clip.site, fault), []).append(audit.step)

    @override
    def run_ended(self) -> None:
        reported = set()
        for (site, fault), steps in self._faults.items():
            # A limit that is seldom reached shrinks few partial sums.
            often = ENOUGH if fault is _Fault.PARTIAL else max(ENOUGH, self._updates[site] / 2)
            if len(steps) >= often and site not in reported:
                reported.add(site)
                what, fix = fault.value
                message = f"In {len(steps)} of {counted(self._updates[site], 'update')}, {what}."
                self.audit.report(Mistake(Kind.WRONG_GRADIENT, Stage.UPDATE, site, message, fix, steps[0]))
