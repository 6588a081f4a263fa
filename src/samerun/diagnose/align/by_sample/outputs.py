"""Compare what the models of two sides return for the same samples, in training and in evaluation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy

from samerun.diagnose.align.by_sample import samples
from samerun.diagnose.align.by_sample.pairing import Pairing, pair_samples
from samerun.diagnose.align.by_sample.samples import LoadedCall, Pair, Sample, root_mean_square
from samerun.record.align.sketches import MASKED, Array, norm, squeezed


class OutputError(NamedTuple):
    """Of the sample for which one of a model's outputs differs most."""

    names: tuple[str, str]
    error: float
    scale: float
    """The root mean square of the reference's values."""
    pair: Pair
    errors: dict[Pair, float]

    @property
    def label(self) -> str:
        name, model = self.names[1], self.pair.ref.call.call.model.rstrip(".")
        output = "output" if name == "0" else f"output {name}"
        return f"{output} of {model}" if model else output


class SampleWeight(NamedTuple):
    """Of a sample in the port's loss, told by the gradient of the loss with respect to the sample's outputs."""

    pair: Pair
    own: Array
    ref: Array
    in_padding: float
    """The share of the port's gradient that lies in the sample's padding."""


@dataclass
class ModelComparison:
    """The calls of one model within one step."""

    pairing: Pairing
    outputs: list[OutputError] = field(default_factory=list)
    guessed: list[Pair] = field(default_factory=list)
    """Samples whose inputs differ, paired in their order."""

    @property
    def calls(self) -> int:
        return len({pair.own.call for pair in (*self.pairing.pairs, *self.guessed)})


def factor(own: Array, ref: Array, within: float) -> float | None:
    """The number that turns the reference's values into the port's, if there is one."""
    with numpy.errstate(all="ignore"):
        own, ref = own.astype(float).reshape(-1), ref.astype(float).reshape(-1)
        ratio = float(own @ ref) / (float(ref @ ref) or math.nan)
        return ratio if math.isfinite(ratio) and norm(own - ratio * ref) <= within * norm(own) else None


def _scale(calls: set[LoadedCall], name: str) -> float:
    arrays = [call.outputs[name].astype(float).reshape(-1) for call in calls if name in call.outputs]
    values = numpy.concatenate(arrays)
    return root_mean_square(values[(values > MASKED) & (values < math.inf)])


