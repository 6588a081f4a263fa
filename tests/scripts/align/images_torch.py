"""A residual network with a shuffling loader, and an evaluation after each epoch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

rng = np.random.default_rng(2)
images, labels = rng.random((20, 3, 12, 12), np.float32), rng.integers(0, 4, 20)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(True), nn.MaxPool2d(2))
        self.depthwise = nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False)
        self.norm = nn.GroupNorm(2, 6)
        self.slope = nn.PReLU()
        self.gate = nn.Conv2d(6, 6, 1)
        self.pool = nn.AvgPool2d(3, 2, 1)
        self.up = nn.ConvTranspose2d(6, 4, 2, 2)
        self.head = nn.Linear(4 * 3 * 3, 4)

    def forward(self, x):
        x = self.stem(x)
        y = self.slope(self.norm(self.depthwise(x)))
        y = y * F.hardsigmoid(self.gate(y.mean((2, 3), keepdim=True)))
        y += x
        y = self.pool(y)
        y = F.leaky_relu(self.up(y), 0.2)
        y = F.adaptive_avg_pool2d(y, 3)
        return self.head(y.flatten(1))


torch.manual_seed(2)
model = Net()
data = torch.utils.data.TensorDataset(torch.from_numpy((images - 0.5) / 0.3), torch.from_numpy(labels))
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
for _ in range(2):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        print((model(data.tensors[0]).argmax(1) == data.tensors[1]).float().mean())
