"""What the collectives of both frameworks share."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator

from samerun.errors import LostPeer

MEETING_SECONDS = 60
"""Forked processes are there at once, so one that takes longer has died."""
_SOURCE_LINE = re.compile(r"\[\S+:\d+\] ")
_TIMED_OUT = re.compile(r"Timed out waiting (\d+)ms")


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def loopback() -> str:
    return next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")


@contextlib.contextmanager
def talking(rank: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        cause = _SOURCE_LINE.sub("", str(error).strip().partition("\n")[0])
        if waited := _TIMED_OUT.search(cause):
            raise LostPeer(
                f"process {rank} had no answer from another for {int(waited[1]) / 1000:g} s. Check the network and the "
                "other hosts, and resume the run. If that one was only slow, raise train.timeout."
            ) from error
        raise LostPeer(
            f"process {rank} lost touch with another ({cause}). See that one's output, and resume the run."
        ) from error
