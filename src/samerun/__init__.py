"""samerun tells why a PyTorch or PaddlePaddle training run does not repeat, and trains so that it does.

PYTEST_DONT_REWRITE: the probe imports this package before pytest can, and pytest would warn of that.
"""

import importlib

TYPE_CHECKING = False  # `typing` is slow to import, and the probe loads this package into every Python that it watches
if TYPE_CHECKING:
    from samerun import testing
    from samerun.api.calling import align, audit, check, watch
    from samerun.api.trainer import Trainer
    from samerun.errors import NonFinite, SamerunError, Stopped
    from samerun.findings import Diagnosis, Finding, Kind, Stage, Verdict
    from samerun.guard.own_loop import Guard
    from samerun.training.job import Coupled, Metrics, Result, Sum
    from samerun.training.loading import load_checkpoint
    from samerun.training.settings import OptimizerSettings, TrainSettings

__version__ = "0.3.0"
__all__ = [
    "Coupled",
    "Diagnosis",
    "Finding",
    "Guard",
    "Kind",
    "Metrics",
    "NonFinite",
    "OptimizerSettings",
    "Result",
    "SamerunError",
    "Stage",
    "Stopped",
    "Sum",
    "TrainSettings",
    "Trainer",
    "Verdict",
    "align",
    "audit",
    "check",
    "load_checkpoint",
    "testing",
    "watch",
]

_HOMES = {
    "api.calling": ("align", "audit", "check", "watch"),
    "api.trainer": ("Trainer",),
    "errors": ("NonFinite", "SamerunError", "Stopped"),
    "findings": ("Diagnosis", "Finding", "Kind", "Stage", "Verdict"),
    "guard.own_loop": ("Guard",),
    "training.job": ("Coupled", "Metrics", "Result", "Sum"),
    "training.loading": ("load_checkpoint",),
    "training.settings": ("OptimizerSettings", "TrainSettings"),
}


def __getattr__(name: str) -> object:
    if name == "testing":
        return importlib.import_module(f"{__name__}.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
