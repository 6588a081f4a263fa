"""The config of the task `detect`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from samerun.data.options import ReadOptions
from samerun.models.sast.decoding import Decoding
from samerun.models.sast.network import COARSEST, Architecture
from samerun.tasks.config import Files, TaskConfig, nearby
from samerun.training.sections import Count, NotNegative, Number, Positive, Section, Whole

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The channel statistics of ImageNet."""
_LONGEST_SIDE = 16384


def _folder(name: object, info: ValidationInfo) -> Path | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise ValueError("should be a folder")
    if not (path := nearby(name, info)).is_dir():
        raise ValueError(f"there is no folder {path}. Paths are relative to the config")
    return path


def _encoding(name: str | None) -> str | None:
    try:
        return ReadOptions(encoding=name).encoding
    except ValueError:
        raise ValueError("should be an encoding, such as utf-8 or gb18030") from None


def _sast(name: str) -> str:
    if name.lower() != "sast":
        raise ValueError("should be sast, the only detector here. To start from saved weights, use --init-from")
    return "sast"


Folder = Annotated[Path | None, PlainValidator(_folder)]
Channels = Annotated[Literal["RGB", "BGR"], BeforeValidator(lambda name: str(name).upper())]


class ImageSource(Section):
    images: Folder = None
    """The folder of the images. By default they are looked for near the labels."""
    encoding: Annotated[str | None, AfterValidator(_encoding)] = None
    exif: bool = True
    """Turn each image as its EXIF data says."""


class ImageData(ImageSource):
    train: Files
    valid: Files | None = None
    valid_images: Folder = None
    ratios: tuple[Annotated[NotNegative, Field(le=1)], ...] | None = None
    """For each training file, the share of it that an epoch takes."""
    skip_bad_lines: bool = False

    @model_validator(mode="after")
    def _a_ratio_for_each(self) -> ImageData:
        if self.ratios is not None and len(self.ratios) != len(self.train):
            raise ValueError(f"data.ratios has {len(self.ratios)} values, but data.train {len(self.train)} files")
        return self


class Augmentation(Section):
    size: Annotated[Whole, Field(ge=2 * COARSEST, le=_LONGEST_SIDE, multiple_of=COARSEST)] = 512
    """The side of the square that the network is trained on."""
    min_crop_size: Count = 24
    min_text_size: NotNegative = 4
    max_text_size: Positive = 512
    channels: Channels = "RGB"

    @model_validator(mode="after")
    def _some_size_is_left(self) -> Augmentation:
        if self.min_text_size >= min(self.max_text_size, self.size):
            raise ValueError("augment.min_text_size is so large that no text would be learnt")
        return self


class Detection(Decoding):
    """How a trained model is used, in evaluation and by `samerun predict`."""

    resize_long: Annotated[Whole, Field(ge=COARSEST, le=_LONGEST_SIDE)] = 1536
    channels: Channels = "RGB"
    scale: Positive = 1 / 255
    mean: tuple[Number, Number, Number] = MEAN
    std: tuple[Positive, Positive, Positive] = DEVIATION


class InEpochs(Section):
    """Settings of `train` and `optimizer` in epochs, as PaddleOCR has them. Those in steps win."""

    save_every: Count | None = None
    warmup: NotNegative | None = None
    milestones: tuple[tuple[NotNegative, NotNegative], ...] | None = None
    """Pairs of an epoch and a factor on the rate. The epochs count from the end of the warm-up."""


class Config(TaskConfig):
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {"epochs": 100, "batch_size": 8, "eval_every": 1000},
        "optimizer": {"name": "adam"},
        **{section: {} for section in ("architecture", "augment", "detection")},
    }

    model: Annotated[str, AfterValidator(_sast)] = "sast"
    pretrained: bool = False
    architecture: Architecture
    data: ImageData
    augment: Augmentation
    detection: Detection
    metric: Literal["hmean", "precision", "recall"] = "hmean"
    """The metric that picks the best model."""
    recompute: bool = False
    """Run each micro-batch twice, and hold the activations of only one at a time."""
    in_epochs: InEpochs = InEpochs()
