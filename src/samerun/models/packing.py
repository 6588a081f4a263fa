"""Run an encoder on several short texts to a row, so that next to no time goes into padding.

Each text keeps its own positions and sees only itself, so the outputs are those of the padded batch.
"""

from __future__ import annotations

import contextlib
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_FROM_ZERO, _FROM_PADDING, _RELATIVE = ("bert", "electra", "ernie"), ("roberta", "xlm-roberta", "camembert"), ("nezha",)
"""The model types that can be packed, grouped by how they count positions.

Other types may mix tokens in ways that a mask does not stop.
"""
_UNUSUAL = ("is_decoder", "chunk_size_feed_forward")
_ROW_COUNTS_TRIED = 6
_ATTENTION_COST = 0.4
"""The cost of attention between two tokens of a row. The unit is a token's dense layers, divided by the model's width.
"""
_BEFORE_ATTENTION = 0.25
"""The share of the dense layers that makes queries, keys and values. The others can leave the gaps in a row out."""
_FULL = 0.97
"""If tokens fill more than this share of the rows, leaving the gaps out gains nothing."""


class _Layout(NamedTuple):
    rows: int
    width: int
    places: list[tuple[int, int]]
    """Each text's row and first column."""


def can_pack(config: Any) -> bool:
    known = config.model_type in (*_FROM_ZERO, *_FROM_PADDING, *_RELATIVE)
    return known and config.num_hidden_layers > 0 and not any(getattr(config, name, False) for name in _UNUSUAL)


def applies_to(model: Any) -> bool:
    """Whether the model can be packed now. Activation checkpointing would rerun its layers after our hooks are gone."""
    return can_pack(model.config) and not model.base_model.encoder.layer[-1].gradient_checkpointing


def _spread(lengths: Sequence[int], rows: int) -> _Layout:
    """Place the texts in rows: the longest text first, each into the emptiest row."""
    ends, places = [(0, row) for row in range(rows)], [(0, 0)] * len(lengths)
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        end, row = ends[0]
        heapq.heapreplace(ends, (end + lengths[text], row))
        places[text] = row, end
    return _Layout(rows, max(ends)[0], places)


def _cheapest(lengths: Sequence[int], per_place: float) -> _Layout:
    most = min(sum(lengths) // max(lengths) + 1, len(lengths))
    layouts = (_spread(lengths, rows) for rows in (len(lengths), *range(most, 0, -1)[:_ROW_COUNTS_TRIED]))
    return min(layouts, key=lambda each: each.rows * each.width * (per_place + _ATTENTION_COST * each.width))


class _Tokens(NamedTuple):
    """The tokens that are not padding, and where each lies in a flattened batch."""

    shape: Sequence[int]
    places: Tensor

    def taken(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.places)

    def put(self, values: Tensor) -> Tensor:
        """Put the values at the tokens' places, with zeros in between. On a CPU, `index_copy` is slower."""
        zeros = values.new_zeros([math.prod(self.shape), *values.shape[1:]])
        return zeros.index_add_(0, self.places, values).unflatten(0, self.shape)


def _packed(config: Any, inputs: Mapping[str, Tensor], padded: _Tokens, packed: _Tokens) -> dict[str, Tensor]:
    def moved(values: Tensor, filler: int) -> Tensor:
        return packed.put(values - filler) + filler

    ids, width = padded.taken(inputs["input_ids"]), padded.shape[1]
    types = padded.taken(inputs["token_type_ids"]) if "token_type_ids" in inputs else torch.zeros_like(ids)
    first_position = config.pad_token_id + 1 if config.model_type in _FROM_PADDING else 0
    owners = moved(padded.places // width, -1)
    seen = owners[:, :, None] == owners[:, None]
    return {
        "input_ids": moved(ids, config.pad_token_id or 0),
        "token_type_ids": packed.put(types),
        "position_ids": packed.put(padded.places % width) + first_position,
        "attention_mask": seen if config.model_type in _RELATIVE else ~seen[:, None] * (torch.finfo().min / 2),
    }


@contextlib.contextmanager
def _only_at(layer: Any, tokens: _Tokens, arrange: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """After its attention, a layer treats each token by itself. So it need not treat those that nobody reads."""
    with (
        layer.attention.output.register_forward_pre_hook(lambda _, inputs: tuple(map(tokens.taken, inputs))),
        layer.output.register_forward_hook(lambda _module, _inputs, states: arrange(states)),
    ):
        yield


def call(model: Any, inputs: Mapping[str, Tensor], *, first_only: bool = False, only_at: Tensor | None = None) -> Any:
    """As `model(**inputs)` for inputs that are padded on the right. The states at the padding are arbitrary.

    `first_only` says that the model's head reads nothing but each text's first token. With `only_at`, which needs
    `applies_to`, the head gets one row of the states at these places of the flattened batch.
    """
    if not applies_to(model):
        return model(**inputs)
    mask = inputs["attention_mask"]
    lengths = mask.sum(1).tolist()
    layout = _cheapest(lengths, model.config.hidden_size * (_BEFORE_ATTENTION if mask.is_cpu else 1))
    texts, columns = (numpy.arange(mask.shape[1]) < numpy.array(lengths)[:, None]).nonzero()

    def tokens(shape: Sequence[int], starts: NDArray[Any]) -> _Tokens:
        return _Tokens(shape, torch.from_numpy(starts[texts] + columns).to(mask.device))

    packed = padded = tokens(mask.shape, numpy.arange(len(mask)) * mask.shape[1])
    if layout.rows < len(mask):
        packed = tokens((layout.rows, layout.width), numpy.array(layout.places) @ (layout.width, 1))
        inputs = _packed(model.config, inputs, padded, packed)
    *others, last = model.base_model.encoder.layer
    with contextlib.ExitStack() as hooks:
        if mask.is_cpu and len(texts) < _FULL * math.prod(packed.shape):  # a GPU would only wait for more kernels
            for layer in others:
                hooks.enter_context(_only_at(layer, packed, packed.put))
        if first_only or only_at is not None:
            places = padded.put(packed.places)
            read = places[:, :1] if only_at is None else places.take(only_at)[None]
            hooks.enter_context(
                _only_at(last, _Tokens(packed.shape, read.flatten()), lambda states: states.unflatten(0, read.shape))
            )
        else:
            hooks.enter_context(_only_at(last, packed, padded.put))
        return model(**inputs)
