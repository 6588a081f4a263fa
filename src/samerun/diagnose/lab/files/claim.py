"""Which samerun process may use the journal of a working folder.

File locks are missing or local to one host on many shared file systems. So a claim is a file, which its holder touches
every second. It has lapsed once its processes are gone, or, on another host, once the touching has long stopped.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path

import psutil

from samerun.diagnose.lab import processes
from samerun.record.supervision import machine

_PREFIX = "claim-"
_TOUCH_SECONDS = 1.0
_LAPSE_SECONDS = 120.0
_CLEAN_UP_SECONDS = 60.0
"""How long to wait for the supervisor of a killed samerun, which is putting the files back."""


class TakenError(Exception):
    """Another samerun process holds the claim."""


def _start_of(pid: int) -> float:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process(pid).create_time()
    return 0.0


def _last_touch(file: Path) -> float:
    with file.open("rb") as opened:  # opening makes a network file system ask its server
        return os.fstat(opened.fileno()).st_mtime


def _holders(file: Path) -> list[tuple[str, int, float]]:
    """The machine, process id and time of start of samerun, and then of its supervisor."""
    with contextlib.suppress(ValueError):
        return [tuple(json.loads(line)) for line in file.read_text().splitlines()]
    return []


class Claim:
    def __init__(self, file: Path) -> None:
        """Hold a claim whose file exists, beside those who already do."""
        self.file = file
        self.lapsed_at = 0.0
        """The last sign of life of the claim before this one."""
        self._line = json.dumps([machine(), os.getpid(), _start_of(os.getpid())]) + "\n"
        with file.open("a") as holders:
            holders.write(self._line)
        self._released = threading.Event()
        threading.Thread(target=self._keep_touching, daemon=True).start()

    @classmethod
    def take(cls, folder: Path) -> Claim:
        """Of two processes that come at once, only one can make the file with the next number."""
        folder.mkdir(0o700, exist_ok=True)
        last = max((int(file.name.removeprefix(_PREFIX)) for file in folder.glob(f"{_PREFIX}*")), default=0)
        file = folder / f"{_PREFIX}{last + 1}"
        try:
            file.touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            raise TakenError from None
        try:
            claim = cls(file)
        except OSError:
            file.unlink()
            raise
        try:
            for other in set(folder.glob(f"{_PREFIX}*")) - {file}:
                with contextlib.suppress(FileNotFoundError):
                    claim._replace(other)
        except BaseException:
            claim.release()
            raise
        return claim

    def _replace(self, other: Path) -> None:
        """Raises TakenError unless the other claim has lapsed."""
        first_touch, began = _last_touch(other), time.monotonic()
        while True:
            holders, touched = _holders(other), _last_touch(other)
            age = _last_touch(self.file) - touched  # both times are by the file system's clock
            if holders and holders[0][0] == machine():
                alive = [self._is_alive(pid, start, age) for _, pid, start in holders]
                if alive[0] or time.monotonic() - began > _CLEAN_UP_SECONDS:
                    raise TakenError
                has_lapsed = not any(alive)
            elif touched != first_touch:
                raise TakenError
            else:  # a file that is still empty is from a process that was killed as it made it
                has_lapsed = age > (_LAPSE_SECONDS if holders else 3 * _TOUCH_SECONDS)
            if has_lapsed:
                self.lapsed_at = max(self.lapsed_at, touched)
                other.unlink()
                return
            time.sleep(0.1)

    @staticmethod
    def _is_alive(pid: int, start: float, age: float) -> bool:
        """The id may have gone to another process. The time of start tells that, unless the clock was set."""
        return processes.is_running(pid) and (abs(_start_of(pid) - start) < 2 or age < _LAPSE_SECONDS)

    def _keep_touching(self) -> None:
        while not self._released.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                if self.is_held():
                    os.utime(self.file)

    def is_held(self) -> bool:
        """False after a suspension so long that another host has taken over."""
        try:
            return self._line in self.file.read_text()
        except FileNotFoundError:
            return False

    def release(self) -> None:
        self._released.set()
        if self.is_held():
            self.file.unlink()
