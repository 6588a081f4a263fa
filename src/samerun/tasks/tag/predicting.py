"""What a tagger contributes to `samerun predict`: tokens, tags and entities."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from samerun.data import schemes
from samerun.data.inputs import Words
from samerun.data.untagged import open_untagged
from samerun.tasks.predictor import Answer, Predictor, Texts
from samerun.tasks.saved import SavedModel
from samerun.tasks.tag import tagger

_HAN = re.compile(r"[\u3400-\u9fff]{2}")
_LONE_PUNCTUATION = re.compile(r"(?<!\S)[.,;:!?]+(?!\S)")
_EDGE = r"""[.,;:!?"()\[\]\u201c\u201d]"""
_WORD = re.compile(rf"(?:\w\.){{2,}}|{_EDGE}|\S+?(?={_EDGE}*(?!\S))")
"""Punctuation at the ends of a word is a token of its own, except in an abbreviation such as U.S."""

Span = tuple[int, int]


def _spans(text: str, *, characters: bool) -> list[Span]:
    """Where the tokens of running text lie. If its punctuation already stands apart, only spaces separate them."""
    if not characters and " " not in text.strip() and _HAN.search(text):
        import rjieba

        return [(start, stop) for word, start, stop in rjieba.tokenize(text) if word.strip()]
    pattern = r"\S" if characters else r"\S+" if _LONE_PUNCTUATION.search(text) else _WORD
    return [found.span() for found in re.finditer(pattern, text)]


def _split(text: str, *, characters: bool) -> tuple[str, list[Span]]:
    """Given tokens are kept, except that a tagger of characters needs words taken apart."""
    if not isinstance(text, Words):
        return text, _spans(text, characters=characters)
    tokens, gap = [token for token in text.tokens if token], "" if characters else " "
    if characters and any(map(_HAN.search, tokens)):
        tokens = list("".join(tokens))
    starts = itertools.accumulate((len(token + gap) for token in tokens), initial=0)
    return gap.join(tokens), [(start, start + len(token)) for start, token in zip(starts, tokens, strict=False)]


def _entities(text: str, spans: Sequence[Span], tags: Sequence[str]) -> list[dict[str, object]]:
    found = ((spans[start][0], spans[stop - 1][1], kind) for start, stop, kind in schemes.entities(tags))
    return [{"text": text[start:end], "type": kind, "start": start, "end": end} for start, end, kind in found]


def predictor(saved: SavedModel) -> Predictor:
    model = tagger.load(saved.folder)

    def predict(rows: Sequence[Texts]) -> list[Answer]:
        split = [_split(text, characters=model.tagging.characters) for (text,) in rows]
        sentences = [[text[start:end] for start, end in spans] for text, spans in split]
        return [
            {"tokens": tokens, "tags": tags, "entities": _entities(text, spans, tags)}
            for (text, spans), tokens, tags in zip(split, sentences, model.tag(sentences), strict=True)
        ]

    return Predictor(lambda _: dict.fromkeys(("tokens", "tags", "entities"), ()), predict, 1, open_untagged)
