"""Read and write the state of Paddle's global random generator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core  # no public API copies a generator, or reads its seed

from samerun.generators import GeneratorAccess
from samerun.record.plan import Source

GLOBAL_NAME = Source.PADDLE_RNG.value


def gpu_position(state: Any) -> str:
    """Device, seed and offset. The rest of a state's text holds an address, which differs from run to run."""
    return " ".join(str(state).split(maxsplit=3)[:3])


def _on_gpu() -> bool:
    return bool(paddle.get_device().startswith("gpu"))


def global_generator() -> GeneratorAccess:
    cpu = core.default_cpu_generator()

    def read() -> list[Any]:
        return [cpu.get_state(), *(paddle.get_cuda_rng_state() if _on_gpu() else ())]

    def write(states: list[Any]) -> None:
        # The public `set_rng_state` raises for the CPU in Paddle 2.6.
        cpu.set_state(states[0])
        if states[1:]:
            paddle.set_cuda_rng_state(states[1:])

    def mark(states: list[Any]) -> str:
        # The next draw of a copy. A pickled state is a hundred times slower, and in Paddle 2.6 holds only the seed.
        copy = core.Generator()
        copy.set_state(states[0])
        return " ".join([str(copy.random()), *map(gpu_position, states[1:])])

    return GeneratorAccess(
        read, write, mark, cpu.initial_seed, "paddle.get_rng_state()", "paddle.set_rng_state({saved})"
    )


def private_generator(value: Any) -> GeneratorAccess | None:
    return None


def position() -> str:
    """A text that changes with every draw."""
    generator = global_generator()
    return generator.mark(generator.read())


def under_same_draws(compute: Callable[[], list[int]]) -> Callable[[], list[int]]:
    def replay() -> list[int]:
        generator = global_generator()
        state = generator.read()
        try:
            return compute()
        finally:
            generator.write(state)

    return replay
