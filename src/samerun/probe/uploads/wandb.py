"""Weights & Biases. Runs are offline, and its public API only reads.

A native service process does all of the sending, so the messages to that process are what is checked.
"""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from samerun.patching import Function, replace
from samerun.probe.uploads.web import returning

_READS = {
    "auth_request",
    "download_file_request",
    "features_request",
    "read_run_console_logs_request",
    "read_run_history_request",
}
_MUTATION = re.compile(r"^\s*mutation\b[^{]*\{\s*(\w+)", re.MULTILINE)


def _offline(original: Function) -> Function:
    def init(*args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("settings")
        in_settings = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
        modes = (kwargs.get("mode"), in_settings, os.environ.get("WANDB_MODE"))
        return original(*args, **kwargs | {"mode": "disabled" if "disabled" in modes else "offline"})

    return init


def _keeping_key(original: Function) -> Function:
    """Offline, `login` drops the key, which downloads need."""

    def login(*args: Any, **kwargs: Any) -> Any:
        import inspect

        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for name, variable in (("key", "WANDB_API_KEY"), ("host", "WANDB_BASE_URL")):
            if given.get(name):
                os.environ[variable] = given[name]
        return original(*args, **kwargs)

    return login


def _only_reads(request: Any) -> bool:
    if request.HasField("graphql_request"):
        return not _MUTATION.search(request.graphql_request.query)
    return any(field.name in _READS for field, _value in request.ListFields())


def _answering_writes(original: Function) -> Function:
    def api_request(connection: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _only_reads(request):
            return original(connection, request, *args, **kwargs)
        response = sys.modules["wandb.proto.wandb_api_pb2"].ApiResponse()
        if mutation := _MUTATION.search(request.graphql_request.query):
            response.graphql_response.data_json = json.dumps({mutation[1]: None})
        return response

    return api_request


def _refusing_writes(original: Function) -> Function:
    def api_request_async(connection: Any, request: Any) -> Any:
        if not _only_reads(request):
            raise PermissionError("A rerun by samerun does not write to Weights & Biases.")
        return original(connection, request)

    return api_request_async


def _offline_stream(original: Function) -> Function:
    """For a run that is started without `wandb.init`."""

    def inform_init(connection: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        settings._offline.value = True
        return original(connection, settings, *args, **kwargs)

    return inform_init


def _patch_service(module: Any) -> None:
    replace(module.ServiceConnection, "api_request", _answering_writes)
    replace(module.ServiceConnection, "api_request_async", _refusing_writes)
    replace(module.ServiceConnection, "inform_init", _offline_stream)


def _use_artifact(run: Any, artifact_or_name: Any, type: str | None = None, *_args: Any, **_kwargs: Any) -> Any:
    """Fetch the artifact, which an offline run refuses to do, without telling the server who uses it."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    settings = run.settings
    defaults = {"entity": settings.entity, "project": settings.project, "base_url": settings.base_url}
    api = sys.modules["wandb"].Api({name: value for name, value in defaults.items() if value}, api_key=settings.api_key)
    return api.artifact(artifact_or_name, type=type)


def _use_model(run: Any, name: str) -> str:
    folder: str = _use_artifact(run, name).download()
    files = os.listdir(folder)
    return os.path.join(folder, files[0]) if len(files) == 1 else folder


def _patch_run(module: Any) -> None:
    replace(module.Run, "use_artifact", lambda _original: lambda *args, **kwargs: _use_artifact(*args, **kwargs))
    replace(module.Run, "use_model", lambda _original: lambda run, name: _use_model(run, name))
    replace(module.Run, "link_artifact", lambda _original: lambda _run, artifact, *_args, **_kwargs: artifact)
    replace(module.Run, "link_model", returning(None))


def _patch_artifact(module: Any) -> None:
    """These would raise without the server's word that the artifact is stored."""
    for name in ("wait", "link", "_update"):
        replace(module.Artifact, name, lambda _original: lambda artifact, *_args, **_kwargs: artifact)


PATCHES = {
    "wandb.sdk.wandb_init": lambda module: replace(module, "init", _offline),
    "wandb.sdk.wandb_login": lambda module: replace(module, "login", _keeping_key),
    "wandb.sdk.lib.service.service_connection": _patch_service,
    "wandb.sdk.wandb_run": _patch_run,
    "wandb.sdk.artifacts.artifact": _patch_artifact,
    "wandb.apis.public.summary": lambda module: replace(module.HTTPSummary, "_write", returning(None)),
    # `wandb sync` uploads offline runs.
    "wandb.cli.beta_sync": lambda module: replace(module, "sync", returning(None)),
    "wandb.sync.sync": lambda module: replace(module.SyncThread, "run", returning(None)),
}
