"""Control Paddle's own sources of variation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core  # no public API reads the seed of a generator

from samerun.frameworks.paddle import generators, threads
from samerun.frameworks.protocols import Filler, GlobalGenerator
from samerun.patching import Function, replace, replace_for_user

_SWITCHES = {
    "FLAGS_cudnn_deterministic": True,
    "FLAGS_cudnn_exhaustive_search": False,
    "FLAGS_embedding_deterministic": 1,
    "FLAGS_cpu_deterministic": True,
}


def switches() -> dict[str, object]:
    """The flags for deterministic kernels that this build has. Paddle raises on any other."""
    known = core.globals().keys()
    return {name: value for name, value in _SWITCHES.items() if name in known}


class _GlobalGenerator:
    def __init__(self) -> None:
        self._our_seeds: set[int] = set()
        self._seed = paddle.seed

    def seed(self, seed: int) -> None:
        self._our_seeds.add(seed)
        self._seed(seed)

    def unseeded(self) -> bool:
        return core.default_cpu_generator().initial_seed() in self._our_seeds

    def position(self) -> object:
        return generators.position()


def generator() -> GlobalGenerator:
    return _GlobalGenerator()


def pin_entropy(fresh_seed: Callable[[str], int]) -> None:
    def seed(generator: Any) -> int:
        value = fresh_seed("paddle's Generator.seed()")
        generator.manual_seed(value)
        return value

    core.Generator.seed = seed


def fill_empty(value: Filler) -> None:
    def filling(original: Function) -> Function:
        def allocate(*args: Any, **kwargs: Any) -> Any:
            tensor = original(*args, **kwargs)
            if paddle.in_dynamic_mode() and (filler := value(int(tensor.size) * tensor.element_size())) is not None:
                with paddle.no_grad():
                    tensor.fill_(filler if paddle.is_floating_point(tensor) else int(bool(filler)))
            return tensor

        return allocate

    for name in ("empty", "empty_like"):
        replace_for_user(paddle, name, filling)


def order_loaders(keep_order: Callable[[str], bool]) -> None:
    def mapping(original: Function) -> Function:
        def xmap_readers(mapper: Any, reader: Any, process_num: int, buffer_size: int, order: bool = False) -> Any:
            # One thread gives the order of `order=True`, which spins while it waits and is many times slower.
            if not order and process_num > 1 and keep_order("paddle.reader.xmap_readers(order=False)"):
                process_num = 1
            return original(mapper, reader, process_num, buffer_size, order)

        return xmap_readers

    def merging(original: Function) -> Function:
        def multiprocess_reader(readers: Any, *args: Any, **kwargs: Any) -> Any:
            if len(readers) > 1 and keep_order("paddle.reader.multiprocess_reader"):
                return paddle.reader.chain(*(original([reader], *args, **kwargs) for reader in readers))
            return original(readers, *args, **kwargs)

        return multiprocess_reader

    for module in (paddle.reader, paddle.reader.decorator):
        replace(module, "xmap_readers", mapping)
        replace(module, "multiprocess_reader", merging)


def switch_to_deterministic(cannot: Callable[[str], None], *, one_thread: bool) -> None:
    def keeping(original: Function) -> Function:
        return lambda flags: original({name: _SWITCHES.get(name, value) for name, value in flags.items()})

    paddle.set_flags(switches())
    replace(paddle, "set_flags", keeping)
    # No flag stops the CPU kernels from racing.
    threads.hold_at_one()
    if paddle.get_device().startswith("gpu"):
        cannot("GPU kernels other than convolution, pooling and embedding")
