"""Write a file so that a kill, a power cut or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".samerun-draft"
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NAME_LETTERS = 50
"""Of up to 4 bytes each, so that the draft's name fits into 255."""


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claimed(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock. None if another writer is at work there."""
    try:
        folder.mkdir()
        is_new = True
    except FileExistsError:
        is_new = False
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        if is_new:
            raise
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        ours = os.path.samestat(status, folder.stat()) and (is_new or status.st_uid == os.geteuid())
    except (BlockingIOError, FileNotFoundError):
        ours = False
    except OSError:  # a network file system, which locks no folders
        ours = is_new
    if not ours:
        os.close(descriptor)
    return descriptor if ours else None


@contextlib.contextmanager
def _workplace(target: Path) -> Iterator[Path]:
    """A folder, since libraries put temporary files beside theirs. What a killed writer left goes with the next."""
    for turn in itertools.count(1):
        folder = target.with_name(f".{target.name[:_NAME_LETTERS]}.{turn}{SUFFIX}")
        if (lock := _claimed(folder)) is None:
            continue
        try:
            for leftover in folder.iterdir():
                leftover.unlink()
            yield folder
            return
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error should name the user's file. That of a failed write names none, and others name the draft."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or SUFFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Once the block has ended well, that file takes the place and the mode of `path`."""
    target = Path(os.path.realpath(path))
    with naming(path), _workplace(target) as folder:
        yield (draft := folder / target.name)
        sync(draft)
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        draft.replace(target)


def is_stream(path: Path) -> bool:
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())


def write_text(path: Path, text: str) -> None:
    """In place only where nothing else works: `/dev/stdout`, a mounted file, or one in a folder of someone else's."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if not is_stream(path):
            with replacing(path) as draft:
                draft.write_bytes(data)
            return
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY) or not path.exists():
            raise
    # Opening /dev/stdout anew would empty the log that it is redirected to.
    descriptor = _STANDARD_STREAMS.get(str(path))
    with naming(path), open(descriptor or path, "wb", closefd=descriptor is None) as file:
        file.write(data)
