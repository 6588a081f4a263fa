"""Give meaning to a parsed pickle: the calls that numpy, torch and Paddle write become values; the rest stay inert."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints.formats.pickles import PERSISTENT, Call, Global, Parsed, Span, as_key
from samerun.checkpoints.stored import Array, OverLimit, Stored, UnknownObject, as_bytes, guarded, sizes

Meaning = Callable[["Interpreter", Call], Any]

_DEEPEST = 64
_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_ARRAY = re.compile(r"\.(_rebuild_tensor(_v[23])?|_reconstruct|_frombuffer)$")
_HARMLESS = re.compile(r"numpy\.(ndarray|dtype)|torch\.(\w*Storage|storage\.\w+Storage|b?float\w+|u?int\d+)")
_TABLES = ("_parameters", "_buffers", "_modules")
_SCALARS = (bool, int, float, str, type(None))


class Interpreter:
    def __init__(
        self, path: Path, fetch: Callable[[int, int], bytes], meanings: Mapping[str, Meaning] | None = None
    ) -> None:
        """`fetch` gives the bytes of a span. `meanings` adds the calls of one format."""
        self.path, self.fetch = path, fetch
        self.meanings = {**_MEANINGS, **(meanings or {})}
        self._open: set[int] = set()
        self._budget = 0
        self._attributes: list[Any] = []

    def tree(self, parsed: Parsed) -> Any:
        # A pickle can name one list many times over, so that a few bytes unfold into billions of items.
        self._budget = 20_000 + 4 * parsed.operations
        return self.value(parsed.value)

    def unknown(self, parsed: Parsed) -> tuple[str, ...]:
        known = self.meanings.keys() - {"builtins.eval"}
        return tuple(name for name in parsed.globals if name not in known and not _HARMLESS.fullmatch(name))

    def set_aside(self, attributes: Any) -> None:
        """Keep what a module holds outside its state dict."""
        self._attributes.append(attributes)

    def attributes(self) -> UnknownObject | None:
        return self.inert("attributes", self._attributes) if self._attributes else None

    def spend(self, items: int) -> None:
        self._budget -= items
        if self._budget < 0:
            raise ValueError("it unfolds into far more items than it holds")

    def value(self, node: Any) -> Any:
        self.spend(1)
        if not isinstance(node, dict | list | tuple | Call):
            if isinstance(node, Span):
                return self.inert(f"{node.length:,} bytes", node)
            return UnknownObject(node.name) if isinstance(node, Global) else node
        if id(node) in self._open:
            raise ValueError("it contains itself")
        if len(self._open) >= _DEEPEST:
            raise OverLimit(f"pickle that is nested too deeply, beyond {_DEEPEST} levels")
        self._open.add(id(node))
        try:
            if isinstance(node, Call):
                return self.meanings.get(node.name, _unknown)(self, node)
            if isinstance(node, dict):
                return {self._key(key): self.value(member) for key, member in node.items()}
            return type(node)(map(self.value, node))
        finally:
            self._open.discard(id(node))

    def inert(self, name: str, node: Any, fields: Mapping[str, Any] | None = None) -> UnknownObject:
        return UnknownObject(name, fields or {}, guarded(self.path)(lambda: list(self._values_in(node))))

    def _values_in(self, root: Any) -> Iterator[object]:
        waiting, seen = [root], set()
        while waiting:
            if isinstance(node := waiting.pop(), (*_SCALARS, bytes, Global, Stored)):
                yield node.name if isinstance(node, Global) else node
                continue
            if id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, Span):
                yield as_bytes(self.path, self.fetch, node.start, node.length)
            elif isinstance(node, Call) and _ARRAY.search(node.name) and node.name in self.meanings:
                if isinstance(array := self.meanings[node.name](self, node), Stored):
                    yield array
                else:
                    waiting += [node.state, node.args]
            elif isinstance(node, Call) and node.name == PERSISTENT and PERSISTENT in self.meanings:
                yield from self.meanings[PERSISTENT](self, node).inside()
            elif isinstance(node, Call):
                waiting += [node.elements, node.items, node.state, node.args, node.name]
            elif isinstance(node, dict):
                waiting += (part for key, member in reversed(node.items()) for part in (member, key))
            elif isinstance(node, list | tuple):
                waiting += reversed(node)

    def _key(self, node: Any) -> Any:
        if isinstance(node, tuple):
            return str(tuple(map(self._key, node)))
        key = self.value(node)
        return key if isinstance(key, _SCALARS) else f"<{type(key).__name__} {self._budget}>"

    def bytes_of(self, node: Any) -> tuple[range, Callable[[], bytes]]:
        """The lengths that some bytes may have, and how to get them. Protocol 2 writes bytes as UTF-8 text."""
        if isinstance(node, Call) and node.name in ("_codecs.encode", "builtins.bytes"):
            node = node.args[0] if node.args else b""
        if isinstance(node, Span):
            lengths = range((node.length + 1) // 2 if node.utf8 else node.length, node.length + 1)
            if node.utf8:
                return lengths, lambda: self.fetch(node.start, node.length).decode().encode("latin-1")
            return lengths, lambda: self.fetch(node.start, node.length)
        data = node.encode("latin-1") if isinstance(node, str) else node
        if not isinstance(data, bytes):
            raise ValueError("an array has no data")
        return range(len(data), len(data) + 1), lambda: data


def _array(interpreter: Interpreter, data: Any, dtype: Call, claimed: Any, fortran: bool) -> Stored | UnknownObject:
    code = dtype.args[0]
    if not (isinstance(code, str) and _NUMERIC.fullmatch(code)):
        return interpreter.inert("numpy.ndarray", (code, claimed, data))
    shape, native = sizes(claimed), numpy.dtype(code)
    written = native.newbyteorder(">" if dtype.state[1] == ">" else "<")
    lengths, get = interpreter.bytes_of(data)
    if math.prod(shape) * native.itemsize not in lengths:
        raise ValueError("an array's shape does not fit its data")

    @guarded(interpreter.path)
    def read() -> Array:
        return numpy.frombuffer(get(), written).reshape(shape, order="F" if fortran else "C").astype(native, copy=False)

    return Stored(native.name, shape, read)


def _reconstructed(interpreter: Interpreter, call: Call) -> Stored | UnknownObject:
    _, shape, dtype, fortran, data = call.state[:5]
    return _array(interpreter, data, dtype, shape, fortran is True)


def _from_buffer(interpreter: Interpreter, call: Call) -> Stored | UnknownObject:
    data, dtype, shape, order = call.args[:4]
    if order not in ("C", "F"):
        return interpreter.inert("numpy.ndarray", call.args)
    return _array(interpreter, data, dtype, shape, order == "F")


def _scalar(interpreter: Interpreter, call: Call) -> Any:
    array = _array(interpreter, call.args[1], call.args[0], (), False)
    return array.read().item() if isinstance(array, Stored) else interpreter.inert("numpy scalar", call.args)


def _mapping(interpreter: Interpreter, call: Call) -> Any:
    pairs = call.args[0] if call.args and isinstance(call.args[0], list | dict) else []  # as Python 2 and Counter do
    given = pairs if isinstance(pairs, dict) else {as_key(key): member for key, member in pairs}
    return interpreter.value({**given, **call.items})


def _sequence(interpreter: Interpreter, call: Call) -> Any:
    members = interpreter.value(call.args[0]) if call.args else ()
    match members:
        case (str(name), Stored() as tensor) if call.name == "builtins.tuple":  # a tensor within Paddle's nested form
            return dataclasses.replace(tensor, internal=name, place=name)
    return members


def _eval(interpreter: Interpreter, call: Call) -> Any:
    """Paddle writes a low-level tensor as `eval("data", {"data": array})`."""
    match call.args:
        case ("data", {"data": array}):
            return interpreter.value(array)
    return UnknownObject(call.name)


def _unknown(interpreter: Interpreter, call: Call) -> Any:
    if call.items:  # a subclass of dict
        return interpreter.value(call.items)
    state = call.state if isinstance(call.state, dict) else {}
    if "_parameters" in state or (call.name.startswith("__torch__.") and state):
        return _module_weights(interpreter, call)
    interpreter.spend(len(state))
    plain = {key: member for key, member in state.items() if isinstance(key, str) and isinstance(member, _SCALARS)}
    return interpreter.inert(call.name, call, plain)


def _module_weights(interpreter: Interpreter, module: Call) -> dict[str, Any]:
    """The state dict of a torch module that was pickled whole, or scripted."""
    state, layer = module.state, module.name.rpartition(".")[2].lower()
    interpreter.spend(len(state))
    if "_parameters" in state:
        tables = (state.get(table, {}) for table in _TABLES)
        members = {key: member for table in tables for key, member in interpreter.value(table).items()}
        passing = interpreter.value(state.get("_non_persistent_buffers_set", ()))
        interpreter.set_aside([member for key, member in state.items() if key not in _TABLES])
    else:
        members, passing = interpreter.value(state), ()
        interpreter.set_aside([raw for key, raw in state.items() if not isinstance(members.get(key), Stored | dict)])
    weights: dict[str, Any] = {}
    for key, member in members.items():
        if isinstance(member, Stored) and key not in passing:
            weights[key] = dataclasses.replace(member, layer=layer if layer in ("linear", "embedding") else None)
        elif isinstance(member, dict):
            interpreter.spend(len(member) * (len(str(key)) // 64))
            weights.update({f"{key}.{name}": tensor for name, tensor in member.items()})
        elif isinstance(member, Stored):
            interpreter.set_aside(member)
        elif isinstance(member, UnknownObject) and "_parameters" in state and key not in passing:
            weights[key] = member  # a sparse or sharded tensor, or a submodule that pickles itself its own way
    return weights


_MEANINGS: dict[str, Meaning] = {
    "numpy.core.multiarray._reconstruct": _reconstructed,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    **dict.fromkeys(("_codecs.encode", "builtins.bytes"), lambda it, call: it.inert("bytes", call)),
    **dict.fromkeys(("collections.OrderedDict", "collections.defaultdict", "builtins.dict"), _mapping),
    "collections.Counter": _mapping,
    **dict.fromkeys(("builtins.tuple", "builtins.set", "builtins.frozenset", "torch.Size"), _sequence),
}
PADDLE_MEANINGS: dict[str, Meaning] = {"builtins.eval": _eval}
