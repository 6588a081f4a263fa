"""`samerun.Trainer`."""

from __future__ import annotations

import os
from pathlib import Path

from samerun.errors import ConfigError
from samerun.report.training import TrainingProgress
from samerun.training import fit
from samerun.training.folder import MODEL_FOLDER
from samerun.training.job import Job, Result
from samerun.training.storage import Start


class Trainer(Job):
    """Trains a torch or Paddle model to the same bits on every run, after any kill, on any number of processes.

    `train` and `optimizer` take the keys of the config sections of those names.
    """

    def fit(
        self,
        out: str | os.PathLike[str],
        *,
        procs: int | None = None,
        resume: bool = False,
        init_from: str | os.PathLike[str] | None = None,
        resume_from: str | os.PathLike[str] | None = None,
    ) -> Result:
        """Train, and leave the model, the checkpoints, the record and result.json in the folder `out`.

        `procs` processes are forked, by default one per core; under torchrun or paddle.distributed.launch, theirs are
        used. `resume` goes on from the last checkpoint, if there is one. `init_from` is any checkpoint whose weights
        a new run starts from. `resume_from` is another run, or any checkpoint with optimizer state, to go on from.
        """
        if init_from is not None and resume_from is not None:
            raise ConfigError("Give init_from to start a new run, or resume_from to go on with one, but not both.")
        folder = Path(out)
        start = Start(resume, *(None if path is None else Path(path) for path in (init_from, resume_from)))
        with TrainingProgress() as progress:
            result = fit.fit(self, folder, progress, procs=procs, start=start)
        if progress.started:
            if result.tallies:
                progress.say(", ".join(f"{count:,} {name}" for name, count in result.tallies.items()))
            progress.say(f"wrote {folder / MODEL_FOLDER}, with fingerprint {result.fingerprint}")
            for warning in result.warnings:
                progress.say(f"warning: {warning}")
        return result
