"""An encoder and a decoder, on sentences that are padded batch by batch."""

import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(6)
sentences = [rng.integers(2, 20, rng.integers(3, 9)) for _ in range(400)]


def collate(rows):
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 16)
        self.core = nn.Transformer(16, 2, 1, 1, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, 20)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.1)

    def forward(self, source, target):
        later = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        return self.head(self.core(self.words(source), self.words(target), tgt_mask=later, **masks))


torch.manual_seed(6)
model, criterion = Model(), nn.CrossEntropyLoss(ignore_index=0)
optimizer = torch.optim.Adam(model.parameters(), 1.0, (0.9, 0.98), 1e-9)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 16**-0.5 * min((n + 1) ** -0.5, (n + 1) / 40**1.5))
loader = torch.utils.data.DataLoader(sentences, 8, shuffle=True, collate_fn=collate)
for _, ids in zip(range(3), loader, strict=False):
    loss = criterion(model(ids, ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
