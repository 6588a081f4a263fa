"""Nothing repeats: one generator is unseeded, one is seeded from the clock, and a set's order matters.

It also refuses to find its own output folder, and replaces the file that it starts from.
"""

import os
import time
from pathlib import Path

import numpy as np
import paddle

os.mkdir("out")
start = float(Path("start.txt").read_text())
Path("start.txt").write_text("7.5")
rng = np.random.RandomState(time.time_ns() % 2**32)
order = [ord(letter) % 4 for letter in set("abcdefgh")][:4]
model = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.BatchNorm1D(8), paddle.nn.Linear(8, 1))
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(8):
    x = paddle.to_tensor((rng.randn(6, 4) + np.random.rand(4) + order).astype("float32") * start)
    spread = paddle.full([6, 1], 100.0 if step == 5 else 1.0)
    loss = (model(x) * paddle.exp(spread)).square().mean()  # overflow: forward, step 5
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    Path("out", f"step{step}.txt").write_text(str(os.getpid()))
print("done", os.getpid())
