"""A linear-chain conditional random field.

Emissions have the shape (sentences, tokens, tags). Sentences are padded at their ends, and none is empty.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDEST_SPREAD = 40.0
"""The widest range of transition scores for the fast path.

exp(-40) and its inverse, which the backward pass meets, are far from float32's limits.
"""


class Allowed(NamedTuple):
    """Truth values: the tags that may start a sentence, follow each other as [from, to], and end it."""

    start: Tensor
    transitions: Tensor
    end: Tensor


def token_mask(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def _with_ends(emissions: Tensor, lengths: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Add the start and end scores to each sentence's first and last emissions. Padding becomes 0."""
    at, last = torch.arange(emissions.shape[1], device=lengths.device)[:, None], lengths[:, None, None] - 1
    scores = emissions.to(start.dtype) + torch.where(at == 0, start, 0) + torch.where(at == last, end, 0)
    return torch.where(at <= last, scores, 0)


class CRF(nn.Module):
    def __init__(self, tags: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.zeros(tags))
        self.transitions = nn.Parameter(torch.zeros(tags, tags))
        self.end = nn.Parameter(torch.zeros(tags))

    def forward(self, emissions: Tensor, tags: Tensor, lengths: Tensor) -> Tensor:
        """Each sentence's negative log-likelihood."""
        with torch.autocast(emissions.device.type, enabled=False):
            scores, mask = _with_ends(emissions, lengths, self.start, self.end), token_mask(lengths, tags.shape[1])
            # Only differences between paths count, so the largest transition can be made 0.
            transitions = self.transitions - self.transitions.detach().max()
            # Unlike indexing, an embedding sums its gradient in a fixed order.
            moves = functional.embedding(tags[:, :-1] * len(transitions) + tags[:, 1:], transitions.view(-1, 1))
            gold = scores.gather(2, tags[..., None]) + functional.pad(moves, (0, 0, 1, 0))
            return torch.where(mask, _log_normalizers(scores, transitions) - gold[..., 0], 0).sum(1)

    @torch.no_grad()
    def decode(self, emissions: Tensor, lengths: Tensor, allowed: Allowed | None = None) -> list[list[int]]:
        """Each sentence's likeliest tags among the allowed, by Viterbi's algorithm."""
        start, transitions, end = (
            scores if allowed is None else scores.masked_fill(~allowed[at].to(scores.device), -torch.inf)
            for at, scores in enumerate((self.start, self.transitions, self.end))
        )
        first, *rest = _with_ends(emissions, lengths, start, end).unbind(1)
        best, sources = [first], [torch.zeros_like(first, dtype=torch.int64)]
        arriving = transitions.T.contiguous()
        for scores in rest:
            reached, source = (best[-1][:, None, :] + arriving).max(2)
            best.append(reached + scores)
            sources.append(source)
        last_tags, back = torch.stack(best, 1).argmax(2).tolist(), torch.stack(sources, 1).cpu().numpy()
        paths = []
        for row, length in enumerate(lengths.tolist()):
            path = [last_tags[row][length - 1]]
            for at in range(length - 1, 0, -1):
                path.append(int(back[row, at, path[-1]]))
            paths.append(path[::-1])
        return paths


def _advancing(transitions: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from one token's log scores to the next token's, which also normalises them.

    No transition may be above 0.
    """
    if transitions.min() > -_WIDEST_SPREAD:
        # The same log-sum-exp as a matrix product, which is several times faster. A softmax holds a value of at
        # least 1 / tags, so however large the emissions, no sum underflows.
        weights = transitions.exp()
        return lambda alpha: (alpha.softmax(1) @ weights).log()
    return lambda alpha: (alpha.log_softmax(1)[:, :, None] + transitions).logsumexp(1)


def _log_normalizers(scores: Tensor, transitions: Tensor) -> Tensor:
    """The forward algorithm. The values of a sentence's tokens add up to the log of the sum over all its paths."""
    advance, (first, *rest) = _advancing(transitions), scores.unbind(1)
    alphas = [first]
    for emitted in rest:
        alphas.append(advance(alphas[-1]) + emitted)
    return torch.stack(alphas, 1).logsumexp(2)
