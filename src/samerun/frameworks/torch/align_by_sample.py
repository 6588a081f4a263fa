"""What `align` needs of torch in order to compare by sample: shards, switches and exports."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samerun.frameworks import align_by_sample
from samerun.frameworks.align_by_sample import AfterImport, Master, Shard, Switches
from samerun.frameworks.position import running
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch import shards as engines
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.patching import Function, after_init, before, replace
from samerun.record.align.by_sample import Line

_TF32_EPSILON = 2.0**-10


def follow_switches(switches: Switches, after_import: AfterImport) -> None:
    def entering(original: Function) -> Function:
        @uncompiled
        def enter(autocast: Any) -> Any:
            # No public attribute tells whether the context is enabled.
            if not torch.compiler.is_compiling() and getattr(autocast, "_enabled", False):
                eagerly(switches.computes_in, torch.finfo(autocast.fast_dtype).eps)
            return original(autocast)

        return enter

    def before_step(_optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.cuda.is_initialized() and (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32):
            switches.computes_in(_TF32_EPSILON)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            if "grad_scale" not in kwargs:  # DeepSpeed's CPU Adam may unscale and clip within its kernel
                switches.stepping()
            return None

        def run() -> Any:
            loss = closure()
            switches.stepping()
            return loss

        return ((args[0], run, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": run})

    def compiling(*_: Any, disable: bool = False, **__: Any) -> None:
        if not disable:
            switches.did(Line.COMPILE)

    def gathering(*_: Any, **__: Any) -> None:
        if not torch.compiler.is_compiling():
            switches.gathering()

    def follow_onnx() -> None:
        replace(sys.modules["torch.onnx"], "export", exporting)

    data, exporting = torch.utils.data, align_by_sample.exporting(switches)
    replace(torch.amp.autocast, "__enter__", entering)
    register_optimizer_step_pre_hook(before_step)
    replace(torch.nn.utils, "clip_grad_norm_", align_by_sample.clipping(switches))
    for name in ("all_gather", "all_gather_into_tensor"):
        before(torch.distributed, name, gathering)
    before(torch, "compile", compiling)
    before(torch.nn.Module, "load_state_dict", lambda _, /, state_dict=None, *__, **___: switches.loading(state_dict))
    before(torch.nn.Module, "eval", lambda *_: switches.did(Line.EVAL))
    after_init(data.DataLoader, align_by_sample.loader_built(switches, data.IterableDataset))
    after_init(data.RandomSampler, lambda _: switches.did(Line.RANDOM_SAMPLER))
    after_init(data.DistributedSampler, lambda sampler: switches.deals_samples(sampler.seed))
    for owner, name in ((torch.jit, "trace"), (torch.jit, "trace_module"), (torch.export, "export")):
        replace(owner, name, exporting)
    after_import("torch.onnx", follow_onnx)
    for name in ("lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy"):
        after_import(name, functools.partial(_see_through_redirection, name))


def _see_through_redirection(module_name: str) -> None:
    """On several ranks, Lightning runs a whole `training_step` as the `forward` of the wrapper, by this private class.

    The calls within the step are to be the outermost ones, as they are on one process.
    """

    def redirecting(original: Function) -> Function:
        def call(redirection: Any, wrapper: Module, module: Module, name: str, *args: Any, **kwargs: Any) -> Any:
            from unittest import mock

            step, outside = getattr(module, name), running.modules

            def outermost_step(*given: Any, **more: Any) -> Any:
                inside, running.modules = running.modules, outside
                try:
                    return step(*given, **more)
                finally:
                    running.modules = inside

            running.modules = [module]
            try:
                with mock.patch.object(module, name, outermost_step):
                    return original(redirection, wrapper, module, name, *args, **kwargs)
            finally:
                running.modules = outside

        return call

    replace(sys.modules[module_name]._ForwardRedirection, "__call__", redirecting)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements") and hasattr(tensor, "to_local")


def _box(tensor: Tensor) -> list[Shard] | None:
    """What a DTensor holds on this rank. No public function gives the offset."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape = tuple(tensor.shape)
    sizes, offsets = compute_local_shape_and_global_offset(shape, tensor.device_mesh, tensor.placements)
    if not math.prod(sizes):
        return []
    if tuple(sizes[1:]) == shape[1:]:
        start = offsets[0] * math.prod(shape[1:]) if shape else 0
        return [Shard(shape, slice(start, start + math.prod(sizes)))]
    ranges = [numpy.arange(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    return [Shard(shape, numpy.ravel_multi_index(numpy.ix_(*ranges), shape).reshape(-1))]


def _flat_parameters(modules: Sequence[Module]) -> dict[int, list[Shard]]:
    """FSDP 1 joins weights into flat parameters. Its public way to read them is a collective, and copies them all."""
    found: dict[int, list[Shard]] = {}
    for module in modules:
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is None:
            continue
        found[id(flat)] = []
        originals = flat._params or [None] * len(flat._shapes)
        for original, shape, slot, part in zip(
            originals, flat._shapes, flat._param_infos, flat._shard_param_infos, strict=True
        ):
            if original is not None:
                found[id(original)] = []
            if not part.in_shard:
                continue
            places = slice(part.intra_param_start_idx, part.intra_param_end_idx + 1)
            if original is not None:
                found[id(original)].append(Shard(tuple(shape), places))
            else:
                within = slice(part.offset_in_shard, part.offset_in_shard + part.numel_in_shard)
                found[id(flat)].append(Shard(tuple(shape), places, within, (slot.module, slot.param_name)))
    return found


@functools.cache
def _rank_in(group: Any) -> int:
    """Remembered, since the last weights are read after the script has destroyed its process groups."""
    return int(torch.distributed.get_rank(group))


def _partition(parameter: Tensor) -> list[Shard]:
    """What DeepSpeed's stage 3 leaves of a parameter on this rank. The last ranks' parts are padded."""
    size = parameter.ds_tensor.ds_numel
    start = _rank_in(parameter.ds_process_group) * size
    count = min(size, parameter.ds_numel - start)
    return [Shard(tuple(parameter.ds_shape), slice(start, start + count), slice(0, count))] if count > 0 else []


def shards(modules: Sequence[Module]) -> Callable[[Tensor], list[Shard] | None]:
    flat = _flat_parameters(modules)

    def shards_of(tensor: Tensor) -> list[Shard] | None:
        if torch.nn.parameter.is_lazy(tensor):
            return []
        if engines.weights(tensor) is not None:
            return _partition(tensor)
        return _box(tensor) if _is_distributed(tensor) else flat.get(id(tensor))

    return shards_of


def _of_master(parameter: Tensor) -> list[Shard]:
    if engines.weights(parameter) is not None:
        return _partition(parameter)
    address = getattr(getattr(parameter, "_hp_mapping", None), "lp_fragment_address", None)
    start, count = (0, parameter.numel()) if address is None else (address.start, address.numel)
    return [Shard(tuple(parameter.shape), slice(start, start + count))]


def masters(optimizer: Any) -> list[tuple[Tensor, Master]] | None:
    if (held := engines.of_optimizer(optimizer)) is None:
        return None
    flats = [each for group in optimizer.param_groups for each in group["params"]]
    found, copies = [], held.masters()
    for parameter in (each for each in held.parameters if id(each) in copies):
        for shard in _of_master(parameter):
            values = copies[id(parameter)].detach().view(-1)[shard.within or slice(None)]
            flat = next((each for each in flats if 0 <= values.data_ptr() - each.data_ptr() < each.nbytes), None)
            gradient = None
            if flat is not None and flat.grad is not None:
                start = values.storage_offset() - flat.storage_offset()
                gradient = flat.grad.view(-1)[start : start + len(values)]
            found.append((parameter, Master(shard._replace(within=None), values, gradient, flat)))
    return found


def local(tensor: Tensor) -> Tensor:
    if (partition := engines.weights(tensor)) is not None:
        return partition.detach()
    if torch.nn.parameter.is_lazy(tensor):
        return torch.empty(0)
    if not _is_distributed(tensor):
        # A subclass that leaves the ops alone, as an image with metadata does, holds plain values.
        is_ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        plain = tensor.detach()
        return plain.as_subclass(torch.Tensor) if is_ordinary and type(plain) is not torch.Tensor else plain
    with torch.no_grad():
        part = tensor.to_local()
    return (part.wait() if hasattr(part, "wait") else part).detach()


def on_gradient(tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
    tensor.register_hook(functools.partial(eagerly, receive))


def is_export(module: Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def is_data_parallel(module: Module) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def dealt_order(size: int, seed: int, epoch: int) -> list[int]:
    order: list[int] = torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).tolist()
    return order
