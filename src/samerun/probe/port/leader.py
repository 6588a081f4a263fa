"""The reference: it trains as it would, and leaves each step on the tape."""

from __future__ import annotations

from samerun.frameworks.porting import Op
from samerun.frameworks.protocols import Framework, Tensor
from samerun.probe.port.graph import Tag
from samerun.probe.port.side import Side
from samerun.probe.session import Session
from samerun.record.porting.plan import Aligning
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Batch


class Leader(Side):
    def __init__(self, session: Session, plan: Aligning, framework: Framework) -> None:
        super().__init__(session, plan, framework)
        self._on_tape: dict[int, int] = {}
        """The digest of each weight as the tape has it."""
        self._has_gradients = False

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        if self.graph.is_layer(tag):
            tag.kept[None] = values.copy()
        return values

    def keep_batch(self, tensor: Tensor, batch: Batch) -> Tensor:
        self.step.batches.append(batch)
        return tensor

    def traced(self, tags: list[Tag]) -> None:
        arrays = self.tape.arrays(self.step.index)
        for tag in tags:
            tag.node.output = arrays.put(tag.kept.pop(None)) if None in tag.kept else None
            for use in tag.node.uses:
                tensor = self.weights.held[use.weight].tensor
                if use.weight not in self._on_tape and (now := self.flow.read(tensor)) is not None:
                    self.step.initial[use.weight] = arrays.put(tag.kept.get(use.weight, now))
                    self._on_tape[use.weight] = 0 if use.weight in tag.kept else self._fingerprint.digests([tensor])[0]

    def differentiated(self) -> None:
        step, arrays = self.step, self.tape.arrays(self.step.index)
        self._has_gradients = True
        for number in step.weights:
            if (values := self.equipment.gradient(self.weights.held[number].tensor)) is not None:
                step.gradients[number] = arrays.put(values, over=step.gradients.get(number))
            else:
                step.gradients.pop(number, None)

    def before_update(self) -> None:
        if not self._has_gradients:  # the script has set them itself
            self.differentiated()

    def close(self) -> None:
        step, arrays, self._has_gradients = self.step, self.tape.arrays(self.step.index), False
        for number, known in self._on_tape.items():
            tensor = self.weights.held[number].tensor
            self._on_tape[number] = self._fingerprint.digests([tensor])[0]
            if self._on_tape[number] != known and (values := self.flow.read(tensor)) is not None:
                step.after[number] = arrays.put(values)
        step.buffers = {name: arrays.put(values) for name, values in self.weights.changed_buffers(step.weights).items()}
        self.tape.write(step)
        while step.index + 1 < self.plan.steps and self.tape.size() > self.plan.budget:
            self.tape.paused.touch()
            self.session.wait()
