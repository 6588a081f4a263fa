"""Find objects under the names that the user's code has for them. Those are the same in every run."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

from samerun.callsite import is_users, user_file, user_frames
from samerun.record.credentials import without_tokens
from samerun.record.secrets import private_digest

_MOST_VISITED = 20_000
_LONGEST_PLAIN_KEY = 20
_MOST_ITEMS = 16
# Where both frameworks keep what a module holds. The walk reads `__dict__`, since a getter may run user code.
_TENSOR_TABLES = ("_parameters", "_buffers")
_CHILD_TABLES = ("_modules", "_sub_layers")
_LEAVES = (str, bytes, int, float, type(None))


class Variable(NamedTuple):
    name: str
    """An expression, after `function:` for a local one."""
    value: Any
    assign: Callable[[Any], None] | None
    """Set for the user's own variables and attributes, a sampler's or a data set's counters, and a `training` flag."""


def assign(frame: FrameType, name: str, value: object) -> None:
    """Set a variable that the frame can see."""
    if name not in frame.f_locals:
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # there `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _may_hold_state(value: Any) -> bool:
    """Most of what a large project defines is plain functions."""
    return type(value) is not FunctionType or value.__closure__ is not None


def _globals(table: dict[str, Any]) -> Iterator[Variable]:
    prefix = "" if table.get("__name__") == "__main__" else f"{table.get('__name__')}."
    for name, value in list(table.items()):
        if _may_hold_state(value) and not name.startswith("__"):
            yield Variable(prefix + name, value, functools.partial(table.__setitem__, name))


def _of_running_code(frames: list[FrameType]) -> Iterator[Variable]:
    running = {id(frame.f_globals): frame.f_globals for frame in frames}
    for table in running.values():
        yield from _globals(table)
    for frame in frames:
        if frame.f_locals is not frame.f_globals:
            for name, value in list(frame.f_locals.items()):
                yield Variable(f"{frame.f_code.co_name}:{name}", value, functools.partial(assign, frame, name))


def _of_imported_code(frames: list[FrameType]) -> Iterator[Variable]:
    """`from augment import jitter` leaves no name for that file's generator."""
    running = {id(frame.f_globals) for frame in frames}
    for module in list(sys.modules.values()):
        if _is_users_module(module) and id(vars(module)) not in running:
            yield from _globals(vars(module))


def _is_users_module(module: object) -> bool:
    # Not `vars`, which would load a lazy module.
    file = object.__getattribute__(module, "__dict__").get("__file__") if issubclass(type(module), ModuleType) else None
    return isinstance(file, str) and user_file(file) is not None


def is_users_object(value: object) -> bool:
    """Its class is defined in the user's code."""
    return _is_users_module(sys.modules.get(type(value).__module__))


def _attributes(path: str, value: object) -> Iterator[Variable]:
    try:
        fields = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    own = is_users_object(value)
    gives_data = hasattr(type(value), "__iter__") and not hasattr(type(value), "__next__")
    for name, member in list(fields.items()):
        if name in _CHILD_TABLES and isinstance(member, dict):
            for key, child in member.items():
                yield Variable(f"{path}[{key}]" if key.isdecimal() else f"{path}.{key}", child, None)
        elif isinstance(name, str) and name not in _TENSOR_TABLES and not name.startswith("__"):
            is_public, is_counter = not name.startswith("_"), type(member) is int
            settable = name == "training" or (own and (is_public or is_counter)) or (gives_data and is_counter)
            yield Variable(f"{path}.{name}", member, functools.partial(fields.__setitem__, name) if settable else None)


def _shown(key: str | int) -> str:
    """A variable's name is stored, and a dict may have a token for a key."""
    text = repr(key)
    is_token = len(text) > _LONGEST_PLAIN_KEY and without_tokens(text, eager=True) != text
    return f"#{private_digest(text)}" if is_token else text


def _members(path: str, value: Any) -> Iterator[Variable]:
    kind = type(value)  # `isinstance` would ask a lazy proxy for its class, and so wake it
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _MOST_ITEMS)
        yield from [Variable(f"{path}[{_shown(key)}]", item, None) for key, item in items if type(key) in (str, int)]
    elif kind in (list, tuple):
        yield from (Variable(f"{path}[{index}]", item, None) for index, item in enumerate(value[:_MOST_ITEMS]))
    elif kind is GeneratorType:
        if is_users(value.gi_frame):
            function = value.gi_frame.f_code.co_name
            yield from [Variable(f"{function}:{name}", item, None) for name, item in value.gi_frame.f_locals.items()]
    elif kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        for name, cell in cells if user_file(value.__code__.co_filename) else ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield Variable(f"{value.__name__}:{name}", cell.cell_contents, None)
    elif kind is MethodType:
        yield Variable(f"{path}.__self__", value.__self__, None)
    elif kind is functools.partial:
        yield from (Variable(f"{path}.{part}", getattr(value, part), None) for part in ("func", "args", "keywords"))
    elif issubclass(kind, type):
        shared = vars(value).items() if _is_users_module(sys.modules.get(value.__module__)) else ()
        members = [(name, member) for name, member in shared if _may_hold_state(member) and not name.startswith("__")]
        yield from (Variable(f"{path}.{name}", member, None) for name, member in members)
    elif not issubclass(kind, ModuleType):
        yield from _attributes(path, value)


def walk(depth: int = 5) -> Iterator[Variable]:
    """The variables of the running code and what they lead to, shortest names first. Then those of imported code."""
    frames, seen = user_frames(), set[int]()
    for roots in (_of_running_code(frames), _of_imported_code(frames)):
        yield from _walk(roots, depth, seen)


def walk_running(depth: int) -> Iterator[Variable]:
    """Only those of the running code, at a cost that no imported code adds to."""
    return _walk(_of_running_code(user_frames()), depth, set())


def walk_from(name: str, value: object, depth: int = 5) -> Iterator[Variable]:
    """The same for one object, which is given the name `name`."""
    return _walk(iter([Variable(name, value, None)]), depth, set())


def walk_globals(depth: int = 5) -> Iterator[Variable]:
    """The same without any function's own variables. It also works once the script has ended."""
    modules = (module for name, module in list(sys.modules.items()) if name == "__main__" or _is_users_module(module))
    return _walk((variable for module in modules for variable in _globals(vars(module))), depth, set())


def _walk(roots: Iterator[Variable], depth: int, seen: set[int]) -> Iterator[Variable]:
    queue = deque((variable, depth) for variable in roots)
    for _ in range(_MOST_VISITED):
        if not queue:
            return
        variable, left = queue.popleft()
        yield variable
        if left and not issubclass(type(variable.value), _LEAVES) and id(variable.value) not in seen:
            seen.add(id(variable.value))
            queue.extend((member, left - 1) for member in _members(variable.name, variable.value))
