"""Read an image as a viewer shows it: turned as its EXIF data says, and in three channels of 8 bits."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from samerun.errors import DataError

Pixels = NDArray[numpy.uint8]
"""(rows, columns, RGB)."""

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow would hand some others, such as PostScript, to a program that runs them."""
_QUARTER_TURNS = (5, 6, 7, 8)
_LIGHT = 200

# Cameras write all kinds of EXIF data, and Pillow remarks on it at every read.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


@dataclass(frozen=True)
class ImageInfo:
    shape: tuple[int, int]
    """The height and the width."""
    digest: int
    turned: bool
    """Whether its EXIF data swaps the height and the width."""


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, bytes]]:
    try:
        if not path.is_file():
            raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            yield image, content
    except UnidentifiedImageError:
        what = "a Git LFS pointer" if content.startswith(b"version https://git-lfs") else "not an image of a known kind"
        raise DataError(f"{path} is {what if content else 'empty'}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def probe(path: Path, *, exif: bool = True) -> ImageInfo:
    """Raises DataError unless the whole file decodes."""
    with _opened(path) as (image, content):
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
        turned = exif and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        shape = (width, height) if turned else (height, width)
        # Pillow turns a TIFF by itself, and then drops the tag.
        return ImageInfo(
            image.size[::-1] if image.format == "TIFF" else shape, xxhash.xxh3_64_intdigest(content), turned
        )


def _flattened(image: Image.Image) -> Pixels:
    """Draw a transparent image on white, or on black if all that it shows is light."""
    layers = numpy.asarray(image.convert("RGBA"), numpy.float32)
    colour, opacity = layers[..., :3], layers[..., 3:] / 255
    ground = 0 if (colour.min(2, keepdims=True) >= _LIGHT)[opacity > 0].all() else 255
    return (colour * opacity + ground * (1 - opacity)).round().astype(numpy.uint8)


def read(path: Path, *, exif: bool = True) -> Pixels:
    with _opened(path) as (image, _):
        if exif:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # converting these would clip them at 255
            grey = numpy.asarray(image, numpy.float64)
            grey = (grey * (255 / max(grey.max(), 1e-6))).clip(0, 255).round().astype(numpy.uint8)
            return numpy.repeat(grey[..., None], 3, 2)
        return _flattened(image) if image.has_transparency_data else numpy.asarray(image.convert("RGB"))
