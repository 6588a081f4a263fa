"""Follow the engines that run an exported model outside its framework: ONNX Runtime and Paddle Inference.

TorchScript and `torch.export` need nothing here. They give modules, whose calls are seen as any other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from samerun.callsite import Stack, user_stack
from samerun.frameworks.position import own_work
from samerun.patching import Function, before, replace


class Prediction(NamedTuple):
    """One run of an engine, with its arrays by name."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    stack: Stack
    """Where the engine was fed."""
    is_returned: bool = True
    """The call returns the outputs. Otherwise the script asks the engine for them afterwards."""


class Predictors:
    def __init__(
        self, predicted: Callable[[Prediction], None], guarded: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._predicted, self._guarded = predicted, guarded
        self._fed_at: Stack | None = None

    def follow(self, after_import: Callable[[str, Callable[[], None]], None]) -> None:
        after_import("onnxruntime", self._patch_onnx_runtime)
        after_import("paddle.inference", self._patch_paddle)

    def _patch_onnx_runtime(self) -> None:
        with self._guarded():
            replace(sys.modules["onnxruntime"].InferenceSession, "run", self._running_onnx)

    def _patch_paddle(self) -> None:
        inference = sys.modules["paddle.inference"]
        with self._guarded():
            before(inference.Tensor, "copy_from_cpu", self._feeding)
            replace(inference.Predictor, "run", self._running_paddle)

    def _running_onnx(self, original: Function) -> Function:
        def run(session: Any, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any) -> Any:
            results = original(session, output_names, input_feed, *args, **kwargs)
            with own_work(), self._guarded():
                inputs = {each.name: input_feed[each.name] for each in session.get_inputs() if each.name in input_feed}
                names = output_names or [each.name for each in session.get_outputs()]
                self._predicted(Prediction(inputs, dict(zip(names, results, strict=True)), user_stack()))
            return results

        return run

    def _feeding(self, *_: Any, **__: Any) -> None:
        self._fed_at = self._fed_at or user_stack()

    def _running_paddle(self, original: Function) -> Function:
        def run(predictor: Any, *args: Any, **kwargs: Any) -> Any:
            stack, self._fed_at = self._fed_at or user_stack(), None
            given, inputs = next(iter((*args, *kwargs.values())), None), {}
            with own_work(), self._guarded():  # before the run, which may use the inputs' memory for something else
                inputs = _arrays(predictor.get_input_names(), predictor.get_input_handle, given)
            result = original(predictor, *args, **kwargs)
            with own_work(), self._guarded():
                returned = None if given is None else result
                outputs = _arrays(predictor.get_output_names(), predictor.get_output_handle, returned)
                self._predicted(Prediction(inputs, outputs, stack, is_returned=given is not None))
            return result

        return run


def _arrays(names: list[str], handle: Function, tensors: list[Any] | None) -> dict[str, Any]:
    """A Paddle predictor takes and gives either tensors, or arrays through its handles."""
    if tensors is None:
        return {name: handle(name).copy_to_cpu() for name in names}
    return {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=False)}
