"""Screen each step for harm: a loss, gradient, weight or running statistic that is not finite."""

from __future__ import annotations

import dataclasses
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun import frameworks
from samerun.callsite import Site, user_site
from samerun.frameworks import hashing, nesting, position
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.probe import lineage
from samerun.probe.optimizers import ByHand, Optimizers
from samerun.probe.overflow import evidence
from samerun.probe.overflow.weights import Spoilt, WeightScreen
from samerun.probe.recorder import Recorder, shielded
from samerun.probe.session import Session
from samerun.record.overflows import WEIGHTS_FILE, Blame, Excuse, Excused, Fault, Symptom, batch_file
from samerun.record.steps import Layout, Part, Step

_LAYOUT = Layout((), ("the norms of watch",))
_CALLS_KEPT = 16
_MOST_SKIPS = 32
"""A scaler halves its scale at each skip. After so many in a row, the scale is not the cause."""


@dataclass(frozen=True)
class Suspicion:
    fault: Fault
    batch: dict[str, Tensor]
    blame: Blame | None


@dataclass
class _Step:
    losses: list[float] = field(default_factory=list)
    path: int = 0
    """A digest of the gradients' norms. With the losses it tells whether a rerun goes the same way."""
    norm: float | None = None
    skipped: bool = False
    models: dict[int, weakref.ref[Module]] = field(default_factory=dict)


