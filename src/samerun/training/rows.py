"""The gradient of an embedding table, as only the rows that a step has looked up.

They are a few hundred of tens of thousands, so adding, scaling, measuring and hashing them costs next to nothing.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy

from samerun.frameworks.backend import Array, Tensors
from samerun.frameworks.protocols import Tensor


@dataclass(frozen=True)
class Rows:
    numbers: Array
    """Ascending, and each only once."""
    values: Array
    table_size: int
    tensors: Tensors

    def _among(self, numbers: Array) -> Array:
        # Adding -0.0 changes no bit of any number, so a sum is the same whichever process fills the gaps.
        values = numpy.full((len(numbers), *self.values.shape[1:]), -0.0, self.values.dtype)
        values[numpy.searchsorted(numbers, self.numbers)] = self.values
        return values

    def as_tensor(self, numbers: Array | None = None) -> Tensor:
        """With the rows of these numbers, which must include ours. By default with all the rows of the table."""
        return self.tensors.from_numpy(self._among(numpy.arange(self.table_size) if numbers is None else numbers))

    def __add__(self, other: Rows | Tensor) -> Rows | Tensor:
        if not isinstance(other, Rows):  # another micro-batch has used the table as a whole
            return self.as_tensor() + other
        numbers = numpy.union1d(self.numbers, other.numbers)
        with numpy.errstate(all="ignore"):  # what is not finite is reported later, by name
            return dataclasses.replace(self, numbers=numbers, values=self._among(numbers) + other._among(numbers))

    __radd__ = __add__
