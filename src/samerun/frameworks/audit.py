"""What `audit` alone needs of a framework."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from samerun.callsite import direct_caller, is_users
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, Wrap, after_init, before, replace, replace_below

Array = Any
"""Of numpy."""
_FREEZING = {"requires_grad": False, "trainable": False, "stop_gradient": True}
_COLLECTIVES = ("all_", "alltoall", "broadcast", "gather", "reduce", "scatter", "barrier", "send", "recv")
_GATHERS = ("all_gather", "all_gather_into_tensor")
_IN_PLACE_COLLECTIVES = ("all_reduce", "reduce", "broadcast", "barrier")


class OpRole(Enum):
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    SIGMOID = auto()
    SOFTMAX_LOSS = auto()
    """It takes logits and applies a softmax."""
    LIKELIHOOD_LOSS = auto()
    """It takes log probabilities."""
    SIGMOID_LOSS = auto()
    ELEMENTWISE_LOSS = auto()
    GATHER = auto()
    """It picks values of its first argument by its last, as a hand-written loss picks the targets' scores."""
    ONE_HOT = auto()
    """It spreads out the indices among its arguments."""
    ADDITION = auto()
    SUBTRACTION = auto()
    RESHAPE = auto()
    DROPOUT = auto()
    """An op that drops values in this very call."""
    READ = auto()
    """The values leave the framework."""
    TEMPLATE = auto()
    """It takes only a shape or a type from its arguments."""
    CONVERSION = auto()
    """It takes values from its first argument alone."""
    OTHER = auto()


LOSSES = (OpRole.SOFTMAX_LOSS, OpRole.LIKELIHOOD_LOSS, OpRole.SIGMOID_LOSS, OpRole.ELEMENTWISE_LOSS)


class Op(NamedTuple):
    role: OpRole
    name: str
    inputs: list[Tensor]
    """For a loss, the prediction and then the target."""
    results: list[Tensor]
    numbers: Sequence[float] = ()
    """The Python floats among its positional arguments."""


OpSink = Callable[[Op], None]


class Group(NamedTuple):
    """Weights that an optimizer updates at one rate."""

    rate: float | None
    weights: list[Tensor]


class Worker(NamedTuple):
    number: int
    base_seed: int


@dataclass(frozen=True)
class Fetch:
    """A loader reads one batch, in whichever process."""

    dataset: Any
    indices: object
    is_stream: bool
    worker: Worker | None
    ended: threading.Event = field(default_factory=threading.Event)


class AuditEvents:
    """The events that only `audit` needs, beside those of the step tracker."""

    def op_ran(self, op: Op) -> None:
        """Only while ops are traced."""

    def group_added(self, optimizer: Any, group: dict[str, Any]) -> None:
        """Before the optimizer has read the group."""

    def gradients_cleared(self) -> None: ...

    def gradient_read(self) -> None:
        """By code other than the framework's."""

    def clip_begins(self, weights: list[Tensor], limit: object) -> None: ...

    def clip_ended(self) -> None: ...

    def mode_set(self, module: Module, training: bool) -> None: ...

    def marked_frozen(self, module: Module, attribute: str) -> None:
        """A module is given an attribute that would freeze a tensor."""

    def state_taken(self, module: Module, state: Mapping[str, Any]) -> None:
        """The user's own code has asked for a module's state dict."""

    def weights_loaded(self, module: Module, state: Mapping[str, Any], missing: Sequence[str]) -> None:
        """`missing` are the names of the module's tensors that got no value."""

    def loader_built(self, loader: Any) -> None: ...

    def indices_drawn(self, sampler: Any, position: int, indices: object) -> None:
        """A batch sampler gives the batch at this position of its pass."""

    def batch_delivered(self, dataset: Any, sampler: Any) -> None: ...

    def loader_exhausted(self, dataset: Any, sampler: Any) -> None: ...

    def reading_batch(self, fetch: Fetch) -> None: ...

    def batch_read(self, fetch: Fetch, batch: object) -> None: ...

    def shuffled(self, order: object) -> None:
        """The user's own code has drawn a permutation, or shuffled a sequence."""


Emit = Callable[..., None]
"""Takes a method of `AuditEvents`, and its arguments."""


