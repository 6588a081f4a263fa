"""Answer a client's HTTP requests in place of its server, with either `requests` or `httpx`."""

from __future__ import annotations

import functools
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from samerun.patching import Function, Wrap

Send = Callable[[Any], Any]
"""Takes a request to the real server, and returns the response."""
Route = Callable[[Any, Send], Any]
"""Returns the response to a request, from the real server or from `reply`."""


def only_reads(request: Any) -> bool:
    return request.method in ("GET", "HEAD", "OPTIONS")


def payload(request: Any) -> Any:
    """The body of a request, which must be JSON."""
    return json.loads(request.content if hasattr(request, "content") else request.body)


def reply(request: Any, value: object, status: int = 200, headers: dict[str, str] | None = None) -> Any:
    """A JSON response, of the library that made the request."""
    library = sys.modules[type(request).__module__.partition(".")[0]]
    headers = {"Content-Type": "application/json", **(headers or {})}
    if library.__name__ != "requests":
        return library.Response(status, headers=headers, json=value, request=request)
    response = library.Response()
    response.status_code, response.url, response.request = status, request.url, request
    response.headers.update(headers)
    response.raw = io.BytesIO(json.dumps(value).encode())
    return response


def routed_sessions(route: Route) -> Wrap:
    """For a function that returns an HTTP session: all of that session's requests pass through `route`."""

    def wrap(original: Function) -> Function:
        def get_session(*args: Any, **kwargs: Any) -> Any:
            session = original(*args, **kwargs)

            def send(request: Any, **options: Any) -> Any:
                return route(request, functools.partial(type(session).send, session, **options))

            session.send = send
            return session

        return get_session

    return wrap


def returning(value: object) -> Wrap:
    """For a function that is to do nothing."""
    return lambda _original: lambda *_args, **_kwargs: value
