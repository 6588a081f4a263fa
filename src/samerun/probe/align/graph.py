"""Follow a script's forward ops, so that each loss comes with the graph of all that led to it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy
import xxhash

from samerun.callsite import user_site, user_stack
from samerun.frameworks import nesting
from samerun.frameworks.align import AlignAdapter, Draw, Op, marked
from samerun.frameworks.position import running
from samerun.frameworks.protocols import Framework, Tensor
from samerun.patching import ByIdentity
from samerun.probe.align.weights import LiveWeight, Weights, WeightView, how_used, is_librarys
from samerun.probe.core.models import Models
from samerun.record.align import sketches
from samerun.record.align.sketches import Array, Sketch
from samerun.record.align.steps import Edge, Node, Rows, WeightRole, WeightUse

_LARGEST_SOURCE = 1 << 23
"""A whole data set comes up at every step. Of one with more values than this, only the first rows are sketched."""
_REACH = 3
"""With several optimizers, a tensor may wait for its backward pass through so many updates."""


@dataclass(eq=False)
class Tag:
    """A tensor's node. It lives only as long as the tensor or a tag computed from it, so unused tags are freed."""

    node: Node
    epoch: int
    parents: list[Tag] = field(default_factory=list)
    last_use: tuple[int, Rows] | None = None
    epsilon: float = 0.0
    kept: dict[int | None, Array] = field(default_factory=dict)
    """The layer's output, and the running statistics from before it by their numbers."""


class GraphClient(Protocol):
    def using(self, held: LiveWeight, use: WeightUse) -> None:
        """Called before the op reads it."""

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        """An op's first result. Returns the values that the tensor has afterwards."""

    def batch(self, tensor: Tensor) -> Tensor: ...


class PendingOp(NamedTuple):
    """What is known of an op before it runs."""

    parents: list[Tag]
    edges: list[Edge]
    uses: list[WeightUse]
    statistics: dict[int | None, Array]


