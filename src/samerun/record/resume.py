"""What the probe and the diagnosis share when a resume is tested."""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import Enum

from samerun.callsite import Site
from samerun.record.resume_trail import Followed, Insertion
from samerun.record.steps import Part, Step

STATE_FOLDER = "state"
"""In a run's folder, the state that was captured. It holds weights and batches, so it is deleted after the test."""
BINDING = "binding"
"""The entry that says which tensors an optimizer updates."""
ABSENT = "absent"
FITS_HALF = "fits half precision"

_NO_CHECKPOINTS = (
    *(".log", ".txt", ".out", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".md", ".html", ".lock"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".wav", ".mp4", ".npy", ".parquet", ".onnx", ".wandb"),
    *(".py", ".pyc", ".so"),
)


class StateRole(str, Enum):
    """What a piece of state is to the training."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    OPTIMIZER = "optimizer"
    GRADIENTS = "gradients"
    """Those that are being accumulated when a checkpoint is written."""
    SETTINGS = "settings"
    """An optimizer's learning rate, and whatever else a schedule may set."""
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    GENERATOR = "generator"
    VARIABLE = "variable"


@dataclass(frozen=True)
class ResumePlan:
    """The part of a plan that tests a resume. A step opens as its batch enters the model."""

    window: int | None = None
    """Stop so many steps after the first checkpoint."""
    stop_at: int | None = None
    """Stop just before this step's update, when all that was saved after the one before is complete."""
    describe_at: int | None = None
    """Report the state as this step opens, beside that of step 0."""
    capture: bool = False
    """Also keep that state, and the learning rates from there on."""
    capture_batches: bool = False
    has_private_generators: bool = True
    """False if an earlier run has found none. Looking for them at every new line takes time."""
    against_from: int = 0
    """The step of the record in `Plan.against` that this run's first step stands for."""

    donor: str | None = None
    """The folder of a run that has captured its state."""
    put_back: tuple[str, ...] = ()
    """Pieces that get the donor's state as the first step opens."""
    follow_rates: bool = False
    """Every update gets the donor's learning rates."""
    follow_batches: bool = False
    """Every step gets the donor's batch, and its generators but those `left_out`."""
    left_out: tuple[str, ...] = ()

    follows: bool = False
    followed: tuple[Followed, ...] = ()
    """With `follows`, report a `Trail` of these values. A run that captures also keeps a copy for each snapshot."""
    loaded_at: tuple[Site, ...] = ()
    """The trail has snapshots after these statements, even if they change nothing."""
    insertions: tuple[Insertion, ...] = ()
    saved_from: tuple[Site, ...] = ()
    """The stack from which the checkpoint is written. The unbroken run's trail begins there."""
    checkpoint_files: tuple[str, ...] = ()
    """A resumed run's trail begins as it reads one. The last is the one that `saved_from` writes."""
    opened_from: tuple[Site, ...] = ()
    """The stack from which the next step opens."""


def may_be_checkpoint(path: str) -> bool:
    """Logs, plots and predictions are not. Which of the rest matter is seen from what the resume reads."""
    name = os.path.basename(path).lower()
    return not name.endswith(_NO_CHECKPOINTS) and "tfevents" not in name and not path.startswith("/dev/")


def update_difference(ours: Step, theirs: Step) -> Part | None:
    """Where two steps part, if their updates do. Another loss scale changes the loss, and often nothing after it."""
    results = (Part.WEIGHTS,) if ours.skipped and theirs.skipped else (Part.GRADIENTS, Part.WEIGHTS)
    if all(ours.digests.get(part) == theirs.digests.get(part) for part in results):
        return None
    return ours.first_difference(theirs)
