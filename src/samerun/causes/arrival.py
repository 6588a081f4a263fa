"""Results that arrive in the order in which threads or processes finish."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from samerun.callsite import libraries_between, user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Lines, Pinned, Sightings, sites
from samerun.causes.context import Context
from samerun.causes.turns import Turns
from samerun.findings import Kind
from samerun.patching import Function, Wrap, replace
from samerun.record.plan import Source

_WORKERS = "work shared among "
_ORDERED_FORMS = {
    "Pool.imap_unordered": "use imap",
    "DataLoader(in_order=False)": "pass in_order=True",
    "paddle.reader.xmap_readers(order=False)": "pass order=True",
    "paddle.reader.multiprocess_reader": "read one reader after the other, with paddle.reader.chain",
}
_LONGEST_WAIT = 60
"""Seconds. The earlier process may be waiting for the later one."""


def _wait_for_exit(pid: int) -> None:
    import psutil

    deadline = time.monotonic() + _LONGEST_WAIT
    with contextlib.suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.005)


class _Arrival:
    def __init__(self, context: Context) -> None:
        self._context, self._pins = context, context.pins

    def keep_order(self, what: str) -> bool:
        site = user_site()
        self._context.sight(Source.ARRIVAL, site, what, direct="importlib" not in libraries_between())
        return self._pins.holds(Source.ARRIVAL, site)

    def one_at_a_time(self, what: str) -> bool:
        """Whether to take the parallelism out of workers that the user's code starts. Only an experiment does."""
        if not set(libraries_between()) <= {"multiprocessing"} or (site := user_site()) is None:
            return False
        self._context.sight(Source.ARRIVAL, site, f"{_WORKERS}{what}", pinned=self._pins.experiment)
        return self._pins.holds(Source.ARRIVAL, site) and self._pins.experiment

    def single_worker(self, what: str, keyword: str) -> Wrap:
        def wrap(original: Function) -> Function:
            def build(pool: Any, *args: Any, **kwargs: Any) -> None:
                count = args[0] if args else kwargs.pop(keyword, None)
                original(pool, 1 if count != 1 and self.one_at_a_time(what) else count, *args[1:], **kwargs)

            return build

        return wrap

    def pin_pools(self) -> None:
        def in_order(original: Function) -> Function:
            def imap_unordered(pool: Any, *args: Any, **kwargs: Any) -> Any:
                ordered = self.keep_order("Pool.imap_unordered")
                return pool.imap(*args, **kwargs) if ordered else original(pool, *args, **kwargs)

            return imap_unordered

        pool = sys.modules["multiprocessing.pool"].Pool
        replace(pool, "imap_unordered", in_order)
        replace(pool, "__init__", self.single_worker("a multiprocessing pool", "processes"))

    def pin_futures(self) -> None:
        futures, serials = sys.modules["concurrent.futures"], itertools.count()
        wait_for = futures.wait

        def numbering(original: Function) -> Function:
            def build(future: Any) -> None:
                original(future)
                future.samerun_serial = next(serials)

            return build

        def as_submitted(unordered: Iterable[Any]) -> list[Any]:
            return sorted(set(unordered), key=lambda future: getattr(future, "samerun_serial", 0))

        def completing(original: Function) -> Function:
            def each(fs: list[Any], timeout: float | None) -> Iterator[Any]:
                for future in fs:
                    yield from original([future], timeout)

            def as_completed(fs: Iterable[Any], timeout: float | None = None) -> Any:
                return each(as_submitted(fs), timeout) if self.keep_order("as_completed") else original(fs, timeout)

            return as_completed

        def waiting(original: Function) -> Function:
            def wait(fs: Iterable[Any], timeout: float | None = None, return_when: str = futures.ALL_COMPLETED) -> Any:
                fs = as_submitted(fs)
                if return_when != futures.FIRST_COMPLETED or not self.keep_order("wait(FIRST_COMPLETED)"):
                    return original(fs, timeout, return_when)
                first = wait_for(fs[:1], timeout)
                return first._replace(not_done=set(fs) - first.done)

            return wait

        replace(futures.Future, "__init__", numbering)
        replace(futures, "as_completed", completing)
        if self._pins.experiment:  # the script may be racing futures on purpose
            replace(futures, "wait", waiting)

    def pin_executor(self, module: str, name: str) -> None:
        def pin() -> None:
            replace(getattr(sys.modules[module], name), "__init__", self.single_worker(f"a {name}", "max_workers"))

        self._context.after_import(module, pin)

    def pin_producers(self) -> None:
        """Processes that share a queue run one after the other."""
        latest: list[int] = []

        def building(original: Function) -> Function:
            def build(process: Any, *args: Any, **kwargs: Any) -> None:
                original(process, *args, **kwargs)
                given = [*kwargs.get("args", ()), *kwargs.get("kwargs", {}).values()]
                has_queue = any(type(each).__module__ == "multiprocessing.queues" for each in given)
                process.samerun_waits = has_queue and not libraries_between() and self.one_at_a_time("processes")

            return build

        def starting(original: Function) -> Function:
            def start(process: Any) -> None:
                waits = getattr(process, "samerun_waits", False)
                process.samerun_after = latest[-1:] if waits else []
                original(process)
                latest.extend([process.pid] if waits else [])

            return start

        def running(original: Function) -> Function:
            def run(process: Any) -> None:
                for pid in getattr(process, "samerun_after", ()):
                    _wait_for_exit(pid)
                original(process)

            return run

        base = sys.modules["multiprocessing.process"].BaseProcess
        for name, wrap in (("__init__", building), ("start", starting), ("run", running)):
            replace(base, name, wrap)

    def pin_threads(self) -> None:
        turns = Turns()
        if self._pins.experiment and Source.ARRIVAL in self._pins.sources:
            turns.install()

        def building(original: Function) -> Function:
            def build(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
                original(thread, *args, **kwargs)
                if not libraries_between() and self.one_at_a_time("threads"):
                    turns.enlist(thread)

            return build

        replace(threading.Thread, "__init__", building)


def install(context: Context) -> None:
    arrival = _Arrival(context)
    context.after_import("multiprocessing.pool", arrival.pin_pools)
    context.after_import("concurrent.futures", arrival.pin_futures)
    arrival.pin_executor("concurrent.futures.thread", "ThreadPoolExecutor")
    arrival.pin_executor("concurrent.futures.process", "ProcessPoolExecutor")
    context.after_import("multiprocessing.process", arrival.pin_producers)
    arrival.pin_threads()
    context.with_framework(lambda framework: framework.pins.order_loaders(arrival.keep_order))


def _lines(baseline: Sightings, _released: Sightings) -> Lines:
    """What collects results as they finish comes before the workers that make them."""
    return Lines(sites(sorted(baseline, key=lambda sighting: sighting.what.startswith(_WORKERS))))


def _words(found: Evidence) -> Explanation:
    what = found.what(f"{_WORKERS}threads")
    if what.startswith(_WORKERS):
        message = f"The result of {what} depends on which worker comes first."
        fix = "collect results by index, not as they arrive, and give each task a generator of its own"
        return Explanation(Kind.DATA_ORDER, message, fix)
    message = f"{what} yields results in the order in which its workers finish."
    fix = _ORDERED_FORMS.get(what, "go through the futures in the order in which they were submitted")
    return Explanation(Kind.DATA_ORDER, message, fix, None if what.startswith("wait") else "--pin")


DEFINITION = Definition(Pinned.IF_SIGHTED, _words, install, lines=_lines, in_training=InTraining("loader order"))
