"""`samerun predict` for a detector: a label file in PaddleOCR's format, and a picture of each image's polygons."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy
from PIL import Image

from samerun.data import images, labelled_images, regions
from samerun.data.labelled_images import listed
from samerun.data.regions import Entry, Fault, Place
from samerun.errors import DataError, SamerunError
from samerun.models.sast.decoding import Text
from samerun.record import drafts
from samerun.tasks import config_file
from samerun.tasks.detect import detector, scores
from samerun.tasks.detect.config import Detection, ImageSource
from samerun.tasks.predictor import FilePredictor
from samerun.tasks.saved import SavedModel
from samerun.training.sections import Section, validated

_MARK = ".samerun-pictures"
"""This file marks a folder of pictures that samerun wrote, and so may replace."""
_COLOUR, _RIM = (0, 255, 0), (0, 0, 0)
_PIXELS_PER_THICKNESS = 700
_LINE_EVERY_SECONDS = 10


class _Settings(Section):
    data: ImageSource
    detection: Detection


def _unlabelled(image: Path, name: str) -> Entry:
    return Entry(Place(str(image)), name, image, None)


def _entries(path: Path, source: ImageSource) -> Sequence[Entry | Fault]:
    reader = regions.LabelReader(source.images, (), source.encoding)
    if not path.is_dir():
        return [_unlabelled(path, str(path))] if path.suffix.lower() in images.SUFFIXES else reader.read(path)
    labelled = reader.read(path) if any(path.glob("gt_*.txt")) else []
    taken = {entry.path for entry in labelled if isinstance(entry, Entry)}
    files = sorted(file for file in set(path.iterdir()) - taken if file.suffix.lower() in images.SUFFIXES)
    shown = (file for file in files if not file.name.startswith("."))
    return [*labelled, *(_unlabelled(file, file.name if labelled else str(file)) for file in shown)]


def _holds_only_predictions(path: Path) -> bool:
    """Whether a file holds only earlier predictions. Labels look the same, and a wrong --out must not replace them."""
    try:
        with path.open(encoding="utf-8") as lines:
            items = itertools.chain.from_iterable(json.loads(line.partition("\t")[2]) for line in lines)
            return all("score" in item and item["transcription"] == "" for item in items)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _claim(out: Path, pictures: Path, entries: Sequence[Entry | Fault]) -> None:
    if (out.exists() and not out.is_file()) or out.suffix.lower() in images.SUFFIXES:
        raise SamerunError(f"--out is {out}, but should be a text file for the polygons, such as predicted.txt.")
    if out.exists() and not _holds_only_predictions(out):
        raise SamerunError(f"{out} holds labels or something else that predict did not write. Choose another --out.")
    if any(isinstance(entry, Entry) and entry.path.resolve().parent == pictures.resolve() for entry in entries):
        raise SamerunError(f"The pictures would go to {pictures}, where the images are. Choose another --out.")
    if pictures.exists() and not (pictures / _MARK).exists() and (pictures.is_file() or any(pictures.iterdir())):
        raise SamerunError(f"The pictures would go to {pictures}, which holds something else. Choose another --out.")


def _draw(pixels: images.Pixels, texts: Sequence[Text], path: Path) -> None:
    picture, thickness = pixels.copy(), 1 + max(pixels.shape) // _PIXELS_PER_THICKNESS
    outlines = [text.points.round().astype(numpy.int32) for text in texts]
    for colour, width in ((_RIM, thickness + 1), (_COLOUR, thickness)):
        cv2.polylines(picture, outlines, True, colour, width, cv2.LINE_AA)
    path.parent.mkdir(parents=True, exist_ok=True)
    (path.parent / _MARK).touch()
    Image.fromarray(picture).save(path, "JPEG", quality=90)


def _picture_name(image: Path, taken: set[str]) -> str:
    names = (f"{image.stem}_{number}.jpg" if number > 1 else f"{image.stem}.jpg" for number in itertools.count(1))
    taken.add((name := next(name for name in names if name.lower() not in taken)).lower())
    return name


def _found(
    model: detector.Detector, entries: Sequence[Entry | Fault], pictures: Path
) -> Iterator[tuple[Entry, list[Text]] | Fault]:
    taken: set[str] = set()
    for entry in entries:
        if isinstance(entry, Fault):
            yield entry
        elif any(letter in "\t\r\n" or "\ud800" <= letter <= "\udfff" for letter in entry.name):
            yield Fault(entry.place._replace(file=ascii(entry.place.file)), "a label file cannot hold this name")
        else:
            try:
                pixels = images.read(entry.path, exif=model.exif)
            except DataError as error:
                yield Fault(entry.place, f"the image {error}")
                continue
            _draw(pixels, texts := model.find(pixels), pictures / _picture_name(entry.path, taken))
            yield entry, texts


def _line(entry: Entry, texts: Sequence[Text]) -> str:
    items = [
        {"transcription": "", "points": text.points.round().astype(int).tolist(), "score": round(text.score, 4)}
        for text in texts
    ]
    return regions.label_line(entry.name, items)


def _scored(done: Sequence[tuple[Entry, list[Text]]], *, exif: bool) -> str:
    """A line with the scores against the input's labels. Empty if the input has none."""
    counts = [
        scores.count(image.regions, [text.points for text in texts])
        for entry, texts in done
        for image in labelled_images.check([entry], exif=exif).images
    ]
    values = ", ".join(f"{name} {value:.4f}" for name, value in scores.scores(counts).items())
    return f"\n  against the labels of {len(counts):,} images: {values}" if any(each.wanted for each in counts) else ""


def _predict(
    model: detector.Detector, path: Path, out: Path, overrides: Mapping[str, Any], say: Callable[[str], None]
) -> None:
    trained = {"data": {"exif": model.exif}, "detection": model.detection.model_dump()}
    settings = validated(_Settings, config_file.with_defaults(overrides, trained))
    model = dataclasses.replace(model, detection=settings.detection, exif=settings.data.exif)
    entries, pictures = _entries(path, settings.data), out.with_name(f"{out.stem}_pictures")
    _claim(out, pictures, entries)
    done, faults, said_at = [], [], time.monotonic()
    for result in _found(model, entries, pictures):
        if isinstance(result, Fault):
            faults.append(result)
        else:
            done.append(result)
        if time.monotonic() - said_at > _LINE_EVERY_SECONDS:
            say(f"{len(done):,} of {len(entries):,} images so far")
            said_at = time.monotonic()
    if not done:
        raise DataError(
            f"{path} has no image that can be read.{listed(faults)}\nGive an image, a folder of images, or a file that "
            "lists some. For the folder that such a list starts from, use --set data.images=FOLDER."
        )
    drafts.write_text(out, "".join(itertools.starmap(_line, done)))
    if faults:
        say(f"warning: left out {len(faults):,} of {len(entries):,}:{listed(faults)}")
    polygons, score = sum(len(texts) for _, texts in done), _scored(done, exif=model.exif)
    say(f"wrote {out}: {polygons:,} polygons in {len(done):,} images, drawn in {pictures}{os.sep}{score}")


def predictor(saved: SavedModel) -> FilePredictor:
    return FilePredictor("images", functools.partial(_predict, detector.load(saved.folder)))
