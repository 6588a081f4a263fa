"""Keep what the user needs to look into a fault: the batch, the weights, and the stack of a process that dies."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samerun import frameworks
from samerun.callsite import Site, user_file
from samerun.frameworks import nesting
from samerun.frameworks.protocols import Framework, Tensor
from samerun.probe.core import lineage
from samerun.probe.core.lines import names_by_line
from samerun.record import FORMAT, drafts
from samerun.record.watch import STACK_FILES


class Crash(NamedTuple):
    tensors: dict[str, Tensor]
    names_nan: bool
    site: Site | None


def keep_stack(folder: Path) -> None:
    """Call it after the framework's import: Paddle's own handler would replace this one, and is now called by it."""
    if not faulthandler.is_enabled():
        path = folder / STACK_FILES.replace("*", lineage.role(None))
        faulthandler.enable(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), all_threads=False)


def last_crash(is_tensor: Callable[[object], bool]) -> Crash | None:
    """The exception that is ending the script, with the tensors that the failing line had passed to a library."""
    if not isinstance(error := getattr(sys, "last_value", None), Exception):
        return None
    site = None
    held: dict[str, Tensor] = {}
    for frame, line in traceback.walk_tb(error.__traceback__):
        if file := user_file(frame.f_code.co_filename):
            site, names = Site(file, line), names_by_line(frame.f_code).get(line, ())
            held = {name: value for name in names if is_tensor(value := frame.f_locals.get(name))}
        else:
            held |= {name: value for name, value in frame.f_locals.items() if is_tensor(value)}
    return Crash(held, bool(re.search(r"\bnan\b", str(error), re.IGNORECASE)), site)


def name_batch(calls: Sequence[Any], is_tensor: Callable[[object], bool]) -> dict[str, Tensor]:
    """Name the tensors of a step's module calls. Each call is a pair of arguments and keyword arguments."""
    named: dict[str, Tensor] = {}
    seen: set[int] = set()
    for number, (args, kwargs) in enumerate(calls):
        parts = {f"input{at}": value for at, value in enumerate(args)} | dict(kwargs)
        for key in [key for key, value in parts.items() if isinstance(value, Mapping)]:
            parts |= {f"{key}.{inner}": value for inner, value in parts.pop(key).items()}
        for key, value in parts.items():
            tensors = [tensor for tensor in nesting.find(value, is_tensor) if id(tensor) not in seen]
            seen.update(map(id, tensors))
            name = f"call{number}.{key}" if number else key
            for at, tensor in enumerate(tensors):
                named[f"{name}.{at}" if len(tensors) > 1 else name] = tensor
    return named


def arrays(framework: Framework, named: Mapping[str, Tensor]) -> dict[str, Any]:
    tensors, copies = frameworks.backend(framework.name).tensors, {}
    for name, tensor in named.items():
        with contextlib.suppress(Exception):  # sparse, sharded or not yet initialised
            if (array := tensors.to_numpy(tensor)).size:  # ZeRO empties the parameters that it shards
                copies[name] = array.copy(order="C")
    return copies


def save(framework: Framework, named: Mapping[str, Tensor], path: Path) -> None:
    write(arrays(framework, named), path)


def write(copies: dict[str, Any], path: Path) -> None:
    """The first process to come writes the file. Failing to is no reason to disturb the training."""
    from safetensors.numpy import save_file

    if not copies or path.exists():
        return
    with contextlib.suppress(Exception), drafts.replacing(path) as draft:
        save_file(copies, draft, {"samerun_format": str(FORMAT)})
