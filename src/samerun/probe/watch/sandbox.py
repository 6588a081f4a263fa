"""Run the script's own Python code once more, so that the script cannot tell.

`SavedState` saves what that code can reach. A call whose effect could not be undone, such as a write to a file, raises
`NoReplay` before it happens. `ReplayAdapter.replaying` does the same for tensors.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from samerun.callsite import user_file
from samerun.frameworks.protocols import Framework
from samerun.frameworks.watch_replay import RELAY_NAME, NoReplay
from samerun.probe.watch.isolation import silenced
from samerun.probe.watch.saved_state import VARYING_MODULES, SavedState

_COMPUTING = {
    "numpy", "scipy", "einops", "opt_einsum", "triton", "flash_attn", "xformers", "liger_kernel", "sympy", "mpmath",
    "optree", "xxhash",
}  # fmt: skip
_DECORATING = {"accelerate", "kernels", "decorator", "wrapt", "packaging", "typing_extensions"}
"""With the framework and the packages of the modules' classes, these are the libraries whose code may run."""
_WITH_SIDE_EFFECTS = (
    "asyncio", "concurrent", "multiprocessing", "queue", "socket", "subprocess", "torch.utils.data",
    "torch.utils.tensorboard", "torch.serialization", "paddle.io", "paddle.distributed",
)  # fmt: skip
"""Their code may never run. Paddle's collectives are no ops, and its `recompute` would add to the gradients."""
_HARMLESS_NATIVE = {
    "builtins", "math", "cmath", "itertools", "functools", "collections", "re", "sys", "random", "_random", "_abc",
    "_collections", "_contextvars", "_ctypes", "_functools", "_operator", "_sre", "_warnings", "_weakref", "_struct",
    "time", "datetime",
}  # fmt: skip
_NATIVE_WITH_SIDE_EFFECTS = {"input", "tofile", "send", "settrace", "setprofile"}
_TRAINING = {"backward", "step", "save"}
"""The hooks on these functions of a framework are entered before any harm is done."""
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook"}
"""A hook that is put on a weight would stay."""


class _Owner(Enum):
    """Whose code a frame runs."""

    USER = auto()
    MODEL_LIBRARY = auto()
    TRUSTED = auto()
    """The framework, samerun and the libraries that only compute. What they do for themselves is not looked at."""
    AS_ITS_CALLER = auto()
    """The standard library and numpy, which are judged by their caller."""
    UNKNOWN = auto()


def _native_module(function: Any) -> str:
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType):
        return str(function.__module__ or getattr(owner, "__name__", "builtins"))
    bases = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    defining = (base for base in bases if not isinstance(vars(base).get(function.__name__), FunctionType | None))
    return str(next(defining, function).__module__)


class Sandbox:
    def __init__(self, framework: Framework, saved: SavedState) -> None:
        self.refusal: NoReplay | None = None
        """Why the replay was stopped. It is kept here, since native code may turn the exception into another."""
        self._framework, self._saved = framework, saved
        self._owners: dict[CodeType, _Owner] = {}

    def _owner(self, frame: FrameType) -> _Owner:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if code.co_name == RELAY_NAME:
            return _Owner.TRUSTED
        if user_file(code.co_filename):
            return _Owner.USER
        if f"{module}.".startswith(tuple(f"{each}." for each in _WITH_SIDE_EFFECTS)):
            return _Owner.UNKNOWN
        if code.co_name in _HOOKING:
            return _Owner.UNKNOWN
        if package == "samerun":
            return _Owner.UNKNOWN if module.endswith(".hooks") and code.co_name in _TRAINING else _Owner.TRUSTED
        if package in sys.stdlib_module_names or package == "numpy" or code.co_filename.startswith("<"):
            return _Owner.AS_ITS_CALLER
        if package in (self._framework.name, *_COMPUTING, *_DECORATING):
            return _Owner.TRUSTED
        return _Owner.MODEL_LIBRARY if package in self._saved.libraries else _Owner.UNKNOWN

    def _is_called_by_model(self, frame: FrameType | None) -> bool:
        while frame is not None and self._owners.get(frame.f_code) is _Owner.AS_ITS_CALLER:
            frame = frame.f_back
        return frame is not None and self._owners.get(frame.f_code) in (_Owner.USER, _Owner.MODEL_LIBRARY)

    def _judge(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code not in self._owners:
            owner = self._owners[frame.f_code] = self._owner(frame)
            if owner is _Owner.UNKNOWN:
                raise NoReplay(f"the step calls {frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
            if owner in (_Owner.USER, _Owner.MODEL_LIBRARY):
                self._saved.enter(frame, is_users=owner is _Owner.USER)
        elif event == "c_call" and self._is_called_by_model(frame):
            package = _native_module(function).partition(".")[0]
            if package in VARYING_MODULES:
                self._saved.read_outside = True
            is_known = package in _HARMLESS_NATIVE or package in (self._framework.name, *_COMPUTING)
            if not is_known or function.__name__ in _NATIVE_WITH_SIDE_EFFECTS:
                raise NoReplay(f"the step calls {function.__qualname__}")

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            self._judge(frame, event, function)
        except NoReplay as refusal:
            self.refusal = refusal
            raise
        except Exception as error:  # the script's code must not catch it and go on, since Python now stops calling here
            self.refusal = NoReplay(f"the step reaches an object that cannot be read: {type(error).__name__}")
            raise self.refusal from error

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Around each call of the script's code."""
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(None)
        if self.refusal is not None:
            raise self.refusal

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Nothing is printed within, and all that was saved is put back at the end."""
        if sys.getprofile() is not None:
            raise NoReplay("a profiler is running")
        with silenced():
            try:
                yield
            finally:
                self._saved.put_back()
