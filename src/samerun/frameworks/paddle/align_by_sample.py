"""What `align` needs of Paddle in order to compare by sample: switches and exports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import paddle
import paddle.inference

from samerun.callsite import Stack, user_stack
from samerun.frameworks import align_by_sample
from samerun.frameworks.align_by_sample import AfterImport, Master, Predictions, Shard, Switches
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, after_init, before, replace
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
    after_init(io.DataLoader, lambda _: switches.did(Line.LOADER))
    after_init(io.RandomSampler, lambda _: switches.did(Line.RANDOM_SAMPLER))
    after_init(io.DistributedBatchSampler, lambda _: switches.deals_samples(0))
    replace(paddle.jit, "save", align_by_sample.exporting(switches))


def follow_predictors(predictions: Predictions) -> None:
    fed: list[Stack] = []

    def feeding(*_: Any) -> None:
        fed.append(user_stack())

    def running(original: Function) -> Function:
        def run(predictor: Any, *args: Any, **kwargs: Any) -> Any:
            stack, given = fed[0] if fed else user_stack(), next(iter((*args, *kwargs.values())), None)
            fed.clear()
            input_names, output_names = predictor.get_input_names(), predictor.get_output_names()
            with own_work():  # before the run, which may use the inputs' memory for something else
                if given is None:
                    inputs = [predictor.get_input_handle(name).copy_to_cpu() for name in input_names]
                else:
                    inputs = [tensor.numpy() for tensor in given]
            result = original(predictor, *args, **kwargs)
            with own_work():
                if given is None:
                    outputs = [predictor.get_output_handle(name).copy_to_cpu() for name in output_names]
                else:
                    outputs = [tensor.numpy() for tensor in result]
            named = dict(zip(input_names, inputs, strict=False)), dict(zip(output_names, outputs, strict=False))
            predictions.predicted(*named, stack)
            return result

        return run

    before(paddle.inference.Tensor, "copy_from_cpu", feeding)
    replace(paddle.inference.Predictor, "run", running)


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
