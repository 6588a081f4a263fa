"""A PaddleOCR config as one of the task `detect`, with what it says about the start of the run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from samerun.checkpoints import own
from samerun.errors import ConfigError
from samerun.tasks.paddleocr import datasets, optimizer
from samerun.tasks.paddleocr.keys import Keys
from samerun.training.folder import BEST_FOLDER
from samerun.training.sections import Count, Whole

_OUR_SECTIONS = ("train", "optimizer", "guard", "architecture", "data", "augment", "detection", "recompute")
_SUGGESTED = ("train.steps", "train.seed", "train.micro_batch", "architecture.width", "architecture.depths")
_PARTS = {
    "Architecture.model_type": "det",
    "Architecture.Backbone.name": "ResNet_SAST",
    "Architecture.Neck.name": "SASTFPN",
    "Architecture.Head.name": "SASTHead",
    "Loss.name": "SASTLoss",
    "PostProcess.name": "SASTPostProcess",
    "Metric.name": "DetMetric",
}
_DECODING = ("tcl_map_thresh", "nms_thresh", "sample_pts_num", "expand_scale", "shrink_ratio_of_width")
_IDLE = {
    "samerun shows its own progress, and writes curves for TensorBoard": (
        *("log_smooth_window", "print_batch_step", "use_visualdl", "use_wandb", "cal_metric_during_train", "debug"),
    ),
    "use samerun predict": ("infer_img", "save_res_path", "save_inference_dir"),
    "a file's format is told from its content": ("load_static_weights",),
    "for mixed precision, set train.precision=bf16": ("use_amp", "amp_level", "scale_loss", "use_dynamic_loss_scaling"),
    "use --procs or torchrun": ("distributed",),
}
_Interval = Annotated[
    tuple[Annotated[Whole, Field(ge=0)], Count], BeforeValidator(lambda v: v if isinstance(v, list) else [0, v])
]
_OnePath = Annotated[str, BeforeValidator(lambda v: v[0] if isinstance(v, list) and len(v) == 1 else v)]


@dataclass(frozen=True)
class Translation:
    values: dict[str, Any]
    """The config in samerun's form."""
    folder: Path
    """The folder that its relative paths start from."""
    notes: tuple[str, ...] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    """The file's key for each of ours."""
    out: Path | None = None
    init_from: Path | None = None
    resume_from: Path | None = None
    wants_gpu: bool = False

    def reworded(self, message: str) -> str:
        """The message, with samerun's keys replaced by the PaddleOCR keys that the user wrote."""
        if not self.names:
            return message
        keys = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        message = re.sub(rf"(?<![\w./-])({keys})(?![\w/])", lambda found: self.names[found[1]], message)
        if self.resume_from is not None and "--init-from" in message:
            message += "\nIn the config, a warm start is Global.pretrained_model, with Global.checkpoints left empty."
        return message.replace("relative to the config", "relative to the working directory, as in PaddleOCR")


def _model(keys: Keys) -> None:
    if keys.take("Global.reader_yml") is not None:
        raise ConfigError("this is a config of PaddleOCR 1. Use one of version 2, which has a section Train.")
    keys.choice("Architecture.algorithm", "SAST")
    for key, name in _PARTS.items():
        keys.choice(key, name)
    keys.choice("Architecture.Transform.name", "none")
    hint = " PaddleOCR's SAST runs with no other. For a smaller model, set architecture.width and architecture.depths."
    keys.choice("Architecture.Backbone.layers", "50", hint=hint)
    keys.move("Architecture.Neck.with_cab", "architecture.attention", False)
    for key in _DECODING:
        keys.move(f"PostProcess.{key}", f"detection.{key}")
    keys.explain("PaddleOCR does not use it either; set PostProcess.tcl_map_thresh", "PostProcess.score_thresh")
    keys.move("Metric.main_indicator", "metric")


def _length(keys: Keys) -> None:
    keys.move("Global.epoch_num", "train.epochs")
    keys.move("Global.seed", "train.seed")
    keys.move("Global.save_epoch_step", "in_epochs.save_every")
    if interval := keys.checked("Global.eval_batch_step", _Interval):
        keys.put("train.eval_from", interval[0])
        keys.put("train.eval_every", interval[1])
    for reason, names in _IDLE.items():
        keys.explain(reason, *(f"Global.{name}" for name in names))


def _path(keys: Keys, key: str) -> Path | None:
    """`latest` and `best_accuracy`, which PaddleOCR would have written, stand for their like in a run of ours."""
    if (name := keys.checked(key, _OnePath)) is None:
        return None
    if "://" in name:
        raise ConfigError(f"{key} is an address, but samerun downloads nothing. Download it, and give the path.")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path.parent / own.FOLDER) and not any(os.path.exists(f"{path}{end}") for end in ("", ".pdparams")):
        return {"latest": path.parent, "best_accuracy": path.parent / BEST_FOLDER}.get(path.name, path)
    return path


def _start(keys: Keys, init_from: Path | None) -> tuple[Path | None, Path | None]:
    """What to warm-start from, or what to resume."""
    given = {"--init-from": init_from} | {k: _path(keys, k) for k in ("Global.checkpoints", "Global.pretrained_model")}
    if not (named := [key for key, path in given.items() if path is not None]):
        return None, None
    resumes = named[0] == "Global.checkpoints"
    if len(named) > 1:
        kind = "a resume" if resumes else "a warm start"
        keys.notes.append(f"{named[0]} is used, for {kind} from {given[named[0]]}. Not used: {', '.join(named[1:])}")
    return (None, given[named[0]]) if resumes else (given[named[0]], None)


def _overlay(keys: Keys, ours: Mapping[str, Any]) -> None:
    for section, given in ours.items():
        if not isinstance(given, dict) or not given:
            keys.put(section, given)
            continue
        for name, value in given.items():
            keys.values.setdefault(section, {})[name] = value
            if theirs := keys.names.pop(f"{section}.{name}", None):
                keys.notes.append(f"{section}.{name} wins over {theirs}")


def translated(values: dict[str, Any], folder: Path, init_from: Path | None = None) -> Translation:
    """A config of our own, from this folder, passes unchanged."""
    if "task" in values or not values.keys() & {"Global", "Architecture"}:
        return Translation(values, folder, init_from=init_from)
    keys = Keys({name: part for name, part in values.items() if name not in _OUR_SECTIONS})
    for translate in (_model, _length, optimizer.translate, datasets.translate):
        translate(keys)
    if (wants_gpu := keys.checked("Global.use_gpu", bool)) is False:
        keys.put("train.device", "cpu")
    out, start = _path(keys, "Global.save_model_dir"), _start(keys, init_from)
    _overlay(keys, {name: part for name, part in values.items() if name in _OUR_SECTIONS and part})
    notes = keys.notes
    if "train.batch_size" in keys.names:
        notes.insert(0, "batch_size_per_card is taken as the global batch, however many processes or cards share it")
    if unused := keys.unused(_SUGGESTED):
        notes.insert(0, f"these keys have no effect:{unused}")
    return Translation(keys.values, Path(), tuple(notes), keys.names, out, *start, bool(wants_gpu))
