import torch


def derivative(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def residual(model, points, gap):
    """Of u'' + u = log(x + gap)."""
    u = model(points)
    source = torch.log(points + gap)  # source: forward, step 2
    return derivative(derivative(u, points), points) + u - source
