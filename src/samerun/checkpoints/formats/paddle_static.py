"""The weights of Paddle's older static graphs: a folder with one file for each variable, named after it."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterator
from pathlib import Path

from samerun.checkpoints import stored
from samerun.checkpoints.stored import Damage, Document, Stored, Unreadable

ENDINGS = (".pdiparams",)
_HEADER = struct.Struct("<IQIi")
"""A version, the number of sequence levels, another version and the length of the description."""
_DTYPES = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8"}
_DTYPES |= {21: "int8", 22: "bfloat16"}
_DTYPE_FIELD, _SIZE_FIELD = 0x08, 0x10
_LONGEST_DESCRIPTION = 400


def _is_variable(head: bytes) -> bool:
    return head[:16] == bytes(16) and head[17:21] == bytes([0, 0, 0, _DTYPE_FIELD])


def _variables(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix != ".pdiparams":
            with path.open("rb") as file:
                if _is_variable(file.read(_HEADER.size + 1)):
                    yield path


def recognises(path: Path, head: bytes) -> bool:
    return any(_variables(path)) if path.is_dir() else _is_variable(head)


def _numbers(message: bytes) -> Iterator[int]:
    """The description is a protobuf message that consists of variable-length integers alone."""
    value = shift = 0
    for byte in message:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _variable(path: Path) -> Stored:
    size = path.stat().st_size
    *_, length = _HEADER.unpack(stored.read_range(path, 0, _HEADER.size))
    if not 0 < length <= _LONGEST_DESCRIPTION:
        raise ValueError(f"the description of its tensor claims {length:,} bytes")
    numbers = list(_numbers(stored.read_range(path, _HEADER.size, length)))
    fields = list(zip(numbers[::2], numbers[1::2], strict=True))
    shape = stored.sizes([value for field, value in fields if field == _SIZE_FIELD])
    tensor = stored.at(path, _HEADER.size + length, _DTYPES[fields[0][1]], shape)
    if (needed := _HEADER.size + length + tensor.nbytes) > size:
        raise EOFError(f"its tensor needs {needed:,} bytes, and it has {size:,}")
    if needed < size:
        raise Unreadable(
            f"{path} holds the combined weights of a Paddle static graph or inference model, whose names are only in "
            "its program. Use the training checkpoint (.pdparams), or load it in Paddle and save its state dict.",
            Damage.UNSUPPORTED,
        )
    return dataclasses.replace(tensor, internal=path.name)


def read(path: Path) -> Document:
    files = tuple(_variables(path)) if path.is_dir() else (path,)
    tree = {}
    for file in files:
        with stored.guarded(file):
            tree[file.name] = _variable(file)
    return Document("Paddle static graph", "paddle", tree, "paddle", ordered=False, parts=files)
