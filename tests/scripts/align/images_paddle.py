import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

rng = np.random.default_rng(2)
images, labels = rng.random((20, 3, 12, 12), np.float32), rng.integers(0, 4, 20)


class Photos(paddle.io.Dataset):
    def __len__(self):
        return len(images)

    def __getitem__(self, index):
        return (images[index] - 0.5) / 0.3, labels[index : index + 1]


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 6, 3, padding=1)
        self.bn = nn.BatchNorm2D(6)
        self.shrink = nn.MaxPool2D(2)
        self.depthwise = nn.Conv2D(6, 6, 3, padding=1, groups=6, bias_attr=False)
        self.norm = nn.GroupNorm(2, 6)
        self.slope = nn.PReLU()
        self.gate = nn.Conv2D(6, 6, 1)
        self.pool = nn.AvgPool2D(3, 2, 1, exclusive=False)
        self.up = nn.Conv2DTranspose(6, 4, 2, 2)
        self.head = nn.Linear(4 * 3 * 3, 4)

    def forward(self, x):
        x = self.shrink(F.relu(self.bn(self.conv(x))))
        y = self.slope(self.norm(self.depthwise(x)))
        y = y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1)))
        y = x + y
        y = self.pool(y)
        y = F.leaky_relu(self.up(y), 0.2)
        y = F.avg_pool2d(y, 2)
        return self.head(y.flatten(1))


paddle.seed(2)
model = Net()
loader = paddle.io.DataLoader(Photos(), batch_size=8, shuffle=True)
rate = paddle.optimizer.lr.ExponentialDecay(0.05, 0.5)
optimizer = paddle.optimizer.Momentum(rate, 0.9, model.parameters(), use_nesterov=True, weight_decay=5e-4)
for _ in range(2):
    model.train()
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    rate.step()
    model.eval()
    print(paddle.metric.accuracy(model(paddle.to_tensor((images - 0.5) / 0.3)), paddle.to_tensor(labels[:, None])))
