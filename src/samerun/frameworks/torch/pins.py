"""Control torch's own sources of variation."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from samerun.frameworks.protocols import Filler, GlobalGenerator
from samerun.frameworks.torch import generators, hooks
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import digests
from samerun.frameworks.torch.ops import Mode, deterministic
from samerun.patching import Function, Wrap, replace, replace_for_user, replace_slot, set_on_builtin

_NO_DETERMINISTIC_FORM = re.compile(r"(.+?) (does not have a deterministic implementation|defaults to a non-determ)")


class _GlobalGenerator:
    def __init__(self) -> None:
        self._our_seeds: set[int] = set()
        self._manual_seed = torch.manual_seed

    def seed(self, seed: int) -> None:
        self._our_seeds.add(seed)
        self._manual_seed(seed)

    def unseeded(self) -> bool:
        return torch.initial_seed() in self._our_seeds

    def position(self) -> object:
        # A sum, so that starting CUDA is not taken for a draw.
        return digests([torch.default_generator.get_state()]), sum(each.get_offset() for each in generators.on_gpus())


def generator() -> GlobalGenerator:
    return _GlobalGenerator()


def pin_entropy(fresh_seed: Callable[[str], int]) -> None:
    def seed(generator: Any) -> int:
        value = fresh_seed("torch.seed()" if generator is torch.default_generator else "torch.Generator.seed()")
        generator.manual_seed(value)
        return value

    set_on_builtin(torch.Generator, "seed", seed)


def _is_size(args: tuple[Any, ...]) -> bool:
    """`Tensor(2, 3)` allocates, and `Tensor([2, 3])` copies."""
    return bool(args) and all(isinstance(arg, torch.Size) or _is_integer(arg) for arg in args)


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def fill_empty(value: Filler) -> None:
    def fill(tensor: Any, *, through_library: bool = False) -> None:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_meta:
            return
        if (filler := value(tensor.numel() * tensor.element_size(), through_library=through_library)) is not None:
            tensor.detach().fill_(filler if tensor.is_floating_point() or tensor.is_complex() else bool(filler))

    def filling(allocates: Callable[[tuple[Any, ...]], bool]) -> Wrap:
        def wrap(original: Function) -> Function:
            @uncompiled
            def allocate(*args: Any, **kwargs: Any) -> Any:
                tensor = original(*args, **kwargs)
                if not torch.compiler.is_compiling() and allocates(args[1:]):
                    eagerly(fill, tensor)
                return tensor

            return allocate

        return wrap

    @uncompiled
    def initialize(tensor: Any, *args: Any, **_: Any) -> None:
        if not torch.compiler.is_compiling() and _is_size(args):
            eagerly(fill, tensor)

    def emptying(original: Function) -> Function:
        def to_empty(module: Any, *args: Any, **kwargs: Any) -> Any:
            original(module, *args, **kwargs)
            recurse = kwargs.get("recurse", True)
            for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
                fill(tensor.detach(), through_library=True)  # `skip_init` comes this way
            return module

        return to_empty

    replace(torch.nn.Module, "to_empty", emptying)
    for name in ("empty", "empty_like", "empty_strided"):
        replace_for_user(torch, name, filling(lambda _: True))
    replace(torch.Tensor, "new_empty", filling(lambda _: True))
    replace(torch.Tensor, "new", filling(_is_size))
    torch.Tensor.__init__ = initialize
    # `torch.FloatTensor` and its kin must stay the same objects, for `Tensor.type` and `isinstance`.
    replace_slot(type(torch.FloatTensor), "__call__", filling(_is_size))


def order_loaders(keep_order: Callable[[str], bool]) -> None:
    def building(original: Function) -> Function:
        def build(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            unordered = not getattr(loader, "in_order", True) and loader.num_workers > 0
            if unordered and keep_order("DataLoader(in_order=False)"):
                loader.in_order = True

        return build

    replace(torch.utils.data.DataLoader, "__init__", building)


class _StrictAttention(Mode):
    """Attention kernels have a deterministic backward pass, and use it only where the switch is not `warn_only`."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # cuDNN's has no such pass, and a strict switch would only silence its warning.
        if "attention_backward" not in (name := str(op)) or "cudnn" in name:
            return op(*args, **(kwargs or {}))
        with deterministic(strict=True):
            return op(*args, **(kwargs or {}))


def switch_to_deterministic(cannot: Callable[[str], None], *, one_thread: bool) -> None:
    def switch() -> None:
        # `warn_only`, so that an op without a deterministic form is reported and does not end the training.
        if not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch._C._set_cudnn_deterministic(True)  # the public attributes raise once a library has frozen them
        torch._C._set_cudnn_benchmark(False)

    @uncompiled
    def with_strict_attention(backward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.cuda.is_initialized():
            return backward(*args, **kwargs)
        with _StrictAttention():
            return backward(*args, **kwargs)

    def reporting(original: Function) -> Function:
        def show(message: Any, *args: Any, **kwargs: Any) -> None:
            if found := _NO_DETERMINISTIC_FORM.match(str(message)):
                cannot(found[1])
            original(message, *args, **kwargs)

        return show

    hooks.for_pins.before_call = switch  # scripts and trainers set `cudnn.benchmark` long after the import
    hooks.for_pins.run_backward = with_strict_attention
    replace(warnings, "showwarning", reporting)
    switch()
    # `warn_only` lets torch choose cuDNN's attention. Only once: a script that insists on it would be left no kernel.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if one_thread:
        torch.set_num_threads(1)
        replace(torch, "set_num_threads", lambda _: lambda _count: None)
