"""Carry with each non-finite tensor the op that its NaNs, and its infinities, go back to.

A value that is discarded takes its origin with it, so only those that reach the harm can be blamed.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.callsite import Site
from samerun.findings import Stage
from samerun.frameworks.protocols import Module, Place
from samerun.frameworks.watch import Call, Value
from samerun.record.watch import TensorStats

_FILLS = re.compile(r"fill|full|scalar_tensor|where|pad|setitem|set_value|index_put|scatter|assign|threshold")
"""Ops that write a constant, rather than compute with it."""
_MOST_CARRIERS = 32


@dataclass
class Origin:
    serial: int
    step: int
    stage: Stage
    place: Place
    result: TensorStats
    op: str | None = None
    operands: Sequence[TensorStats] = ()
    constants: Sequence[float] = ()
    made: bool = True
    learns: bool = False
    between_passes: bool = False
    """It was made after a backward pass, and before the next step's forward pass."""
    in_optimizer: bool = False
    hand_written: bool = False
    """The op ran in the backward pass, but is not autograd's gradient of a forward op."""
    forward_finite: bool = True
    untraced: bool = False
    """Code that cannot be traced wrote it in the forward pass."""
    in_batch: bool = False
    is_mask: bool = False
    """An infinite constant. The blame falls on the op that turns it into harm."""
    mask: Origin | None = None
    holder: str | None = None
    line: Site | None = None
    """For a value that no traced op made, the line at which a variable first held it."""
    carriers: dict[tuple[int, ...], Value] = field(default_factory=dict)
    """The first tensor of each shape that the value has reached."""

    @property
    def is_uninitialised(self) -> bool:
        """Uninitialised memory may hold NaN, but is nearly always overwritten before it is read."""
        return "empty" in (self.op or "")

    def was_overwritten(self, now: TensorStats) -> bool:
        """Whether uninitialised memory holds other values by now, as after a kernel that cannot be traced."""
        return self.is_uninitialised and now.shape == self.result.shape and now != self.result

    def reached(self, value: Value) -> None:
        if len(self.carriers) < _MOST_CARRIERS:
            self.carriers.setdefault(value.stats.shape, value._replace(memory=None))

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """The lowest is the likeliest cause."""
        return self.is_mask, self.is_uninitialised, self.serial


class FirstHeld(NamedTuple):
    """Where a non-finite value first stood in one of the script's variables."""

    site: Site
    module: Module | None
    """The module whose call was running."""
    computed: bool


class _Taint(NamedTuple):
    nan: Origin | None = None
    inf: Origin | None = None


def _is_logarithm(op: str | None) -> bool:
    return op is not None and op.endswith(".log")


