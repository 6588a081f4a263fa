"""The device hash of many torch tensors in few kernel launches, since a launch costs more than most tensors' sums."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch

from samerun.frameworks.hashing import ROW, ROWS_AT_ONCE, row_sums, row_weights
from samerun.frameworks.protocols import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16}


@functools.cache
def _weights(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(row_weights()).to(device)


def _words(part: Tensor) -> Tensor:
    # A one-element tensor counts as contiguous whatever its stride, and `view` then refuses it.
    return part.detach().as_strided([part.numel()], [1]).view(_WORDS.get(part.element_size(), torch.int32))


def _word_count(part: Tensor) -> int:
    return int(part.nbytes // min(part.element_size(), 4))


def _sums(alike: Sequence[Tensor]) -> list[Tensor]:
    """The row sums of tensors of one type and shape, tensor after tensor. A product with the weights widens a word."""
    count, weights = _word_count(alike[0]), _weights(alike[0].device)
    if len(alike) == 1:
        return row_sums(_words(alike[0]), count, weights, lambda block: block)
    words, rest = _words(torch.stack(list(alike))).view(len(alike), count), count % ROW
    if count < ROW:
        return [(words * weights[:count]).sum(1)]
    sums = (words[:, : count - rest].unflatten(1, (-1, ROW)) * weights).sum(2)
    if rest:
        sums = torch.cat([sums, (words[:, -rest:] * weights[:rest]).sum(1, keepdim=True)], 1)
    return [sums.view(-1)]


def _stacks(parts: Sequence[Tensor]) -> Iterator[list[int]]:
    """The positions of parts that can be summed as one."""
    kinds: dict[object, list[int]] = {}
    for at, part in enumerate(parts):
        kinds.setdefault((part.dtype, part.shape), []).append(at)
    for positions in kinds.values():
        if count := _word_count(parts[positions[0]]):
            height = max(1, ROW * ROWS_AT_ONCE // count)
            yield from (positions[start : start + height] for start in range(0, len(positions), height))


def summed(parts: Sequence[Tensor]) -> list[tuple[bytes, int]]:
    """For each of these contiguous tensors on one device: its row sums, and its number of words."""
    results, stacks = [(b"", 0)] * len(parts), list(_stacks(parts))
    if not stacks:
        return results
    # Under autocast, `stack` refuses the other half precision.
    with torch.no_grad(), torch.autocast(parts[0].device.type, enabled=False):
        sums = [each for stack in stacks for each in _sums([parts[at] for at in stack])]
        # One transfer, since each one waits for the device.
        data = (torch.cat(sums) if len(sums) > 1 else sums[0]).cpu().numpy().tobytes()
    start = 0
    for stack in stacks:
        count = _word_count(parts[stack[0]])
        size = 8 * -(-count // ROW)
        for at in stack:
            results[at], start = (data[start : start + size], count), start + size
    return results
