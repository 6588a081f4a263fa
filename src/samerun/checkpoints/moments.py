"""An optimizer's saved state, in one form whichever framework wrote it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy

from samerun.checkpoints import optimizers, powers
from samerun.checkpoints.stored import Shape, Stored

Slots = Mapping[str, Stored]

POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTER = "master_weight"
PADDLE_SCHEDULER = "LR_Scheduler"
SETTINGS = "settings"
"""The key of the settings, in an optimizer state whose other keys are `<parameter>/<slot>`."""
_COUNTERS = (*POWERS, "step", "mu_product", "momentum_decay_pow", "beta1_pow", "beta2_pow", "rho", "eta", "mu")


class Keys(enum.Enum):
    POSITION = enum.auto()
    """torch: the place of a parameter in its group."""
    INTERNAL = enum.auto()
    """Paddle: `linear_0.w_0`."""
    NAME = enum.auto()
    """`fc.weight`."""


@dataclass(frozen=True)
class Group:
    members: tuple[str, ...]
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class OptimizerState:
    framework: str
    family: str | None
    keys: Keys
    slots: Mapping[str, Slots]
    groups: tuple[Group, ...] = ()
    """torch's parameter groups."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings of the first parameter group."""
    step: int | None = None
    scheduler: Mapping[str, Any] | None = None
    odd: Mapping[str, Any] = field(default_factory=dict)
    """What torch's state holds besides dense tensors and numbers, such as L-BFGS's lists, value by value."""

    @property
    def variant(self) -> str | None:
        """`adam` or `adamw`, where the file tells them apart."""
        if self.settings.get("name") in ("adam", "adamw"):
            return str(self.settings["name"])
        if self.family == "adam" and "decoupled_weight_decay" in self.settings and "amsgrad" in self.settings:
            return "adamw" if self.settings["decoupled_weight_decay"] else "adam"
        return None

    def shape_of(self, key: str) -> Shape | None:
        """The shape of the parameter with this key, if its slots show it."""
        shapes = (tensor.shape for slot, tensor in self.slots.get(key, {}).items() if slot not in _COUNTERS)
        return None if self.family in ("adafactor", "lbfgs") else next(shapes, None)


def is_counter(slot: str) -> bool:
    return slot in _COUNTERS


def number(value: Any) -> float | None:
    """A number, or the one in a tensor."""
    if isinstance(value, Stored) and value.count == 1 and not value.dtype.startswith("complex"):
        return float(value.read().reshape(()))
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def count(value: Any) -> int | None:
    found = number(value)
    return int(found) if found is not None and 0 <= found < 2**53 and found == math.floor(found) else None


def powers_in(slots: Slots) -> list[float]:
    return [value for slot in POWERS if (value := number(slots.get(slot))) is not None]


def smallest_powers(slots: Mapping[str, Slots]) -> list[float]:
    """The beta powers of the parameter that was updated most often."""
    return min(filter(None, map(powers_in, slots.values())), key=lambda values: values[::-1], default=[])


def _step(slots: Mapping[str, Slots]) -> int | None:
    counts = [steps for each in slots.values() if (steps := count(each.get("step"))) is not None]
    return max(counts) if counts else powers.steps_from(smallest_powers(slots))


def _as_tensor(value: float) -> Stored:
    """In float32, as torch has its counters, unless that would round the value."""
    single = numpy.array(value, numpy.float32)
    return Stored.of(single if single.item() == value else numpy.array(value, numpy.float64))


def _tensors(slots: Any) -> dict[str, Stored]:
    """Older torch keeps the step as a plain number."""
    pairs = slots.items() if isinstance(slots, Mapping) else ()
    return {
        str(slot): value if isinstance(value, Stored) else _as_tensor(value)
        for slot, value in pairs
        if isinstance(value, Stored) or (isinstance(value, int | float) and not abs(value) > 1e38)
    }


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key!s:.200}", member)
    elif value is not None:
        yield name, value


def _odd(tree: Mapping[Any, Any], states: Mapping[str, Any]) -> dict[str, Any]:
    positions = dict.fromkeys(str(position) for group in tree["param_groups"] for position in group["params"])
    odd: dict[str, Any] = {}
    for index, position in enumerate(positions):
        state = states.get(position)
        usual = _tensors(state)
        rest = {slot: v for slot, v in state.items() if str(slot) not in usual} if isinstance(state, Mapping) else state
        odd.update(_leaves(f"parameter {index}", rest))
    return odd


