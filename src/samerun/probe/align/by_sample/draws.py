"""Change a script's random numbers: to the same ones for every sample, or to others than its seeds give."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, ClassVar

import numpy
import xxhash

from samerun.callsite import Site, user_site
from samerun.frameworks import align
from samerun.frameworks.align import Draw, Observer, Op
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module
from samerun.patching import override
from samerun.probe.core.events import Listener
from samerun.probe.core.tracker import Tracker
from samerun.record.align.sketches import Array


class SkippedDraws(Listener):
    """Makes each draw of real numbers twice, and keeps the second. So whatever is drawn changes, under any seed.

    Also the `Observer` of the ops.
    """

    SEES_INFERENCE_MODE: ClassVar[bool] = True

    def active(self) -> bool:
        return True  # Paddle's initializers run as samerun's own work

    def fetch(self, run: Callable[[], Any]) -> Any:
        return run()

    def op(self, op: Op) -> Any:
        if (op.draw is not None and op.draw.kind in ("normal", "uniform")) or "truncated_gaussian" in op.name:
            op.run()
        return op.run()

    @override
    def module_built(self, module: Module) -> None:
        numpy.random.random()  # a layer may take its initial values from numpy's global generator


class SharedDraws:
    """Gives every sample the same random numbers at some lines, so that they do not depend on how the batch is split.

    It is an `Observer` of the ops, in front of another one if there is one.
    """

    SEES_INFERENCE_MODE: ClassVar[bool] = True

    def __init__(self, tracker: Tracker, sites: Collection[Site], inner: Observer | None) -> None:
        self._tracker, self._sites, self._inner = tracker, sites, inner
        self._adapter = align.adapter(tracker.framework.name)
        self._drawn: set[int] = set()
        """Digests of the draws that were replaced in forward passes."""

    def active(self) -> bool:
        return not own_work.active

    def fetch(self, run: Callable[[], Any]) -> Any:
        return run() if self._inner is None else self._inner.fetch(run)

    def op(self, op: Op) -> Any:
        if op.draw is not None and (site := user_site()) is not None and site in self._sites:
            op = op._replace(run=self._sharing(op.run, op.draw, site), draw=None)
        if self._inner is not None and self._inner.active():
            return self._inner.op(op)
        with own_work():
            return op.run()

    def _sharing(self, run: Callable[[], Any], draw: Draw, site: Site) -> Callable[[], Any]:
        def share() -> Any:
            result = run()
            with self._tracker.session.guarded():
                if self._may_replace(result) and (values := self._values(draw, site, tuple(result.shape))) is not None:
                    self._adapter.write(result, numpy.broadcast_to(values, tuple(result.shape)))
            return result

        return share

    def _may_replace(self, drawn: Any) -> bool:
        """A recomputation that draws other numbers than the forward pass did keeps them, so that the fault shows."""
        digest = xxhash.xxh3_64_intdigest(numpy.asarray(self._adapter.read(drawn)).tobytes())
        if not running.backward:
            self._drawn.add(digest)
        return digest in self._drawn

    def _number(self, value: Any) -> Any:
        return self._adapter.read(value) if self._tracker.framework.fingerprint.is_tensor(value) else value

    def _values(self, draw: Draw, site: Site, shape: tuple[int, ...]) -> Array | None:
        """They vary along the last axis alone, unless that is the batch's, and from step to step."""
        first, second = self._number(draw.first), self._number(draw.second)
        generator = numpy.random.default_rng([site.line, self._tracker.steps])
        size = shape[-1] if len(shape) > 1 else ()
        if draw.kind == "normal":
            return numpy.asarray(first + second * generator.standard_normal(size))
        if draw.kind == "uniform":
            return numpy.asarray(first + (second - first) * generator.random(size))
        if draw.kind == "coin":
            return numpy.asarray(generator.random(size) < first)
        return numpy.asarray(generator.integers(first, second, size)) if draw.kind == "integers" else None
