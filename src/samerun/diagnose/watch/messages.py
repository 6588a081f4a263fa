"""Put an overflow into words: what the op did to which values, and what to change."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from samerun.callsite import place
from samerun.findings import Stage
from samerun.record.steps import Step
from samerun.record.watch import Blame, Fault, Symptom, TensorStats

_ROWS_SHOWN, _STEPS_SHOWN = 12, 6
_RUNAWAY = 100
"""A gradient norm that has grown so many times shows a training that diverges."""
_STEADY, _FEWEST_STEADY = 10, 3
"""A training is steady while its loss and norms stay below so many times their median, over at least so many steps."""
_HUGE = 1e15
_HALF, _HALF_ENDS = "float16", 65504
_DIVERGES = "lower the learning rate or warm up for longer, clip the gradient norm, and bound the activations"


class Advice(NamedTuple):
    message: str
    fix: str


# By the op's name without its framework: what goes wrong in it, and the cure.
_FORWARD = {
    r"log(2|10|1p)?|xlogy|logit": Advice(
        "The logarithm is not finite at or below 0.",
        "use log_softmax, logsigmoid or a loss that takes logits; otherwise clamp the argument to at least 1e-12",
    ),
    r"exp(2|m1)?|cosh|sinh": Advice(
        "The exponential overflows above 88 in float32, and above 11 in float16.",
        "subtract the maximum first, or use logsumexp, log_softmax or softplus; otherwise clamp the argument",
    ),
    r"(true|floor)?_?div(ide)?|reciprocal|rsqrt|addcdiv|remainder": Advice(
        "It divides by zero, or by too small a number.",
        "keep the divisor away from 0: clamp a count to at least 1, or add a small epsilon to a norm or deviation",
    ),
    r"sqrt|(elementwise_)?pow": Advice(
        "A root of a negative number is NaN, and a power can overflow.", "clamp the base to a range that is valid"
    ),
    r"a(cos|sin|tanh|cosh)": Advice("Its argument lies outside its domain.", "clamp it to [-1 + 1e-6, 1 - 1e-6]"),
    r"nll_loss.*|cross_entropy.*": Advice(
        "When every label is ignored or has weight 0, the mean divides 0 by 0.",
        'drop examples that have no label left, or use reduction="sum" and divide by a count clamped to at least 1',
    ),
    r"(nan)?mean|std.*|var.*": Advice(
        "The mean of no values, and the deviation of one, are NaN.",
        "skip the term when the selection is empty, or divide a sum by a count clamped to at least 1",
    ),
    r"_?ctc_loss|warpctc": Advice(
        "A target is longer than its input allows.", "drop such examples, or pass zero_infinity=True"
    ),
    r"empty.*|new_empty.*": Advice("Its memory is not initialised.", "use zeros, or fill every element"),
}
_BACKWARD = {
    r"r?sqrt|(elementwise_)?pow|.*norm|std.*|var.*|.*dist.*|hypot|abs": Advice(
        "The slope of a root is infinite at 0, as in the distance between equal points or the deviation of a constant.",
        "add a small epsilon under the root, as in sqrt(x + 1e-12) or sqrt(var + 1e-5)",
    ),
    r"a(cos|sin|tanh|cosh)": Advice(
        "Its slope is infinite at -1 and 1.", "clamp the argument to [-1 + 1e-6, 1 - 1e-6]"
    ),
    r"atan2|angle": Advice("Its slope is not defined at the origin.", "add a small epsilon to one argument"),
    r".*(svd|eig).*": Advice("Its gradient divides by the gaps between equal values.", "add a little noise or a ridge"),
}
_DISCARDED = Advice(
    "The forward pass discards the result, but the backward pass multiplies it by 0, and 0 times inf or NaN is NaN.",
    "make the op's input safe before it runs, as in where(ok, x, 1), instead of only selecting from its result",
)
_STEEP = Advice(
    "Its result is finite, but its slope at these inputs is not.",
    "keep the inputs away from where the op is steepest: clamp a divisor or the argument of a logarithm to 1e-12",
)
_SPIKE = Advice(
    "This step's gradient is finite but huge, and no earlier step shows a training that diverges.",
    "look for an outlier or an unscaled feature in this step's batch, and clip the gradient norm before the update",
)
_SUDDEN = Advice(
    "The values have outgrown their type within this step, and no earlier step shows a training that diverges.",
    "look at what sets this step apart: a long input, the scale of a feature, a jump in the rate; keep long products "
    "and sums of exponentials in log space, with logsumexp; otherwise scale or clamp the values",
)
TRANSIENT = Advice(
    "The fault was transient: computed again from the same inputs, weights and random draws, the step was finite. "
    "That points at a race, at memory that is read before it is written, or at the hardware.",
    "run `samerun check` to find a race; otherwise look at the device's error counts, and resume on another device",
)


def values(stats: TensorStats) -> str:
    counts = ((stats.nan, "NaN"), (stats.plus_inf, "inf"), (stats.minus_inf, "-inf"))
    return " and ".join(f"{count} {name}" for count, name in counts if count)


def describe(stats: TensorStats) -> str:
    parts = [f"from {stats.low:.3g} to {stats.high:.3g}"] if stats.low is not None else []
    if stats.zeros:
        parts.append(f"{stats.zeros} of them 0")
    if not stats.finite:
        parts.append(values(stats))
    return f"{stats.dtype} {list(stats.shape)}: {', '.join(parts)}"


def _by_op(table: dict[str, Advice], op: str | None) -> Advice | None:
    name = (op or "").partition(".")[2].removeprefix("_foreach_").rstrip("_")
    return next((words for pattern, words in table.items() if re.fullmatch(pattern, name)), None)


def _largest(blame: Blame) -> float:
    return max((abs(end) for each in blame.operands for end in (each.low, each.high) if end is not None), default=0)


def _unmade(blame: Blame) -> Advice:
    if blame.holder is not None:
        message = f"{blame.holder} held {values(blame.result)} before this ran."
        return Advice(message, "correct its initial or computed value, or load a checkpoint from before the overflow")
    if blame.untraced:
        where = "They first appear at this line." if blame.line_found else "This is the first line seen to use them."
        return Advice(
            f"Code that cannot be traced, such as a custom kernel or numpy, wrote {values(blame.result)} during the "
            f"forward pass. {where}",
            "test that code on the saved batch and weights: see what it returns for the extremes of its inputs",
        )
    if blame.stage is Stage.DATA:
        how = "They first appear at this line." if blame.line_found else "This is the first line seen to use them."
        return Advice(
            f"The data holds {values(blame.result)}. {how}",
            "drop or fill the missing and infinite values where the data is made, and assert that it is finite",
        )
    if blame.stage in (Stage.UPDATE, Stage.SAVE):
        how = "They first appear at this line." if blame.line_found else "This is the first line seen to use them."
        return Advice(
            f"No traced op made these {values(blame.result)}: they come from a file, numpy or an earlier step. {how}",
            "check the values that this line takes in; if they come from a checkpoint, use an earlier one",
        )
    return Advice(
        f"This line was given {values(blame.result)} by code that cannot be traced, such as numpy, an extension or "
        "another process.",
        "check the values that this line takes in",
    )


def _masked(blame: Blame) -> Advice:
    source = f" in {blame.holder}" if blame.holder else f" from {place(blame.mask_site)}" if blame.mask_site else ""
    by_hand = len(blame.operands) == 2 and all(each.minus_inf for each in blame.operands)  # as in x - x.max()
    if by_hand or re.search("softmax|attention|logsumexp", blame.op or ""):
        return Advice(
            f"The -inf mask{source} covers a whole row, so nothing is left to normalise over.",
            "leave at least one position of each row unmasked, drop empty rows, or mask with a large finite number",
        )
    return Advice(
        f"An infinite constant{source} is selected or computed with here.",
        "use a large finite number such as -1e4, or make sure that no label or product meets a forbidden entry",
    )


def _in_optimizer(blame: Blame, history: Sequence[Step]) -> Advice | None:
    """What the optimizer's settings explain. Otherwise its ops are ops like any other."""
    if re.search(r"lr=-?(nan|inf)", blame.settings):
        return Advice("The learning rate is not finite.", "correct the schedule: look for 0/0 or a root of a negative")
    divides_by_zero = "div" in (blame.op or "") and bool(blame.operands) and blame.operands[-1].zeros > 0
    if divides_by_zero or "adam" in (blame.op or ""):
        if re.search(r"eps=0\b(?!\.)", blame.settings):
            return Advice("With an epsilon of 0, a gradient of 0 gives 0/0.", "give the optimizer an eps above 0")
        if blame.result.dtype == _HALF:
            return Advice(
                "In float16 an epsilon below 6e-8 and the squares of small gradients round to 0, so it divides by 0.",
                "keep the weights in float32 and use autocast, or use bfloat16, or raise the optimizer's eps to 1e-4",
            )
    return _SPIKE if _largest(blame) > _HUGE and history and _is_steady(history) else None


