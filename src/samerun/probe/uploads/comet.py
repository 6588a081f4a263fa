"""Comet. An experiment believes that it is online, since an offline one cannot fetch artifacts."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from samerun.patching import replace
from samerun.probe.uploads.web import Send, only_reads, payload, reply, routed_sessions

_READS_BY_POST = re.compile(r"/(experiments/search|experiments/multi-metric-chart|project/query)$")
_ID = "0" * 32
_MINUTE = 60_000
# One answer has the fields for opening an experiment, for its heartbeat, and for a new artifact.
_ACCEPTED = {
    "runId": _ID,
    "project_id": _ID,
    "focusUrl": "",
    "is_alive_beat_duration_millis": _MINUTE,
    "gpu_monitor_interval_millis": _MINUTE,
    "artifactId": _ID,
    "artifactVersionId": _ID,
    "currentVersion": "1.0.0",
    "previousVersion": None,
}
_VERSION: dict[str, Any] = {"artifactVersion": "1.0.0", "alias": [], "tags": [], "metadata": None, "sizeInBytes": 0}
_new_artifact: dict[str, Any] = {}


def _route(request: Any, send: Send) -> Any:
    address = urlsplit(request.url)
    # Some changes, deletions among them, are sent as GET.
    if "/write/" in address.path or not (only_reads(request) or _READS_BY_POST.search(address.path)):
        if address.path.endswith("/artifacts/upsert"):
            _new_artifact.update(payload(request))
        return reply(request, _ACCEPTED)
    if address.path.endswith("/artifacts/version"):
        query = dict(parse_qsl(address.query))
        if _ID in query.values():
            artifact = {"artifactId": _ID, "workspaceName": "", "tags": [], **_new_artifact}
            return reply(request, {**_ACCEPTED, **_VERSION, "experimentKey": _ID, "artifact": artifact})
        # The server would note that this experiment uses the artifact, and it does not know the experiment.
        kept = {name: value for name, value in query.items() if name not in ("consumerExperimentKey", "experimentKey")}
        request.url = address._replace(query=urlencode(kept)).geturl()
    return send(request)


PATCHES = {
    "comet_ml.connection.http_session": lambda module: replace(module, "get_http_session", routed_sessions(_route)),
}
