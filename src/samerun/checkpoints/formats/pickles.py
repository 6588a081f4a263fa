"""Parse and write pickles as data. A call in a pickle becomes a `Call`: nothing is imported, looked up or run.

`pickle.Unpickler` cannot serve, even restricted: it loads every array, allocates what a length field claims, and can be
made to hash a structure of any size.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from samerun.checkpoints.stored import OverLimit, Stored, raw

PERSISTENT = "persistent id"
"""The name of the `Call` that stands for a reference out of the pickle."""

_MOST_OPERATIONS = 5_000_000
_MOST_MARKS = 1000
_LONGEST_KEPT = 1024


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(eq=False)
class Call:
    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Span:
    """Long bytes or text, left where they lie."""

    start: int
    length: int
    utf8: bool


@dataclass(frozen=True)
class Parsed:
    value: Any
    globals: tuple[str, ...]
    references: tuple[Call, ...]
    operations: int


_NUMBERS = {pickle.BININT: "<i", pickle.BININT1: "<B", pickle.BININT2: "<H", pickle.BINFLOAT: ">d"}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
_TEXT = {pickle.SHORT_BINUNICODE: "<B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_BYTES = {pickle.SHORT_BINBYTES: "<B", pickle.BINBYTES: "<I", pickle.BINBYTES8: "<Q", pickle.BYTEARRAY8: "<Q"}
_PYTHON2_TEXT = {pickle.SHORT_BINSTRING: "<B", pickle.BINSTRING: "<I"}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}


def _cheap_to_hash(key: Any) -> bool:
    if isinstance(key, int):
        return abs(key) < 2**60  # larger ones can be chosen to collide
    return key is None or isinstance(key, str | bytes | float | Call | Global | Span)


def as_key(key: Any) -> Any:
    parts = key if isinstance(key, tuple) and len(key) <= 8 else (key,)
    return key if all(map(_cheap_to_hash, parts)) else Call("key")


class _Parser:
    def __init__(self, file: BinaryIO, end: int) -> None:
        self.file, self.end = file, end
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.globals: dict[str, None] = {}
        self.references: list[Call] = []

    def _value_operations(self) -> dict[bytes, Callable[[Any], Any]]:
        """The operations that push a value."""
        return {
            **dict.fromkeys(_NUMBERS, lambda code: self.number(_NUMBERS[code])),
            **dict.fromkeys(_CONSTANTS, _CONSTANTS.__getitem__),
            **dict.fromkeys(_TEXT, lambda code: self.sized(_TEXT[code], "utf-8")),
            **dict.fromkeys(_BYTES, lambda code: self.sized(_BYTES[code], None)),
            **dict.fromkeys(_PYTHON2_TEXT, lambda code: self.sized(_PYTHON2_TEXT[code], "latin-1")),
            **dict.fromkeys(_TUPLES, lambda code: tuple(self.pop(_TUPLES[code]))),
            **dict.fromkeys((pickle.REDUCE, pickle.NEWOBJ), lambda _: self.call(*self.pop(2))),
            **dict.fromkeys((pickle.EMPTY_LIST, pickle.EMPTY_SET), lambda _: []),
            **dict.fromkeys((pickle.LIST, pickle.FROZENSET), lambda _: self.marked()),
            pickle.EMPTY_DICT: lambda _: {},
            pickle.TUPLE: lambda _: tuple(self.marked()),
            pickle.LONG1: lambda _: int.from_bytes(self.take(self.number("<B")), "little", signed=True),
            pickle.INT: lambda _: int(self.line()),  # as Python 2 writes one of over 32 bits
            pickle.LONG4: lambda _: Call("builtins.int", (self.sized("<I", None),)),
            pickle.BINGET: lambda _: self.memo[self.number("<B")],
            pickle.LONG_BINGET: lambda _: self.memo[self.number("<I")],
            pickle.DUP: lambda _: self.stack[-1],
            pickle.GLOBAL: lambda _: self.named(self.line(), self.line()),
            pickle.STACK_GLOBAL: lambda _: self.named(*self.pop(2)),
            pickle.NEWOBJ_EX: lambda _: self.call(*self.pop(3)[:2]),
            pickle.OBJ: lambda _: self.call(self.marked()[0], ()),
            pickle.BINPERSID: lambda _: self.reference(self.stack.pop()),
        }

    def _actions(self) -> dict[bytes, Callable[[], Any]]:
        return {
            pickle.PROTO: lambda: self.take(1),
            pickle.FRAME: lambda: self.take(8),
            pickle.READONLY_BUFFER: lambda: None,
            pickle.MARK: self.mark,
            pickle.POP: lambda: self.stack.pop() if self.stack else self.marked(),
            pickle.POP_MARK: self.marked,
            pickle.MEMOIZE: lambda: self.remember(len(self.memo)),
            pickle.BINPUT: lambda: self.remember(self.number("<B")),
            pickle.LONG_BINPUT: lambda: self.remember(self.number("<I")),
            pickle.APPEND: lambda: self.append(self.pop(1)),
            pickle.APPENDS: lambda: self.append(self.marked()),
            pickle.ADDITEMS: lambda: self.append(self.marked()),
            pickle.SETITEM: lambda: self.set_items(self.pop(2)),
            pickle.SETITEMS: lambda: self.set_items(self.marked()),
            pickle.BUILD: lambda: self.build(self.stack.pop()),
        }

    def parse(self) -> Parsed:
        makers, actions = self._value_operations(), self._actions()
        for operations in range(_MOST_OPERATIONS):
            code = self.take(1)
            if maker := makers.get(code):
                value = maker(code)  # first, for it may replace the stack
                self.stack.append(value)
            elif action := actions.get(code):
                action()
            elif code == pickle.STOP:
                if self.outer or len(self.stack) != 1 or self.file.tell() > self.end:
                    raise ValueError("its pickle ends in the middle of an object")
                return Parsed(self.stack[0], tuple(self.globals), tuple(self.references), operations)
            else:
                raise ValueError(f"byte {self.file.tell() - 1} is not an operation of a binary pickle")
        raise OverLimit(f"pickle of over {_MOST_OPERATIONS:,} operations, which is about 100,000 tensors")

    def take(self, length: int) -> bytes:
        data = self.file.read(length)
        if len(data) != length:
            raise EOFError("it ends in the middle of its pickle")
        return data

    def number(self, form: str) -> Any:
        return struct.unpack(form, self.take(struct.calcsize(form)))[0]

    def line(self) -> str:
        data = self.file.readline(_LONGEST_KEPT)
        if not data.endswith(b"\n"):
            self.take(1)
            raise ValueError("a line of its pickle has no end")
        return data[:-1].decode()

    def sized(self, form: str, encoding: str | None) -> str | bytes | Span:
        length = self.number(form)
        if length <= _LONGEST_KEPT:
            data = self.take(length)
            return data.decode(encoding, "surrogatepass") if encoding else data
        start = self.file.tell()
        if length > self.end - start:
            raise EOFError(f"an item claims {length:,} bytes, and only {self.end - start:,} are left")
        self.file.seek(length, io.SEEK_CUR)
        return Span(start, length, encoding == "utf-8")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def mark(self) -> None:
        if len(self.outer) >= _MOST_MARKS:
            raise OverLimit("pickle that is nested too deeply")
        self.outer.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        values, self.stack = self.stack, self.outer.pop()
        return values

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def named(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a class name is not text")
        module = {"__builtin__": "builtins"}.get(module, module).replace("numpy._core", "numpy.core")
        self.globals[f"{module}.{name}"] = None
        return Global(f"{module}.{name}")

    def reference(self, target: Any) -> Call:
        self.references.append(Call(PERSISTENT, (target,)))
        return self.references[-1]

    def call(self, function: Any, args: Any) -> Call:
        if isinstance(function, Call) and function.name == PERSISTENT:  # legacy torch saves a module's class so
            function = function.args[0][1]
        return Call(function.name, args if isinstance(args, tuple) else (args,))

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.elements if isinstance(target, Call) else target).extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        pairs = zip(map(as_key, values[::2]), values[1::2], strict=True)
        (target.items if isinstance(target, Call) else target).update(pairs)

    def build(self, state: Any) -> None:
        self.stack[-1].state = state


def parse(file: BinaryIO, end: int) -> Parsed:
    """The pickle at the file's position. It must be over by `end`."""
    return _Parser(file, end).parse()


