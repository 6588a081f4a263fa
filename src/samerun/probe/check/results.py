"""Fingerprint what a script produces between its steps: its evaluations, their scores, and the models that it saves."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from samerun.callsite import Site, user_site
from samerun.frameworks import nesting
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.check import calls
from samerun.probe.check.outlets import Outlets, PrintedScore
from samerun.probe.check.scores import Scores
from samerun.probe.core import lineage, variables
from samerun.probe.core.events import ByHand, Listener, Save, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.results import UNORDERED, Evaluation, ModelSave, Result, ResultWriter, TensorTags, claim_stream
from samerun.record.steps import combine, summarize

_MOST_WAITING = 20_000
"""Calls wait in memory until it is known what they were for. Beyond this many, they are an evaluation."""
_NARROWEST_PICTURE = 16


@dataclass
class _Call:
    evaluation: Evaluation
    may_train: bool
    """It was made with gradients on, so the next update may learn from it."""
    gives_pictures: bool
    """Its output has the shape of a batch of pictures."""
    pictured: bool = False


@dataclass
class _Interval:
    """What has happened since the last step."""

    calls: list[_Call] = field(default_factory=list)
    evaluations: int = 0
    """How many calls there have been, including those that are written already."""
    latest: int = 0
    """The index of the first call that a picture would now be drawn from."""
    latest_is_over: bool = False
    """A score or a picture has been made, so a further call begins something new."""
    with_gradients: dict[tuple[int, bool], set[Site | None]] = field(default_factory=lambda: defaultdict(set))
    """The lines of the calls that may train, by the id and the mode of the module."""
    weighed: set[int] = field(default_factory=set)
    saves: list[ModelSave] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores)
    after_backward: Scores | None = None
    """Numbers read from a backward pass until the next evaluation. They describe the step, if an optimizer ends it."""
    evaluates: bool = False
    """Something was computed with gradients off. Without that, the scores only log the training."""
    has_picture: bool = False
    may_be_timing: bool = False
    """The script has read the clock since its last evaluation, so a tensor may now hold a duration."""


class ResultFingerprints(Listener):
    def __init__(self, tracker: Tracker, outlets: Outlets) -> None:
        self._tracker, self._session, self._models = tracker, tracker.session, tracker.models
        self._state, self._fingerprint = tracker.framework.state, tracker.framework.fingerprint
        self._training_calls: set[tuple[Site | None, bool]] = set()
        """The lines, and the modes, of the calls that steps have learned from."""
        self._picture_calls: set[Site | None] = set()
        self._weighings: Counter[int] = Counter()
        self._names: dict[int, str] = {}
        self.forked()
        outlets.tell(self)

    @override
    def forked(self) -> None:
        self._interval, self._thread, self._has_calls = _Interval(), threading.get_ident(), False
        self._writer: ResultWriter | None = None
        self._unordered = ResultWriter(self._session.folder, UNORDERED)

    def _is_in_order(self) -> bool:
        """Whether this thread does the same things in the same order in every run."""
        if threading.get_ident() != self._thread:
            return False
        is_pool_worker = lineage.worker_number() and lineage.role(self._state.rank()).startswith("process")
        return bool(self._session.stream) or not is_pool_worker

    # Evaluations and saves.

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        site, with_gradients = user_site(), self._state.records_gradients()
        training, interval = bool(getattr(module, "training", True)), self._interval
        if with_gradients and training and interval.calls:
            self._confirm_evaluations(module)
        if (with_gradients and (site, training) in self._training_calls) or self._state.is_loader_worker():
            return
        if self._models.model_of(module) is None and not self._state.contents(module)[0]:  # a loss or a metric
            if not with_gradients:
                self._read_all((inputs, outputs))
            return
        if calls.is_dry_run():
            return
        if (digest := calls.digest_of_outputs(outputs, self._fingerprint)) is None:
            if not with_gradients:
                self._session.cannot_follow(f"the {type(outputs).__name__} that {type(module).__name__} returns")
            return
        given = calls.digest_of_inputs(inputs, self._fingerprint)
        evaluation = Evaluation(self._tracker.steps, site, type(module).__name__, given, digest)
        if not self._is_in_order():
            if not with_gradients:
                self._unordered.write([dataclasses.replace(evaluation, steps=0)])
            return
        if self._session.plan.is_rerun:
            evaluation = self._with_evidence(evaluation, module)
        self._add(_Call(evaluation, with_gradients, self._gives_pictures(outputs)), module)

    def _confirm_evaluations(self, module: Module) -> None:
        """The model is back in training mode, so its calls in evaluation mode were an evaluation without `no_grad`."""
        if (id(module), False) in self._interval.with_gradients:
            self._interval.with_gradients.clear()
            self._interval.evaluates = True
            for call in self._interval.calls:
                call.may_train = False

    def _add(self, call: _Call, module: Module) -> None:
        interval, self._has_calls = self._interval, True
        if interval.latest_is_over:
            interval.latest, interval.latest_is_over = len(interval.calls), False
        interval.calls.append(call)
        interval.evaluations += 1
        interval.evaluates |= not call.may_train
        interval.may_be_timing = False
        if call.may_train:
            interval.with_gradients[id(module), bool(getattr(module, "training", True))].add(call.evaluation.site)
        else:
            interval.after_backward = None
        if len(interval.calls) == _MOST_WAITING:
            self._write([each.evaluation for each in interval.calls])
            interval.calls, interval.latest = [], 0

    def _gives_pictures(self, outputs: object) -> bool:
        shapes = (tensor.shape for tensor in nesting.find(outputs, self._fingerprint.is_tensor))
        return any(len(shape) > 2 or (len(shape) == 2 and shape[1] >= _NARROWEST_PICTURE) for shape in shapes)

    def _with_evidence(self, evaluation: Evaluation, module: Module) -> Evaluation:
        """Add what helps to explain a difference."""
        if any(getattr(member, "training", False) for member in self._models.members(module)):
            evaluation = dataclasses.replace(evaluation, model=self._name(module), in_training_mode=True)
        if id(module) not in self._interval.weighed:
            self._interval.weighed.add(id(module))
            count = self._weighings[id(module)] = self._weighings[id(module)] + 1
            if math.log2(count).is_integer():  # a teacher or a policy is called before every step
                named, _ = self._models.tensors([module], [])
                weights = TensorTags.of(list(named), self._fingerprint.digests(list(named.values())))
                evaluation = dataclasses.replace(evaluation, weights=weights)
        return evaluation

    def _name(self, module: Module) -> str:
        if id(module) not in self._names:
            found = next((each.name for each in variables.walk(2) if each.value is module), "model")
            self._names[id(module)] = found.rpartition(":")[2]
        return self._names[id(module)]

    @override
    def saving(self, save: Save) -> None:
        digests, site = self._fingerprint.digests(list(save.tensors.values())), user_site()
        if save.is_model:
            tags = TensorTags.of(list(save.tensors), digests)
            saved = ModelSave(self._tracker.steps, site, summarize(digests), tags)
            self._interval.saves.append(saved)
        elif self._is_in_order():
            self._interval.evaluates = True
            self._interval.scores.add_array(site, combine(digests))

    # Scores.

    @override
    def tensor_read(self, tensor: Tensor) -> None:
        if not running.modules and not running.backward and not self._tracker.is_updating:
            self._read_all(tensor)

    @override
    def targets_given(self, targets: object) -> None:
        if not self._state.records_gradients():
            self._read_all(targets)

    def _scores(self) -> Scores | None:
        """Where to note a number. None while the script is still preparing its data, and in other threads."""
        interval = self._interval
        if not (self._has_calls or self._session.stream) or not self._is_in_order():
            return None
        return interval.after_backward or interval.scores

    def _read_all(self, values: object) -> None:
        if (scores := self._scores()) is None:
            return
        interval, fingerprint, site = self._interval, self._fingerprint, user_site()
        interval.evaluates |= not self._state.records_gradients()
        for tensor in nesting.find(values, fingerprint.is_tensor):
            is_flat = len(tensor.shape) < 2
            if fingerprint.is_byte_string(tensor) or (
                is_flat and interval.may_be_timing and fingerprint.is_floating(tensor)
            ):
                continue
            (digest,) = fingerprint.digests([tensor])
            if math.prod(tensor.shape) == 1:
                scores.add_number(site, digest, fingerprint.scalar(tensor))
                interval.latest_is_over = True
            else:
                scores.add_array(site, digest)

    def printed(self, score: PrintedScore) -> None:
        if not own_work.active and (scores := self._scores()) is not None:
            scores.add_printed(user_site(), score, self._interval.evaluations)
            self._interval.latest_is_over = True

    def picture_drawn(self) -> None:
        interval = self._interval
        interval.has_picture = interval.latest_is_over = True
        for call in interval.calls[interval.latest :]:
            call.pictured = True

    def clock_read(self) -> None:
        self._interval.may_be_timing = True

    # The end of an interval.

    @override
    def backward_begins(self, losses: object) -> None:
        self._thread = threading.get_ident()
        self._interval.after_backward = self._interval.after_backward or Scores()

    @override
    def update_ended(self, update: Update) -> None:
        self._end_with_step()

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        # The update was made some time ago, so what has been read since may belong to an evaluation.
        ended = self._interval
        self._end_with_step()
        self._interval.scores = ended.after_backward or Scores()
        self._interval.has_picture, self._interval.may_be_timing = ended.has_picture, ended.may_be_timing

    def _end_with_step(self) -> None:
        for (_, training), sites in self._interval.with_gradients.items():
            self._training_calls.update((site, training) for site in sites)
        self._end_interval(is_last=False)

    @override
    def script_ended(self) -> None:
        if self._session.stream and self._session.optimizers and not self._session.steps:
            self._session.cannot_follow("the training: there were backward passes and an optimizer, but no update")
        self._interval.scores.extend(self._interval.after_backward or Scores())
        self._end_interval(is_last=True)

    @override
    def run_ended(self) -> None:
        self._end_interval(is_last=False)

    def _end_interval(self, *, is_last: bool) -> None:
        interval, self._interval = self._interval, _Interval()
        has_trained = bool(self._tracker.steps) or not is_last
        results: list[Result] = []
        for call in interval.calls:
            if is_last or not call.may_train:
                for_picture = has_trained and self._is_for_picture(call, is_last=is_last)
                results.append(
                    dataclasses.replace(call.evaluation, for_picture=True) if for_picture else call.evaluation
                )
        if is_last or interval.evaluates:
            for_picture = has_trained and interval.has_picture
            results += interval.scores.results(self._tracker.steps, arrays_for_picture=for_picture)
        self._write([*results, *interval.saves])

    def _is_for_picture(self, call: _Call, *, is_last: bool) -> bool:
        """After the last step a script makes its predictions, and may then draw its loss curve. Those are results."""
        site = call.evaluation.site
        if call.pictured and not is_last:
            self._picture_calls.add(site)
        return call.pictured and (call.gives_pictures or site in self._picture_calls)

    def _write(self, results: list[Result]) -> None:
        if not results:
            return
        session = self._session
        if not session.stream and not self._is_in_order():
            self._unordered.write(results)
            return
        if session.stream and (self._writer is None or self._writer.name != session.stream):
            self._writer = ResultWriter(session.folder, session.stream)
        elif self._writer is None:
            self._writer = ResultWriter(session.folder, claim_stream(session.folder, lineage.role(self._state.rank())))
        self._writer.write(results)


class ForcedEvaluationMode(Listener):
    """For the experiment that shows whether `eval()` is what the script lacks."""

    def __init__(self, tracker: Tracker, site: Site) -> None:
        self._tracker, self._site = tracker, site
        self._switched: list[Module] = []

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if user_site() == self._site or not self._tracker.framework.state.records_gradients():
            self._switched = [each for each in self._tracker.models.members(module) if getattr(each, "training", False)]
            for member in self._switched:
                member.training = False

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        while self._switched:
            self._switched.pop().training = True
