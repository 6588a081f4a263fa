"""Digest a call of a model, and tell the calls whose values nobody uses."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any

import xxhash

from samerun.callsite import direct_caller, is_users
from samerun.frameworks import hashing, nesting
from samerun.frameworks.protocols import Fingerprints, State
from samerun.probe.core.models import Models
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

    def parts(value: Any) -> Iterable[Any] | None:
        if fingerprint.is_tensor(value) or isinstance(value, _PLAIN):
            return None
        if opens_objects and not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", value)
        return [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else nesting.items(value)

    tensors = nesting.find(outputs, fingerprint.is_tensor)
    opens_objects = not tensors  # such as a distribution; beside tensors, an object is a cache or a config
    leaves = list(nesting.leaves(outputs, parts))
    tensors = tensors or list(filter(fingerprint.is_tensor, leaves))
    # Whole numbers may be the tags that a decoder chose. Beside tensors, a float or a text may be a timing or an id.
    values = [leaf.tolist() if type(leaf).__module__ == "numpy" else leaf for leaf in leaves]
    readable = [value for value in values if isinstance(value, (int, list) if tensors else (*_PLAIN, list))]
    if not (tensors or readable) and any(leaf is not None for leaf in leaves):
        return None
    return summarize([*fingerprint.digests(tensors), hashing.plain_digest(readable)])


def digest_of_arrays(arrays: Mapping[str, Any]) -> str:
    """An engine may also take and give lists, dicts of probabilities, and arrays of strings."""

    def digest(value: Any) -> int:
        if type(value).__module__ != "numpy":
            return hashing.plain_digest(value if isinstance(value, _PLAIN) else None)
        if value.dtype.hasobject:
            return hashing.plain_digest(value.tolist())
        return xxhash.xxh3_64_intdigest(value.tobytes(), hashing.describe(value.dtype, value.shape))

    return summarize(
        [digest(leaf) for leaf in nesting.leaves([arrays[name] for name in sorted(arrays)], nesting.items)]
    )


def public_names(paths: Iterable[str], models: Models, state: State) -> list[str]:
    """Names for saved tensors that a record may hold. A script's dict may have its users or texts for keys."""
    known = {"weight", "bias", "exp_avg", "exp_avg_sq"}
    for module in models.modules():
        known.update(name for table in state.contents(module)[1:] for name, _ in table.items())
    return [
        path if path.rpartition(".")[2] in known and re.fullmatch(r"[\w.]+", path, re.ASCII) else f"tensor {index}"
        for index, path in enumerate(paths)
    ]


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
