"""Fill in the masks that a user has written into texts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from samerun.tasks import tokens
from samerun.tasks.encoders import Encoder
from samerun.tasks.masking import Masking
from samerun.tasks.predictor import Answer, Fields, Texts, number
from samerun.tasks.saved import Card

MASK = "[MASK]"
"""Users may write this with any model, as well as the model's own mask token."""
_CANDIDATES = 5
_FILLED = ("filled", "filled_second")


class _Window(NamedTuple):
    row: int
    ids: NDArray[Any]
    types: NDArray[Any]
    masks: NDArray[Any]
    """The positions of the masks that this window predicts."""


class MaskFiller:
    def __init__(
        self, encoder: Encoder, logits_at: Callable[[tokens.Batch, torch.Tensor], Any], device: Any, card: Card
    ) -> None:
        self._encoder, self._logits_at, self._device = encoder, logits_at, device
        self._max_length, self._skip_empty = card.max_length, card.skip_empty
        self._tokenizer = tokenizer = encoder.tokenizer
        self._mask = re.compile(f"( ?)(?:{re.escape(tokenizer.mask_token)}|{re.escape(MASK)})")
        self._ordinary = torch.from_numpy(Masking.of(tokenizer, 0).ordinary_ids)

    def fields(self, columns: int) -> Fields:
        return dict.fromkeys((*_FILLED[:columns], "candidates"), ())

    def _windows(self, row: int, texts: Texts) -> Iterator[_Window]:
        """The model's inputs for one row.

        In a text that is too long, each mask gets a window of the tokens around it.
        """
        given = tokens.given_texts(texts, skip_empty=self._skip_empty)
        # As a batch of one, since otherwise the tokenizer leaves an empty second text out.
        batch = [[text.replace(MASK, self._tokenizer.mask_token)] for text in given]
        encoded = self._tokenizer(*batch, return_token_type_ids=True, split_special_tokens=False)
        ids, types = numpy.array(encoded["input_ids"][0]), numpy.array(encoded["token_type_ids"][0])
        masks, room = numpy.flatnonzero(ids == self._tokenizer.mask_token_id), self._max_length - 2
        if len(masks) and len(ids) <= self._max_length:
            yield _Window(row, ids, types, masks)
            return
        for mask in masks.tolist():
            start = min(max(mask - room // 2, 1), len(ids) - 1 - room)
            kept = [0, *range(start, start + room), len(ids) - 1]
            yield _Window(row, ids[kept], types[kept], numpy.array([mask - start + 1]))

    def _guess(self, windows: Sequence[_Window]) -> Iterator[list[list[tuple[int, float]]]]:
        """For each window and each of its masks, the likeliest tokens that are not special."""
        inputs = tokens.model_inputs(self._encoder, [each.ids for each in windows], [each.types for each in windows])
        width = inputs["input_ids"].shape[1]
        positions = torch.from_numpy(numpy.concatenate([at * width + each.masks for at, each in enumerate(windows)]))
        with torch.no_grad():
            logits = self._logits_at(tokens.tensors(inputs, self._device), positions.to(self._device)).cpu()
        best = logits.softmax(1)[:, self._ordinary].topk(min(_CANDIDATES, len(self._ordinary)))
        guesses = map(zip, self._ordinary[best.indices].tolist(), best.values.tolist())
        for window in windows:
            yield [list(next(guesses)) for _ in window.masks]

    def _answer(self, texts: Texts, guesses: Sequence[Sequence[tuple[int, float]]]) -> Answer:
        if not guesses:
            return f"no {MASK}"
        candidates = [
            [{"token": self._tokenizer.decode([token]).strip(), "probability": number(p)} for token, p in guess]
            for guess in guesses
        ]
        words = (candidate[0]["token"] for candidate in candidates)

        def word(found: re.Match[str]) -> str:
            token = next(words, found[0])
            return str(token[2:] if token.startswith("##") and len(token) > 2 else found[1] + token)

        filled = (self._mask.sub(word, text) for text in texts)
        return dict(zip(_FILLED, filled, strict=False)) | {"candidates": candidates}

    def fill(self, rows: Sequence[Texts]) -> list[Answer]:
        windows = [window for row, texts in enumerate(rows) for window in self._windows(row, texts)]
        by_window: dict[int, list[list[tuple[int, float]]]] = {}
        for batch in tokens.of_like_length([len(window.ids) for window in windows]):
            by_window.update(zip(batch, self._guess([windows[at] for at in batch]), strict=True))
        by_row: list[list[list[tuple[int, float]]]] = [[] for _ in rows]
        for at, window in enumerate(windows):
            by_row[window.row] += by_window[at]
        return list(map(self._answer, rows, by_row))
