"""The folder that DeepSpeed's `save_checkpoint` writes for one tag, such as `global_step100`.

ZeRO joins the parameters into flat buffers, and each rank saves its part of them in float32, with the optimizer's state
for that part. Here the parts are joined again by parameter. All else that a file holds is kept, under its name.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from samerun.checkpoints import stored
from samerun.checkpoints.stored import Array, Damage, Document, Shape, Stored, Unreadable

ENDINGS = ()
_FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_([0-9]+)_)?mp_rank_00_(model|optim)_states\.pt")
_WHOLE_WEIGHTS = "mp_rank_00_model_states.pt"
_SPLIT_WEIGHTS = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_ZERO = "optimizer_state_dict"

_Tree = dict[Any, Any]


class _Parameter(NamedTuple):
    buffer: int
    """The number of the flat buffer that it lies in."""
    shape: Shape
    spans: Mapping[int, tuple[int, int]]
    """By rank, where its values start in that rank's part of the buffer, and how many there are."""


def recognises(path: Path, head: bytes) -> bool:
    """The files of a model that is split into stages, slices or experts are not joined, and are read one by one."""
    names = [file.name for file in path.glob("*_states.pt")] if path.is_dir() else []
    return bool(names) and all(map(_FILE.fullmatch, names))


def _joined(name: str, parameter: _Parameter, parts: Sequence[Stored]) -> Stored:
    cuts = [parts[rank].cut(start, count) for rank, (start, count) in parameter.spans.items()]
    count = math.prod(parameter.shape)
    if sum(cut.count for cut in cuts) < count or len({part.dtype for part in parts}) > 1:
        raise ValueError(f"the ranks' parts of {name} do not add up to it")

    def read() -> Array:
        return numpy.concatenate([cut.read() for cut in cuts or parts[:1]])[:count].reshape(parameter.shape)

    return Stored(parts[0].dtype, parameter.shape, read)


def _listed_parameters(shapes: Sequence[Mapping[str, Any]], ranks: Sequence[_Tree]) -> dict[str, _Parameter]:
    """In stages 1 and 2, each rank lists the fragments of parameters that its part holds."""
    fragments = [zero.pop("param_slice_mappings") for zero in ranks]
    parameters = {}
    for buffer, group in enumerate(shapes):
        for name, shape in group.items():
            held = {rank: each[buffer][name].fields for rank, each in enumerate(fragments) if name in each[buffer]}
            spans = {rank: (fields["start"], fields["numel"]) for rank, fields in held.items()}
            parameters[name] = _Parameter(buffer, stored.sizes(shape), spans)
    return parameters


def _evenly_split(shapes: Sequence[Mapping[str, Any]], ranks: int) -> dict[str, _Parameter]:
    """In stage 3, each parameter is padded and cut into one equal piece for each rank."""
    parameters = {}
    for buffer, group in enumerate(shapes):
        start = 0
        for name, claimed in group.items():
            count = (math.prod(shape := stored.sizes(claimed)) + ranks - 1) // ranks
            parameters[name] = _Parameter(buffer, shape, dict.fromkeys(range(ranks), (start, count)))
            start += count
    return parameters


