"""Train with samerun.Trainer into a folder. With --stop, a SIGTERM arrives in the middle of the run."""

import itertools
import signal
import sys

import torch

import samerun


def trainer(stop=False):
    calls = itertools.count()

    def loss(model, batch):
        if next(calls) == 2 and stop:
            signal.raise_signal(signal.SIGTERM)
        return (model(batch[0]) - batch[1]).square().mean()

    points = [(torch.tensor([at / 8, at % 3 - 1.0]), torch.tensor([at / 4 + 1])) for at in range(12)]
    return samerun.Trainer(
        model=lambda: torch.nn.Linear(2, 1),
        data=points,
        loss=loss,
        train={"steps": 8, "batch_size": 4, "micro_batch": 4, "device": "cpu"},
        optimizer={"name": "adamw", "lr": 0.1},
    )


if __name__ == "__main__":
    try:
        trainer(stop="--stop" in sys.argv).fit(sys.argv[1], procs=1)
    except samerun.Stopped as stopped:
        print(stopped)
