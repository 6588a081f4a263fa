"""An LSTM-CRF over characters or words, trained from scratch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from samerun.models.crf import CRF
from samerun.models.dropout import Dropout
from samerun.models.lstms import Activation, Activations, Bidirectional, Stacked

PADDING, UNKNOWN = 0, 1
_LETTER_SIZE = 32
_EMBEDDING_DEVIATION = 0.1

_Size = Annotated[int, Field(ge=1, strict=True)]
_SizeOrZero = Annotated[int, Field(ge=0, strict=True)]
_Share = Annotated[float, Field(ge=0, lt=1)]


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    form: Literal["bidirectional", "stacked"] = "bidirectional"
    embedding_size: _Size = 64
    bigram_size: _SizeOrZero | None = None
    """Embeds the pairs that a token forms with its neighbours. By default only where tokens are characters."""
    spelling_size: _SizeOrZero | None = None
    """Filters over a token's characters. By default only where tokens are words."""
    hidden_size: _Size = 128
    """The size of each LSTM's state."""
    layers: _Size | None = None
    """By default one for each direction: 1 if bidirectional, 2 if stacked."""
    dropout: _Share = 0.5
    token_dropout: _Share = 0.1
    """The share of tokens and bigrams that training takes for unknown."""
    min_count: _Size = 2
    """Anything that occurs less often in the training data counts as unknown."""
    candidate_activation: Activation = "tanh"
    gate_activation: Activation = "sigmoid"
    cell_activation: Activation = "tanh"

    @property
    def activations(self) -> Activations:
        return Activations(self.candidate_activation, self.gate_activation, self.cell_activation)

    @model_validator(mode="after")
    def _each_key_has_an_effect(self) -> Architecture:
        if self.form == "bidirectional" and self.activations != ("tanh", "sigmoid", "tanh"):
            raise ValueError("the fused kernel's activations are fixed. To choose them, set form: stacked")
        if self.form == "stacked" and self.layers == 1:
            raise ValueError("one stacked layer would read in one direction only. Set layers to 2 or more")
        return self

    def resolved(self, *, characters: bool) -> Architecture:
        defaults = {
            "bigram_size": 32 if characters else 0,
            "spelling_size": 0 if characters else 128,
            "layers": 2 if self.form == "stacked" else 1,
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})


class Sizes(NamedTuple):
    """The sizes of the vocabularies, with their entries for padding and unknown tokens."""

    tokens: int
    bigrams: int
    letters: int


def _embedding(count: int, size: int) -> nn.Embedding:
    weights = torch.randn(count, size) * _EMBEDDING_DEVIATION
    weights[PADDING] = 0
    return nn.Embedding.from_pretrained(weights, freeze=False, padding_idx=PADDING)


class Spelling(nn.Module):
    def __init__(self, letters: int, size: int) -> None:
        super().__init__()
        self.letters, self.filters = _embedding(letters, _LETTER_SIZE), nn.Linear(3 * _LETTER_SIZE, size)

    def forward(self, words: Tensor) -> Tensor:
        """For each row of letters, each filter's largest response to three in a row."""
        triples = self.letters(functional.pad(words, (1, 1), value=PADDING).unfold(1, 3, 1)).flatten(2)
        return self.filters(triples).masked_fill((words == PADDING)[..., None], 0).max(1).values.relu()


class LstmCrf(nn.Module):
    def __init__(self, architecture: Architecture, sizes: Sizes, tags: int) -> None:
        """`architecture` must have its defaults filled in by `resolved`."""
        super().__init__()
        bigram, spelling = architecture.bigram_size or 0, architecture.spelling_size or 0
        self.tokens = _embedding(sizes.tokens, architecture.embedding_size)
        self.bigrams = _embedding(sizes.bigrams, bigram) if bigram else None
        self.spelling = Spelling(sizes.letters, spelling) if spelling else None
        self.dropout, self._token_dropout = Dropout(architecture.dropout), architecture.token_dropout
        inputs = architecture.embedding_size + 2 * bigram + spelling
        shape = inputs, architecture.hidden_size, architecture.layers or 1, architecture.dropout
        stacked = architecture.form == "stacked"
        self.lstm = Stacked(*shape, architecture.activations) if stacked else Bidirectional(*shape)
        self.emissions, self.crf = nn.Linear(self.lstm.width, tags), CRF(tags)

    def _to_hide(self, ids: Tensor) -> Tensor:
        if not self.training:
            return torch.zeros_like(ids, dtype=torch.bool)
        return torch.rand(ids.shape, device=ids.device) < self._token_dropout

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The emissions.

        A sentence has one of `bigrams` more than of `tokens`. `words` gives each token's row in `letters`.
        """
        hidden = self._to_hide(batch["tokens"])
        parts = [self.tokens(batch["tokens"].masked_fill(hidden, UNKNOWN))]
        if self.bigrams is not None:
            # A hidden token's two bigrams would give it away.
            hidden = functional.pad(hidden, (1, 0)) | functional.pad(hidden, (0, 1)) | self._to_hide(batch["bigrams"])
            pairs = self.bigrams(batch["bigrams"].masked_fill(hidden, UNKNOWN))
            parts += [pairs[:, :-1], pairs[:, 1:]]
        if self.spelling is not None:
            parts.append(functional.embedding(batch["words"], self.spelling(batch["letters"])))
        return self.emissions(self.lstm(self.dropout(torch.cat(parts, 2)), batch["lengths"]))
