"""Known differences between torch and Paddle. They only word the fix for a difference that was measured."""

from __future__ import annotations

import re
from typing import NamedTuple


class KnownDifference(NamedTuple):
    topic: str
    torch: str
    paddle: str
    match: str
    """How to make the two agree."""
    ops: str = ""
    """A pattern for the ops, layers and settings that it may explain."""

    def advice(self) -> str:
        return f"{self.match} ({self.topic}. torch: {self.torch}. Paddle: {self.paddle}.)"


# The first row whose pattern fits is taken.
TABLE = {
    "attention-mask": KnownDifference(
        "Boolean mask of an attention layer",
        "True hides a position",
        "True keeps it",
        "invert the mask, and give Paddle a padding mask as [batch, 1, 1, length]",
    ),
    "batch-norm-momentum": KnownDifference(
        "BatchNorm momentum",
        "the weight of the new value, 0.1 by default",
        "the weight of the old value, 0.9 by default",
        "give one side 1 minus the other's `momentum`",
    ),
    "running-variance": KnownDifference(
        "BatchNorm running variance",
        "unbiased",
        "biased, so smaller by (n - 1) / n",
        "nothing to do: `align` corrects for it",
    ),
    "instance-norm": KnownDifference(
        "InstanceNorm",
        "no parameters by default",
        "a scale and a bias",
        "use `affine=True` in torch, or `weight_attr=False, bias_attr=False` in Paddle",
        r"instance_?norm",
    ),
    "recurrent-layout": KnownDifference(
        "Input of LSTM and GRU",
        "time first",
        "batch first",
        "use `batch_first=True` in torch, or `time_major=True` in Paddle",
        r"\b(lstm|gru|rnn|simplernn)(cell)?\b",
    ),
    "padding-row": KnownDifference(
        "Embedding with `padding_idx`",
        "returns the stored row",
        "always returns zeros",
        "give both the same `padding_idx`, and keep that row at zero in torch",
        r"padding_idx",
    ),
    "average-pooling": KnownDifference(
        "Average pooling",
        "the padding counts",
        "it does not",
        "use `exclusive=False` in Paddle, or `count_include_pad=False` in torch",
        r"(?<!adaptive)(?<!adaptive_)avg_?pool",
    ),
    "resize": KnownDifference(
        "Bilinear resizing",
        "samples at pixel centres",
        "the same, but not with `align_mode=1`",
        "use the same `mode` and `align_corners`, and `align_mode=0` in Paddle",
        r"_interp|upsample_",
    ),
    "class-axis": KnownDifference(
        "Class axis of cross entropy",
        "axis 1",
        "the last axis",
        "pass `axis=1` in Paddle, or move the classes to the axis that each expects",
    ),
    "ignore-index": KnownDifference(
        "Mean cross entropy with a negative `ignore_index`",
        "divides by the labels kept",
        "3.3 divides by all labels",
        'in Paddle take `reduction="sum"` and divide by the number of labels kept',
    ),
    "softmax-axis": KnownDifference(
        "Softmax without an axis, on four dimensions",
        "axis 1",
        "the last axis",
        "name the same axis on both sides",
        r"\._?softmax",
    ),
    "pad-order": KnownDifference(
        "`pad` with two values for every axis",
        "starts at the last axis",
        "starts at the first",
        "reverse the order of the pairs",
        r"\.pad|_pad",
    ),
    "split": KnownDifference(
        "`split(x, 2)`",
        "pieces of size 2",
        "2 pieces",
        "give both a list of sizes",
        r"\.split",
    ),
    "median": KnownDifference(
        "Median of an even count",
        "the lower of the middle two",
        "their mean",
        'use `mode="min"` in Paddle',
        r"median",
    ),
    "smooth-l1": KnownDifference(
        "Smooth L1 loss",
        "Huber divided by `beta`",
        "Huber",
        "use `is_huber=False` in Paddle, or `huber_loss` in torch",
        r"huber|smooth_?l1",
    ),
    "ties": KnownDifference(
        "Gradient of a maximum over equal values",
        "`max(dim)` gives it all to one",
        "shares it among them",
        "use `amax` in torch, or pick by `argmax` in Paddle",
    ),
    "to-tensor": KnownDifference(
        "Making a tensor from a tensor",
        "`as_tensor` and `to` keep the gradient",
        "`to_tensor` cuts it",
        "cast with `astype`, and join with `stack` or `concat`",
    ),
    "clearing": KnownDifference(
        "Clearing gradients",
        "sets them to None, so an unused layer rests",
        "sets them to zero, so momentum and decay keep moving it",
        "use `clear_grad(set_to_zero=False)` in Paddle, or `zero_grad(set_to_none=False)` in torch",
    ),
    "group-rate": KnownDifference(
        "Learning rate of a parameter group",
        "the rate itself",
        "a multiple of the optimizer's rate",
        "give Paddle's group the wanted rate divided by the optimizer's",
    ),
    "scheduler": KnownDifference(
        "Scheduler",
        "wraps the optimizer",
        "acts only if passed as the optimizer's `learning_rate`",
        "hand the scheduler to Paddle's optimizer, and step it as often as the reference does",
    ),
    "clipping": KnownDifference(
        "Clipping by norm",
        "`clip_grad_norm_` takes all gradients together",
        "`ClipGradByNorm` takes each alone",
        "match `clip_grad_norm_` with `grad_clip=ClipGradByGlobalNorm(...)`, at the same limit",
    ),
    "rmsprop": KnownDifference(
        "RMSProp",
        "`alpha` 0.99, `eps` 1e-8 added after the root",
        "`rho` 0.95, `epsilon` 1e-6 added under the root",
        "set `rho` to `alpha`, and `epsilon` to the square of `eps`",
    ),
    "rmsprop-momentum": KnownDifference(
        "RMSProp with momentum",
        "a new rate scales the whole momentum",
        "it scales only what is added",
        "keep the rate fixed, or accept that the two differ after each change of it",
    ),
    "sparse-adam": KnownDifference(
        "Adam on an embedding with `sparse=True`",
        "`SparseAdam` moves only the rows looked up",
        "moves all rows unless `lazy_mode` is on, and on the CPU 3.3 corrects its bias as for the next step",
        "use `sparse=False` and `Adam` on both sides",
    ),
    "adagrad": KnownDifference("Adagrad's epsilon", "1e-10", "1e-6", "give both the same epsilon"),
    "adadelta": KnownDifference(
        "Adadelta", "rate 1.0, `rho` 0.9", "rate 0.001, `rho` 0.95", "give both the same rate and `rho`"
    ),
    "adamax": KnownDifference("Adamax's rate", "0.002", "0.001", "give both the same rate"),
}


def advice(key: str, across: bool, otherwise: str) -> str:
    return TABLE[key].advice() if across and key in TABLE else otherwise


def explaining(ops: str) -> str:
    """The key of the row that speaks of these ops, or nothing."""
    return next((key for key, row in TABLE.items() if row.ops and re.search(row.ops, ops, re.IGNORECASE)), "")
