"""One module for each format. A new one is a `FormatReader`, and has its line in `_MODULES`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Protocol, cast

from samerun.checkpoints.stored import Damage, Document, Unreadable, guarded


class FormatReader(Protocol):
    ENDINGS: tuple[str, ...]
    """The name endings by which its files are found in a folder. A file that is named directly may have any ending."""

    def recognises(self, path: Path, head: bytes) -> bool:
        """`head` is the start of a file, and empty for a folder."""

    def read(self, path: Path) -> Document:
        """Check the structure, and leave the tensors on disk. See `guarded` for what to raise."""


# The first that recognises a file reads it. The length that opens a safetensors file can look like a pickle's start.
_MODULES = (
    "trainer",
    "torch_distributed",
    "deepspeed",
    "safe_tensors",
    "torch_zip",
    "torch_legacy",
    "paddle_pickle",
    "paddle_static",
    "json_files",
)
READERS = tuple(cast(FormatReader, importlib.import_module(f"{__name__}.{name}")) for name in _MODULES)

_HEAD = 512
_FOREIGN = {
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"\x89HDF": "an HDF5 file, as Keras writes. Export its weights as safetensors",
    b"GGUF": "a GGUF file. Use the checkpoint that it was made from",
    b"\x93NUMPY": "a single numpy array, which has no name to load it under",
    b"<!DOCTYPE": "a web page, saved in place of the download. Fetch it again",
    b"<html": "a web page, saved in place of the download. Fetch it again",
    b"/annex/objects/": "a git-annex pointer. Run `git annex get` to fetch the file",
}


def _head(path: Path) -> bytes:
    if path.is_dir():
        return b""
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "does not exist"
        raise Unreadable(f"{path} {state}. Name a checkpoint's file, folder or prefix.", Damage.MISSING)
    with path.open("rb") as file:
        return file.read(_HEAD)


def may_be_one(path: Path) -> bool:
    """Whether a file may be a checkpoint, judged by its name alone."""
    return any(path.name.endswith(reader.ENDINGS) for reader in READERS)


def is_whole(folder: Path) -> bool:
    """Whether a folder is one document, and not just a place for files."""
    with guarded(folder):
        return any(reader.recognises(folder, b"") for reader in READERS)


def read(path: Path) -> Document:
    """The format is told by the content: names such as `.pth.tar` and `.bin` mean little."""
    with guarded(path):
        head = _head(path)
        if not head and not path.is_dir():
            advice = "A save or a copy failed, perhaps on a full disk: use an earlier checkpoint."
            raise Unreadable(f"{path} is empty (0 bytes). {advice}", Damage.EMPTY)
        if head.startswith(b"version https://git-lfs"):
            message = f"{path} is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull` to fetch it."
            raise Unreadable(message, Damage.LFS_POINTER)
        for reader in READERS:
            if reader.recognises(path, head):
                return reader.read(path)
        if 0 < len(head) <= 8 and (b"PK\x03".startswith(head) or path.suffix == ".safetensors"):
            raise EOFError("it ends within its first bytes")
    raise Unreadable(f"{path} is {_what_else(path, head)}.", Damage.UNSUPPORTED)


def _what_else(path: Path, head: bytes) -> str:
    if head[257:262] == b"ustar":
        return "a tar archive. Unpack it; or, if torch 0.1 wrote it, load it with torch and save it again"
    if path.suffix in (".pdmodel", ".onnx") or path.name == "__model__":
        return "the graph of an exported model, not a checkpoint. Use the checkpoint that it was exported from"
    unknown = "not a torch, Paddle or safetensors checkpoint, or its first bytes are damaged. Check the path"
    return next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), unknown)
