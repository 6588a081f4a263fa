"""Fetches each batch one step ahead, or takes them from a sampler. FAULTS names what its resume does wrong."""

import os
import sys

import numpy as np
import paddle

FAULTS = os.environ.get("FAULTS", "").split()
paddle.seed(0)
rows = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
net = paddle.nn.Linear(4, 1)
optimizer = paddle.optimizer.Momentum(0.05, parameters=net.parameters())
shuffler = paddle.io.DistributedBatchSampler(rows, 8, shuffle=True)


def draw():
    return paddle.randn([8, 4])


def endless():
    while True:
        yield from paddle.to_tensor(rows[:20]).split(5)


EVERY, first, done, printed, best = 3, 0, 0, 0, float("inf")
if "--resume" in sys.argv:
    saved = paddle.load("last.pd")
    net.set_state_dict(saved["net"])
    optimizer.set_state_dict(saved["optimizer"])
    first, done = saved["last"] + ("repeat" not in FAULTS), saved["done"]
if "rebuilt" in FAULTS:
    optimizer = paddle.optimizer.Momentum(0.05, parameters=net.parameters())
saved = None
stream, ahead = endless(), draw()
for epoch in range(first, 3):
    if "sampler" not in FAULTS:
        shuffler.set_epoch(epoch)
    for picked in shuffler:
        batch = next(stream) if "stream" in FAULTS else paddle.to_tensor(rows[picked])
        net(ahead if "ahead" in FAULTS else batch).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        ahead, done, printed = draw(), done + 1, printed + 1
    if "best" in FAULTS and (score := 1 + epoch) < best:
        best = score
        paddle.save(net.state_dict(), "best.pd")
    paddle.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "last": epoch, "done": done}, "last.pd")
