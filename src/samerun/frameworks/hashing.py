"""The two hashes behind a fingerprint: XXH3 for main memory, and a sum of products for accelerators."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import xxhash

HOST_HASH = "xxh3-64"
DEVICE_HASH = "odd-products-64"
MASK = 2**64 - 1

ROW = 65_536
"""The device hash multiplies each row of this many 32-bit words by fixed odd weights, and sums with wraparound."""
ROWS_AT_ONCE = 64
"""Bounds the 64-bit products that are held at one time to 32 MB."""

_BLOCK = 2**20
_ALL_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1)).cast("B")
"""Starts at address 1, since a buffer may not start at 0."""


@functools.lru_cache(maxsize=4096)
def describe(dtype: object, shape: tuple[int, ...]) -> int:
    """A digest of type and shape, which seeds the digest of the values."""
    return xxhash.xxh3_64_intdigest(f"{dtype}{tuple(shape)}".encode())


def plain_digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def digest_of_numbers(numbers: Sequence[float], seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers)}d", *numbers), seed)


def host_digest(address: int, size: int, seed: int) -> int:
    """Hash memory in place: a copy would take longer than the hash."""
    memory = _ALL_MEMORY[address - 1 : address - 1 + size]
    if size <= _BLOCK:
        return xxhash.xxh3_64_intdigest(memory, seed)
    # Back to front: the end of what a kernel has just written is the part that is still in the cache.
    starts = reversed(range(0, size, _BLOCK))
    return mix(seed, [xxhash.xxh3_64_intdigest(memory[start : start + _BLOCK]) for start in starts])


def mix(seed: int, values: Iterable[int]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join((value & MASK).to_bytes(8, "little") for value in values), seed)


def mix_rows(digest: int, sums: bytes, count: int) -> int:
    """Fold in the 64-bit row sums of a tensor of `count` words, in the blocks in which `row_sums` gives them."""
    whole = count // ROW * 8
    for start in range(0, whole, ROWS_AT_ONCE * 8):
        digest = xxhash.xxh3_64_intdigest(sums[start : min(whole, start + ROWS_AT_ONCE * 8)], digest)
    return xxhash.xxh3_64_intdigest(sums[whole:], digest) if count % ROW else digest


@functools.cache
def row_weights() -> Any:
    """The odd 64-bit weights, as a numpy array. They come from a hash, so no library's generator can change them."""
    import numpy

    words = [xxhash.xxh3_64_intdigest(index.to_bytes(4, "little")) | 1 for index in range(ROW)]
    return numpy.array(words, dtype=numpy.uint64).view(numpy.int64)


def row_sums(words: Any, count: int, weights: Any, widen: Callable[[Any], Any]) -> list[Any]:
    """One weighted sum per row of a flat integer tensor of either framework, left on its device."""
    whole, sums = count - count % ROW, []
    for start in range(0, whole, ROW * ROWS_AT_ONCE):
        block = words[start : min(whole, start + ROW * ROWS_AT_ONCE)]
        sums.append((widen(block).reshape([-1, ROW]) * weights).sum(1))
    if whole < count:
        sums.append((widen(words[whole:]) * weights[: count - whole]).sum().reshape([1]))
    return sums
