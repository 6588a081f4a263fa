"""Dropout for transformers models on a CPU, where torch's sampler takes a tenth of a step."""

from __future__ import annotations

from typing import Any

import numpy
import torch
import transformers
from torch import Tensor, nn

_LEVELS = 1 << 16
_ATTENTION = "samerun"


def dropout(values: Tensor, p: float) -> Tensor:
    """Spends 16 random bits on each value. They derive from one draw of torch's generator, so its seed decides all."""
    dropped = round(p * _LEVELS)
    if not values.is_cpu or not 0 < dropped < _LEVELS:
        return nn.functional.dropout(values, p)
    words = numpy.random.SFC64(int(torch.randint(2**62, ()))).random_raw(values.numel() // 4 + 1)
    kept = words.view(numpy.uint16)[: values.numel()] >= dropped
    scales = numpy.multiply(kept, numpy.float32(_LEVELS / (_LEVELS - dropped)), dtype=numpy.float32)
    return (values * torch.from_numpy(scales).view(values.shape)).to(values.dtype)


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training and self.p else values


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """With dropout, torch has no fused attention for a CPU, so nothing is lost by spelling it out."""
    rate, scaling = options.get("dropout"), options.get("scaling") or query.shape[-1] ** -0.5
    plain = query.shape == key.shape and not getattr(module, "is_causal", False) and "position_bias" not in options
    if not (rate and query.is_cpu and plain):
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    scores = (query * scaling) @ key.mT
    if mask is not None:
        scores += ~mask * (torch.finfo(scores.dtype).min / 2) if mask.dtype is torch.bool else mask
    return (dropout(scores.softmax(-1), rate) @ value).transpose(1, 2).contiguous(), None


def speed_up(model: Any) -> Any:
    """Give the model the faster dropout, in place.

    What the model computes in evaluation, and what it saves, stay as they are.
    """
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(child.p).train(child.training))
    # transformers has no public way to read the kind of attention in use.
    if model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)
    return model
