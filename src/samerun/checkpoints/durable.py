"""Write folders so that a kill, a power cut or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from samerun.record import drafts

_DRAFT, _DISPLACED, _DOOMED = drafts.SUFFIX, ".samerun-displaced", ".samerun-doomed"


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block has filled it."""
    draft, displaced = _beside(path, _DRAFT), _beside(path, _DISPLACED)
    with drafts.naming(path):
        draft.mkdir(parents=True)
        try:
            yield draft
            for written in (*draft.rglob("*"), draft):
                drafts.sync(written)
            if path.exists():
                path.rename(displaced)
            draft.rename(path)
            drafts.sync(path.parent)
        finally:
            tidy(path.parent)


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill cannot leave a half-deleted folder at `path`."""
    shutil.rmtree(path.rename(_beside(path, _DOOMED)))


def tidy(parent: Path) -> None:
    """Clean up after an interrupted `new_folder` or `remove_folder`. No other process may be writing to `parent`.

    An old folder that was moved aside is put back, unless its replacement is in place. Other leftovers are deleted.
    """
    for displaced in parent.glob(f".*{_DISPLACED}"):
        if not (original := parent / displaced.name[1:].removesuffix(_DISPLACED)).exists():
            displaced.rename(original)
    for suffix in (_DRAFT, _DISPLACED, _DOOMED):
        for leftover in parent.glob(f".*{suffix}"):
            if leftover.is_dir():
                shutil.rmtree(leftover, ignore_errors=True)
            else:
                leftover.unlink()
