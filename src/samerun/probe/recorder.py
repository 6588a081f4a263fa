"""Turn what a script does into one fingerprint per step."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from samerun.frameworks import nesting
from samerun.frameworks.position import flagged, here
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.patching import Function, replace
from samerun.probe import lineage
from samerun.probe.models import Models
from samerun.probe.optimizers import ByHand
from samerun.probe.session import Session
from samerun.record.events import Bystanders, Exited, GpuHazard, Landmark, Passed, Training
from samerun.record.resuming import result_difference
from samerun.record.secrets import recorded_variables
from samerun.record.steps import Layout, Part, Step, StreamWriter, combine, read_steps, stream_path, summarize, tag

P = ParamSpec("P")
R = TypeVar("R", bound="Recorder")
_NAN_SCREEN_EVERY = 64
"""A NaN in the weights stays there, so it is enough to look now and then, and at the end."""
_LIBRARIES = ("numpy", "transformers", "accelerate", "lightning", "pandas", "tokenizers", "datasets", "torchvision")


@dataclass
class _Pending:
    """What has happened since the last update. It keeps no batch or graph alive."""

    batch: int = 0
    undifferentiated: list[int] = field(default_factory=list)
    """Inputs since the last backward pass. They join the batch unless they turn out to be an evaluation."""
    evaluating: set[int] = field(default_factory=set)
    loss: int = 0
    value: float | None = None
    finite: bool = True
    roots: dict[int, weakref.ref[Module]] = field(default_factory=dict)
    initial: list[int] | None = None
    gradients: dict[int, int] | None = None
    models: list[Module] = field(default_factory=list)
    """Without an optimizer: those of the last backward pass, kept until the update is seen."""


class _PerThread(threading.local):
    """A prefetching thread may call modules too, at moments that have nothing to do with the steps."""

    def __init__(self) -> None:
        self.pending = _Pending()


def shielded(method: Callable[Concatenate[R, P], None]) -> Callable[Concatenate[R, P], None]:
    @functools.wraps(method)
    def call(recorder: R, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if recorder.session.broken or here.inside_probe:
            return
        here.inside_probe = True
        try:
            with recorder.lock:
                method(recorder, *args, **kwargs)
        except Exception as error:
            recorder.session.fail(error)
        finally:
            here.inside_probe = False

    return call


class Recorder:
    def __init__(self, session: Session, framework: Framework) -> None:
        self.session, self.models = session, Models(framework)
        self._framework, self._state, self._fingerprint = framework, framework.state, framework.fingerprint
        self._forget_parent()
        os.register_at_fork(after_in_child=self._forget_parent)
        atexit.register(self._at_exit)
        replace(os, "_exit", self._exiting)

    def _forget_parent(self) -> None:
        self.lock = threading.RLock()
        self._thread = _PerThread()
        self._compared: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._steps = 0
        self._layout = Layout((), ())
        self._writer: StreamWriter | None = None
        self._expected: Iterator[Step] | None = None
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._landmarks: set[Landmark] = set()
        self._last_weights: list[weakref.ref[Module]] = []
        self._parting: weakref.finalize[..., Any] | None = None
        self._unscreened: list[Tensor] = []

    def attach(self) -> None:
        """Called once the framework's hooks are in place, for a subclass that adds its own."""

    def _pass(self, landmark: Landmark) -> None:
        if landmark not in self._landmarks:
            self._landmarks.add(landmark)
            self.session.report(Passed(landmark, self._steps))

    def _halt_at_limit(self) -> None:
        """Called as the next step shows itself, so that a script of exactly `limit` steps runs to its end."""
        if self._steps == self.session.plan.limit:
            self._look_back()
            self.session.halt(differed=False)

    @shielded
    def built(self, module: Module) -> None:
        self.models.add(module)

    @shielded
    def called(self, module: Module, inputs: object) -> None:
        pending, training = self._thread.pending, getattr(module, "training", True)
        if not self._state.records_gradients():
            if self._steps and not training:
                self._pass(Landmark.EVALUATION)
            return
        if not training:
            pending.evaluating.add(id(module))
        elif id(module) in pending.evaluating:  # those calls were an evaluation without `no_grad`
            pending.evaluating.clear()
            pending.undifferentiated.clear()
            if self._steps:
                self._pass(Landmark.EVALUATION)
        if (root := self.models.model_of(module)) is not None:
            pending.roots[id(root)] = weakref.ref(root)
        self._add_to_batch(inputs)

    @shielded
    def aimed(self, targets: object) -> None:
        if self._state.records_gradients():
            self._add_to_batch(targets)

    def _add_to_batch(self, inputs: object) -> None:
        tensors = [t for t in nesting.find(inputs, self._fingerprint.is_tensor) if not self._state.is_computed(t)]
        so_far = self._thread.pending.undifferentiated
        so_far[:] = [combine(so_far + self._fingerprint.digests(tensors))]

    def _close_batch(self) -> None:
        pending = self._thread.pending
        pending.batch = combine([pending.batch, *pending.undifferentiated])
        pending.undifferentiated.clear()
        pending.evaluating.clear()

    @shielded
    def differentiating(self, losses: object) -> None:
        self._halt_at_limit()
        self._open_stream()  # before the ranks meet in the backward pass, so that the launcher knows them all
        self._close_batch()
        pending, tensors = self._thread.pending, nesting.find(losses, self._fingerprint.is_tensor)
        pending.loss = combine([pending.loss, *self._fingerprint.digests(tensors)])
        for tensor in tensors:
            if (value := self._fingerprint.scalar(tensor)) is not None:
                pending.value = (pending.value or 0.0) + value
                pending.finite &= value - value == 0
            else:
                pending.finite &= self._fingerprint.all_finite([tensor])
        if self._steps < 2 and self.session.plan.launcher and (ops := self._framework.hooks.gpu_hazards(tensors)):
            self.session.report_once(GpuHazard(ops))

    @shielded
    def iterating(self, loader: object) -> None:
        if self._loaders.get(loader, self._steps) < self._steps:
            self._pass(Landmark.EPOCH)
        self._loaders[loader] = self._steps

    def _named_tensors(self, parameters: list[Tensor]) -> tuple[dict[str, Tensor], set[int]]:
        called = (root for reference in self._thread.pending.roots.values() if (root := reference()) is not None)
        roots = [*self.models.owning(parameters), *called]
        if [id(reference()) for reference in self._last_weights] != list(map(id, roots)):
            self._last_weights = list(map(weakref.ref, roots))
            self._compared.update({id(root): root for root in roots})
        return self.models.tensors(roots, parameters)

    def _gradients(self, parameters: list[Tensor]) -> dict[int, int]:
        digests = self._fingerprint.digests([self._state.gradient(parameter) for parameter in parameters])
        return dict(zip(map(id, parameters), digests, strict=True))

    @shielded
    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        self._halt_at_limit()
        pending, parameters = self._thread.pending, self._state.optimized(optimizer)
        if self._steps == 0 and self.session.plan.resuming is None:
            named, buffers = self._named_tensors(parameters)
            # The forward pass has already changed the buffers, and Paddle keeps its own among frozen parameters.
            learning = {id(parameter) for parameter in parameters if self._state.is_trainable(parameter)} - buffers
            pending.initial = self._fingerprint.digests([t if id(t) in learning else None for t in named.values()])
        pending.gradients = None if with_closure else self._gradients(parameters)

    @shielded
    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        self._close_batch()
        pending, parameters = self._thread.pending, self._state.optimized(optimizer)
        gradients = pending.gradients if pending.gradients is not None else self._gradients(parameters)
        self._record(parameters, self._named_tensors(parameters)[0], gradients, skipped=skipped)
        self._screen_at_parting(optimizer, parameters)

    def _screen_at_parting(self, optimizer: Any, parameters: list[Tensor]) -> None:
        """A script's `main` frees its weights before the end. This keeps them only as long as their optimizer does."""
        if self._parting is not None:
            self._parting.detach()
        self._parting = weakref.finalize(optimizer, self._parted, os.getpid(), parameters)
        self._parting.atexit = False

    def _parted(self, pid: int, parameters: list[Tensor]) -> None:
        # The collector may call this anywhere, even in a fork or amid a compiler's fake tensors.
        if pid == os.getpid():
            try:
                self._screen(parameters)
            except Exception:
                self._unscreened += parameters

    def _screen(self, weights: list[Tensor]) -> None:
        with flagged("inside_probe"):
            if self._fingerprint.has_nan(weights):
                self._pass(Landmark.NON_FINITE)

    @shielded
    def derived(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        """A backward pass has ended in a script without an optimizer. `gradients` go by the ids of their tensors."""
        pending = self._thread.pending
        pending.gradients = dict(zip(gradients, self._fingerprint.digests(list(gradients.values())), strict=True))
        pending.models = [root for reference in pending.roots.values() if (root := reference()) is not None]
        pending.roots = {}

    @shielded
    def moved(self, update: ByHand) -> None:
        """The script has made an update by hand. What has been called since the pass belongs to the next step."""
        pending = self._thread.pending
        following = _Pending(undifferentiated=pending.undifferentiated, roots=pending.roots)
        pending.roots = {id(root): weakref.ref(root) for root in pending.models}
        named, _ = self._named_tensors(update.parameters)
        origins = dict(zip(map(id, update.parameters), update.origins(), strict=True))
        if self._steps == 0 and self.session.plan.resuming is None:
            pending.initial = [update.before.get(origins.get(id(tensor), 0), 0) for tensor in named.values()]
        pending.finite &= not self._fingerprint.has_nan(update.parameters)
        gradients = {key: (pending.gradients or {}).get(origin, 0) for key, origin in origins.items()}
        self._record(update.parameters, named, gradients, skipped=False)
        self._thread.pending = following

    @shielded
    def unmoved(self) -> None:
        """An optimizer has been built, so the passes before it lead to no update by hand."""
        pending = self._thread.pending
        pending.roots = {id(root): weakref.ref(root) for root in pending.models} | pending.roots
        pending.models = []

    def _record(
        self, parameters: list[Tensor], named: dict[str, Tensor], gradients: dict[int, int], *, skipped: bool
    ) -> None:
        pending, tensors = self._thread.pending, list(named.values())
        per_tensor = {
            Part.GRADIENTS: [gradients.get(id(tensor), 0) for tensor in tensors],
            Part.WEIGHTS: self._fingerprint.digests(tensors),
        }
        if pending.initial is not None:
            per_tensor[Part.INITIAL] = pending.initial
        # A scaler is there to skip the steps that overflow, so those are no fault.
        finite = pending.finite or skipped or here.scaling
        if self._steps % _NAN_SCREEN_EVERY == 0:
            finite = finite and not self._fingerprint.has_nan(parameters)
        names = tuple(named)
        if self._layout.names != names or self._steps % _NAN_SCREEN_EVERY == 0:
            self._layout = Layout(names, tuple(sorted(set(map(self._fingerprint.hash_name, tensors)))))
        step = Step(
            index=self._steps,
            digests={Part.BATCH: f"{pending.batch:016x}", Part.LOSS: f"{pending.loss:016x}"}
            | {part: summarize(digests) for part, digests in per_tensor.items()},
            layout=self._layout,
            tags={part: tag(digests) for part, digests in per_tensor.items()},
            loss=pending.value,
            skipped=skipped,
            finite=finite,
        )
        self._thread.pending = _Pending()
        self._write(step)

    def _open_stream(self) -> StreamWriter:
        session = self.session
        if self._writer is None:
            self._writer = StreamWriter(session.folder, lineage.role(self._state.rank()))
            session.stream = self._writer.name
            session.report(Training(os.getpid(), session.stream, self._environment(), bool(lineage.worker_number())))
            if session.plan.against is not None:
                path = stream_path(Path(session.plan.against), session.stream)
                start = session.plan.resuming.against_from if session.plan.resuming else 0
                self._expected = itertools.islice(read_steps(path) if path.exists() else (), start, None)
        return self._writer

    def _write(self, step: Step) -> None:
        session = self.session
        self._open_stream().write(step)
        session.steps = self._steps = self._steps + 1
        session.exit_if_orphaned()
        if self._expected is not None:
            expected = next(self._expected, None)
            judge = result_difference if session.plan.resuming else Step.first_difference
            if expected is None or judge(step, expected) is not None:
                session.halt(differed=True)

    def _at_exit(self, *, failing: bool = False) -> None:
        if self._writer is not None:
            with self.session.guarded():
                self._look_back()
            # Python sets `last_value` when it prints an exception that nothing caught.
            self.session.report(Exited(self._writer.name, failing or hasattr(sys, "last_value")))

    def _exiting(self, original: Function) -> Function:
        def exit_now(status: int) -> None:
            if not here.inside_probe:
                self._at_exit(failing=status != 0)
            original(status)

        return exit_now

    def _look_back(self) -> None:
        if self._parting is not None and (waiting := self._parting.detach()):  # at exit, calling it does nothing
            self._parted(*waiting[2])
        roots = [root for reference in self._last_weights if (root := reference()) is not None]
        named, buffers = self.models.tensors(roots, [])
        self._screen([*self._unscreened, *(tensor for tensor in named.values() if id(tensor) not in buffers)])
        plan = self.session.plan
        if plan.launcher and not plan.experiment and (others := self.models.others(self._compared.values())):
            self.session.report(Bystanders([type(model).__name__ for model in others]))

    def _environment(self) -> dict[str, str]:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        return {
            "Python": sys.version.split()[0],
            **{name: str(version) for name, version in versions.items() if version},
            **self._state.environment(),
            **recorded_variables(os.environ),
        }
