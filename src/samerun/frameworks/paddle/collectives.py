"""Carry tensors between processes over the process groups of paddle.distributed.

`init_parallel_env` works once per process and only from a launcher's variables, so forked processes build their
group from `core`, as it does.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
import psutil
from paddle.base import core

from samerun.errors import ConfigError
from samerun.frameworks import links
from samerun.frameworks.backend import DeviceType
from samerun.frameworks.protocols import Tensor

_LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 10
_group_numbers = itertools.count(1000)
"""Paddle never forgets a group's number. Forked processes inherit the count, and so agree on the next."""


def _wait(done: Callable[[], bool], patience: float, alive: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not done():
        if not alive():
            raise ConnectionError("it has ended")
        if (waited := time.monotonic() - began) > patience:
            raise TimeoutError(f"it was silent for {patience:g} s")
        time.sleep(min(0.05, 1e-4 + waited / 20))


def _set_option(wanted: Callable[[Any], bool], level: int, option: int, value: int | bytes) -> None:
    """On those of this process's TCP sockets that are wanted. The store has no settings, and does not show its own."""
    for connection in filter(wanted, psutil.Process().net_connections("tcp")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as same:
            same.setsockopt(level, option, value)


def _end_when_silent(patience: float) -> None:
    """The store waits for its answer for ever. So the system is told to give up on a host that it cannot reach."""
    master = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    ports = {master.rpartition(":")[2], os.environ.get("MASTER_PORT")}
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        for option in (
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
            (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS),
            (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS),
            (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(round(1000 * patience), 2**31 - 1)),
        ):
            _set_option(lambda connection: connection.raddr and str(connection.raddr.port) in ports, *option)


class _Channel:
    def __init__(self, group: Any, store: Any, patience: float, alive: Callable[[], bool]) -> None:
        self.rank, self.size = int(group.rank()), int(group.size())
        self._group, self._store, self._patience, self._alive = group, store, patience, alive
        self._on_gpu, self._nothing = group.name() == "NCCL", paddle.zeros([0])
        # The store sends a request in pieces, and each would wait 40 ms for the one before to be acknowledged.
        _set_option(lambda connection: bool(connection.raddr), socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def meet(self) -> None:
        # Paddle's gloo gives up after 30 s, and has no setting for that. So the waiting is done at the store.
        with links.talking(self.rank):
            complete = -(-self._store.add("samerun", 1) // self.size) * self.size
            _wait(lambda: self._store.add("samerun", 0) >= complete, self._patience, self._alive)

    def carry(self, tensor: Tensor | None, source: int, target: int) -> None:
        if self.rank == source:
            self._transfer(self._group.send, tensor, target)
        elif self.rank == target:
            self._transfer(self._group.recv, tensor, source)
        elif not self._on_gpu:
            # Paddle's gloo tags each message with the process's own count of calls, so a bystander must make one too.
            # An empty sum sends nothing.
            with contextlib.suppress(RuntimeError):
                self._group.all_reduce(self._nothing, core.ReduceOp.SUM, True)

    def broadcast(self, tensor: Tensor) -> None:
        self._transfer(self._group.broadcast, tensor, 0)

    def _transfer(self, operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
        staged = tensor.cuda() if self._on_gpu and not tensor.place.is_gpu_place() else tensor
        with links.talking(self.rank):
            operation(staged, peer, True).wait()
        if staged is not tensor:
            tensor.copy_(staged, True)

    def close(self) -> None:
        del self._group, self._store


def launched() -> int | None:
    if "PADDLE_TRAINERS_NUM" not in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ConfigError("torchrun cannot connect Paddle processes. Use python -m paddle.distributed.launch.")
    return int(os.environ["PADDLE_TRAINERS_NUM"]) if "PADDLE_TRAINERS_NUM" in os.environ else None


def mean(values: Sequence[float], like: Tensor | None = None) -> Sequence[float]:
    if not paddle.distributed.is_initialized() or paddle.distributed.get_world_size() == 1:
        return values
    sums = paddle.to_tensor(values, "float64")
    paddle.distributed.all_reduce(sums)
    return [total / paddle.distributed.get_world_size() for total in sums.tolist()]


def join(device: DeviceType, patience: float) -> _Channel:
    backend = "nccl" if device == "gpu" else "gloo"
    with links.variables(PADDLE_DISTRI_BACKEND=backend), links.talking(paddle.distributed.get_rank()):
        if not paddle.distributed.is_initialized():
            paddle.distributed.init_parallel_env()
        group = paddle.distributed.get_group().process_group
        store = core.create_or_get_global_tcp_store()
        _end_when_silent(patience)
        return _Channel(group, store, patience, lambda: True)


def _host_store() -> tuple[Any, int]:
    with socket.create_server((_LOOPBACK, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    store = core.TCPStore(_LOOPBACK, port, True, 0, links.MEETING_SECONDS)
    # It listens on every interface, whatever address it is given.
    if only_on := getattr(socket, "SO_BINDTODEVICE", None):
        _set_option(lambda each: each.laddr.port == port, socket.SOL_SOCKET, only_on, links.loopback().encode())
    return store, port


def connect(folder: Path, rank: int, size: int, patience: float, alive: Callable[[], bool]) -> _Channel:
    address = folder / "port"
    with links.talking(rank):
        if rank == 0:
            store, port = _host_store()
            address.symlink_to(str(port))  # appears whole, unlike a file
        else:
            _wait(address.is_symlink, links.MEETING_SECONDS, alive)
            store = core.TCPStore(_LOOPBACK, int(os.readlink(address)), False, 0, links.MEETING_SECONDS)
        with links.variables(GLOO_SOCKET_IFNAME=links.loopback(), PADDLE_TRAINER_ID=str(rank)):
            group = core.ProcessGroupGloo.create(store, rank, size, next(_group_numbers))
        return _Channel(group, store, patience, alive)
