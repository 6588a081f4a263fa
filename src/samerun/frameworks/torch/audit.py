"""What `audit` needs of torch."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samerun.frameworks import audit, nesting
from samerun.frameworks.audit import Array, AuditEvents, Emit, Group, Op, OpRole, OpSink, Worker
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch import graphs, state
from samerun.frameworks.torch.fingerprint import PLAIN_TYPES, dense_parts, is_tensor
from samerun.patching import Function, before, override, replace, replace_for_user

_NAMES = {
    OpRole.SOFTMAX: "softmax",
    OpRole.LOG_SOFTMAX: "log_softmax",
    OpRole.SIGMOID: "sigmoid",
    OpRole.SOFTMAX_LOSS: "cross_entropy",
    OpRole.LIKELIHOOD_LOSS: "nll_loss",
    OpRole.SIGMOID_LOSS: "binary_cross_entropy_with_logits",
    OpRole.ELEMENTWISE_LOSS: "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy poisson_nll_loss",
    OpRole.GATHER: "gather take_along_dim __getitem__",
    OpRole.ONE_HOT: "one_hot scatter scatter_",
    OpRole.ADDITION: "add add_ __add__ __radd__ __iadd__",
    OpRole.SUBTRACTION: "sub subtract __sub__ __rsub__",
    OpRole.RESHAPE: "view reshape unflatten view_as reshape_as",
    OpRole.READ: "numpy item tolist __array__ __float__",
    OpRole.TEMPLATE: "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_full "
    "new_empty new_tensor",
    OpRole.CONVERSION: "to type_as expand_as",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_MOVING_NODES = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "TBackward", "Slice", "Select",
    "Index", "Clone", "Clamp", "ToCopy", "Alias",
)  # fmt: skip
_MAKERS = {
    "SoftmaxBackward0": OpRole.SOFTMAX,
    "LogSoftmaxBackward0": OpRole.LOG_SOFTMAX,
    "SigmoidBackward0": OpRole.SIGMOID,
}


def _is_dropping(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name not in _DROPOUTS:
        return False
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    return bool(given.get("p") and given.get("training", given.get("train")))


def is_transforming() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None  # no public call tells


class _Tracer(TorchFunctionMode):  # type: ignore[misc]
    """A mode sees every function without replacing it, which would break TorchScript."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if (sink := _thread.sink) is not None and not is_transforming():
            name = getattr(func, "__name__", "")
            role = OpRole.DROPOUT if _is_dropping(name, args, kwargs) else _ROLES.get(name, OpRole.OTHER)
            results = nesting.find(args[0] if name == "__setitem__" else result, is_tensor)
            if results or role is OpRole.READ:
                inputs = nesting.find([*args, *kwargs.values()], is_tensor)
                sink(Op(role, name, inputs, results, [each for each in args if isinstance(each, float)]))
        return result


class _Tracing(threading.local):
    sink: OpSink | None = None


_thread, _tracer = _Tracing(), _Tracer()


def trace(sink: OpSink | None) -> OpSink | None:
    """The script's own `with` blocks pop the stack of modes, so the tracer moves only where that is safe."""
    earlier, _thread.sink = _thread.sink, sink
    modes = torch.overrides._get_current_function_mode_stack()  # no public call shows the stack
    if sink is None and modes[-1:] == [_tracer]:
        _tracer.__exit__(None, None, None)
    elif sink is not None and all(type(mode).__name__ == "DeviceContext" for mode in modes):
        _tracer.__enter__()
    return earlier


def _worker() -> Worker | None:
    info = torch.utils.data.get_worker_info()
    return None if info is None else Worker(info.id, info.seed - info.id)


def _with_plain_keys(original: Function) -> Function:
    """`audit` watches a group's keys through a class of its own, which must not reach a checkpoint."""

    def state_dict(optimizer: Any) -> Any:
        saved = original(optimizer)
        for group in saved.get("param_groups", ()):
            entries = [(str(key) if isinstance(key, str) else key, value) for key, value in group.items()]
            group.clear()
            group.update(entries)
        return saved

    return state_dict


def _gather_copies(*args: Any, **kwargs: Any) -> None:
    gathered, tensor = [*args, *kwargs.values()][:2]
    sink = trace(None)  # these ops are not the model's
    for part in gathered if isinstance(gathered, list) else gathered.view(-1, *tensor.shape):
        part.copy_(tensor.detach())
    trace(sink)


