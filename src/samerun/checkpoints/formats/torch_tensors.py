"""How torch pickles a tensor: as a view of a storage, whose bytes lie outside the pickle."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from samerun.checkpoints import stored
from samerun.checkpoints.formats.objects import Interpreter, Meaning
from samerun.checkpoints.formats.pickles import PERSISTENT, Call, Global
from samerun.checkpoints.stored import Array, Stored, UnknownObject, guarded, sizes

ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_UNTYPED = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
DTYPES = (*_UNTYPED, *_STORAGES.values())
_QUANTIZED = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"}
_LAZY_CHANGES = {"conj": numpy.conjugate, "neg": numpy.negative}
_MOST_REPEATED_BYTES = 1 << 26


class Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


def storage_of(reference: Call) -> Storage:
    _, kind, key, _device, count = reference.args[0][:5]
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    dtype = "uint8" if name == "Untyped" else _STORAGES.get(name) or _QUANTIZED[name]
    if reference.name != PERSISTENT or not isinstance(key, str):
        raise ValueError("a tensor has no storage")
    return Storage(key, dtype, sizes([count])[0] * stored.width(dtype))


def meanings(reader: Callable[[Storage], Callable[[int, int], bytes]], *, swapped: bool = False) -> dict[str, Meaning]:
    """`reader` checks that a storage exists, and gives a function from an offset and a length to its bytes."""

    def tensor(interpreter: Interpreter, call: Call) -> Any:
        storage = storage_of(call.args[0])
        dtype = call.args[6].name.removeprefix("torch.") if call.name.endswith("v3") else storage.dtype
        if dtype not in DTYPES:
            return UnknownObject(call.name)
        (offset,), shape, strides = sizes(call.args[1:2]), sizes(call.args[2]), sizes(call.args[3])
        width, count = stored.width(dtype), math.prod(shape)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if count else 0
        if count and (offset + extent) * width > storage.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        if (count - extent) * width > _MOST_REPEATED_BYTES:
            raise ValueError(f"a tensor claims {count:,} values, and its storage holds {extent:,}")
        get = reader(storage)
        # `x.conj()` and its `imag` share the storage of x, and say so only in a last argument.
        flags = call.args[-1] if isinstance(call.args[-1], dict) else {}
        lazy = tuple(change for flag, change in _LAZY_CHANGES.items() if flags.get(flag) is True)

        @guarded(interpreter.path)
        def read() -> Array:
            kind = stored.numpy_type(dtype)
            if not count:
                return numpy.zeros(shape, kind)
            flat = numpy.frombuffer(get(offset * width, extent * width), kind)
            steps = [stride * width if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
            array = numpy.ndarray(shape, kind, (flat.byteswap() if swapped else flat).view(numpy.uint8), 0, steps)
            for change in lazy:
                array = numpy.asarray(change(array))
            return array

        def read_part(start: int, length: int) -> Array:
            args = (call.args[0], offset + start * strides[0], (length,), *call.args[3:])
            return numpy.asarray(tensor(interpreter, Call(call.name, args)).read())

        place = (interpreter.path, storage.key, offset, shape, strides, dtype, lazy)
        return Stored(dtype, shape, read, place=place, read_part=read_part if len(shape) == 1 else None)

    def bare_storage(interpreter: Interpreter, call: Call) -> Any:
        """A storage that is no dense tensor's, such as a quantized tensor's, as its bytes."""
        if call.args[0][0] != "storage":
            return interpreter.inert(call.name, call.args)
        storage = storage_of(call)
        return interpreter.inert("torch.Storage", stored.as_bytes(interpreter.path, reader(storage), 0, storage.nbytes))

    def wrapped(interpreter: Interpreter, call: Call) -> Any:
        return interpreter.value(call.args[0])

    def from_device(interpreter: Interpreter, call: Call) -> Any:
        """A tensor saved from a TPU.

        It went through numpy, which turned bfloat16 into float32, so its dtype is restored.
        """
        held, dtype = wrapped(interpreter, call), call.args[1].name.removeprefix("torch.")
        if not isinstance(held, Stored) or dtype not in _STORAGES.values():
            return UnknownObject(call.name)
        return dataclasses.replace(held, dtype=dtype, read=lambda: held.read().astype(stored.numpy_type(dtype)))

    def subclassed(interpreter: Interpreter, call: Call) -> Any:
        return interpreter.value(Call(call.args[0].name, call.args[2]))

    return {
        **{f"torch._utils._rebuild_tensor{version}": tensor for version in ("", "_v2", "_v3")},
        **{f"torch._utils._rebuild_parameter{variant}": wrapped for variant in ("", "_with_state")},
        **{f"torch._utils._rebuild_device_tensor_from_{way}": from_device for way in ("numpy", "cpu_tensor")},
        "torch._utils._rebuild_xla_tensor": from_device,
        "torch.nn.parameter.Parameter": wrapped,
        PERSISTENT: bare_storage,
        "torch._tensor._rebuild_from_type_v2": subclassed,
    }


def as_call(tensor: Stored, key: str) -> Call:
    """The pickled form of a tensor that fills the storage `key`."""
    strides = tuple(math.prod(max(size, 1) for size in tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    typed = next((name for name, dtype in _STORAGES.items() if dtype == tensor.dtype), None)
    kind, count = (f"torch.{typed}Storage", tensor.count) if typed else ("torch.storage.UntypedStorage", tensor.nbytes)
    storage = Call(PERSISTENT, (("storage", Global(kind), key, "cpu", count),))
    args = (storage, 0, tensor.shape, strides, False, Call("collections.OrderedDict"))
    if typed:
        return Call("torch._utils._rebuild_tensor_v2", args)
    return Call("torch._utils._rebuild_tensor_v3", (*args, Global(f"torch.{tensor.dtype}")))
