"""The smallest training loop, for scripts whose point lies elsewhere. It uses Paddle, which starts faster."""

import hashlib
import os

import numpy as np
import paddle


def train(values=(1.0, 2.0, 3.0, 4.0), steps=None, after_step=lambda step: None):
    """One step per value, or `steps` steps that cycle through them. Prints a hash of the final weights."""
    values = list(values)
    paddle.seed(0)
    model = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(len(values) if steps is None else steps):
        batch = np.array([[np.sin(float(values[step % len(values)])), 1.0]], "float32")
        model(paddle.to_tensor(batch)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        after_step(step)
    digest = hashlib.sha256(b"".join(parameter.numpy().tobytes() for parameter in model.parameters()))
    os.write(1, f"final {digest.hexdigest()}\n".encode())
    return model
