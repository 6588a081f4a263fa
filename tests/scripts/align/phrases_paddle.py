import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

rng = np.random.default_rng(7)
texts = rng.integers(1, 30, (40, 9)) * (np.arange(9) < rng.integers(4, 10, (40, 1)))


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8, padding_idx=0)
        self.convs = nn.LayerList(nn.Conv1D(8, 4, size, padding="SAME", data_format="NLC") for size in (2, 3))
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, ids, mask):
        x = self.words(ids)
        x = paddle.concat([F.relu(conv(x)) for conv in self.convs], 2)
        x = x * mask.astype("float32")[..., None]
        x = x.max(1)
        changed = paddle.tanh(self.first(x))
        gate = F.sigmoid(self.second(x))
        x = changed + gate * (x - changed)
        return self.head(x)


paddle.seed(7)
model = Model()
groups = [{"params": model.words.parameters(), "learning_rate": 4.0}, {"params": model.parameters()[1:]}]
rate = paddle.optimizer.lr.ExponentialDecay(0.005, 0.9)
optimizer = paddle.optimizer.AdamW(rate, parameters=groups)
for _ in range(2):
    for rows in np.split(rng.permutation(40), [16, 32]):
        ids, mask = paddle.to_tensor(texts[rows]), paddle.to_tensor(texts[rows] > 0)
        loss = F.cross_entropy(model(ids, mask), paddle.to_tensor(texts[rows, :1] % 2))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    rate.step()
