"""Small trainers for both frameworks, with dropout, batch norm, a rarely used layer and noise from three generators.

As a script: toys.py FRAMEWORK OUT PROCS [SECONDS_PER_MICRO_BATCH], which resumes.
"""

import random
import sys
import time

import numpy as np

import samerun


class Points:
    def __init__(self, size=70, seed=0):
        rng = np.random.default_rng(seed)
        self.x, self.ids = rng.normal(size=(size, 6)).astype("float32"), rng.integers(0, 30, size)
        self.y = (self.x[:, 0] > 0).astype("int64")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = np.random.normal(0, 0.1, 6) + random.gauss(0, 0.1)
        return (self.x[index] + noise).astype("float32"), self.ids[index], self.y[index]


def network(framework):
    nn = __import__(framework).nn

    class Net(nn.Module if framework == "torch" else nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.rare, self.last = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 2)
            self.norm = nn.BatchNorm1d(16) if framework == "torch" else nn.BatchNorm1D(16)
            self.table, self.drop = nn.Embedding(30, 16, sparse=True), nn.Dropout(0.3)

        def forward(self, x, ids):
            hidden = self.drop(self.norm(self.first(x) + self.table(ids)).tanh())
            return self.last(self.rare(hidden) if int(ids[0]) < 5 else hidden)

    return Net()


def cross_entropy(framework):
    return __import__(framework).nn.functional.cross_entropy


def trainer(framework="torch", *, train=None, optimizer=None, before_loss=lambda: None, **fields):
    def loss(model, batch):
        before_loss()
        return cross_entropy(framework)(model(*batch[:2]), batch[2])

    return samerun.Trainer(
        **{"model": lambda: network(framework), "data": Points(), "loss": loss, **fields},
        train={"steps": 9, "batch_size": 20, "micro_batch": 4, **(train or {})},
        optimizer={"lr": 0.02, "clip": 0.5, "warmup": 2, "schedule": "cosine", **(optimizer or {})},
    )


LONG = {"steps": 40, "save_every": 2, "average": 0.9}

if __name__ == "__main__":
    name, out, procs, pause = (*sys.argv[1:], "0")[:4]
    job = trainer(name, train=LONG, valid=Points(20, 1), before_loss=lambda: time.sleep(float(pause)))
    try:
        job.fit(out, procs=int(procs) or None, resume=True)
    except samerun.SamerunError as error:
        sys.exit(f"{type(error).__name__}: {error}")
