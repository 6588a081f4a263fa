"""ClearML. Changes to tasks and models are kept in memory. Its own offline mode cannot fetch datasets or models."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from samerun.patching import Function, replace
from samerun.probe.uploads.web import reply, returning

_READS = ("get_", "login", "info", "ping", "endpoints", "config", "download_")
_WRITES_NAMED_LIKE_READS = ("tasks.ping", "queues.get_next_task")
_STATUSES = {"started": "in_progress", "reset": "created", "stopped": "stopped", "completed": "completed"}
_NEW_ID = "samerun"
"""The start of each id that is made here."""
_changes: dict[str, dict[str, Any]] = {}
"""The changed fields of each task, model and project, by id."""


def _write(service: str, action: str, body: dict[str, Any]) -> dict[str, Any]:
    if action in ("create", "clone"):
        identity = f"{_NEW_ID}{os.getpid():012x}{len(_changes):013x}"
        _changes[identity] = body
        return {"id": identity, "created": True}
    changed = _changes.setdefault(body.get(service.removesuffix("s"), ""), {})
    if action in ("edit", "update"):
        changed.update(body)
    elif action in _STATUSES:
        changed["status"] = _STATUSES[action]
    elif action == "add_or_update_artifacts":
        execution = changed.setdefault("execution", {})
        execution["artifacts"] = [*execution.get("artifacts", []), *body["artifacts"]]
    return {"updated": 1, "fields": {}}


def _new(identity: str) -> dict[str, Any]:
    return {"id": identity, "status": "created", "execution": {}, "output": {}, "script": {}, "models": {}}


def _read_new(service: str, action: str, body: dict[str, Any]) -> dict[str, Any] | None:
    """The answer to a question about what was made here. None for a question to the server."""
    kind = service.removesuffix("s")
    asked = body.get(kind) or body.get("id") or body.get(service) or []
    identities = [each for each in ([asked] if isinstance(asked, str) else asked) if each.startswith(_NEW_ID)]
    if not identities:
        return None
    if action == "get_by_id":
        return {kind: _new(identities[0])}
    return {service: [_new(each) for each in identities]} if action.startswith("get_all") else {}


def _with_changes(data: dict[str, Any], service: str) -> dict[str, Any]:
    for entry in (data.get(service.removesuffix("s")), *(data.get(service) or ())):
        if isinstance(entry, dict):
            entry.update(_changes.get(entry.get("id", ""), {}))
    return data


def _keeping_writes(original: Function) -> Function:
    def send_request(session: Any, service: str, action: str, *args: Any, **kwargs: Any) -> Any:
        body = kwargs.get("json") or {}
        if action.startswith(_READS) and f"{service}.{action}" not in _WRITES_NAMED_LIKE_READS:
            data = _read_new(service, action, body)
        else:
            data = _write(service, action, json.loads(json.dumps(body)))
        if data is None:
            response = original(session, service, action, *args, **kwargs)
            if response is None or not response.ok or not action.startswith(("get_by_id", "get_all")):
                return response
            data = response.json()["data"]
        endpoint = {"name": f"{service}.{action}", "requested_version": "1.0", "actual_version": "1.0"}
        meta = {"id": "", "trx": "", "endpoint": endpoint, "result_code": 200, "result_subcode": 0, "result_msg": "OK"}
        request = sys.modules["requests"].Request("POST", session.host)
        return reply(request, {"meta": meta, "data": _with_changes(data, service)})

    return send_request


def _patch_storage(module: Any) -> None:
    """Artifacts and models go to a file server or a bucket, each through a driver."""
    for driver in module._Driver.__subclasses__():
        if driver is not module._FileStorageDriver:
            for name in ("upload_object", "upload_object_via_stream", "delete_object"):
                replace(driver, name, returning(True))


PATCHES = {
    "clearml.backend_api.session.session": lambda module: replace(module.Session, "_send_request", _keeping_writes),
    "clearml.storage.helper": _patch_storage,
}
