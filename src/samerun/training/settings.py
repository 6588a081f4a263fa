"""The `train` and `optimizer` sections of a config, which `Trainer` takes too."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from samerun.training.sections import Count, NotNegative, Positive, Section, Share, Whole

SKIP_EMPTY = "data.skip_empty"
"""The name under which a checkpoint stores that empty texts were left out of their pairs."""
_SPELLINGS = {"momentum": "sgd", "cuda": "gpu", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_Word = BeforeValidator(lambda word: _SPELLINGS.get(word.lower(), word.lower()) if isinstance(word, str) else word)
_ONLY_FOR = {
    "betas": ("adamw", "adam"),
    "eps": ("adamw", "adam", "rmsprop"),
    "momentum": ("sgd", "rmsprop"),
    "rho": ("rmsprop",),
}
_GPU_MICRO_BATCH = 32
_CPU_MICRO_BATCH = 8
_MOST_CPU_MICRO_BATCHES = 8


class TrainSettings(Section):
    seed: Annotated[Whole, Field(ge=0)] = 0
    epochs: Positive = 3
    steps: Count | None = None
    """Wins over `epochs`."""
    batch_size: Count = 32
    """Samples per step, over all processes."""
    micro_batch: Count | None = None
    drop_last: bool = False
    save_every: Annotated[Whole, Field(ge=0)] = 500
    keep: Count = 3
    eval_every: Annotated[Whole, Field(ge=0)] | None = None
    """None: after each epoch. 0: only at the end."""
    eval_from: Annotated[Whole, Field(ge=0)] = 0
    """The step from which `eval_every` counts."""
    best_by: str | None = None
    """The metric that picks the best model. By default the first."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without a new best."""
    average: Annotated[Positive, Field(le=1)] | None = None
    """The decay of a moving average of the weights; 1 is their plain mean."""
    device: Annotated[Literal["auto", "cpu", "gpu"], _Word] = "auto"
    precision: Annotated[Literal["fp32", "bf16", "fp16"], _Word] = "fp32"
    timeout: Positive = 1800
    """Seconds that one process waits for another."""

    def micro_batch_on(self, device: str) -> int:
        """The micro-batch size.

        It decides the bits, so its default must not depend on the number of processes or cores.
        """
        if self.micro_batch is not None:
            return min(self.micro_batch, self.batch_size)
        if device == "gpu":
            return min(self.batch_size, _GPU_MICRO_BATCH)
        if self.batch_size < _CPU_MICRO_BATCH:
            return self.batch_size
        small = min(_CPU_MICRO_BATCH, math.ceil(self.batch_size / 2))
        return max(small, math.ceil(self.batch_size / _MOST_CPU_MICRO_BATCHES))


class GroupSettings(Section):
    match: str
    """A pattern for parameter names, such as `encoder.*`. A parameter joins the first group that it matches."""
    lr: NotNegative | None = None
    weight_decay: NotNegative | None = None


class OptimizerSettings(Section):
    name: Annotated[Literal["adamw", "adam", "sgd", "rmsprop"], _Word] = "adamw"
    lr: Positive = 1e-3
    weight_decay: NotNegative | None = None
    """Never applied to biases and norms. By default 0.01 for adamw, else 0."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: Share | None = None
    """By default 0.9 for sgd, else 0."""
    rho: Share = 0.99
    warmup: NotNegative = 0
    """Below 1 a share of all steps, else a number of steps."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], _Word] = "constant"
    milestones: tuple[tuple[Annotated[Whole, Field(ge=0)], NotNegative], ...] | None = None
    """Pairs of a step and the factor on the rate from that step on."""
    clip: NotNegative | None = None
    """The largest norm of all gradients together."""
    groups: tuple[GroupSettings, ...] = ()

    @model_validator(mode="after")
    def _each_key_has_an_effect(self) -> OptimizerSettings:
        for key, names in _ONLY_FOR.items():
            if self.name not in names and getattr(self, key) != OptimizerSettings.model_fields[key].default:
                raise ValueError(f"{key} has no effect with {self.name}; it is for {' and '.join(names)}")
        if self.warmup > 1 and not float(self.warmup).is_integer():
            raise ValueError(f"warmup is {self.warmup}, but is either a share below 1 or a whole number of steps")
        return self

    def resolved(self) -> OptimizerSettings:
        """A copy with the defaults that depend on the optimizer filled in."""
        defaults = {
            "weight_decay": 0.01 if self.name == "adamw" else 0.0,
            "momentum": 0.9 if self.name == "sgd" else 0.0,
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})


class GuardSettings(Section):
    clip_value: Positive | None = None
    clip_error: Positive | None = None
    """The limit for the gradient that arrives at each layer's output: of the summed loss, or a coupled one's mean."""


def on_or_off(value: object) -> object:
    """`guard: true` and `guard: false` as a section or None."""
    return ({} if value else None) if isinstance(value, bool) else value


GuardSwitch = Annotated[GuardSettings | None, BeforeValidator(on_or_off)]
