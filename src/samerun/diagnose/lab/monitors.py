"""Follow a running command from outside, by its output and its growing record."""

from __future__ import annotations

import io
import json
import os
import selectors
import time
from pathlib import Path

from samerun.diagnose.lab import processes
from samerun.record.events import EVENTS_FILE, Exited, Halted, Training, parse_event
from samerun.record.steps import stream_path

_OUTPUT_KEPT = 16_384
_GRACE_SECONDS = 5.0
"""How long the other ranks get to finish the step at which one has halted."""


class _Tail:
    """The whole lines that a file has gained since the last call."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        end = data.rfind(b"\n") + 1
        self._offset += end
        return data[:end].splitlines()


class OutputMonitor:
    """Follows a running command's output and steps."""

    def __init__(self, folder: Path) -> None:
        self.steps = 0
        reading_end, self.writing_end = os.pipe()
        self._pipe, self._writer, self._output = io.FileIO(reading_end), io.FileIO(self.writing_end, "w"), b""
        self._stream = _Tail(stream_path(folder, "main"))
        os.set_blocking(self._pipe.fileno(), False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._pipe, selectors.EVENT_READ)

    def leave_writing_to_command(self) -> None:
        """The pipe then closes as the command ends, which cuts `wait` short."""
        self._writer.close()

    def _read_output(self) -> bool:
        data = self._pipe.read(1 << 20) or b""
        self._output = (self._output + data)[-_OUTPUT_KEPT:]
        return bool(data)

    def wait(self) -> None:
        if self._selector.select(0.04) and not self._read_output():
            time.sleep(0.01)  # the pipe is closed, and so always ready
        self.steps += sum(line.startswith(b'{"step"') for line in self._stream.lines())

    def close(self) -> str:
        self._read_output()
        self._selector.close()
        self._pipe.close()
        self._writer.close()
        return self._output.decode(errors="replace")


class HaltMonitor:
    """Follows which of a running command's training processes have halted."""

    def __init__(self, folder: Path) -> None:
        self._events = _Tail(folder / EVENTS_FILE)
        self._training: dict[str, Training] = {}
        self._exited: set[str] = set()
        self._halted: set[str] = set()
        self._first_halt = 0.0

    def _read(self) -> None:
        for line in self._events.lines():
            if line.startswith((b'{"event":"Training"', b'{"event":"Halted"', b'{"event":"Exited"')):
                event = parse_event(json.loads(line))
                if isinstance(event, Training):
                    self._training[event.stream] = event
                elif isinstance(event, Exited):
                    self._exited.add(event.stream)
                elif isinstance(event, Halted):
                    self._first_halt = self._first_halt or time.monotonic()
                    self._halted.add(event.stream)

    def _is_running(self, process: Training) -> bool:
        return process.stream not in self._exited if process.elsewhere else processes.is_running(process.pid)

    def ended(self) -> set[str]:
        """The streams whose processes are gone without having halted."""
        return {name for name, each in self._training.items() if not (name in self._halted or self._is_running(each))}

    def all_halted(self) -> bool:
        self._read()
        if not self._halted:
            return False
        if time.monotonic() - self._first_halt > _GRACE_SECONDS:
            return True
        others = [each for stream, each in self._training.items() if stream not in self._halted]
        is_unheard_of = len(self._training) < max((each.world_size for each in self._training.values()), default=0)
        return not is_unheard_of and not any(map(self._is_running, others))