def _columns(history: Sequence[Step]) -> list[tuple[float | None, ...]]:
    """The losses, the gradient norms and the weight norms."""
    return list(zip(*((step.loss, *(step.norms or (None, None))) for step in history), strict=True))


def _runs_away(history: Sequence[Step]) -> bool:
    norms = [step.norms[0] for step in history if step.norms and step.norms[0]]
    return bool(norms) and norms[-1] > _RUNAWAY * min(norms)


def _is_steady(history: Sequence[Step]) -> bool:
    """Whether the updates so far are beyond suspicion, as they are before the first."""
    if len(history) < _FEWEST_STEADY:
        return not history
    columns = ([abs(number) for number in column if number is not None] for column in _columns(history))
    return all(sizes[-1] <= min(_STEADY * statistics.median(sizes), _HUGE) for sizes in columns if sizes)


def _cause(blame: Blame, history: Sequence[Step]) -> Advice:
    if blame.masked:
        return _masked(blame)
    if blame.settings and (advice := _in_optimizer(blame, history)):
        return advice
    if blame.result.dtype == _HALF and re.search("copy|cast", blame.op or "") and _largest(blame) > _HALF_ENDS:
        return Advice("float16 ends at 65504.", "keep this tensor in float32, or use bfloat16")
    if any(map(math.isnan, blame.constants)):
        return Advice("It is given a plain number that is NaN.", "correct the number where it is computed")
    if blame.constants and blame.result.nan:
        return Advice("0 times an infinite constant is NaN.", "use masked_fill or where, or a large finite number")
    if blame.constants and re.search("mul|add|sub", blame.op or ""):
        return Advice("It is given a plain number that is infinite.", "correct the number where it is computed")
    known = _by_op(_FORWARD, blame.op)
    if blame.stage is Stage.BACKWARD and blame.discarded:
        known = _DISCARDED
    elif blame.stage is Stage.BACKWARD and not blame.hand_written:
        known = _by_op(_BACKWARD, blame.op) or ((known and _STEEP) if blame.forward_finite else _DISCARDED)
    if _largest(blame) > _HUGE and _is_steady(history):
        return _SUDDEN
    if _largest(blame) > _HUGE or (known is None and _runs_away(history)):
        return Advice("The values have outgrown their type: the training diverges.", _DIVERGES)
    if known is None and blame.result.dtype == _HALF:
        return Advice("float16 ends at 65504.", "run this part in float32 or bfloat16, or scale its inputs down")
    return known or Advice("Its inputs are finite.", "keep its inputs in the range where it is defined, and scale them")


