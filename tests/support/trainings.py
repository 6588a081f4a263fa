"""What the trainer's tests share: both frameworks, the saved weights, and a run to compare with."""

import time

import pytest
import toys

from samerun.checkpoints import own

both = pytest.mark.parametrize("framework", ["torch", "paddle"])


def saved(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def wait_for_step(process, folder, step):
    while not any(int(path.name[5:]) >= step for path in own.folders(folder)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def unbroken(framework, folder):
    toys.trainer(framework, train=toys.LONG, valid=toys.Points(20, 1)).fit(folder, procs=1)
    return saved(folder)
