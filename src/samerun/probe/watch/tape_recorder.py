"""Put the running forward pass on a tape, at every step and at little cost, in case it has to be replayed."""

from __future__ import annotations

import contextlib
import functools
import math
import random
import re
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from samerun.callsite import user_site
from samerun.frameworks import nesting, watch_replay
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch_replay import APPLY, Op
from samerun.generators import GeneratorAccess
from samerun.patching import override
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.core.variables import is_users_object
from samerun.probe.watch.tape import (
    PLAIN_TYPES,
    GeneratorState,
    ModuleState,
    OutsideTensor,
    Tape,
    TapedResult,
    TapeEntry,
    generator_access,
    rebuilt,
)

_MOST_ENTRIES, _ENTRIES_PER_PASS, _ENTRIES_OWED = 20_000, 200, 20_000
"""Each entry costs time. So a run begins with the first number of entries, and each backward pass adds the second.
Once none are left, the taping pauses until the passes have added the third number.
"""
_MOST_BATCHES = 8
"""A tape begins anew after so many calls on new inputs, as in an evaluation that records gradients."""
_LARGEST_COPY, _MOST_COPIED = 2**16, 2**20
"""The values of one buffer that is copied before each call, and of all."""
_LONGEST_TABLE = 64
_TABLES = {dict, OrderedDict, list, set}
_CONTENTS = ("_parameters", "_buffers", "_modules", "_sub_layers")
_DRAWS = re.compile(
    "rand|drop|normal|bernoulli|nomial|gumbel|uniform|gaussian|poisson|exponential|rrelu|attention|gamma|dirichlet|"
    f"cauchy|geometric|{APPLY}"
)
_NOT_REPEATED = re.compile(r"(new_)?empty.*|(as_|to_|new_)?tensor|asarray|from_.*")
"""What these ops return is kept as it is: it is uninitialised, or comes from outside the framework."""


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_draws = functools.cache(lambda name: bool(_DRAWS.search(name)))
_is_repeated = functools.cache(lambda name: not _NOT_REPEATED.fullmatch(name))


