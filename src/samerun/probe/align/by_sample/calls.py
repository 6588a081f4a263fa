"""Record each call of a model: its inputs, its outputs, and the gradient of the loss with respect to those."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from samerun.callsite import Stack, user_stack
from samerun.frameworks import align, align_by_sample, nesting
from samerun.frameworks.align import Dropout, mark_built, marked
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.align.by_sample.log import StepLog
from samerun.probe.align.by_sample.weights import Weights
from samerun.probe.align.weights import is_librarys
from samerun.probe.core.events import Listener
from samerun.probe.core.tracker import Tracker
from samerun.record.align.by_sample import Call, Line, ModelState, RankStep
from samerun.record.align.sketches import Array
from samerun.record.resume import StateRole

_DEEPEST = 3
_SHRINK = 0.5
"""In training, a dropout of the plain kind multiplies its input by 1 - rate / 2."""


def _named(value: object, is_wanted: Callable[[object], bool], path: str = "") -> Iterator[tuple[str, Any]]:
    if is_wanted(value):
        yield path or "0", value
        return
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for key, part in parts if path.count(".") < _DEEPEST else ():
        yield from _named(part, is_wanted, f"{path}.{key}" if path else str(key))


def _numbers(outputs: object) -> Array | None:
    """What a model returns as an array or as lists of numbers, such as decoded tags. Short rows are filled up."""
    if isinstance(outputs, list) and outputs and all(isinstance(row, list) for row in outputs):
        outputs = [[*row, *[-1] * (max(map(len, outputs)) - len(row))] for row in outputs]
    if not isinstance(outputs, list | float | int | numpy.ndarray):
        return None
    with contextlib.suppress(ValueError):
        if (values := numpy.asarray(outputs)).size and values.dtype.kind in "biuf":
            return values
    return None


class Calls(Listener):
    def __init__(
        self, tracker: Tracker, log: StepLog, weights: Weights, only: Callable[..., bool] | None = None
    ) -> None:
        """`only` is given a module and whether it is `learning`, and tells whether to record its call."""
        framework = tracker.framework
        self._tracker, self._log, self._weights, self._only = tracker, log, weights, only
        self._models, self._state, self._is_tensor = tracker.models, framework.state, framework.fingerprint.is_tensor
        self._adapter, self._sampling = align.adapter(framework.name), align_by_sample.adapter(framework.name)
        self._running: dict[int, Call] = {}
        """By thread."""
        self._described: set[tuple[int, str, bool, bool]] = set()
        self._results: ByIdentity[bool] = ByIdentity()
        self._exports: ByIdentity[str] = ByIdentity()
        self._export_count, self._has_ended = 0, False
        self.scale: Callable[[], float] = lambda: 1.0
        """The factor that a gradient scaler puts on the loss."""

    def _read(self, tensor: Tensor) -> Array | None:
        self._log.uses(self._adapter.epsilon(tensor))
        return self._adapter.read(self._sampling.local(tensor))

    def _describe(self, module: Module) -> ModelState:
        members = self._models.members(self._models.root(module))
        paths = {self._weights.path(member) or "": member for member in members}
        parts = self._weights.parts(members)
        for part in parts:
            self._log.uses(self._weights.epsilon(part))
        return ModelState(
            self._weights.summaries(parts),
            {path: bool(getattr(member, "training", False)) for path, member in paths.items()},
            {path: f"{type(each).__name__}({each.extra_repr()})" for path, each in paths.items() if is_librarys(each)},
            self._weights.built(members),
            self._log.step.lines.get(Line.LOAD, ()),
        )

    def _name(self, module: Module) -> str | None:
        if not self._sampling.is_export(module):
            if self._weights.path(module) is None:
                self._weights.refresh(called=module)
            return self._weights.path(module) if self._models.model_of(module) is not None else None
        if self._exports.get(module) is None:
            self._export_count += 1
            self._exports.put(module, f"export{self._export_count}")
        return self._exports.get(module)

    @contextlib.contextmanager
    def exporting(self, model: Any) -> Iterator[None]:
        """The calls that tracing makes are not the script's."""
        if not own_work.active and self._state.is_module(model) and not self._sampling.is_export(model):
            with own_work(), self._tracker.session.guarded():
                self._weights.refresh(called=model)
                self._log.exported = dataclasses.replace(self._describe(model), exported=user_stack())
        with own_work():
            yield

    def dropped(self, setting: str) -> None:
        if (call := self._running.get(threading.get_ident())) is not None and setting not in call.dropouts:
            call.dropouts[setting] = _dropout_stack()

    @override
    def module_built(self, module: Module) -> None:
        mark_built(module)

    @override
    def loading(self, thing: Any) -> None:
        if self._state.is_module(thing):
            self._log.did(Line.LOAD)

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        self._log.trains |= role is StateRole.OPTIMIZER

    @override
    def epoch_begins(self, loader: Any) -> None:
        step = self._log.step
        step.epochs += 1
        if not (step.index or step.passes) and (built := marked(loader, "built")):
            step.lines[Line.TRAINING_LOADER] = (built,)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        log, step, is_export = self._log, self._log.step, self._sampling.is_export(module)
        self._running.pop(threading.get_ident(), None)
        training = bool(getattr(module, "training", False))
        learning = log.trains and training and self._state.records_gradients()
        if (self._only and not self._only(module, learning=learning)) or (name := self._name(module)) is None:
            return
        if not learning and not log.has_room():
            return
        step.framework, step.rank = self._tracker.framework.name, self._state.rank() or step.rank
        args, kwargs = inputs  # type: ignore[misc]
        tensors = dict(_named({**dict(enumerate(args)), **kwargs}, self._is_tensor))  # type: ignore[has-type]
        arrays = {key: values for key, tensor in tensors.items() if (values := self._read(tensor)) is not None}
        call = Call(name, user_stack(), {key: log.put_input(each) for key, each in arrays.items()}, len(step.passes))
        call.learning, call.is_export = learning, is_export
        call.computed = any(self._state.is_computed(each) or self._results.get(each) for each in tensors.values())
        if is_export:
            call.state = log.exported
        elif (key := (step.index, name, training, learning)) not in self._described:
            self._described = {each for each in self._described if each[0] == step.index} | {key}
            call.state = self._describe(module)
            call.bypasses_wrapper = self._bypasses_wrapper(module)
        step.calls.append(call)
        self._running[threading.get_ident()] = call

    def _bypasses_wrapper(self, module: Module) -> bool:
        wrappers = filter(self._sampling.is_data_parallel, self._models.modules())
        wrapped = any(module is member for each in wrappers for member in self._models.members(each)[1:])
        return wrapped and not any(map(self._sampling.is_data_parallel, self._models.members(module)))

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        if (call := self._running.pop(threading.get_ident(), None)) is None:
            return
        tensors = dict(_named(outputs, self._is_tensor))
        tensors = tensors or dict(_named(getattr(outputs, "__dict__", None), self._is_tensor))  # a distribution, say
        unread = []
        for name, tensor in tensors.items():
            if (values := self._read(tensor)) is not None:
                call.outputs[name] = self._log.put_output(values, call)
                self._results.put(tensor, True)
                if self._state.is_computed(tensor):
                    self._sampling.on_gradient(tensor, functools.partial(self._keep_slope, self._log.step, call, name))
            elif int(tensor.numel()):
                unread.append(tensor)
        if not tensors and (numbers := _numbers(outputs)) is not None:
            call.outputs["0"] = self._log.put_output(numbers, call)
        elif not (call.learning or self._only):
            self._keep_lists(call, outputs)
            if outputs is not None and (unread or not tensors):
                what = f"unreadable tensor ({unread[0].dtype})" if unread else type(outputs).__name__
                self._tracker.session.cannot_follow(f"the {what} that {type(module).__name__} returns")

    def _keep_lists(self, call: Call, outputs: object) -> None:
        """The numbers that a model returns beside its tensors, as a tagger returns its tags beside their scores."""

        def is_list(value: object) -> bool:
            return isinstance(value, list | numpy.ndarray) and not nesting.find(value, self._is_tensor)

        for name, part in _named(outputs, is_list):
            if (numbers := _numbers(part)) is not None:
                call.outputs[name] = self._log.put_output(numbers, call)

    def _keep_slope(self, step: RankStep, call: Call, name: str, gradient: Tensor | None) -> None:
        with own_work(), self._tracker.session.guarded():
            if step is not self._log.step or gradient is None or (values := self._read(gradient)) is None:
                return
            stored = self._log.put_output(values / self.scale(), call)
            if name in call.slopes:
                arrays = self._log.arrays
                stored = arrays.put(arrays.get(stored) + arrays.get(call.slopes[name]), over=stored)
            call.slopes[name] = stored

    @override
    def script_ended(self) -> None:
        self._has_ended = True
        self._log.write()

    @override
    def run_ended(self) -> None:
        step = self._log.step
        if not self._has_ended:  # it is halted, maybe amid the next step
            step.cut_short = True
            while step.calls and step.calls[-1].learning:
                step.calls.pop()
        self._log.write()