def _optimizer(parameters: Mapping[str, _Parameter], ranks: Sequence[_Tree], key: str, flat: Sequence[Stored]) -> _Tree:
    """The state of the optimizer under `key`, by parameter. `flat` are rank 0's parts of the buffers."""
    saved = [zero.pop(key) for zero in ranks]
    state: dict[str, dict[str, Any]] = {name: {} for name in parameters}
    for buffer, slots in saved[0]["state"].items():
        names = [name for name, parameter in parameters.items() if parameter.buffer == buffer]
        for slot, value in list(slots.items()):
            if isinstance(value, Stored) and len(value.shape) == 1 and value.count >= flat[buffer].count and names:
                parts = [each["state"][buffer].pop(slot) for each in saved]
                for name in names:
                    state[name][slot] = _joined(name, parameters[name], parts)
            elif slot == "step":
                for name in names:
                    state[name][slot] = value
    for zero, each in zip(ranks, saved, strict=True):  # under other keys, or each would count as a further optimizer
        zero[key] = {f"own_{part}": held for part, held in each.items()}
    groups = [
        {**group, "params": [name for name, parameter in parameters.items() if parameter.buffer in group["params"]]}
        for group in saved[0]["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def _join_stage_2(main: _Tree, ranks: Sequence[_Tree]) -> None:
    """In stages 1 and 2 the model's file has whole weights, in the dtype of training. The float32 ones go to `fp32`."""
    parameters = _listed_parameters(main["param_shapes"], ranks)
    flat = [zero.pop("single_partition_of_fp32_groups") for zero in ranks]
    masters = {name: _joined(name, each, [own[each.buffer] for own in flat]) for name, each in parameters.items()}
    main["fp32"] = _completed(main, masters)
    main["optimizer"] = _optimizer(parameters, ranks, "base_optimizer_state", flat[0])


def _join_stage_3(models: Sequence[_Tree], ranks: Sequence[_Tree]) -> None:
    """In stage 3 the model's files have only the buffers, the frozen parameters, and empty tensors for the others."""
    main = models[0]
    parameters = _evenly_split(main["param_shapes"], len(ranks))
    flat = [zero.pop("fp32_flat_groups") for zero in ranks]
    weights = {name: _joined(name, each, [own[each.buffer] for own in flat]) for name, each in parameters.items()}
    for name, shape in (main.get("frozen_param_shapes") or {}).items():
        parts = [model["frozen_param_fragments"].pop(name) for model in models]
        weights[name] = _joined(name, _evenly_split([{name: shape}], len(ranks))[name], parts)
    main["module"] = _completed(main, weights)
    main["optimizer"] = _optimizer(parameters, ranks, _ZERO, flat[0])


def _completed(main: _Tree, parameters: Mapping[str, Stored]) -> _Tree:
    """The model's state dict with these parameters in it, also under the further names of tied ones."""
    tied = {name: parameters[first] for name, first in (main.get("shared_params") or {}).items() if first in parameters}
    return {**main["module"], **tied, **parameters}


def _require(folder: Path, names: Sequence[str]) -> None:
    if absent := [name for name in names if not (folder / name).is_file()]:
        advice = "Each rank writes its own files: fetch them from every host."
        raise Unreadable(f"{folder} is DeepSpeed's, and lacks {stored.some(absent)}. {advice}", Damage.MISSING)


def read(path: Path) -> Document:
    from samerun.checkpoints import formats  # which lists this module

    documents = {file.name: formats.read(file) for file in sorted(path.glob("*_states.pt"))}
    trees = {name: document.tree for name, document in documents.items()}
    stage_3 = any(name.startswith("zero_") and name.endswith("_model_states.pt") for name in trees)
    _require(path, [first := _SPLIT_WEIGHTS.format(0) if stage_3 else _WHOLE_WEIGHTS])
    main = trees.pop(first)
    if stage_3 or trees:
        prefix = "bf16_" if any(name.startswith("bf16_") for name in trees) else ""
        count = min(main["dp_world_size"], len(documents) + 1)
        of_optimizer = [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]
        of_model = [_SPLIT_WEIGHTS.format(rank) for rank in range(1, count)] if stage_3 else []
        _require(path, [*of_optimizer, *of_model])
        ranks = [trees[name][_ZERO] for name in of_optimizer]
        try:
            if stage_3:
                _join_stage_3([main, *(trees[name] for name in of_model)], ranks)
            else:
                _join_stage_2(main, ranks)
        except (LookupError, TypeError) as error:
            raise Unreadable(
                f"{path} has ZeRO shards of a layout that samerun cannot join. Use DeepSpeed's zero_to_fp32.py, or "
                "name the files one by one.",
                Damage.UNSUPPORTED,
            ) from error
    tree = {**main, "files": {name.removesuffix(".pt"): held for name, held in trees.items()}}
    classes = tuple(dict.fromkeys(name for document in documents.values() for name in document.classes))
    return Document(
        "DeepSpeed", "torch", tree, "torch", classes=classes, parts=tuple(path / name for name in documents)
    )
