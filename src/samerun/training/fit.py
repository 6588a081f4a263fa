"""Run a job: gather the processes, and send each into the loop."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

from samerun import system
from samerun.errors import ConfigError
from samerun.frameworks.backend import Channel
from samerun.training import stopping, workers
from samerun.training.job import Job, Progress, Result
from samerun.training.loop import Loop
from samerun.training.process_group import ForkLinks, ProcessGroup
from samerun.training.replica import Replica
from samerun.training.setup import Setup, prepared
from samerun.training.shared_sums import SharedSums
from samerun.training.storage import Start
from samerun.training.tree import most_subtrees


def _local_processes(setup: Setup, procs: int | None) -> int:
    if procs is not None and procs < 1:
        raise ConfigError(f"procs is {procs}, but must be at least 1.")
    if system.WINDOWS:  # it cannot fork, and one process gives the same bits
        return 1
    if setup.feed.device == "cpu":
        if not setup.backend.runtime.can_fork():  # one process gives the same bits
            return 1
        # Fewer are as fast, if they too leave nobody with more micro-batches.
        leaves = setup.plan.most_micro_batches
        return procs or -(-leaves // -(-leaves // workers.cores()))
    if (procs or 1) > 1:
        raise ConfigError(
            "A process that uses a GPU cannot fork. Start this script with torchrun --nproc-per-node "
            f"{procs}, or with python -m paddle.distributed.launch, and leave procs out."
        )
    return 1


def _announce(setup: Setup, processes: int, progress: Progress) -> None:
    plan, leaves = setup.plan, setup.plan.most_micro_batches
    progress.say(
        f"{setup.steps:,} steps of {plan.batch_size} from {plan.size:,} samples, in micro-batches of "
        f"{plan.micro_batch}, on {processes} {setup.feed.device.upper()} {'processes' if processes > 1 else 'process'}"
    )
    if processes > leaves:
        progress.say(f"only {leaves} of them can work at once. A smaller train.micro_batch would occupy more.")


def fit(job: Job, out: Path, progress: Progress, *, procs: int | None, start: Start) -> Result:
    with prepared(job) as setup, stopping.listening() as stop:
        backend, patience = setup.backend, setup.train.timeout
        replica = Replica(backend, setup.model, setup.optimizer, setup.train.average)

        def work(channel: Channel | None, forks: ForkLinks | None = None) -> Result:
            group = ProcessGroup(backend.tensors, channel, forks)
            if group.rank == 0:
                _announce(setup, group.size, progress)
            return Loop(setup, replica, group, stop, progress).run(out, start)

        launched = backend.collectives.launched()
        if launched is not None and procs not in (None, launched):
            raise ConfigError(f"A launcher has started {launched} processes, but procs is {procs}. Leave procs out.")
        if (size := launched or _local_processes(setup, procs)) == 1:
            result = work(None)
        elif launched is None:
            leaves = setup.plan.most_micro_batches
            sums = SharedSums(backend.tensors, list(replica.parameters.values()), most_subtrees(leaves, size))
            result = workers.forked(
                backend, size, patience, lambda channel, pipes: work(channel, ForkLinks(pipes, sums))
            )
        else:
            with contextlib.closing(backend.collectives.join(setup.feed.device, patience)) as channel:
                result = work(channel)
    return dataclasses.replace(result, model=setup.model)