def follow(emit: Emit, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    def stay_eager() -> None:
        if set_stance := getattr(sys.modules["torch._dynamo"], "set_stance", None):
            set_stance("force_eager")
        else:
            sys.modules["torch._dynamo"].config.disable = True

    def follow_pretrained() -> None:
        cls = sys.modules["transformers.modeling_utils"].PreTrainedModel
        original = cls.from_pretrained.__func__

        @functools.wraps(original)
        def from_pretrained(*args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
            model, info = original(*args, output_loading_info=True, **kwargs)
            unused = dict.fromkeys(sorted(info["unexpected_keys"]))
            emit(AuditEvents.weights_loaded, model, unused, sorted(info["missing_keys"]))
            return (model, info) if output_loading_info else model

        cls.from_pretrained = classmethod(from_pretrained)

    def group_added(optimizer: Any, param_group: dict[str, Any]) -> None:
        emit(AuditEvents.group_added, optimizer, param_group)

    data, optimizer = torch.utils.data, torch.optim.Optimizer
    after_import("torch._dynamo", stay_eager)
    after_import("transformers.modeling_utils", follow_pretrained)  # it does not call `load_state_dict`
    before(optimizer, "add_param_group", group_added)
    replace(optimizer, "state_dict", _with_plain_keys)
    for owner in (optimizer, nn.Module):
        before(owner, "zero_grad", lambda *_, **__: emit(AuditEvents.gradients_cleared))
    before(nn.Module, "train", lambda module, mode=True: emit(AuditEvents.mode_set, module, mode))
    audit.follow_gradient_reads(nn.Parameter, emit)
    for owner in (nn.utils, nn.utils.clip_grad):
        audit.follow_clipping(owner, is_tensor, emit)
    audit.follow_freezing(nn.Module, emit)
    audit.follow_loads(nn.Module, ["load_state_dict"], emit)
    audit.follow_loaders(data.DataLoader, data.BatchSampler, data.dataloader._BaseDataLoaderIter, emit)
    audit.follow_fetchers(data._utils.fetch, _worker, emit)
    audit.keep_experiments_local(torch.distributed, _gather_copies)
    replace_for_user(torch, "randperm", audit.shuffling(emit))


@contextlib.contextmanager
def experimenting(as_called: bool) -> Iterator[None]:
    # Autocast caches its copies of the weights, and would serve an experiment's to the training.
    torch.clear_autocast_cache()
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    try:
        if as_called:
            yield
        else:
            with torch.no_grad(), torch.autocast(device, enabled=False):
                yield
    finally:
        torch.clear_autocast_cache()


def copy(tensor: Tensor) -> Tensor:
    if tensor.is_leaf:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.detach().requires_grad_().clone()  # a leaf would refuse the in-place ops that the tensor allows


@contextlib.contextmanager
def holding(weight: Tensor, values: Tensor) -> Iterator[None]:
    own, weight.data = weight.data, values
    try:
        yield
    finally:
        weight.data = own


def with_noise(weight: Tensor) -> Tensor:
    noise = torch.empty(weight.shape).normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    return noise.to(weight).add_(weight.detach())


def array(tensor: Tensor, most: int | None = None) -> Array | None:
    if tensor.layout is not torch.strided or tensor.is_complex() or len(parts := dense_parts(tensor)) != 1:
        return None
    values = parts[0].detach()
    if most is not None:
        values = values.reshape(-1)[:: values.numel() // most | 1]
    return values.to("cpu", torch.float32 if values.is_floating_point() else values.dtype, copy=True).numpy()


def like(array: Array, tensor: Tensor) -> Tensor:
    return torch.from_numpy(array).to(tensor.device, tensor.dtype)


def is_zero(tensor: Tensor) -> bool:
    return not any(part.any() for part in dense_parts(tensor)[-1:])


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def is_sharded(module: Module) -> bool:
    wrapped = any(".fsdp." in base.__module__ for base in type(module).__mro__)
    own = state.contents(module)[1].values()
    return wrapped or any(type(each) not in PLAIN_TYPES and hasattr(each, "placements") for each in own)


def replicated(module: Module) -> Module | None:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else None


def node(tensor: Tensor) -> object | None:
    made_by: object | None = tensor.grad_fn
    return made_by


def nodes(losses: object) -> set[object]:
    return set(graphs.nodes(losses))


def maker(tensor: Tensor) -> OpRole:
    made_by = tensor.grad_fn
    while made_by is not None and made_by.name().startswith(_MOVING_NODES):
        made_by = made_by.next_functions[0][0]
    return OpRole.OTHER if made_by is None else _MAKERS.get(made_by.name(), OpRole.OTHER)


def was_unsqueezed(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and bool(tensor.grad_fn.name().startswith("Unsqueeze"))


def time_axis(module: Module) -> int | None:
    return int(module.batch_first) if isinstance(module, nn.RNNBase | nn.MultiheadAttention) else None


def drops(module: Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return bool(module.dropout) and getattr(module, "num_layers", 2) > 1
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0  # their common base is private


def running_mean(module: Module) -> Tensor | None:
    return dict(state.contents(module)[2].items()).get("running_mean")


def groups(optimizer: Any) -> list[Group]:
    return [
        Group(None if (rate := each.get("lr")) is None else float(rate), each["params"]) for each in settings(optimizer)
    ]


def settings(optimizer: Any) -> list[dict[str, Any]]:
    return list(optimizer.param_groups)


def known_keys(optimizer: Any) -> list[str]:
    return [*getattr(optimizer, "defaults", ()), "params", "param_names", "initial_lr"]


def updates_in_place(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def loss_scale(scaler: Any) -> float:
    return float(scaler.get_scale())


def drives(scheduler: Any, optimizer: Any) -> bool:
    # A wrapper of an optimizer shares its groups.
    driven = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    return any(ours is theirs for ours, theirs in zip(optimizer.param_groups, driven, strict=False))


def shuffles(sampler: Any) -> bool:
    data = torch.utils.data
    random = data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
    return isinstance(sampler, random) or getattr(sampler, "shuffle", None) is True
