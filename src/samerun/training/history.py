"""Write the trainer's run record. It has the format that `samerun run` writes, and a resume continues it."""

from __future__ import annotations

import datetime
import os
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from samerun.record import host, secrets
from samerun.record.events import EVENTS_FILE, Training, write_event
from samerun.record.run import MANIFEST_FILE, Ending, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter, stream_path, summarize, tag

_STREAM = "main"
STEPS_FILE = stream_path(Path(), _STREAM).name
FILES = (MANIFEST_FILE, EVENTS_FILE, STEPS_FILE)


def step_entry(
    index: int, batch: int, loss: float, layout: Layout, per_tensor: Mapping[Part, Sequence[int]], *, skipped: bool
) -> Step:
    digests = {Part.BATCH: f"{batch:016x}", Part.LOSS: struct.pack(">d", loss).hex()}
    digests |= {part: summarize(values) for part, values in per_tensor.items()}
    tags = {part: tag(values) for part, values in per_tensor.items()}
    return Step(index, digests, layout, tags, loss, skipped=skipped)


def _is_samerun(program: Path) -> bool:
    """As its own command, or as `python -m samerun`."""
    return program.stem == "samerun" or program.parts[-2:] == ("samerun", "__main__.py")


class History:
    def __init__(self, folder: Path, environment: Mapping[str, str], keep: int | None) -> None:
        """`keep` is the size in bytes that the file of steps had when the checkpoint was saved.

        It is 0 for a new run, and None if the earlier steps were already lost at that checkpoint.
        """
        self._folder, self._began = folder, time.monotonic()
        self.written = 0
        started = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        command = ["samerun", *sys.argv[1:]] if _is_samerun(Path(sys.argv[0])) else sys.argv
        self._manifest = RunManifest(secrets.redact_command(command), started, host.facts())
        self._manifest.write(folder)
        path = stream_path(folder, _STREAM)
        self._writer: StreamWriter | None = None
        if keep and path.exists() and path.stat().st_size >= keep:
            self._writer = StreamWriter(folder, _STREAM, keep=keep)
        else:
            path.unlink(missing_ok=True)
            self._writer = StreamWriter(folder, _STREAM) if keep == 0 else None
        (folder / EVENTS_FILE).unlink(missing_ok=True)
        write_event(folder, Training(os.getpid(), _STREAM, {**environment, **secrets.recorded_variables(os.environ)}))

    @property
    def lost(self) -> bool:
        """Whether the steps before the resume are missing. If so, no step is recorded: the record would be partial."""
        return self._writer is None

    def write(self, step: Step) -> None:
        self.written += 1
        if self._writer is not None:
            self._writer.write(step)

    def sync(self) -> int | None:
        return None if self._writer is None else self._writer.sync()

    def close(self, ending: Ending, exit_status: int) -> None:
        if self._writer is not None:
            self._writer.close()
        sealed = self._manifest.sealed(
            self._folder, Ending.BROKEN if self.lost else ending, exit_status, time.monotonic() - self._began
        )
        if sealed.steps.get(_STREAM) or ending is not Ending.FAILED or self.lost:
            sealed.write(self._folder)
        else:  # a run that failed before its first step leaves the folder free for the next try
            for name in FILES:
                (self._folder / name).unlink()
