"""Take dropout and the loaders' shuffling out of a Paddle script."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import paddle

from samerun.frameworks import port_hooks
from samerun.patching import Function, replace


def neutralise(dropped: Callable[[float], None], permutation: Callable[[int], list[int]]) -> None:
    def without(original: Function) -> Function:
        signature = inspect.signature(original)

        def dropout(*args: Any, **kwargs: Any) -> Any:
            if "input" in kwargs:
                kwargs["x"] = kwargs.pop("input")
            given = signature.bind(*args, **kwargs).arguments
            if not given.get("training", True):
                return original(*args, **kwargs)
            dropped(rate := float(given.get("p", 0.5)))
            # That mode does not scale up what it keeps, so on average it shrinks its input.
            return given["x"] * (1 - rate) if given.get("mode") == "downscale_in_infer" else given["x"]

        return dropout

    functional = paddle.nn.functional
    for module in (functional, functional.common):
        for name in ("dropout", "alpha_dropout", "feature_alpha_dropout"):
            replace(module, name, without)
    replace(functional, "scaled_dot_product_attention", port_hooks.attending_without_dropout(dropped))
    port_hooks.recur_without_dropout(paddle.nn.LSTM.__base__, dropped)
    # Paddle's `generator` is one of indices, which the script has chosen.
    replace(paddle.io.RandomSampler, "__iter__", port_hooks.shuffling(permutation, lambda sampler: sampler.generator))
