"""Paddle's generator is never seeded."""

import paddle

unused = paddle.rand([3])
model = paddle.nn.Linear(4, 1)  # cause: unseeded-rng
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
for _ in range(3):
    model(paddle.ones([2, 4])).mean().backward()
    optimizer.step()
