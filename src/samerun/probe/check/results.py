"""Fingerprint what a script produces between its steps: its evaluations, their scores, and the models that it saves."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import weakref
from collections import Counter, defaultdict
from typing import IO, Any

from samerun.callsite import Site, user_site
from samerun.frameworks import nesting
from samerun.frameworks.position import own_work, running
from samerun.frameworks.predictors import Prediction
from samerun.frameworks.protocols import Module, Reader, Tensor
from samerun.patching import override
from samerun.probe.check import calls, predictions
from samerun.probe.check.intervals import Call, Interval, Samples, WrittenFile
from samerun.probe.check.outlets import NamedScore, Outlets
from samerun.probe.core import lineage, variables
from samerun.probe.core.events import ByHand, Listener, Save, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.results import UNORDERED, Evaluation, ModelSave, Result, ResultWriter, TensorTags, claim_stream
from samerun.record.steps import combine, summarize

_MOST_WAITING = 20_000
"""Calls wait in memory until it is known what they were for. Beyond this many, they are an evaluation."""
_LARGE = 2**16
"""A tensor of more values is hashed only once if a loop reads it again and again, as in `table.numpy()[row]`."""


class ResultFingerprints(Listener):
    def __init__(self, tracker: Tracker, outlets: Outlets) -> None:
        self._tracker, self._session, self._models = tracker, tracker.session, tracker.models
        self._state, self._fingerprint = tracker.framework.state, tracker.framework.fingerprint
        self._training_calls: set[tuple[Site | None, bool]] = set()
        """The lines, and the modes, of the calls that steps have learned from."""
        self._samples = Samples()
        self._weighings: Counter[int] = Counter()
        self._names: dict[int, str] = {}
        self._trained: weakref.ref[Module] | None = None
        """A model that has been called in training mode with gradients."""
        self.forked()
        self._session.on_new_plan.append(self.forked)
        outlets.tell(self)

    @override
    def forked(self) -> None:
        self._thread, self._has_calls = threading.get_ident(), False
        self._writer: ResultWriter | None = None
        self._unordered = ResultWriter(self._session.folder, UNORDERED)
        self._begin_interval()

    def _begin_interval(self) -> None:
        self._interval = Interval()
        self._after_backward: Interval | None = None
        """Takes what is read from a backward pass until the next call. Before an optimizer's update, that is a log."""
        self._with_gradients: dict[tuple[int, bool], set[Site | None]] = defaultdict(set)
        """The lines of the calls that may train, by the id and the mode of the module."""
        self._weighed: set[int] = set()
        self._last_large: weakref.ref[Tensor] | None = None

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
        if (training := bool(getattr(module, "training", True))) and with_gradients:
            self._back_to_training(module)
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
        shapes = [tuple(tensor.shape) for tensor in self._with_shape(outputs)]
        if with_gradients:
            self._with_gradients[id(module), training].add(site)
        self._add_call(Call(evaluation, shapes, may_train=with_gradients))

    def _add_call(self, call: Call) -> None:
        self._has_calls = True
        self._interval.add(call)
        if not call.may_train:
            self._after_backward = None
        if self._interval.call_count % _MOST_WAITING == 0:
            self._write(self._interval.take_calls())

    def _with_shape(self, values: object) -> list[Tensor]:
        return list(filter(self._fingerprint.has_shape, nesting.find(values, self._fingerprint.is_tensor)))

    def _back_to_training(self, module: Module) -> None:
        """If the module has just been called in evaluation mode, that was an evaluation without `no_grad`."""
        if self._trained is None or self._trained() is None:
            self._trained = weakref.ref(module) if self._models.model_of(module) is not None else None
        if (id(module), False) in self._with_gradients:
            self._with_gradients.clear()
            self._interval.evaluates = True
            for call in self._interval.calls():
                call.may_train = False

    def _with_evidence(self, evaluation: Evaluation, module: Module) -> Evaluation:
        """Add what helps to explain a difference."""
        if any(getattr(member, "training", False) for member in self._models.members(module)):
            evaluation = dataclasses.replace(evaluation, model=self._name(module), in_training_mode=True)
        if id(module) not in self._weighed:
            self._weighed.add(id(module))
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
        interval, site = self._interval, user_site()
        if save.model:
            digests = self._fingerprint.digests(list(save.model.values()))
            tags = TensorTags.of(calls.public_names(save.model, self._models, self._state), digests)
            interval.saves.append(ModelSave(self._tracker.steps, site, summarize(digests), tags))
            interval.latest.writes_binary = False  # the file that the script has just opened is this checkpoint
            for words in save.vocabularies:
                interval.certain.add_order("the order of the names that are saved with the model", site, words)
        if save.others and self._is_in_order():
            digest = combine(self._fingerprint.digests(list(save.others.values())))
            interval.evaluates = True
            scores = interval.kept if save.model else interval.latest.scores  # on their own they may be a sample
            scores.add("a tensor that is saved", site, digest, is_array=True)

    # Scores.

    def _reading(self) -> Interval | None:
        """Where to note a number. None while the script is still preparing its data, and in other threads."""
        if not (self._has_calls or self._session.stream) or not self._is_in_order():
            return None
        return self._after_backward or self._interval

    @override
    def tensor_read(self, tensor: Tensor, reader: Reader) -> None:
        if running.modules or running.backward or self._tracker.is_updating or (interval := self._reading()) is None:
            return
        count = math.prod(tensor.shape) if self._fingerprint.has_shape(tensor) else 0
        interval.latest.values_read += count
        if self._fingerprint.is_floating(tensor) or tensor.element_size() == 1:
            interval.latest.pixels_read += count
        if reader is Reader.PICKLE:
            interval.evaluates = True
        if reader is not Reader.LIBRARY:
            self._read_all(tensor)

    @override
    def targets_given(self, targets: object) -> None:
        if not self._state.records_gradients():
            self._read_all(targets)

    def _read_all(self, values: object) -> None:
        if (interval := self._reading()) is None:
            return
        fingerprint, site = self._fingerprint, user_site()
        trained = self._trained and self._trained()
        interval.evaluates |= not (self._state.records_gradients() and getattr(trained, "training", True))
        for tensor in self._with_shape(values):
            count = math.prod(tensor.shape)
            if fingerprint.is_byte_string(tensor) or (self._last_large and self._last_large() is tensor):
                continue
            if count > _LARGE:
                self._last_large = weakref.ref(tensor)
            value = fingerprint.scalar(tensor) if count == 1 else None
            interval.latest.scores.add(
                "a value that is read", site, fingerprint.digests([tensor])[0], value, is_array=count > 1
            )
            interval.latest.is_used |= count == 1

    # What `Outlets` tells.

    def reported(self, score: NamedScore) -> None:
        if not own_work.active and (interval := self._reading()) is not None:
            scores = interval.certain if score.is_of_held_out_data else interval.kept
            scores.add_named(user_site(), score, self._interval.call_count)
            interval.latest.is_used = True

    def logged(self, value: object) -> None:
        """A metric object holds its tensors as attributes."""
        parts = vars(value).values() if self._state.is_module(value) else [value]
        for tensor in filter(self._fingerprint.is_tensor, list(parts)):
            self._tracker.tensor_read(tensor, Reader.SCRIPT)

    def picture_drawn(self) -> None:
        latest = (self._after_backward or self._interval).latest
        latest.draws_picture = latest.is_used = True

    def file_opened(self, path: str, file: IO[Any], *, binary: bool) -> None:
        if not own_work.active:
            interval = self._after_backward or self._interval
            interval.latest.writes_text |= not binary
            interval.latest.writes_binary |= binary
            interval.evaluates |= binary  # as `numpy.savez` does for a model's weights
            if self._is_in_order() and (not binary or path.endswith(".npy")):
                interval.files[path] = WrittenFile(user_site(), weakref.ref(file))

    def predicted(self, prediction: Prediction) -> None:
        if prediction.is_returned and calls.is_dry_run():
            return
        site = prediction.stack[-1] if prediction.stack else None
        inputs, outputs = map(calls.digest_of_arrays, (prediction.inputs, prediction.outputs))
        evaluation = Evaluation(self._tracker.steps, site, "an exported model", inputs, outputs)
        shapes = [each.shape for each in prediction.outputs.values() if isinstance(getattr(each, "shape", 0), tuple)]
        with self._tracker.lock:
            if self._is_in_order():
                self._add_call(Call(evaluation, shapes, may_train=False))
            elif not self._state.is_loader_worker():
                self._unordered.write([dataclasses.replace(evaluation, steps=0)])

    # The end of an interval.

    @override
    def backward_begins(self, losses: object) -> None:
        self._thread = threading.get_ident()
        self._after_backward = self._after_backward or Interval()

    @override
    def update_ended(self, update: Update) -> None:
        self._end_with_step()

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        # The update was made some time ago, so what has been read since may belong to an evaluation.
        following = self._after_backward
        self._end_with_step()
        self._interval = following or self._interval

    def _end_with_step(self) -> None:
        for (_, training), sites in self._with_gradients.items():
            self._training_calls.update((site, training) for site in sites)
        self._end_interval(is_last=False)

    @override
    def script_ended(self) -> None:
        if self._session.stream and self._session.optimizers and not self._session.steps:
            self._session.cannot_follow("the training: there were backward passes and an optimizer, but no update")
        if self._after_backward is not None:
            self._interval.passes += self._after_backward.passes
            self._interval.kept.extend(self._after_backward.kept)
            self._interval.certain.extend(self._after_backward.certain)
        self._add_predictions()
        self._end_interval(is_last=True)

    def _add_predictions(self) -> None:
        interval = self._interval
        if not (counts := predictions.sample_counts(interval.passes)):
            return
        for path, (site, _) in interval.files.items():
            with contextlib.suppress(OSError):
                if (digest := predictions.digest_if_predictions(path, counts)) is not None:
                    interval.certain.add("the file of predictions that is written", site, digest, is_array=False)

    @override
    def run_ended(self) -> None:
        self._end_interval(is_last=False)

    def _end_interval(self, *, is_last: bool) -> None:
        interval, steps = self._interval, self._tracker.steps
        self._begin_interval()
        self._write(interval.results(steps, self._samples if steps or not is_last else None, is_last=is_last))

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