class Watcher(Recorder):
    def __init__(self, session: Session, framework: Framework) -> None:
        super().__init__(session, framework)
        assert session.plan.watching is not None
        self.watching, self.instruments = session.plan.watching, frameworks.instruments_of(framework.name)
        self._screening, self._optimizers = self.instruments.screening, Optimizers(framework)
        self.weights = WeightScreen(framework, self._screening, self.models)
        self._now = _Step()
        self._calls: list[Any] = []
        self._opener: weakref.ref[Module] | None = None
        """The first model called since the last backward pass."""
        self._opened_in_evaluation = False
        self._scaler: Any = None
        self._unscaled: object = None
        self._odd_gradients: set[int] = set()
        self._skips: Counter[int] = Counter()
        # Harm that is not yet certain: a loss that may be dropped, gradients that may be skipped, and the last skip.
        self._odd_loss: Suspicion | None = None
        self._doubt: Suspicion | None = None
        self._last_skip: Suspicion | None = None
        self._sound_weights: dict[str, Any] | None = None
        self._parted_spoilt: tuple[Spoilt, int] | None = None
        self._found: set[bool] = set()
        """Holds False after a fault in training, and True after one in an evaluation."""
        self._excused: set[Excuse] = set()

    def attach(self) -> None:
        """After the framework's hooks, which these enclose."""
        self._screening.follow_steps(self)
        self._screening.follow_reads(self)
        evidence.keep_stack(self.session.folder)

    def blame(self, symptom: Symptom, tensors: list[Tensor]) -> Blame | None:
        return None

    def _odd(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        counted = ((name, self._screening.census(tensor)) for name, tensor in named.items())
        return {name: named[name] for name, census in counted if census is not None and not census.finite}

    def _has_nan(self, tensor: Tensor) -> bool:
        return (census := self._screening.census(tensor)) is not None and census.nan > 0

    def _suspect(self, symptom: Symptom, named: dict[str, Tensor], site: Site | None = None, **facts: Any) -> Suspicion:
        step = self._steps
        may_be_older = step and symptom not in (Symptom.WEIGHTS, Symptom.STATISTICS)
        if may_be_older and (spoilt := self.weights.everything(step)) and spoilt.learnt:
            return self._spoilt(spoilt, step - 1)
        batch = evidence.name_batch(self._calls, self._fingerprint.is_tensor)
        batch = {name: tensor for name, tensor in batch.items() if not self._state.is_computed(tensor)}
        has_nan = not named or any(map(self._has_nan, named.values()))
        names = [] if symptom in (Symptom.LOSS, Symptom.EVALUATION) else list(named)
        stream = self.session.stream or lineage.role(self._state.rank())
        fault = Fault(stream, symptom, step, step, step, names, site or user_site(), has_nan, bool(self._odd(batch)))
        return Suspicion(dataclasses.replace(fault, **facts), batch, self.blame(symptom, list(named.values())))

    def _spoilt(self, spoilt: Spoilt, step: int) -> Suspicion:
        symptom = Symptom.WEIGHTS if spoilt.learnt else Symptom.STATISTICS
        return self._suspect(symptom, spoilt.learnt or spoilt.statistics, step=step, since=min(step, spoilt.since))

    def _convict(self, suspicion: Suspicion, **facts: Any) -> None:
        fault = dataclasses.replace(suspicion.fault, seconds=time.monotonic() - self.session.began, **facts)
        in_evaluation = fault.symptom is Symptom.EVALUATION
        if not self._found & {False, in_evaluation}:
            self._found.add(in_evaluation)
            self._odd_loss = self._doubt = self._last_skip = None
            self.session.report(fault)
            self.conclude(dataclasses.replace(suspicion, fault=fault))

    def conclude(self, suspicion: Suspicion) -> None:
        fault, folder = suspicion.fault, self.session.folder
        if fault.symptom is Symptom.EVALUATION:  # it may be a sign of a fault in the training, which comes first
            return
        if fault.step == fault.seen or fault.skips:
            evidence.save(self._framework, suspicion.batch, folder / batch_file(fault.stream))
        if fault.symptom is not Symptom.WEIGHTS:
            weights = self._sound_weights or evidence.arrays(self._framework, self.weights.named())
            evidence.write(weights, folder / WEIGHTS_FILE)
        later = "" if self.watching.stop else ". The cause is traced when the run ends; Ctrl-C ends it now."
        self.session.tell(fault.describe() + later)
        if self.watching.stop:
            self.halt()

    def halt(self) -> None:
        self._open_stream()
        self.session.halt(differed=False)

    def _excuse(self, excuse: Excuse) -> None:
        if excuse not in self._excused:
            self._excused.add(excuse)
            self.session.report(Excused(excuse, self._steps, user_site()))

    @property
    def _screens(self) -> bool:
        return False not in self._found

    @shielded
    def called(self, module: Module, inputs: object) -> None:
        if not self._screens:
            return
        model = self.models.model_of(module)
        if model is not None:
            self.weights.meet(model, self._steps)
            self._now.models[id(model)] = weakref.ref(model)
        if not self._state.records_gradients():
            return
        opener = None if self._opener is None else self._opener()
        if opener is module and self._odd_loss is not None:
            self._convict(self._odd_loss, dropped=True)
        training = getattr(module, "training", True)
        if model is not None and (opener is None or (training and self._opened_in_evaluation)):
            opener, self._opener, self._opened_in_evaluation, self._calls = (
                module,
                weakref.ref(module),
                not training,
                [],
            )
        self._keep(inputs)
        self.entered(inputs, leading=opener is module)

    def _keep(self, inputs: object) -> None:
        """Without computed tensors, which would keep their graphs and activations alive."""
        is_tensor, is_computed = self._fingerprint.is_tensor, self._state.is_computed
        if any(map(is_computed, nesting.find(inputs, is_tensor))):
            inputs = nesting.convert(inputs, is_tensor, lambda tensor: None if is_computed(tensor) else tensor)
        self._calls = [*self._calls[1 - _CALLS_KEPT :], inputs]

    def entered(self, batch: object, *, leading: bool) -> None:
        """Part of the batch enters a module or a loss. A `leading` part tells the batch's size."""

    @shielded
    def aimed(self, targets: object) -> None:
        if self._screens and self._state.records_gradients():
            self._keep(((), {"target": targets}))
            self.entered(targets, leading=False)

    @shielded
    def evaluated(self, module: Module, inputs: object, outputs: object) -> None:
        if self._found:
            return
        tensors = nesting.find(outputs, self._fingerprint.is_tensor)
        if self.models.model_of(module) is None:  # a loss gives one number; a transform may pass gaps on
            tensors = [tensor for tensor in tensors if self._screening.size(tensor) == 1]
        norms = self._screening.norms(tensors)
        counted = ((at, self._screening.census(tensors[at])) for at, norm in enumerate(norms) if not norm < math.inf)
        if odd := {str(at): tensors[at] for at, census in counted if census and census.nan + census.plus_inf}:
            calls, self._calls = self._calls, [inputs]
            self.entered(inputs, leading=True)
            self._convict(self._suspect(Symptom.EVALUATION, odd, step=max(0, self._steps - 1)))
            self._calls = calls

    @shielded
    def inspected(self, tensor: Tensor) -> None:
        opener = None if self._opener is None else self._opener()
        if not self._screens or self._odd_loss is not None:
            return
        computed, nan = self._state.is_computed(tensor), self._has_nan(tensor)
        if opener is not None and getattr(opener, "training", True) and (computed or nan):
            self._odd_loss = self._suspect(Symptom.LOSS, {"loss": tensor})
        elif opener is not None and computed and not self._found:
            self._convict(self._suspect(Symptom.EVALUATION, {"loss": tensor}, step=max(0, self._steps - 1)))
        elif nan and self._scaler is None:
            self._excuse(Excuse.ONLY_READ)

    @shielded
    def scaling(self, scaler: Any, losses: object) -> None:
        self._scaler, self._unscaled = scaler, losses

    @shielded
    def differentiating(self, losses: object) -> None:
        self._halt_at_limit()
        self._open_stream()
        if self._unscaled is None:
            self._scaler = None
        else:  # a scaled loss may overflow, and the scaler is there for that
            losses, self._unscaled = self._unscaled, None
        self._opener = self._odd_loss = None
        for tensor in nesting.find(losses, self._fingerprint.is_tensor):
            value = self._fingerprint.scalar(tensor)
            self._now.losses.append(value := self._screening.norms([tensor])[0] if value is None else value)
            if self._screens and not math.isfinite(value) and (odd := self._odd({"loss": tensor})):
                self._convict(self._suspect(Symptom.LOSS, odd))

    @shielded
    def differentiated(self) -> None:
        if self._screens and not self.session.step_may_be_over:
            self._screen_gradients(self._optimizers.parameters())
        if self._doubt is not None and here.updating and self._scaler is None:  # in a closure: nothing comes between
            self._convict(self._doubt)

    @shielded
    def derived(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        if not self._screens:
            return
        self.weights.meet_optimizer(update, self._steps)
        had_doubt = self._doubt is not None
        self._screen_gradients(update.parameters, lambda parameter: gradients[id(parameter)])
        if self._doubt is not None and not had_doubt:  # by the time that it is certain, the weights are spoilt
            self._sound_weights = evidence.arrays(self._framework, self.weights.named())
        self.before_update(update, with_closure=False)

    @shielded
    def moved(self, update: ByHand) -> None:
        reached = zip(update.parameters, update.origins(), strict=True)
        harmed = {str(origin): parameter for parameter, origin in reached if origin in self._odd_gradients}
        if self._screens and self._doubt is not None and harmed:
            if self._odd(harmed):
                self._convict(self._doubt)
            else:
                self._excuse(Excuse.CLEANED)
        self.unmoved()
        self._end_step(update, skipped=False)

    def unmoved(self) -> None:
        self._doubt, self._odd_gradients, self._sound_weights = None, set(), None

    def _screen_gradients(
        self, parameters: list[Tensor], read: Callable[[Tensor], Tensor | None] | None = None
    ) -> None:
        read = read or self._state.gradient
        gradients = {id(each): found for each in parameters if (found := read(each)) is not None}
        norms = self._screening.norms(list(gradients.values()))
        self._now.path, self._now.norm = hashing.digest_of_numbers(norms, self._now.path), math.hypot(*norms)
        self._odd_gradients = set()
        if not math.isfinite(self._now.norm):
            doubtful = {str(key): gradients[key] for key, n in zip(gradients, norms, strict=True) if not n < math.inf}
            self._odd_gradients = set(map(int, self._odd(doubtful)))
        if self._odd_gradients and self._doubt is None:
            named = self.models.tensors(self.models.owning(parameters), parameters)[0].items()
            odd = {name: gradients[id(tensor)] for name, tensor in named if id(tensor) in self._odd_gradients}
            self._doubt = self._suspect(Symptom.GRADIENTS, odd)
        elif not self._odd_gradients and self._doubt is not None and self._scaler is None:
            self._convict(self._doubt, dropped=True)

    @shielded
    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        self._halt_at_limit()
        if not self._screens:
            return
        if not self.weights.knows(optimizer):
            self.weights.meet_optimizer(optimizer, self._steps)
        # Gradients from `grad`, or from no pass at all, have not been screened yet.
        if self._optimizers.add(optimizer) or (self._now.norm is None and not with_closure):
            self._screen_gradients(self._optimizers.parameters())
        parameters = self._state.optimized(optimizer) if self._odd_gradients else []
        odd = [each for each in parameters if id(each) in self._odd_gradients]
        if odd and self._doubt is not None:
            self._judge_gradients(optimizer, odd, self._doubt)
        elif self._skips.pop(id(optimizer), None):
            self._last_skip = None
        self.before_update(optimizer, with_closure=with_closure)

    def before_update(self, optimizer: Any, *, with_closure: bool) -> None:
        """The gradients have passed."""

    def _judge_gradients(self, optimizer: Any, odd: list[Tensor], doubt: Suspicion) -> None:
        gradients = {str(id(each)): found for each in odd if (found := self._state.gradient(each)) is not None}
        if self._scaler is not None and doubt.fault.symptom is Symptom.GRADIENTS:
            self._now.skipped = True
            self._skips[id(optimizer)] += 1
            skips = self._skips[id(optimizer)]
            fault = dataclasses.replace(doubt.fault, step=max(0, self._steps - skips + 1), skips=skips)
            self._last_skip = dataclasses.replace(doubt, fault=fault)
            if skips >= _MOST_SKIPS:
                self._convict(self._last_skip)
        elif self._odd(gradients) or doubt.fault.symptom is not Symptom.GRADIENTS:
            self._convict(doubt)
        else:
            self._excuse(Excuse.CLEANED)
        self._odd_gradients -= set(map(id, odd))
        self._doubt = self._doubt if self._odd_gradients else None

    @shielded
    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        self._end_step(optimizer, skipped=skipped)
        self._screen_at_parting(optimizer, self._state.optimized(optimizer))

    def _screen_last(self, parameters: list[Tensor]) -> None:
        if self._screens and self._parted_spoilt is None and (spoilt := self.weights.among(parameters)):
            self._parted_spoilt = spoilt, self._steps - 1

    def _end_step(self, optimizer: Any, *, skipped: bool) -> None:
        now, self._now = self._now, _Step()
        called = [model for reference in now.models.values() if (model := reference()) is not None]
        screened = self._screens
        if screened and (spoilt := self.weights.after_update(optimizer, called, self._steps)):
            self._convict(self._spoilt(spoilt, self._steps))
        digests = {Part.LOSS: hashing.digest_of_numbers(now.losses), Part.GRADIENTS: now.path}
        loss = sum(now.losses) if now.losses else None
        norms = (None if self._scaler else now.norm, self.weights.norm) if screened else None
        named = {part: f"{digest:016x}" for part, digest in digests.items()}
        self._write(Step(self._steps, named, _LAYOUT, {}, loss, skipped or now.skipped, self._screens, norms))
        self.after_step()

    def after_step(self) -> None:
        """The next step's batch is made from here on."""

    def _look_back(self) -> None:
        if self._screens and self._steps and (spoilt := self.weights.everything(self._steps)):
            self._convict(self._spoilt(spoilt, self._steps - 1))
        elif self._screens and self._parted_spoilt is not None:
            self._convict(self._spoilt(*self._parted_spoilt))

    def _at_exit(self, *, failing: bool = False) -> None:
        if not self.session.broken and self._screens and (self._writer is not None or not lineage.worker_number()):
            with self.session.guarded(), position.flagged("inside_probe"):
                self._settle()
        with position.flagged("inside_probe"):
            super()._at_exit(failing=failing)

    def _settle(self) -> None:
        """Decide on what was still in doubt as the script ends."""
        if (left := self._odd_loss or (None if self._scaler else self._doubt)) is not None:
            self._convict(left, dropped=True)
        elif self._last_skip is not None and self._scaler is not None and self._scale() <= 1:
            self._convict(self._last_skip)
        elif crash := evidence.last_crash(self._fingerprint.is_tensor):
            odd = {name: tensor for name, tensor in crash.tensors.items() if self._has_nan(tensor)}
            if self._calls and (odd or crash.names_nan):
                self._convict(self._suspect(Symptom.CRASH, odd, crash.site))

    def _scale(self) -> float:
        return frameworks.backend(self._framework.name).optimizers.scale_of(self._scaler)
