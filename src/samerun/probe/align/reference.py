"""The reference: it trains as it would, and writes each step to the step files."""

from __future__ import annotations

from samerun.frameworks.align import Op
from samerun.frameworks.protocols import Tensor
from samerun.probe.align.graph import Tag
from samerun.probe.align.side import Side
from samerun.probe.align.weights import LiveWeight
from samerun.record.align.sketches import Array
from samerun.record.align.steps import Batch, WeightUse


class Reference:
    """The `SideRole` of a `Side`."""

    def __init__(self, side: Side) -> None:
        self._side, self._plan, self._step_files = side, side.plan, side.step_files
        self._weights, self._objects, self._adapter = side.weights, side.objects, side.adapter
        self._session, self._framework = side.tracker.session, side.tracker.framework
        self._on_tape: dict[int, int] = {}
        """The digest of each weight as the step files have it."""
        self._has_gradients = False

    def entering(self) -> None: ...

    def use(self, held: LiveWeight, use: WeightUse) -> None: ...

    def weights_written(self) -> None: ...

    def went_on(self) -> None: ...

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        if self._side.graph.is_layer(tag):
            tag.kept[None] = values.copy()
        return values

    def keep_batch(self, tensor: Tensor, batch: Batch) -> Tensor:
        self._side.step.batches.append(batch)
        return tensor

    def traced(self, tags: list[Tag]) -> None:
        arrays = self._step_files.arrays(self._side.step.index)
        for tag in tags:
            tag.node.output = arrays.put(tag.kept.pop(None)) if None in tag.kept else None
            for use in tag.node.uses:
                tensor = self._weights.held[use.weight].tensor
                if use.weight not in self._on_tape and (now := self._adapter.read(tensor)) is not None:
                    self._side.step.initial[use.weight] = arrays.put(tag.kept.get(use.weight, now))
                    self._on_tape[use.weight] = (
                        0 if use.weight in tag.kept else self._framework.fingerprint.digests([tensor])[0]
                    )

    def differentiated(self) -> None:
        step, arrays = self._side.step, self._step_files.arrays(self._side.step.index)
        self._has_gradients = True
        for number in step.weights:
            if (values := self._objects.gradient(self._weights.held[number].tensor)) is not None:
                step.gradients[number] = arrays.put(values, over=step.gradients.get(number))
            else:
                step.gradients.pop(number, None)

    def before_update(self) -> None:
        if not self._has_gradients:  # the script has set them itself
            self.differentiated()

    def close(self) -> None:
        step, arrays, self._has_gradients = self._side.step, self._step_files.arrays(self._side.step.index), False
        for number, known in self._on_tape.items():
            tensor = self._weights.held[number].tensor
            self._on_tape[number] = self._framework.fingerprint.digests([tensor])[0]
            if self._on_tape[number] != known and (values := self._adapter.read(tensor)) is not None:
                step.after[number] = arrays.put(values)
        step.buffers = {
            name: arrays.put(values) for name, values in self._weights.changed_buffers(step.weights).items()
        }
        self._step_files.write(step)
        while step.index + 1 < self._plan.steps and self._step_files.size() > self._plan.budget:
            self._step_files.paused.touch()
            self._session.wait()
