"""Training that goes on in eval mode, because nothing switched the model back after an evaluation."""

from __future__ import annotations

from dataclasses import dataclass, field

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Module
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Caller, Check, Model
from samerun.probe.audit.context import ENOUGH
from samerun.record.audit import Mistake
from samerun.wording import counted, enumerated


@dataclass
class _Switch:
    """A call of `eval()`."""

    site: Site | None
    first_caller: Caller | None = None
    """Whoever called the model next. If that one trains, the mode was set for the training."""
    is_repeated: bool = False
    """It was called again before any `train()`, as each of a series of validations does."""


@dataclass
class _Modes:
    updates: int = 0
    callers: dict[Caller, _Switch | None] = field(default_factory=dict)
    """Those since the model's last update."""
    trained_in_training_mode: bool = False
    steps: list[int] = field(default_factory=list)
    """Those whose training calls were all made in the mode that an evaluation had set."""
    switch: _Switch | None = None
    layers: set[str] = field(default_factory=set)
    """What the mode switches off."""


class TrainingInEvalMode(Check):
    @override
    def begin(self) -> None:
        self._switches: ByIdentity[_Switch] = ByIdentity()
        self._models: dict[Model, _Modes] = {}
        self._draws: dict[Caller, bool] = {}
        self._position = ""

    @override
    def mode_set(self, module: Module, training: bool) -> None:
        if training:
            self._switches.drop(module)
        elif (switch := self._switches.get(module)) is not None:
            switch.is_repeated = True
        else:
            self._switches.put(module, _Switch(user_site()))

    def _generator_position(self) -> str:
        generator = self.audit.tracker.framework.generators.global_generator()
        return generator.mark(generator.read())

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is None:
            return
        modes = self._models.setdefault(caller.model, _Modes())
        switch = self._switches.get(module) or self._switches.get(caller.model.reference())
        if switch is not None and switch.first_caller is None:
            switch.first_caller = caller
        modes.callers[caller] = switch
        if caller.calls == 1:
            self._position = self._generator_position()

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        if (caller := self.calls.current) is None or caller.calls != 1:
            return
        adapter, layers = self.audit.adapter, self._models[caller.model].layers
        self._draws[caller] = self._generator_position() != self._position
        for member in self.audit.models.members(module) if caller.with_gradients and not caller.training_mode else ():
            if not member.training and adapter.drops(member):
                layers.add("dropout")
            if not member.training and adapter.running_mean(member) is not None:
                layers.add("batch statistics")

    @override
    def step_ended(self) -> None:
        for model, modes in self._models.items():
            if model.updates == modes.updates:
                continue
            training = {caller: switch for caller, switch in modes.callers.items() if caller.trains}
            modes.updates, modes.callers = model.updates, {}
            if any(caller.training_mode for caller in training):
                modes.trained_in_training_mode = True
                continue
            for switch in filter(None, training.values()):
                if switch.first_caller is not None and not switch.first_caller.trains:
                    modes.switch = modes.switch or switch
                    modes.steps.append(self.audit.step - 1)
                    break

    @override
    def run_ended(self) -> None:
        found = [(model, modes) for model, modes in self._models.items() if len(modes.steps) >= ENOUGH]
        sites = set()
        for model, modes in found:
            drawing = {each.training_mode for each, draws in self._draws.items() if draws and each.model is model}
            if drawing == {True}:  # as by a dropout that is a function, and no layer
                modes.layers.add("dropout")
            if not modes.layers or (switch := modes.switch) is None or switch.site in sites:
                continue
            sites.add(switch.site)
            message = (
                f"{model.name} was switched to eval mode here for an evaluation, and then trained in that mode for "
                f"{counted(len(modes.steps), 'step')}, without {enumerated(sorted(modes.layers))}."
            )
            always_so = not modes.trained_in_training_mode and not switch.is_repeated
            fix = "call train() on the model after the evaluation"
            self.audit.report(
                Mistake(Kind.WRONG_MODE, Stage.FORWARD, switch.site, message, fix, modes.steps[0], None, always_so)
            )
