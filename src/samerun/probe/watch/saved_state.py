"""Save all that the script's code can reach in a replay, and put it back afterwards.

The search begins at the modules and their arguments. As each function first runs, it goes on to the globals and the
attributes that the function names. Whatever cannot be saved, such as a file or an iterator, raises `NoReplay`.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import io
import logging
import sys
from array import ArrayType
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from samerun.callsite import user_file
from samerun.frameworks import watch_replay
from samerun.frameworks.protocols import Framework
from samerun.frameworks.watch_replay import NoReplay
from samerun.probe.core.containers import contents, holds, refill
from samerun.probe.core.variables import is_users_object
from samerun.probe.watch.tape import GeneratorState, generator_access

_MOST_OBJECTS, _LARGEST_ARRAY = 200_000, 2**26
VARYING_MODULES = {"time", "datetime", "os", "uuid", "secrets", "random", "numpy.random", "sys", "threading"}
"""Modules whose functions may answer differently at each call."""
_CONSTANTS = (str, bytes, int, float, complex, type(None), range, slice, Enum, logging.Logger)
_RAW_MEMORY = (bytearray, memoryview, ArrayType)
_ABSENT = object()


class SavedState:
    def __init__(self, framework: Framework) -> None:
        self.changed_outside = False
        """The code changed something outside its modules, so it had found that different the first time."""
        self.read_outside = False
        """The user's code could read something outside its modules that may have changed since."""
        self.libraries: set[str] = set()
        """The packages that define the classes of the modules."""
        self._framework, self._is_tensor = framework, framework.fingerprint.is_tensor
        self._adapter = watch_replay.adapter(framework.name)
        self._undo: list[Callable[[], None]] = []
        self._reached: dict[int, object] = {}
        self._fields: list[dict[str, Any]] = []
        """Copies of the attributes of the objects reached. Only those that the code names are followed."""
        self._names = {"forward", "backward", "__wrapped__"}
        self._found_code: set[CodeType] = set()
        self._generators: dict[int, GeneratorState] = {}
        self._generators_reached: set[int] = set()

    def rewind(self, table: Any, entries: Any) -> None:
        """Give a table of a module what it held at an earlier time."""
        if id(table) not in self._reached:
            self._reached[id(table)] = table
            self._undo.append(functools.partial(refill, table, contents(table)))
        refill(table, entries)

    def rewind_generators(self, generators: dict[int, GeneratorState]) -> None:
        """Each is left alone until the code reaches it, since a loader's thread may be drawing from it."""
        self._generators = generators
        for key in self._generators_reached.intersection(generators):
            generators[key].access.write(generators[key].state)

    def admit(self, modules: Sequence[object], tables: Sequence[Any]) -> None:
        """These modules are about to run, and these tables of theirs have been rewound."""
        self._reached |= {id(module): module for module in modules}
        attributes = [vars(module) for module in modules]
        # The framework's own code may change its tables, as when a hook is registered.
        private = [each for fields in attributes for name, each in fields.items() if name[0] == "_"]
        private = [each for each in private if isinstance(each, dict | list | set)]
        for table in private:
            self.rewind(table, contents(table))
        for module, fields in zip(modules, attributes, strict=True):
            self.libraries.update(base.__module__.partition(".")[0] for base in type(module).__mro__)
            self.reach([type(module), *self._follow(dict(fields))])
        followed_by_name = set(map(id, attributes))
        for table in (*tables, *private):
            if id(table) not in followed_by_name:
                self.reach(table.values() if isinstance(table, dict) else table)

    def reach(self, values: Iterable[object]) -> None:
        queue = list(values)
        while queue:
            value = queue.pop()
            if id(value) in self._reached or issubclass(type(value), _CONSTANTS):
                continue
            self._reached[id(value)] = value
            if len(self._reached) + len(queue) > _MOST_OBJECTS:
                raise NoReplay("the step reaches too many objects")
            queue += self._save(value)

    def _note_change(self, changed: bool) -> None:
        self.changed_outside = self.changed_outside or changed

    def _save(self, value: Any) -> Iterable[object]:
        """Returns what the value leads to."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind in (tuple, frozenset):
            return list(value)
        if self._is_tensor(value):
            rebind = self._adapter.rebinder(value)
            self._undo.append(lambda: self._note_change(rebind()))
            return self._follow(self._save_table(vars(value)))
        if kind is FunctionType:
            return self._save_function(value)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is BuiltinFunctionType or hasattr(kind, "__func__") or kind in (staticmethod, classmethod):
            return getattr(value, "__self__", None), getattr(value, "__func__", None)
        if kind is property:
            return value.fget, value.fset
        if issubclass(kind, functools.partial):
            return value.func, value.args, *value.keywords.values()
        if issubclass(kind, ModuleType):
            return self._save_python_module(value)
        if issubclass(kind, type):
            return self._save_class(value)
        if (access := generator_access(self._framework, value)) is not None:
            self._save_generator(id(value), GeneratorState(access, access.read()))
            return ()
        if numpy is not None and issubclass(kind, numpy.ndarray):
            self._save_array(value)
            return ()
        if hasattr(kind, "__next__") or issubclass(kind, io.IOBase):
            raise NoReplay(f"the step reaches a {kind.__name__}, whose state cannot be saved")
        return self._save_object(value)

    def _save_table(self, table: Any) -> Any:
        entries = contents(table)

        def undo() -> None:
            self._note_change(not holds(table, entries))
            refill(table, entries)

        self._undo.append(undo)
        return entries

    def _save_object(self, value: Any) -> Iterable[object]:
        kind, parts = type(value), list[object]()
        if issubclass(kind, dict | list | set | deque):
            entries = self._save_table(value)
            parts += entries.values() if isinstance(entries, dict) else entries
            self.read_outside = True
        elif issubclass(kind, UserDict | UserList | ChainMap):
            # Only the standard library's code names the attribute that holds the contents.
            parts += vars(value).values()
        elif issubclass(kind, tuple):
            parts += value
        elif issubclass(kind, _RAW_MEMORY) or (getattr(kind, "__slots__", None) and is_users_object(value)):
            raise NoReplay(f"the step reaches a {kind.__name__}, whose state cannot be saved")
        with contextlib.suppress(AttributeError):
            if type(fields := object.__getattribute__(value, "__dict__")) is dict and id(fields) not in self._reached:
                self._reached[id(fields)] = fields
                parts += self._follow(self._save_table(fields))
                self.read_outside = self.read_outside or is_users_object(value) or kind.__name__.endswith("Namespace")
        if self._framework.state.is_module(value):  # one that the code names itself, so that it was not rewound
            parts += [part for part in vars(value).values() if isinstance(part, dict)]
            self.libraries.update(base.__module__.partition(".")[0] for base in kind.__mro__)
        return [kind, *parts]

    def _follow(self, fields: dict[str, Any]) -> list[object]:
        if fields:
            self._fields.append(fields)
        return [each for name, each in fields.items() if name in self._names]

    def _save_function(self, function: FunctionType) -> Iterable[object]:
        self._found_code.add(function.__code__)
        is_users = user_file(function.__code__.co_filename) is not None
        parts: list[object] = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                held = cell.cell_contents
                if is_users:
                    self._undo.append(functools.partial(self._refill_cell, cell, held))
                    self.read_outside = self.read_outside or isinstance(held, int | float)
                # A library's decorator leads to the function that it wraps.
                if is_users or callable(held):
                    parts.append(held)
        if is_users:
            parts += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            parts += self._follow(self._save_table(vars(function)))
        return parts

    def _refill_cell(self, cell: CellType, held: object) -> None:
        self._note_change(cell.cell_contents is not held)
        cell.cell_contents = held

    def _save_class(self, cls: type) -> Iterable[object]:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        before = dict(vars(cls))
        # The main module has no file once the script has ended.
        files = (file, *(each.__code__.co_filename for each in before.values() if type(each) is FunctionType))
        if not any(map(user_file, filter(None, files))):
            return ()

        def undo() -> None:
            for name in {*before, *vars(cls)}:
                if (held := before.get(name, _ABSENT)) is not vars(cls).get(name, _ABSENT):
                    self.changed_outside = True
                    delattr(cls, name) if held is _ABSENT else setattr(cls, name, held)

        self._undo.append(undo)
        methods = (each for each in before.values() if callable(each) or isinstance(each, property | classmethod))
        return [*cls.__bases__, *methods, *self._follow(before)]

    def _save_python_module(self, module: ModuleType) -> Iterable[object]:
        fields = object.__getattribute__(module, "__dict__")  # not `vars`, which would load a lazy module
        name, file = fields.get("__name__"), fields.get("__file__")
        self.read_outside = self.read_outside or name in VARYING_MODULES
        if isinstance(file, str) and user_file(file):
            self.read_outside = True
            return self._follow(self._save_table(fields))
        if name == "numpy":
            return self._follow({"random": fields.get("random")})
        return self._follow(dict(fields)) if name in ("random", "numpy.random") else ()

    def _save_generator(self, key: int, now: GeneratorState) -> None:
        is_rewound = key in self._generators

        def undo() -> None:
            self._note_change(not is_rewound and now.access.mark(now.access.read()) != now.access.mark(now.state))
            now.access.write(now.state)

        self._undo.append(undo)
        self._generators_reached.add(key)
        if is_rewound:
            now.access.write(self._generators[key].state)

    def _save_array(self, array: Any) -> None:
        if not array.flags.writeable:
            return
        if array.nbytes > _LARGEST_ARRAY or array.dtype.hasobject:
            raise NoReplay("the step reaches an array that is too large to copy")
        before, self.read_outside = array.copy(), True

        def undo() -> None:
            if array.tobytes() != before.tobytes():
                self.changed_outside, array[...] = True, before

        self._undo.append(undo)

    def _save_global(self, variables: dict[str, Any], name: str) -> None:
        held, self.read_outside = variables.get(name, _ABSENT), True

        def undo() -> None:
            self._note_change(variables.get(name, _ABSENT) is not held)
            if held is _ABSENT:
                variables.pop(name, None)
            else:
                variables[name] = held

        self._undo.append(undo)

    def enter(self, frame: FrameType, *, is_users: bool) -> None:
        """A function is about to run for the first time."""
        code, variables = frame.f_code, frame.f_globals
        if is_users and code not in self._found_code:
            raise NoReplay(f"the step runs {code.co_name}, whose state is not known")
        self._found_code.update(each for each in code.co_consts if isinstance(each, CodeType))
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))} - self._names
        self._names |= names
        values = [fields[name] for fields in self._fields for name in names.intersection(fields)]
        for instruction in dis.get_instructions(code):
            if not instruction.opname.endswith("_GLOBAL"):
                continue
            name, value = instruction.argval, variables.get(instruction.argval)
            if is_users and not instruction.opname.startswith("LOAD"):
                self._save_global(variables, name)
            elif is_users and (self._is_tensor(value) or isinstance(value, int | float)) and not name.isupper():
                self.read_outside = True
            if is_users or issubclass(type(value), ModuleType):
                values.append(value)
        self.reach(values)

    def put_back(self) -> None:
        while self._undo:
            self._undo.pop()()
