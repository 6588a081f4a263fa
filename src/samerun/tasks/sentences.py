"""Encoders that give a sentence one vector, as `pair` and `simcse` train them and sentence-transformers loads them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from numpy.typing import NDArray

from samerun.data.tables import Row, Table
from samerun.errors import CheckpointError, ConfigError
from samerun.models import packing
from samerun.tasks import cache, scoring, tokens
from samerun.tasks.config import SentenceData
from samerun.tasks.encoders import Encoder, EncoderConfig
from samerun.tasks.saved import Card, Pooling, SavedModel
from samerun.tasks.tokens import Batch

HEAD = "pair_head"
"""The attribute that holds the classifier of pairs. Loaders that do not know it pass over its weights."""
_POOLING_KEYS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}
_POOLING_FOLDER = "1_Pooling"

Sample = Mapping[str, NDArray[Any]]


class SentenceConfig(EncoderConfig):
    pooling: Pooling | None = None
    """By default the pooling that `model` was trained with, else mean."""


def pooled(states: torch.Tensor, mask: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    if pooling == "cls":
        return states[:, 0]
    if pooling == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def cosines(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cosine_similarity(first, second)


def features(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.cat([first, second, (first - second).abs()], 1)


def _describe_modules(folder: Path, card: Card, width: int) -> None:
    """Write the files that sentence-transformers needs, in its oldest layout, which all its releases read."""
    modules = enumerate((("", "Transformer"), (_POOLING_FOLDER, "Pooling")))
    modes = {key: pooling == card.pooling for pooling, key in _POOLING_KEYS.items()}
    files = {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in modules
        ],
        "sentence_bert_config.json": {"max_seq_length": card.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"similarity_fn_name": "cosine"},
        f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": width, **modes},
    }
    (folder / _POOLING_FOLDER).mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")


@dataclass(frozen=True)
class Embedder:
    encoder: Encoder
    pooling: Pooling
    max_length: int

    @classmethod
    def open(cls, config: SentenceConfig, data: SentenceData, say: Callable[[str], None]) -> Embedder:
        encoder, earlier = Encoder.open(config, data.max_length, say), None
        if getattr(encoder.config, "is_encoder_decoder", False):
            raise ConfigError(f"model: {config.model} has a decoder. Choose an encoder of BERT's family.")
        with contextlib.suppress(CheckpointError):
            earlier = SavedModel.open(Path(encoder.source)).card.pooling
        return cls(encoder, config.pooling or earlier or "mean", data.max_length)

    def facts(self) -> dict[str, Any]:
        return {"pooling": self.pooling, "data.max_length": self.max_length} | self.encoder.facts()

    @property
    def packed(self) -> bool:
        return packing.can_pack(self.encoder.config)

    def length(self, rows: cache.Rows, index: int) -> int:
        lengths = list(map(len, rows[index].values()))
        return sum(lengths) if self.packed else max(lengths)

    def build(self) -> Any:
        return self.encoder.build(transformers.AutoModel)

    def encode(self, texts: Sequence[str]) -> list[Any]:
        return tokens.encode(self.encoder, [(text,) for text in texts], self.max_length)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.encode(texts)]

    def inputs(self, sentences: Sequence[NDArray[Any]]) -> Batch:
        return tokens.tensors(tokens.model_inputs(self.encoder, sentences))

    def embed(self, model: Any, batch: Batch) -> torch.Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        states = packing.call(model, inputs, first_only=self.pooling == "cls")[0]
        return pooled(states.float(), batch["attention_mask"], self.pooling)

    def pair_conversion(
        self,
        data: SentenceData,
        fault: Callable[[Table, Row], str | None],
        value: Callable[[str], Any],
        settings: Mapping[str, Any],
    ) -> tokens.Conversion:
        """Converts rows of two sentences and a label or score. `fault` checks that cell; `value` makes it a number."""

        def convert(rows: list[Row]) -> cache.Chunk:
            first, second, cells = zip(*(row.cells for row in rows), strict=True)
            return {"first": self.ids(first), "second": self.ids(second), "label": [[value(cell)] for cell in cells]}

        return tokens.Conversion(
            {"task": "pair", "max_length": self.max_length, "missing": data.missing, **settings},
            {"first": "<i4", "second": "<i4", "label": "<f8"},
            lambda table, row: data.pair_fault(row.cells[:2]) or fault(table, row),
            convert,
        )

    def collate_pairs(self, samples: Sequence[Sample]) -> Batch:
        """Both sentences go through the encoder in one pass."""
        inputs = self.inputs([sample[side] for side in ("first", "second") for sample in samples])
        return inputs | tokens.tensors({"labels": numpy.concatenate([sample["label"] for sample in samples])})

    def similarities(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's cosine, and its score."""
        return cosines(*self.embed(model, batch).chunk(2)), batch["labels"]

    def save(self, card: Card, model: Any, folder: Path) -> None:
        self.encoder.limited_to(self.max_length).save(model, folder)
        _describe_modules(folder, card, model.config.hidden_size)
        card.write(folder)


def pair_keys(rows: cache.Rows) -> Iterator[frozenset[int]]:
    """A key for each pair, which does not depend on the order of its two sentences."""
    return (frozenset(map(scoring.key_of, pair)) for pair in zip(rows.each("first"), rows.each("second"), strict=True))


def overlap(train: cache.Rows, valid: cache.Rows) -> list[str]:
    return scoring.overlap(pair_keys(train), ([key] for key in pair_keys(valid)), "pairs")
