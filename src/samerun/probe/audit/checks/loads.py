"""A load of weights that matched almost nothing, and loaded weights that are overwritten before they are used."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from samerun.callsite import Site, user_site
from samerun.findings import Kind
from samerun.frameworks.audit import Array
from samerun.frameworks.protocols import Module
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import listed
from samerun.record.audit import Mistake, Subject

_SAMPLED_VALUES = 128
_ALMOST_NOTHING = 0.1
_SIMILAR = 0.6
"""A cosine. Casting, pruning and added noise stay above it, and a new initialisation falls far below."""


@dataclass
class _Load:
    site: Site | None
    step: int
    failure: tuple[str, str] | None = None
    """The message and the fix."""
    unloaded: set[int] = field(default_factory=set)
    samples: dict[str, tuple[Any, Array]] = field(default_factory=dict)
    """Each loaded matrix, and some of its values."""


def _size(value: object) -> int:
    shape = getattr(value, "shape", None)
    return math.prod(shape) if isinstance(shape, tuple | list) else 0


def _renaming(missing: Sequence[str], unused: Sequence[str]) -> str | None:
    """A fix, if the names differ by a prefix."""
    for ours in missing[:64]:
        for theirs in unused:
            if ours.endswith(f".{theirs}"):
                return f"put {ours.removesuffix(theirs)!r} before the keys, or load them into that submodule"
            if theirs.endswith(f".{ours}"):
                return f"take {theirs.removesuffix(ours)!r} off the keys"
    return None


def _is_similar(before: Array, after: Array | None) -> bool:
    if after is None or before.shape != after.shape or not before.any():
        return True
    return bool(before @ after > _SIMILAR * numpy.linalg.norm(before) * numpy.linalg.norm(after))


class FailedLoads(Check):
    """A load is judged when its module is next used, since a script may try again with other keys."""

    @override
    def begin(self) -> None:
        self._pending: ByIdentity[_Load] = ByIdentity()
        self._has_pending = False

    @override
    def weights_loaded(self, module: Module, state: Mapping[str, Any], missing: Sequence[str]) -> None:
        audit = self.audit
        own = {name: each for name, each in module.named_parameters() if audit.fingerprint.has_shape(each)}
        if not own:
            return
        audit.examined(Subject.LOAD)
        absent = set(missing)
        loaded = {name: each for name, each in own.items() if name not in absent}
        weights = set(map(id, own.values()))
        load, size = _Load(user_site(), audit.step), sum(map(_size, loaded.values()))
        share = size / max(1, sum(map(_size, own.values())))
        # An adapter fills little of its model, and a backbone uses little of its checkpoint. Neither is both.
        if offered := sum(map(_size, state.values())):
            share = max(share, size / offered)
        unused = [str(key) for key in state if key not in loaded]
        renaming = _renaming(missing, unused) if share < 0.5 else None
        if missing and (share < _ALMOST_NOTHING or renaming):
            held = f"has {listed(unused)}" if unused else "has nothing else"
            message = (
                f"This load filled {len(loaded)} of the {len(own)} weights of {type(module).__name__}. The model wants "
                f"{listed(list(missing))}, and the state {held}."
            )
            load.failure = message, renaming or "make the keys match, and check what the load returns"
            load.unloaded = weights
        for name, weight in loaded.items():
            if len(weight.shape) > 1 and (values := audit.adapter.array(weight, _SAMPLED_VALUES)) is not None:
                load.samples[name] = weight, values
        if load.failure is None:
            self._supersede(weights)
        self._pending.put(module, load)
        self._has_pending = True

    def _supersede(self, weights: set[int]) -> None:
        """A later load into a part of a model, or into the whole that holds it, stands in for an earlier one."""
        for module, earlier in self._pending.items():
            earlier.samples = {name: each for name, each in earlier.samples.items() if id(each[0]) not in weights}
            if not earlier.unloaded.isdisjoint(weights):
                self._pending.drop(module)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if not self._has_pending or self.calls.current is None:
            return
        pending = self._pending.items()
        self._has_pending = bool(pending)
        in_use = set(map(id, self.audit.models.members(self.audit.models.root(module))))
        for loaded, load in pending:
            if id(loaded) in in_use:
                self._pending.drop(loaded)
                self._judge(load)

    def _judge(self, load: _Load) -> None:
        array = self.audit.adapter.array
        lost = [
            name
            for name, (weight, first) in load.samples.items()
            if not _is_similar(first, array(weight, _SAMPLED_VALUES))
        ]
        if load.failure is not None:
            message, fix = load.failure
        elif 2 * len(lost) > len(load.samples):
            message = (
                f"{len(lost)} of the {len(load.samples)} weight matrices that were loaded here held other values when "
                f"the model was next called: {listed(lost)}."
            )
            fix = "initialise the model before the load, or initialise only its new layers"
        else:
            return
        self.audit.report(Mistake(Kind.FAILED_LOAD, None, load.site, message, fix, load.step))