def _states(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """torch's state by its keys as text, since torch.distributed.checkpoint turns positions into text."""
    return {str(key): state for key, state in tree["state"].items()}


def unclaimed(tree: Mapping[Any, Any], state: OptimizerState) -> dict[Any, Any]:
    """The members of an optimizer's node that `state` does not stand for, such as a wrapper's own tensors."""
    if optimizers.is_torch_state(tree):
        listed = {str(position) for group in tree["param_groups"] for position in group["params"]}
        stray = {key: held for key, held in _states(tree).items() if key not in listed}
        return {key: value for key, value in tree.items() if key != "param_groups"} | {"state": stray}
    if state.keys is Keys.NAME:
        return {}
    return {
        key: value
        for key, value in tree.items()
        if key != "master_weights" and not (isinstance(value, Stored) and optimizers.paddle_key(key))
    }


def _from_torch(tree: Mapping[Any, Any]) -> OptimizerState:
    named = all("param_names" in group for group in tree["param_groups"])
    states = _states(tree)
    groups, slots = [], {}
    for group in tree["param_groups"]:
        members: list[str] = []
        for index, position in enumerate(group["params"]):
            members.append(str(group["param_names"][index] if named else position))
            if held := _tensors(states.get(str(position))):
                slots[members[-1]] = held
        settings = {str(key): value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append(Group(tuple(members), settings))
    # FSDP writes names in place of positions.
    named = named or any(isinstance(key, str) for group in tree["param_groups"] for key in group["params"])
    keys, first = Keys.NAME if named else Keys.POSITION, groups[0].settings if groups else {}
    family = optimizers.family_of(tree)
    return OptimizerState("torch", family, keys, slots, tuple(groups), first, _step(slots), odd=_odd(tree, states))


def _from_paddle(tree: Mapping[Any, Any]) -> OptimizerState:
    slots: dict[str, dict[str, Stored]] = {}
    for key, value in tree.items():
        if isinstance(value, Stored) and (parsed := optimizers.paddle_key(key)):
            slots.setdefault(parsed.parameter, {})[parsed.slot] = value
    for parameter, master in _tensors(tree.get("master_weights")).items():
        slots.setdefault(parameter, {})[MASTER] = master
    scheduler = found if isinstance(found := tree.get(PADDLE_SCHEDULER), Mapping) else None
    family = optimizers.family_of(tree)
    return OptimizerState("paddle", family, Keys.INTERNAL, slots, step=_step(slots), scheduler=scheduler)


def _from_names(tree: Mapping[Any, Any], framework: str | None) -> OptimizerState | None:
    slots: dict[str, dict[str, Stored]] = {}
    for key, value in tree.items():
        if isinstance(key, str) and "/" in key and isinstance(value, Stored):
            parameter, _, slot = key.rpartition("/")
            slots.setdefault(parameter, {})[slot] = value
        elif key != SETTINGS or not isinstance(value, Mapping):
            return None
    settings, held = tree.get(SETTINGS, {}), {slot for each in slots.values() for slot in each}
    for writer in ("torch", "paddle"):
        if family := optimizers.family_of_slots(held, writer):
            return OptimizerState(writer, family, Keys.NAME, slots, settings=settings, step=_step(slots))
    if framework and not slots and settings.get("name") == "sgd":
        return OptimizerState(framework, "sgd", Keys.NAME, {}, settings=settings)
    return None


def recognise(tree: Mapping[Any, Any], framework: str | None, *, expected: bool) -> OptimizerState | None:
    """The optimizer state that a node holds, if any.

    `expected` says that the node's name promises an optimizer. Without it, the empty state of Paddle's SGD is missed.
    """
    if optimizers.is_torch_state(tree):
        return _from_torch(tree)
    if named := _from_names(tree, framework):
        return named
    tensors = [key for key, value in tree.items() if isinstance(value, Stored)]
    if 2 * sum(optimizers.paddle_key(key) is not None for key in tensors) > len(tensors):
        return _from_paddle(tree)
    if framework == "paddle" and (expected or PADDLE_SCHEDULER in tree):
        return _from_paddle(tree) if set(tree) <= {PADDLE_SCHEDULER, "master_weights"} else None
    return None
