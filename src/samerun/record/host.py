"""Facts about the machine and the code that can change a run's bits."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
from pathlib import Path

import xxhash


def facts() -> dict[str, str]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "C library": " ".join(platform.libc_ver()).strip() or "unknown",
        "processor": _processor(),
        "cores": str(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()),
        **_commit(),
    }


def _processor() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "unknown"


def _commit() -> dict[str, str]:
    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True, timeout=5).stdout

    try:
        commit, edits = git("rev-parse", "HEAD"), git("diff", "--no-ext-diff", "HEAD", "--", "*.py")
    except (OSError, subprocess.SubprocessError):
        return {}
    return {"git commit": commit.decode()[:12], "uncommitted edits": xxhash.xxh32_hexdigest(edits) if edits else "none"}
