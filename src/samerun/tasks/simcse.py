"""Task `simcse`: sentence embeddings that tell a sentence's match from all other sentences of the step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from samerun.errors import ConfigError, DataError
from samerun.tasks import cache, labels, scoring, sentences, simcse_data, tokens
from samerun.tasks.columns import TableColumns
from samerun.tasks.embedding import predictor
from samerun.tasks.saved import Card
from samerun.tasks.sentences import Embedder, Sample, SentenceConfig
from samerun.tasks.simcse_data import Data
from samerun.tasks.tokens import Batch
from samerun.training.job import Coupled, Job, Metrics
from samerun.training.sections import Positive

__all__ = ["Config", "predictor", "prepare"]


class Config(SentenceConfig):
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {"epochs": 1, "batch_size": 64},
        "optimizer": {**SentenceConfig.defaults["optimizer"], "lr": 3e-5},
    }

    data: Data
    supervised: bool | None = None
    temperature: Positive = 0.05
    projection: bool | None = None
    """A dense layer with tanh on the pooled vector, in training only. By default for unsupervised `cls` pooling."""
    recompute: bool = False
    """Run each micro-batch twice, so that memory does not grow with the batch."""


class Views(NamedTuple):
    """Unit vectors, and a key for each that is equal for equal sentences."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor
    anchor_keys: Tensor
    positive_keys: Tensor
    negative_keys: Tensor


def contrastive_loss(views: Views, temperature: float) -> Tensor:
    """Cross-entropy of each anchor's positive against the step's other sentences.

    False negatives are left out: copies of the anchor or of its positive, and the positives of the anchor's copies.
    """
    keys, anchor_keys = torch.cat([views.positive_keys, views.negative_keys]), views.anchor_keys
    false = (keys == anchor_keys[:, None]) | (keys == views.positive_keys[:, None])
    false[:, : len(anchor_keys)] |= anchor_keys == anchor_keys[:, None]
    false.diagonal().fill_(False)
    logits = views.anchors @ torch.cat([views.positives, views.negatives]).T / temperature
    return -logits.masked_fill(false, -torch.inf).log_softmax(1).diagonal().mean()


def _collate(embedder: Embedder, samples: Sequence[Sample]) -> Batch:
    """A sentence without a match serves as its own positive: it is encoded twice, with different dropout masks."""
    if "label" in samples[0]:
        return embedder.collate_pairs(samples)
    ids = [sample["first"] for sample in samples] + [sample.get("second", sample["first"]) for sample in samples]
    ids += [sample["negative"] for sample in samples if len(sample.get("negative", ()))]
    sizes = [len(samples), len(samples), len(ids) - 2 * len(samples)]
    return embedder.inputs(ids) | {"keys": torch.tensor(list(map(scoring.key_of, ids))), "sizes": torch.tensor(sizes)}


def _views(embedder: Embedder, model: Any, batch: Batch) -> tuple[Tensor, ...]:
    vectors, sizes = embedder.embed(model, batch), batch["sizes"].tolist()
    if model.training and hasattr(model, "simcse_projection"):
        vectors = model.simcse_projection(vectors).tanh().float()
    return (*torch.nn.functional.normalize(vectors).split(sizes), *batch["keys"].split(sizes))


def _build(embedder: Embedder, *, supervised: bool, projection: bool) -> Any:
    model = embedder.build()
    if not supervised and not any(isinstance(each, torch.nn.Dropout) and each.p for each in model.modules()):
        raise ConfigError(
            "The model has no dropout, so both views of a sentence would be the same. Set its rates under "
            "architecture, as in {hidden_dropout_prob: 0.1}. The run repeats exactly all the same."
        )
    if projection:
        model.simcse_projection = torch.nn.Linear(model.config.hidden_size, model.config.hidden_size)
    return model


class _Validation(NamedTuple):
    rows: cache.Rows | None = None
    metrics: Metrics | None = None
    text: Sequence[str | int] = ()