def dump(value: Any, protocol: int, tensor: Callable[[Stored], Call]) -> Iterator[bytes | memoryview]:
    """A pickle in pieces, each tensor as the call that `tensor` gives. Within that call, a `Stored` is its bytes."""
    yield pickle.PROTO + bytes([protocol])
    yield from _pieces(value, tensor)
    yield pickle.STOP


def _pieces(value: Any, tensor: Callable[[Stored], Call] | None) -> Iterator[bytes | memoryview]:
    if isinstance(value, Stored):
        if tensor is None:
            yield pickle.BINBYTES8 + struct.pack("<Q", value.nbytes)
            yield raw(value.read())
        else:
            yield from _pieces(tensor(value), None)
    elif isinstance(value, Call):
        yield from _call_pieces(value, tensor)
    elif isinstance(value, dict | list | tuple):
        if isinstance(value, dict):
            start, members, end = pickle.EMPTY_DICT, [part for pair in value.items() for part in pair], pickle.SETITEMS
        else:
            start, end = (pickle.EMPTY_LIST, pickle.APPENDS) if isinstance(value, list) else (b"", pickle.TUPLE)
            members = list(value)
        yield start + pickle.MARK
        for member in members:
            yield from _pieces(member, tensor)
        yield end
    else:
        yield _atom(value)


def _call_pieces(call: Call, tensor: Callable[[Stored], Call] | None) -> Iterator[bytes | memoryview]:
    if call.name == PERSISTENT:
        yield from _pieces(call.args[0], tensor)
        yield pickle.BINPERSID
        return
    yield _atom(Global(call.name))
    yield from _pieces(call.args, tensor)
    yield pickle.REDUCE
    if call.state is not None:
        yield from _pieces(call.state, tensor)
        yield pickle.BUILD


def _atom(value: Any) -> bytes:
    if isinstance(value, Global):
        module, _, name = value.name.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()
    if isinstance(value, str | bytes):
        data = value if isinstance(value, bytes) else value.encode("utf-8", "surrogatepass")
        return (
            (pickle.BINBYTES if isinstance(value, bytes) else pickle.BINUNICODE) + struct.pack("<I", len(data)) + data
        )
    return pickle.dumps(value if isinstance(value, int | float) else None, 2)[2:-1]
