"""The names and shapes of the weights in both libraries.

Between reading and writing, a tensor has transformers' layout, and transformers' name without the encoder's prefix.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samerun.checkpoints import layout, translating
from samerun.checkpoints.paddlenlp.config import Architecture, Config, Head, Library
from samerun.checkpoints.stored import Shape, Stored, same_bits, shape_text, some
from samerun.errors import CheckpointError

WORDS = "embeddings.word_embeddings.weight"
CLASSIFIER = "classifier.weight"
_DECODER, _DECODER_BIAS, _BIAS = (f"cls.predictions.{name}" for name in ("decoder.weight", "decoder.bias", "bias"))
_PADDLE_DECODER, _PADDLE_BIAS = "cls.predictions.decoder_weight", "cls.predictions.decoder_bias"
_POOLER, _NEXT_SENTENCE = "pooler.dense", "cls.seq_relationship"
_ENCODER_PARTS = ("embeddings.", "encoder.", "pooler.")
_PREFIX = re.compile(r"^(bert|ernie|nezha)\.")
_COMPUTED = re.compile(r".*\.(position_ids|token_type_ids|positions_encoding)")
"""Buffers that older models saved, and that follow from the config."""
_OUR_HEADS = {
    "crf.": "The model's logits are the CRF's emissions: to tag as `samerun predict` does, decode them with it",
    "pair_head.": "It is a Linear over [u, v, |u - v|], where u and v are the vectors of two sentences",
}
_OUR_LINEAR = "pair_head.weight"


class _Parameter(NamedTuple):
    name: str
    in_paddlenlp: str
    shape: Shape
    transposed: bool = False

    def name_in(self, library: Library) -> str:
        return self.in_paddlenlp if library is Library.PADDLENLP else self.name


def _linear(name: str, in_paddlenlp: str, inputs: int, outputs: int) -> Iterator[_Parameter]:
    yield _Parameter(f"{name}.weight", f"{in_paddlenlp}.weight", (outputs, inputs), transposed=True)
    yield _Parameter(f"{name}.bias", f"{in_paddlenlp}.bias", (outputs,))


def _norm(name: str, in_paddlenlp: str, width: int) -> Iterator[_Parameter]:
    for leaf in ("weight", "bias"):
        yield _Parameter(f"{name}.{leaf}", f"{in_paddlenlp}.{leaf}", (width,))


def _layer(number: int, architecture: Architecture) -> Iterator[_Parameter]:
    width, inner = architecture.hidden_size, architecture.intermediate_size
    for name, in_bert, in_nezha, sizes in (
        ("attention.self.query", "self_attn.q_proj", "attention.query", (width, width)),
        ("attention.self.key", "self_attn.k_proj", "attention.key", (width, width)),
        ("attention.self.value", "self_attn.v_proj", "attention.value", (width, width)),
        ("attention.output.dense", "self_attn.out_proj", "attention.dense", (width, width)),
        ("intermediate.dense", "linear1", "ffn", (width, inner)),
        ("output.dense", "linear2", "ffn_output", (inner, width)),
        ("attention.output.LayerNorm", "norm1", "attention.layer_norm", None),
        ("output.LayerNorm", "norm2", "layer_norm", None),
    ):
        paddle = f"layer.{number}.{in_nezha}" if architecture.model_type == "nezha" else f"layers.{number}.{in_bert}"
        names = f"encoder.layer.{number}.{name}", f"encoder.{paddle}"
        yield from _linear(*names, *sizes) if sizes else _norm(*names, width)


def _encoder(architecture: Architecture) -> Iterator[_Parameter]:
    rows = {"word": architecture.vocab_size}
    if architecture.model_type != "nezha":
        rows["position"] = architecture.max_position_embeddings
    rows["token_type"] = architecture.type_vocab_size
    if architecture.use_task_id:
        rows["task_type"] = architecture.task_type_vocab_size
    for table, count in rows.items():
        name = f"embeddings.{table}_embeddings.weight"
        yield _Parameter(name, name, (count, architecture.hidden_size))
    yield from _norm("embeddings.LayerNorm", "embeddings.layer_norm", architecture.hidden_size)
    for number in range(architecture.num_hidden_layers):
        yield from _layer(number, architecture)


def _token_predictor(architecture: Architecture) -> Iterator[_Parameter]:
    width, words = architecture.hidden_size, architecture.vocab_size
    dense = "dense" if architecture.model_type == "nezha" else "transform"
    yield from _linear("cls.predictions.transform.dense", f"cls.predictions.{dense}", width, width)
    yield from _norm("cls.predictions.transform.LayerNorm", "cls.predictions.layer_norm", width)
    yield _Parameter(_BIAS, _PADDLE_BIAS, (words,))
    if not architecture.tie_word_embeddings:  # unlike a Linear, it lies the same in both
        yield _Parameter(_DECODER, _DECODER, (words, width))


def _parts(architecture: Architecture, labels: int | None) -> list[list[_Parameter]]:
    """The encoder, and then the parts that a model has either whole or not at all."""
    width = architecture.hidden_size
    parts = [_encoder(architecture), _linear(_POOLER, _POOLER, width, width), _token_predictor(architecture)]
    parts.append(_linear(_NEXT_SENTENCE, _NEXT_SENTENCE, width, 2))
    if labels is not None:
        parts.append(_linear("classifier", "classifier", width, labels))
    return [list(part) for part in parts]


def _plain_name(name: str) -> str:
    name = _PREFIX.sub("", layout.unwrapped(name))
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def library_of(tensors: Mapping[str, Stored]) -> Library | None:
    """The configs of the two libraries look alike, but they name this tensor differently."""
    names = set(map(_plain_name, tensors))
    if "embeddings.layer_norm.weight" in names:
        return Library.PADDLENLP
    return Library.TRANSFORMERS if "embeddings.LayerNorm.weight" in names else None


def _laid(tensor: Stored, name: str, *, transposed: bool) -> Stored:
    """The tensor without what it knew of its old file. Copies that are written under other names stay tied to it."""
    turned = layout.Route((name,), transposed=transposed).carry({name: tensor})
    return Stored(turned.dtype, turned.shape, turned.read, place=name)


def _same(first: Stored, second: Stored) -> bool:
    return same_bits(first.read(), second.read())


def _drop_copies(found: dict[str, Stored], config: Config, library: Library, path: Path) -> list[str]:
    """Keep one name for each tensor that the model shares. Returns the names of tensors that the model ignores."""
    tied, ignored = config.architecture.tie_word_embeddings, []
    bias = _PADDLE_BIAS if library is Library.PADDLENLP else _BIAS
    if library is Library.TRANSFORMERS and not tied and _DECODER_BIAS in found:
        found[bias] = found.pop(_DECODER_BIAS)  # an untied decoder reads only its own bias
    copies = {_DECODER_BIAS: bias, _PADDLE_DECODER: WORDS} | ({_DECODER: WORDS} if tied else {})
    for name, original in copies.items():
        if (copy := found.pop(name, None)) is None or _same(copy, found.setdefault(original, copy)):
            continue
        if name == _PADDLE_DECODER and config.architecture.model_type != "nezha":  # only older releases read it
            ignored.append(name)
        else:
            advice = (
                " If the decoder has weights of its own, set tie_word_embeddings to false." if name == _DECODER else ""
            )
            raise CheckpointError(f"{path}: {name} and {original} differ, but the model ties them.{advice}")
    return ignored


@dataclass(frozen=True)
class ModelWeights:
    tensors: Mapping[str, Stored]
    head: Head
    labels: int | None
    """The number of the classifier's outputs."""
    foreign: tuple[str, ...]
    """The tensors of other heads, which are not in `tensors`."""
    notes: tuple[str, ...]


