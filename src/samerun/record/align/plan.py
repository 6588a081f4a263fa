"""What one run of `align` is to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Side = Literal["ref", "twin", "port"]
"""The twin is the reference once more, with its last bits disturbed. It shows what rounding alone does."""


@dataclass(frozen=True)
class AlignPlan:
    side: Side
    tape: str
    """The folder in which the reference leaves its steps."""
    steps: int
    budget: int = 0
    """The reference waits while the tape holds more bytes than this."""
    consume: bool = False
    """Delete each step that agreed, so that a waiting reference goes on."""
    feed: bool = False
    """Take the reference's batches."""
    unfed: list[str] = field(default_factory=list)
    """The labels of tensors that the port keeps all the same."""
    choices: dict[str, int] = field(default_factory=dict)
    """Where several parameters are used alike, which of them to take."""
    mapping: dict[str, list[str]] = field(default_factory=dict)
