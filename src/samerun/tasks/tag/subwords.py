"""Tokens as a transformers encoder reads them: in pieces, and in overlapping windows if there are too many."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from numpy.typing import NDArray

from samerun.errors import ConfigError
from samerun.models import packing
from samerun.models.crf import CRF
from samerun.tasks.encoders import Encoder
from samerun.tasks.tag.reading import Batch, Sample
from samerun.tasks.tokens import model_inputs, padded

NAME = "encoder-crf"
_OVERLAP = 0.25


def windows(count: int, room: int) -> tuple[NDArray[numpy.int64], NDArray[numpy.int64]]:
    """Where windows over `count` pieces start, and for each piece the window in which it is nearest the middle."""
    spare = max(count - room, 0)
    starts = numpy.array([*range(0, spare, room - int(room * _OVERLAP)), spare])
    borders = (starts[:-1] + starts[1:] + room) // 2
    return starts, numpy.searchsorted(borders, numpy.arange(count), side="right")


class Subwords:
    """The model is transformers' own for token classification, with a CRF added, so that its loaders still read it."""

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self.encoder, self._max_length = encoder, max_length
        probe = encoder.tokenizer("a", return_special_tokens_mask=True)
        ids, ordinary = probe["input_ids"], [at for at, mark in enumerate(probe["special_tokens_mask"]) if not mark]
        self._before, self._after = ids[: ordinary[0]], ids[ordinary[-1] + 1 :]
        self._room = max_length - len(self._before) - len(self._after)

    @classmethod
    def of(cls, encoder: Encoder, max_length: int, tags: Sequence[str]) -> Subwords:
        if type(encoder.config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
            raise ConfigError(
                f"model: {encoder.source} cannot classify tokens. Choose lstm-crf or one of BERT's family."
            )
        config = copy.deepcopy(encoder.config)
        config.id2label, config.label2id = dict(enumerate(tags)), {tag: number for number, tag in enumerate(tags)}
        return cls(dataclasses.replace(encoder, config=config), max_length)

    def build(self, tags: int) -> Any:
        model = self.encoder.build(transformers.AutoModelForTokenClassification)
        model.crf = CRF(tags)
        return model

    def pieces(self, tokens: Sequence[str]) -> dict[str, list[int]]:
        """The subword ids of each distinct token. Each gets at least one, even if the tokenizer would drop it."""
        tokenizer, distinct = self.encoder.tokenizer, list(dict.fromkeys(tokens))
        # After a space, as inside a sentence: byte-level vocabularies have other pieces for the start of a word.
        split = tokenizer([f" {token}" for token in distinct], add_special_tokens=False, split_special_tokens=True)
        firsts = {ids[0] for ids in split["input_ids"] if len(ids) > 1}
        blank = {piece for piece in firsts if not tokenizer.decode([piece]).strip()}
        stand_in = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        return {
            token: (ids[1:] if len(ids) > 1 and ids[0] in blank else ids) or [stand_in]
            for token, ids in zip(distinct, split["input_ids"], strict=True)
        }

    def encode(self, sentences: Sequence[Sequence[str]]) -> list[Sample]:
        pieces = self.pieces(list(itertools.chain.from_iterable(sentences)))
        return [self._sample([pieces[token] for token in tokens]) for tokens in sentences]

    def _sample(self, tokens: Sequence[list[int]]) -> Sample:
        """A token is read at its first piece, which is at the place `column` in the window `row`."""
        ids = list(itertools.chain.from_iterable(tokens))
        firsts = numpy.cumsum([0, *map(len, tokens[:-1])])
        starts, owners = windows(len(ids), self._room)
        used, row = numpy.unique(owners[firsts], return_inverse=True)
        cut = [[*self._before, *ids[start : start + self._room], *self._after] for start in starts[used]]
        column = firsts - starts[owners[firsts]] + len(self._before)
        return {"windows": numpy.array(cut, numpy.int32), "row": row, "column": column}

    def collate(self, samples: Sequence[Sample]) -> Batch:
        inputs = model_inputs(self.encoder, [window for sample in samples for window in sample["windows"]])
        width, above = inputs["input_ids"].shape[1], numpy.cumsum([0, *(len(each["windows"]) for each in samples)])
        positions = padded([(above[at] + each["row"]) * width + each["column"] for at, each in enumerate(samples)])
        return {name: torch.from_numpy(array) for name, array in (inputs | {"positions": positions}).items()}

    def emissions(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = packing.call(model, {name: batch[name] for name in ("input_ids", "attention_mask")}).logits
        return torch.nn.functional.embedding(batch["positions"], logits.flatten(0, 1))

    def settings(self) -> Mapping[str, Any]:
        return {"model": NAME, "max_length": self._max_length}

    def save(self, model: Any, folder: Path) -> None:
        self.encoder.save(model, folder)

    @classmethod
    def load(cls, folder: Path, tags: int, max_length: int) -> tuple[Subwords, Any]:
        # A tagger also lends its CRF to a run, which may be about to fork.
        encoder, model = Encoder.load(folder, transformers.AutoModelForTokenClassification, on_cpu=True)
        model.crf = CRF(tags)
        model.crf.load_state_dict({name: encoder.saved_tensor(f"crf.{name}") for name in model.crf.state_dict()})
        return cls(encoder, max_length), model
