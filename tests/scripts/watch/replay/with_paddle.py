"""One fault at step 2, named by the first argument, in a script with the habits that the further ones name."""

import hashlib
import sys
import threading

import numpy as np
import paddle
from paddle import nn

FAULT, *HABITS = sys.argv[1:]
paddle.seed(0)
np.random.seed(0)
total = paddle.zeros([1])


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1D(6), nn.Linear(6, 3)
        self.turn = 0

    def forward(self, x, shift, size):
        self.turn += 1
        hidden = self.norm(self.body(x) * size + np.random.rand())  # buffer
        hidden = nn.functional.dropout(hidden, 0.25)
        if "rebind" in HABITS:
            self.head.weight.data = self.head.weight.detach() * 0.9
        if "set_value" in HABITS:
            self.head.weight.set_value(self.head.weight.numpy() * 0.9)
        if "add_up" in HABITS:
            total.add_(paddle.ones([1]))
        if "reentrant" in HABITS:
            from paddle.distributed.fleet.utils import recompute

            return recompute(self.head, hidden)
        return self.head(hidden) + paddle.log(shift)  # log


model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3)) if FAULT == "transient" else Net()
schedule = paddle.optimizer.lr.LambdaDecay(0.01, lambda step: np.nan if (FAULT, step) == ("rate", 2) else 1.0)
optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
for step in range(4):
    is_bad = step == 2
    x, shift = paddle.randn([8, 4]), paddle.ones([8, 1])
    shift[5] = -1 if is_bad and FAULT == "log" else 1
    x[3, 0] = np.nan if is_bad and FAULT == "data" else 0
    scores = model(x) if FAULT == "transient" else model(x, shift, 1e25 if is_bad and FAULT == "buffer" else 1.0)
    if is_bad and FAULT == "transient":  # another thread writes to the result, as in a race
        racer = threading.Thread(target=lambda: scores.detach().scale_(np.nan))  # noqa: B023
        racer.start()
        racer.join()
    loss = paddle.concat([nn.functional.dropout(scores, 0.1), scores]).square().mean()
    if is_bad and FAULT == "root":
        loss = loss + (scores * 0).sqrt().sum()  # root
    loss.backward()
    optimizer.step()  # rate
    tensors = [*model.state_dict().values(), *(each.grad for each in model.parameters() if each.trainable), total]
    print(step, hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
    optimizer.clear_grad()
    schedule.step()
print(getattr(model, "turn", None), paddle.rand([1]).item(), np.random.rand())
