"""The wrappers of `align` that fit torch and Paddle alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from samerun.frameworks import nesting
from samerun.frameworks.porting import Observer
from samerun.patching import Function, Wrap, replace, replace_below


def before(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Call `action` with the arguments of each call of `owner.name`, in the classes below it too."""

    def announcing(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            action(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    (replace_below if isinstance(owner, type) else replace)(owner, name, announcing)


def differentiating(observer: Observer, is_tensor: Callable[[object], bool]) -> Wrap:
    def wrap(original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            return observer.backward(nesting.find(tensors, is_tensor), lambda: original(tensors, *args, **kwargs))

        return backward

    return wrap


def fetching(observer: Observer) -> Wrap:
    """For the `__next__` of a loader's private iterator: no public hook sees a batch handed over."""
    return lambda original: lambda iterator: observer.fetch(lambda: original(iterator))


def attending_without_dropout(dropped: Callable[[float], None]) -> Wrap:
    def wrap(original: Function) -> Function:
        def attend(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **more: Any
        ) -> Any:
            dropped(dropout_p if more.get("training", True) else 0.0)
            return original(query, key, value, attn_mask, 0.0, *args, **more)

        return attend

    return wrap


def recur_without_dropout(base: type, dropped: Callable[[float], None]) -> None:
    def recurring(module: Any, *_: Any, **__: Any) -> None:
        rate = vars(module).setdefault("_samerun_dropout", module.dropout)
        module.dropout = 0.0
        if module.training and module.num_layers > 1:
            dropped(rate)

    before(base, "forward", recurring)


def shuffling(permutation: Callable[[int], list[int]], unless: Callable[[Any], object] = lambda _: False) -> Wrap:
    """For the `__iter__` of a random sampler, where it yields each sample once."""

    def wrap(original: Function) -> Function:
        def iterate(sampler: Any) -> Iterator[int]:
            size = len(sampler.data_source)
            whole = not sampler.replacement and not unless(sampler) and sampler.num_samples == size
            yield from permutation(size) if whole else original(sampler)

        return iterate

    return wrap