def first(origins: Sequence[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.rank, default=None)


class Taints:
    def __init__(self, holder: Callable[[Value], str | None], line: Callable[[Value], FirstHeld | None]) -> None:
        """For a value that no traced op made: `holder` names the weight or buffer, and `line` finds who made it."""
        self.step, self.stage = 0, Stage.DATA
        self.in_optimizer = False
        self.latest: Origin | None = None
        """The origin of the NaN that an op has returned most recently."""
        self._holder, self._line = holder, line
        self._taints: dict[Hashable, _Taint] = {}
        self._latest_gradient: Origin | None = None
        self._serials = itertools.count()

    def begin(self, step: int) -> None:
        self.step, self.stage, self._latest_gradient = step, Stage.DATA, None

    def _new(self, call: Call, result: TensorStats) -> Origin:
        inputs = call.inputs if call.forward_inputs is None else call.forward_inputs
        stage = Stage.FORWARD if call.place.module is not None or call.learns else self.stage
        stage = stage if call.forward_inputs is None else Stage.BACKWARD
        operands = [value.stats for value in inputs]
        return Origin(
            next(self._serials), self.step, stage, call.place, result, call.op or None, operands, call.constants,
            learns=call.learns, between_passes=self.stage in (Stage.UPDATE, Stage.DATA),
            in_optimizer=self.in_optimizer and stage is Stage.UPDATE, forward_finite=call.forward_finite,
            hand_written=stage is Stage.BACKWARD and call.forward_inputs is None,
        )  # fmt: skip

    def _found(self, value: Value, reader: Call) -> Origin:
        """A value from before the trace, from numpy or another process, or from code that cannot be traced."""
        origin, stats = self._new(reader, value.stats), value.stats
        held = self._line(value)
        origin.made, origin.learns, origin.holder, origin.line = False, False, self._holder(value), held and held.site
        constant = origin.holder is not None and not stats.plus_inf
        origin.is_mask = not stats.nan and (constant or stats.is_additive_mask or stats.shape in ((), (1,)))
        if origin.holder is not None:
            origin.stage = Stage.UPDATE if origin.in_optimizer else Stage.FORWARD
        elif not value.gradient and (held.computed or held.module is not None if held else value.producer):
            origin.stage, origin.untraced, origin.op = Stage.FORWARD, True, value.producer or "untraced code"
            origin.place = origin.place._replace(module=held.module) if held else origin.place
            origin.is_mask = origin.is_mask and stats.zeros > 0
        elif origin.stage is Stage.FORWARD and (reader.place.module is None or held is not None):
            origin.stage = Stage.DATA
        return origin

    def _taint(self, value: Value, reader: Call) -> _Taint:
        known, stats = self._taints.get(value.memory, _Taint()), value.stats
        if not value.rewritten and any(each and each.was_overwritten(stats) for each in known):
            known = _Taint()
        if (stats.nan and known.nan is None) or (stats.infinite and known.inf is None):
            # Within a backward pass gradients are also packed and sent around unseen, as FSDP does.
            is_gradient = value.gradient or (self.stage is Stage.BACKWARD and self._holder(value) is None)
            unseen = (self._latest_gradient if is_gradient else None) or self._found(value, reader)
            known = self._taints[value.memory] = _Taint(known.nan or unseen, known.inf or unseen)
        return _Taint(known.nan if stats.nan else None, known.inf if stats.infinite else None)

    def origin(self, value: Value, place: Place) -> Origin | None:
        taint = self._taint(value, Call("", place, [value], []))
        origin = taint.nan or taint.inf
        if origin is not None:
            origin.reached(value)
        return origin

    def enter(self, value: Value, place: Place) -> None:
        """Note that a non-finite value is part of the batch."""
        for origin in filter(None, self._taint(value, Call("", place, [value], []))):
            if origin.place.module is None and not origin.learns and origin.holder is None:
                origin.is_mask = origin.is_mask and value.stats.is_additive_mask
                origin.stage, origin.in_batch, origin.carriers = Stage.DATA, True, {}
                origin.untraced = False
                origin.reached(value)

    def _parents(self, call: Call) -> dict[int, _Taint]:
        """The inputs whose non-finite values reach the outputs."""
        odd = {at: value for at, value in enumerate(call.inputs) if not value.stats.finite}
        odd = {at: value for at, value in odd.items() if value.gradient} or odd
        if len(odd) > 1 and call.without is not None:
            with contextlib.suppress(Exception):  # an op that refuses the stand-ins
                without, floor = call.without, call.without(odd)
                odd = {at: value for at, value in odd.items() if without(odd.keys() - {at}) > floor}
        return {at: self._taint(value, call) for at, value in odd.items()}

    @staticmethod
    def _overflows_anyway(call: Call) -> bool:
        odd = [at for at, value in enumerate(call.inputs) if not value.stats.finite]
        with contextlib.suppress(Exception):
            return call.without is not None and call.without(odd) > 0
        return False

    def _adds_infinities(self, call: Call, result: TensorStats) -> bool:
        """Whether an optimizer has computed more of them into a weight that holds a mask."""
        return (
            self.in_optimizer
            and self.stage is Stage.UPDATE
            and result.infinite > sum(value.stats.infinite for value in call.inputs)
        )

    def _infinity(self, call: Call, result: TensorStats, inherited: Origin | None) -> Origin:
        if inherited is not None and not inherited.is_mask:
            return inherited
        origin = self._new(call, result)
        if inherited is None:
            written = bool(call.constants) and bool(_FILLS.search(call.op))
            logged = _is_logarithm(call.op) and result.is_additive_mask and result.zeros > 0 and not call.learns
            origin.is_mask = (written or logged) and call.forward_inputs is None
        elif not (self._overflows_anyway(call) or self._adds_infinities(call, result)):
            if not result.plus_inf or any(value.stats.plus_inf for value in call.inputs):
                return inherited
            origin.is_mask, origin.mask = True, inherited.mask or inherited  # as in the loss of a forbidden class
        return origin

    def _not_a_number(self, call: Call, result: TensorStats, inherited: _Taint) -> Origin:
        if inherited.nan is not None:
            return inherited.nan
        if inherited.inf is not None and not inherited.inf.is_mask:
            return inherited.inf
        if inherited.inf is not None and _is_logarithm(inherited.inf.op) and call.op.endswith(("mul", "multiply")):
            inherited.inf.is_mask = False  # in p * log(p), the logarithm's -inf only looked like a mask
            return inherited.inf
        origin = self._new(call, result)
        if inherited.inf is not None and not self._overflows_anyway(call):
            origin.mask = inherited.inf.mask or inherited.inf
        return origin

    def ran(self, call: Call) -> None:
        parents = self._parents(call).values()
        inherited = _Taint(first([taint.nan for taint in parents]), first([taint.inf for taint in parents]))
        if call.shared and inherited == _Taint() and self._latest_gradient is not None:
            inherited = _Taint(self._latest_gradient, self._latest_gradient)
        for output in call.outputs:
            if (stats := output.stats).finite:
                continue
            nan = self._not_a_number(call, stats, inherited) if stats.nan else None
            inf = self._infinity(call, stats, inherited.inf) if stats.infinite else None
            before = self._taints.get(output.memory, _Taint())  # the op may have written only a part
            self._taints[output.memory] = _Taint(nan or before.nan, inf or before.inf)
            self.latest = nan or self.latest
            is_gradient = call.forward_inputs is not None or (
                self.stage is Stage.BACKWARD and call.place.module is None
            )
            if is_gradient and (origin := nan or inf) and not origin.is_uninitialised:
                self._latest_gradient = origin
            for origin in filter(None, (nan, inf)):
                if origin.stage is not Stage.UPDATE:
                    origin.reached(output)
