"""Convert a checkpoint, and write it so that the framework's own loader takes it."""

from __future__ import annotations

import contextlib
import dataclasses
import filecmp
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoints import contents, convert, moments, optimizers, saved, slots
from samerun.checkpoints.convert import Hints
from samerun.checkpoints.formats import paddle_pickle, safe_tensors, torch_zip
from samerun.checkpoints.layout import Weights
from samerun.checkpoints.moments import OptimizerState
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Stored, some
from samerun.errors import CheckpointError
from samerun.record import drafts


@dataclass(frozen=True)
class Output:
    path: Path
    holds: str
    write: Callable[[Path], None]


@dataclass(frozen=True)
class TargetContent:
    """What is to be written, in the target's names and layout."""

    weights: Weights
    with_weights: bool = True
    """If False, the weights are not written, and serve only to name the optimizer's state."""
    optimizer: OptimizerState | None = None
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def weights_text(self) -> str:
        return f"{len(self.weights.tensors)} tensors"

    @property
    def optimizer_text(self) -> str:
        assert self.optimizer is not None
        return f"{optimizers.title(self.optimizer.family or 'sgd')} state for {len(self.optimizer.slots)} parameters"


@dataclass(frozen=True)
class Converted:
    written: Mapping[Path, str]
    """What each file holds."""
    notes: tuple[str, ...]


def _carries_scheduler(state: OptimizerState | None, demanded: str | None) -> bool:
    """torch's schedulers cannot load the state of Paddle's."""
    scheduler = state.scheduler if state else None
    return bool(scheduler and demanded and (demanded != "torch" or "last_lr" not in scheduler))


def _torch_files(path: Path, content: TargetContent) -> list[Output]:
    tree: Any = dict(content.weights.tensors)
    holds = content.weights_text
    if state := content.optimizer:
        position = {name: index for index, name in enumerate(n for group in state.groups for n in group.members)}
        groups = [
            {**group.settings, "params": [position[name] for name in group.members], "param_names": list(group.members)}
            for group in state.groups
        ]
        # Slots that shared a storage would be updated twice over.
        held = {
            position[name]: {slot: dataclasses.replace(tensor, place=None) for slot, tensor in each.items()}
            for name, each in state.slots.items()
        }
        optimizer = {"state": held, "param_groups": groups}
        scheduler = {"scheduler": state.scheduler} if _carries_scheduler(state, "torch") else {}
        tree = (
            {"model": tree, "optimizer": optimizer, **scheduler, **content.counts}
            if content.with_weights
            else optimizer
        )
        both = f"{holds} under 'model', and {content.optimizer_text} under 'optimizer'"
        holds = both if content.with_weights else content.optimizer_text
    return [Output(path, holds, functools.partial(torch_zip.write, tree=tree))]


def _paddle_files(path: Path, content: TargetContent) -> list[Output]:
    outputs = []
    if content.with_weights:
        write = functools.partial(paddle_pickle.write, state=content.weights.tensors)
        outputs.append(Output(path, content.weights_text, write))
    if state := content.optimizer:
        flat: dict[str, Any] = {}
        for name, each in state.slots.items():
            internal = content.weights.tensors[name].internal or name
            held = dict(each)
            if master := held.pop(moments.MASTER, None):
                copy = dataclasses.replace(master, internal=f"{internal}_fp32_master_0")
                flat.setdefault("master_weights", {})[internal] = copy
                internal = f"{internal}_fp32_master_0"
            for slot, tensor in held.items():
                flat[f"{internal}_{slot}_0"] = dataclasses.replace(tensor, internal=f"{internal}_{slot}_0")
        if state.scheduler:
            flat[moments.PADDLE_SCHEDULER] = slots.paddle_scheduler(state.scheduler, state.settings)
        write = functools.partial(paddle_pickle.write, state=flat)
        outputs.append(Output(path.with_suffix(".pdopt"), content.optimizer_text, write))
    return outputs


