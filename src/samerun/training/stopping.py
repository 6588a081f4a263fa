"""Turn SIGTERM and Ctrl-C into a request to save and stop."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from samerun import signals, system


@dataclass
class Request:
    by: str | None = None

    def hear(self, number: int, _frame: object) -> None:
        # Schedulers repeat SIGTERM, but a second Ctrl-C means "now".
        if number == signal.SIGINT and self.by == "Ctrl-C":
            raise KeyboardInterrupt
        self.by = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


@contextlib.contextmanager
def listening() -> Iterator[Request]:
    request = Request()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if not system.WINDOWS and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup has it ignored
        numbers.append(signal.SIGHUP)
    with signals.handling(request.hear, *numbers):
        yield request
