"""Know a script's weights by their memory, so that an op is seen to use one through any view of it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from samerun.callsite import Site, user_file
from samerun.frameworks.align import AlignAdapter, Memory, Operand, marked
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.probe.core.models import Models
from samerun.record.align.sketches import Array
from samerun.record.align.steps import Rows, Weight, WeightRole

_STATISTICS = (WeightRole.MEAN, WeightRole.VARIANCE)


@dataclass
class LiveWeight:
    number: int
    name: str
    tensor: Tensor
    owner: Module | None
    usual: tuple[WeightRole, bool] | None

    @property
    def statistic(self) -> bool:
        return self.usual is not None and self.usual[0] in _STATISTICS


class WeightView(NamedTuple):
    held: LiveWeight
    whole: Memory
    view: Memory


def is_librarys(module: Module) -> bool:
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    return code is None or user_file(code.co_filename) is None


def layer_built_at(module: Module | None) -> Site | None:
    """The line that builds a library's layer. None for a module of the user's, whose own lines say more."""
    return marked(module, "built") if is_librarys(module) else None


class Weights:
    def __init__(self, models: Models, framework: Framework, adapter: AlignAdapter) -> None:
        self.held: list[LiveWeight] = []
        self._models, self._state, self._adapter = models, framework.state, adapter
        self._digests = framework.fingerprint.digests
        self._buffer_digests: dict[str, int] = {}
        self._known: set[int] = set()
        self._prefixes: dict[int, str] = {}
        self._starts: list[int] = []
        self._places: list[tuple[LiveWeight, Memory]] = []

    def _name(self, module: Module, attribute: str) -> str:
        root, path = self._models.root(module), self._models.name(module)
        if id(root) not in self._prefixes:  # the first whole model goes without one
            whole = bool(self._state.contents(root)[0]) or not is_librarys(root)
            taken, kind = set(self._prefixes.values()), type(root).__name__
            names = (f"{kind}#{count}." if count > 1 else f"{kind}." for count in range(1, len(taken) + 2))
            self._prefixes[id(root)] = "" if whole and "" not in taken else next(n for n in names if n not in taken)
        return self._prefixes[id(root)] + ".".join(filter(None, (path, attribute)))

    def _add(self, tensor: Tensor, name: str, owner: Module | None, usual: tuple[WeightRole, bool] | None) -> None:
        self._known.add(id(tensor))
        self.held.append(LiveWeight(len(self.held), name, tensor, owner, usual))

    def refresh(self, loose: Iterable[Tensor]) -> None:
        """`loose` are the optimizers' parameters, which need not belong to any module."""
        for module in self._models.modules():
            _, parameters, buffers = self._state.contents(module)
            for table in (parameters, buffers):
                for attribute, tensor in table.items():
                    if tensor is not None and id(tensor) not in self._known:
                        usual = self._adapter.usual_role(module, attribute)
                        if table is parameters or (usual is not None and usual[0] in _STATISTICS):
                            self._add(tensor, self._name(module, attribute), module, usual)
        for tensor in loose:
            if id(tensor) not in self._known:
                self._add(tensor, f"optimizer parameter {len(self.held)}", None, None)
        found = ((held, self._adapter.memory(held.tensor)) for held in reversed(self.held))
        places = {memory.address: (held, memory) for held, memory in found if memory is not None}
        self._starts = sorted(places)
        self._places = [places[start] for start in self._starts]

    def seen_in(self, tensor: Tensor) -> WeightView | None:
        view = self._adapter.memory(tensor)
        if view is None or not (index := bisect.bisect_right(self._starts, view.address)):
            return None
        held, whole = self._places[index - 1]
        if view.address >= whole.address + whole.element * math.prod(whole.shape):
            return None
        # The weight may have moved since, and left its memory to another tensor.
        return WeightView(held, whole, view) if self._adapter.memory(held.tensor) == whole else None

    def describe(self, held: LiveWeight) -> Weight:
        trainable = self._state.is_trainable(held.tensor)
        built = layer_built_at(held.owner)
        frozen = marked(held.tensor, "frozen")
        return Weight(held.number, held.name, tuple(held.tensor.shape), trainable, held.statistic, built, frozen)

    def changed_buffers(self, numbers: Iterable[int]) -> dict[str, Array]:
        """State that the models of these weights keep by hand, such as a running centre, if it has changed since the
        last call. What is constant shows in the forward pass."""
        owners = (self.held[number].owner for number in numbers)
        named, ids = self._models.tensors([self._models.root(owner) for owner in owners if owner is not None], [])
        others = ids - self._known
        buffers = {name: each for name, each in named.items() if id(each) in others and self._adapter.epsilon(each)}
        digests = dict(zip(buffers, self._digests(list(buffers.values())), strict=True))
        before, self._buffer_digests = self._buffer_digests, digests
        changed = (name for name, digest in digests.items() if before.get(name, digest) != digest)
        return {name: values for name in changed if (values := self._adapter.read(buffers[name])) is not None}


def how_used(seen: WeightView, operand: Operand) -> tuple[WeightRole, bool, Rows]:
    """The weight's role, whether it is stored [in, out], and the part of it that the op reads."""
    held, whole, view = seen
    size, offset = math.prod(whole.shape), (view.address - whole.address) // whole.element
    role, transposed = operand.role, False
    if role is WeightRole.MATRIX and len(whole.shape) == 2 and len(view.shape) >= 2 and 1 not in whole.shape:
        transposed = view.strides[operand.summed] == whole.strides[0]
        inputs, stride = whole.shape[not transposed], whole.strides[transposed]
        outputs = view.shape[-1 if operand.summed == -2 else -2]
        if view.shape[operand.summed] == inputs:
            start = offset // stride * inputs
            return role, transposed, (start, min(size, start + outputs * inputs))
    elif held.usual is not None and (
        role not in (WeightRole.KERNEL, WeightRole.TABLE) or held.usual[0] is WeightRole.MATRIX
    ):
        role, transposed = held.usual
    elif role is WeightRole.OTHER and len(whole.shape) == 1:
        role = WeightRole.SHIFT if "bias" in held.name.rpartition(".")[2] else WeightRole.SCALE
    elif role is WeightRole.MATRIX:
        role = WeightRole.OTHER
    if role is WeightRole.SHIFT and len(whole.shape) == 1 and math.prod(view.shape) < size:
        return role, transposed, (offset, min(size, offset + math.prod(view.shape)))
    return role, transposed, (0, size)
