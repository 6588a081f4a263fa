"""Memory that native code allocates and does not initialise."""

from __future__ import annotations

from samerun.causes.base import Definition, Evidence, Explanation, Pinned
from samerun.findings import Kind
from samerun.record.plan import Pins, Source


def _variables(pins: Pins) -> dict[str, str]:
    """glibc then fills each allocation with this byte's complement, except those from its per-thread cache."""
    byte = 0xFF ^ (0x3C if pins.releases(Source.HEAP) else 0)
    return {"MALLOC_PERTURB_": str(byte), "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def _words(_found: Evidence) -> Explanation:
    message = "Memory that a library or a kernel allocates here is read before anything is written to it."
    return Explanation(Kind.UNINITIALIZED_MEMORY, message, "initialise the tensors that this line creates")


DEFINITION = Definition(Pinned.LAST, _words, variables=_variables)
