"""Task `classify`: one label or several for a text, or for two texts that are read together."""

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
from pydantic import Field, PlainValidator, model_validator

from samerun.data.source import excerpt
from samerun.data.tables import Row, Table
from samerun.errors import ConfigError
from samerun.models import packing
from samerun.tasks import cache, labels, multilabel, scoring, tokens
from samerun.tasks.columns import TableColumns
from samerun.tasks.config import Column, SentenceData, column
from samerun.tasks.encoders import Encoder, EncoderConfig
from samerun.tasks.labels import Classes
from samerun.tasks.multilabel import LabelCells, SeveralLabels
from samerun.tasks.predictor import Predictor, Texts, label_answer, label_fields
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


def _label_columns(value: object) -> str | int | tuple[str | int, ...]:
    columns = tuple(map(column, value if isinstance(value, list) and value else [value]))
    if len(set(columns)) < len(columns):
        raise ValueError("should name each column once")
    return columns if len(columns) > 1 else columns[0]


class Data(SentenceData):
    label: Annotated[Column | tuple[Column, ...], PlainValidator(_label_columns)]  # type: ignore[assignment]
    """Several columns each hold 0 or 1, for the label of their name."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the labels, if a cell may hold several."""

    @model_validator(mode="after")
    def _one_way_to_give_several_labels(self) -> Data:
        if isinstance(self.label, tuple) and self.label_separator is not None:
            raise ValueError("label_separator is for one column of labels, but label names several")
        return self

    def text_fault(self, texts: Sequence[str]) -> str | None:
        """One of two texts may be empty, such as a title."""
        if not any(text.strip() for text in texts):
            return "no text"
        return self.placeholder_fault(texts) if len(texts) == 2 else None


class Config(EncoderConfig):
    data: Data
    class_weights: Annotated[Weights, PlainValidator(_weights)] = None


