"""Who reads a tensor's values, for the hooks of both frameworks."""

from __future__ import annotations

from samerun.callsite import direct_caller, is_users
from samerun.frameworks.protocols import Reader

_PICKLERS = ("pickle", "joblib", "dill", "cloudpickle")
_SAVERS = ("paddle.framework.io",)


def reader_of(method: str) -> Reader | None:
    """Called from the hook of that method. None for a read that says nothing about the script's results."""
    caller = direct_caller()
    module = "" if caller is None else str(caller.f_globals.get("__name__"))
    if method == "__reduce_ex__":
        return Reader.PICKLE if is_users(caller) or module.partition(".")[0] in _PICKLERS else None
    if is_users(caller) or (method == "__array__" and not module.startswith(_SAVERS)):
        return Reader.SCRIPT
    return Reader.LIBRARY if method in ("numpy", "tolist") else None