class Graph:
    def __init__(
        self, framework: Framework, adapter: AlignAdapter, models: Models, weights: Weights, client: GraphClient
    ) -> None:
        self.epoch = 0
        """Tags from before the latest update count as values from outside."""
        self.draws = Draws()
        self._state, self._is_tensor = framework.state, framework.fingerprint.is_tensor
        self._adapter, self._models, self._weights, self._client = adapter, models, weights, client
        self._tags: ByIdentity[Tag] = ByIdentity()
        self._numbers = itertools.count()
        self._by_values: weakref.WeakValueDictionary[tuple[float, ...], Tag] = weakref.WeakValueDictionary()
        self._learning: weakref.WeakSet[Tag] = weakref.WeakSet()
        self._latest: Tag | None = None
        self._batch_rows: set[int] = set()
        self._begun = False

    def next_epoch(self) -> None:
        self.epoch, self._latest = self.epoch + 1, None
        self._by_values.clear()
        self._batch_rows.clear()

    def _tag_on(self, tensor: Tensor) -> Tag | None:
        tag = self._tags.get(tensor)
        if tag is None or tag.epoch == self.epoch:
            return tag
        return tag if tag.epoch >= self.epoch - _REACH and self._state.is_computed(tensor) else None

    def awaiting(self) -> list[Tag]:
        """The results of layers that a backward pass could still reach."""
        return [tag for tag in self._learning if tag.epoch == self.epoch]

    def is_layer(self, tag: Tag) -> bool:
        """True if the op's result has a counterpart in any framework. The ops inside a recurrent layer have none."""
        uses = tag.node.uses
        if not uses or not tag.parents or not uses[-1].learning:
            return False
        if any(part in self._weights.held[uses[-1].weight].name for part in ("_ih", "_hh")):
            return False
        return uses[0].role <= WeightRole.TABLE or uses[-1].after is not None or "norm" in tag.node.op

    def meets_data(self, op: Op, seen: dict[int, WeightView]) -> bool:
        """True if the op also reads data. An op on weights alone may be averaging or logging, in the step before."""
        others = (operand.tensor for place, operand in enumerate(op.operands) if place not in seen)
        return any(
            math.prod(each.shape) > 1 and not ((tag := self._tag_on(each)) and tag.node.learned) for each in others
        )

    def _node(self, op: str, sketch: Sketch) -> Node:
        stack = user_stack()
        node = Node(next(self._numbers), op, sketch, stack[-1] if stack else None, stack=stack)
        if running.modules:
            module = running.modules[-1]
            node.module = self._models.name(module) if self._models.model_of(module) is not None else ""
            # A container says nothing about the op, and its line builds much else.
            if is_librarys(module):
                node.layer, node.built = f"{type(module).__name__}({module.extra_repr()})", marked(module, "built")
                node.enclosed = len(running.modules) > 1 and is_librarys(running.modules[-2])
        return node

    def tag(self, tensor: Tensor) -> Tag | None:
        """Its tag, or a new one for a tensor that no op of this step made."""
        if (tag := self._tag_on(tensor)) is not None:
            return tag
        if (values := self._adapter.read(tensor)) is None:
            return None
        part = values if values.size <= _LARGEST_SOURCE else values.reshape(-1)[:_LARGEST_SOURCE]
        tag = Tag(self._node("", sketches.sketch(part)), self.epoch, epsilon=self._adapter.epsilon(tensor))
        self._link(tag, live=self._state.is_computed(tensor))
        self._tags.put(tensor, tag)
        return tag

    def _link(self, tag: Tag, *, live: bool) -> None:
        """Give a parent to a tensor that no op seems to have made. It may come through numpy, or from an unseen op."""
        same = self._by_values.get(tag.node.sketch.ranks)
        if (origin := same or (self._latest if live else None)) is not None:
            tag.parents, tag.node.inputs = [origin], [Edge(origin.node.number, live)]
            tag.node.learned, tag.node.moves = True, same is not None

    def enter(self, inputs: object, *, model: bool) -> None:
        """Mark the batch among the inputs of an outermost module call, or of an op on a model's results."""
        for tensor in nesting.find(inputs, self._is_tensor):
            tag = None if self._weights.seen_in(tensor) else self.tag(tensor)
            if tag is not None and not tag.node.learned and (shape := tag.node.sketch.shape):
                if model:
                    self._batch_rows.add(shape[0])
                if not self._batch_rows or any(shape[0] % rows == 0 for rows in self._batch_rows):
                    tag.node.entered = tag.node.entered or user_site()

    def weights_of(self, op: Op) -> dict[int, WeightView]:
        """The weights that the op reads, by their positions among its operands."""
        seen = (self._weights.seen_in(operand.tensor) for operand in op.operands)
        return {place: each for place, each in enumerate(seen) if each is not None}

    def matters(self, op: Op, seen: dict[int, WeightView]) -> bool:
        """Initialising, loading, logging and averaging weights are no part of the forward pass."""
        if op.overwrites is not None and self._weights.seen_in(op.overwrites) and not op.momentum:
            return False
        if running.modules:
            return True
        tags = (self._tag_on(operand.tensor) for operand in op.operands)
        if any(tag is not None and tag.node.learned for tag in tags):
            return True
        if not self._state.records_gradients():
            return self._begun and not seen
        trainable = self._state.is_trainable
        return all(trainable(op.operands[at].tensor) == trainable(each.held.tensor) for at, each in seen.items())

    def plan(self, op: Op, seen: dict[int, WeightView]) -> PendingOp:
        learning, plan = self._state.records_gradients(), PendingOp([], [], [], {})
        for place, operand in enumerate(op.operands):
            if place not in seen and (tag := self.tag(operand.tensor)) is not None:
                plan.parents.append(tag)
                plan.edges.append(Edge(tag.node.number, learning and self._state.is_trainable(operand.tensor)))
        if not running.modules and (seen or any(tag.node.learned for tag in plan.parents)):
            self.enter([operand.tensor for operand in op.operands], model=False)
        given = plan.parents[0] if plan.parents else None
        after, applied_to = (given.last_use, given.node.sketch) if given else (None, None)
        found = [(how_used(each, op.operands[place]), each.held) for place, each in seen.items()]
        for (role, transposed, rows), held in sorted(found, key=lambda each: each[0][0]):
            use = WeightUse(held.number, role, transposed, rows, applied_to, after, learning)
            self._client.using(held, use)
            plan.uses.append(use)
            after, self._begun = (held.number, rows), True
            if (
                role in (WeightRole.MEAN, WeightRole.VARIANCE)
                and (values := self._adapter.read(held.tensor)) is not None
            ):
                plan.statistics[held.number] = values.copy()
        return plan

    def _share_draw(self, op: Op, tensor: Tensor) -> None:
        def read(value: Any) -> Any:
            return self._adapter.read(value) if self._is_tensor(value) else value

        if op.draw is not None and (op.overwrites is None or self._begun or running.modules):
            self._adapter.write(tensor, self.draws.values(op.draw, tuple(tensor.shape), self.epoch, read))

    def _brings_data(self, op: Op, plan: PendingOp, result: Any) -> bool:
        if running.modules or plan.uses or not self._is_tensor(result) or any(tag.node.learned for tag in plan.parents):
            return False
        if op.imports or not op.selects or not plan.parents:
            return op.imports
        source, shape = tuple(op.operands[0].tensor.shape), tuple(result.shape)
        return source[1:] == shape[1:] and source[:1] > shape[:1] > ()

    def ran(self, op: Op, plan: PendingOp, result: Any) -> Any:
        if self._brings_data(op, plan, result) and (fed := self._client.batch(result)) is not result:
            result, plan = fed, PendingOp([], [], [], {})
        outputs = [op.overwrites] if op.overwrites is not None else nesting.find(result, self._is_tensor)
        # The further results of a layer's op are mostly scratch space.
        for index, tensor in enumerate(outputs[:1] if "norm" in op.name else outputs):
            self._share_draw(op, tensor)
            if (values := self._adapter.read(tensor)) is not None and not (index and values.dtype.name == "uint8"):
                self._tags.put(tensor, self._result(op, plan, tensor, values, first=index == 0))
        if op.overwrites is not None:
            self._write_through(op.overwrites)
        return result

    def _result(self, op: Op, plan: PendingOp, tensor: Tensor, values: Array, *, first: bool) -> Tag:
        only = plan.parents[0] if len(plan.parents) == 1 and op.moves and not plan.uses else None
        known = only.node.sketch if only else None
        if known and known.counts[0] == values.size and known.whole == (values.dtype.kind != "f"):
            sketch = sketches.rearranged(known, values)
        else:
            sketch = sketches.sketch(
                values if values.size <= 8 * _LARGEST_SOURCE else values.reshape(-1)[:_LARGEST_SOURCE]
            )
        node = self._node(op.name, sketch)
        node.inputs, node.uses, node.moves, node.settings = plan.edges, plan.uses, op.moves, op.settings
        node.momentum = op.momentum
        node.learned = bool(plan.uses) or any(parent.node.learned for parent in plan.parents)
        last_use = (plan.uses[-1].weight, plan.uses[-1].rows) if plan.uses else only.last_use if only else None
        tag = Tag(node, self.epoch, plan.parents, last_use, self._adapter.epsilon(tensor), dict(plan.statistics))
        if any(use.learning for use in plan.uses):
            self._learning.add(tag)
        if op.imports:
            self._link(tag, live=False)
        if node.learned and not sketch.whole:
            if first and (changed := self._client.computed(tag, tensor, values, op)) is not values:
                node.sketch = sketches.sketch(changed) if node.differs else sketch
            self._by_values.setdefault(node.sketch.ranks, tag)
            self._latest = tag
        return tag

    def _write_through(self, view: Tensor) -> None:
        base, written = self._adapter.base(view), self._tag_on(view)
        if base is None or written is None or (values := self._adapter.read(base)) is None:
            return
        parents = [each for each in (self._tag_on(base), written) if each is not None]
        node = replace(written.node, number=next(self._numbers), sketch=sketches.sketch(values), uses=[])
        node.inputs = [Edge(parent.node.number, self._state.records_gradients()) for parent in parents]
        node.learned = any(parent.node.learned for parent in parents)
        self._tags.put(base, Tag(node, self.epoch, parents))


