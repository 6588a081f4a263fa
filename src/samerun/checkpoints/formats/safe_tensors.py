"""safetensors. The header is parsed here, since the library cannot say that a file was cut short."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints import own, stored
from samerun.checkpoints.stored import Damage, Document, Stored, Unreadable
from samerun.errors import CheckpointError

ENDINGS = (".safetensors",)
_DTYPES = {
    **{
        f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_LAYOUTS = {"pt": "torch", "pd": "paddle", "paddle": "paddle"}
_LONGEST_HEADER = 100_000_000


def recognises(path: Path, head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def _header(path: Path, size: int) -> tuple[dict[str, Any], int]:
    length = int.from_bytes(stored.read_range(path, 0, 8), "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"its header claims {length:,} bytes")
    if 8 + length > size:
        raise EOFError(f"its header claims {length:,} bytes, and it has {size:,}")
    return json.loads(stored.read_range(path, 8, length)), 8 + length


def read(path: Path) -> Document:
    size = path.stat().st_size
    header, start = _header(path, size)
    metadata = header.pop("__metadata__", None) or {}
    tree: dict[str, Any] = {}
    position = 0
    for name, entry in sorted(header.items(), key=lambda item: stored.sizes(item[1]["data_offsets"])):
        if entry["dtype"] not in _DTYPES:
            message = f"{path} holds a tensor of type {str(entry['dtype'])[:20]}, which samerun cannot read."
            raise Unreadable(message, Damage.UNSUPPORTED)
        tree[name] = stored.at(path, start + position, _DTYPES[entry["dtype"]], stored.sizes(entry["shape"]))
        if entry["data_offsets"] != [position, position := position + tree[name].nbytes]:
            raise ValueError(f"the bytes of {name} do not fit its shape, or overlap another tensor's")
    if start + position > size:
        raise EOFError(f"its tensors need {start + position:,} bytes, and it has {size:,}")
    if start + position < size:
        raise ValueError("it has bytes that belong to no tensor")
    extra = json.loads(metadata.get(own.EXTRA, "{}"))
    names = extra.get("names", {})
    if ordered := names.keys() == tree.keys():
        tree = {name: _named(tree[name], internal) for name, internal in names.items()}
    if "settings" in extra:
        tree["settings"] = {key: value for key, value in extra["settings"].items() if _is_setting(value)}
    layout = _LAYOUTS.get(metadata.get("format") or extra.get("format", ""))
    return Document("safetensors", "safetensors", tree, layout, ordered)


def _named(tensor: Stored, internal: Any) -> Stored:
    return dataclasses.replace(tensor, internal=internal, place=internal) if isinstance(internal, str) else tensor


def _is_setting(value: Any) -> bool:
    return all(isinstance(part, int | float) for part in (value if isinstance(value, list | tuple) else [value]))


def write(
    path: Path, tensors: Mapping[str, Stored], layout: str | None, *, ordered: bool, settings: Mapping[str, Any]
) -> None:
    import safetensors.numpy

    if odd := {tensor.dtype for tensor in tensors.values()} - set(_DTYPES.values()):
        raise CheckpointError(f"safetensors cannot hold {stored.some(odd)} tensors. Convert to .pt instead.")
    extra: dict[str, Any] = {"names": {name: tensor.internal for name, tensor in tensors.items()}} if ordered else {}
    if settings:
        extra["settings"] = {key: value for key, value in settings.items() if _is_setting(value)}
    metadata = {own.EXTRA: json.dumps(extra)} | ({"format": "pt" if layout == "torch" else "pd"} if layout else {})
    arrays = {name: numpy.require(tensor.read(), requirements="C") for name, tensor in tensors.items()}
    try:
        with own.writing_safetensors(path):
            safetensors.numpy.save_file(arrays, path, metadata)
    except (safetensors.SafetensorError, UnicodeError) as error:
        raise CheckpointError(f"safetensors cannot hold these tensors: {error}. Convert to .pt instead.") from error
