"""The events that the step tracker turns a script's doings into, and what they carry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from samerun.frameworks.protocols import Module, Reader, Tensor
from samerun.record.resume import StateRole


@dataclass
class Update:
    """One update of an optimizer."""

    optimizer: Any
    with_closure: bool = False
    """The forward and backward passes run inside the update."""
    scaled: bool = False
    """A gradient scaler decides whether it is made."""
    skipped: bool = False
    """The weights were left alone. A listener that makes it so sets this, for the listeners after it."""
    by_engine: bool = False
    """An engine such as DeepSpeed's makes it. The gradients have only now been reduced to this rank's shards."""


@dataclass(frozen=True)
class Save:
    """What a script is about to save, by a framework or by safetensors."""

    model: dict[str, Tensor]
    """Weights, and what a state dict holds beside them, by their paths in the saved object."""
    others: dict[str, Tensor]
    """Such as predictions, statistics or a history. Generator states and single numbers are not among them."""
    vocabularies: Sequence[Sequence[str]] = ()
    """Lists of distinct names, such as those of the classes. A table from names to numbers counts as its list."""

    @property
    def is_model(self) -> bool:
        return bool(self.model)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The model's, and the other matrices."""
        return self.model | {name: tensor for name, tensor in self.others.items() if len(tensor.shape) > 1}


class ByHand:
    """An update that the script writes itself. It lists its parameters as an optimizer of either framework does."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.before: dict[int, int] = {}
        """The digests of the tensors as the backward pass left them, by id."""
        self.former: dict[int, int] = {}
        """Where the update makes new tensors, the id of the one that each replaces."""

    @property
    def param_groups(self) -> list[dict[str, list[Tensor]]]:
        return [{"params": self.parameters}]

    _param_groups = param_groups

    def origins(self) -> list[int]:
        """For each parameter, the id of the tensor that got the gradient."""
        return [self.former.get(id(parameter), id(parameter)) for parameter in self.parameters]


class Listener:
    """One method for each event. A listener derives from this class alone, and overrides the events that it needs.

    The tracker calls the listeners in their order, one thread at a time, and as samerun's own work: the modules and
    ops that a listener runs cause no further events.
    """

    ESSENTIAL: ClassVar[bool] = False
    """It is part of the training. It is still called once recording has failed, and its exceptions reach the script."""

    def module_built(self, module: Module) -> None: ...

    def object_built(self, role: StateRole, thing: Any) -> None:
        """An optimizer, a scheduler or a gradient scaler. Each constructor of its class and its bases reports it."""

    def engine_built(self, name: str, optimizer: Any) -> None:
        """An engine such as DeepSpeed's has taken over the optimizer."""

    def loading(self, thing: Any) -> None:
        """A state dict is about to be loaded into a module, an optimizer, a scheduler or a gradient scaler."""

    def optimizer_loading(self, optimizer: Any, state: object) -> None:
        """Follows `loading` for an optimizer."""

    def epoch_begins(self, loader: Any) -> None:
        """A pass over a loader begins, for training or for an evaluation."""

    def fetch_begins(self, indices: object) -> None:
        """A loader is about to read and collate these samples."""

    def fetch_ended(self) -> None: ...

    def call_begins(self, module: Module, inputs: object) -> None:
        """An outermost module is called. `inputs` holds the arguments and the keyword arguments."""

    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        """An outermost call has returned."""

    def evaluated(self, module: Module, inputs: object, outputs: object) -> None:
        """Follows `call_ended`, for a module in evaluation mode or a call without gradients."""

    def serializing(self, thing: object) -> None:
        """A framework or safetensors is given this object to save. `saving` follows, if it holds tensors."""

    def saving(self, save: Save) -> None:
        """Tensors are about to be written to a file or a buffer."""

    def targets_given(self, targets: object) -> None:
        """A loss outside any module was given these targets."""

    def tensor_read(self, tensor: Tensor, reader: Reader) -> None:
        """A tensor's values leave the framework, as by `item`, `numpy` or printing."""

    def non_finite_read(self, tensor: Tensor) -> None:
        """The script reads or tests a single number, which is not finite."""

    def scaling(self, scaler: Any, losses: object) -> None:
        """A gradient scaler that is switched on is given these losses."""

    def backward_begins(self, losses: object) -> None:
        """A call of `backward`, or a call of `grad` that stands for one."""

    def backward_ended(self) -> None:
        """A call of `backward` has returned."""

    def update_begins(self, update: Update) -> None: ...

    def update_ended(self, update: Update) -> None:
        """It ends the step."""

    def hand_update_expected(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        """A backward pass has ended in a script without an optimizer. `gradients` go by the ids of their tensors."""

    def hand_update_seen(self, update: ByHand) -> None:
        """It ends the step. It is seen late, so the modules called since the backward pass belong to the next step."""

    def hand_update_cancelled(self) -> None:
        """The first optimizer has been built, so the backward passes so far lead to no update by hand."""

    def step_ended(self) -> None:
        """The tracker has counted the step."""

    def last_weights(self, parameters: list[Tensor]) -> None:
        """The parameters of the latest update, as their optimizer is freed or the run ends.

        The garbage collector may cause this in any thread and amid another event. If it raises, it comes again.
        """

    def script_ended(self) -> None:
        """The process is exiting, whether it has trained or not."""

    def run_ended(self) -> None:
        """A process that has trained is exiting, or is about to be halted."""

    def forked(self) -> None:
        """This process is a new fork, and counts its steps from 0."""