class AuditAdapter(Protocol):
    def follow(self, emit: Emit, after_import: Callable[[str, Callable[[], None]], None]) -> None:
        """Install the hooks for `AuditEvents`, and switch compilers off, which would hide modules and ops."""

    def trace(self, sink: OpSink | None) -> OpSink | None:
        """Give this thread's ops to `sink` from now on. Returns the sink before."""

    def is_transforming(self) -> bool:
        """A transform such as `vmap` is running, whose tensors have no values of their own."""

    def experimenting(self, as_called: bool) -> AbstractContextManager[None]:
        """No gradients and no mixed precision, unless the script's own settings are to stay."""

    def copy(self, tensor: Tensor) -> Tensor:
        """It is cut off from the tensor's graph, and asks for a gradient if the tensor does."""

    def holding(self, weight: Tensor, values: Tensor) -> AbstractContextManager[None]:
        """The weight has other values for a while."""

    def with_noise(self, weight: Tensor) -> Tensor: ...

    def array(self, tensor: Tensor, most: int | None = None) -> Array | None:
        """A copy, with floats as float32. With `most`, a flat and even sample. None for a tensor that is not dense."""

    def like(self, array: Array, tensor: Tensor) -> Tensor: ...

    def is_zero(self, tensor: Tensor) -> bool: ...

    def is_half(self, tensor: Tensor) -> bool: ...

    def is_weight(self, tensor: Tensor) -> bool:
        """It is of the framework's class for parameters."""

    def is_sharded(self, module: Module) -> bool:
        """This rank holds only a part of the module's weights."""

    def replicated(self, module: Module) -> Module | None:
        """The model within a data-parallel wrapper. None for any other module."""

    def node(self, tensor: Tensor) -> object | None:
        """The key of the autograd node that made the tensor."""

    def nodes(self, losses: object) -> set[object]: ...

    def maker(self, tensor: Tensor) -> OpRole:
        """The op that made the tensor's values, whatever has only moved them since."""

    def was_unsqueezed(self, tensor: Tensor) -> bool: ...

    def time_axis(self, module: Module) -> int | None:
        """The axis along which a recurrent or attention layer reads a batch of sequences."""

    def drops(self, module: Module) -> bool:
        """The layer applies dropout in training mode."""

    def running_mean(self, module: Module) -> Tensor | None: ...

    def groups(self, optimizer: Any) -> list[Group]: ...

    def settings(self, optimizer: Any) -> list[dict[str, Any]]:
        """The dicts of the optimizer's groups."""

    def known_keys(self, optimizer: Any) -> list[str]: ...

    def updates_in_place(self, optimizer: Any) -> bool:
        """It is known to keep no more precise copy of its weights."""

    def loss_scale(self, scaler: Any) -> float: ...

    def drives(self, scheduler: Any, optimizer: Any) -> bool: ...

    def shuffles(self, sampler: Any) -> bool:
        """The sampler is set to shuffle."""


def adapter(framework: str) -> AuditAdapter:
    module: AuditAdapter = importlib.import_module(f"samerun.frameworks.{framework}.audit")
    return module


# The hooks that are alike in both frameworks.


def follow_gradient_reads(weight_class: type[Any], emit: Emit) -> None:
    inherited = weight_class.grad

    def read(weight: Tensor) -> Tensor | None:
        if not str(sys._getframe(1).f_globals.get("__name__")).startswith(("torch.", "paddle.", "samerun.")):
            emit(AuditEvents.gradient_read)
        return inherited.__get__(weight)

    weight_class.grad = property(read, inherited.__set__, inherited.__delete__)


def follow_freezing(module_class: type, emit: Emit) -> None:
    def setting(module: Module, name: str, value: object) -> None:
        if name in _FREEZING and value is _FREEZING[name]:
            emit(AuditEvents.marked_frozen, module, name)

    before(module_class, "__setattr__", setting)


def follow_clipping(owner: Any, is_tensor: Callable[[object], bool], emit: Emit) -> None:
    def clipping(original: Function) -> Function:
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            weights = [parameters] if is_tensor(parameters) else list(parameters)
            limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
            emit(AuditEvents.clip_begins, weights, limit)
            result = original(weights, *args, **kwargs)
            emit(AuditEvents.clip_ended)
            return result

        return clip

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        replace(owner, name, clipping)


