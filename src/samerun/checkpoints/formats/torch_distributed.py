"""The folder that `torch.distributed.checkpoint` writes.

The pickle `.metadata` lists every entry of the state dict, and the chunks that the ranks cut a tensor into. Each chunk,
and each value that is no tensor, is the output of one `torch.save`. These lie back to back in the `*.distcp` files.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from samerun.checkpoints import stored
from samerun.checkpoints.formats import pickles, torch_tensors, torch_zip
from samerun.checkpoints.formats.pickles import Call
from samerun.checkpoints.stored import Array, Damage, Document, Shape, Stored, UnknownObject, Unreadable, guarded

ENDINGS = ()
_METADATA = ".metadata"
_SHARDS = "__*.distcp"
_LIGHTNING_FILE = "meta.pt"
"""Lightning saves all that is neither a model nor an optimizer in this file, beside the shards."""


class _Piece(NamedTuple):
    """Where the output of one `torch.save` lies."""

    file: Path
    start: int
    length: int

    def document(self) -> Document:
        with guarded(self.file):
            data = stored.read_range(self.file, self.start, self.length)
            try:
                return torch_zip.read_bytes(self.file, data)
            except EOFError:  # the file is long enough, so it was not cut short
                raise ValueError(f"what {_METADATA} lists at byte {self.start:,} is not there") from None


_Pieces = Mapping[tuple[str, Shape | None], _Piece]
"""By an entry's name and the offsets of the chunk. A value that is no tensor has no offsets."""


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return _is_metadata(path / _METADATA) or any(path.glob(_SHARDS))
    return path.match(_SHARDS) or _is_metadata(path)


def _is_metadata(path: Path) -> bool:
    """Other programs use the same name."""
    if path.name != _METADATA or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"torch.distributed" in file.read(64)


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    if not path.is_file():
        if any(folder.glob(f"__*{_METADATA}")):
            raise _unsupported(folder, "use_collectives=False")
        raise Unreadable(
            f"{folder} has the shards of torch.distributed.checkpoint, but lacks {_METADATA}. Either the save did not "
            "finish, or a copy left that hidden file out: fetch it, or use an earlier checkpoint.",
            Damage.MISSING,
        )
    with guarded(path), path.open("rb") as file:
        return dict(pickles.parse(file, path.stat().st_size).value.state)


def _unsupported(folder: Path, option: str) -> Unreadable:
    message = f"{folder} was saved with {option}, which samerun cannot read. Load it with torch and save it without."
    return Unreadable(message, Damage.UNSUPPORTED)


def _shape(size: Call) -> Shape:
    return stored.sizes(size.args[0])


def _pieces(folder: Path, storage: Mapping[Call, Call]) -> _Pieces:
    pieces = {}
    for index, where in storage.items():
        name, offsets = where.state["relative_path"], index.state.get("offset")
        if Path(name).name != name:
            raise ValueError(f"its {_METADATA} names a shard outside the folder")
        if where.state.get("transform_descriptors"):
            raise _unsupported(folder, "compression or another extension")
        start, length = stored.sizes([where.state["offset"], where.state["length"]])
        pieces[index.state["fqn"], _shape(offsets) if offsets else None] = _Piece(folder / name, start, length)
    return pieces


def _shards(folder: Path, pieces: _Pieces) -> list[Path]:
    """The files that hold the pieces. All must be there, and long enough."""
    by_file = collections.defaultdict(list)
    for piece in pieces.values():
        by_file[piece.file].append(piece)
    if absent := sorted(file.name for file in by_file if not file.is_file()):
        message = f"{folder} has {len(by_file)} shards, and lacks {stored.some(absent)}."
        raise Unreadable(f"{message} Each rank writes its own: fetch them from every host.", Damage.MISSING)
    for file, held in by_file.items():
        with guarded(file):
            size, needed = file.stat().st_size, max(piece.start + piece.length for piece in held)
            if needed > size:
                raise EOFError(f"its entries need {needed:,} bytes, and it has {size:,}")
            if sum(piece.length for piece in held) > size:
                raise ValueError(f"the entries that {_METADATA} lists in it overlap")
    return sorted(by_file)


def _fill_exactly(shape: Shape, boxes: Sequence[tuple[slice, ...]]) -> bool:
    """Whether each value of a tensor lies in exactly one box. The test is on the grid that the boxes' edges form."""
    edges = [
        {edge: at for at, edge in enumerate(sorted({0, size}.union(*((b[axis].start, b[axis].stop) for b in boxes))))}
        for axis, size in enumerate(shape)
    ]
    if any(max(on_axis) > size for on_axis, size in zip(edges, shape, strict=True)):
        return False
    covered = numpy.zeros([len(on_axis) - 1 for on_axis in edges], numpy.int32)
    for box in boxes:
        covered[tuple(slice(at[side.start], at[side.stop]) for at, side in zip(edges, box, strict=True))] += 1
    return bool((covered == 1).all())


