"""PaddleOCR's section `Optimizer`, with Paddle's defaults."""

from __future__ import annotations

import math

from samerun.errors import ConfigError
from samerun.tasks.paddleocr.keys import Keys
from samerun.training.sections import Count, NotNegative, Positive

_NAMES = ("Adam", "AdamW", "RMSProp", "Momentum", "SGD")
_OF_SOME = ("beta1", "beta2", "epsilon", "rho", "momentum", "weight_decay")
_LEAST_FACTOR = 1e-12


def _rule(keys: Keys, name: str) -> None:
    if name.startswith("Adam"):
        keys.put("optimizer.betas", [keys.take("Optimizer.beta1", 0.9), keys.take("Optimizer.beta2", 0.999)])
        keys.names |= {"optimizer.betas.0": "Optimizer.beta1", "optimizer.betas.1": "Optimizer.beta2"}
        keys.move("Optimizer.epsilon", "optimizer.eps")
    else:
        keys.move("Optimizer.momentum", "optimizer.momentum", 0 if name == "SGD" else None)
    if name == "RMSProp":
        keys.move("Optimizer.rho", "optimizer.rho", 0.95)
        keys.put("optimizer.eps", eps := math.sqrt(keys.checked("Optimizer.epsilon", Positive, 1e-6)))
        keys.notes.append(
            "RMSProp adds its epsilon after the root here, and under it in Paddle. So where gradients are near "
            f"{eps:g}, steps are up to 30% shorter"
        )
    keys.explain(f"not used by {name}", *(f"Optimizer.{key}" for key in _OF_SOME))


def _decay(keys: Keys) -> None:
    factor = keys.checked("Optimizer.regularizer.factor", NotNegative)
    if factor is None:
        factor = keys.move("Optimizer.weight_decay", "optimizer.weight_decay")
    else:
        keys.put("optimizer.weight_decay", factor, "Optimizer.regularizer.factor")
        keys.explain("Optimizer.regularizer wins", "Optimizer.weight_decay")
    keys.choice("Optimizer.regularizer.name", *(("L2",) if factor else ("L2", "L1")))
    if factor:
        keys.notes.append("weight decay applies to the convolutions, but unlike in PaddleOCR not to batch norm")


def _piecewise(keys: Keys) -> None:
    epochs, rates = (
        keys.checked(f"Optimizer.lr.{key}", kind, [])
        for key, kind in (("decay_epochs", list[NotNegative]), ("values", list[Positive]))
    )
    if len(rates) != len(epochs) + 1:
        raise ConfigError("Optimizer.lr.values should have one rate more than Optimizer.lr.decay_epochs has epochs.")
    keys.put("optimizer.lr", rates[0])
    keys.put("in_epochs.milestones", [(epoch, rate / rates[0]) for epoch, rate in zip(epochs, rates[1:], strict=True)])
    keys.explain("Piecewise takes its rates from values", "Optimizer.lr.learning_rate")


def _stepped(keys: Keys) -> None:
    """Turn a Step schedule into milestones. They go on until the rate is negligible, so that a run can be extended."""
    every, gamma = keys.checked("Optimizer.lr.step_size", Count), keys.checked("Optimizer.lr.gamma", Positive)
    if every is None or gamma is None or gamma >= 1:
        raise ConfigError("Optimizer.lr.name is Step, which needs step_size, and a gamma below 1.")
    count = min(10_000, math.ceil(math.log(_LEAST_FACTOR, gamma)))
    keys.put("in_epochs.milestones", [(every * at, gamma**at) for at in range(1, count + 1)])


def translate(keys: Keys) -> None:
    name = keys.choice("Optimizer.name", *_NAMES)
    keys.put("optimizer.name", name, "Optimizer.name")
    _rule(keys, name)
    _decay(keys)
    keys.move("Optimizer.clip_norm_global", "optimizer.clip")
    keys.explain("it clips each tensor alone; for all together, set Optimizer.clip_norm_global", "Optimizer.clip_norm")
    shape = keys.choice("Optimizer.lr.name", "Const", "Cosine", "Linear", "Piecewise", "Step")
    keys.move("Optimizer.lr.warmup_epoch", "in_epochs.warmup")
    keys.put("optimizer.schedule", shape if shape in ("Cosine", "Linear") else "constant")
    keys.explain("a linear schedule falls straight towards 0", "Optimizer.lr.end_lr", "Optimizer.lr.power")
    if shape == "Piecewise":
        _piecewise(keys)
        return
    keys.move("Optimizer.lr.learning_rate", "optimizer.lr", keys.take("Optimizer.lr"))
    if shape == "Step":
        _stepped(keys)