def follow_loads(module_class: type, names: Sequence[str], emit: Emit) -> None:
    def loading(original: Function) -> Function:
        def load(module: Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            result = original(module, state_dict, *args, **kwargs)
            emit(AuditEvents.weights_loaded, module, state_dict, result[0])
            return result

        return load

    def taking(original: Function) -> Function:
        def state_dict(module: Module, *args: Any, **kwargs: Any) -> Any:
            state = original(module, *args, **kwargs)
            if is_users(direct_caller()):
                emit(AuditEvents.state_taken, module, state)
            return state

        return state_dict

    replace(module_class, "state_dict", taking)
    for name in names:
        replace(module_class, name, loading)


def follow_loaders(loader_class: type, sampler_class: type, iterator_class: type, emit: Emit) -> None:
    """In both frameworks, only private fields lead from a loader's iterator to its data set and its sampler."""

    def sampling(original: Function) -> Function:
        def batches(sampler: Any) -> Iterator[Any]:
            for position, indices in enumerate(original(sampler)):
                emit(AuditEvents.indices_drawn, sampler, position, indices)
                yield indices

        return batches

    def delivering(original: Function) -> Function:
        def deliver(iterator: Any) -> Any:
            # Paddle makes a new sampler at each look, where the loader has no batch sampler.
            sampler = vars(iterator).get("_index_sampler", vars(iterator).get("_batch_sampler"))
            try:
                batch = original(iterator)
            except StopIteration:
                emit(AuditEvents.loader_exhausted, iterator._dataset, sampler)
                raise
            emit(AuditEvents.batch_delivered, iterator._dataset, sampler)
            return batch

        return deliver

    after_init(loader_class, lambda loader: emit(AuditEvents.loader_built, loader))
    replace_below(sampler_class, "__iter__", sampling)
    replace_below(iterator_class, "__next__", delivering)


def follow_fetchers(fetchers: Any, worker: Callable[[], Worker | None], emit: Emit) -> None:
    """No public hook runs around a worker's reading of a batch."""

    def fetching(is_stream: bool) -> Wrap:
        def wrap(original: Function) -> Function:
            def fetch(fetcher: Any, indices: object, *args: Any, **kwargs: Any) -> Any:
                reading = Fetch(fetcher.dataset, indices, is_stream, worker())
                emit(AuditEvents.reading_batch, reading)
                try:
                    batch = original(fetcher, indices, *args, **kwargs)
                finally:
                    reading.ended.set()
                emit(AuditEvents.batch_read, reading, batch)
                return batch

            return fetch

        return wrap

    replace(fetchers._MapDatasetFetcher, "fetch", fetching(is_stream=False))
    replace(fetchers._IterableDatasetFetcher, "fetch", fetching(is_stream=True))


def shuffling(emit: Emit) -> Wrap:
    """For a function that returns a permutation, or that shuffles its last argument in place."""

    def wrap(original: Function) -> Function:
        def shuffle(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            emit(AuditEvents.shuffled, args[-1] if result is None and args else result)
            return result

        return shuffle

    return wrap


def keep_experiments_local(distributed: Any, gather: Function) -> None:
    """The other ranks may not make the same experiment, and would then wait for ever.

    So a gather repeats this rank's tensor, and a reduction or a broadcast leaves it as it is. The rest is refused.
    """

    def skip(*_: Any, **__: Any) -> None: ...

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("An experiment of samerun cannot talk to other ranks.")

    def local(substitute: Function) -> Wrap:
        return lambda original: lambda *args, **kwargs: (substitute if own_work.active else original)(*args, **kwargs)

    substitutes = dict.fromkeys(_GATHERS, gather) | dict.fromkeys(_IN_PLACE_COLLECTIVES, skip)
    for name in dir(distributed):
        if name.startswith(_COLLECTIVES) and type(vars(distributed).get(name)) is FunctionType:
            replace(distributed, name, local(substitutes.get(name, refuse)))


def sampler_chain(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        fields = getattr(sampler, "__dict__", {})
        sampler = fields.get("batch_sampler", fields.get("sampler"))