def _validation(
    data: Data, held_out: TableColumns, embedder: Embedder, train: cache.Rows, supervised: bool
) -> _Validation:
    files = held_out.files
    columns = simcse_data.scored_columns(data, files[0])
    # Rows that are set aside are known by their texts, so they can be scored only in the columns that are trained on.
    if columns is not None and (not held_out.set_aside or tuple(columns[:2]) == tuple(held_out.texts)):
        embedder.encoder.say(f"validating on the pairs {columns[0]!r} and {columns[1]!r}, scored in {columns[2]!r}")
        conversion = embedder.pair_conversion(data, labels.score_fault, labels.number_of, {"score_range": None})
        scored = dataclasses.replace(held_out, texts=columns[:2], labels=columns[2:])
        valid = tokens.prepare(scored, conversion, embedder.encoder)
        if supervised:
            shared = sentences.overlap(train, valid)
        else:
            seen = map(scoring.key_of, train.each("first"))
            shared = scoring.overlap(seen, map(tuple, sentences.pair_keys(valid)), "pairs, by both their sentences")
        return _Validation(valid, scoring.of_similarities(embedder.similarities, shared), columns[:2])
    if not supervised:
        raise DataError(
            f"{files[0]} shows no scored pairs, and bare sentences cannot score an embedding. Name two columns as "
            "data.valid_text and the scores as data.valid_label, or remove data.valid."
        )
    valid = tokens.prepare(held_out, simcse_data.matches(data, embedder)[1], embedder.encoder)
    shared = sentences.overlap(train, valid)
    return _Validation(valid, scoring.of_retrieval(functools.partial(_views, embedder), shared))


def prepare(config: Config, say: Callable[[str], None]) -> Job:
    data, supervised = config.data, simcse_data.is_supervised(config.data, config.supervised)
    if config.train.batch_size < 2 and not (supervised and len(data.text) == 3):
        raise ConfigError("train.batch_size is 1, but the other sentences of a batch are the negatives. Raise it.")
    embedder = Embedder.open(config, data, say)
    source, conversion = (simcse_data.matches if supervised else simcse_data.sentences)(data, embedder)
    source, held_out = source.with_validation(data.valid, config.train.seed, say)
    train = tokens.prepare(source, conversion, embedder.encoder)
    if supervised:
        roles = zip(data.text, ("the anchor", "its match", "a hard negative"), strict=False)
        say("supervised: " + ", ".join(f"column {column!r} is {role}" for column, role in roles))
    else:
        say(f"unsupervised, on {len(train):,} sentences" + (", each taken alone" if len(source.texts) > 1 else ""))
    valid = _Validation() if held_out is None else _validation(data, held_out, embedder, train, supervised)
    projection = (embedder.pooling == "cls" and not supervised) if config.projection is None else config.projection
    columns = list(dict.fromkeys(tuple(text[:2]) for text in (data.text, valid.text) if text))
    length = train.mean_length(*simcse_data.FIELDS) if supervised else 2 * train.mean_length("first")
    facts = {"task": "simcse", "supervised": supervised, "temperature": config.temperature, "projection": projection}
    return Job(
        functools.partial(_build, embedder, supervised=supervised, projection=projection),
        train,
        Coupled(
            functools.partial(_views, embedder),
            lambda *views: contrastive_loss(Views(*views), config.temperature),
            config.recompute,
        ),
        collate=functools.partial(_collate, embedder),
        length=embedder.length,
        packed=embedder.packed,
        sparse_embeddings=True,
        valid=valid.rows,
        metrics=valid.metrics,
        train=tokens.with_micro_batch(config.train, embedder.encoder.config, length),
        optimizer=config.optimizer,
        guard=config.guard,
        save=functools.partial(embedder.save, Card.of("simcse", data, pooling=embedder.pooling, columns=columns)),
        facts=facts | embedder.facts(),
    )
