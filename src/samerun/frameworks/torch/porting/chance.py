"""Take dropout and the loaders' shuffling out of a torch script."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samerun.frameworks import port_hooks
from samerun.patching import Function, replace, replace_for_user

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def neutralise(dropped: Callable[[float], None], permutation: Callable[[int], list[int]]) -> None:
    def without(_original: Function) -> Function:
        def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, **kwargs: Any) -> Any:
            if kwargs.get("train", training):
                dropped(p)
            return input

        return dropout

    for name in _DROPOUTS:
        replace(torch.nn.functional, name, without)
    replace_for_user(torch, "dropout", without)
    replace(torch.nn.functional, "scaled_dot_product_attention", port_hooks.attending_without_dropout(dropped))
    port_hooks.recur_without_dropout(torch.nn.RNNBase, dropped)
    replace(torch.utils.data.RandomSampler, "__iter__", port_hooks.shuffling(permutation))