class TapeRecorder(Listener):
    """Tapes the main thread from a model's call with gradients until the backward pass. It is the `OpReceiver`."""

    def __init__(self, tracker: Tracker) -> None:
        self.tape: Tape | None = None
        """It stays until its backward pass has been screened."""
        self._framework, self._models = tracker.framework, tracker.models
        self._state, self._is_tensor = self._framework.state, self._framework.fingerprint.is_tensor
        self._adapter = watch_replay.adapter(self._framework.name)
        self._is_open = self.has_ended = False
        self._entries_left = _MOST_ENTRIES
        self._call: TapeEntry | None = None
        self._op_draws: GeneratorState | None = None
        self._generator: GeneratorAccess | None = None
        self._shared_generators: dict[int, GeneratorAccess] = {}
        self._is_users: dict[type, bool] = {}
        """For each class of module that can be replayed."""
        self._stateless = set(PLAIN_TYPES)
        """The classes of the attributes that are neither tensors nor generators."""
        self._adapter.install()

    @property
    def own_tape(self) -> Tape | None:
        """The tape, if it is this thread's."""
        return self.tape if _in_main_thread() else None

    def end(self) -> None:
        """For good."""
        self.has_ended = True
        self._discard()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a replay in the middle of a pass."""
        self._adapter.follow(None)
        try:
            yield
        finally:
            if self._is_open and self._call is None:
                self._adapter.follow(self)

    def _close(self) -> None:
        if self._is_open and _in_main_thread():
            self._is_open, self._call = False, None
            self._adapter.follow(None)

    def _discard(self) -> None:
        self._close()
        self.tape = None

    def _open(self) -> None:
        if self._generator is None:
            modules = filter(None, (random, sys.modules.get("numpy.random")))
            values = [*(module.shuffle.__self__ for module in modules), *vars(sys.modules["__main__"]).values()]
            found = {id(value): generator_access(self._framework, value) for value in values}
            self._shared_generators = {key: access for key, access in found.items() if access is not None}
            self._generator = self._framework.generators.global_generator()
        self.tape, self._is_open = Tape(self._adapter.kernels()), True

    def _generator_state(self) -> GeneratorState | None:
        return None if self._generator is None else GeneratorState(self._generator, self._generator.read())

    def _outside(self, tensor: Tensor) -> OutsideTensor:
        computed = self._state.is_computed(tensor)
        return OutsideTensor(tensor.detach() if computed else tensor, self._adapter.version(tensor), computed)

    def _placeholders(self, tape: Tape, arguments: object, changed: list[Tensor], outside: list[Tensor]) -> Any:
        """`changed` holds what the call has returned. The tensors that no entry has made are added to `outside`."""

        def placeholder(tensor: Tensor) -> TapedResult | OutsideTensor:
            result = tape.result_of(tensor)
            # A result that has since begun to learn was changed by something that is not on the tape.
            if result and (result.learns == self._state.is_trainable(tensor) or id(tensor) in map(id, changed)):
                return result
            outside.append(tensor)
            return self._outside(tensor)

        return rebuilt(arguments, self._adapter.TENSOR, placeholder)

    def _append(self, tape: Tape, entry: TapeEntry, outputs: list[Tensor]) -> None:
        entry.results = [TapedResult(weakref.ref(each), self._state.is_trainable(each)) for each in outputs]
        tape.results.update(zip(map(id, outputs), entry.results, strict=True))
        tape.entries.append(entry)
        self._entries_left -= 1
        if self._entries_left <= 0:
            self._entries_left = -_ENTRIES_OWED
            self._discard()

    def _module_state(self, module: Module) -> ModuleState | None:
        """None if the module cannot be called again. This runs at every step for every member, so it is kept flat."""
        state, contents, kinds = ModuleState([module]), self._state.contents, self._is_users
        accesses, seen, tables, hooks = dict(self._shared_generators), {id(module)}, state.tables, self._adapter.HOOKS
        held: list[tuple[Any, str]] = []
        for member in state.members:
            if (is_users := kinds.get(kind := type(member))) is None:
                if not self._adapter.is_replayable(kind):
                    return None
                is_users = kinds[kind] = is_users_object(member)
            fields, (children, parameters, buffers) = member.__dict__, contents(member)
            tables.append((fields, fields.copy()))
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    state.members.append(child)
            if buffers:
                tables.append((buffers, dict(buffers)))
                held += [(buffers, name) for name in buffers]
            if statistics := [(parameters, name) for name in self._adapter.STATISTICS if name in parameters]:
                tables.append((parameters, dict(parameters)))
                held += statistics
            # A library's layer keeps nothing else that its calls change, unless a hook does.
            if is_users or fields.get(hooks[0]) or fields.get(hooks[1]):
                self._read_attributes(fields, state, held, accesses)
        self._copy_tensors(state, held)
        state.generators = {key: GeneratorState(access, access.read()) for key, access in accesses.items()}
        return state

    def _read_attributes(
        self,
        fields: dict[str, Any],
        state: ModuleState,
        held: list[tuple[Any, str]],
        accesses: dict[int, GeneratorAccess],
    ) -> None:
        for name, value in fields.items():
            if (kind := type(value)) in _TABLES:
                # Most of a module's tables are the framework's for hooks, and empty.
                if (value or "_hook" not in name) and len(value) <= _LONGEST_TABLE and name not in _CONTENTS:
                    state.tables.append((value, value.copy()))
            elif kind in self._stateless:
                continue
            elif issubclass(kind, self._adapter.TENSOR):
                held.append((fields, name))
            elif (access := generator_access(self._framework, value)) is not None:
                accesses[id(value)] = access
            else:
                self._stateless.add(kind)

    def _copy_tensors(self, state: ModuleState, held: list[tuple[Any, str]]) -> None:
        """`held` has the table and the name of each buffer, and of each attribute that is a tensor."""
        room, fingerprint = _MOST_COPIED, self._framework.fingerprint
        for table, name in held:
            if (tensor := table[name]) is None or id(tensor) in state.copies or not self._adapter.has_values(tensor):
                continue
            learns = self._state.is_trainable(tensor)
            if learns and not self._state.is_computed(tensor):
                continue
            if (size := math.prod(tensor.shape)) > min(room, _LARGEST_COPY):
                state.others.append(self._outside(tensor))
                continue
            room -= size
            state.copies[id(tensor)] = (tensor.detach() if learns else tensor).clone()
            if "_buffers" not in table and fingerprint.is_floating(tensor):  # not an attribute, which no one screens
                state.statistics.append((table, name))

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if not _in_main_thread():
            return
        self._adapter.follow(None)
        if self.has_ended or not self._adapter.can_follow():
            self._discard()
            return
        is_model = self._models.model_of(module) is not None
        if (tape := self.tape) is not None and self._is_open and is_model:
            if not any(map(tape.result_of, nesting.find(inputs, self._is_tensor))):
                tape.batches += 1
            if tape.batches >= _MOST_BATCHES:
                self._discard()
        if not self._is_open and is_model and self._entries_left > 0 and self._state.records_gradients():
            self._open()
        if (tape := self.tape) is None or not self._is_open:
            return
        try:
            module = self._adapter.alone(module)
            if (state := self._module_state(module)) is not None:
                arguments = self._placeholders(tape, inputs, [], [])
                self._call = TapeEntry(
                    module, arguments, user_site(), self._adapter.modes(), self._generator_state(), state
                )
                return
        except Exception:  # a tensor or a batch of some kind that cannot be copied
            pass
        self._discard()

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        if (tape := self.tape) is None or self._call is None or not _in_main_thread():
            return
        call, self._call = self._call, None
        self._append(tape, call, nesting.find(outputs, self._is_tensor))
        if self._is_open and self._adapter.can_follow():
            self._adapter.follow(self)

    @override
    def targets_given(self, targets: object) -> None:
        if (tape := self.tape) is not None and self._is_open and _in_main_thread():
            found = nesting.find(targets, self._is_tensor)
            tape.entries.append(
                TapeEntry(None, self._placeholders(tape, found, [], []), user_site(), self._adapter.modes())
            )

    def before_op(self, name: str) -> None:
        self._op_draws = self._generator_state() if _draws(name) else None

    def after_op(self, op: Op, result: object) -> None:
        if (tape := self.tape) is None or not _is_repeated(op.name):
            return
        try:
            if not (outputs := nesting.find(result, self._is_tensor)):
                return
            outside: list[Tensor] = []
            arguments = self._placeholders(tape, (op.args, op.kwargs), outputs, outside)
            # An outside tensor stays one if the op changes or returns it. Its version then shows the change.
            if set(map(id, outside)).isdisjoint(map(id, outputs)):
                entry = TapeEntry(op.function, arguments, user_site(), self._adapter.modes(), self._op_draws)
                self._append(tape, entry, outputs)
            elif op.name.endswith("_"):  # it may have changed a weight, which a module reads unseen
                tape.has_gaps = True
        except Exception:  # this runs within the script's own call, which must not fail
            self._discard()

    def exposed(self, tensors: object) -> None:
        if (tape := self.tape) is not None:
            for tensor in nesting.find(tensors, self._is_tensor):
                if tape.results.pop(id(tensor), None) is not None:
                    tape.has_gaps = True

    def hooked(self) -> None:
        if self.tape is not None:
            self.tape.has_hooks = True

    @override
    def backward_begins(self, losses: object) -> None:
        self._close()
        self._entries_left = min(_MOST_ENTRIES, self._entries_left + _ENTRIES_PER_PASS)

    @override
    def backward_ended(self) -> None:
        self._discard()

    @override
    def update_begins(self, update: Update) -> None:
        self._discard()

    @override
    def step_ended(self) -> None:
        if not self._is_open:  # an update by hand is seen only once the next pass has begun
            self._discard()

    @override
    def engine_built(self, name: str, optimizer: Any) -> None:
        self.end()

    @override
    def script_ended(self) -> None:
        self._discard()

    @override
    def forked(self) -> None:
        self._discard()
