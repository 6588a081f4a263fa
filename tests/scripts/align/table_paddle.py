import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

rng = np.random.default_rng(4)
features = rng.normal(size=(64, 6)).astype("float32")
targets = (2 * np.sin(features[:, :4]) + features[:, 2:]).astype("float32")
paddle.seed(4)
head = nn.Linear(12, 4)
body = nn.Sequential(nn.Linear(6, 12), nn.Silu(), nn.Dropout(0.2), nn.Linear(12, 12), nn.Tanh())
parameters = [*body.parameters(), *head.parameters()]
rate = paddle.optimizer.lr.StepDecay(0.05, 100)
optimizer = paddle.optimizer.SGD(rate, parameters=parameters)
for step in range(8):
    if step % 4 == 0:
        order = np.arange(64)
    rows = order[step % 4 * 16 :][:16]
    x, y = paddle.to_tensor(features[rows]), paddle.to_tensor(targets[rows])
    hidden = body(x)
    out = head(hidden)
    loss = F.mse_loss(out, y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    rate.step()
