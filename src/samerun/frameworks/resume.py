"""What the test of a resume asks of a framework."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from samerun.frameworks.protocols import Tensor


class ResumeAdapter(Protocol):
    LOAD_METHOD: str

    def is_statistic(self, name: str) -> bool:
        """The parameter of this name is a buffer in all but name."""

    def freeze(self, tensor: Tensor) -> Any:
        """A copy that can be pickled."""

    def thaw(self, frozen: Any) -> Tensor: ...

    def overwrite(self, tensor: Tensor, value: Tensor) -> None: ...

    def rebind(self, tensor: Tensor, value: Tensor) -> None:
        """Make `tensor` show `value`, of any shape, and leave the memory that it showed alone."""

    def fits_half(self, tensor: Tensor) -> bool:
        """It is float32, and a 16-bit type would hold its values exactly."""

    def put_gradient(self, parameter: Tensor, gradient: Tensor) -> None: ...

    def put_parameters(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        """Make it update these in place of its own, one for one."""

    def slots(self, optimizer: Any) -> dict[str, Any]: ...

    def put_slots(self, optimizer: Any, values: Mapping[str, Any]) -> None: ...

    def settings(self, optimizer: Any) -> dict[str, Any]: ...

    def put_settings(self, optimizer: Any, values: Mapping[str, Any]) -> None: ...

    def saved_with(self, optimizer: Any) -> tuple[bool, Any]:
        """Whether the optimizer's state dict holds its settings, and the scheduler that it holds, if any."""


def adapter(framework: str) -> ResumeAdapter:
    module: ResumeAdapter = importlib.import_module(f"samerun.frameworks.{framework}.resume")
    return module
