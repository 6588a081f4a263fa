"""Ways to write a training loop in torch. Each that the command line names runs in a process of its own."""

import copy
import multiprocessing
import sys

import torch
from torch import nn

RATE = 0.125


def batches():
    return [(torch.randn(8, 3), torch.randn(8, 1)) for _ in range(4)]


def losses(model):
    for x, y in batches():
        model.zero_grad()
        yield nn.functional.mse_loss(model(x), y)


@torch.no_grad()
def descend(model):
    for parameter in model.parameters():
        parameter -= RATE * parameter.grad


def without_gradients(model):
    for loss in losses(model):
        loss.backward()
        descend(model)


def through_data(model):
    for loss in losses(model):
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= RATE * parameter.grad
            parameter.grad.zero_()


def new_data(model):
    for loss in losses(model):
        loss.backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - RATE * parameter.grad


def returned_gradients(model):
    for loss in losses(model):
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.data.sub_(RATE * gradient)


def bare(_model):
    weight, bias = torch.ones(3, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
    for x, y in batches():
        (x @ weight + bias - y).square().mean().backward()
        for tensor in (weight, bias):
            tensor.data -= RATE * tensor.grad
            tensor.grad = None


def replaced(_model):
    weight, bias = torch.ones(3, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
    for x, y in batches():
        (x @ weight + bias - y).square().mean().backward()
        weight, bias = ((tensor - RATE * tensor.grad).detach().requires_grad_() for tensor in (weight, bias))


def accumulated(model):
    for number, (x, y) in enumerate(batches()):
        nn.functional.mse_loss(model(x), y).backward()
        if number % 2:
            descend(model)
            model.zero_grad()


def evaluated(model):
    for loss in losses(model):
        loss.backward()
        with torch.no_grad():
            model(torch.ones(2, 3))
            descend(model)
            model(torch.ones(2, 3))


def two_models(model):
    critic = nn.Linear(1, 1)
    for x, _ in batches():
        critic(model(x).detach()).square().mean().backward()
        descend(critic)
        critic(model(x)).square().mean().backward()
        descend(model)


def with_penalty(model):
    for x, _ in batches():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        slope.square().mean().backward()
        descend(model)


def never_updated(model):
    for x, _ in batches():
        model(x.requires_grad_()).square().sum().backward()


def saliency(model):
    for x, _ in batches():
        torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)


def around_an_optimizer(model):
    model(torch.randn(2, 3)).sum().backward()
    nn.init.normal_(model[0].weight)
    target, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), RATE)
    for loss in losses(model):
        loss.backward()
        optimizer.step()
        for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data.clamp_(-1, 1), 0.1)
    next(losses(model)).backward()  # a last batch that fills no step
    model.load_state_dict(target.state_dict())


def attacked(model):
    """Inputs and weights are both moved along their gradients, in training and after it."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def attack(x, turns):
        for _ in range(turns):
            x.data += RATE * torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0].sign()
        return x.detach()

    for x, y in batches():
        x, clean = attack(x, 3), copy.deepcopy(model.state_dict())
        nn.functional.mse_loss(model(x), y).backward()
        descend(model)
        nn.functional.mse_loss(model(x), y).backward()
        model.load_state_dict(clean)
        optimizer.step()
    attack(torch.randn(8, 3), 20)


def after_an_optimizer(model):
    around_an_optimizer(model)
    without_gradients(model)


def past_a_nan(model):
    """The second update is clipped to nothing, and so goes unseen. The third makes every weight NaN."""
    for rate in (RATE, 0, torch.nan, RATE, RATE, RATE):
        model.zero_grad()
        model(torch.randn(8, 3)).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad


def accumulated_past_a_nan(model):
    for turn in range(10):
        model(torch.randn(8, 3)).square().mean().backward()
        if turn % 2:
            for parameter in model.parameters():
                parameter.data -= (torch.nan if turn == 3 else RATE) * parameter.grad
            model.zero_grad()


def run(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    globals()[name](model)
    print(name, model[0].weight.tolist(), flush=True)


import torch._dynamo  # noqa: E402  # once, for every optimizer below

for name in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
    assert process.exitcode == 0, name
