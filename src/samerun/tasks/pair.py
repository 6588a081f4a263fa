"""Task `pair`: Sentence-BERT. One encoder reads each of two sentences alone, and their vectors are compared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from pydantic import model_validator

from samerun.data.tables import Row, Table
from samerun.errors import ConfigError, DataError
from samerun.tasks import cache, labels, scoring, sentences, tokens
from samerun.tasks.columns import TableColumns
from samerun.tasks.config import Column, SentenceData, TwoColumns
from samerun.tasks.embedding import predictor
from samerun.tasks.labels import Classes
from samerun.tasks.saved import Card
from samerun.tasks.sentences import Embedder, SentenceConfig
from samerun.tasks.tokens import Batch
from samerun.training.job import Coupled, Job, Loss, Metrics
from samerun.training.sections import Number, Positive

__all__ = ["Config", "predictor", "prepare"]

Objective = Literal["classify", "cosine", "cosent"]


class Data(SentenceData):
    text: TwoColumns
    label: Column
    score_range: tuple[Number, Number] | None = None
    """The scores of an unrelated and of an identical pair. By default the training data's lowest and highest."""

    @model_validator(mode="after")
    def _low_then_high(self) -> Data:
        if self.score_range and self.score_range[0] >= self.score_range[1]:
            raise ValueError("score_range should be the lowest score and then the highest, as in [0, 5]")
        return self


class Config(SentenceConfig):
    data: Data
    objective: Objective | None = None
    temperature: Positive = 0.05
    """The temperature of the objective `cosent`."""


class _JobParts(NamedTuple):
    conversion: tokens.Conversion
    build: Callable[[], Any]
    loss: Loss
    metrics: Callable[[cache.Rows, list[str]], Metrics]
    facts: dict[str, Any]


def _objective(config: Config, counts: Mapping[str, int]) -> Objective:
    numbers = {label: number for label in counts if (number := labels.number_of(label)) is not None}
    if config.objective:
        return config.objective
    if len(counts) <= 2:
        return "classify"
    # Most rows decide, so that a slip among scores is refused at its line.
    if 2 * sum(counts[label] for label in numbers) > sum(counts.values()) and any(n % 1 for n in numbers.values()):
        return "cosine"
    raise ConfigError(
        f"objective is missing, and the {len(counts):,} values of data.label do not settle it: "
        f"{labels.listed(sorted(counts))}. Are they classes, or degrees of similarity? "
        "For classes, set objective: classify. For degrees, set objective: cosine or cosent."
    )


def cosent_loss(cosines: torch.Tensor, scores: torch.Tensor, temperature: float) -> torch.Tensor:
    """Of any two pairs, the one with the lower score should have the lower cosine."""
    excess = (cosines[:, None] - cosines[None]) / temperature
    excess = excess.masked_fill(scores[:, None] >= scores[None], -torch.inf)
    return torch.cat([excess.new_zeros(1), excess.flatten()]).logsumexp(0)