@dataclasses.dataclass(frozen=True)
class _OneLabel:
    """Each row belongs to one class. `SeveralLabels` has the same methods."""

    classes: Classes
    problem_type = "single_label_classification"

    def fault(self, table: Table, row: Row) -> str | None:
        return self.classes.fault(table, row)

    def targets(self, row: Row) -> list[int]:
        return [self.classes.number(row.cells[-1])]

    def balanced(self) -> list[float]:
        counts = self.classes.counts
        return [sum(counts) / (len(counts) * count) for count in counts]

    def loss(self, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> Sum:
        """The count is the sum of the weights, so the step's loss is torch's weighted mean, however it is divided."""
        return Sum(torch.nn.functional.cross_entropy(logits, targets, weights, reduction="sum"), weights[targets].sum())

    def metrics(self, measure: scoring.Measure, targets: scoring.Array, warnings: Sequence[str]) -> Metrics:
        return scoring.of_classes(measure, self.classes.names, targets, warnings)


_Labelling = _OneLabel | SeveralLabels


def _read_labels(config: Config, say: Callable[[str], None]) -> tuple[TableColumns, TableColumns | None, _Labelling]:
    """The training rows, the validation rows, and the labels of the former."""
    data, seed = config.data, config.train.seed
    source = TableColumns.of(data, data.label if isinstance(data.label, tuple) else [data.label])
    if len(source.labels) == 1 and data.label_separator is None:
        source, held_out = source.with_validation(data.valid, seed, say, labels.class_of)
        return source, held_out, _OneLabel(Classes.of(labels.count_labels(source, data.text_fault), source, say))
    source = dataclasses.replace(source, takes_lists=data.label_separator is not None)
    cells = LabelCells.of_columns(source, data.label_separator)
    source, held_out = source.with_validation(data.valid, seed, say, cells.of)
    return source, held_out, SeveralLabels.of(source, cells, data.text_fault, say)


def _class_weights(given: Weights, labelling: _Labelling) -> list[float]:
    if isinstance(given, str):
        return labelling.balanced()
    classes = labelling.classes
    weights = [1.0] * len(classes.counts)
    for name, weight in (given or {}).items():
        if (label := labels.label_of(name)) not in classes.numbers:
            raise ConfigError(f"class_weights: {excerpt(name)} is no label of the training data. {classes.hint(label)}")
        weights[classes.numbers[label]] = float(weight)
    return weights


def _logits(model: Any, batch: Batch) -> torch.Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    return packing.call(model, inputs, first_only=True).logits.float()


def _loss(labelling: _Labelling, weights: torch.Tensor, model: Any, batch: Batch) -> Sum:
    logits = _logits(model, batch)
    return labelling.loss(logits, batch["labels"], weights.to(logits.device))


def _encode(encoder: Encoder, rows: Sequence[Texts], settings: Data | Card) -> list[Any]:
    given = [tokens.given_texts(row, skip_empty=settings.skip_empty) for row in rows]
    return tokens.encode(encoder, given, settings.max_length)


def _conversion(data: Data, labelling: _Labelling, encoder: Encoder) -> tokens.Conversion:
    count = len(data.text)

    def convert(rows: list[Row]) -> cache.Chunk:
        encodings = _encode(encoder, [row.cells[:count] for row in rows], data)
        return {
            "ids": [each.ids for each in encodings],
            "types": [each.type_ids for each in encodings],
            "label": list(map(labelling.targets, rows)),
        }

    settings = data.model_dump(include={"max_length", "missing", "skip_empty", "label_separator"})
    return tokens.Conversion(
        {"task": "classify", "labels": labelling.classes.names, **settings},
        {"ids": "<i4", "types": "u1", "label": "<i8" if isinstance(labelling, _OneLabel) else "u1"},
        lambda table, row: data.text_fault(row.cells[:count]) or labelling.fault(table, row),
        convert,
    )


def _collate(encoder: Encoder, samples: list[dict[str, Any]]) -> Batch:
    inputs = tokens.model_inputs(encoder, [each["ids"] for each in samples], [each["types"] for each in samples])
    return tokens.tensors(inputs | {"labels": numpy.concatenate([each["label"] for each in samples])})


def _with_labels(encoder: Encoder, labelling: _Labelling) -> Encoder:
    if type(encoder.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise ConfigError(f"model: {encoder.source} cannot classify texts. Choose one of BERT's family.")
    config, classes = copy.deepcopy(encoder.config), labelling.classes
    config.id2label, config.label2id = dict(enumerate(classes.names)), dict(classes.numbers)
    config.problem_type = labelling.problem_type
    return dataclasses.replace(encoder, config=config)


def _metrics(train: cache.Rows, valid: cache.Rows, labelling: _Labelling) -> Metrics:
    shared = scoring.overlap(map(scoring.key_of, train.each("ids")), ([scoring.key_of(i)] for i in valid.each("ids")))
    return labelling.metrics(
        lambda model, batch: (_logits(model, batch), batch["labels"]), valid.values("label"), shared
    )


def prepare(config: Config, say: Callable[[str], None]) -> Job:
    data = config.data
    source, held_out, labelling = _read_labels(config, say)
    weights = _class_weights(config.class_weights, labelling)
    encoder = _with_labels(Encoder.open(config, data.max_length, say), labelling)
    conversion = _conversion(data, labelling, encoder)
    train = tokens.prepare(source, conversion, encoder)
    valid = None if held_out is None else tokens.prepare(held_out, conversion, encoder)
    settings = tokens.with_micro_batch(config.train, encoder.config, train.mean_length("ids"))
    if valid is not None and config.class_weights is not None and settings.best_by is None:
        settings = settings.model_copy(update={"best_by": "macro_f1"})  # the weights give up accuracy for it

    def save(model: Any, folder: Path) -> None:
        encoder.limited_to(data.max_length).save(model, folder)
        Card.of("classify", data).write(folder)

    return Job(
        lambda: encoder.build(transformers.AutoModelForSequenceClassification),
        train,
        functools.partial(_loss, labelling, torch.tensor(weights)),
        collate=functools.partial(_collate, encoder),
        length=cache.Rows.length,
        packed=packing.can_pack(encoder.config),
        sparse_embeddings=True,
        valid=valid,
        metrics=None if valid is None else _metrics(train, valid, labelling),
        train=settings,
        optimizer=config.optimizer,
        guard=config.guard,
        save=save,
        facts={"task": "classify", "class_weights": weights} | data.facts | encoder.facts(),
    )


def predictor(saved: SavedModel) -> Predictor:
    encoder, model = Encoder.load(saved.folder, transformers.AutoModelForSequenceClassification)
    names = [model.config.id2label[number] for number in range(model.config.num_labels)]

    def logits(rows: Sequence[Texts]) -> torch.Tensor:
        return tokens.apply(encoder, model, _encode(encoder, rows, saved.card), _logits)

    if model.config.problem_type == multilabel.PROBLEM_TYPE:
        return Predictor(
            lambda _: {"prediction": (), "probabilities": names},
            lambda rows: [multilabel.answer(names, row) for row in logits(rows).sigmoid().tolist()],
        )
    return Predictor(
        lambda _: label_fields(names),
        lambda rows: [label_answer(names, row) for row in logits(rows).softmax(1).tolist()],
    )
