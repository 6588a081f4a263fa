"""Choose the tokens that a masked LM must predict, and hide them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

_HAN_WORD = re.compile(r"[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]{2,}")
_HIDDEN, _REPLACED = 0.8, 0.1
"""The shares of the chosen tokens that become the mask token, and a random token. The rest stay as they are."""


def _inside_chinese_words(text: str) -> set[int]:
    """Offsets of the characters that continue a word. A tokenizer takes each Chinese character for a word."""
    if not _HAN_WORD.search(text):
        return set()
    import rjieba

    spans = ((start, end) for word, start, end in rjieba.tokenize(text) if _HAN_WORD.fullmatch(word))
    return {offset for start, end in spans for offset in range(start + 1, end)}


def word_starts(encoding: Any, texts: Sequence[str]) -> list[bool]:
    """For each token, whether it begins a word."""
    inside = [_inside_chinese_words(text) for text in texts]
    words = list(zip(encoding.sequence_ids, encoding.word_ids, strict=True))
    return [
        side is None or ((side, word) != before and start not in inside[side])
        for (side, word), before, (start, _) in zip(words, [None, *words], encoding.offsets, strict=False)
    ]


@dataclass(frozen=True)
class Masking:
    rate: float
    mask_id: int
    ordinary: NDArray[numpy.bool_]
    """For each token id, whether it is in the vocabulary and not special."""
    ordinary_ids: NDArray[numpy.intp]

    @classmethod
    def of(cls, tokenizer: Any, rate: float) -> Masking:
        ids = list(tokenizer.get_vocab().values())
        ordinary = numpy.zeros(max(ids) + 1, bool)
        ordinary[ids] = True
        ordinary[tokenizer.all_special_ids] = False
        ordinary[[number for number, token in tokenizer.added_tokens_decoder.items() if token.special]] = False
        return cls(rate, tokenizer.mask_token_id, ordinary, numpy.flatnonzero(ordinary))

    def apply(
        self, ids: NDArray[numpy.int64], starts: NDArray[numpy.int64] | None = None
    ) -> tuple[NDArray[numpy.intp], NDArray[numpy.int64]]:
        """Mask a padded batch in place, by word if `starts` is given. Returns the flat positions and their tokens.

        It draws from numpy's global generator, which the trainer seeds for each micro-batch.
        """
        draws = numpy.random.random(ids.shape)
        if starts is not None:
            draws = numpy.take_along_axis(draws, (starts.cumsum(1) - 1).clip(0), 1)
        positions = numpy.flatnonzero((draws < self.rate) & self.ordinary[ids])
        labels, fates = ids.take(positions), numpy.random.random(len(positions))
        others = self.ordinary_ids[numpy.random.randint(len(self.ordinary_ids), size=len(positions))]
        ids.put(positions, numpy.select([fates < _HIDDEN, fates < _HIDDEN + _REPLACED], [self.mask_id, others], labels))
        return positions, labels
