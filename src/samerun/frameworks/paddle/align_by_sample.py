"""What `align` needs of Paddle in order to compare by sample: switches and exports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import paddle

from samerun.frameworks import align_by_sample
from samerun.frameworks.align_by_sample import AfterImport, Master, Shard, Switches
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import after_init, before, replace
from samerun.record.align.by_sample import Line

_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def follow_switches(switches: Switches, after_import: AfterImport) -> None:
    def casting(
        enable: bool = True, _white: Any = None, _black: Any = None, level: str = "O1", dtype: str = "float16",
        *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        if enable and level != "O0" and dtype in _EPSILONS:
            switches.computes_in(_EPSILONS[dtype])

    io = paddle.io
    before(paddle.amp, "auto_cast", casting)
    replace(paddle.nn.utils, "clip_grad_norm_", align_by_sample.clipping(switches))
    before(paddle.distributed, "all_gather", lambda *_, **__: switches.gathering())
    before(paddle.jit, "to_static", lambda *_, **__: switches.did(Line.COMPILE))
    before(paddle.nn.Layer, "eval", lambda *_: switches.did(Line.EVAL))
    for name in ("set_state_dict", "set_dict", "load_dict"):
        before(paddle.nn.Layer, name, lambda _, /, state_dict=None, *__, **___: switches.loading(state_dict))
    after_init(io.DataLoader, align_by_sample.loader_built(switches, io.IterableDataset))
    after_init(io.RandomSampler, lambda _: switches.did(Line.RANDOM_SAMPLER))
    after_init(io.DistributedBatchSampler, lambda _: switches.deals_samples(0))
    replace(paddle.jit, "save", align_by_sample.exporting(switches))


def shards(modules: Sequence[Module]) -> Callable[[Tensor], list[Shard] | None]:
    return lambda tensor: None


def masters(optimizer: Any) -> list[tuple[Tensor, Master]] | None:
    return None


def local(tensor: Tensor) -> Tensor:
    return tensor


def on_gradient(tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
    tensor.register_hook(receive)


def is_export(module: Module) -> bool:
    return isinstance(module, paddle.jit.TranslatedLayer) or type(module).__name__ == "TranslatedLayer"


def is_data_parallel(module: Module) -> bool:
    return isinstance(module, paddle.DataParallel)


def dealt_order(size: int, seed: int, epoch: int) -> list[int]:
    order: list[int] = numpy.random.RandomState(seed + epoch).permutation(size).tolist()
    return order
