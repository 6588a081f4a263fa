"""The tensors that every process holds an equal copy of: weights, optimizer, average, and a good state of these."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from samerun.checkpoints import own
from samerun.errors import ConfigError
from samerun.frameworks.backend import Array, Backend
from samerun.frameworks.protocols import Module, Tensor
from samerun.training import rates
from samerun.training.settings import OptimizerSettings

CACHE_ADVICE = "Give it its final shape when the model is built; or, if it is only a cache, make it non-persistent."


def distinct(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors without repeats: a tied tensor keeps only its first name."""
    first_names = {id(tensor): name for name, tensor in reversed(list(named.items()))}
    return {name: tensor for name, tensor in named.items() if first_names[id(tensor)] == name}


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def is_real(tensor: Tensor) -> bool:
    return "float" in type_name(tensor)


def _holders(model: Module, buffers: Mapping[str, Tensor]) -> dict[str, tuple[Module, str]] | None:
    """Each buffer's module and attribute, which are much faster to read than the state_dict.

    None if the state_dict gives some buffer another name than its attribute.
    """
    holders = {}
    for name, tensor in buffers.items():
        *path, attribute = name.split(".")
        module = functools.reduce(lambda outer, inner: getattr(outer, inner, None), path, model)
        if getattr(module, attribute, None) is not tensor:
            return None
        holders[name] = module, attribute
    return holders


