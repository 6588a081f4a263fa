"""Task `mlm`: masked language modelling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field

from samerun.data.tables import Row
from samerun.errors import ConfigError
from samerun.models import packing
from samerun.tasks import cache, scoring, tokens
from samerun.tasks.columns import TableColumns
from samerun.tasks.config import TextData
from samerun.tasks.encoders import Encoder, EncoderConfig
from samerun.tasks.fill_mask import MaskFiller
from samerun.tasks.masking import Masking, word_starts
from samerun.tasks.predictor import Predictor
from samerun.tasks.saved import Card, SavedModel
from samerun.training.job import Job, Metrics, Sum
from samerun.training.sections import Positive, Section

Batch = dict[str, torch.Tensor]


class MaskingSettings(Section):
    rate: Annotated[Positive, Field(le=1)] = 0.15
    whole_word: bool = False


class Config(EncoderConfig):
    data: TextData
    masking: MaskingSettings = MaskingSettings()


def logits_at(model: Any, inputs: Batch, positions: torch.Tensor) -> torch.Tensor:
    """The logits at these positions of the flattened batch.

    Otherwise most of a small model's time would go into the logits that nobody looks at.
    """
    if packing.applies_to(model):
        return packing.call(model, inputs, only_at=positions).logits[0]

    def keep_positions(_module: Any, _inputs: Any, output: Any) -> Any:
        kept = output[0].flatten(0, 1).index_select(0, positions)[None]
        if isinstance(output, tuple):
            return (kept, *output[1:])
        output[next(iter(output))] = kept
        return output

    with model.base_model.register_forward_hook(keep_positions):
        logits = model(**inputs).logits
    if logits.shape[:2] == (1, len(positions)):
        return logits[0]
    return logits.flatten(0, 1).index_select(0, positions)  # this head does not read the encoder's first output


def _logits(model: Any, batch: Batch) -> torch.Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name not in ("positions", "labels")}
    return logits_at(model, inputs, batch["positions"]).float()


def loss(model: Any, batch: Batch) -> Sum:
    labels = batch["labels"]
    if len(labels) == 0:
        return Sum(torch.zeros(()), 0)
    return Sum(torch.nn.functional.cross_entropy(_logits(model, batch), labels, reduction="sum"), len(labels))


def _measure(model: Any, batch: Batch) -> tuple[float, int, int]:
    if len(labels := batch["labels"]) == 0:
        return 0.0, 0, 0
    logits = _logits(model, batch)
    total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return total.item(), int((logits.argmax(1) == labels).sum()), len(labels)


def _summarize(results: list[tuple[float, int, int]]) -> dict[str, float]:
    total, right, count = map(sum, zip(*results, strict=True))
    return {"loss": total / (count or math.nan), "accuracy": right / (count or math.nan)}


def _conversion(config: Config, encoder: Encoder) -> tokens.Conversion:
    whole_word, max_length, skip_empty = config.masking.whole_word, config.data.max_length, config.data.skip_empty
    if whole_word and not encoder.tokenizer.is_fast:
        raise ConfigError("masking.whole_word needs a tokenizer that tells where words begin, and this one does not.")

    def convert(rows: list[Row]) -> cache.Chunk:
        texts = [tokens.given_texts(row.cells, skip_empty=skip_empty) for row in rows]
        encodings = tokens.encode(encoder, texts, max_length)
        chunk = {"ids": [each.ids for each in encodings], "types": [each.type_ids for each in encodings]}
        if whole_word:
            chunk["starts"] = list(map(word_starts, encodings, texts))
        return chunk

    return tokens.Conversion(
        {"task": "mlm", "max_length": max_length, "skip_empty": skip_empty},
        {"ids": "<i4", "types": "u1"} | ({"starts": "u1"} if whole_word else {}),
        lambda _table, row: None if any(cell.strip() for cell in row.cells) else "no text",
        convert,
    )


def prepare(config: Config, say: Callable[[str], None]) -> Job:
    data, encoder = config.data, Encoder.open(config, config.data.max_length, say)
    if encoder.tokenizer.mask_token_id is None or type(encoder.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise ConfigError(f"model: {config.model} is no masked LM, or has no mask token. Choose one of BERT's family.")
    if data.label is not None:
        say("data.label has no effect: masked LM learns from the text alone")
    masking, conversion = Masking.of(encoder.tokenizer, config.masking.rate), _conversion(config, encoder)

    def collate(samples: list[dict[str, Any]]) -> Batch:
        batch = tokens.model_inputs(encoder, [each["ids"] for each in samples], [each["types"] for each in samples])
        starts = tokens.padded([each["starts"] for each in samples]) if config.masking.whole_word else None
        batch["positions"], batch["labels"] = masking.apply(batch["input_ids"], starts)
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    source, held_out = TableColumns.of(data).with_validation(data.valid, config.train.seed, say)
    train = tokens.prepare(source, conversion, encoder)
    valid = None if held_out is None else tokens.prepare(held_out, conversion, encoder)
    rows = ([scoring.key_of(ids)] for ids in (valid.each("ids") if valid else ()))
    shared = scoring.overlap(map(scoring.key_of, train.each("ids")), rows) if valid else []

    def save(model: Any, folder: Path) -> None:
        encoder.save(model, folder)
        Card.of("mlm", data).write(folder)

    return Job(
        lambda: encoder.build(transformers.AutoModelForMaskedLM),
        train,
        loss,
        collate=collate,
        length=cache.Rows.length,
        packed=packing.can_pack(encoder.config),
        valid=valid,
        metrics=Metrics(_measure, _summarize, doubts=lambda _: shared),
        train=config.train,
        optimizer=config.optimizer,
        guard=config.guard,
        save=save,
        facts={"task": "mlm", "masking": config.masking.model_dump()} | data.facts | encoder.facts(),
    )


def predictor(saved: SavedModel) -> Predictor:
    encoder, model = Encoder.load(saved.folder, transformers.AutoModelForMaskedLM)
    filler = MaskFiller(encoder, functools.partial(logits_at, model), model.device, saved.card)
    return Predictor(filler.fields, filler.fill)
