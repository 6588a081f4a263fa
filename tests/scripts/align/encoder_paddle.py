import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

VOCAB, WIDTH, LENGTH = 30, 16, 7
angles = np.arange(LENGTH)[:, None] / 10000 ** (np.arange(0, WIDTH, 2) / WIDTH)


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH, padding_idx=0)
        self.kinds = nn.Embedding(2, WIDTH)
        waves = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(LENGTH, WIDTH)
        self.register_buffer("waves", paddle.to_tensor(waves, "float32"))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.pooler = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, ids):
        x = self.words(ids) * WIDTH**0.5
        x = x + self.waves
        x = x + self.kinds((ids > 15).astype("int64"))
        keep = (ids != 0).unsqueeze([1, 2])
        x = self.encoder(x, keep)
        pooled = paddle.max(x - 1e4 * (ids == 0).astype("float32").unsqueeze(-1), axis=1)
        pooled = paddle.tanh(self.pooler(pooled))
        return self.head(pooled)


paddle.seed(1)
rng, model = np.random.default_rng(1), Model()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
for _ in range(3):
    ids = rng.integers(1, VOCAB, (8, LENGTH)) * (np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (8, 1)))
    logits, labels = model(paddle.to_tensor(ids)), paddle.to_tensor(ids[:, 0] % 3)
    loss = F.cross_entropy(logits, F.label_smooth(F.one_hot(labels, 3), epsilon=0.1), soft_label=True)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
