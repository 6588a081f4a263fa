"""Start samerun's probe in this interpreter, then hand over to the `sitecustomize` that this one hides.

Any Python 3 may load this file, with or without samerun, so it uses neither new syntax nor samerun's own writer.
"""

import json
import os
import sys


def _stop_uploads(plan: str) -> None:
    """A tool such as `hf` often has an environment of its own. It borrows that one part of the launcher's samerun."""
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    import importlib.util

    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = importlib.util.spec_from_file_location("samerun", os.path.join(package, "__init__.py"))
    assert spec is not None
    sys.modules["samerun"] = importlib.util.module_from_spec(spec)
    with open(plan) as file:
        importlib.import_module("samerun.probe.uploads").install(json.load(file))


def _report(plan: str, event: "dict[str, object]") -> None:
    with open(os.path.join(os.path.dirname(plan), "events.jsonl"), "a") as events:
        events.write(json.dumps(event) + "\n")


class _FrameworkImports:
    """A tool that the script starts needs no probe. A process that uses a framework may make results."""

    def __init__(self, plan: str, problem: str) -> None:
        self._plan, self._problem = plan, problem

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch.nn", "paddle.nn"):
            what = "a process that imports " + name.partition(".")[0] + ": " + self._problem
            _report(self._plan, {"event": "NotFollowed", "what": what, "site": None})


def _start(plan: str) -> None:
    try:
        from samerun.probe.entry import enter
    except (ImportError, SyntaxError) as error:
        message = sys.executable + " cannot import samerun (" + str(error) + "). Install samerun in that environment."
        _report(plan, {"event": "Problem", "message": message})
        sys.meta_path.insert(0, _FrameworkImports(plan, message))
        _stop_uploads(plan)
    else:
        enter()


def _hand_over() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if os.path.isfile(os.environ.get("SAMERUN_PLAN", "")):
        _start(os.environ["SAMERUN_PLAN"])
    _hand_over()
