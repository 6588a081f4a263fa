"""Keep files safe without copying them where that can be avoided: by a hard link, or else by a clone."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import xxhash

from samerun.record.supervision import process_name

_FICLONE = 0x40049409
_MOST_COPIED_BYTES = 2 << 30


def copy(source: str | Path, target: str | Path) -> None:
    """Copy a file's content. A file system that can share blocks between the two files needs no room for it."""
    if sys.platform == "linux":
        with open(source, "rb") as old, open(target, "wb") as new, contextlib.suppress(OSError):
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return
    # A copy that fails only once the disk is full would make other programs fail too.
    if os.path.getsize(source) > shutil.disk_usage(target).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target))
    shutil.copyfile(source, target)


@contextlib.contextmanager
def drafting(final: Path) -> Iterator[Path]:
    """Yield a path to write to, which then gets the name `final` unless another process has been faster.

    The first must win: the second may have read a file that the first had already begun to change.
    """
    draft = final.with_name(f"{final.name}.{process_name()}-{threading.get_native_id()}.draft")
    try:
        yield draft
        try:
            with contextlib.suppress(FileExistsError):
                os.link(draft, final, follow_symlinks=False)
        except OSError:  # a file system without hard links
            if not final.exists():
                draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


class FileStore:
    """A private folder of hard links, each named after its inode.

    A hard link cannot leave its file system. So the store may have a branch on each other one: a hidden folder,
    as far up as the user may write.
    """

    def __init__(self, folder: Path, *, branches: bool = True) -> None:
        self.folder = folder
        self._may_open_branches = branches
        self._pointers = folder / "branches"
        """A symbolic link to each. Another process may add or remove one at any time."""
        self._without_links: set[str] = set()
        """Folders whose files cannot be linked anywhere."""

    def folders(self) -> list[Path]:
        pointers = self._pointers.iterdir() if self._pointers.exists() else ()
        return [self.folder, *(pointer.readlink() for pointer in pointers)]

    def find(self, status: os.stat_result) -> Path | None:
        """The store's link to this file, if it has one."""
        for folder in self.folders() if status.st_nlink > 1 else ():
            link = folder / f"{status.st_ino}.link"
            with contextlib.suppress(OSError):
                if os.path.samestat(link.lstat(), status):
                    return link
        return None

    def link(self, path: str) -> Path | None:
        """None where the file must be copied instead."""
        for folder in self.folders():
            try:
                return _link_into(folder, path)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    return None
        parent = os.path.dirname(path)
        if self._may_open_branches and parent not in self._without_links:
            for top in reversed(Path(path).parents):
                with contextlib.suppress(OSError):
                    if top.stat().st_dev == os.stat(parent).st_dev and os.access(top, os.W_OK):
                        return None if self._is_better_copied(path, top) else self._link_into_new_branch(top, path)
            self._without_links.add(parent)
        return None

    def _is_better_copied(self, path: str, top: Path) -> bool:
        """A script that lists its output folder, such as a container's volume, may trip over a hidden folder there."""
        is_own_volume = os.path.ismount(top) and not top.stat().st_mode & stat.S_ISVTX
        status, room = os.lstat(path), min(_MOST_COPIED_BYTES, shutil.disk_usage(self.folder).free // 4)
        is_plain = status.st_nlink == 1 and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))
        return is_own_volume and is_plain and status.st_size < room

    def _link_into_new_branch(self, top: Path, path: str) -> Path:
        name = xxhash.xxh3_64_hexdigest(os.urandom(8))
        branch, pointer = top / f".samerun-{name}", self._pointers / name
        self._pointers.mkdir(exist_ok=True)
        pointer.symlink_to(branch)  # first, so that no kill leaves a branch that nothing points to
        try:
            with _keeping_times(top):
                branch.mkdir(0o700)
            return _link_into(branch, path)
        except OSError:
            _close_branch(pointer)
            raise

    def empty(self) -> None:
        if self._pointers.exists():
            for pointer in self._pointers.iterdir():
                _close_branch(pointer)
            self._pointers.rmdir()
        for path in self.folder.iterdir():
            path.unlink()


def _link_into(folder: Path, path: str) -> Path:
    # In an overlay file system the first link copies the file, which may give it another inode.
    draft = folder / f"{process_name()}-{threading.get_native_id()}.draft"
    os.link(path, draft, follow_symlinks=False)
    try:
        link = folder / f"{draft.lstat().st_ino}.link"
        with contextlib.suppress(FileExistsError):
            os.link(draft, link, follow_symlinks=False)
        if not os.path.samestat(link.lstat(), draft.lstat()):  # the store was copied, with the project
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(link))
    finally:
        draft.unlink()
    return link


def _close_branch(pointer: Path) -> None:
    branch = pointer.readlink()
    with contextlib.suppress(FileNotFoundError), _keeping_times(branch.parent):
        shutil.rmtree(branch)
    pointer.unlink()


@contextlib.contextmanager
def _keeping_times(folder: Path) -> Iterator[None]:
    before = folder.stat()
    yield
    with contextlib.suppress(OSError):
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
