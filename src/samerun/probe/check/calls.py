"""Digest a call of a model, and tell the calls whose values nobody uses."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any

from samerun.callsite import direct_caller, is_users
from samerun.frameworks import hashing, nesting
from samerun.frameworks.protocols import Fingerprints
from samerun.record.steps import summarize

_TRACERS = (
    *("torch.jit", "torch.onnx", "torch.export", "torch._export", "torch.fx", "torch.utils.tensorboard"),
    *("torchinfo", "torchsummary", "thop", "paddle.jit", "paddle.hapi.model_summary", "paddle.hapi.dynamic_flops"),
)
_PLAIN = (str, bytes, int, float)


def digest_of_inputs(inputs: object, fingerprint: Fingerprints) -> str:
    return summarize(fingerprint.digests(nesting.find(inputs, fingerprint.is_tensor)))


def digest_of_outputs(outputs: object, fingerprint: Fingerprints) -> str | None:
    """None if they hold nothing that can be read."""
    if (tensors := nesting.find(outputs, fingerprint.is_tensor)) or outputs is None:
        return summarize(fingerprint.digests(tensors))

    # Such as a distribution, an array, or the tags that a decoder chose.
    def parts(value: Any) -> Iterable[Any] | None:
        if fingerprint.is_tensor(value) or isinstance(value, _PLAIN):
            return None
        value = getattr(value, "__dict__", value) if not isinstance(value, Mapping | list | tuple) else value
        return [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else nesting.items(value)

    leaves = list(nesting.leaves(outputs, parts))
    if tensors := list(filter(fingerprint.is_tensor, leaves)):
        return summarize(fingerprint.digests(tensors))
    values = [leaf.tolist() if type(leaf).__module__ == "numpy" else leaf for leaf in leaves]
    readable = [value for value in values if isinstance(value, (*_PLAIN, list))]
    return summarize([hashing.plain_digest(readable)]) if readable or not leaves else None


def is_dry_run() -> bool:
    """Whether the call that is returning only warms up, finds a shape, or is traced. Its input is often noise."""
    frame = direct_caller()
    if frame is not None and is_users(frame):
        return _is_building_model(frame) or _ignores_values(frame.f_code, frame.f_lasti)
    while frame is not None and not is_users(frame):
        if str(frame.f_globals.get("__name__")).startswith(_TRACERS):
            return True
        frame = frame.f_back
    return False


def _is_building_model(frame: FrameType) -> bool:
    """The constructor may have left the call to a method of its own."""
    callers = filter(None, (frame, frame.f_back))
    return any(each.f_code.co_name == "__init__" and hasattr(each.f_locals.get("self"), "forward") for each in callers)


@functools.cache
def _ignores_values(code: CodeType, offset: int) -> bool:
    """Whether the code drops what the call at `offset` returns, or takes only its shape."""
    following = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
    if following is None:
        return False
    if following.opname.startswith("STORE_"):
        return bool(following.argval == "_")
    return following.opname == "POP_TOP" or following.argval in ("shape", "size")
