"""From a config of the task `tag` to its data, model, loss and metrics."""

from __future__ import annotations

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

from samerun.data import conll, schemes
from samerun.data.conll import Sentence
from samerun.errors import ConfigError, DataError
from samerun.models import packing
from samerun.models.lstm_crf import Architecture
from samerun.tasks import holdout, saved
from samerun.tasks.encoders import Encoder
from samerun.tasks.tag import lexicon, scores, tagger
from samerun.tasks.tag.config import Config, TagData
from samerun.tasks.tag.reading import Batch, Sample, TokenReader
from samerun.tasks.tag.subwords import Subwords
from samerun.tasks.tag.tagger import Tagging
from samerun.tasks.tokens import padded
from samerun.training.job import Job, Metrics, Sum
from samerun.training.sections import validated

Say = Callable[[str], None]


class _JobParts(NamedTuple):
    reader: TokenReader
    build: Callable[[], Any]
    facts: dict[str, Any]
    packed: bool = False


def _read(files: Sequence[Path], data: TagData, say: Say) -> tuple[list[Sentence], schemes.Scheme]:
    """The sentences of all files, and the tagging scheme of the first file that has an entity. Others may differ."""
    corpora = [conll.read(path, data.text, data.label, data.encoding) for path in files]
    for corpus in corpora:
        say(corpus.description)
    sentences = [each.in_characters() if data.split_words else each for corpus in corpora for each in corpus.sentences]
    for corpus in corpora:
        if any(sentence.entities for sentence in corpus.sentences):
            return sentences, corpus.scheme
    raise DataError(
        f"{', '.join(map(str, files))}: every tag is O, so there is nothing to learn or to score. "
        "If the tags are in another column, set data.label."
    )


def _set_aside(sentences: list[Sentence], share: float, seed: int, say: Say) -> tuple[list[Sentence], list[Sentence]]:
    keys = [holdout.key_of([" ".join(sentence.tokens)]) for sentence in sentences]
    kinds = ([entity.kind for entity in sentence.entities] for sentence in sentences)
    chosen = holdout.choose(zip(keys, kinds, strict=True), share, seed, say)
    train = [sentence for sentence, key in zip(sentences, keys, strict=True) if key not in chosen]
    return train, [sentence for sentence, key in zip(sentences, keys, strict=True) if key in chosen]


def _kinds(sentences: Sequence[Sentence]) -> collections.Counter[str]:
    return collections.Counter(entity.kind for sentence in sentences for entity in sentence.entities)


def _lstm(config: Config, texts: Sequence[Sequence[str]], tags: int, characters: bool, say: Say) -> _JobParts:
    architecture = validated(Architecture, config.architecture or {}, "architecture").resolved(characters=characters)
    if "max_length" in config.data.model_fields_set:
        say(f"data.max_length has no effect: {lexicon.NAME} reads every sentence whole")
    if "pretrained" in config.model_fields_set and config.pretrained:
        say(f"pretrained has no effect: {lexicon.NAME} learns from data.train alone")
    reader = lexicon.Lexicon.of(texts, architecture)
    vocabulary = xxhash.xxh3_64_hexdigest(json.dumps(reader.entries).encode())
    return _JobParts(
        reader, lambda: reader.build(tags), {"architecture": architecture.model_dump(), "vocabulary": vocabulary}
    )


def _encoder(config: Config, texts: Sequence[Sequence[str]], tags: tuple[str, ...], say: Say) -> _JobParts:
    card = saved.card_in(Path(config.model))
    folder = card.parent if card is not None and card.name == saved.TAGGER_FILE else None
    if folder is not None and (folder / lexicon.VOCABULARY_FILE).is_file():
        raise ConfigError(
            f"model: {config.model} holds an LSTM-CRF. To start from its weights, set model: {lexicon.NAME}, keep "
            "its training data, and use --init-from."
        )
    if not Path(config.model).exists() and re.fullmatch(r"(?i)(bi-?)?lstm([-_+ ]?crf)?", config.model):
        raise ConfigError(f"model is {config.model!r}. Did you mean {lexicon.NAME}?")
    encoder = Encoder.open(config, config.data.max_length, say)
    reader = Subwords.of(encoder, config.data.max_length, tags)
    some = list(itertools.islice(itertools.chain.from_iterable(texts), 100_000))
    pieces = reader.pieces(some)
    encoder.warn_of_unknown(sum(pieces[token] == [encoder.tokenizer.unk_token_id] for token in some) / len(some))

    def build() -> Any:
        model = reader.build(len(tags))
        if folder is not None and config.pretrained and (earlier := tagger.load(folder)).tagging.tags == tags:
            model.crf = earlier.model.crf
        return model

    return _JobParts(reader, build, reader.encoder.facts(), packing.can_pack(encoder.config))


