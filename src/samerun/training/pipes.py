"""The small messages between forked processes. Through gloo, a step's would take a tenth of a small model's time."""

from __future__ import annotations

import multiprocessing
import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection

from samerun.frameworks import links

_LONGEST_POLL_SECONDS = 2**31 // 1000


class Pipes:
    """Rank 0 has a pipe to each other process. A pipe closes with its process, so a crash is noticed at once."""

    def __init__(self, rank: int, ends: Sequence[Connection], patience: float) -> None:
        self._rank, self._ends, self._patience = rank, list(ends), patience

    def branch(self) -> Pipes:
        """Make the pipe for the next rank. After the fork, each side must close the other's ends."""
        ours, theirs = multiprocessing.Pipe()
        self._ends.append(ours)
        return Pipes(len(self._ends), [theirs], self._patience)

    def _receive(self, end: Connection) -> bytes:
        if not end.poll(min(self._patience, _LONGEST_POLL_SECONDS)):
            raise TimeoutError(f"it was silent for {self._patience:g} s")
        try:
            return end.recv_bytes()
        except EOFError:
            raise ConnectionError("it has ended") from None

    def exchange(self, ours: bytes) -> list[bytes]:
        """Every process's message, by rank. It returns once all have called it."""
        with links.talking(self._rank):
            if self._rank > 0:
                self._ends[0].send_bytes(ours)
                return list(pickle.loads(self._receive(self._ends[0])))
            everyones = [ours, *map(self._receive, self._ends)]
            for end in self._ends:
                end.send_bytes(pickle.dumps(everyones))
            return everyones

    def close(self) -> None:
        for end in self._ends:
            end.close()
