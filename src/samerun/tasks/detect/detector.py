"""A SAST with all that it needs to find the texts in an image, and its saved form."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import safetensors.torch
import torch
from pydantic import BaseModel

from samerun.checkpoints import own
from samerun.data.images import Pixels
from samerun.errors import CheckpointError
from samerun.models.sast import decoding
from samerun.models.sast.decoding import Text
from samerun.models.sast.network import SAST, Architecture
from samerun.tasks import saved
from samerun.tasks.detect import augment
from samerun.tasks.detect.config import Detection

_SIDES_MULTIPLE = 128


class _Card(BaseModel):
    format: int = saved.FORMAT
    task: str = "detect"
    architecture: Architecture
    detection: Detection
    exif: bool = True


def resized_shape(shape: tuple[int, ...], long: int) -> tuple[int, int]:
    ratio = long / max(shape[:2])
    height, width = (math.ceil(max(1, int(side * ratio)) / _SIDES_MULTIPLE) * _SIDES_MULTIPLE for side in shape[:2])
    return height, width


@dataclass(frozen=True)
class Detector:
    model: SAST
    architecture: Architecture
    detection: Detection
    exif: bool = True
    """Whether its images were turned as their EXIF data says."""

    def find(self, pixels: Pixels) -> list[Text]:
        """Find the texts in an RGB image of (rows, columns, 3)."""
        how = self.detection
        resized = cv2.resize(pixels, resized_shape(pixels.shape, how.resize_long)[::-1])
        image = torch.from_numpy(augment.normalised(resized, how.channels, how.scale, how.mean, how.std))
        with torch.no_grad():
            maps = self.model(image[None].permute(0, 3, 1, 2).to(next(self.model.parameters()).device))
        return decoding.decode([each[0].cpu().numpy() for each in maps], (pixels.shape[0], pixels.shape[1]), how)

    def save(self, folder: Path) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.model.state_dict().items()}
        own.write_arrays(folder / own.WEIGHTS_FILE, arrays, "torch", self.model.paddle_names())
        card = _Card(architecture=self.architecture, detection=self.detection, exif=self.exif)
        (folder / saved.CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", "utf-8")


def load(path: str | os.PathLike[str]) -> Detector:
    """Load a detector from a run's folder, or from its `model` or `best` folder."""
    found = saved.SavedModel.open(Path(path)).of_task("detect")
    with saved.reading(found.folder):
        card = _Card.model_validate_json((found.folder / saved.CARD_FILE).read_bytes())
        model, weights = SAST(card.architecture), safetensors.torch.load_file(found.folder / own.WEIGHTS_FILE)
        model.load_state_dict(weights)
    if broken := next((name for name, tensor in weights.items() if not tensor.isfinite().all()), None):
        raise CheckpointError(f"{found.folder} is broken: {broken} is not finite.")
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    return Detector(model, card.architecture, card.detection, card.exif)
