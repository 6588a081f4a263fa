"""A tagger with masked attention and a CRF whose forbidden transitions are -inf. FAULT picks what goes wrong."""

import math
import os

import numpy as np
import paddle
from paddle import nn

FAULT = os.environ.get("FAULT")
paddle.seed(0)
rng = np.random.default_rng(0)
counts = rng.uniform(1, 9, (48, 5, 4))
counts[:, :, 3] = np.where(rng.random((48, 5)) < 0.2, np.nan, counts[:, :, 3])
counts = np.nan_to_num(counts, nan=1.0)
counts[26, 1, 2] = 0 if FAULT == "log" else 1
features = np.log(counts).astype("float32")  # log: data, step 3, row 2
features = features / 2
lengths = rng.integers(2, 6, 48)
lengths[36] = 0 if FAULT == "empty" else 3


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.emit = nn.LSTM(4, 6), nn.Linear(6, 3)
        forbidden = np.array([[0, 0, -np.inf], [0, 0, 0], [0, 0, 0]], "float32")
        self.transitions = self.create_parameter([3, 3], default_initializer=nn.initializer.Assign(forbidden))

    def forward(self, x, mask):
        hidden = self.lstm(x)[0]
        scores = hidden @ hidden.transpose([0, 2, 1]) + mask
        weights = paddle.exp(scores - scores.max(-1, keepdim=True))  # empty: forward, step 4, row 4
        hidden = weights / weights.sum(-1, keepdim=True) @ hidden
        emissions = self.emit(hidden)
        alpha = emissions[:, 0]
        for position in range(1, 5):
            alpha = paddle.logsumexp(alpha.unsqueeze(2) + self.transitions, 1) + emissions[:, position]
        return paddle.logsumexp(alpha, 1) - emissions[:, :, 0].sum(1), hidden


model = Tagger()
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
for step, rows in enumerate(np.arange(48).reshape(-1, 8)):
    mask = np.where(np.arange(5) < lengths[rows, None, None], 0, -np.inf).astype("float32")
    losses, hidden = model(paddle.to_tensor(features[rows]), paddle.to_tensor(mask))
    spare = paddle.log(hidden.detach() - 9)
    loss = losses.mean() + paddle.where(paddle.isnan(spare), paddle.zeros_like(spare), spare).sum()
    cosine = paddle.clip(hidden.mean(), -0.5, 0.5)
    cosine = cosine - cosine.detach() + 1 if FAULT == "acos" and step == 2 else cosine
    loss = loss + 0.01 * paddle.acos(cosine)  # acos: backward, step 2
    if FAULT == "caught" and step == 3:
        loss = loss + hidden[:0].sum() / paddle.zeros([])  # caught: forward, step 3
    if not math.isfinite(float(loss)) and FAULT == "caught":
        continue
    loss.backward()
    if FAULT == "rate" and step == 5:
        optimizer.set_lr(math.nan)
    optimizer.step()  # rate: update, step 5
    optimizer.clear_grad()
print("final", model.emit.weight.sum().item())
