"""What one file holds: which parts of its tree are weights, an optimizer, a scheduler or a generator's state."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samerun.checkpoints import formats, layout, moments
from samerun.checkpoints.formats import trainer
from samerun.checkpoints.layout import Weights
from samerun.checkpoints.moments import OptimizerState
from samerun.checkpoints.stored import Document, Stored, UnknownObject, guarded

_WEIGHTS_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network", "weights")
_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "num_updates", "iteration", "iter")
_GENERATOR_KEY = re.compile(r"(^|[^a-z])rngs?($|[^a-z])|random_?state|manual_seed", re.IGNORECASE)
_PARAMETER_KEY = re.compile(r"\.|^(weight|bias)")
_TORCH_GENERATOR_BYTES = 5056
_LONGEST_LISTED = 16
"""A longer list of numbers is one value."""
_MOST_KEY_LETTERS = 50_000_000


class Role(enum.Enum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    BUNDLE = "bundle"
    METADATA = "metadata"


@dataclass(frozen=True)
class Contents:
    path: Path
    document: Document
    weights: Weights | None
    weights_key: str
    """Where in the file the weights are. Empty at its top."""
    optimizers: tuple[OptimizerState, ...]
    scheduler: Mapping[str, Any] | None
    generators: tuple[str, ...]
    """The RNGs whose state the file holds: any of python, numpy, torch, cuda and paddle."""
    scaler: bool
    rest: Mapping[str, Any]
    """Every value outside the weights and the optimizers, by dotted key."""
    step: int | None = None
    epoch: int | None = None

    @property
    def role(self) -> Role:
        if self.weights is None:
            return Role.OPTIMIZER if self.optimizers else Role.METADATA
        beside = (key for key, value in self.rest.items() if "_extra_state" not in key and not is_odd_tensor(value))
        return Role.BUNDLE if self.optimizers or any(beside) else Role.WEIGHTS

    @property
    def files(self) -> tuple[Path, ...]:
        return self.document.parts if self.path.is_dir() else tuple(dict.fromkeys((self.path, *self.document.parts)))


def is_odd_tensor(value: Any) -> bool:
    return isinstance(value, UnknownObject) and value.is_tensor


def _generator(key: str, value: Any) -> str | None:
    """Whose generator state a value is, by its form or else by its key."""
    match value:
        case ("MT19937", *_) | {"bit_generator": str()}:
            return "numpy"
        case (3, tuple() as words, _) if len(words) == 625:
            return "python"
        case UnknownObject(name=name) if name.endswith("GeneratorState"):
            return "paddle"
        case Stored(dtype="uint8", shape=(length,)) if _GENERATOR_KEY.search(key):
            return "torch" if length == _TORCH_GENERATOR_BYTES else "cuda"
        case Stored(dtype="uint8", shape=(length,)) if length == _TORCH_GENERATOR_BYTES:
            return "torch"
    return None


@dataclass
class _TreeScan:
    framework: str | None
    optimizers: list[OptimizerState] = field(default_factory=list)
    schedulers: list[Mapping[str, Any]] = field(default_factory=list)
    generators: dict[str, None] = field(default_factory=dict)
    scaler: bool = False
    tensors: dict[str, dict[str, Stored]] = field(default_factory=dict)
    """The tensors found, by the key of the container that holds them."""
    leaves: dict[str, Any] = field(default_factory=dict)
    letters: int = 0

    def visit(self, key: str, node: Any, *, expected: bool = False, plain: bool = False) -> None:
        """Under a node that is `plain`, nothing counts as weights."""
        self.letters += len(key)
        if self.letters > _MOST_KEY_LETTERS:
            raise ValueError("its keys unfold into far more text than any checkpoint needs")
        if kind := _generator(key, node):
            self.generators[kind], plain = None, True
        if isinstance(node, dict):
            expected = expected or key.rpartition(".")[2].startswith("opt")
            if state := moments.recognise(node, self.framework, expected=expected):
                self.optimizers.append(state)
                self.schedulers += [state.scheduler] if state.scheduler else []
                self._members(key, moments.unclaimed(node, state), plain=True)
                return
            if "last_epoch" in node and ("last_lr" in node or "base_lrs" in node or "_last_lr" in node):
                self.schedulers.append(node)
                plain = True
            if "scale" in node and ("growth_factor" in node or "incr_ratio" in node):
                self.scaler = plain = True
            self._members(key, node, plain)
        elif isinstance(node, list | tuple) and not _is_series(node):
            self._members(key, dict(enumerate(node)), plain)
        else:
            self.leaves[key] = node

    def _members(self, key: str, members: dict[Any, Any], plain: bool) -> None:
        for name, member in members.items():
            inner = _join(key, str(name))
            if isinstance(member, Stored) and not plain and not _generator(inner, member):
                self.tensors.setdefault(key, {})[str(name)] = member
            self.visit(inner, member, plain=plain)

    def weight_sets(self) -> list[str]:
        """The keys of the model's weights; several where the file holds several models and none is the main one."""
        shallow_first = sorted(self.tensors, key=lambda key: key.count("."))
        for wanted in _WEIGHTS_KEYS:
            if wanted in self.tensors:
                return [wanted]
        for key in shallow_first:
            if key.rpartition(".")[2] in _WEIGHTS_KEYS and key.partition(".")[0] in _WEIGHTS_KEYS:
                return [key]
        if likely := [key for key, held in self.tensors.items() if any(map(_PARAMETER_KEY.search, held))]:
            return likely
        beside = self.optimizers or self.schedulers or self.generators
        return [""] if not beside and 2 * len(self.tensors.get("", ())) > len(self.leaves) else []


def _is_series(node: Sequence[Any]) -> bool:
    return len(node) > _LONGEST_LISTED and all(isinstance(member, int | float) for member in node)


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def _first_count(rest: Mapping[str, Any], keys: tuple[str, ...]) -> int | None:
    return next((found for key in keys if (found := moments.count(rest.get(key))) is not None), None)


def _describe(path: Path, document: Document, key: str | None) -> Contents:
    scan = _TreeScan(document.layout)
    tree = document.tree if isinstance(document.tree, dict | list | tuple) else {"value": document.tree}
    scan.visit("", tree, expected=path.suffix == ".pdopt", plain=path.suffix == ".states")
    chosen = scan.weight_sets() if key is None else [name for name in scan.tensors if name == key]
    tensors = {}
    for holder in chosen:
        for name, tensor in scan.tensors[holder].items():
            tensors[_join(holder, name) if len(chosen) > 1 else name] = tensor
            scan.leaves.pop(_join(holder, name), None)
    contents = Contents(
        path,
        document,
        Weights(tensors, document.layout or layout.told_by(tensors), document.ordered) if tensors else None,
        ", ".join(chosen),
        tuple(scan.optimizers),
        next(iter(scan.schedulers), None),
        tuple(scan.generators),
        scan.scaler,
        scan.leaves,
    )
    counted = next((state.step for state in scan.optimizers if state.step is not None), None)
    if counted is None or document.format == trainer.FORMAT:  # whose step counts skipped updates too
        counted = _first_count(scan.leaves, _STEP_KEYS)
    return dataclasses.replace(contents, step=counted, epoch=_first_count(scan.leaves, ("epoch",)))


def read(path: Path, key: str | None = None) -> Contents:
    """`key` chooses among several sets of weights, such as `ema`."""
    document = formats.read(path)
    with guarded(path):
        return _describe(path, document, key)
