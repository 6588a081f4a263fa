"""A Paddle loader that augments in its thread, and a loss of two terms. The checkpoint lacks the data's state."""

import random
import sys
import time

import paddle

RESUMES = "--resume" in sys.argv


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.01)
        return paddle.to_tensor([index / 8, random.random()])


random.seed(0)
paddle.seed(0)
net, criterion = paddle.nn.Linear(2, 2), paddle.nn.MSELoss()
optimizer = paddle.optimizer.Momentum(0.05, parameters=net.parameters())
first = 0
if RESUMES:
    saved = paddle.load("last.pd")
    net.set_state_dict(saved["net"])
    optimizer.set_state_dict(saved["optimizer"])
    first = saved["done"]
sampler = paddle.io.DistributedBatchSampler(Rows(), 2, shuffle=True)
loader = paddle.io.DataLoader(Rows(), batch_sampler=sampler)


def loss_of(outputs, targets):
    terms = []
    for factor in (1, 2):
        terms.append(criterion(outputs * factor, targets))
    return sum(terms)


for epoch in range(first, 2):
    for batch in loader:
        # The loader's thread draws during another statement in each run, as it does by chance in real ones.
        time.sleep(0 if RESUMES else 0.1)
        time.sleep(0.1 if RESUMES else 0)
        loss_of(net(batch), batch).backward()
        optimizer.step()
        optimizer.clear_grad()
    paddle.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "done": epoch + 1}, "last.pd")
