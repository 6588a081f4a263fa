"""What `align` asks of a framework in order to compare by sample: shards, switches and exports."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from samerun.frameworks.align import mark
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, Wrap
from samerun.record.align.by_sample import Line
from samerun.record.align.sketches import Array

AfterImport = Callable[[str, Callable[[], None]], None]


class Shard(NamedTuple):
    """The elements of one weight that a tensor of this process holds."""

    shape: tuple[int, ...]
    places: slice | Array
    """In the flattened weight."""
    within: slice | None = None
    """In the tensor, if that holds several weights."""
    slot: tuple[Module, str] | None = None
    """The layer and the attribute that the weight belongs to, if the tensor is not that attribute itself."""


class Master(NamedTuple):
    """This rank's part of the float32 copy that an engine such as DeepSpeed keeps of a weight."""

    shard: Shard
    values: Tensor
    gradient: Tensor | None
    """Unscaled and clipped. There is one only while the optimizer steps the group that holds the copy."""
    stepped: Tensor | None
    """The optimizer's flat parameter, of which the copy is a part."""


class Switches(Protocol):
    """What a script does that may make two runs of one model differ."""

    def did(self, what: str) -> None:
        """One of the things that `Line` lists."""

    def computes_in(self, epsilon: float) -> None:
        """Mixed precision is switched on."""

    def deals_samples(self, seed: int) -> None:
        """A sampler is built that shuffles with this seed, and deals the samples out to the ranks."""

    def loading(self, state: object) -> None:
        """A module is about to load this state dict."""

    def gathering(self) -> None:
        """A tensor is about to be gathered from all ranks."""

    def clipping(self, limit: float) -> None:
        """The gradients are about to be clipped to this norm."""

    def stepping(self) -> None:
        """Within an update, an optimizer has its final gradients: its closure has returned, or an engine steps it."""

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        """Entered while a model is traced or scripted."""


class SampleAdapter(Protocol):
    def follow_switches(self, switches: Switches, after_import: AfterImport) -> None: ...

    def shards(self, modules: Sequence[Module]) -> Callable[[Tensor], list[Shard] | None]:
        """A function that tells what a tensor of these modules or their optimizers holds. None for a whole weight."""

    def masters(self, optimizer: Any) -> list[tuple[Tensor, Master]] | None:
        """The parameters of an optimizer that an engine has taken over, each with its copy. None for any other."""

    def local(self, tensor: Tensor) -> Tensor:
        """As a plain tensor, in the same memory."""

    def on_gradient(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None: ...

    def is_export(self, module: Module) -> bool: ...

    def is_data_parallel(self, module: Module) -> bool: ...

    def dealt_order(self, size: int, seed: int, epoch: int) -> list[int]:
        """The order in which the framework's sampler for several ranks goes through a data set."""


def adapter(framework: str) -> SampleAdapter:
    module: SampleAdapter = importlib.import_module(f"samerun.frameworks.{framework}.align_by_sample")
    return module


def exporting(switches: Switches) -> Wrap:
    """For a function whose first argument is the model to export."""

    def wrap(original: Function) -> Function:
        def export(*args: Any, **kwargs: Any) -> Any:
            with switches.exporting(next(iter((*args, *kwargs.values())), None)):
                return original(*args, **kwargs)

        return export

    return wrap


def loader_built(switches: Switches, iterable_dataset: type) -> Callable[[Any], None]:
    def built(loader: Any) -> None:
        switches.did(Line.LOADER)
        mark(loader, "built")
        if isinstance(loader.dataset, iterable_dataset) and loader.num_workers > 1:
            switches.did(Line.STREAM_WORKERS)

    return built


def clipping(switches: Switches) -> Wrap:
    def wrap(original: Function) -> Function:
        def clip(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            switches.clipping(float(max_norm))
            return original(parameters, max_norm, *args, **kwargs)

        return clip

    return wrap
