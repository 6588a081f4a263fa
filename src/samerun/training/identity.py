"""Describe the settings, data, model and environment that decide a run's results, and list changes at a resume."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy
import xxhash

from samerun import __version__
from samerun.frameworks.backend import Backend
from samerun.frameworks.protocols import Tensor
from samerun.record import host
from samerun.training.feed import Feed
from samerun.training.job import Samples
from samerun.training.replica import type_name

_PROBED_SAMPLES = 64
_DEEPEST = 8
_LIBRARIES = ("numpy", "transformers", "tokenizers")
_HARMLESS = ("cores", "git commit", "uncommitted edits")
_CHANGES_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Facts:
    settings: dict[str, Any]
    """A resume is refused if any of these settings has changed."""
    environment: dict[str, str]
    processes: int


def _fields(value: Any) -> Mapping[str, Any]:
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def _absorb(digest: xxhash.xxh3_64, value: Any, backend: Backend, depth: int = _DEEPEST) -> None:
    """Add a value's content to the digest. An object's repr is not used, since it may hold a memory address."""
    if backend.framework.fingerprint.is_tensor(value):
        value = backend.framework.fingerprint.digests([value])[0]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value)):
        value = os.path.basename(value)  # data may move to another folder
    if isinstance(value, str | bytes | int | float | None):
        digest.update(ascii(value).encode())
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = numpy.asarray(value)
        if array.dtype.hasobject:
            _absorb(digest, array.tolist(), backend, depth)
        else:
            digest.update(numpy.require(array, requirements="C").reshape(-1).view(numpy.uint8).data)
    elif depth > 0 and isinstance(value, Mapping):
        _absorb(digest, sorted(value.items(), key=lambda item: str(item[0])), backend, depth)
    elif depth > 0 and isinstance(value, list | tuple):
        for part in value:
            _absorb(digest, part, backend, depth - 1)
    elif depth >= _DEEPEST - 2:
        # Hash a sample object's fields. The lower depth leaves out objects that it refers to, such as its data set.
        _absorb(digest, _fields(value), backend, _DEEPEST - 3)
    digest.update(b";")


def _columns(data: Samples, backend: Backend) -> list[Any]:
    """The lists, arrays and tensors that the data set holds in memory and that have one entry per sample."""

    def is_column(value: Any) -> bool:
        is_array = isinstance(value, numpy.ndarray) or backend.framework.fingerprint.is_tensor(value)
        in_memory = isinstance(value, list | tuple) or (is_array and len(value.shape) > 0)
        return in_memory and not isinstance(value, numpy.memmap) and len(value) == len(data)

    if is_column(data):
        return [data]
    fields = list(_fields(data).values())
    inner = [list(each.values()) if isinstance(each, Mapping) else each for each in fields if not is_column(each)]
    return list(filter(is_column, fields + [part for each in inner if isinstance(each, list | tuple) for part in each]))


def of_data(data: Samples, feed: Feed) -> str:
    """Describe a data set by its length and a digest.

    The digest covers the data set's `fingerprint` attribute, if it has one. Otherwise the digest covers the columns
    that are in memory, and some evenly spaced samples.
    """
    digest = xxhash.xxh3_64()
    if isinstance(declared := getattr(data, "fingerprint", None), str):
        digest.update(declared.encode())
    else:
        for column in _columns(data, feed.backend):
            _absorb(digest, column, feed.backend)
        for index in numpy.unique(numpy.linspace(0, len(data) - 1, _PROBED_SAMPLES).astype(int)):
            feed.seed(0)
            _absorb(digest, data[int(index)], feed.backend)
    return f"{len(data):,} samples, digest {digest.hexdigest()}"


def of_model(weights: Mapping[str, Tensor], trainable: Mapping[str, Tensor]) -> str:
    layout = [(name, list(t.shape), type_name(t), name in trainable) for name, t in sorted(weights.items())]
    values = sum(int(numpy.prod(tensor.shape)) for tensor in trainable.values())
    digest = xxhash.xxh32_hexdigest(json.dumps(layout).encode())
    return f"{values:,} trainable values, digest of names, shapes and types {digest}"


def environment(backend: Backend) -> dict[str, str]:
    """The library versions and the kind of processor. Results are only sure to repeat while these stay the same."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "samerun": __version__,
        "Python": sys.version.split()[0],
        **{name: str(version) for name, version in versions.items() if version},
        **backend.framework.state.environment(),
        **{name: fact for name, fact in host.facts().items() if name not in _HARMLESS},
    }


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into dotted keys. Values pass through JSON, so that they compare equal to stored ones."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = json.loads(json.dumps(value, default=str))
    return flat


def with_our_defaults(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings (`theirs`), with this run's value for each architecture key that only one side has.

    Releases of transformers add and drop keys of a model's config. That must not count as a change by the user.
    """
    one_sided = (name for name in theirs.keys() ^ ours.keys() if name.startswith("architecture."))
    return {**theirs, **{name: ours.get(name) for name in one_sided}}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """One indented line per difference; empty if there is none."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    lines = [f"\n  {name}: was {before.get(name, 'not set')}, is now {now.get(name, 'not set')}" for name in names]
    more = f"\n  and {len(lines) - _CHANGES_SHOWN} more" if len(lines) > _CHANGES_SHOWN else ""
    return "".join(lines[:_CHANGES_SHOWN]) + more
