"""Kernels that vary on equal inputs, pinned all at once by the frameworks' own switches."""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING

from samerun.callsite import user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Pinned
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.record.plan import Pins, Source

if TYPE_CHECKING:
    from samerun.causes.context import Framework

_ALL_KERNELS_FIX = "turn on the framework's deterministic algorithms, or use one thread"


def install(context: Context) -> None:
    def cannot(op: str) -> None:
        context.sight(Source.KERNELS, user_site(), op, pinned=False)

    def switch(framework: Framework) -> None:
        framework.pins.switch_to_deterministic(cannot, one_thread=context.pins.experiment)

    context.with_framework(switch)


def _variables(_pins: Pins) -> dict[str, str]:
    return {
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        "FLASH_ATTENTION_DETERMINISTIC": "1",  # transformers passes it to flash-attn, which ignores torch's switch
    }


def _words(found: Evidence) -> Explanation:
    kind, op = Kind.NONDETERMINISTIC_KERNEL, found.op
    if op is None:
        message = "A kernel varies on equal inputs, in compiled or native code that cannot be traced op by op."
        return Explanation(kind, message, _ALL_KERNELS_FIX, "--pin")
    seen = f"{op.distinct} different results in {op.replays} replays" if op.replays else "different results in two runs"
    message = f"{op.op} gave {seen}, on equal inputs and with equal generator state."
    if not found.confirmed:
        return Explanation(kind, message, "replace the op by one that computes the same in a fixed order")
    if found.by_remembering:
        message += " It still varies on one thread and under the determinism switches."
        fix = f"compute this without {op.op}; if it draws random numbers, draw them from a seeded generator instead"
        return Explanation(kind, message, fix)
    if found.by_switch:
        return Explanation(kind, message, _ALL_KERNELS_FIX, "--pin")
    if op.switchable:
        fix = "call torch.use_deterministic_algorithms(True), or compute this with another op"
        return Explanation(kind, message, fix, "--pin" if op.on_gpu else f"--pin-op {shlex.quote(op.op)}")
    fix = "no determinism switch covers this op: compute this with another one, or run it on one CPU thread"
    return Explanation(kind, message, fix, f"--pin-op {shlex.quote(op.op)}")


_IN_TRAINING = InTraining("the frameworks' determinism switches", loose="{}, for want of a deterministic form")
DEFINITION = Definition(Pinned.LAST, _words, install, _variables, in_training=_IN_TRAINING)
