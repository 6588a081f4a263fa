"""What `paddle.save` writes, in every version: one pickle of numpy arrays. Any other bare pickle is read here too."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints.formats import pickles
from samerun.checkpoints.formats.objects import PADDLE_MEANINGS, Interpreter
from samerun.checkpoints.formats.pickles import Call, Global
from samerun.checkpoints.stored import Document, Stored, numpy_type, read_range, sizes
from samerun.errors import CheckpointError

SUFFIXES = (".pdparams", ".pdopt", ".states")
ENDINGS = (*SUFFIXES, ".pkl")
_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"


def recognises(path: Path, head: bytes) -> bool:
    return head[:2] in (b"\x80", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(path: Path) -> Document:
    with path.open("rb") as file:
        parsed = pickles.parse(file, path.stat().st_size)
    interpreter = Interpreter(path, functools.partial(read_range, path), PADDLE_MEANINGS)
    tree = interpreter.tree(parsed)
    classes = interpreter.unknown(parsed)
    marked = isinstance(tree, dict) and (_NAME_TABLE in tree or "best_model_dict" in tree)
    if not (marked or path.suffix in SUFFIXES or path.suffix.startswith(".pd") or _has_named_tensor(tree)):
        return Document("pickle", None, tree, None, classes=classes)
    if isinstance(tree, dict):
        _join_slices(tree)
        for key, name in tree.pop(_NAME_TABLE, {}).items():
            if isinstance(tree.get(key), Stored) and isinstance(name, str):
                tree[key] = dataclasses.replace(tree[key], internal=name, place=name)
    return Document("Paddle pickle", "paddle", _with_bfloat16(tree), "paddle", classes=classes)


def _has_named_tensor(tree: Any) -> bool:
    if isinstance(tree, dict | list | tuple):
        return any(map(_has_named_tensor, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, Stored) and tree.internal is not None


def _join_slices(tree: dict[Any, Any]) -> None:
    """Under protocols 2 and 3, Paddle cuts a tensor of over 1 GB into slices."""
    for key, entry in tree.pop(_SLICE_TABLE, {}).items():
        tree[key] = _joined([tree.pop(name) for name in entry["slices"]], sizes(entry["OriginShape"]))


def _joined(slices: list[Stored], shape: tuple[int, ...]) -> Stored:
    if sum(part.count for part in slices) != math.prod(shape):
        raise ValueError("the slices of a tensor do not add up to it")
    dtype = slices[0].dtype
    return Stored(dtype, shape, lambda: numpy.concatenate([part.read().ravel() for part in slices]).reshape(shape))


def _with_bfloat16(tree: Any) -> Any:
    """Paddle has no uint16: it stores the bits of bfloat16 so."""
    if isinstance(tree, dict):
        return {key: _with_bfloat16(member) for key, member in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(_with_bfloat16, tree))
    if isinstance(tree, Stored) and tree.dtype == "uint16":
        return dataclasses.replace(tree, dtype="bfloat16", read=lambda: tree.read().view(numpy_type("bfloat16")))
    return tree


def _as_call(tensor: Stored) -> Call:
    if tensor.dtype.startswith("float8") or tensor.dtype in ("uint16", "uint32", "uint64"):
        raise CheckpointError(f"Paddle's files cannot hold {tensor.dtype} tensors. Convert to .safetensors instead.")
    order, code = (text := numpy.dtype(tensor.dtype.replace("bfloat16", "uint16")).str)[0], text[1:]
    dtype = Call("numpy.dtype", (code, False, True), (3, order, None, None, None, -1, -1, 0))
    # numpy 2 reads the name `numpy.core`, but numpy 1 does not know `numpy._core`.
    args = (Global("numpy.ndarray"), (0,), b"b")
    return Call("numpy.core.multiarray._reconstruct", args, (1, tensor.shape, dtype, False, tensor))


def _as_named_call(tensor: Stored) -> Call:
    return Call("builtins.tuple", ((tensor.internal or "", _as_call(tensor)),))


def write(path: Path, state: Mapping[str, Any]) -> None:
    """A state dict, of weights or of an optimizer. A tensor without an internal name is named as its key."""
    table = {key: value.internal or key for key, value in state.items() if isinstance(value, Stored)}
    with path.open("wb") as file:
        if "master_weights" in state:  # Paddle makes tensors of nested arrays only in a file without the table
            file.writelines(pickles.dump(state, 4, _as_named_call))
        else:
            file.writelines(pickles.dump({**state, _NAME_TABLE: table}, 4, _as_call))
