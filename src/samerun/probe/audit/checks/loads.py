"""A load of weights that matched almost nothing, and loaded weights that are overwritten before they are used."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samerun.callsite import Site, user_site
from samerun.findings import Kind
from samerun.frameworks.audit import Array
from samerun.frameworks.protocols import Module
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH, is_similar, listed
from samerun.record.audit import Mistake, Subject

_SAMPLED_VALUES = 128
_ALMOST_NOTHING = 0.1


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


class FailedLoads(Check):
    """A load is judged when its module is next used, since a script may try again with other keys."""

    @override
    def begin(self) -> None:
        self._pending: ByIdentity[_Load] = ByIdentity()
        self._has_pending = False
        self._takes: ByIdentity[int] = ByIdentity()
        self._taken: ByIdentity[tuple[int, int]] = ByIdentity()
        """The tensors of the state dicts that the script took before training: the module's id, and their digest."""

    @override
    def state_taken(self, module: Module, state: Mapping[str, Any]) -> None:
        # A script may take the state dict once for each of its keys.
        if not self.audit.step and self._takes.put(module, (self._takes.get(module) or 0) + 1) <= ENOUGH:
            for tensor in self.audit.tensors(state):
                self._taken.put(tensor, (id(module), self.audit.digest(tensor)))

    def _is_own_state(self, module: Module, state: Mapping[str, Any]) -> bool:
        """A script may merge the checkpoint's matching keys into the model's own state dict, and load that."""
        tensors = self.audit.tensors(state)
        is_taken = bool(tensors) and all(map(self._taken.get, tensors))
        return is_taken and all(self._taken.get(each) == (id(module), self.audit.digest(each)) for each in tensors)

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
        elif not missing and self._is_own_state(module, state):
            message = (
                f"This load changed nothing: each of its {len(state)} tensors came from the state dict of this very "
                f"{type(module).__name__}."
            )
            load.failure = message, "compare the checkpoint's keys with the model's before you filter by them"
            load.unloaded = weights
        # A trained model may get its best weights back, and then start anew for the next fold.
        is_trained = any(each.model.reference() is audit.models.root(module) for each in self.calls.training())
        for name, weight in () if is_trained else loaded.items():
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
            if not is_similar(first, array(weight, _SAMPLED_VALUES))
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
