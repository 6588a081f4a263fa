"""Read where the texts in images are: from PaddleOCR's label files, or from ICDAR's, which are one for each image."""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from samerun.data import images
from samerun.data.source import excerpt
from samerun.data.text import open_text
from samerun.errors import DataError
from samerun.patching import override

_IGNORED = ("###", "*")
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_FIELDS = [re.compile(rf'\s*"?({_NUMBER})"?(?:{gap}|\s*$)') for gap in (r"\s*[,，;]", r" *\t", r"\s")]
"""A line has one kind of separator, so that a text such as 0800 123 456 789 is not taken for coordinates."""
_FROM_A_SPREADSHEET = re.compile(r'.*?([\t,;]) *" *\[\s*(?:\{\s*""|\]")')
_BOX_AND_TEXT = re.compile(rf'\s*(?:{_NUMBER}[\s,]+){{4}}".*"\s*')
_UNTABBED = re.compile(r"(.*?)(?<![\s,;|])[\s,;|]+(\[\s*(?:\{.*|\]\s*))")
_NAMES_TRIED = 20


class Place(NamedTuple):
    file: str
    line: int = 0
    polygon: int = 0
    """The line and the polygon count from 1. A 0 stands for the whole file, or the whole line."""

    @override
    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        polygon = f", polygon {self.polygon}" if self.polygon else ""
        return self.file + line + polygon


@dataclass(frozen=True)
class Region:
    points: NDArray[numpy.float32]
    """(x, y) for each corner."""
    ignored: bool
    place: Place


@dataclass(frozen=True)
class Entry:
    place: Place
    name: str
    """The image, as the labels call it."""
    path: Path
    regions: tuple[Region, ...] | None
    """None for a line that only names an image."""


class Fault(NamedTuple):
    place: Place
    cause: str

    @override
    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def _region(item: Any, place: Place) -> Region:
    if not isinstance(item, dict) or "points" not in item:
        raise ValueError("is not an object with points")
    try:
        with numpy.errstate(over="ignore"):
            points = numpy.array(item["points"], numpy.float32)
    except (ValueError, TypeError, OverflowError):
        points = numpy.zeros(1, numpy.float32)
    if points.shape != (0,) and points.shape[1:] != (2,):
        raise ValueError(f"has the points {excerpt(json.dumps(item['points']))}, which are no list of [x, y]")
    texts = [item["transcription"]] if "transcription" in item else item.values()
    return Region(points.reshape(-1, 2), any(str(text).strip() in _IGNORED for text in texts), place)


def _regions(text: str, place: Place) -> tuple[Region, ...]:
    try:
        items, end = json.JSONDecoder(strict=False).raw_decode(text)
        if text[end:] and (not text[end:].lstrip(" ").startswith("\t") or '"points"' in text[end:]):
            raise json.JSONDecodeError("more follows the list", text, end)  # a further column is passed over
    except json.JSONDecodeError as error:
        hint = ". JSON needs double quotes" if "{'" in text else ""
        where = f"at {excerpt(text[error.pos :])}" if text[error.pos :].strip() else "at the end of the line"
        raise ValueError(f"broken JSON {where} ({error.msg.removesuffix(' at')}){hint}") from None
    except RecursionError:
        raise ValueError("broken JSON (it is nested too deeply)") from None
    if not isinstance(items, list):
        raise ValueError("after the image should come a JSON list of objects with transcription and points")
    found = []
    for number, item in enumerate(items, 1):
        try:
            found.append(_region(item, place._replace(polygon=number)))
        except ValueError as error:
            raise ValueError(f"polygon {number} {error}") from None
    return tuple(found)


def _split(line: str) -> tuple[str, str]:
    """Editors turn a tab into spaces, and spreadsheets put the JSON in quotes."""
    if quoted := _FROM_A_SPREADSHEET.match(line):
        with contextlib.suppress(csv.Error, ValueError):
            cells = next(csv.reader([line], delimiter=quoted[1], skipinitialspace=True))
            name, *others = filter(None, map(str.strip, cells))
            return name, "\t".join(others)
    name, tab, rest = line.strip().partition("\t")
    if (not tab or '[{"' in name) and (found := _UNTABBED.fullmatch(line.strip())):
        name, rest = found.groups()
    return name.strip(), rest.strip()


def _located(name: str, root: Path) -> Path:
    """Windows writes backslashes, macOS splits accents off, and a locale may not be the files' UTF-8."""
    slashed = name.replace("\\", "/")
    forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    spellings = itertools.chain([name, slashed], (os.fsdecode(form.encode(errors="replace")) for form in forms))
    return root / next((each for each in spellings if os.path.exists(root / each)), slashed)


