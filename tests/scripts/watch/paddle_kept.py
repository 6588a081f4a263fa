"""A training with a moving average and a save, or inference alone. FAULT picks what goes wrong."""

import copy
import os

import paddle
from paddle import nn

FAULT = os.environ.get("FAULT")


class Fire(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, sharpness):
        context.x, context.sharpness = x.detach(), sharpness
        return x * 1

    @staticmethod
    def backward(context, incoming):
        tail = paddle.exp(context.x.abs() * context.sharpness)  # surrogate: backward, step 2
        return incoming * tail / (1 + tail)


class Scorer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.prior = nn.Linear(4, 3), self.create_parameter([5], is_bias=True)

    def forward(self, x):
        x = x / x.abs().sum(axis=1, keepdim=True)  # inference: evaluation, step None, row 2
        return self.body(x) + paddle.logsumexp(self.prior)


def infer(model):
    if not os.environ.get("FORGETS_EVAL"):
        model.eval()
    for number in range(9):
        x = paddle.randn([6, 4])
        x[2] = 0 if (FAULT, number) == ("inference", 7) else x[2]
        print("final", model(x).argmax(1).tolist())


def train(model):
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    average = copy.deepcopy(model)
    for step in range(10):
        x = paddle.randn([6, 4])
        scores = Fire.apply(model(x), 1e4 if (FAULT, step) == ("surrogate", 2) else 1.0)
        (scores.square().mean() * (1e25 if (FAULT, step) == ("moment", 7) else 1)).backward()
        optimizer.step()  # moment: update, step 7
        optimizer.clear_grad()
        if FAULT == "masks":
            with paddle.no_grad():
                model.prior[1] = -float("inf")
        kept, count = average.body.weight, paddle.to_tensor(0.0 if (FAULT, step) == ("average", 4) else 2.0)
        kept.set_value(kept + (model.body.weight - kept) / count)  # average: update, step 4
    size = 1e6 if FAULT == "export" else 1
    paddle.save({"weight": (model.body.weight * size).astype("float16")}, "half.pdparams")  # export: save, step 9
    print("final", model.body.weight.sum().item())


paddle.seed(0)
(infer if FAULT in ("inference", "only_inference") else train)(Scorer())