def _classifying(config: Config, embedder: Embedder, classes: Classes) -> _JobParts:
    def build() -> Any:
        model = embedder.build()
        model.add_module(sentences.HEAD, torch.nn.Linear(3 * model.config.hidden_size, len(classes.names)))
        return model

    def measure(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model.get_submodule(sentences.HEAD)(sentences.features(*embedder.embed(model, batch).chunk(2)))
        return logits.float(), batch["labels"].long()

    return _JobParts(
        embedder.pair_conversion(config.data, classes.fault, classes.number, {"labels": classes.names}),
        build,
        lambda model, batch: torch.nn.functional.cross_entropy(*measure(model, batch)),
        lambda valid, warnings: scoring.of_classes(measure, classes.names, valid.values("label").astype(int), warnings),
        {"labels": classes.names},
    )


def _score_conversion(data: Data, embedder: Embedder) -> tokens.Conversion:
    def fault(table: Table, row: Row) -> str | None:
        reason = labels.score_fault(table, row, " If the labels are classes, set objective: classify.")
        score = labels.number_of(row.cells[-1])
        if data.score_range and score is not None and not data.score_range[0] <= score <= data.score_range[1]:
            raise labels.refusal(table, row, f"the score {score:g} is outside data.score_range. Correct either.")
        return reason

    return embedder.pair_conversion(data, fault, labels.number_of, {"score_range": data.score_range})


def _score_range(data: Data, counts: Mapping[str, int]) -> tuple[float, float]:
    scores = [score for score in map(labels.number_of, counts) if score is not None]
    if len(counts) == 1:
        raise DataError(
            f"{', '.join(map(str, data.train))}: every pair has the same score, so there is nothing to tell apart. "
            "Check data.label. For pairs that all match, use task: simcse."
        )
    if data.score_range:
        return data.score_range
    return (0, 1) if all(0 <= score <= 1 for score in scores) else (min(scores), max(scores))


def _comparing(config: Config, embedder: Embedder, objective: Objective, span: tuple[float, float]) -> _JobParts:
    def squared_error(model: Any, batch: Batch) -> torch.Tensor:
        cosines, scores = embedder.similarities(model, batch)
        return torch.nn.functional.mse_loss(cosines, ((scores - span[0]) / (span[1] - span[0])).float())

    ranking = Coupled(embedder.similarities, functools.partial(cosent_loss, temperature=config.temperature))
    return _JobParts(
        _score_conversion(config.data, embedder),
        embedder.build,
        squared_error if objective == "cosine" else ranking,
        lambda _, warnings: scoring.of_similarities(embedder.similarities, warnings),
        {"score_range": span} if objective == "cosine" else {"temperature": config.temperature},
    )


def _check_keys(config: Config, objective: Objective) -> None:
    if "temperature" in config.model_fields_set and objective != "cosent":
        raise ConfigError(f"temperature has no effect with objective {objective}; it is for cosent.")
    if config.data.score_range and objective == "classify":
        raise ConfigError("data.score_range has no effect with objective classify. Remove it, or set objective.")
    if objective == "cosent" and config.train.batch_size < 2:
        raise ConfigError("train.batch_size is 1, but cosent compares the pairs of a batch. Raise it.")


def prepare(config: Config, say: Callable[[str], None]) -> Job:
    data = config.data
    source = TableColumns.of(data, [data.label])
    counts = labels.count_labels(source, data.pair_fault)
    _check_keys(config, objective := _objective(config, counts))
    embedder = Embedder.open(config, data, say)
    if objective == "classify":
        source, held_out = source.with_validation(data.valid, config.train.seed, say, labels.class_of)
        counts = labels.count_labels(source, data.pair_fault) if source.set_aside else counts
        parts = _classifying(config, embedder, Classes.of(counts, source, say))
    else:
        source, held_out = source.with_validation(data.valid, config.train.seed, say)
        parts = _comparing(config, embedder, objective, _score_range(data, counts))
    train, valid, metrics = tokens.prepare(source, parts.conversion, embedder.encoder), None, None
    if held_out is not None:
        valid = tokens.prepare(held_out, parts.conversion, embedder.encoder)
        shared = sentences.overlap(train, valid)
        metrics = parts.metrics(valid, shared)
    span = parts.facts.get("score_range")
    scaled = f"; scores from {span[0]:g} to {span[1]:g} become cosines from 0 to 1" if span else ""
    say(f"objective {objective}, with {embedder.pooling} pooling{scaled}")
    return Job(
        parts.build,
        train,
        parts.loss,
        collate=embedder.collate_pairs,
        length=embedder.length,
        packed=embedder.packed,
        sparse_embeddings=True,
        valid=valid,
        metrics=metrics,
        train=tokens.with_micro_batch(config.train, embedder.encoder.config, train.mean_length("first", "second")),
        optimizer=config.optimizer,
        guard=config.guard,
        save=functools.partial(embedder.save, Card.of("pair", data, pooling=embedder.pooling, **parts.facts)),
        facts={"task": "pair", "objective": objective} | parts.facts | embedder.facts(),
    )
