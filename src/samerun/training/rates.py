"""Each parameter's rate and decay, and how the rates change over the run."""

from __future__ import annotations

import bisect
import fnmatch
import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from samerun.errors import ConfigError
from samerun.frameworks.backend import Group, Rule
from samerun.frameworks.protocols import Tensor
from samerun.training.settings import GroupSettings, OptimizerSettings

_STEP = operator.itemgetter(0)


@dataclass(frozen=True)
class Schedule:
    shape: str
    warmup: int
    steps: int
    milestones: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, settings: OptimizerSettings, steps: int) -> Schedule:
        warmup = math.ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup)
        return cls(settings.schedule, warmup, steps, tuple(sorted(settings.milestones or (), key=_STEP)))

    def factor(self, step: int) -> float:
        passed = bisect.bisect_right(self.milestones, step, key=_STEP)
        return self._curve(step) * (self.milestones[passed - 1][1] if passed else 1)

    def _curve(self, step: int) -> float:
        """The schedule's factor on the rate. It is never 0: a first or last step at rate 0 would be wasted."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.shape == "constant":
            return 1.0
        done = (step - self.warmup) / (self.steps - self.warmup)
        return 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2


def rule(settings: OptimizerSettings) -> Rule:
    return Rule(settings.name, settings.betas, settings.eps, settings.momentum or 0.0, settings.rho)


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2].split("_")


def groups(settings: OptimizerSettings, parameters: Mapping[str, Tensor], in_norms: Collection[int]) -> list[Group]:
    """`in_norms` holds the ids of the parameters of normalisation layers."""
    members: dict[tuple[float, float], dict[str, Tensor]] = {}
    unused = list(settings.groups)
    for name, parameter in parameters.items():
        matching = (group for group in settings.groups if fnmatch.fnmatchcase(name, group.match))
        group = next(matching, GroupSettings(match="*"))
        if group in unused:
            unused.remove(group)
        lr = settings.lr if group.lr is None else group.lr
        decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
        exempt = len(parameter.shape) < 2 or _is_bias(name) or id(parameter) in in_norms
        members.setdefault((lr, 0.0 if exempt else decay or 0.0), {})[name] = parameter
    if unused:
        names = list(parameters)
        raise ConfigError(
            f"optimizer.groups: no parameter is left that matches {unused[0].match!r}. "
            f"The names run from {names[0]} to {names[-1]}, and * stands for any text."
        )
    return [Group(named, lr, decay) for (lr, decay), named in members.items()]
