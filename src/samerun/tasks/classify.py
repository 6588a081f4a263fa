"""Task `classify`: one label for a text, or for two texts that are read together."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
import torch
import transformers
from pydantic import PlainValidator

from samerun.data.source import excerpt
from samerun.data.tables import Row
from samerun.errors import ConfigError
from samerun.models import packing
from samerun.tasks import cache, labels, scoring, tokens
from samerun.tasks.config import Column, SentenceData
from samerun.tasks.encoders import Encoder, EncoderConfig
from samerun.tasks.labels import Classes
from samerun.tasks.predictor import Answer, Predictor, Texts, label_answer, label_fields
from samerun.tasks.saved import Card, SavedModel
from samerun.tasks.tokens import Batch
from samerun.training.job import Job, Metrics, Sum

Weights = Literal["balanced"] | Mapping[str, float] | None


def _weights(value: Any) -> Any:
    if value is None or value == "balanced":
        return value
    if isinstance(value, dict) and all(type(w) in (int, float) and 0 < w < float("inf") for w in value.values()):
        return value
    raise ValueError("should be balanced, or a positive number for some labels, as in {spam: 5}")


class Data(SentenceData):
    label: Column

    def text_fault(self, texts: Sequence[str]) -> str | None:
        """One of two texts may be empty, such as a title."""
        if not any(text.strip() for text in texts):
            return "no text"
        return self.placeholder_fault(texts) if len(texts) == 2 else None


class Config(EncoderConfig):
    data: Data
    class_weights: Annotated[Weights, PlainValidator(_weights)] = None


def _class_weights(given: Weights, classes: Classes) -> list[float]:
    if isinstance(given, str):
        return [sum(classes.counts) / (len(classes.counts) * count) for count in classes.counts]
    weights = [1.0] * len(classes.counts)
    for name, weight in (given or {}).items():
        if (label := labels.label_of(name)) not in classes.numbers:
            raise ConfigError(f"class_weights: {excerpt(name)} is no label of the training data. {classes.hint(label)}")
        weights[classes.numbers[label]] = float(weight)
    return weights


def _logits(model: Any, batch: Batch) -> torch.Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    return packing.call(model, inputs, first_only=True).logits.float()


def _loss(weights: torch.Tensor, model: Any, batch: Batch) -> Sum:
    """The count is the sum of the class weights.

    The step's loss is then torch's weighted mean, however it is divided.
    """
    logits, targets = _logits(model, batch), batch["labels"]
    weights = weights.to(logits.device)
    return Sum(torch.nn.functional.cross_entropy(logits, targets, weights, reduction="sum"), weights[targets].sum())


def _conversion(data: Data, classes: Classes, encoder: Encoder) -> tokens.Conversion:
    def convert(rows: list[Row]) -> cache.Chunk:
        encodings = tokens.encode(encoder, [row.cells[:-1] for row in rows], data.max_length)
        return {
            "ids": [each.ids for each in encodings],
            "types": [each.type_ids for each in encodings],
            "label": [[classes.number(row.cells[-1])] for row in rows],
        }

    return tokens.Conversion(
        {"task": "classify", "max_length": data.max_length, "missing": data.missing, "labels": classes.names},
        {"ids": "<i4", "types": "u1", "label": "<i8"},
        lambda table, row: data.text_fault(row.cells[:-1]) or classes.fault(table, row),
        convert,
    )


def _collate(encoder: Encoder, samples: list[dict[str, Any]]) -> Batch:
    inputs = tokens.model_inputs(encoder, [each["ids"] for each in samples], [each["types"] for each in samples])
    return tokens.tensors(inputs | {"labels": numpy.concatenate([each["label"] for each in samples])})


def _with_labels(encoder: Encoder, classes: Classes) -> Encoder:
    if type(encoder.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise ConfigError(f"model: {encoder.source} cannot classify texts. Choose one of BERT's family.")
    config = copy.deepcopy(encoder.config)
    config.id2label, config.label2id = dict(enumerate(classes.names)), dict(classes.numbers)
    config.problem_type = "single_label_classification"
    return dataclasses.replace(encoder, config=config)


def _metrics(train: cache.Rows, valid: cache.Rows, classes: Classes) -> Metrics:
    shared = scoring.overlap(map(scoring.key_of, train.each("ids")), ([scoring.key_of(i)] for i in valid.each("ids")))
    return scoring.of_classes(
        lambda model, batch: (_logits(model, batch), batch["labels"]), classes.names, valid.values("label"), shared
    )


def prepare(config: Config, say: Callable[[str], None]) -> Job:
    data = config.data
    source = tokens.TableColumns(data.train, (*data.text, data.label), data.options)
    classes = Classes.of(labels.count_labels(source, data.text_fault), source, say)
    weights = _class_weights(config.class_weights, classes)
    encoder = _with_labels(Encoder.open(config, data.max_length, say), classes)
    conversion = _conversion(data, classes, encoder)
    train = tokens.prepare(source, conversion, encoder)
    valid = tokens.prepare(dataclasses.replace(source, files=data.valid), conversion, encoder) if data.valid else None

    def save(model: Any, folder: Path) -> None:
        encoder.limited_to(data.max_length).save(model, folder)
        Card.of("classify", data).write(folder)

    return Job(
        lambda: encoder.build(transformers.AutoModelForSequenceClassification),
        train,
        functools.partial(_loss, torch.tensor(weights)),
        collate=functools.partial(_collate, encoder),
        length=cache.Rows.length,
        packed=packing.can_pack(encoder.config),
        valid=valid,
        metrics=None if valid is None else _metrics(train, valid, classes),
        train=tokens.with_micro_batch(config.train, encoder.config, train.mean_length("ids")),
        optimizer=config.optimizer,
        guard=config.guard,
        save=save,
        facts={"task": "classify", "data.max_length": data.max_length, "class_weights": weights} | encoder.facts(),
    )


def predictor(saved: SavedModel) -> Predictor:
    encoder, model = Encoder.load(saved.folder, transformers.AutoModelForSequenceClassification)
    names = [model.config.id2label[number] for number in range(model.config.num_labels)]

    def predict(rows: Sequence[Texts]) -> list[Answer]:
        logits = tokens.apply(encoder, model, tokens.encode(encoder, rows, saved.card.max_length), _logits)
        return [label_answer(names, row) for row in logits.softmax(1).tolist()]

    return Predictor(lambda _: label_fields(names), predict)
