"""Carries state from one epoch to the next that no state dict holds. FAULTS chooses which."""

import os
import sys

import numpy as np
import paddle

FAULTS = os.environ.get("FAULTS", "").split()
paddle.seed(0)
rows, labels = paddle.randn([20, 4]), paddle.randint(0, 2, [20])
net = paddle.nn.Linear(4, 2)
optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())
order, first = np.arange(20), 0
if "--resume" in sys.argv:
    saved = paddle.load("last.pd")
    net.set_state_dict(saved["net"])
    optimizer.set_state_dict(saved["optimizer"])
    first = saved["epoch"] + 1
for epoch in range(first, 4):
    if "in-place" in FAULTS:
        np.random.default_rng(epoch).shuffle(order)
    for index in range(5):
        scores = net(rows[order[4 * index : 4 * index + 4]])
        paddle.nn.functional.cross_entropy(scores, labels[order[4 * index : 4 * index + 4]]).backward()
        if "accumulation" not in FAULTS or index % 2:
            optimizer.step()
            optimizer.clear_grad()
    if "decay" in FAULTS and epoch == 1:  # after the first checkpoint, which therefore resumes well
        optimizer.set_lr(optimizer.get_lr() / 2)
    paddle.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pd")
