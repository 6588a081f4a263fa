"""The ways of writing entities as one tag per token: reading them, writing them, and which tag may follow which."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_TAG = re.compile(r"O|[BIMESLU](?:[-_]\S.*)?")
_GOES_ON, _CLOSES = "IMEL", "ESLU"


class Entity(NamedTuple):
    start: int
    stop: int
    """The token after its last."""
    kind: str
    """Empty where the tags are bare letters, as in word segmentation."""


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def entities(tags: Sequence[str]) -> list[Entity]:
    """The entities that tags of any scheme mark. As in conlleval, a tag that cannot continue an entity begins one."""
    found: list[Entity] = []
    unclosed = None
    for at, tag in enumerate(tags):
        prefix, kind = tag[0], tag[2:]
        if prefix in _GOES_ON and kind == unclosed:
            found[-1] = Entity(found[-1].start, at + 1, kind)
        elif tag != OUTSIDE:
            found.append(Entity(at, at + 1, kind))
        unclosed = None if tag == OUTSIDE or prefix in _CLOSES else kind
    return found


def _tag(prefix: str, kind: str) -> str:
    return f"{prefix}-{kind}" if kind else prefix


class Scheme(enum.Enum):
    """A value holds the prefixes of an entity's first, inner and last token, and of an entity of one token."""

    BIO = "BIIB"
    IOB1 = "IIII"
    """With B only where two entities of one kind touch."""
    BIOES = "BIES"
    BMES = "BMES"
    BILOU = "BILU"

    @property
    def prefixes(self) -> str:
        return "".join(dict.fromkeys("B" + self.value))

    def all_tags(self, kinds: Iterable[str]) -> tuple[str, ...]:
        return (OUTSIDE, *(_tag(prefix, kind) for kind in sorted(set(kinds)) for prefix in self.prefixes))

    def write(self, found: Iterable[Entity], length: int) -> list[str]:
        first, inner, last, single = self.value
        tags = [OUTSIDE] * length
        for start, stop, kind in found:
            prefixes = single if stop - start == 1 else first + inner * (stop - start - 2) + last
            if self is Scheme.IOB1 and start and tags[start - 1] != OUTSIDE and tags[start - 1][2:] == kind:
                prefixes = "B" + prefixes[1:]
            tags[start:stop] = (_tag(prefix, kind) for prefix in prefixes)
        return tags

    def allows(self, before: str, after: str) -> bool:
        """The two ends of a sentence count as O."""
        same_kind = OUTSIDE not in (before, after) and before[2:] == after[2:]
        if self is Scheme.IOB1:
            return after[0] != "B" or same_kind
        if self is Scheme.BIO:
            return after[0] != "I" or same_kind
        unclosed = before != OUTSIDE and before[0] not in _CLOSES
        return unclosed and same_kind if after[0] in _GOES_ON else not unclosed


def detect(sentences: Iterable[Sequence[str]]) -> Scheme:
    """The scheme that leaves the fewest tags to correct, so that a few slips do not decide."""
    slips = dict.fromkeys(Scheme, 0)
    for tags in sentences:
        found = entities(tags)
        for scheme in Scheme if found else ():
            slips[scheme] += sum(
                ours[0] != theirs[0] for ours, theirs in zip(scheme.write(found, len(tags)), tags, strict=True)
            )
    return min(slips, key=slips.__getitem__)
