"""All that differs between torch and Paddle, and the only code that touches their private APIs."""

from __future__ import annotations

import importlib
import sys

from samerun.frameworks.backend import Backend
from samerun.frameworks.protocols import Framework

NAMES = ("torch", "paddle")


def load(name: str) -> Framework:
    """The adapter of a framework. It imports the framework, so call it only once the user's script has."""
    framework: Framework = importlib.import_module(f"{__name__}.{name}").FRAMEWORK
    return framework


def backend(name: str) -> Backend:
    """What training needs of a framework."""
    parts = ("tensors", "runtime", "optimizers", "collectives")
    return Backend(load(name), *(importlib.import_module(f"{__name__}.{name}.{part}") for part in parts))


def imported() -> list[str]:
    return [name for name in NAMES if name in sys.modules]


def is_model(value: object) -> bool:
    return any(load(name).state.is_module(value) for name in imported())


def name_of(model: object) -> str:
    for name in imported():
        if load(name).state.is_module(model):
            return name
    raise TypeError(f"A model is a torch.nn.Module or a paddle.nn.Layer, but this is a {type(model).__name__}.")
