"""The JSON beside weights: the index of a set of shards, and the state of Hugging Face's Trainer."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun.checkpoints.stored import Damage, Document, Stored, Unreadable, some

ENDINGS = (".index.json", "trainer_state.json")
_LONGEST = 1 << 27


def recognises(path: Path, head: bytes) -> bool:
    return path.suffix == ".json" and head.lstrip().startswith(b"{")


def read(path: Path) -> Document:
    from samerun.checkpoints import formats  # which lists this module

    if path.stat().st_size > _LONGEST:
        raise ValueError("it is too long for an index")
    data = path.read_bytes()
    try:
        fields = json.loads(data)
    except ValueError:
        if data.count(b"{") > data.count(b"}"):
            raise EOFError("its JSON has no end") from None
        raise
    if "weight_map" in fields:
        return _shards(path, fields["weight_map"], formats.read)
    if "global_step" in fields:
        plain = {key: value for key, value in fields.items() if not isinstance(value, dict | list)}
        return Document("Trainer state", "torch", plain, None)
    message = f"{path} is JSON, but neither an index of shards nor a Trainer's state. Name the weights or their folder."
    raise Unreadable(message, Damage.UNSUPPORTED)


def _shards(path: Path, where: dict[str, Any], read_shard: Callable[[Path], Document]) -> Document:
    names = list(dict.fromkeys(where.values()))
    if not names or any(Path(name).name != name or name.endswith(".json") for name in names):
        raise ValueError("it names no shards, or one that is not a file of weights in its own folder")
    if absent := [name for name in names if not (path.parent / name).is_file()]:
        message = f"{path} lists {len(names)} shards, and its folder lacks {some(absent)}. Fetch what is missing."
        raise Unreadable(message, Damage.MISSING)
    shards = {name: read_shard(path.parent / name) for name in names}
    tree = {key: shards[name].tree.get(key) for key, name in where.items()}
    if lost := [key for key, tensor in tree.items() if not isinstance(tensor, Stored)]:
        raise ValueError(f"its shards lack {some(lost)}")
    for name, shard in shards.items():  # loaders take all that a shard holds, whether or not the index lists it
        tree |= {f"{name}.{key}" if key in tree else key: v for key, v in shard.tree.items() if where.get(key) != name}
    first = shards[names[0]]
    return dataclasses.replace(
        first,
        format=f"{first.format}, {len(names)} shards",
        tree=tree,
        ordered=False,
        classes=tuple(dict.fromkeys(name for shard in shards.values() for name in shard.classes)),
        parts=tuple(path.parent / name for name in names),
    )