def _overlap(own: Array, ref: Array, pair: Pair) -> float:
    """For an output whose positions are fewer than the input's, as after a stride: the error where both are real."""
    spans = []
    for ours, theirs in zip(own.shape, ref.shape, strict=True):
        real = min(ours * pair.length // pair.own.call.width, theirs * pair.length // pair.ref.call.width)
        spans.append(slice(None if ours == theirs else max(real, 1)))
    return root_mean_square(samples.difference(own[tuple(spans)], ref[tuple(spans)]))


def _error(pair: Pair, names: tuple[str, str], *, in_training: bool) -> float | None:
    """None for an output that does not belong to single samples, such as a loss."""
    own_call, ref_call = pair.own.call, pair.ref.call
    own, ref = own_call.outputs.get(names[0]), ref_call.outputs.get(names[1])
    slopes = ref_call.slopes.get(names[1]) if in_training else None
    if own is None or ref is None or (in_training and slopes is None):
        return None
    other_rows = own_call.rows != ref_call.rows
    if not ref.ndim or (other_rows and squeezed(own.shape) == squeezed(ref.shape) and pair.own.length == 1):
        return None
    ours, theirs = samples.views(own, pair.own, pair.length), samples.views(ref, pair.ref, pair.length)
    counted = None if slopes is None else samples.views(slopes, pair.ref, pair.length)
    if (found := samples.closest(ours, theirs, counted)) is not None:
        return found.error
    is_between_samples = other_rows and ref.shape[1:2] == (ref_call.rows,) and own.shape[1:2] == (own_call.rows,)
    if in_training or not ours or not theirs or is_between_samples or (other_rows and own.shape == ref.shape):
        return None
    if own_call.width != ref_call.width and ours[0].ndim == theirs[0].ndim:
        return _overlap(ours[0], theirs[0], pair)
    return math.inf


def _output_errors(pairs: Sequence[Pair], *, in_training: bool) -> Iterator[OutputError]:
    if not pairs:
        return
    for names in samples.matching_names(pairs[0].own.call.call.outputs, pairs[0].ref.call.call.outputs):
        found = ((pair, _error(pair, names, in_training=in_training)) for pair in pairs)
        if errors := {pair: error for pair, error in found if error is not None}:
            worst = max(errors, key=errors.__getitem__)
            yield OutputError(names, errors[worst], _scale({pair.ref.call for pair in errors}, names[1]), worst, errors)


def _mean_errors(pairing: Pairing) -> Iterator[OutputError]:
    """For a model that returns only a loss: its mean over all samples."""
    pair = pairing.pairs[0]
    for names in samples.matching_names(pair.own.call.call.outputs, pair.ref.call.call.outputs):
        own, ref = (
            numpy.mean([each.call.outputs[name].mean() for each in side if name in each.call.outputs])
            for side, name in zip((pairing.own, pairing.ref), names, strict=True)
        )
        error = float(samples.difference(own, ref)[0])
        yield OutputError(names, error, abs(float(ref)), pair, {pair: error})


def sample_weight(pair: Pair) -> SampleWeight | None:
    """None if the loss has no gradient for the sample on either side."""

    def views(tensors: Sequence[Array]) -> list[list[Array]]:
        return [samples.views(values, sample, pair.length) for values, sample in zip(tensors, pair, strict=True)]

    own_call, ref_call = pair.own.call, pair.ref.call
    own, ref, in_padding = [numpy.zeros(0)], [numpy.zeros(0)], 0.0
    for ours, theirs in samples.matching_names(own_call.call.slopes, ref_call.call.slopes):
        found = samples.closest(*views([own_call.outputs[ours], ref_call.outputs[theirs]]))
        if found is not None and ref_call.slopes[theirs].ndim:
            own_views, ref_views = views([own_call.slopes[ours], ref_call.slopes[theirs]])
            own.append(own_views[found.own_view].reshape(-1))
            ref.append(ref_views[found.ref_view].reshape(-1))
            if (row := norm(own_views[0])) and pair.own.length == pair.length:
                in_padding = max(in_padding, 1 - norm(own[-1]) / row)
    weight = SampleWeight(pair, numpy.concatenate(own), numpy.concatenate(ref), in_padding)
    return weight if weight.own.any() or weight.ref.any() else None


def by_model(calls: Sequence[LoadedCall]) -> dict[str, list[LoadedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[call.call.model].append(call)
    return groups


def in_training(own: Sequence[LoadedCall], ref: Sequence[LoadedCall], rounding: float) -> list[ModelComparison]:
    """Only the values that the loss depends on are compared. In the order in which the models are first called."""
    ours, theirs, found = by_model(own), by_model(ref), []
    for name, calls in ours.items():
        if others := theirs.get(name) or (list(ref) if len(ours) == len(theirs) == 1 else None):
            pairing = pair_samples(calls, others, rounding)
            found.append(ModelComparison(pairing, list(_output_errors(pairing.pairs, in_training=True))))
    return found


def _guesses(pairing: Pairing) -> list[Pair]:
    """Pair the samples whose inputs differ in their order, if both sides have as many after their warm-up calls."""
    own, ref = pairing.own_only, pairing.ref_only
    longer, extra = max(own, ref, key=len), abs(len(own) - len(ref))
    if not (own and ref) or (extra and (extra > len(longer) / 2 or longer[extra].row)):
        return []
    if len(pairing.own) == len(pairing.ref) and len({each.call.rank for each in (*own, *ref)}) == 1:
        in_order = list(map(Pair, pairing.own, pairing.ref))
        paired = set(pairing.pairs)
        if sum(each in paired for each in in_order) * 2 >= len(paired):  # the two go through their data alike
            return [each for each in in_order if each not in paired]
    if pairing.is_partial and pairing.pairs:  # the counterparts may be among those that were not searched
        return []
    return list(map(Pair, own[-len(ref) :], ref[-len(own) :]))


def _as_decoded(pairing: Pairing) -> Pairing | None:
    """A decoder with a cache is given only the last token of what one without is given whole. Pair those, in order."""
    if len(pairing.own) != len(pairing.ref) or not pairing.fields or not (pairing.own_only or pairing.ref_only):
        return None
    pairs = []
    for own, ref in zip(pairing.own, pairing.ref, strict=True):
        if own.call.width != ref.call.width and 1 not in (own.call.width, ref.call.width):
            return None
        pairs.append(pair := Pair(*(each._replace(start=each.call.width - 1, length=1) for each in (own, ref))))
        tokens = (
            samples.views(each.call.inputs[name], each, 1) for each, name in zip(pair, pairing.fields[0], strict=True)
        )
        if (found := samples.closest(*tokens)) is None or found.error:
            return None
    is_cached = any(own.call.width != ref.call.width for own, ref in pairs)
    return Pairing(pairing.own, pairing.ref, pairing.fields, pairs) if is_cached else None


def _best_fitting(pair: Pair, look_alikes: list[Sample], rounding: float) -> Pair:
    """Equal inputs may rightly give other outputs, as a token does after other tokens that a cache holds."""
    for names in samples.matching_names(pair.own.call.call.outputs, pair.ref.call.call.outputs):
        if (error := _error(pair, names, in_training=False)) is not None:
            if error <= rounding * _scale({pair.ref.call}, names[1]):
                return pair
            options = [Pair(pair.own, each) for each in look_alikes]
            return min(options, key=lambda each: _error(each, names, in_training=False) or 0.0)
    return pair


def evaluated(own: Sequence[LoadedCall], ref: Sequence[LoadedCall], rounding: float) -> ModelComparison:
    pairing = pair_samples(own, ref, rounding)
    pairing = _as_decoded(pairing) or pairing
    guessed = _guesses(pairing)
    settled, alike = {each.own for each in guessed}, pairing.look_alikes
    found = (each for each in pairing.pairs if each.own not in settled)
    pairs = [
        *(_best_fitting(each, alike[each.own], rounding) if each.own in alike else each for each in found),
        *guessed,
    ]
    errors = list(_output_errors(pairs, in_training=False))
    if not errors and pairing.pairs and not (pairing.own_only or pairing.ref_only):
        errors = list(_mean_errors(pairing))
    return ModelComparison(pairing, errors, guessed)


def joined(calls: Sequence[LoadedCall]) -> list[LoadedCall]:
    """The calls of a model's parts, as after a direct call of `forward`, as calls of the whole.

    Each begins with the inputs of the part that was called first, and ends with the outputs of the part before that
    one is called again.
    """
    found: list[LoadedCall] = []
    for each in calls:
        if each.call.model == calls[0].call.model:
            found.append(LoadedCall(replace(each.call, in_parts=True), each.rank, each.number, each.arrays))
        elif each.arrays.path == found[-1].arrays.path:
            found[-1].call.outputs = each.call.outputs
            found[-1].call.dropouts = found[-1].call.dropouts | each.call.dropouts
    return found
