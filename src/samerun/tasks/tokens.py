"""Turn the text columns of tables into cached tokens, and pad those into batches."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from samerun import __version__
from samerun.data.tables import Row, Table
from samerun.errors import DataError
from samerun.record.run import checksum
from samerun.tasks import cache, vocabulary
from samerun.tasks.columns import TableColumns
from samerun.tasks.encoders import Encoder
from samerun.training.settings import TrainSettings

_ROWS_AT_ONCE = 512
_TOKENS_AT_ONCE = 1024
_MOST_PADDING = 0.25

Batch = dict[str, torch.Tensor]
_FEWEST_TOKENS = 256
_TOKENS_PER_IDLE_WEIGHT = 80
"""Passing this many tokens through a weight takes several times as long as adding up that weight's gradient."""


@dataclass(frozen=True)
class Conversion:
    """How a task turns rows into numbers."""

    settings: Mapping[str, Any]
    """All that the two functions depend on besides the rows and the tokenizer, as JSON values."""
    fields: Mapping[str, str]
    """Each field's numpy type. The first holds tokens, and its length is the sample's."""
    fault: Callable[[Table, Row], str | None]
    """Why a row is to be dropped, if it is."""
    convert: Callable[[list[Row]], cache.Chunk]


def given_texts(row: Sequence[str], *, skip_empty: bool) -> Sequence[str]:
    """Those of a row's texts that the tokenizer gets."""
    return ([text for text in row if text.strip()] or [""]) if skip_empty else row


def encode(encoder: Encoder, texts: Sequence[Sequence[str]], max_length: int) -> list[Any]:
    """One sequence from each row's one or two texts, of which the longer is shortened first.

    Each result has `ids` and `type_ids`, and from a fast tokenizer also `word_ids`, `sequence_ids` and `offsets`.
    """
    results: dict[int, Any] = {}
    for count in (1, 2):
        if chosen := [at for at, row in enumerate(texts) if len(row) == count]:
            encoded = encoder.tokenizer(
                *([texts[at][side] for at in chosen] for side in range(count)),
                truncation="longest_first",
                max_length=max_length,
                split_special_tokens=True,  # "[SEP]" in a user's text is text
                return_token_type_ids=True,
                return_attention_mask=False,
            )
            plain = map(_Plain, encoded["input_ids"], encoded["token_type_ids"])
            results |= zip(chosen, encoded.encodings or plain, strict=True)
    return [results[at] for at in range(len(texts))]


@dataclass(frozen=True)
class _Plain:
    ids: list[int]
    type_ids: list[int]


def _chunks(source: TableColumns, conversion: Conversion, notes: dict[str, Any]) -> Iterator[cache.Chunk]:
    notes["tables"] = []
    for path in source.files:
        table = source.open(path)
        usable = _usable(source, table, conversion)
        while rows := list(itertools.islice(usable, _ROWS_AT_ONCE)):
            yield conversion.convert(rows)
        notes["tables"].append(table.describe().split(str(path)))  # the same content may come under another name


def _usable(source: TableColumns, table: Table, conversion: Conversion) -> Iterator[Row]:
    for row in source.rows(table):
        if (reason := conversion.fault(table, row)) is None:
            yield row
        else:
            table.drop(row, reason)


def prepare(source: TableColumns, conversion: Conversion, encoder: Encoder) -> cache.Rows:
    """Tokenizes only if these files, this tokenizer or these settings have not been seen before."""
    # All files are opened first, so that a fault in the last does not wait for the others to be tokenized.
    tables = [source.open(path) for path in source.files]
    # The same bytes give other text if a new release of the detector takes them for another encoding.
    files = [(table.path.suffixes, checksum(table.path), table.facts) for table in tables]
    reading = [__version__, files, source.settings()]
    sources = [reading, vocabulary.digest(encoder.tokenizer), dict(conversion.settings)]
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # else it warns at the fork; the workers never tokenize
    rows = cache.cached(sources, conversion.fields, lambda notes: _chunks(source, conversion, notes), encoder.say)
    for path, pieces in zip(source.files, rows.notes["tables"], strict=True):
        encoder.say(str(path).join(pieces))
    if len(rows) == 0:
        raise DataError(f"{', '.join(map(str, source.files))}: no usable row is left.")
    some = rows.values(next(iter(conversion.fields)))[:100_000]
    encoder.warn_of_unknown(float((some == encoder.tokenizer.unk_token_id).mean()))
    return rows


def padded(rows: Sequence[NDArray[Any]], filler: int = 0) -> NDArray[numpy.int64]:
    batch = numpy.full((len(rows), max(map(len, rows))), filler, numpy.int64)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch


def model_inputs(
    encoder: Encoder, ids: Sequence[NDArray[Any]], types: Sequence[NDArray[Any]] | None = None
) -> dict[str, NDArray[numpy.int64]]:
    inputs = {"input_ids": padded(ids, encoder.tokenizer.pad_token_id)}
    inputs["attention_mask"] = padded([numpy.ones(len(row), bool) for row in ids])
    if types is not None and encoder.takes_token_types:
        inputs["token_type_ids"] = padded(types)
    return inputs


def tensors(arrays: Mapping[str, NDArray[Any]], device: Any = "cpu") -> Batch:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def of_like_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of indices for prediction, with little padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        if len(batch) * longest >= _TOKENS_AT_ONCE or lengths[index] < (1 - _MOST_PADDING) * longest:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def apply(
    encoder: Encoder, model: Any, encodings: Sequence[Any], function: Callable[[Any, Batch], torch.Tensor]
) -> torch.Tensor:
    """`function(model, inputs)` on all that `encode` returned, with the results in that order."""
    results: dict[int, torch.Tensor] = {}
    ids, types = [each.ids for each in encodings], [each.type_ids for each in encodings]
    for batch in of_like_length(list(map(len, ids))):
        inputs = model_inputs(encoder, [ids[at] for at in batch], [types[at] for at in batch])
        with torch.no_grad():
            results.update(zip(batch, function(model, tensors(inputs, model.device)).cpu(), strict=True))
    return torch.stack([results[at] for at in range(len(ids))])


def with_micro_batch(train: TrainSettings, config: Any, tokens_per_sample: float) -> TrainSettings:
    """Choose the default micro-batch size for short texts on a CPU.

    Each micro-batch pays for a gradient of every weight, so it should hold enough tokens to outweigh that.
    Nine in ten weights of a tiny model are its embeddings, which cost next to nothing else.
    Like the trainer's own default, this depends on nothing but the config, the data and the kind of device.
    """
    if train.micro_batch is not None or (train.device != "cpu" and torch.cuda.is_available()):
        return train
    in_layers = 12 * config.hidden_size**2 * max(config.num_hidden_layers, 1)
    idle_per_working = config.vocab_size * config.hidden_size / in_layers
    fewest = max(_FEWEST_TOKENS, _TOKENS_PER_IDLE_WEIGHT * idle_per_working)
    worth = train.batch_size * tokens_per_sample / fewest
    # Nearly every machine has a second core, so the first cut pays sooner than the others.
    parts = 2 ** max(int(math.log2(worth)), 1) if worth >= 1 else 1
    size = max(train.micro_batch_on("cpu"), math.ceil(train.batch_size / parts))
    return train.model_copy(update={"micro_batch": size})
