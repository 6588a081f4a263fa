"""The guard for Hugging Face's `Trainer`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samerun.errors import requiring
from samerun.guard import callbacks
from samerun.guard.callbacks import unscale
from samerun.patching import override

with requiring("This callback", "'transformers[torch]'"):
    import torch
    from transformers import TrainerCallback

_FILE = "samerun.guard"
_log = logging.getLogger("samerun.guard")


class _LossTap:
    """A forward hook, since the Trainer tells no callback the loss. A model that has it can still be pickled."""

    def __init__(self) -> None:
        self.losses: list[Any] = []

    @torch.compiler.disable
    def __call__(self, _model: Any, _inputs: object, outputs: object) -> None:
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if torch.is_tensor(loss) and loss.requires_grad:
            value = loss.detach().sum()
            loss.register_hook(lambda _: self.losses.append(value))  # a `compute_loss` may prefer a loss of its own


def _folder(args: Any, state: Any) -> str:
    return os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))


def _policies(saved: Mapping[str, Any]) -> list[Any]:
    return [guard["policy"] for guard in saved["guards"]]


def _inner(optimizer: Any) -> Any:
    """Within Accelerate's wrapper, which is what a scaler knows."""
    return optimizer.optimizer if hasattr(optimizer, "accelerator_state") else optimizer


class GuardCallback(callbacks.Callback, TrainerCallback):
    """`Trainer(..., callbacks=[GuardCallback()])` skips updates that are not finite, and rolls back if they go on."""

    _tap: _LossTap
    _hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any, **_: Any) -> None:
        callbacks.refuse_sharding(optimizer, *model.modules())
        self._begin(model, [_inner(optimizer)], self._saved(args, state) if state.global_step else None)
        self._use_scaler(getattr(optimizer, "scaler", None))
        self._tap = _LossTap()
        self._hook = model.register_forward_hook(self._tap)

    def _saved(self, args: Any, state: Any) -> dict[str, Any] | None:
        """No callback is told which folder the run resumes from, so the trainer's state identifies the right file."""
        mark = state.stateful_callbacks.get(type(self).__name__, {})
        for folder in (args.resume_from_checkpoint, _folder(args, state), mark.get("folder")) if mark else ():
            if isinstance(folder, str | Path) and (path := Path(folder, _FILE)).is_file():
                saved = callbacks.read_state(str(path), lambda name: torch.load(name, "cpu", weights_only=True))
                if saved.get("format") != callbacks.FORMAT or _policies(saved) == mark["policies"]:
                    return saved
        _log.warning("samerun guard: found no %s of step %d, so it starts anew", _FILE, state.global_step)
        return None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        unscale(getattr(optimizer, "scaler", None), _inner(optimizer))
        self._losses, self._tap.losses = self._tap.losses, []
        self._allows(_inner(optimizer))
        # Not as an `ExportableState`: with one, the Trainer cannot go on from a checkpoint that was saved without it.
        state.stateful_callbacks[type(self).__name__] = {"args": self._limits, "policies": _policies(self._state())}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[type(self).__name__]["folder"] = _folder(args, state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(_folder(args, state))
        if args.should_save and not args.save_only_model and folder.is_dir():
            torch.save(self._state(), draft := folder / f".{_FILE}")
            draft.replace(folder / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    @override
    def _end(self) -> None:
        super()._end()
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
