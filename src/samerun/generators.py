"""Read and write the states of the random generators of Python and numpy. Each framework has a module for its own.

Nothing here imports numpy, which must wait for the script.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash


class GeneratorAccess(NamedTuple):
    """How to read and write the state of one random generator."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    mark: Callable[[Any], str]
    """A short text that is equal for equal states, in any process."""
    seed: Callable[[], object]
    """A value that changes when the generator is seeded or made anew."""
    save: str
    load: str
    """The user's code for `read` and `write`, with the fields `name` and `saved`."""


def _mark_python(state: Any) -> str:
    return f"{hash(state[1]):x} {state[2]}"


def _mark_numpy(state: Any) -> str:
    if isinstance(state, dict):
        return xxhash.xxh3_64_hexdigest("".join(key + _mark_numpy(value) for key, value in state.items()).encode())
    return xxhash.xxh3_64_hexdigest(state.tobytes()) if hasattr(state, "tobytes") else repr(state)


def _of_python(owner: Any, name: str, seed: Callable[[], object]) -> GeneratorAccess:
    code = f"{name}.getstate()", f"{name}.setstate({{saved}})"
    return GeneratorAccess(owner.getstate, owner.setstate, _mark_python, seed, *code)


def _of_numpy(owner: Any, name: str, seed: Callable[[], object]) -> GeneratorAccess:
    get, code = owner.get_state, (f"{name}.get_state()", f"{name}.set_state({{saved}})")
    return GeneratorAccess(lambda: get(legacy=False), owner.set_state, _mark_numpy, seed, *code)


def global_generator(module: Any, seed: Callable[[], object] = int) -> GeneratorAccess:
    """The one behind the functions of `random` or `numpy.random`. Neither keeps its seed, so the caller supplies it."""
    return _of_python(module, "random", seed) if module is random else _of_numpy(module, "np.random", seed)


def _is_behind(module: Any, generator: object) -> bool:
    """A module's functions are methods of its global generator, so `from random import sample` leads to that."""
    return generator is getattr(module.shuffle, "__self__", None)


def private_generator(value: Any) -> GeneratorAccess | None:
    """None if the value is not a generator of Python or numpy, or is a global one."""
    modules = filter(None, (random, sys.modules.get("numpy.random")))
    access = any_generator(value)
    return None if access is None or any(_is_behind(module, value) for module in modules) else access


def any_generator(value: Any) -> GeneratorAccess | None:
    """None if the value is not a generator of Python or numpy."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _of_python(value, "{name}", lambda: id(value))
    if kind is getattr(numpy, "RandomState", None):
        return _of_numpy(value, "{name}", lambda: id(value))
    if kind is getattr(numpy, "Generator", None):
        bits, code = value.bit_generator, ("{name}.bit_generator.state", "{name}.bit_generator.state = {saved}")
        return GeneratorAccess(
            lambda: bits.state, lambda state: setattr(bits, "state", state), _mark_numpy, lambda: id(value), *code
        )
    return None
