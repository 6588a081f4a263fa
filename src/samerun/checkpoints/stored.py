"""What every reader gives back: a tree of plain values, whose tensors stay on disk until they are asked for."""

from __future__ import annotations

import contextlib
import enum
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from samerun.errors import CheckpointError

Array = numpy.ndarray[Any, Any]
Shape = tuple[int, ...]

_MOST_AXES = 32


def numpy_type(dtype: str) -> numpy.dtype[Any]:
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (teaches numpy these types; it takes a second, so it waits until values are read)
    return numpy.dtype(dtype)


def width(dtype: str) -> int:
    """The bytes of one value."""
    return 2 if dtype == "bfloat16" else 1 if dtype.startswith("float8") else numpy.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read yet."""

    dtype: str
    shape: Shape
    read: Callable[[], Array]
    internal: str | None = None
    """Paddle's own name for it, such as `linear_0.w_0`."""
    place: Hashable = None
    """Identifies the tensor's memory, so it is equal for tied tensors. None where the format cannot tie tensors."""
    layer: str | None = None
    """`linear` or `embedding`, where the class of its layer is known."""
    read_part: Callable[[int, int], Array] | None = None
    """Reads so many values of a vector from a start, without reading the rest. Only torch's files offer it."""

    @classmethod
    def of(cls, array: Array) -> Stored:
        return cls(array.dtype.name, array.shape, lambda: array)

    def cut(self, start: int, count: int) -> Stored:
        """A part of a vector."""
        read_part = self.read_part
        if read_part is None or sum(sizes([start, count])) > self.count:
            raise ValueError("a part of a tensor reaches beyond it")
        return Stored(self.dtype, (count,), lambda: read_part(start, count))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * width(self.dtype)


@dataclass(frozen=True)
class UnknownObject:
    """Stands for a pickled object of a class that samerun does not know. It was never built."""

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Those of its attributes that are plain numbers and text."""
    inside: Callable[[], Iterable[object]] = field(default=tuple, compare=False, repr=False)
    """Finds what it holds, at any depth: tensors and long texts as `Stored`, plain values, and names of classes."""

    @property
    def is_tensor(self) -> bool:
        """Whether the object is a kind of tensor, such as a sparse, quantized or sharded one."""
        return self.name.startswith(("torch._utils._rebuild", "torch._tensor.", "torch.storage."))


@dataclass(frozen=True)
class Document:
    """One file as it was saved, or a set of shards."""

    format: str
    framework: str | None
    tree: Any
    layout: str | None
    """The framework whose names and axes the tensors follow, if the file says."""
    ordered: bool = True
    """Whether the tensors come in the model's own order."""
    classes: tuple[str, ...] = ()
    """The unknown classes and functions that it names."""
    parts: tuple[Path, ...] = ()
    """Further files that it consists of."""
    attributes: UnknownObject | None = None
    """What modules that were pickled whole hold outside their state dicts. None if the file has no such module."""


class Damage(enum.Enum):
    TRUNCATED = "truncated"
    EMPTY = "empty"
    LFS_POINTER = "lfs-pointer"
    CORRUPT = "corrupt"
    UNSUPPORTED = "unsupported"
    MISSING = "missing"


class Unreadable(CheckpointError):
    def __init__(self, message: str, damage: Damage = Damage.CORRUPT) -> None:
        super().__init__(message)
        self.damage = damage


class OverLimit(Exception):
    """The file may be sound, but reading on would take too long. The message completes "samerun reads no "."""


_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(struct.error, zlib.error, zipfile.BadZipFile),
)


@contextlib.contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Readers raise EOFError for a file that ends early, and whatever comes naturally for one that makes no sense."""
    try:
        yield
    except EOFError as error:
        advice = "A save, copy or download was cut short: fetch it again, or use an earlier checkpoint."
        raise Unreadable(f"{path} is truncated: {error}. {advice}", Damage.TRUNCATED) from error
    except OverLimit as error:
        advice = "If it is a checkpoint, save its state dict alone, or as safetensors."
        raise Unreadable(f"{path} is over a limit: samerun reads no {error}. {advice}", Damage.UNSUPPORTED) from error
    except _MALFORMED as error:
        reason = str(error)[:200] if type(error) in (ValueError, zipfile.BadZipFile) else "its structure makes no sense"
        raise Unreadable(f"{path} is corrupt: {reason}. Fetch it again, or use an earlier checkpoint.") from error
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror or error}.", Damage.MISSING) from error


def sizes(claimed: Any) -> Shape:
    """A shape or strides, as a file claims them."""
    if not isinstance(claimed, list | tuple) or len(claimed) > _MOST_AXES:
        raise ValueError("a tensor has no valid shape")
    if not all(type(size) is int and 0 <= size < 2**63 for size in claimed):
        raise ValueError("a tensor has no valid shape")
    return tuple(claimed)


def read_range(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(length)
    if len(data) != length:
        raise EOFError(f"it ends before byte {start + length:,}")
    return data


def at(path: Path, start: int, dtype: str, shape: Shape) -> Stored:
    """A little-endian tensor that lies whole in a file. The caller has checked that the file is long enough."""

    @guarded(path)
    def read() -> Array:
        return numpy.frombuffer(read_range(path, start, tensor.nbytes), numpy_type(dtype)).reshape(shape)

    tensor = Stored(dtype, shape, read)
    return tensor


def as_bytes(path: Path, fetch: Callable[[int, int], bytes], start: int, length: int) -> Stored:
    """Bytes of no known meaning, as a tensor, so that they can be compared."""
    return Stored("uint8", (length,), guarded(path)(lambda: numpy.frombuffer(fetch(start, length), numpy.uint8)))


def raw(array: Array) -> memoryview:
    """The bytes of an array in row order, without a copy if it lies so."""
    return numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data


def same_bits(first: Array, second: Array) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return numpy.array_equal(numpy.asarray(raw(first)), numpy.asarray(raw(second)))


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few of a collection of names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