class Replica:
    def __init__(self, backend: Backend, model: Module, settings: OptimizerSettings, decay: float | None) -> None:
        self.model, self._tensors, self._decay = model, backend.tensors, decay
        state, statistics = backend.framework.state, backend.tensors.statistics(model)
        self._weights = distinct(backend.tensors.named_state(model))
        if lazy := [name for name, tensor in self._weights.items() if type(tensor).__name__.startswith("Uninit")]:
            raise ConfigError(f"{lazy[0]} has no shape yet. Call the model once on a batch where you build it.")
        self.sparse = backend.tensors.sparse_parts(model)
        self._holders = _holders(model, {name: statistics[name] for name in self._weights if name in statistics})
        self.parameters = {n: t for n, t in self._weights.items() if n not in statistics and state.is_trainable(t)}
        held = set(map(id, self._weights.values()))
        if lost := [name for name, t in model.named_parameters() if state.is_trainable(t) and id(t) not in held]:
            raise ConfigError(
                f"{lost[0]} cannot be trained, since it is sparse or missing from the state_dict. Freeze it, or make "
                "it a dense parameter."
            )
        if not self.parameters:
            raise ConfigError("The model has no parameter to train. Check that it is not frozen.")
        norms = (module for module in backend.runtime.modules(model) if type(module).__name__.endswith("Norm"))
        in_norms = {id(parameter) for module in norms for parameter in state.contents(module)[1].values()}
        self.optimizer = backend.optimizers.build(
            rates.rule(settings), rates.groups(settings, self.parameters, in_norms)
        )
        changing = {*self.parameters, *statistics} if decay else ()
        self._average = {n: self._tensors.widened(t) for n, t in self._weights.items() if n in changing and is_real(t)}
        finite = backend.framework.fingerprint.all_finite
        self._masks = {name for name, tensor in self._average.items() if not finite([tensor])}
        """Tensors that hold infinities, such as masks. They cannot be averaged, so they keep their latest values."""
        self._good: own.Arrays = {}
        self._zeros: dict[str, Array] = {}
        """Of the shape of each table whose gradient comes as rows. Only these rows are written, and wiped again."""

    def weights(self) -> dict[str, Tensor]:
        """Parameters and buffers. A forward pass may put a new tensor in a buffer's place, so those are looked up."""
        return self._weights | self.statistics()

    def statistics(self) -> dict[str, Tensor]:
        sparse = self._tensors.sparse_parts(self.model) if self.sparse else {}
        if self._holders is not None:
            return {name: getattr(*holder) for name, holder in self._holders.items()} | sparse
        return {name: t for name, t in self._tensors.statistics(self.model).items() if name in self._weights} | sparse

    def require_same_tensors(self) -> None:
        if added := distinct(self._tensors.named_state(self.model)).keys() - self._weights.keys():
            raise ConfigError(f"A forward pass has added {min(added)} to the model. {CACHE_ADVICE}")

    def update(self, gradients: Mapping[str, Tensor], rows: Mapping[str, Array], factor: float) -> None:
        """The gradients that `rows` names hold only those rows. The optimizer is given whole ones all the same."""
        for name, gradient in gradients.items():
            if name in rows:
                if name not in self._zeros:
                    self._zeros[name] = numpy.zeros(self.parameters[name].shape, numpy.float32)
                self._zeros[name][rows[name]] = self._tensors.to_numpy(gradient)
                gradient = self._tensors.from_numpy(self._zeros[name])
            self._tensors.set_gradient(self.parameters[name], gradient)
        self.optimizer.step(factor)
        for name in gradients:
            self._tensors.set_gradient(self.parameters[name], None)
        for name, numbers in rows.items():
            self._zeros[name][numbers] = 0

    def restart_average(self) -> None:
        weights = self.weights()
        self._assign(self._average, {name: weights[name] for name in self._average})

    def update_average(self, updates: int) -> None:
        """Move the average of the weights. `updates` counts the earlier updates.

        The average starts as a plain mean, so that the initial weights do not linger.
        """
        if self._decay is None:
            return
        kept, weights = min(self._decay, updates / (updates + 1)), self.weights()
        for name, average in self._average.items():
            if name in self._masks:
                self._tensors.assign(average, self._tensors.widened(weights[name]))
                continue
            change = self._tensors.widened(weights[name]) - average
            self._tensors.scale([change], 1 - kept)
            average.add_(change)

    @contextlib.contextmanager
    def finished(self) -> Iterator[Module]:
        """The model as it is scored and saved: averaged, and in evaluation mode. Afterwards all is as before."""
        # Evaluating can change even parameters: LoRA layers merge, and embeddings with `max_norm` shrink.
        before = {name: self._tensors.to_host(tensor) for name, tensor in self.weights().items()}
        self.finish()
        try:
            yield self.model
        finally:
            self.model.train()
            self._assign(self.weights(), before)

    def finish(self) -> None:
        self._assign(self.weights(), self._average)
        self.model.eval()

    def _assign(self, tensors: Mapping[str, Tensor], values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self._tensors.assign(tensors[name], value)

    def _live_files(self) -> dict[str, own.Arrays]:
        named = {own.WEIGHTS_FILE: self.weights(), own.OPTIMIZER_FILE: self.optimizer.slots()}
        if self._average:
            named[own.AVERAGE_FILE] = self._average
        return {file: {n: self._tensors.to_numpy(t) for n, t in tensors.items()} for file, tensors in named.items()}

    def files(self) -> dict[str, own.Arrays]:
        """The tensors by file, as a checkpoint holds them. The arrays may share memory with the tensors."""
        return self._live_files() | ({own.GOOD_STATE_FILE: self._good} if self._good else {})

    def restore(self, files: Mapping[str, own.Arrays]) -> None:
        self._assign(self.weights(), files[own.WEIGHTS_FILE])
        self.optimizer.restore(files.get(own.OPTIMIZER_FILE, {}))
        self._assign(self._average, files.get(own.AVERAGE_FILE, {}))
        self._good = files.get(own.GOOD_STATE_FILE, self._good)

    def remember(self) -> None:
        self._good = {}  # so that two copies never exist at once
        files = self._live_files().items()
        self._good = {f"{file}/{name}": array.copy() for file, arrays in files for name, array in arrays.items()}

    def roll_back(self) -> None:
        files: dict[str, dict[str, Any]] = {}
        for key, array in self._good.items():
            file, _, name = key.partition("/")
            files.setdefault(file, {})[name] = array
        self.restore(files)
