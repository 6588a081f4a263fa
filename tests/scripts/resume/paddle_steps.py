"""Saves a folder every few steps, renames it into place and keeps the newest two. FAULTS as elsewhere."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

FAULTS = os.environ.get("FAULTS", "").split()


class Job:
    def __init__(self):
        paddle.seed(0)
        self.sampler, self.unused = np.random.RandomState(1), np.random.default_rng(2)
        self.rows = np.random.default_rng(3).normal(size=(40, 4)).astype("float32")
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.schedule = paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.05, 3), 4, 0.01, 0.05)
        self.optimizer = paddle.optimizer.Adam(self.schedule, parameters=self.net.parameters())
        self.step = self.cursor = self.seen = 0

    def save(self):
        weights = {
            key: value for key, value in self.net.state_dict().items() if "buffers" not in FAULTS or "._" not in key
        }
        paddle.save(weights, "out/draft/net.pdparams")
        paddle.save(self.optimizer.state_dict(), "out/draft/net.pdopt")
        extras = {"step": self.step, "cursor": self.cursor, "seen": self.seen}
        extras |= {"sampler": self.sampler.get_state(), "dropout": paddle.get_rng_state()}
        Path("out/draft/net.states").write_bytes(pickle.dumps(extras))
        shutil.rmtree(f"out/step-{self.step + 100}", ignore_errors=True)
        os.rename("out/draft", f"out/step-{self.step + 100}")
        for old in sorted(Path("out").glob("step-*"))[:-2]:
            shutil.rmtree(old)

    def load(self, folder):
        self.net.set_state_dict(paddle.load(str(folder / "net.pdparams")))
        if "optimizer" not in FAULTS:
            self.optimizer.set_state_dict(paddle.load(str(folder / "net.pdopt")))
        extras = pickle.loads((folder / "net.states").read_bytes())
        self.step = extras["step"] - ("repeat" in FAULTS)
        self.cursor = 0 if "cursor" in FAULTS else extras["cursor"]
        self.seen = 0 if "seen" in FAULTS else extras["seen"]
        if "sampler" not in FAULTS:
            self.sampler.set_state(extras["sampler"])
        if "dropout" not in FAULTS:
            paddle.set_rng_state(extras["dropout"])

    def train(self):
        while self.step < 12:
            picked = self.cursor + self.sampler.permutation(8)[:6]
            self.cursor, self.seen = (self.cursor + 8) % 40, self.seen + 6
            self.unused.random()
            error = self.net(paddle.to_tensor(self.rows[picked])) - paddle.to_tensor(self.rows[picked, :1])
            (error.square().mean() + error.abs().mean() * self.seen / 100).backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.step += 1
            if "early" not in FAULTS:
                self.schedule.step()
            if self.step % 3 == 0:
                self.save()
            if "early" in FAULTS:
                self.schedule.step()


job = Job()
if "--resume" in sys.argv:
    job.load(max(Path("out").glob("step-*")))
job.train()
