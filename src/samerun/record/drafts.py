"""Write a file so that a kill, a power cut or a full disk leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from samerun import system

SUFFIX = ".samerun-draft"
_LOCK_FILE = ".samerun-draft-lock"
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NAME_LETTERS = 50
"""Of up to 4 bytes each, so that the draft's name fits into 255."""


def sync(path: Path) -> None:
    """Put a file or a folder on the disk. Windows can do so only for a file, and only if it is open for writing."""
    if system.WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if system.WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_own_folder(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and (system.WINDOWS or status.st_uid == os.geteuid())


def _claimed(folder: Path) -> int | None:
    """A descriptor that holds the lock file in the folder. None if another writer is at work there."""
    import filelock  # it is slow to import, and the probe loads this module into every Python that it watches

    try:
        folder.mkdir()
        is_new = True
    except FileExistsError:
        is_new = False
    try:
        if not is_new and not _is_own_folder(folder):
            return None
        descriptor = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        if not is_new or not folder.exists():  # it is someone else's, or another writer has just removed it
            return None
        folder.rmdir()
        raise
    try:
        locked = filelock.lock_descriptor(descriptor, blocking=False)
        ours = locked and os.path.samestat(os.fstat(descriptor), (folder / _LOCK_FILE).stat())
    except FileNotFoundError:
        ours = False
    except OSError:  # a file system without locks
        ours = is_new
    if not ours:
        os.close(descriptor)
    return descriptor if ours else None


def _empty(folder: Path) -> None:
    """Remove all but the lock file."""
    for path in folder.iterdir():
        if path.name != _LOCK_FILE:
            path.unlink()


def _give_up(folder: Path, lock: int) -> None:
    """Release the lock, and remove the folder if it is empty. The next writer may already be using it."""
    if system.WINDOWS:  # it deletes no open file, which also protects the lock of the next writer
        os.close(lock)
    with contextlib.suppress(OSError):
        (folder / _LOCK_FILE).unlink()
    if not system.WINDOWS:
        os.close(lock)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _workplace(target: Path) -> Iterator[Path]:
    """A locked folder for the draft, emptied of what a killed writer left. Libraries add temporary files to it."""
    for turn in itertools.count(1):
        folder = target.with_name(f".{target.name[:_NAME_LETTERS]}.{turn}{SUFFIX}")
        if (lock := _claimed(folder)) is None:
            continue
        try:
            _empty(folder)
            yield folder
            return
        finally:
            with contextlib.suppress(OSError):
                _empty(folder)
            _give_up(folder, lock)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make an OSError name the user's file, where it would name the draft or no file."""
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
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """In place only where nothing else works: `/dev/stdout`, a mounted file, or one in a folder of someone else's."""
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
