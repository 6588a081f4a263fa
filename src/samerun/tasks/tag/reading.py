"""What the two kinds of model have in common: a way from tokens to emissions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

Sample = dict[str, Any]
Batch = dict[str, Any]


class TokenReader(Protocol):
    """Turns tokens into a model's inputs and emissions. The model keeps its CRF in the attribute `crf`."""

    def encode(self, sentences: Sequence[Sequence[str]]) -> list[Sample]: ...

    def collate(self, samples: Sequence[Sample]) -> Batch: ...

    def emissions(self, model: Any, batch: Batch) -> torch.Tensor:
        """One row of scores for every token. The batch has gained each sentence's number of tokens, as `lengths`."""

    def settings(self) -> Mapping[str, Any]:
        """The reader's settings as JSON values, for the saved tagger."""

    def save(self, model: Any, folder: Path) -> None: ...