def _head(tensors: Mapping[str, Stored], declared: Head | None) -> Head:
    """The tensors decide where they can: the config of a released model often names another class."""
    if CLASSIFIER in tensors and declared:
        return declared
    if _BIAS not in tensors:
        return Head.NONE
    pretraining = f"{_NEXT_SENTENCE}.weight" in tensors and declared is not Head.MASKED_LM
    return Head.PRETRAINING if pretraining else Head.MASKED_LM


def _taken(part: list[_Parameter], found: dict[str, Stored], library: Library, where: str) -> dict[str, Stored]:
    """Move the tensors of one part out of `found`."""
    if lacking := [each.name_in(library) for each in part if each.name_in(library) not in found]:
        raise CheckpointError(f"{where}: they lack {some(lacking)}.")
    taken = {}
    for each in part:
        tensor = found.pop(each.name_in(library))
        transposed = each.transposed and library is Library.PADDLENLP
        if tensor.shape != (shape := each.shape[::-1] if transposed else each.shape):
            shapes = f"{shape_text(tensor.shape)}, and not {shape_text(shape)}"
            raise CheckpointError(f"{where}: {each.name_in(library)} has the shape {shapes}.")
        if not tensor.dtype.startswith(("float16", "float32", "float64", "bfloat16")):
            raise CheckpointError(f"{where}: {each.name_in(library)} is quantized to {tensor.dtype}.")
        taken[each.name] = _laid(tensor, each.name, transposed=transposed)
    return taken