def ancestry(tags: list[Tag]) -> Iterator[Tag]:
    """In the order in which they were made."""
    found, waiting = {tag.node.number: tag for tag in tags}, list(tags)
    while waiting:
        for parent in waiting.pop().parents:
            if parent.node.number not in found:
                found[parent.node.number] = parent
                waiting.append(parent)
    return (found[number] for number in sorted(found))


class Draws:
    """Random numbers that are the same in both frameworks.

    A draw is seeded by its kind, its size and the number of such draws before it, so other draws do not shift it.
    """

    def __init__(self) -> None:
        self._counts: Counter[tuple[object, ...]] = Counter()

    def _generator(self, *key: object) -> numpy.random.Generator:
        self._counts[key] += 1
        seed = xxhash.xxh3_64_intdigest(repr((key, self._counts[key])).encode())
        return numpy.random.Generator(numpy.random.PCG64(seed))

    def permutation(self, size: int) -> list[int]:
        order: list[int] = self._generator("permutation", size).permutation(size).tolist()
        return order

    def values(self, draw: Draw, shape: tuple[int, ...], step: int, read: Callable[[Any], Any]) -> Array:
        if draw.kind == "permutation":
            return numpy.array(self.permutation(shape[0]))
        generator = self._generator(draw.kind, int(numpy.prod(shape)), step)
        first, second = read(draw.first), read(draw.second)
        if draw.kind == "normal":
            return numpy.asarray(first + second * generator.standard_normal(shape))
        if draw.kind == "uniform":
            return numpy.asarray(first + (second - first) * generator.random(shape))
        if draw.kind == "integers":
            return numpy.asarray(generator.integers(first, second, shape))
        if draw.kind == "coin":
            return numpy.asarray(generator.random(shape) < first)
        # Dividing each probability by an exponential draw, and taking the largest, makes a weighted choice.
        if second:
            races = first[..., None, :] / generator.exponential(size=(*shape, first.shape[-1]))
            return numpy.asarray(races.argmax(-1))
        return numpy.asarray(numpy.argsort(-first / generator.exponential(size=first.shape))[..., : shape[-1]])
