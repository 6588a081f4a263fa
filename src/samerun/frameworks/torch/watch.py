"""Tell cheaply whether torch tensors are finite, and report each op that returns something that is not."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from samerun.frameworks import nesting, position
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Place, Tensor
from samerun.frameworks.torch import ops
from samerun.frameworks.torch.fingerprint import PLAIN_TYPES, dense_parts, is_tensor, real_parts, refuse_capture
from samerun.frameworks.torch.ops import OpKind
from samerun.frameworks.watch import STAND_IN, Call, Declare, Slot, Value, non_finite_constants
from samerun.record.watch import TensorStats

_WIDE_RANGE = (torch.float32, torch.bfloat16)
"""The types whose norms are taken as they are. That of float16 would overflow for healthy values."""


def size(tensor: Tensor) -> int:
    if type(tensor) in PLAIN_TYPES and tensor.numel():  # ZeRO empties a parameter, and keeps a shard
        return tensor.numel() if tensor.is_floating_point() or tensor.is_complex() else 0
    return sum(part.numel() for part in real_parts(tensor))


def _any_norm(tensor: Tensor) -> float:
    parts = (part if part.element_size() > 1 else part.float() for part in real_parts(tensor))
    wide = ((part, torch.promote_types(part.dtype, torch.float32)) for part in parts)
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=dtype).tolist() for part, dtype in wide))


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """This runs several times in every step, on cold caches. So the usual case touches as little code as it can."""
    recorded_gradients = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # the public `no_grad` takes as long as the norms of a small model do
    try:
        return _norms(tensors)
    finally:
        torch._C._set_grad_enabled(recorded_gradients)


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    results = [0.0] * len(tensors)
    together: dict[torch.device, dict[int, Tensor]] = {}
    for at, tensor in enumerate(tensors):
        plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_meta
        if (dtype := tensor.dtype) is torch.int64 and plain:  # such as batch norm's count of batches
            continue
        if not plain or dtype not in _WIDE_RANGE or not tensor.data_ptr():
            results[at] = _any_norm(tensor)
        elif dtype is torch.float32 and tensor.is_cpu:
            flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
            results[at] = math.sqrt(torch.dot(flat, flat).tolist())
        else:
            together.setdefault(tensor.device, {})[at] = tensor
    for group in together.values():
        refuse_capture(next(iter(group.values())))
        # One call and one transfer per device. The public `get_total_norm` gives only the total.
        values = torch.stack(torch._foreach_norm(list(group.values()))).tolist()
        for at, value in zip(group, values, strict=True):
            results[at] = value
    return results


def stats(tensor: Tensor) -> TensorStats | None:
    if not (parts := real_parts(tensor)):
        return None
    values = parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])
    values = values if values.element_size() > 1 else values.float()
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape = tuple(map(int, values.shape if tensor.is_nested else tensor.shape))
    low, high = (each.tolist() for each in torch.aminmax(values))
    zeros = 0 if low > 0 or high < 0 else values.numel() - int(torch.count_nonzero(values))
    if math.isfinite(low) and math.isfinite(high):
        return TensorStats(dtype, shape, low, high, zeros)
    finite = values[values.isfinite()]
    low, high = (each.tolist() for each in torch.aminmax(finite)) if finite.numel() else (None, None)
    counts = (int(test(values).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    return TensorStats(dtype, shape, low, high, zeros, *counts)


def settings(optimizer: Any) -> dict[str, float]:
    groups = optimizer.param_groups
    group = next((group for group in groups if not math.isfinite(group.get("lr") or 0)), groups[0])
    return {name: float(group[name]) for name in ("lr", "eps") if isinstance(group.get(name), float | torch.Tensor)}


def slots(optimizer: Any) -> Callable[[], list[Slot]]:
    state = getattr(optimizer, "state", {})

    def read() -> list[Slot]:
        found = []
        for parameter, entries in list(state.items()):
            for name, entry in list(entries.items()) if isinstance(entries, dict) else [("state", entries)]:
                tensors = nesting.find(entry, is_tensor)  # L-BFGS keeps lists
                names = [str(name)] if is_tensor(entry) else [f"{name}[{at}]" for at in range(len(tensors))]
                found += [Slot(parameter, *pair) for pair in zip(names, tensors, strict=True)]
        return found

    return read


_IGNORE_FIRST = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "_foreach_copy_"}
"""They overwrite their first argument without reading it."""


def has_own_storage(tensor: Tensor) -> bool:
    strided = tensor.layout is torch.strided and tensor.numel() and not hasattr(tensor, "__tensor_flatten__")
    return bool(strided) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def value(tensor: Tensor) -> Value | None:
    if (held := stats(tensor)) is None:
        return None
    if held.finite:
        return Value(held)
    indices: tuple[tuple[int, ...], ...] = ()
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.dim() and tensor.element_size() > 1:
        worst = torch.isnan if held.nan or tensor.is_complex() else torch.isposinf if held.plus_inf else torch.isneginf
        by_axis = (worst(tensor).movedim(axis, 0) for axis in range(min(2, tensor.dim())))
        indices = tuple(tuple(bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()) for bad in by_axis)
    storage = (tensor if has_own_storage(tensor) else dense_parts(tensor)[-1]).untyped_storage()
    # No public attribute gives a view's base, or counts writes.
    node = (tensor._base if tensor._base is not None and tensor._base.grad_fn else tensor).grad_fn
    producer = None if node is None else re.sub(r"Backward\d*$", "", type(node).__name__)
    rewritten = not tensor.is_inference() and tensor._version > 0
    return Value(held, StorageWeakRef(storage), indices, producer=producer, rewritten=rewritten)


def _values(tensors: list[Tensor]) -> list[tuple[Tensor, Value]]:
    return [(tensor, found) for tensor in tensors if (found := value(tensor)) is not None]


def _read(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if "efficient_attention_backward" in name:  # the forward kernel pads its log-sum-exp with infinities
        args = [arg for arg, formal in zip(args, op._schema.arguments, strict=False) if formal.name != "logsumexp"]
    if name in _IGNORE_FIRST or name.endswith("_like") or name.startswith("new_"):
        args = args[1:]
    return nesting.find((args, {key: each for key, each in kwargs.items() if key != "out"}), is_tensor)


def _count_without(op: Any, args: Any, kwargs: Any, left_out: list[Tensor]) -> int:
    finite = {id(tensor): tensor.nan_to_num(STAND_IN, STAND_IN, STAND_IN) for tensor in left_out}
    args, kwargs = nesting.convert((args, kwargs), is_tensor, lambda tensor: finite.get(id(tensor), tensor))
    results = filter(None, map(stats, nesting.find(op(*args, **kwargs), is_tensor)))
    return sum(each.nan + each.infinite for each in results)


@dataclass
class _Forward:
    op: str
    place: Place
    inputs: list[Value]
    finite: bool = True


def _per_tensor(
    call: Call, args: Any, result: Any, read: dict[int, Value], written: dict[int, Value]
) -> Iterator[Call]:
    """An op on lists of tensors, as optimizers use, is as many ops as the lists are long."""
    count = len(args[0])
    for at in range(count):
        own = [each[at] if isinstance(each, list) and len(each) == count else each for each in (*args, result)]
        keys = list(map(id, nesting.find(own, is_tensor)))
        inputs, outputs = ([side[key] for key in keys if key in side] for side in (read, written))
        if not all(each.stats.finite for each in outputs):
            yield call._replace(inputs=inputs, outputs=outputs, constants=non_finite_constants(own), without=None)


class _FollowingMode(ops.Mode):
    def __init__(self, report: Callable[[Call], None], *, with_own_work: bool) -> None:
        super().__init__()
        self._report, self._with_own_work = report, with_own_work
        self._forwards: dict[int, _Forward] = {}

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (own_work.active and not self._with_own_work) or (kind := ops.kind_of(op)) is OpKind.OPAQUE:
            return op(*args, **kwargs)
        # Autograd numbers its nodes, and makes each just before its op runs. See `check`.
        node, made = torch._C._current_autograd_node(), torch.autograd._get_sequence_nr() - 1
        name = op._schema.name.partition("::")[2]
        moves_nothing = kind in (OpKind.VIEW, OpKind.MANAGES_MEMORY)
        # A buffer that the pass allocates, as FSDP's for a collective, is filled unseen. What it held is no gradient.
        moves_nothing |= node is not None and kind is OpKind.ALLOCATES and not ops.in_users_backward()
        with own_work():
            read = [] if moves_nothing else _values(_read(op, name, args, kwargs))
        this = _Forward(f"{op.namespace}.{name}", position.current_place(), [found for _, found in read])
        self._forwards.setdefault(made, this)
        result = op(*args, **kwargs)
        if moves_nothing:
            return result
        with own_work():
            written = ops.overwritten(op, args, kwargs)
            results = _values(nesting.find(result, is_tensor) + written)
            outputs = [found for _, found in results]
            if all(found.stats.finite for found in outputs):
                return result
            this.finite = False

            def without(indices: Collection[int]) -> int:
                return _count_without(op, args, kwargs, [read[index][0] for index in indices])

            # An op on sharded tensors may wait for the other ranks, which do not repeat it.
            sharded = any(hasattr(tensor, "device_mesh") for tensor, _ in read)
            repeatable = not (written or sharded) and torch.Tag.nondeterministic_seeded not in op.tags
            learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in read)
            call = Call(this.op, this.place, this.inputs, outputs, non_finite_constants((args, kwargs)), learns)
            call = call._replace(without=without if repeatable else None)
            if node is not None and not ops.in_users_backward():
                forward = self._forwards.get(node._sequence_nr(), this)
                call = call._replace(op=forward.op, place=forward.place, forward_inputs=forward.inputs)
                call = call._replace(forward_finite=forward.finite or forward is this)
            calls: Iterable[Call] = [call]
            if name.startswith(("_foreach", "_fused")) and isinstance(args[0], list):
                by_id = ({id(tensor): found for tensor, found in pairs} for pairs in (read, results))
                calls = _per_tensor(call, args, result, *by_id)
            for each in calls:
                self._report(each)
        return result


def _batch_axis(layer: Module, given: Tensor) -> int | None:
    nn = torch.nn
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and given.dim() == 3:
        return 0 if layer.batch_first else 1
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return 0 if given.dim() == len(layer.kernel_size) + 2 else None
    return 0 if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.RNNCellBase) and given.dim() > 1 else None


def _before_layer(declare: Declare, layer: Module, args: tuple[Any, ...]) -> None:
    is_plain = args and type(args[0]) is torch.Tensor and not args[0].is_nested
    if is_plain and (axis := _batch_axis(layer, args[0])) is not None:
        declare(axis, args[0].shape[axis])


def _follow_batch_axes(declare: Declare) -> Any:
    return torch.nn.modules.module.register_module_forward_pre_hook(functools.partial(_before_layer, declare))


def follow(report: Callable[[Call], None], declare: Declare) -> Callable[[], None]:
    def start() -> None:
        _FollowingMode(report, with_own_work=False).stay(eager=True)
        _follow_batch_axes(declare)

    return start


@contextlib.contextmanager
def tracing(report: Callable[[Call], None], declare: Declare | None) -> Iterator[None]:
    import torch._dynamo  # a mode would import it at its first op

    # A GPU's own autograd thread has none of the user's frames.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    batch_axes = contextlib.nullcontext() if declare is None else _follow_batch_axes(declare)
    with on_this_thread, batch_axes, _FollowingMode(report, with_own_work=True):
        yield