def is_recomputed() -> bool:
    """Whether what runs now is checkpointed. Without its mask, a dropout may be left out of the recomputation."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return running.backward or any(name in ("checkpoint", "recompute") for name in callers)


def _dropout_stack() -> Stack:
    """It ends with the line that builds the dropout, if that is a library's layer."""
    modules = running.modules
    built = marked(modules[-1], "built") if modules and is_librarys(modules[-1]) else None
    return (*user_stack(), built) if built else user_stack()


class Dropouts(Listener):
    """Takes the masks out of training, since another split of the batch draws others.

    With `real`, dropout stays as it is instead, and each recomputation must find the generator as the forward pass did.
    """

    def __init__(self, tracker: Tracker, log: StepLog, calls: Calls, *, real: bool) -> None:
        self._log, self._calls, self._real = log, calls, real
        self._generator = tracker.framework.generators.global_generator()
        self._drawn_from: set[str] = set()
        self.stand_in = Dropout(self._report, shrink=None)

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        if role is StateRole.OPTIMIZER and not self._real:
            self.stand_in.shrink = _SHRINK

    def _report(self, setting: str) -> None:
        step = self._log.step
        step.recomputed_dropout |= is_recomputed()
        self._calls.dropped(setting)
        if not self._real:
            return
        with own_work():
            position = self._generator.mark(self._generator.read())
        if not running.backward:
            self._drawn_from.add(position)
        elif position not in self._drawn_from and step.redrawn_dropout is None:
            step.redrawn_dropout = _dropout_stack()
