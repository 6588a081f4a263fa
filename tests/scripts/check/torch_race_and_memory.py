"""A racing kernel behind an LSTM, whose scratch output varies harmlessly, and a legacy allocation."""

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(4)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.FloatTensor(50, 32))
        self.bias = nn.Parameter(torch.FloatTensor(32))  # cause: uninitialized-memory
        self.lstm = nn.LSTM(32, 8)
        nn.init.normal_(self.table)

    def forward(self, ids):
        vectors = self.table[ids]  # cause: nondeterministic-kernel
        return self.lstm(vectors.mean(1, keepdim=True) + self.bias.nan_to_num().clamp(-1, 1))[0]


model = Tagger()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randint(0, 50, (16, 2048))).square().mean().backward()
    optimizer.step()
