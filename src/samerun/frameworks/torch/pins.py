"""Control torch's own sources of variation."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from samerun.frameworks.protocols import Filler, GlobalGenerator
from samerun.frameworks.torch import generators, hooks
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import digests
from samerun.frameworks.torch.ops import deterministic
from samerun.patching import Function, Wrap, before, override, replace, replace_for_user, replace_slot, set_on_builtin

_NO_DETERMINISTIC_FORM = re.compile(r"(.+?) (does not have a deterministic implementation|defaults to a non-determ)")
_ATTENTION_BACKWARD = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)
"""Not cuDNN's, which has no deterministic form. A strict switch would only silence its warning."""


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
        states = [each.get_state() for each in (torch.default_generator, *generators.of_mps())]
        # A sum, so that starting CUDA is not taken for a draw.
        return digests(states), sum(each.get_offset() for each in generators.of_cuda())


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


@functools.cache  # the kernels last as long as their library does
def _make_attention_strict() -> Any:
    """Attention kernels have a deterministic backward pass, and use it only where the switch is not `warn_only`.

    So each gets a wrapper in the dispatcher, which compiled code passes too, and no other op is slowed. The wrapper
    sits at the last key before the device's kernel. Only a private function names the keys after that one.
    """
    key, lock = torch._C.DispatchKey.BackendSelect, threading.RLock()
    later_keys = torch._C._dispatch_keyset_full_after(key)

    @uncompiled
    def strictly(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return eagerly(run, op, keys, args, kwargs)

    def run(op: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Each GPU has an autograd thread, and all share the one switch. One of these ops may call another.
        with lock, deterministic(strict=True):
            return op.redispatch(keys & later_keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for name in _ATTENTION_BACKWARD:
        wrapper = functools.partial(strictly, getattr(torch.ops.aten, name).default)
        library.impl(name, wrapper, key.name, with_keyset=True)
    return library


class _WarningListener:
    """Takes the place of a pattern in a warning filter. It hears each warning's text, and matches none."""

    pattern = "(?!)"
    """scikit-learn sends the filters to its workers, and rebuilds each from its pattern."""

    def __init__(self, hear: Callable[[str], None]) -> None:
        self.match = hear

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


def _hear_warnings(hear: Callable[[str], None]) -> None:
    """Also those that the script ignores, records or logs. What becomes of each is left to the script's filters."""
    entry = ("default", _WarningListener(hear), UserWarning, None, 0)

    def come_first() -> None:
        filters: Any = warnings.filters
        filters[:] = [entry, *(each for each in filters if each is not entry)]

    # Every change to the filters ends in one of these private calls; in the second from Python 3.14. A script may have
    # imported the public functions by name before now.
    for name in ("_filters_mutated", "_filters_mutated_lock_held"):
        before(warnings, name, come_first)
    come_first()


def switch_to_deterministic(cannot: Callable[[str], None], *, one_thread: bool) -> None:
    def switch() -> None:
        # `warn_only`, so that an op without a deterministic form is reported and does not end the training.
        if not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch._C._set_cudnn_deterministic(True)  # the public attributes raise once a library has frozen them
        torch._C._set_cudnn_benchmark(False)

    def hear(warning: str) -> None:
        if found := _NO_DETERMINISTIC_FORM.match(warning):
            cannot(found[1])

    hooks.for_pins.before_call = switch  # scripts and trainers set `cudnn.benchmark` long after the import
    if torch.__version__ >= (2, 4):  # before that, attention warns, and is reported as not pinned
        _make_attention_strict()
    _hear_warnings(hear)
    switch()
    # `warn_only` lets torch choose cuDNN's attention. Only once: a script that insists on it would be left no kernel.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if one_thread:
        torch.set_num_threads(1)
        replace(torch, "set_num_threads", lambda _: lambda _count: None)
