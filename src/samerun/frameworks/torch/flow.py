"""Report each torch op that returns something that is not finite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from samerun.frameworks import nesting, position
from samerun.frameworks.instruments import STAND_IN, Call, Value, odd_constants
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Place, Tensor
from samerun.frameworks.torch import ops
from samerun.frameworks.torch.fingerprint import dense_parts, is_tensor
from samerun.frameworks.torch.screening import census

_IGNORE_FIRST = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "_foreach_copy_"}
"""They overwrite their first argument without reading it."""


def value(tensor: Tensor) -> Value | None:
    if (held := census(tensor)) is None:
        return None
    if held.finite:
        return Value(held)
    rows: list[int] = []
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.dim() and tensor.element_size() > 1:
        worst = torch.isnan if held.nan or tensor.is_complex() else torch.isposinf if held.plus_inf else torch.isneginf
        rows = worst(tensor).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
    strided = tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")
    owner = tensor if strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor) else None
    storage = (dense_parts(tensor)[-1] if owner is None else owner).untyped_storage()
    return Value(held, StorageWeakRef(storage), tuple(rows))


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
    results = filter(None, map(census, nesting.find(op(*args, **kwargs), is_tensor)))
    return sum(each.nan + each.infinite for each in results)


class _Forward(NamedTuple):
    op: str
    place: Place
    inputs: list[Value]


class _Follower(ops.Mode):
    def __init__(self, report: Callable[[Call], None]) -> None:
        super().__init__()
        self._report = report
        self._forwards: dict[int, _Forward] = {}

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if here.inside_probe or not hasattr(op, "_schema") or op.namespace in ops.UNTRACED_NAMESPACES:
            return op(*args, **kwargs)
        # Autograd numbers its nodes, and makes each just before its op runs. See `ops`.
        node, made = torch._C._current_autograd_node(), torch.autograd._get_sequence_nr() - 1
        name = op._schema.name.partition("::")[2]
        moves_nothing = op.is_view or name.startswith(("resize", "set_", "record_stream"))
        # A buffer that the pass allocates, as FSDP's for a collective, is filled unseen. What it held is no gradient.
        moves_nothing |= node is not None and "empty" in name and not ops.in_users_backward()
        with position.flagged("inside_probe"):
            read = [] if moves_nothing else _values(_read(op, name, args, kwargs))
        this = _Forward(f"{op.namespace}.{name}", position.current_place(), [found for _, found in read])
        self._forwards.setdefault(made, this)
        result = op(*args, **kwargs)
        if moves_nothing:
            return result
        with position.flagged("inside_probe"):
            written = ops.overwritten(op, args, kwargs)
            outputs = [found for _, found in _values(nesting.find(result, is_tensor) + written)]
            if all(found.census.finite for found in outputs):
                return result

            def without(indices: Collection[int]) -> int:
                return _count_without(op, args, kwargs, [read[index][0] for index in indices])

            # An op on sharded tensors may wait for the other ranks, which do not repeat it.
            sharded = any(hasattr(tensor, "device_mesh") for tensor, _ in read)
            repeatable = not (written or sharded) and torch.Tag.nondeterministic_seeded not in op.tags
            learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in read)
            call = Call(this.op, this.place, this.inputs, outputs, odd_constants((args, kwargs)), learns)
            if node is not None:
                forward = this if ops.in_users_backward() else self._forwards.get(node._sequence_nr(), this)
                call = call._replace(op=forward.op, place=forward.place, forward_inputs=forward.inputs)
            self._report(call._replace(without=without if repeatable else None))
        return result


def follow(report: Callable[[Call], None]) -> Callable[[], None]:
    def start() -> None:
        # A mode imports the compiler at its first op, which may come in the middle of another import.
        import torch._dynamo

        # A fused kernel would hide its ops.
        with contextlib.suppress(AttributeError, RuntimeError):
            torch.compiler.set_stance("force_eager")
        _Follower(report).stay()

    return start
