"""The guard for Lightning's `Trainer`."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from samerun.errors import requiring
from samerun.guard import callbacks
from samerun.guard.callbacks import unscale

# Lightning comes under two names, and the Trainer of each takes only subclasses of its own Callback.
_INSTALLED = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.partition(".")[0])
]
with requiring("This callback", "lightning"):
    _BASES = [importlib.import_module(name).Callback for name in _INSTALLED or ["lightning.pytorch"]]


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


class GuardCallback(callbacks.Callback, *_BASES):  # type: ignore[misc]
    """`Trainer(callbacks=[GuardCallback()])` skips updates that are not finite, and rolls back if they go on."""

    _loaded: dict[str, Any] | None = None
    _batch_has_loss = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        callbacks.refuse_sharding(trainer.strategy, *module.modules())
        saved, self._loaded = self._loaded, None
        self._begin(module, trainer.optimizers, saved)
        self._use_scaler(_scaler(trainer))

    def on_train_batch_start(self, trainer: Any, module: Any, batch: object, index: int) -> None:
        self._batch_has_loss = False
        if module.automatic_optimization and index % trainer.accumulate_grad_batches == 0:
            self._losses = []

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._batch_has_loss = True
        self._note(loss.detach().sum())

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        scaler = _scaler(trainer)
        # If `training_step` returns None there may be nothing to judge, and a scaler then takes no step at all.
        if not self._losses or (scaler is not None and module.automatic_optimization and not self._batch_has_loss):
            return
        unscale(scaler, optimizer)
        self._allows(optimizer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end()

    def state_dict(self) -> dict[str, Any]:
        state = self._loaded or self._state()
        return state if state["guards"] else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