def _safetensors_files(path: Path, content: TargetContent) -> list[Output]:
    def writer(tensors: Mapping[str, Stored], settings: Mapping[str, Any]) -> Callable[[Path], None]:
        layout, ordered = content.weights.layout, content.weights.ordered
        return lambda draft: safe_tensors.write(draft, tensors, layout, ordered=ordered, settings=settings)

    outputs = []
    if content.with_weights:
        holds = content.weights_text + (f" in {content.weights.layout}'s layout" if content.weights.layout else "")
        outputs.append(Output(path, holds, writer(content.weights.tensors, {})))
    if (state := content.optimizer) and (state.slots or not outputs):
        flat = {f"{name}/{slot}": tensor for name, each in state.slots.items() for slot, tensor in each.items()}
        beside = path.with_suffix(".optimizer.safetensors") if outputs else path
        outputs.append(Output(beside, content.optimizer_text, writer(flat, slots.materialised(state.settings))))
    return outputs


WRITERS: dict[str, tuple[str | None, Callable[[Path, TargetContent], list[Output]]]] = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pth.tar"), ("torch", _torch_files)),
    **dict.fromkeys((".pdparams", ".pdopt"), ("paddle", _paddle_files)),
    ".safetensors": (None, _safetensors_files),
}
"""By suffix: the layout that the format demands, and the files that it makes."""


def write(outputs: list[Output], *, keep: tuple[Path, ...] = (), force: bool = False) -> None:
    """All files are drafted before any takes its name. Those in `keep` are never replaced."""
    for output in outputs:
        if output.path.exists() and any(output.path.samefile(file) for file in keep):
            raise CheckpointError(f"{output.path} is an input, which is never overwritten. Choose another name.")
        if output.path.exists() and not output.path.is_file():
            raise CheckpointError(f"{output.path} is not a regular file. Name the file to write.")
    with contextlib.ExitStack() as stack:
        for output in outputs:
            output.path.parent.mkdir(parents=True, exist_ok=True)
            output.write(draft := stack.enter_context(drafts.replacing(output.path)))
            drafts.sync(draft)  # a network disk tells only now that it is full
            taken = output.path.exists() and output.path.stat().st_size
            if taken and not force and not filecmp.cmp(draft, output.path, shallow=False):
                raise CheckpointError(f"{output.path} exists. Choose another name, or replace it with --force.")


def _weights_of(source: SavedCheckpoint, hints: Hints) -> tuple[Weights, tuple[Path, ...]]:
    """The weights that the conversion uses, and the files that they come from."""
    holder = saved.find(hints.weights, hints.key, weights_only=True) if hints.weights else source
    weights = holder.weights
    if weights is None and source.optimizer is not None and not hints.weights and not hints.key:
        weights = convert.implied_weights(source.optimizer, ordered=source.members[0].document.ordered)
        if weights is None:
            raise CheckpointError(
                f"{source.path} holds torch optimizer state, which is saved by position and has no names. "
                "Give the weights that it belongs to with --weights FILE."
            )
    if weights is None:
        raise CheckpointError(f"{holder.path} holds no weights{f' under {hints.key}' if hints.key else ''}.")
    odd = [key for member in holder.members for key, value in member.rest.items() if contents.is_odd_tensor(value)]
    if odd:
        raise CheckpointError(f"{some(odd)} in {holder.path} are sparse, quantized or sharded. Save them dense first.")
    return dataclasses.replace(weights, layout=hints.source_layout or weights.layout), holder.files


