"""Ways to write a training loop in Paddle. Each that the command line names runs in a process of its own."""

import multiprocessing
import sys

import paddle

RATE = 0.125


def batches():
    return [(paddle.randn([8, 3]), paddle.randn([8, 1])) for _ in range(4)]


def losses(model):
    for x, y in batches():
        model.clear_gradients()
        yield paddle.nn.functional.mse_loss(model(x), y)


def set_value(model):
    for loss in losses(model):
        loss.backward()
        for parameter in model.parameters():
            parameter.set_value(parameter - RATE * parameter.grad)


def in_place(model):
    for loss in losses(model):
        loss.backward()
        with paddle.no_grad():
            for parameter in model.parameters():
                parameter.subtract_(RATE * parameter.grad)


def returned_gradients(model):
    for loss in losses(model):
        for parameter, gradient in zip(model.parameters(), paddle.grad(loss, model.parameters()), strict=True):
            paddle.assign(parameter.detach() - RATE * gradient, parameter.detach())


def learning(tensor):
    tensor = tensor.detach()
    tensor.stop_gradient = False
    return tensor


def bare(_model):
    weight, bias = learning(paddle.ones([3, 1])), paddle.to_tensor([0.0], stop_gradient=False)
    for x, y in batches():
        (x @ weight + bias - y).square().mean().backward()
        for tensor in (weight, bias):
            tensor.set_value(tensor - RATE * tensor.grad)
            tensor.clear_grad()


def replaced(_model):
    weight, bias = learning(paddle.ones([3, 1])), paddle.to_tensor([0.0], stop_gradient=False)
    for x, y in batches():
        (x @ weight + bias - y).square().mean().backward()
        weight, bias = (learning(tensor - RATE * tensor.grad) for tensor in (weight, bias))


def never_updated(model):
    for x, _ in batches():
        model(learning(x)).square().sum().backward()


def around_an_optimizer(model):
    optimizer = paddle.optimizer.AdamW(RATE, parameters=model.parameters())
    for loss in losses(model):
        loss.backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.set_value(parameter.clip(-0.5, 0.5))


def run(name):
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Tanh(), paddle.nn.Linear(4, 1))
    globals()[name](model)
    print(name, model[0].weight.tolist(), flush=True)


for name in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
    assert process.exitcode == 0, name
