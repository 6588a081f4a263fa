"""Seeds that stand in for entropy: equal from run to run, and different for every process, thread and request."""

from __future__ import annotations

import os
import threading
from collections import Counter

import xxhash

from samerun.callsite import Site
from samerun.probe.lineage import Lineage
from samerun.record.plan import Plan, Source


class Seeds:
    def __init__(self, plan: Plan, lineage: Lineage) -> None:
        self._plan, self._lineage = plan, lineage
        self._requests: Counter[object] = Counter()
        os.register_at_fork(after_in_child=self._requests.clear)

    def draw(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """128 bits. In real training they do not depend on the line, so that editing the script keeps them."""
        plan = self._plan
        key = (source.value, tuple(site or ()) if plan.experiment else (), purpose, threading.current_thread().name)
        self._requests[key] += 1
        variant = plan.variant if plan.releases(source, site) else 0
        process = self._lineage.name
        return xxhash.xxh3_128_intdigest(ascii((plan.seed, process, key, self._requests[key], variant)).encode())

    def small(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """A seed that every generator takes whole. Paddle reads 0 as no seed."""
        return self.draw(source, site, purpose) % (2**31 - 1) + 1
