import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(25, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 4, 2, direction="bidirect", dropout=0.2)
        self.gru = nn.GRU(8, 8)
        self.query = nn.Linear(8, 1, bias_attr=False)
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        states, _ = self.lstm(self.words(ids))
        outputs, _ = self.gru(states)
        last = outputs[:, -1]
        scores = self.query(states)
        scores = paddle.where((ids != 0).unsqueeze(-1), scores, paddle.full_like(scores, -1e9))
        weights = F.softmax(scores, axis=1)
        pooled = (weights * states).sum(1)
        return self.head(paddle.concat([pooled, last], 1))


paddle.seed(3)
rng, model = np.random.default_rng(3), Model()
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters(), grad_clip=nn.ClipGradByValue(0.02))
for _ in range(3):
    ids = rng.integers(1, 25, (6, 5)) * (np.arange(5) < rng.integers(2, 6, (6, 1)))
    chances = F.sigmoid(model(paddle.to_tensor(ids)))
    loss = F.binary_cross_entropy(chances, paddle.to_tensor(ids[:, :1] % 2, "float32"))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