def _training_samples(tagging: Tagging, sentences: Sequence[Sentence]) -> list[Sample]:
    numbers = {tag: number for number, tag in enumerate(tagging.tags)}
    samples = tagging.encode([sentence.tokens for sentence in sentences])
    for sample, sentence in zip(samples, sentences, strict=True):
        tags = tagging.scheme.write(sentence.entities, len(sentence.tokens))
        sample["tags"] = numpy.array([numbers[tag] for tag in tags], numpy.int32)
    return samples


def _validation_samples(tagging: Tagging, sentences: Sequence[Sentence]) -> list[Sample]:
    """These samples hold entities and not tags, since the model may have no tags for some kinds of entity."""
    samples = tagging.encode([sentence.tokens for sentence in sentences])
    return [sample | {"entities": sentence.entities} for sample, sentence in zip(samples, sentences, strict=True)]


def _collate(tagging: Tagging, samples: list[Sample]) -> Batch:
    if "tags" in samples[0]:
        return tagging.collate(samples) | {"tags": torch.from_numpy(padded([sample["tags"] for sample in samples]))}
    return tagging.collate(samples) | {"entities": [sample["entities"] for sample in samples]}


def _loss(tagging: Tagging, model: Any, batch: Batch) -> Sum:
    losses = model.crf(tagging.reader.emissions(model, batch), batch["tags"], batch["lengths"])
    return Sum(losses.sum(), len(losses))


def _metrics(tagging: Tagging, train: Sequence[Sentence], valid: Sequence[Sentence]) -> Metrics:
    return Metrics(
        lambda model, batch: scores.count(batch["entities"], tagging.decode(model, batch)),
        lambda results: scores.scores(itertools.chain.from_iterable(results)),
        scores.baseline(train, valid, tagging.scheme),
    )


def prepare(config: Config, say: Say) -> Job:
    train, scheme = _read(config.data.train, config.data, say)
    if isinstance(config.data.valid, float):
        train, valid = _set_aside(train, config.data.valid, config.train.seed, say)
    else:
        valid = _read(config.data.valid, config.data, say)[0] if config.data.valid else []
    kinds = _kinds(train)
    say("entities to learn: " + ", ".join(f"{count:,} {kind or 'untyped'}" for kind, count in kinds.most_common()))
    if unseen := sorted(_kinds(valid).keys() - kinds.keys()):
        say(f"warning: the training data has no entity of the types {unseen!r:.200}. They will all count as missed")
    texts, tags = [sentence.tokens for sentence in train], scheme.all_tags(kinds)
    # Some files of characters keep a number or a Latin word in one token.
    characters = sum(len(token) == 1 for tokens in texts for token in tokens) > 0.95 * sum(map(len, texts))
    if config.model == lexicon.NAME:
        parts = _lstm(config, texts, len(tags), characters, say)
    else:
        parts = _encoder(config, texts, tags, say)
    tagging = Tagging(parts.reader, scheme, tags, characters)
    return Job(
        parts.build,
        _training_samples(tagging, train),
        functools.partial(_loss, tagging),
        collate=functools.partial(_collate, tagging),
        length=lambda samples, index: int(samples[index]["length"]),
        packed=parts.packed,
        sparse_embeddings=True,
        valid=_validation_samples(tagging, valid) if valid else None,
        metrics=_metrics(tagging, train, valid) if valid else None,
        train=config.train,
        optimizer=config.optimizer,
        guard=config.guard,
        save=tagging.save,
        facts=tagging.settings() | parts.facts,
    )
