"""The images of a run, as the trainer's data sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import xxhash

from samerun.data import images
from samerun.data.labelled_images import LabelledImage
from samerun.models.sast import targets
from samerun.tasks.detect import augment
from samerun.tasks.detect.config import Augmentation

Choices = Sequence[LabelledImage]


def _digest(groups: Sequence[Choices], settings: object) -> str:
    """A digest of the images and their labels. It ignores paths, so that the files may move."""
    digest = xxhash.xxh3_64(repr(settings).encode())
    for group in groups:
        content = [(image.digest, [(r.points.tolist(), r.ignored) for r in image.regions]) for image in group]
        digest.update(repr(content).encode())
    return digest.hexdigest()


def shares(found: Choices, ratio: float) -> list[Choices]:
    """A sample for each group. So an epoch takes this ratio of the images, none twice, and others each time."""
    count = max(1, round(len(found) * ratio)) if found and ratio else 0
    return [found[len(found) * at // count : len(found) * (at + 1) // count] for at in range(count)]


class Crops:
    def __init__(self, groups: Sequence[Choices], settings: Augmentation, *, exif: bool) -> None:
        self._groups, self._settings, self._exif = groups, settings, exif
        self.fingerprint = _digest(groups, exif)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # One draw from the trainer's generator, so that no sample's rejections shift another's views.
        rng, settings = numpy.random.default_rng(numpy.random.randint(2**32, dtype=numpy.uint32)), self._settings
        image = self._groups[index][int(rng.integers(len(self._groups[index])))]
        pixels = images.read(image.path, exif=self._exif)
        polygons = [region.points.clip(0, (pixels.shape[1] - 1, pixels.shape[0] - 1)) for region in image.regions]
        ignored = numpy.array([region.ignored for region in image.regions], bool)
        view, rejected = augment.draw(rng, pixels.shape, polygons, ~ignored, settings)
        canvas, placed = augment.paint(rng, pixels, polygons, view, settings)
        shape, text_sizes = (settings.size, settings.size), (settings.min_text_size, settings.max_text_size)
        maps = targets.make(placed, ignored[view.kept].tolist(), shape, text_sizes)
        return {"image": canvas, "rejected": rejected, **maps._asdict()}


class WholeImages(list[LabelledImage]):
    """Whole images, which are read only as they are scored. `scoring` is whatever else decides the scores."""

    def __init__(self, found: Choices, scoring: object) -> None:
        super().__init__(found)
        self.fingerprint = _digest([found], scoring)