def read(saved: Mapping[str, Stored], config: Config, library: Library, path: Path) -> ModelWeights:
    """Every tensor of the file is kept, named in a note or in `foreign`, or follows from the others."""
    architecture, where = config.architecture, f"the weights in {path} do not fit {config.path.name}"
    found = {_plain_name(name): tensor for name, tensor in saved.items()}
    if len(found) < len(saved):
        raise CheckpointError(f"{path} holds the weights of more than one encoder. Save each in a folder of its own.")
    found = {name: tensor for name, tensor in found.items() if not _COMPUTED.fullmatch(name)}
    ignored = _drop_copies(found, config, library, path)
    labels = None
    if config.head in (Head.SEQUENCE, Head.TOKEN) and (classifier := found.get(CLASSIFIER)) and classifier.shape:
        labels = classifier.shape[-1 if library is Library.PADDLENLP else 0]

    encoder, *optional = _parts(architecture, labels)
    tensors = _taken(encoder, found, library, where)
    for part in optional:
        if all(each.name_in(library) in found for each in part):
            tensors |= _taken(part, found, library, where)
    for name in [name for name in found if name.startswith(tuple(_OUR_HEADS))]:
        tensors[name] = _laid(found.pop(name), name, transposed=name == _OUR_LINEAR and library is Library.PADDLENLP)
    unused_tables = (f"embeddings.{table}_embeddings.weight" for table in ("position", "task_type"))
    ignored += [name for name in unused_tables if found.pop(name, None)]
    if surplus := [name for name in found if name.startswith(_ENCODER_PARTS)]:
        raise CheckpointError(f"{where}: the encoder has no place for {some(surplus)}.")

    head, notes = _head(tensors, config.head), []
    if ignored:
        notes.append(f"left out, since the model does not use them: {some(ignored)}")
    if head is Head.NONE and config.head not in (None, Head.NONE):
        notes.append(f"the config names {config.class_name}, but the weights hold no such head")
    return ModelWeights(tensors, head, labels, tuple(found), tuple(notes))


def written(weights: ModelWeights, architecture: Architecture, library: Library) -> dict[str, Stored]:
    """The state dict that the library's class for this head has."""
    parameters = {each.name: each for part in _parts(architecture, weights.labels) for each in part}
    prefix = "" if weights.head is Head.NONE else f"{architecture.model_type}."
    tensors, linear = {}, {}
    for name, tensor in weights.tensors.items():
        parameter = parameters.get(name) or _Parameter(name, name, tensor.shape, name == _OUR_LINEAR)
        new = (prefix if name.startswith(_ENCODER_PARTS) else "") + parameter.name_in(library)
        tensors[new] = _laid(tensor, name, transposed=parameter.transposed and library is Library.PADDLENLP)
        linear[new] = parameter.transposed
    if bias := weights.tensors.get(_BIAS):
        if library is Library.PADDLENLP and architecture.model_type == "nezha":
            tensors[_PADDLE_DECODER] = weights.tensors[WORDS]
        elif library is Library.PADDLENLP:
            tensors |= {_DECODER: weights.tensors.get(_DECODER, weights.tensors[WORDS]), _DECODER_BIAS: bias}
        elif not architecture.tie_word_embeddings:
            tensors[_DECODER_BIAS] = dataclasses.replace(bias, place=_DECODER_BIAS)
    return translating.with_internal_names(tensors, linear) if library is Library.PADDLENLP else tensors


def remarks(weights: ModelWeights, architecture: Architecture, library: Library) -> Iterator[str]:
    """What a user of the converted model in `library` should know. Raises if its outputs would be wrong."""
    kind, pad = architecture.model_type, architecture.pad_token_id
    if kind == "ernie" and weights.tensors[WORDS].read()[pad : pad + 1].any():
        yield (
            f"PaddleNLP's ERNIE embeds the padding token {pad} as zeros, and transformers' by its row of the weights. "
            "The outputs differ at padded positions, and for a text that holds that token"
        )
    if library is Library.TRANSFORMERS:
        return
    if kind == "nezha" and _DECODER in weights.tensors:
        raise CheckpointError("tie_word_embeddings is false, but PaddleNLP's NeZha always ties its decoder.")
    expected = [_POOLER, _NEXT_SENTENCE] if kind == "nezha" and weights.head is Head.MASKED_LM else [_POOLER]
    if lacking := [name for name in expected if f"{name}.weight" not in weights.tensors]:
        yield f"the model has no {' and no '.join(lacking)}: PaddleNLP warns of that, and draws new weights there"
    for prefix, use in _OUR_HEADS.items():
        if any(name.startswith(prefix) for name in weights.tensors):
            yield f"{prefix}* is in the file, but PaddleNLP's class has no such layer. {use}"
