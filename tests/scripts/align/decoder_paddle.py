"""Separate projections applied in another order, with the blocks in a plain list."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

VOCAB, WIDTH, HEADS, LENGTH = 40, 16, 2, 8


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(WIDTH, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def heads(self, x):
        return x.reshape([0, 0, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])

    def forward(self, x, mask):
        v = self.heads(self.value(x))
        k = self.heads(self.key(x))
        q = self.heads(self.query(x))
        scores = paddle.matmul(q * (WIDTH // HEADS) ** -0.5, k, transpose_y=True)
        weights = F.softmax(scores + mask)
        mixed = paddle.matmul(weights, v).transpose([0, 2, 1, 3])
        return self.out(mixed.reshape([0, 0, WIDTH]))


class Layer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = nn.Linear(32, WIDTH)
        self.up = nn.Linear(WIDTH, 32)
        self.second = nn.LayerNorm(WIDTH)
        self.first = nn.LayerNorm(WIDTH)
        self.attention = Attention()

    def forward(self, x, mask):
        x = x + self.attention(self.first(x), mask)
        hidden = F.gelu(self.up(self.second(x)))
        return x + F.dropout(self.down(hidden), 0.1)


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.last = nn.LayerNorm(WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.stack = [Layer(), Layer()]

    def forward(self, ids):
        positions = paddle.arange(LENGTH)
        x = self.words(ids) + self.places(positions)
        mask = paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)
        for layer in self.stack:
            x = layer(x, mask)
        return paddle.matmul(self.last(x), self.words.weight, transpose_y=True)


paddle.seed(0)
rng, model = np.random.default_rng(0), Decoder()
parameters = model.parameters() + [p for layer in model.stack for p in layer.parameters()]
decayed = {p.name for p in parameters if p.ndim > 1}
rate = paddle.optimizer.lr.LinearWarmup(3e-3, 2, 1e-3, 3e-3)
clip = nn.ClipGradByGlobalNorm(1.0)
options = {"beta2": 0.95, "weight_decay": 0.1, "apply_decay_param_fun": decayed.__contains__}
optimizer = paddle.optimizer.AdamW(rate, parameters=parameters, grad_clip=clip, **options)
for _ in range(4):
    text = rng.integers(0, VOCAB, (6, LENGTH + 1))
    inputs, labels = paddle.to_tensor(text[:, :-1]), paddle.to_tensor(text[:, 1:])
    loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    rate.step()
    optimizer.clear_grad()
