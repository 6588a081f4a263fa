"""The guard for `paddle.Model.fit`."""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

import numpy

from samerun.errors import CheckpointError, ConfigError, requiring
from samerun.guard import callbacks
from samerun.patching import override

with requiring("This callback", "'samerun[paddle]'"):
    import paddle

_SUFFIX = ".pdguard"
_log = logging.getLogger("samerun.guard")


def _read(checkpoint: str | os.PathLike[str]) -> dict[str, Any] | None:
    prefix = os.fspath(checkpoint).removesuffix(".pdparams").removesuffix(".pdopt")
    if os.path.isfile(prefix + _SUFFIX):
        return callbacks.read_state(prefix + _SUFFIX, paddle.load)
    if not os.path.isfile(f"{prefix}.pdparams"):
        raise CheckpointError(f"resume is {prefix}, but there is no {prefix}.pdparams. Give what `model.load` gets.")
    _log.warning("samerun guard: there is no %s, so it starts anew", prefix + _SUFFIX)
    return None


def _as_tensors(optimizer: Any) -> None:
    """Until its first update a loaded optimizer holds arrays, which a rollback would not reach."""
    state = optimizer.state_dict()
    if arrays := {name: paddle.to_tensor(value) for name, value in state.items() if isinstance(value, numpy.ndarray)}:
        optimizer.set_state_dict(state | arrays)


class GuardCallback(callbacks.Callback, paddle.callbacks.Callback):
    """`model.fit(..., callbacks=[GuardCallback()])` skips updates that are not finite, and rolls back if they go on.

    `model.save` then writes the guard's state too. After `model.load(path)`, give that path as `resume`.
    """

    def __init__(
        self,
        *,
        resume: str | os.PathLike[str] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        clip_error: float | None = None,
    ) -> None:
        super().__init__(clip_norm=clip_norm, clip_value=clip_value, clip_error=clip_error)
        self._loaded = None if resume is None else _read(resume)
        self._wrapped: tuple[Any, Any, Any] | None = None
        self._fitting = False

    def on_train_begin(self, logs: object = None) -> None:
        self._end()
        # A Model has no public way to its optimizer, loss or scaler. Paddle's own callbacks read `_optimizer` too.
        model, optimizer, criterion = self.model, self.model._optimizer, self.model._loss
        if not paddle.in_dynamic_mode() or optimizer is None or criterion is None:
            raise ConfigError("GuardCallback needs a dynamic graph, and an optimizer and a loss for `model.prepare`.")
        _as_tensors(optimizer)
        saved, self._loaded = self._loaded, None
        self._begin(model.network, [optimizer], saved)
        # No callback is called between the forward pass and the update, nor at a save.
        self._wrapped = model, optimizer, criterion
        model._loss = functools.partial(self._compute_loss, criterion)
        optimizer.minimize = functools.partial(self._minimize, optimizer)
        model.save = functools.partial(self._save, model)

    def on_train_batch_begin(self, step: int, logs: object = None) -> None:
        self._fitting = True

    def _compute_loss(self, criterion: Any, *inputs: Any) -> Any:
        """`minimize` gets the loss times a scaler's factor, which may overflow though the loss is sound."""
        losses = criterion(*inputs)
        if self._fitting:
            for loss in losses if isinstance(losses, list | tuple) else [losses]:
                self._note(loss.detach().sum())
        return losses

    def _minimize(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fitting:
            self._fitting = False
            self._use_scaler(getattr(self.model, "_scaler", None))  # it is made in the first batch
            if not self._allows(optimizer):
                return None, []
        return type(optimizer).minimize(optimizer, *args, **kwargs)

    def on_train_batch_end(self, step: int, logs: object = None) -> None:
        self._fitting = False

    def _save(self, model: Any, path: str, training: bool = True) -> None:
        type(model).save(model, path, training)
        if training and paddle.distributed.ParallelEnv().local_rank == 0:
            paddle.save(self._state(), f"{path}{_SUFFIX}.new")
            os.replace(f"{path}{_SUFFIX}.new", f"{path}{_SUFFIX}")

    def on_train_end(self, logs: object = None) -> None:
        self._end()  # `save` stays as it is, since the final checkpoint is written after this

    @override
    def _end(self) -> None:
        super()._end()
        if self._wrapped is not None:
            (model, optimizer, criterion), self._wrapped = self._wrapped, None
            vars(optimizer).pop("minimize", None)
            if isinstance(model._loss, functools.partial) and model._loss.func == self._compute_loss:
                model._loss = criterion  # unless `prepare` has set another since a crash
