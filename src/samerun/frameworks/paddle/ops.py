"""Wrap single Paddle ops. For want of a dispatch hook, this wraps the private bindings behind the public functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType

import paddle

from samerun.patching import Function

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "matmul")
_TENSOR_METHODS = {
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem_",
    **{f"__{side}{name}__": name for name in _OPERATORS for side in ("", "r")},
}
OPAQUE_PREFIXES = (
    "empty", "run_program", "share_", "c_", "mp_", "all_", "barrier", "send_v2", "recv", "partial_", "global_",
    "reduce_scatter", "p_send", "p_recv",
)  # fmt: skip
"""No command follows these: they are uninitialised by design, whole programs, or collectives."""
UNTRACED_PREFIXES = (*OPAQUE_PREFIXES, "broadcast", "sync_")
"""A command that replays ops also leaves out those that may wait for the other ranks."""


def wrap_bindings(
    wrap: Callable[[str, Function], Function | None], more_methods: dict[str, str]
) -> list[tuple[object, str, Function]]:
    """Replace each op by `wrap(name, op)`, unless that is None. Returns each owner and name, with what it held."""
    replaced: list[tuple[object, str, Function]] = []
    wrappers: dict[int, Function] = {}
    for bindings in (paddle._C_ops, paddle._legacy_C_ops):
        for name, value in vars(bindings).items():
            if isinstance(value, BuiltinFunctionType) and (wrapper := wrap(name, value)):
                wrappers[id(value)] = wrapper
    # Some public functions are the bindings themselves, imported under other names.
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "paddle" and "libpaddle" not in module_name:
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in wrappers:
                    setattr(module, name, wrappers[id(value)])
                    replaced.append((module, name, value))
    for method, name in (_TENSOR_METHODS | more_methods).items():
        value = vars(paddle.Tensor).get(method)
        if isinstance(value, MethodDescriptorType | WrapperDescriptorType) and (wrapper := wrap(name, value)):
            setattr(paddle.Tensor, method, wrapper)
            replaced.append((paddle.Tensor, method, value))
    return replaced
