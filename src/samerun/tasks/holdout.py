"""Set a share of the training rows aside for validation.

The choice depends on the rows' texts and labels and on the seed. The order of the rows, their files and the model play
no part, so two models are compared on the same rows.
"""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence

import xxhash

from samerun.errors import DataError
from samerun.training import plan


def key_of(texts: Sequence[str]) -> int:
    """Equal for copies of a row. They may differ in case, spacing, character width and the order of their texts."""
    plain = sorted("".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)
    return xxhash.xxh3_64_intdigest(ascii(plain).encode())


def choose(
    rows: Iterable[tuple[int, Sequence[Hashable]]], share: float, seed: int, say: Callable[[str], None]
) -> frozenset[int]:
    """The keys to set aside, from each row's key and classes. Every class keeps some rows to train on."""
    copies: collections.Counter[int] = collections.Counter()
    classes: dict[int, frozenset[str]] = {}
    for key, own in rows:
        copies[key] += 1
        classes[key] = classes.get(key, frozenset()).union(map(str, own))
    strata: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for key in sorted(copies, key=lambda key: plan.key("set aside", seed, key)):
        strata[tuple(sorted(classes[key]))].append(key)
    left = collections.Counter(name for own in classes.values() for name in own)
    chosen, owed = set(), 0.0
    # The largest stratum comes last, and makes up for what the small ones could not give.
    for names, keys in sorted(strata.items(), key=lambda stratum: (len(stratum[1]), stratum[0])):
        owed += share * sum(copies[key] for key in keys)
        for key in keys:
            if copies[key] <= owed + 0.5 and all(left[name] > 1 for name in names):
                chosen.add(key)
                owed -= copies[key]
                left.subtract(names)
    taken, total = sum(copies[key] for key in chosen), copies.total()
    if not 0 < taken < total:
        raise DataError(
            f"data.valid is {share:g}, which sets {taken:,} of the {total:,} rows aside. Copies of a row stay "
            "together, and each label keeps a row to train on. Give another share, more rows, or a file."
        )
    say(f"set {taken:,} of the {total:,} rows aside for validation")
    return frozenset(chosen)
