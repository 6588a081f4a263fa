"""Read and write the states of torch's random generators."""

from __future__ import annotations

from typing import Any

import torch
import xxhash

from samerun.frameworks.protocols import Tensor
from samerun.generators import GeneratorAccess
from samerun.record.plan import Source

GLOBAL_NAME = Source.TORCH_RNG.value


def of_cuda() -> list[Any]:
    """Those of all GPUs: an op draws on its tensors' device, which need not be the current one."""
    return list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []


def of_mps() -> list[Any]:
    """That of Apple's GPU, which no public function returns."""
    return [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []


def _uses_mps() -> bool:
    """Every Mac has the device, also under a script that trains on the CPU. A fork must not ask it anything."""
    return bool(not torch.mps._is_in_bad_fork() and of_mps() and torch.mps.current_allocated_memory())


def on_gpus() -> list[Any]:
    """Those of the GPUs that the script uses."""
    return of_mps() if _uses_mps() else of_cuda()


def _mark(states: list[Tensor]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(state.numpy().tobytes() for state in states))


def global_generator() -> GeneratorAccess:
    def read() -> list[Tensor]:
        return [generator.get_state() for generator in (torch.default_generator, *on_gpus())]

    def write(states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if states[1:] and torch.backends.mps.is_available():
            torch.mps.set_rng_state(states[1])
        else:
            torch.cuda.set_rng_state_all(states[1:])

    save, load = "torch.get_rng_state()", "torch.set_rng_state({saved})"
    if torch.cuda.is_initialized():
        save = f"({save}, torch.cuda.get_rng_state_all())"
        load = "torch.set_rng_state({saved}[0]); torch.cuda.set_rng_state_all({saved}[1])"
    elif _uses_mps():
        save = f"({save}, torch.mps.get_rng_state())"
        load = "torch.set_rng_state({saved}[0]); torch.mps.set_rng_state({saved}[1])"
    return GeneratorAccess(read, write, _mark, torch.initial_seed, save, load)


def private_generator(value: Any) -> GeneratorAccess | None:
    if not issubclass(type(value), torch.Generator) or value is torch.default_generator:
        return None
    return GeneratorAccess(
        lambda: [value.get_state()],
        lambda states: value.set_state(states[0]),
        _mark,
        value.initial_seed,
        "{name}.get_state()",
        "{name}.set_state({saved})",
    )
