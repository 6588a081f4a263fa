"""A model with all that it needs to tag sentences, and its saved folder."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun.data.schemes import OUTSIDE, Scheme
from samerun.errors import DataError
from samerun.models.crf import Allowed
from samerun.tasks import saved
from samerun.tasks.tag import lexicon, subwords
from samerun.tasks.tag.reading import Batch, Sample, TokenReader


@dataclass(frozen=True)
class Tagging:
    """All that a tagger consists of, except its weights."""

    reader: TokenReader
    scheme: Scheme
    tags: tuple[str, ...]
    characters: bool
    """Whether the tokens that it was trained on are single characters."""

    @functools.cached_property
    def _allowed(self) -> Allowed:
        table = torch.tensor([[self.scheme.allows(before, after) for after in self.tags] for before in self.tags])
        edge = self.tags.index(OUTSIDE)
        return Allowed(table[edge], table, table[:, edge])

    def encode(self, sentences: Sequence[Sequence[str]]) -> list[Sample]:
        samples = self.reader.encode(sentences)
        return [sample | {"length": len(tokens)} for sample, tokens in zip(samples, sentences, strict=True)]

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return self.reader.collate(samples) | {"lengths": torch.tensor([sample["length"] for sample in samples])}

    def decode(self, model: Any, batch: Batch) -> list[list[str]]:
        paths = model.crf.decode(self.reader.emissions(model, batch), batch["lengths"], self._allowed)
        return [[self.tags[number] for number in path] for path in paths]

    def settings(self) -> dict[str, Any]:
        ours = {"scheme": self.scheme.name, "tags": list(self.tags), "characters": self.characters}
        return {"task": "tag", **self.reader.settings(), **ours}

    def save(self, model: Any, folder: Path) -> None:
        self.reader.save(model, folder)
        text = json.dumps({"format": saved.FORMAT} | self.settings(), ensure_ascii=False, indent=2)
        (folder / saved.TAGGER_FILE).write_text(text, "utf-8")


@dataclass(frozen=True)
class Tagger:
    tagging: Tagging
    model: Any

    def tag(self, sentences: Sequence[Sequence[str]], batch_size: int = 32) -> list[list[str]]:
        """One tag for each token, in the scheme of the training data. A character tagger also takes strings."""
        if isinstance(sentences, str) or (not self.tagging.characters and any(isinstance(s, str) for s in sentences)):
            raise DataError("Give a list of sentences, and each sentence as a list of its tokens.")
        order = sorted((at for at, tokens in enumerate(sentences) if len(tokens)), key=lambda at: len(sentences[at]))
        device, tagged = self.model.crf.start.device, dict[int, list[str]]()
        for start in range(0, len(order), batch_size):
            chosen = order[start : start + batch_size]
            batch = self.tagging.collate(self.tagging.encode([sentences[at] for at in chosen]))
            with torch.inference_mode():
                tags = self.tagging.decode(self.model, {name: tensor.to(device) for name, tensor in batch.items()})
            tagged.update(zip(chosen, tags, strict=True))
        return [tagged.get(at, []) for at in range(len(sentences))]


def load(path: str | os.PathLike[str]) -> Tagger:
    """Load a tagger from a run's folder, or from its `model` or `best` folder."""
    folder = saved.SavedModel.open(Path(path)).of_task("tag").folder
    with saved.reading(folder):
        settings = json.loads((folder / saved.TAGGER_FILE).read_bytes())
        tags = tuple(settings["tags"])
        reader: TokenReader
        if settings["model"] == lexicon.NAME:
            reader, model = lexicon.Lexicon.load(folder, len(tags))
        else:
            reader, model = subwords.Subwords.load(folder, len(tags), settings["max_length"])
        return Tagger(Tagging(reader, Scheme[settings["scheme"]], tags, settings["characters"]), model.eval())
