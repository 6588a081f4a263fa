"""Entity-level precision, recall and F1, and the baseline to beat."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from samerun.data import schemes
from samerun.data.conll import Sentence
from samerun.data.schemes import Entity, Scheme


class Counts(NamedTuple):
    right: int
    predicted: int
    gold: int


def count(gold: Iterable[Sequence[Entity]], predicted: Iterable[Sequence[str]]) -> list[Counts]:
    """The counts for each sentence. An entity is right if its kind and both its ends are."""
    pairs = zip(gold, map(schemes.entities, predicted), strict=True)
    return [Counts(len(set(theirs) & set(ours)), len(ours), len(theirs)) for theirs, ours in pairs]


def scores(counts: Iterable[Counts]) -> dict[str, float]:
    """The scores over all entities together. A score whose denominator is 0 is 0."""
    right, predicted, gold = map(sum, zip(*counts, strict=True))
    return {
        "f1": 2 * right / (predicted + gold or 1),
        "precision": right / (predicted or 1),
        "recall": right / (gold or 1),
    }


def baseline(train: Iterable[Sentence], valid: Sequence[Sentence], scheme: Scheme) -> dict[str, float]:
    """The scores of giving each token its commonest tag in training, and an unseen token O."""
    pairs: collections.Counter[tuple[str, str]] = collections.Counter()
    for sentence in train:
        pairs.update(zip(sentence.tokens, scheme.write(sentence.entities, len(sentence.tokens)), strict=True))
    commonest = dict(pair for pair, _ in reversed(pairs.most_common()))
    guesses = ([commonest.get(token, schemes.OUTSIDE) for token in sentence.tokens] for sentence in valid)
    return scores(count((sentence.entities for sentence in valid), guesses))
