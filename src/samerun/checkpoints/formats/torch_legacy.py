"""What `torch.save` wrote before 1.6: five pickles back to back, then the raw storages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from samerun.checkpoints.formats import pickles, torch_tensors
from samerun.checkpoints.formats.objects import Interpreter
from samerun.checkpoints.stored import Damage, Document, Unreadable, read_range

ENDINGS = torch_tensors.ENDINGS
_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_BYTES = 8


def recognises(path: Path, head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:24]


def read(path: Path) -> Document:
    size = path.stat().st_size
    with path.open("rb") as file:
        *_, parsed, keys = (pickles.parse(file, size) for _ in range(5))
        position = file.tell()
    lengths: dict[str, int] = {}
    starts: dict[str, int] = {}

    def reader(storage: torch_tensors.Storage) -> Callable[[int, int], bytes]:
        if lengths.setdefault(storage.key, storage.nbytes) != storage.nbytes:
            raise ValueError(f"storage {storage.key} has two sizes")
        return lambda offset, length: read_range(path, starts[storage.key] + offset, length)

    interpreter = Interpreter(path, functools.partial(read_range, path), torch_tensors.meanings(reader))
    tree = interpreter.tree(parsed)
    for reference in parsed.references:  # also those within inert objects, which take their room in the file
        if reference.args[0][0] == "storage":
            reader(torch_tensors.storage_of(reference))
            if reference.args[0][5:6] not in ((), (None,)):
                message = (
                    f"{path} has views of storages, as torch 0.3 wrote them. Load it with torch and save it again."
                )
                raise Unreadable(message, Damage.UNSUPPORTED)
    if not all(isinstance(key, str) for key in keys.value) or sorted(keys.value) != sorted(lengths):
        raise ValueError("its list of storages does not match its tensors")
    for key in keys.value:
        starts[key] = position + _COUNT_BYTES
        position = starts[key] + lengths[key]
    if position > size:
        raise EOFError(f"its tensors need {position:,} bytes, and it has {size:,}")
    classes = interpreter.unknown(parsed)
    return Document("torch legacy", "torch", tree, "torch", classes=classes, attributes=interpreter.attributes())
