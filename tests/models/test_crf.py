"""The CRF against brute force, and the LSTMs against their formulas."""

import itertools

import pytest
import torch

from samerun.models.crf import CRF, Allowed
from samerun.models.lstms import Activations, Bidirectional, Stacked

LENGTHS = torch.tensor([3, 1, 5, 2])


def drawn(module, scale=1.0):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, scale)
    return module


def padded_with(filler, values):
    return values.masked_fill((torch.arange(5) >= LENGTHS[:, None])[..., None], filler)


def path_scores(crf, emissions):
    paths = list(itertools.product(range(3), repeat=len(emissions)))
    start, moves, end, emissions = (tensor.double() for tensor in (crf.start, crf.transitions, crf.end, emissions))
    at = torch.tensor(paths)
    emitted = emissions[torch.arange(len(emissions)), at].sum(1)
    return paths, start[at[:, 0]] + emitted + moves[at[:, :-1], at[:, 1:]].sum(1) + end[at[:, -1]]


@pytest.mark.parametrize(("weights", "emitted"), [(1, 1), (1, 1000), (10, 100), (200, 1), (200, 1000)])
def test_loss_and_gradients_match_the_sum_over_all_paths(weights, emitted):
    crf = drawn(CRF(3), weights)
    emissions = padded_with(torch.nan, torch.randn(4, 5, 3) * emitted).requires_grad_()
    tags, expected = torch.randint(3, (4, 5)), []
    for row, length in enumerate(LENGTHS):
        paths, scores = path_scores(crf, emissions[row, :length])
        expected.append(scores.logsumexp(0) - scores[paths.index(tuple(tags[row, :length].tolist()))])
    ours, theirs, inputs = crf(emissions, tags, LENGTHS), torch.stack(expected).float(), [emissions, *crf.parameters()]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4)
    gradients = (torch.autograd.grad(loss.sum(), inputs) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("constrained", [False, True])
def test_viterbi_finds_the_best_allowed_path(constrained):
    crf = drawn(CRF(3))
    for _ in range(20):
        emissions = padded_with(torch.nan, torch.randn(4, 5, 3) * 2)
        allowed = Allowed(*(torch.rand(shape) < (0.6 if constrained else 1) for shape in (3, (3, 3), 3)))
        allowed.start[0] = allowed.transitions[0, 0] = allowed.end[0] = True
        for row, found in enumerate(crf.decode(emissions, LENGTHS, allowed if constrained else None)):
            paths, scores = path_scores(crf, emissions[row, : LENGTHS[row]])
            at = torch.tensor(paths)
            legal = allowed.start[at[:, 0]] & allowed.transitions[at[:, :-1], at[:, 1:]].all(1) & allowed.end[at[:, -1]]
            assert tuple(found) == paths[scores.masked_fill(~legal, -torch.inf).argmax()]


def test_a_long_sentence_keeps_its_precision_also_under_autocast():
    crf, tags, length = drawn(CRF(3)), torch.randint(3, (1, 1000)), torch.tensor([1000])
    emissions = (torch.randn(1, 1000, 3) + 8 * torch.nn.functional.one_hot(tags)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        single = crf(emissions, tags, length)
    assert single.item() == pytest.approx(crf.double()(emissions, tags, length).item(), abs=1e-3)


def test_the_bidirectional_form_equals_torchs_own_on_unpadded_sentences():
    ours, theirs = drawn(Bidirectional(3, 4, 2, 0.5)).eval(), torch.nn.LSTM(3, 4, 2, bidirectional=True)
    for name, parameter in theirs.named_parameters():
        kind, layer = name.removesuffix("_reverse").split("_l")
        parameter.data = getattr((ours.leftward if "reverse" in name else ours.rightward)[int(layer)], f"{kind}_l0")
    values = padded_with(7.0, torch.randn(4, 5, 3))
    for row, states in enumerate(ours(values, LENGTHS)):
        torch.testing.assert_close(states[: LENGTHS[row]], theirs(values[row, : LENGTHS[row]])[0])


def by_the_formulas(stack, values, candidate, gate, cell):
    for depth, (mix, lstm) in enumerate(zip(stack.mixes, stack.lstms, strict=True)):
        mixed, states, h, c = mix(values), {}, torch.zeros(4), torch.zeros(4)
        for at in sorted(range(len(values)), reverse=depth % 2 == 1):
            a, i, f, o = (mixed[at] + h @ lstm.recurrent + lstm.bias).chunk(4)
            c = gate(i + lstm.peepholes[0] * c) * candidate(a) + gate(f + lstm.peepholes[1] * c) * c
            states[at] = h = gate(o + lstm.peepholes[2] * c) * cell(c)
        values = torch.cat([mixed, torch.stack([states[at] for at in range(len(values))])], 1)
    return values


@pytest.mark.parametrize("names", [("relu", "sigmoid", "sigmoid"), ("tanh", "sigmoid", "relu")])
def test_the_stacked_form_follows_its_formulas_and_never_reads_padding(names):
    stack = drawn(Stacked(3, 4, 3, 0.5, Activations(*names)), 0.4).eval()
    values = padded_with(torch.nan, torch.randn(4, 5, 3))
    functions = [getattr(torch, name) for name in names]
    ours = torch.cat([states[:length] for states, length in zip(stack(values, LENGTHS), LENGTHS, strict=True)])
    theirs = torch.cat([by_the_formulas(stack, values[row, :length], *functions) for row, length in enumerate(LENGTHS)])
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(each.square().mean(), list(stack.parameters())) for each in (ours, theirs))
    torch.testing.assert_close(*gradients)
