import numpy as np
import paddle
from paddle import nn

rng = np.random.default_rng(6)
sentences = [rng.integers(2, 20, rng.integers(3, 9)) for _ in range(400)]


def batches():
    order = rng.permutation(len(sentences))
    for start in range(0, 24, 8):
        rows = [sentences[index] for index in order[start : start + 8]]
        yield paddle.to_tensor(np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows]))


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.1, "gelu"), 1, nn.LayerNorm(16))
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 16, 0.1, "gelu"), 1, nn.LayerNorm(16))
        self.head = nn.Linear(16, 20)

    def forward(self, source, target):
        padding = (source != 0)[:, None, None]
        earlier = paddle.tril(paddle.ones([target.shape[1]] * 2)).astype("bool")
        memory = self.encoder(self.words(source), padding)
        states = self.decoder(self.words(target), memory, earlier, padding)
        return self.head(states)


paddle.seed(6)
model, criterion = Model(), nn.CrossEntropyLoss(ignore_index=0)
rate = paddle.optimizer.lr.NoamDecay(16, 40, last_epoch=0)
optimizer = paddle.optimizer.Adam(rate, 0.9, 0.98, 1e-9, model.parameters())
for ids in batches():
    loss = criterion(model(ids, ids[:, :-1]), ids[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    rate.step()