def explain(blame: Blame, history: Sequence[Step]) -> Advice:
    if not blame.made:
        return _unmade(blame)
    cause = _cause(blame, history)
    subject = blame.op
    if blame.stage is Stage.BACKWARD and blame.hand_written:
        subject = f"{blame.op}, in a backward function of your own,"
    elif blame.stage is Stage.BACKWARD and not blame.discarded:
        subject = f"The gradient of {blame.op}"
    return Advice(f"{subject} gave {values(blame.result)}. {cause.message}", cause.fix)


def untraced(fault: Fault) -> tuple[Stage, Advice]:
    """What the first run alone shows."""
    again = "; to have the op named, make the run repeat first (`samerun check`), and watch it again"
    if fault.in_batch and not fault.symptom.follows_update:
        return Stage.DATA, Advice("The batch held values that are not finite.", "check the saved batch" + again)
    stages = {Symptom.GRADIENTS: Stage.BACKWARD, Symptom.SAVED: Stage.SAVE, Symptom.EVALUATION: Stage.EVALUATION}
    stage = stages.get(fault.symptom, Stage.UPDATE if fault.symptom.follows_update else Stage.FORWARD)
    message = "This is the line at which it showed; the op that made it is not known."
    return stage, Advice(message, "run the model on the saved batch and weights" + again)


def rows(indices: Sequence[int]) -> str:
    more = f", and {len(indices) - _ROWS_SHOWN} more" if len(indices) > _ROWS_SHOWN else ""
    return f"batch rows: {', '.join(map(str, indices[:_ROWS_SHOWN]))}{more}"


def growth(history: Sequence[Step]) -> list[str]:
    """A table of the last steps, after an earlier one for scale."""
    if not history:
        return []
    shown = [*history[:-_STEPS_SHOWN][:1], *history[-_STEPS_SHOWN:]]
    table = [["step", *(str(step.index) for step in shown)]]
    for name, numbers in zip(("loss", "gradient norm", "weight norm"), _columns(shown), strict=True):
        if any(number is not None for number in numbers):
            table.append([name, *("" if number is None else f"{number:.3g}" for number in numbers)])
    return [f"{name:<13}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in table]
