"""Neptune and SwanLab, whose runs have a mode that sends nothing. It overrules the mode that the script asks for."""

from __future__ import annotations

import os
import re
from typing import Any

from samerun.patching import Function, replace
from samerun.probe.uploads.web import only_reads, reply, returning

_SWANLAB_READS_BY_POST = re.compile(
    r"/(login/api_key|presigned/get|runs/shows)$"
    r"|/house/metrics/(summaries|media|f_media|histogram|scalar|\w+/(export|keys|value|availability))$"
)


def _neptune_mode(original: Function) -> Function:
    def init(container: Any, **kwargs: Any) -> None:
        modes = type(kwargs["mode"])
        if kwargs["mode"] in (modes.ASYNC, modes.SYNC):
            if getattr(container, "_with_id", None) or type(container).__name__ == "Project":
                kwargs["mode"] = modes.READ_ONLY
            else:  # unlike an offline run, this one can fetch what it has logged
                kwargs |= {"mode": modes.DEBUG, "project": "offline/project-placeholder"}
        original(container, **kwargs)

    return init


def _neptune_scale_mode(original: Function) -> Function:
    return lambda run, *args, **kwargs: original(run, *args, **kwargs | {"mode": "disabled"})


def _swanlab_mode(original: Function) -> Function:
    def init(*args: Any, **kwargs: Any) -> Any:
        mode = kwargs.get("mode") or os.environ.get("SWANLAB_MODE")
        return original(*args, **kwargs | {"mode": mode if mode in ("disabled", "local") else "offline"})

    return init


def _swanlab_reads(original: Function) -> Function:
    """For `swanlab.Api`, and for a run that is started without `swanlab.init`."""

    def send(session: Any, request: Any, **options: Any) -> Any:
        if only_reads(request) or _SWANLAB_READS_BY_POST.search(request.url):
            return original(session, request, **options)
        return reply(request, {})

    return send


PATCHES = {
    "neptune.metadata_containers.metadata_container": lambda module: replace(
        module.MetadataContainer, "__init__", _neptune_mode
    ),
    "neptune_scale.api.run": lambda module: replace(module.Run, "__init__", _neptune_scale_mode),
    "swanlab": lambda module: replace(module, "init", _swanlab_mode),
    "swanlab.sdk.cmd.sync": lambda module: replace(module, "sync", returning(None)),
    "swanlab.sdk.internal.pkg.client.session": lambda module: replace(module.SessionWithRetry, "send", _swanlab_reads),
}
