"""What there is to train, and what comes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from samerun.training.settings import GuardSettings, OptimizerSettings, TrainSettings

Model = Any
Batch = Any
Tensor = Any


class Samples(Protocol):
    """A list, or a map-style data set of either framework."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Sum(NamedTuple):
    """A micro-batch's loss as a sum over `count` items, such as tokens. The step's loss is the mean over all items."""

    total: Tensor
    count: float  # type: ignore[assignment]


@dataclass(frozen=True)
class Coupled:
    """A loss over the whole step's batch at once, such as one with in-batch negatives."""

    outputs: Callable[[Model, Batch], Tensor | Sequence[Tensor]]
    """Called on each micro-batch. Return all that the loss needs, the labels too: rows do not keep their order."""
    loss: Callable[..., Tensor]
    """Called on those outputs, each joined over the micro-batches along its first axis."""
    recompute: bool = False
    """Run each micro-batch twice, and hold the activations of only one at a time."""


Loss = Callable[[Model, Batch], Tensor | Sum] | Coupled


@dataclass(frozen=True)
class Metrics:
    measure: Callable[[Model, Batch], Any]
    """Called on each validation batch. Tensors in its result become numpy arrays."""
    summarize: Callable[[list[Any]], Mapping[str, float]]
    """Called on all those results. Unless `train.best_by` names another, the first metric picks the best model.

    A metric with `loss` in its name is best when lowest, and any other when highest.
    """
    baseline: Mapping[str, float] | None = None
    """The scores to beat. By default those of the model before training."""
    doubts: Callable[[list[Any]], Sequence[str]] | None = None
    """Warnings about the final model, from the same results."""


@dataclass
class Job:
    model: Model | Callable[[], Model]
    """A model, or a function that builds one. The function is called under `train.seed`."""
    data: Samples
    loss: Loss
    """Returns a micro-batch's mean loss, or a `Sum`."""
    _: KW_ONLY
    collate: Callable[[list[Any]], Batch] | None = None
    length: Callable[[Any, int], int] | None = None
    """The length of a data set's sample, by its index. Samples of like length then share a micro-batch."""
    packed: bool = False
    """The model spends no time on padding. Micro-batches then get equal sums of `length` instead."""
    sparse_embeddings: bool = False
    """While torch trains on a CPU, its large embedding tables give sparse gradients, which saves passes over them."""
    tally: Callable[[Batch], Mapping[str, int]] | None = None
    """Counts something in a micro-batch, such as rejected crops. The sums over the whole run are reported."""
    valid: Samples | None = None
    metrics: Metrics | None = None
    """How the model is scored on `valid`. By default, by its loss."""
    train: TrainSettings | Mapping[str, Any] = field(default_factory=dict)
    optimizer: OptimizerSettings | Mapping[str, Any] = field(default_factory=dict)
    guard: bool | GuardSettings | Mapping[str, Any] | None = False
    """Skip steps that are not finite, clip spikes and roll back. Without it, such a step ends the run."""
    save: Callable[[Model, Path], object] | None = None
    """Writes the model into a folder. By default, its weights as model.safetensors."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else decides the result, as JSON values. A resume is refused if one has changed."""


@dataclass(frozen=True)
class Result:
    steps: int
    fingerprint: str
    """A digest of the final weights."""
    samples_per_second: float
    metrics: dict[str, float]
    baseline: dict[str, float]
    best: dict[str, Any] | None = None
    """The step and the metrics of the model in the folder `best`."""
    warnings: tuple[str, ...] = ()
    guard: dict[str, int] = field(default_factory=dict)
    """How often the guard took each action."""
    tallies: dict[str, int] = field(default_factory=dict)
    model: Model = field(default=None, repr=False, compare=False)
    """The model, with the final weights and in evaluation mode."""


class Progress(Protocol):
    def say(self, text: str) -> None: ...

    def begin(self, step: int, steps: int) -> None: ...

    def advance(self, step: int, loss: float, samples: int) -> None: ...