def convert_file(src: Path, dst: Path, hints: Hints, *, force: bool = False) -> Converted:
    """What `src` itself holds is converted. The files beside it only lend their names."""
    suffix = next((suffix for suffix in WRITERS if dst.name.endswith(suffix)), None)
    if suffix is None:
        raise CheckpointError(
            f"the suffix of {dst} names no format. Use one of {', '.join(WRITERS)}, or none for a model's folder."
        )
    demanded, files = WRITERS[suffix]
    if demanded and hints.layout not in (None, demanded):
        raise CheckpointError(f"a {suffix} file has {demanded}'s layout: --layout is for safetensors.")
    source = saved.find(src, hints.key)
    own = saved.named(source)
    with_weights = own.weights is not None and suffix != ".pdopt"
    holder = source if suffix == ".pdopt" else own
    if not with_weights and holder.optimizer is None:
        wanted = f"weights under {hints.key}" if hints.key else "weights"
        what = "optimizer state" if suffix == ".pdopt" else wanted
        raise CheckpointError(f"{src} holds no {what}. `samerun ckpt inspect` shows what it holds.")
    if not with_weights and suffix == ".pdparams":
        raise CheckpointError(f"{src} holds optimizer state and no weights. Name the output .pdopt.")

    weights, inputs = _weights_of(source, hints)
    ported = convert.port(weights, demanded or hints.layout, hints)
    # With gradient accumulation, a script's own count is not the optimizer's.
    written = (moments.count(member.rest.get("global_step")) for member in source.members)
    step = next((count for count in written if count is not None), source.step)
    counts = {key: n for key, n in (("epoch", source.epoch), ("global_step", step)) if n is not None}
    content, notes = TargetContent(ported.result, with_weights, counts=counts), [*source.notes, *ported.notes]
    if holder.optimizer is not None:
        try:
            optimizer, more = _optimizer(source, ported, hints, demanded)
            content = dataclasses.replace(content, optimizer=optimizer)
            notes += more
        except CheckpointError as error:
            if not with_weights:
                raise
            notes.append(f"the optimizer was NOT converted: {error}")
    elif source.optimizer_file is not None:
        notes.append(f"the optimizer state in {source.optimizer_file.path} is converted by a command of its own")
    if with_weights and (left := _left_behind(own, content, demanded)):
        notes.append(f"left out: {some(left, 8)}")
    if further := saved.further(source):
        notes.append(f"NOT converted, as each takes a command of its own: {some(map(str, further), 8)}")

    outputs = files(dst, content)
    like = saved.find(hints.like, weights_only=True).files if hints.like else ()
    write(outputs, keep=(*source.files, *inputs, *like), force=force)
    return Converted({output.path: output.holds for output in outputs}, tuple(notes))


def _left_behind(source: SavedCheckpoint, content: TargetContent, demanded: str | None) -> list[str]:
    carried = list(content.counts) if content.optimizer and demanded == "torch" else []
    with_scheduler = next((member for member in source.members if member.scheduler), None)
    if with_scheduler and _carries_scheduler(content.optimizer, demanded):
        # Of several schedulers, only the first is carried.
        holder = next((key for key in with_scheduler.rest if key.rpartition(".")[2] == "last_epoch"), "")
        carried += [holder.partition(".")[0], with_scheduler.path.name]
    left: dict[str, None] = {}
    for member in source.members:
        keys = (
            [key.partition(".")[0] for key in member.rest]
            if member.weights or member.optimizers
            else [member.path.name]
        )
        left |= {key: None for key in keys if key not in carried}
    return list(left)


def _optimizer(
    source: SavedCheckpoint, ported: convert.PortedWeights, hints: Hints, demanded: str | None
) -> tuple[OptimizerState, list[str]]:
    assert source.optimizer_file is not None
    if (count := len(source.optimizer_file.optimizers)) > 1:
        raise CheckpointError(f"{source.optimizer_file.path} holds {count} optimizers. Save each in a file of its own.")
    if demanded and not ported.result.ordered and not (demanded == "paddle" and hints.like):
        raise CheckpointError(
            "the frameworks find optimizer state by the order of the parameters, which the source does not keep. "
            "Give a .pt or .pdparams of the target model with --like FILE."
        )
    target = saved.find(hints.like).optimizer if hints.like and demanded == "torch" else None
    if target and len(target.groups) == 1 and source.optimizer and not source.optimizer.groups:
        if target.family != (source.optimizer.family or "sgd"):
            raise CheckpointError(f"--like {hints.like} has another kind of optimizer. Give its weights alone.")
        hints = dataclasses.replace(hints, settings={**slots.materialised(target.settings), **hints.settings})
    optimizer, notes = convert.port_optimizer(source, ported, hints)
    named = any(tensor.internal for tensor in ported.source.tensors.values())
    if demanded == "paddle" != ported.source.layout and not hints.like and not named:
        notes.append(
            "Paddle finds optimizer state by generated names such as linear_0.w_0. Those written suit the first model "
            "that a process builds, from standard layers in this order. Otherwise use --like, or load the pair of "
            "files with samerun.load_checkpoint"
        )
    if demanded != "torch" and source.optimizer and len(source.optimizer.groups) > 1:
        notes.append(f"the run had {len(source.optimizer.groups)} parameter groups, whose own settings are not carried")
    if source.weights is None and not hints.weights and demanded == "torch":
        notes.append("without the weights, the parameters are taken to be in the order of their state")
    return optimizer, notes
