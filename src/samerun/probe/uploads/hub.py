"""The Hugging Face Hub. Transformers, Datasets and the `hf` command all reach it through `huggingface_hub`."""

from __future__ import annotations

import re
import sys
from typing import Any
from urllib.parse import urlsplit

from samerun.patching import Function, replace
from samerun.probe.uploads.web import Send, only_reads, payload, reply, returning, routed_sessions

_COMMIT = "0" * 40
_PULL_REQUEST = {
    "num": 2**31 - 1,  # no real one has this number
    "title": "",
    "status": "open",
    "createdAt": "2020-01-01T00:00:00.000Z",
    "events": [],
    "isPullRequest": True,
    "changes": {"base": "refs/heads/main"},
    "filesWithConflicts": [],
}
_READS_BY_POST = re.compile(r"/api/\w+/([^/]+/){1,2}paths-info(/|$)|/oauth/(token|device)$")
_REPOSITORY_CALL = re.compile(
    r"(?P<hub>.*?)/api/(?P<kind>model|dataset|space|kernel|bucket)s/(?P<name>[^/]+(/[^/]+)??)"
    r"(/(?P<action>preupload|commit|commits|branch|tag|tree|refs|revision|paths-info|discussions|batch)(?P<rest>/.*)?)?"
)
_created: set[str] = set()
"""The repositories that the script believes it has created, or made a branch in."""


def _page(hub: str, kind: str, name: str) -> str:
    return f"{hub}/{name}" if kind == "model" else f"{hub}/{kind}s/{name}"


def _called_for_inference() -> bool:
    """Hosted models are asked by POST, at any address, through the same session."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("huggingface_hub.inference"):
        frame = frame.f_back
    return frame is not None


def _user(request: Any, send: Send, hub: str) -> str:
    """The owner of the request's token."""
    library = sys.modules[type(request).__module__.partition(".")[0]]
    headers = {name: value for name, value in request.headers.items() if name.lower() == "authorization"}
    question = library.Request("GET", f"{hub}/api/whoami-v2", headers=headers)
    response = send(question.prepare() if library.__name__ == "requests" else question)
    return str(response.json()["name"]) if response.status_code == 200 else "user"


def _new_repository(request: Any, send: Send, hub: str) -> dict[str, str]:
    wanted = payload(request)
    name = f"{wanted.get('organization') or _user(request, send, hub)}/{wanted['name']}"
    _created.add(name)
    return {"url": _page(hub, wanted.get("type") or "model", name)}


def _accepted(request: Any, send: Send, url: str) -> object:
    """What the Hub would say to a change."""
    if url.endswith("/api/repos/create"):
        return _new_repository(request, send, url.removesuffix("/api/repos/create"))
    if (call := _REPOSITORY_CALL.fullmatch(url)) is None:
        return {}
    page = _page(call["hub"], call["kind"], call["name"])
    if call["action"] == "preupload":
        # The client neither reads nor sends an ignored file, so no transfer by LFS or Xet begins.
        files = payload(request)["files"]
        return {"files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": True} for each in files]}
    if call["action"] in ("branch", "discussions"):
        _created.add(call["name"])
    commit = {"commitUrl": f"{page}/commit/{_COMMIT}", "commitOid": _COMMIT, "pullRequestUrl": f"{page}/discussions/0"}
    return {"url": page, "num": _PULL_REQUEST["num"], **commit}


def _from_empty_repository(request: Any, url: str) -> Any:
    """The response to a read of what the script has created, and the Hub does not know. None for any other read."""
    if any(re.search(f"/{re.escape(name)}/(resolve|tree)/[^/]+/.", url) for name in list(_created)):
        return reply(request, {}, 404, {"X-Error-Code": "EntryNotFound"})
    if (call := _REPOSITORY_CALL.fullmatch(url)) is None or call["name"] not in _created:
        return None
    if call["action"] in ("tree", "paths-info", "commits"):
        return reply(request, [])
    if call["action"] == "refs":
        return reply(request, {"branches": [], "converts": [], "tags": [], "pullRequests": []})
    if call["action"] == "discussions":
        return reply(request, {**_PULL_REQUEST, "repo": {"name": call["name"], "type": call["kind"]}})
    return reply(request, {"id": call["name"], "sha": _COMMIT, "siblings": []})


def _route(request: Any, send: Send) -> Any:
    url = urlsplit(str(request.url))._replace(query="").geturl()
    if not (only_reads(request) or _READS_BY_POST.search(url) or _called_for_inference()):
        return reply(request, _accepted(request, send, url))
    response = send(request)
    missing = response.headers.get("X-Error-Code") in ("RepoNotFound", "RevisionNotFound")
    if missing or (response.status_code == 404 and "/discussions/" in url):
        stand_in = _from_empty_repository(request, url)
        if stand_in is not None:
            response.close()
            return stand_in
    return response


def _without_write_tokens(original: Function) -> Function:
    """Xet sends from native code. It gets no address at which to ask for the right to write."""

    def refresh_url(*args: Any, **kwargs: Any) -> Any:
        url = original(*args, **kwargs)
        return "about:blank" if "xet-write-token" in url else url

    return refresh_url


PATCHES = {
    "huggingface_hub.utils._http": lambda module: replace(module, "get_session", routed_sessions(_route)),
    "huggingface_hub.utils._xet": lambda module: replace(
        module, "xet_connection_info_refresh_url", _without_write_tokens
    ),
    # Files for a bucket go straight to Xet, without the question that `_accepted` answers.
    "huggingface_hub.hf_api": lambda module: replace(module.HfApi, "_batch_bucket_files", returning(None)),
}