def _label_file(path: Path, lines: Sequence[tuple[int, str]], roots: Sequence[Path]) -> Iterator[Entry | Fault]:
    split = [(Place(str(path), number), *_split(line)) for number, line in lines]
    names = [name for _, name, _ in split[:_NAMES_TRIED]]
    root = max(roots, key=lambda root: sum(os.path.isfile(_located(name, root)) for name in names))
    for place, name, text in split:
        try:
            yield Entry(place, name, _located(name, root), _regions(text, place) if text else None)
        except ValueError as error:
            yield Fault(place, str(error))


def _numbers(line: str) -> tuple[list[float], list[int]]:
    """The numbers that the line begins with, and where each ends."""
    numbers, ends = [], [0]
    field = next((each for each in _FIELDS if each.match(line)), _FIELDS[0])
    while found := field.match(line, ends[-1]):
        numbers.append(float(found[1]))
        ends.append(found.end())
    return numbers, ends


def _icdar_region(line: str, place: Place) -> Region:
    """Eight numbers, or ICDAR 2013's four, or a polygon's; then the text, which may itself be numbers."""
    numbers, ends = _numbers(line)
    if len(numbers) >= 4 and _BOX_AND_TEXT.fullmatch(line):
        count = 4
    elif len(numbers) >= 8:
        count = 8 if len(numbers) == 12 and ends[-1] == len(line) else len(numbers) // 4 * 4  # as in 1,000,000,000
    else:
        raise ValueError(
            f"{excerpt(line)} begins with {len(numbers)} numbers, but should be x1,y1,x2,y2,x3,y3,x4,y4,text"
        )
    with numpy.errstate(over="ignore"):
        points = numpy.array(numbers[:count], numpy.float32).reshape(-1, 2)
    if count == 4:
        points = points.ravel()[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    text = line[ends[count] :].strip().rstrip(",").strip('"')
    return Region(points, text in _IGNORED or text.endswith(",###"), place)  # MLT has the script before the text


def _images_by_stem(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir(), reverse=True) if folder.is_dir() else []
    return {file.stem: file for file in files if file.suffix.lower() in images.SUFFIXES}


class LabelReader:
    """`root` is the folder of the images. Without one they are looked for beside the labels, and in `elsewhere`."""

    def __init__(self, root: Path | None, elsewhere: Sequence[Path] = (), encoding: str | None = None) -> None:
        self._root, self._elsewhere, self._encoding = root, elsewhere, encoding
        self.encodings: set[str] = set()  # of the label files read so far
        self._by_stem = functools.cache(_images_by_stem)

    def read(self, path: Path) -> list[Entry | Fault]:
        """A label file of either kind, or a folder of ICDAR's."""
        if not path.is_dir():
            return self._file(path)
        if not (files := sorted(path.glob("gt_*.txt"))):
            raise DataError(f"{path} is a folder without gt_*.txt files. Name a label file, or a folder of those.")
        return list(itertools.chain.from_iterable(map(self._file, files)))

    def _file(self, path: Path) -> list[Entry | Fault]:
        file = open_text(path, self._encoding)
        self.encodings.add(file.encoding.upper())
        lines = [(number, line) for number, line in file.lines() if line.strip().strip(",;")]
        has_json = any('"points"' in line for _, line in lines)
        if not has_json and (path.name.startswith("gt_") or (lines and len(_numbers(lines[0][1])[0]) >= 4)):
            return self._icdar_file(path, lines)
        if not lines:
            raise DataError(f"{path} is empty. It should have a line for each image.")
        roots = [self._root] if self._root else [path.parent, path.parent / "..", *self._elsewhere, Path()]
        return list(_label_file(path, lines, roots))

    def _icdar_file(self, path: Path, lines: Sequence[tuple[int, str]]) -> list[Entry | Fault]:
        regions: list[Region] = []
        faults: list[Entry | Fault] = []
        for number, line in lines:
            try:
                regions.append(_icdar_region(line, Place(str(path), number)))
            except ValueError as error:
                faults.append(Fault(Place(str(path), number), str(error)))
        # Not `elsewhere`: ICDAR's training and test images have the same names.
        stem, folders = path.stem.removeprefix("gt_"), [*filter(None, [self._root]), path.parent]
        if (image := next(filter(None, (self._by_stem(folder).get(stem) for folder in folders)), None)) is None:
            return [*faults, Fault(Place(str(path)), f"there is no image {stem}.* in {folders[0]}")]
        return faults or [Entry(Place(str(path)), image.name, image, tuple(regions))]


def label_line(name: str, items: Sequence[dict[str, Any]]) -> str:
    return f"{name}\t{json.dumps(items, ensure_ascii=False)}\n"