def _tensor(folder: Path, name: str, entry: Mapping[str, Any], pieces: _Pieces) -> Stored | UnknownObject:
    dtype, shape = entry["properties"].state[0].name.removeprefix("torch."), _shape(entry["size"])
    if dtype not in torch_tensors.DTYPES or entry["properties"].state[1].args != ("torch.strided",):
        return UnknownObject("torch._tensor.Tensor")
    listed = [(_shape(chunk.state["offsets"]), _shape(chunk.state["sizes"])) for chunk in entry["chunks"]]
    chunks = [
        (pieces[name, offsets], sizes, tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True)))
        for offsets, sizes in listed
        if math.prod(sizes)
    ]
    if math.prod(shape) * stored.width(dtype) > sum(piece.length for piece in {piece for piece, _, _ in chunks}):
        raise ValueError(f"the chunks of {name} are too short for its shape")
    if not _fill_exactly(shape, [box for _, _, box in chunks]):
        raise ValueError(f"the chunks of {name} do not add up to it")
    if any(piece.length == math.prod(sizes) * stored.width(dtype) for piece, sizes, _ in chunks):  # bare values
        raise _unsupported(folder, "serialization_format=SAFETENSORS")

    @guarded(folder)
    def read() -> Array:
        whole = numpy.empty(shape, stored.numpy_type(dtype))
        for piece, sizes, box in chunks:
            chunk = piece.document().tree
            with guarded(piece.file):
                if not isinstance(chunk, Stored) or (chunk.dtype, chunk.shape) != (dtype, sizes):
                    raise ValueError(f"its chunk of {name} is not the one that {_METADATA} lists")
            whole[box] = chunk.read()
        return whole

    return Stored(dtype, shape, read)


def _nested(values: Mapping[str, Any], paths: Mapping[str, Sequence[Any]]) -> dict[Any, Any]:
    """The state dict as it was before torch flattened it, but with a dict in place of each list that it took apart."""
    tree: dict[Any, Any] = {}
    for name in {**paths, **values}:
        if name in values:
            *parents, leaf = paths.get(name, (name,))
            node = tree
            for parent in parents:
                node = node.setdefault(_key(parent), {})
            if _key(leaf) in node:
                raise ValueError(f"it lists {name} twice")
            node[leaf] = values[name]
    return tree


def _key(part: Any) -> str | int:
    if not isinstance(part, str | int):
        raise ValueError("an entry has no valid name")
    return part


def _is_flat_optimizer(node: Mapping[Any, Any]) -> bool:
    return bool(node) and all(str(key).startswith(("state.", "param_groups.")) for key in node)


def _unflattened_optimizer(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten_optimizer_state_dict`, which writes `state.<parameter>.<slot>` and the same for the settings."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        parameter, _, leaf = rest.rpartition(".")
        parts[part].setdefault(parameter, {})[leaf] = value
    groups: dict[str, dict[str, Any]] = {}
    for parameter, settings in parts["param_groups"].items():
        groups.setdefault(repr(settings), {**settings, "params": []})["params"].append(parameter)
    return {"state": parts["state"], "param_groups": list(groups.values())}


def _restored(node: Any) -> Any:
    """Give an optimizer's state the form that `Optimizer.state_dict` gives it."""
    if not isinstance(node, dict):
        return node
    if _is_flat_optimizer(node):
        return _unflattened_optimizer(node)
    node = {key: _restored(member) for key, member in node.items()}
    if isinstance(node.get("param_groups"), dict):
        node["param_groups"] = list(node["param_groups"].values())
        node.setdefault("state", {})  # an empty dict is not saved
    return node


def read(path: Path) -> Document:
    folder = path if path.is_dir() else path.parent
    metadata = _metadata(folder)
    pieces = _pieces(folder, metadata["storage_data"])
    files = [folder / _METADATA, *_shards(folder, pieces)]
    values: dict[str, Any] = {}
    classes: list[str] = []
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name.endswith("TensorStorageMetadata"):
            values[name] = _tensor(folder, name, entry.state, pieces)
        else:
            values[name] = (document := pieces[name, None].document()).tree
            classes += document.classes
    if sum(piece.length for piece in pieces.values()) <= torch_zip.CHECKED_AT_ONCE:
        for piece in pieces.values():
            piece.document()
    paths = found if isinstance(found := metadata.get("planner_data"), dict) else {}
    tree = _restored(_nested(values, paths))
    if (folder / _LIGHTNING_FILE).is_file():
        files.append(folder / _LIGHTNING_FILE)
        with guarded(files[-1]):
            document = torch_zip.read(files[-1])
            tree |= {f"meta.{key}" if key in tree else key: value for key, value in document.tree.items()}
        classes += document.classes
    # The stages of a pipeline, which must flatten their optimizers, are not listed in the model's order.
    ordered = bool(paths) and not any(str(path[-1]).startswith("param_groups.") for path in paths.values())
    kind = "torch.distributed.checkpoint"
    return Document(kind, "torch", tree, "torch", ordered, tuple(dict.fromkeys(classes)), tuple(files))
