"""The one kind of layer that SAST is made of: a convolution with batch norm."""

from __future__ import annotations

import collections

from torch import nn

_FEWEST_CHANNELS = 8
_NORM_LEAVES = {"weight": "scale", "bias": "offset", "running_mean": "mean", "running_var": "variance"}


def narrowed(channels: int, width: float) -> int:
    """Scale a number of channels by `width`, in multiples of a CPU's vector size. Fewer channels would be no faster."""
    return max(1, round(channels * width / _FEWEST_CHANNELS)) * _FEWEST_CHANNELS


class Unit(nn.Sequential):
    """PaddleOCR knows each weight by its attribute path, and its optimizer state by a second, internal name."""

    def __init__(self, layers: dict[str, nn.Module], internal: tuple[str, str], *, relu: bool) -> None:
        """`layers` are the convolution and the norm by attribute name, and `internal` is what Paddle calls the two."""
        super().__init__(collections.OrderedDict(layers | ({"relu": nn.ReLU(inplace=True)} if relu else {})))
        nn.init.kaiming_normal_(self[0].weight)
        (convolution, norm), (theirs, their_norm) = layers, internal
        self.internal_names = {f"{convolution}.weight": f"{theirs}_weights"}
        self.internal_names |= {f"{norm}.{leaf}": f"{their_norm}_{word}" for leaf, word in _NORM_LEAVES.items()}


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)


def backbone_unit(name: str, inputs: int, outputs: int, kernel: int, *, stride: int = 1, relu: bool = False) -> Unit:
    layers = {"_conv": _convolution(inputs, outputs, kernel, stride), "_batch_norm": nn.BatchNorm2d(outputs)}
    return Unit(layers, (name, f"bn{name[3:]}"), relu=relu)


def unit(name: str, inputs: int, outputs: int, kernel: int, *, stride: int = 1, relu: bool = False) -> Unit:
    layers = {"conv": _convolution(inputs, outputs, kernel, stride), "bn": nn.BatchNorm2d(outputs)}
    return Unit(layers, (name, f"bn_{name}"), relu=relu)


def doubling_unit(name: str, inputs: int, outputs: int) -> Unit:
    layers = {"deconv": nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), "bn": nn.BatchNorm2d(outputs)}
    return Unit(layers, (name, f"bn_{name}"), relu=False)
