"""Two ways to read padded sentences with LSTMs. In both, padding never reaches a token's output."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from samerun.models.crf import token_mask
from samerun.models.dropout import Dropout

Activation = Literal["tanh", "sigmoid", "relu", "linear"]
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "linear": lambda value: value,
}


class Activations(NamedTuple):
    candidate: Activation
    gate: Activation
    cell: Activation


def _mirrored(lengths: Tensor, width: int) -> Tensor:
    """The flat positions that turn each sentence round and leave its padding in place."""
    at, rows = (torch.arange(size, device=lengths.device) for size in (width, len(lengths)))
    return rows[:, None] * width + torch.where(at < lengths[:, None], lengths[:, None] - 1 - at, at)


def _taken(values: Tensor, positions: Tensor) -> Tensor:
    return functional.embedding(positions, values.flatten(0, 1))


class Bidirectional(nn.Module):
    """The directions are separate modules, because packed sequences would leave the CPU's fused kernel."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        widths = [inputs] + [2 * hidden] * (layers - 1)
        self.rightward = nn.ModuleList(nn.LSTM(width, hidden, batch_first=True) for width in widths)
        self.leftward = nn.ModuleList(nn.LSTM(width, hidden, batch_first=True) for width in widths)
        self.dropout, self.width = Dropout(dropout), 2 * hidden

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        mirrored = _mirrored(lengths, values.shape[1])
        for rightward, leftward in zip(self.rightward, self.leftward, strict=True):
            # Not every processor has this kernel in bfloat16.
            with torch.autocast(values.device.type, enabled=False):
                values = values.to(rightward.weight_ih_l0.dtype)
                states = rightward(values)[0], _taken(leftward(_taken(values, mirrored))[0], mirrored)
            values = self.dropout(torch.cat(states, 2))
        return values


class Peephole(nn.Module):
    """An LSTM whose gates see the cell. It takes the inputs of the candidate and the three gates, side by side.

    With those inputs as m, and the peephole weights as w:

        a, i, f, o = m[t] + U h[t-1] + b
        c[t] = gate(i + w_i * c[t-1]) * candidate(a) + gate(f + w_f * c[t-1]) * c[t-1]
        h[t] = gate(o + w_o * c[t]) * cell(c[t])
    """

    def __init__(self, hidden: int, activations: Activations) -> None:
        super().__init__()
        self.recurrent = nn.Parameter(torch.empty(hidden, 4 * hidden).uniform_(-(hidden**-0.5), hidden**-0.5))
        self.peepholes = nn.Parameter(torch.zeros(3, hidden))
        self.bias = nn.Parameter(torch.zeros(4 * hidden))
        self.activations = activations

    def forward(self, inputs: Tensor, running: list[int]) -> Tensor:
        """`inputs` holds all first tokens, then all second ones, and so on: `running` of each, longest sentence first.

        A sentence that has ended is not computed further, since an unbounded cell could overflow on its padding.
        """
        squash_candidate, squash_gate, squash_cell = (_FUNCTIONS[name] for name in self.activations)
        to_input, to_forget, to_output = self.peepholes
        state = cell = inputs.new_zeros(running[0], len(self.recurrent))
        states = []
        for arriving in (inputs + self.bias).split(running):
            if len(arriving) < len(state):
                state, cell = state[: len(arriving)], cell[: len(arriving)]
            candidate, admit, keep, emit = torch.addmm(arriving, state, self.recurrent).chunk(4, 1)
            admit, keep = squash_gate(admit.addcmul(to_input, cell)), squash_gate(keep.addcmul(to_forget, cell))
            cell = (keep * cell).addcmul(admit, squash_candidate(candidate))
            state = squash_gate(emit.addcmul(to_output, cell)) * squash_cell(cell)
            states.append(state)
        return torch.cat(states)


class Stacked(nn.Module):
    """Layers of alternating direction. Each reads a mix of the input and the output of the one below."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float, activations: Activations) -> None:
        super().__init__()
        self.width = 5 * hidden
        widths = [inputs] + [self.width] * (layers - 1)
        self.mixes = nn.ModuleList(nn.Linear(width, 4 * hidden) for width in widths)
        self.lstms = nn.ModuleList(Peephole(hidden, activations) for _ in widths)
        self.dropout = Dropout(dropout)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        rows, width, _ = values.shape
        longest_first = lengths.argsort(descending=True, stable=True)
        live = token_mask(lengths[longest_first], width).T
        running = [count for count in live.sum(1).tolist() if count]
        mirrored = _mirrored(lengths, width)
        leftward = mirrored[longest_first].T[live]
        rightward = mirrored.flatten()[leftward]
        place = torch.zeros_like(mirrored.flatten()).index_copy(0, rightward, torch.arange(len(rightward)).to(lengths))
        turned = place[leftward]  # its own inverse
        values = _taken(values, rightward)
        for mix, lstm, turn in zip(self.mixes, self.lstms, itertools.cycle((False, True))):
            mixed = mix(values)
            states = (
                lstm(mixed.index_select(0, turned), running).index_select(0, turned) if turn else lstm(mixed, running)
            )
            values = torch.cat([mixed, self.dropout(states)], 1)
        return values.new_zeros(rows * width, self.width).index_copy(0, rightward, values).view(rows, width, -1)
