"""From a config of the task `detect` to its data, model, loss and metrics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import torch

from samerun.data import images, labelled_images, regions
from samerun.data.labelled_images import LabelledImage, listed
from samerun.errors import DataError
from samerun.models.sast import loss
from samerun.models.sast.network import SAST
from samerun.tasks.detect import samples, scores
from samerun.tasks.detect.config import Config, ImageData
from samerun.tasks.detect.detector import Detector
from samerun.training.job import Coupled, Job, Metrics
from samerun.wording import counted

Say = Callable[[str], None]
Files = list[list[LabelledImage]]


def _summary(found: Sequence[LabelledImage]) -> str:
    texts, regions = sum(image.texts for image in found), sum(len(image.regions) for image in found)
    empty = f"; {bare:,} of the images have none" if (bare := sum(not image.texts for image in found)) else ""
    return f"{len(found):,} images with {texts:,} texts and {regions - texts:,} ignored regions{empty}"


def _read(data: ImageData, say: Say) -> tuple[Files, Files]:
    """Read and check the training and validation labels. One error lists the faults of all files."""
    sets = {
        "training": (data.train, regions.LabelReader(data.images, (), data.encoding)),
        "validation": (
            data.valid or (),
            regions.LabelReader(data.valid_images, [data.images or Path()], data.encoding),
        ),
    }
    checked = {
        name: [labelled_images.check(reader.read(path), exif=data.exif) for path in paths]
        for name, (paths, reader) in sets.items()
    }
    files = list(itertools.chain(*checked.values()))
    if remarks := [remark for file in files for remark in file.remarks]:
        say(f"warning: {counted(len(remarks), 'polygon')} cannot be used as given:{listed(remarks)}")
    if faults := [fault for file in files for fault in file.faults]:
        lines = f"{counted(len(faults), 'line')} of the labels"
        lost = [name for name, each in checked.items() if each and not any(file.images for file in each)]
        if lost and any(" image " in fault.cause for fault in faults):
            key = "data.images" if lost[0] == "training" else "data.valid_images"
            raise DataError(f"{lines} cannot be used:{listed(faults)}\nIf the images are elsewhere, set {key}.")
        if lost or not data.skip_bad_lines:
            way_out = "" if lost else ", or go on without those images: --set data.skip_bad_lines=true"
            raise DataError(f"{lines} cannot be used:{listed(faults)}\nMend the labels{way_out}.")
        say(f"warning: going on without {lines}:{listed(faults)}")
    for name, each in checked.items():
        found = [image for file in each for image in file.images]
        if each and not any(image.texts for image in found):
            raise DataError(f"The {name} data, {sets[name][0][0]}, has no text to find: {_summary(found)}.")
        if each:
            say(f"{name} data: {_summary(found)} (labels in {', '.join(sorted(sets[name][1].encodings))})")
    train, valid = ([file.images for file in each] for each in checked.values())
    return train, valid


def _collate(batch: list[Any]) -> Any:
    return batch if isinstance(batch[0], LabelledImage) else torch.utils.data.default_collate(batch)


def _sums(model: SAST, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return loss.sums(model(batch["image"].permute(0, 3, 1, 2)), batch)


def _tally(batch: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return {"crops": len(batch["rejected"]), "crops rejected and redrawn": int(batch["rejected"].sum())}


def _metrics(config: Config, valid: Sequence[LabelledImage], detector: Callable[[SAST], Detector]) -> Metrics:
    def counts(pages: Sequence[LabelledImage], find: Callable[[images.Pixels], list[Any]]) -> list[scores.Counts]:
        return [scores.count(page.regions, find(images.read(page.path, exif=config.data.exif))) for page in pages]

    return Metrics(
        lambda model, pages: counts(pages, lambda pixels: [text.points for text in detector(model).find(pixels)]),
        lambda results: scores.scores(itertools.chain.from_iterable(results), config.metric),
        scores.scores(counts(valid, scores.baseline_outlines), config.metric),
    )


def _in_steps(config: Config, size: int) -> dict[str, Any]:
    """The sections `train` and `optimizer`, with what the config gives in epochs."""
    given, batch = config.in_epochs, config.train.batch_size
    epoch = max(1, size // batch if config.train.drop_last else math.ceil(size / batch))
    warmup = round((given.warmup or 0) * epoch)
    train = {"save_every": given.save_every * epoch} if given.save_every else {}
    optimizer: dict[str, Any] = {"warmup": warmup}
    if given.milestones:
        optimizer["milestones"] = [(warmup + round(after * epoch), factor) for after, factor in given.milestones]
    return {
        "train": train | config.train.model_dump(exclude_unset=True),
        "optimizer": optimizer | config.optimizer.model_dump(exclude_unset=True),
    }


def prepare(config: Config, say: Say) -> Job:
    cv2.setNumThreads(0)  # the cores are filled with processes, and a pool of threads does not survive a fork
    data, (train, validation) = config.data, _read(config.data, say)
    ratios, valid = data.ratios or [1] * len(train), list(itertools.chain(*validation))
    groups = [group for found, ratio in zip(train, ratios, strict=True) for group in samples.shares(found, ratio)]
    if not any(image.texts for group in groups for image in group):
        raise DataError("data.ratios leaves no text to learn from. Give a file with some a ratio above 0.")
    if min(ratios) < 1:
        say(f"by data.ratios, each epoch draws {len(groups):,} of the training images anew")
    if seen := len({image.digest for image in valid} & {image.digest for group in groups for image in group}):
        say(f"warning: {seen:,} of the validation images are training images too, so the scores will be too high")
    if config.pretrained:
        say("pretrained has no effect: SAST's weights are drawn anew, unless --init-from names some")

    def detector(model: SAST) -> Detector:
        return Detector(model, config.architecture, config.detection, data.exif)

    def build() -> SAST:
        model = SAST(config.architecture)
        say(f"SAST with {sum(parameter.numel() for parameter in model.parameters()):,} trainable parameters")
        return model

    return Job(
        build,
        samples.Crops(groups, config.augment, exif=data.exif),
        Coupled(_sums, loss.loss, config.recompute),
        collate=_collate,
        tally=_tally,
        valid=samples.WholeImages(valid, (config.detection.model_dump(), data.exif)) if valid else None,
        metrics=_metrics(config, valid, detector) if valid else None,
        guard=config.guard,
        save=lambda model, folder: detector(model).save(folder),
        facts={"task": config.task, **config.model_dump(include={"architecture", "augment"})},
        **_in_steps(config, len(groups)),
    )
