"""Check a job, and work out all that follows from its settings."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from samerun import frameworks
from samerun.errors import ConfigError, DataError
from samerun.frameworks.backend import Backend, DeviceType, HalfType
from samerun.guard import screening
from samerun.training import identity
from samerun.training.feed import Feed, seed_host_generators
from samerun.training.job import Job, Model, Samples
from samerun.training.plan import BatchPlan, key
from samerun.training.rates import Schedule
from samerun.training.sections import validated
from samerun.training.settings import GuardSettings, OptimizerSettings, TrainSettings, on_or_off

_HALF_TYPES: dict[str, HalfType] = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Setup:
    job: Job
    train: TrainSettings
    optimizer: OptimizerSettings
    guard: GuardSettings | None
    model: Model
    feed: Feed
    plan: BatchPlan
    schedule: Schedule

    @property
    def backend(self) -> Backend:
        return self.feed.backend

    @property
    def steps(self) -> int:
        return self.schedule.steps

    def deciding(self) -> dict[str, Any]:
        """The settings that decide the bits.

        With a constant rate, the number of steps is left out, so it can be raised.
        """
        train = self.train.model_dump(include={"seed", "batch_size", "drop_last", "average", "precision"})
        train |= {"micro_batch": self.plan.micro_batch, "sorted by length": self.plan.length is not None}
        if self.train.patience is not None and self.job.valid is not None:  # the scores decide the last step
            train |= self.train.model_dump(include={"patience", "best_by", "eval_every", "eval_from"})
            train["validation data"] = identity.of_data(self.job.valid, self.feed)
        if self.plan.packed:
            train["packed"] = True
        if self.schedule.shape != "constant":
            train["steps"] = self.steps
        optimizer = self.optimizer.model_dump() | {"warmup": f"{self.schedule.warmup} steps"}
        facts = {"framework": self.backend.framework.name, **self.job.facts}
        data = {"training data": identity.of_data(self.job.data, self.feed)}
        guard = {"guard": self.guard is not None}
        if self.guard is not None:
            guard |= {f"guard.{name}": limit for name, limit in self.guard}
        return identity.flattened(facts | {"optimizer": optimizer, "train": train} | guard | data)


def _size(data: Samples, name: str) -> int:
    by_column = isinstance(data, Mapping) or hasattr(data, "iloc")
    if by_column or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise DataError(
            f"The {name} data is a {type(data).__name__}, which cannot be indexed by sample. Give a list, or a data "
            "set with __len__ and __getitem__: the trainer does the shuffling and batching itself."
        )
    if len(data) == 0:
        raise DataError(f"The {name} data has no samples.")
    return len(data)


def _plan(job: Job, train: TrainSettings, device: DeviceType) -> BatchPlan:
    size = _size(job.data, "training")
    if job.valid is not None:
        _size(job.valid, "validation")
    if train.drop_last and size < train.batch_size:
        raise ConfigError(f"train.drop_last leaves no step: the batch is {train.batch_size}, the data {size} samples.")
    length = None if job.length is None else functools.partial(job.length, job.data)
    micro_batch = train.micro_batch_on(device)
    return BatchPlan(train.seed, size, train.batch_size, micro_batch, train.drop_last, length, job.packed)


def _check_together(job: Job, train: TrainSettings, guard: GuardSettings | None) -> None:
    for name in ("best_by", "patience"):
        if getattr(train, name) is not None and job.valid is None:
            raise ConfigError(f"train.{name} needs validation data. Give some, as with data.valid: 0.1, or remove it.")
    if train.patience is not None and train.eval_every == 0:
        raise ConfigError("train.patience counts evaluations, but train.eval_every is 0. Remove either.")
    if train.precision == "fp16" and guard is not None and guard.clip_error:
        raise ConfigError("guard.clip_error would hide the overflows that set the loss scale of fp16. Remove either.")


def device_for(train: TrainSettings, backend: Backend) -> DeviceType:
    if train.device == "cpu":
        return "cpu"
    if backend.runtime.gpus():
        return "gpu"
    if train.device == "gpu":
        raise ConfigError(f"train.device is gpu, but {backend.framework.name} finds none. Set it to cpu or auto.")
    return "cpu"


def _build(job: Job, train: TrainSettings) -> Model:
    if frameworks.is_model(job.model) or not callable(job.model):
        return job.model
    seed, seeded = key("model", train.seed) % 2**32, frameworks.imported()
    with contextlib.ExitStack() as stack:
        seed_host_generators(seed)
        for backend in map(frameworks.backend, seeded):
            device = device_for(
                train.model_copy(update={"device": "auto"}) if train.device == "gpu" else train, backend
            )
            stack.enter_context(backend.runtime.exact(device))
            backend.runtime.seed(seed, device)
        model = job.model()
    # If the function itself imported the framework, that drew the weights unseeded.
    return model if frameworks.name_of(model) in seeded else _build(job, train)


@contextlib.contextmanager
def prepared(job: Job) -> Iterator[Setup]:
    """Within the block, the framework runs on one thread and with deterministic kernels."""
    train = validated(TrainSettings, job.train, "train")
    optimizer = validated(OptimizerSettings, job.optimizer, "optimizer").resolved()
    guard = None if (section := on_or_off(job.guard)) is None else validated(GuardSettings, section, "guard")
    _check_together(job, train, guard)
    model = _build(job, train)
    backend = frameworks.backend(frameworks.name_of(model))
    device = device_for(train, backend)
    plan = _plan(job, train, device)
    steps = train.steps or math.ceil(round(train.epochs * plan.steps_per_epoch, 6))
    feed = Feed(backend, device, _HALF_TYPES.get(train.precision), job.collate or backend.runtime.collate)
    with backend.runtime.exact(device), contextlib.ExitStack() as hooks:
        backend.runtime.place(model, device)
        model.train()
        for parameter in model.parameters():
            backend.tensors.set_gradient(parameter, None)
        if job.sparse_embeddings and device == "cpu":
            hooks.enter_context(backend.runtime.sparse_embeddings(model))
        if guard is not None and (limit := guard.clip_error):
            for handle in screening.clip_errors(backend, model, lambda: limit):
                hooks.callback(handle.remove)
        yield Setup(job, train, optimizer, guard, model, feed, plan, Schedule.of(optimizer, steps))
