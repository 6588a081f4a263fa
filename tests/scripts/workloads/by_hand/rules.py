import torch


class RMSProp:
    """Not a torch optimizer."""

    def __init__(self, parameters, eps):
        self.parameters, self.eps = list(parameters), eps
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]

    def apply(self, gradients):
        for parameter, gradient, square in zip(self.parameters, gradients, self.squares, strict=True):
            square.mul_(0.9).add_(0.1 * gradient * gradient)
            parameter.data -= 0.01 * gradient / (square.sqrt() + self.eps)  # epsilon: update, step 0
