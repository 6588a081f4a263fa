"""Names for the processes of a run that are the same in every run, as their ids are not."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import xxhash

from samerun.patching import Function, replace
from samerun.probe import imports
from samerun.record.events import RANK_VARIABLES

CLAIMS_FOLDER = "claims"
_CHILD_VARIABLE = "SAMERUN_CHILD"


def rank_from_environment() -> int | None:
    rank = os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or ""
    return int(rank) if rank.isdecimal() else None


def numbers_from_environment() -> dict[str, int]:
    return {name: int(value) for name in RANK_VARIABLES if (value := os.environ.get(name, "")).isdecimal()}


def _place() -> str:
    """What tells this process from the others that its launcher started, before it has joined them. 0 in the first.

    Without a rank, that is its task or node, and its number within that. Lightning's children have only the second,
    and a batch script is task 0 of SLURM, whatever it goes on to start.
    """
    if (rank := rank_from_environment()) is not None:
        return str(rank)
    numbers = numbers_from_environment()
    local = numbers.pop("LOCAL_RANK", 0)
    task = next(filter(None, numbers.values()), 0)
    return f"{task}-{local}" if local else str(task)


def worker_number() -> tuple[int, ...]:
    """Empty outside the children of multiprocessing. Their public name can be set by the script, to anything."""
    multiprocessing = sys.modules.get("multiprocessing")
    return tuple(multiprocessing.current_process()._identity) if multiprocessing else ()


def role(rank: int | None) -> str:
    """The name of the stream that this process writes its steps to."""
    rank = rank if rank is not None else rank_from_environment()
    if rank is not None:
        return f"rank{rank}" if rank else "main"
    place, worker = _place(), "-".join(map(str, worker_number()))
    if place == "0":
        return f"process{worker}" if worker else "main"
    return f"process{worker}-of-rank{place}" if worker else f"rank{place}"


class Lineage:
    """This process's place in the family tree, so that each worker and rank draws a stream of its own."""

    def __init__(self, folder: Path) -> None:
        self.name = os.environ.pop(_CHILD_VARIABLE, "") or _claim(folder)
        self.forked = False
        self._children = 0
        os.register_at_fork(before=self._count_child, after_in_child=self._become_child)
        imports.after_import("multiprocessing.process", self._name_spawned_children)

    def _count_child(self) -> None:
        self._children += 1

    def _become_child(self) -> None:
        os.environ.pop(_CHILD_VARIABLE, None)
        self.name, self._children, self.forked = f"{self.name}/{self._children}", 0, True

    def _name_spawned_children(self) -> None:
        def naming(original: Function) -> Function:
            def start(process: Any) -> None:
                self._count_child()
                os.environ[_CHILD_VARIABLE] = f"{self.name}/{self._children}"
                try:
                    original(process)
                finally:
                    os.environ.pop(_CHILD_VARIABLE, None)

            return start

        replace(sys.modules["multiprocessing.process"].BaseProcess, "start", naming)


def _claim(folder: Path) -> str:
    """A script that a shell loop starts three times gets three names, in turn."""
    script = os.path.basename(next((word for word in sys.orig_argv[1:] if not word.startswith("-")), ""))
    rank = _place()
    (folder / CLAIMS_FOLDER).mkdir(exist_ok=True)
    for turn in itertools.count():
        try:
            (folder / CLAIMS_FOLDER / f"{xxhash.xxh3_64_hexdigest(os.fsencode(script))}-{rank}-{turn}").touch(
                exist_ok=False
            )
        except FileExistsError:
            continue
        break
    return f"{rank}.{turn}"
