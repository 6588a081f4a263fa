"""The training loop. Every process runs all of it; rank 0 also writes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from samerun.errors import ConfigError, DataError, NonFinite, SamerunError, Stopped
from samerun.frameworks import hashing
from samerun.guard import screening
from samerun.guard.policy import Action, Decision, State
from samerun.record.steps import Layout, Part, summarize
from samerun.training import identity, stopping
from samerun.training.evaluation import Evaluation, Scores, beats, deciding_metric, since_best
from samerun.training.folder import BEST_FOLDER
from samerun.training.history import step_entry
from samerun.training.job import Progress, Result
from samerun.training.loss_scale import LossScale
from samerun.training.process_group import ProcessGroup
from samerun.training.replica import Replica
from samerun.training.setup import Setup
from samerun.training.step import StepComputation, StepResult
from samerun.training.storage import RunStorage, Start
from samerun.wording import counted

T = TypeVar("T")
_COMPARE_REPLICAS_EVERY = 100
_MOST_IDLE = 0.05
_GUARD_ADVICE = "To go on past such steps at the same rate, start again with guard: true."


@dataclass(frozen=True)
class _Update:
    norm: float
    """The norm of all gradients together, before clipping."""
    guard: State
    event: screening.Event | None
    had_gradients: bool

    @property
    def skipped(self) -> bool:
        return self.event is not None and not self.event.action.updates


def _apply_update(
    setup: Setup, replica: Replica, outcome: StepResult[Any], step: int, guard: State, updates: int
) -> _Update:
    """Apply a step's gradients, or do what the guard decides instead. `updates` counts the earlier updates.

    Every process has the same loss and gradients, and so comes to the same decision.
    """
    tensors, decision, event = setup.backend.tensors, Decision(Action.APPLY), None
    measured = screening.measure(tensors, outcome.gradients, outcome.loss, outcome.changes)
    if setup.guard is not None:
        guard, decision, event = screening.judge(guard, measured)
    elif measured.fault:
        raise NonFinite(f"At step {step}, {measured.fault}. {_GUARD_ADVICE}")
    if decision.remember:
        replica.remember()
    if decision.action is Action.ROLL_BACK:
        replica.roll_back()
    if decision.action.updates:
        limits = {"by_norm": setup.optimizer.clip, "by_value": setup.guard.clip_value if setup.guard else None}
        screening.clip(tensors, list(outcome.gradients.values()), measured.norm, decision.scale, **limits)
        replica.update(outcome.gradients, outcome.rows, setup.schedule.factor(step))
        outcome.move_statistics()
        replica.update_average(updates)
    had_gradients = bool(outcome.gradients)
    outcome.gradients.clear()  # they would stay alive through the next step
    return _Update(measured.norm, guard, event, had_gradients)


@dataclass
class _LoopState:
    """What a checkpoint holds besides the tensors and the step."""

    seconds: float = 0.0
    samples: int = 0
    untrained: dict[str, dict[str, float]] = field(default_factory=dict)
    """The scores before the first step, by the digest of the validation data."""
    guard: dict[str, Any] = field(default_factory=lambda: State().to_plain())
    actions: dict[str, int] = field(default_factory=dict)
    """How often the guard took each action."""
    skipping: int = 0
    """Steps since the last update."""
    updates: int = 0
    inherited: int = 0
    """Steps that count as done because another program's checkpoint was resumed."""
    tallies: dict[str, int] = field(default_factory=dict)
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """With `train.patience`, those of each evaluation, by its step. One that a resume repeats counts once."""
    loss_scale: dict[str, Any] = field(default_factory=dict)

    def count(self, outcome: StepResult[Any], done: _Update) -> None:
        self.samples += outcome.samples
        for tallies in outcome.tallies:
            self.tallies |= {name: self.tallies.get(name, 0) + count for name, count in tallies.items()}
        self.guard, self.skipping = done.guard.to_plain(), self.skipping + 1 if done.skipped else 0
        if done.had_gradients and not done.skipped:
            self.updates += 1
        if done.event is not None:
            self.actions[done.event.action.value] = self.actions.get(done.event.action.value, 0) + 1


class _RankStatus(NamedTuple):
    stop: str | None
    weights: str | None


def _scores(values: Mapping[str, float], baseline: Mapping[str, float]) -> str:
    beside = {name: f" (baseline {value:.4f})" for name, value in baseline.items()}
    return ", ".join(f"{name} {value:.4f}{beside.get(name, '')}" for name, value in values.items())


class Loop:
    def __init__(
        self, setup: Setup, replica: Replica, group: ProcessGroup, stop: stopping.Request, progress: Progress
    ) -> None:
        self._setup, self._replica, self._group, self._stop, self._progress = setup, replica, group, stop, progress
        self._digests = setup.backend.framework.fingerprint.digests
        self._storage: RunStorage | None = None
        self._step, self._state = 0, _LoopState()
        self._best: dict[str, Any] | None = None
        job, self._evaluation, self._valid = setup.job, None, ""
        if job.valid is not None:
            self._evaluation = Evaluation(job, job.valid, setup.plan, setup.feed, replica, group)
            self._valid = identity.of_data(job.valid, setup.feed)

    def run(self, out: Path, start: Start) -> Result:
        with contextlib.ExitStack() as stack:
            self._start(stack, out, start)
            while self._step < self._setup.steps:
                if (scores := self._evaluate_if_due()) is not None and self._is_out_of_patience(scores):
                    return self._finish(scores)
                began = time.monotonic()
                outcome = self._train()
                self._state.seconds += time.monotonic() - began
                if stop := next(filter(None, (status.stop for status in outcome.statuses)), None):
                    self._halt(stop)
                if self._storage is not None and self._storage.is_due(self._step):
                    began = time.monotonic()
                    self._storage.save(self._step, asdict(self._state))
                    self._state.seconds += time.monotonic() - began
            return self._finish()

    def _with_storage(self, work: Callable[[RunStorage], T]) -> T:
        """Run `work` on rank 0. The other processes wait for its result."""
        return self._group.on_rank_zero(lambda: work(self._storage))  # type: ignore[arg-type]

    def _say(self, text: str) -> None:
        if self._group.rank == 0:
            self._progress.say(text)

    def _start(self, stack: contextlib.ExitStack, out: Path, start: Start) -> None:
        setup, replica, group = self._setup, self._replica, self._group
        dense = {name: tensor for name, tensor in replica.weights().items() if name not in replica.sparse}
        settings = {"weights": identity.of_model(dense, replica.parameters)} | setup.deciding()
        if replica.sparse:
            settings["sparse buffers"] = {name: list(part.shape) for name, part in replica.sparse.items()}
        facts = identity.Facts(settings, identity.environment(setup.backend), group.size)
        for rank, theirs in enumerate(everyones := group.all_gather(facts)):
            if changes := identity.changes(everyones[0].settings, theirs.settings):
                raise ConfigError(f"From process 0 to process {rank}, this changes:{changes}\nGive all the same.")
            if changes := identity.changes(everyones[0].environment, theirs.environment):
                self._say(f"warning: the bits may depend on the hosts. From process 0 to process {rank}:{changes}")
        if group.rank == 0:
            self._storage = RunStorage(setup, replica, out, self._progress.say)
        self._step, saved_state = self._with_storage(lambda storage: storage.open(stack, facts, start))
        self._state = _LoopState(**saved_state)
        if group.size > 1:
            ours = replica.files()
            files = {name: group.broadcast(ours.get(name, {})) for name in group.all_gather(list(ours))[0]}
            if group.rank > 0:
                replica.restore(files)
        if self._storage is not None:
            self._progress.begin(self._step, setup.steps)

    def _fingerprint(self) -> str:
        return summarize(self._digests(list(self._replica.weights().values())))

    def _require_equal(self, fingerprints: list[str | None]) -> None:
        if len(set(fingerprints)) > 1:
            raise SamerunError(
                f"By step {self._step}, the processes hold different weights. Either their processors round "
                "differently, or the model or the loss changes a parameter itself. Train on one kind of machine, "
                "and leave the parameters to the optimizer."
            )

    def _train(self) -> StepResult[_RankStatus]:
        setup, replica, index = self._setup, self._replica, self._step
        compared = self._fingerprint() if self._group.size > 1 and index % _COMPARE_REPLICAS_EVERY == 1 else None

        def compute(scale: float) -> StepResult[_RankStatus]:
            step = StepComputation(setup.job, setup.plan, setup.feed, replica, self._group, index, scale)
            return step.compute(lambda: _RankStatus(self._stop.by, compared))

        if setup.train.precision == "fp16":
            outcome, scale = LossScale(**self._state.loss_scale).apply(compute, setup.backend.tensors)
            self._state.loss_scale = asdict(scale)
        else:
            outcome = compute(1)
        if index % _COMPARE_REPLICAS_EVERY == 0:
            replica.require_same_tensors()
        self._require_equal([status.weights for status in outcome.statuses])
        per_tensor = self._digests_before_update(outcome) if self._storage is not None else {}
        guard = State.from_plain(self._state.guard)
        done = _apply_update(setup, replica, outcome, index, guard, self._state.updates)
        self._step += 1
        self._state.count(outcome, done)
        if self._storage is not None:
            weights, hash_name = replica.weights(), setup.backend.framework.fingerprint.hash_name
            layout = Layout(tuple(weights), (hash_name(next(iter(replica.parameters.values()))),))
            per_tensor[Part.WEIGHTS] = self._digests(list(weights.values()))
            self._storage.history.write(
                step_entry(index, outcome.batch, outcome.loss, layout, per_tensor, skipped=done.skipped)
            )
            self._show(self._storage, outcome, done)
        return outcome

    def _show(self, storage: RunStorage, outcome: StepResult[_RankStatus], done: _Update) -> None:
        rate = self._setup.optimizer.lr * self._setup.schedule.factor(self._step - 1)
        storage.plot("train", self._step, {"loss": outcome.loss, "gradient_norm": done.norm, "lr": rate})
        if done.event is not None:
            self._progress.say(f"guard: {done.event.message}")
            storage.plot("guard", self._step, self._state.actions)
        self._progress.advance(self._step, outcome.loss, outcome.samples)

    def _digests_before_update(self, outcome: StepResult[_RankStatus]) -> dict[Part, list[int]]:
        weights = self._replica.weights()
        digests = dict(zip(weights, self._digests([outcome.gradients.get(name) for name in weights]), strict=True))
        for name, numbers in outcome.rows.items():
            digests[name] = hashing.mix(digests[name], numbers.tolist())
        per_tensor = {Part.GRADIENTS: list(digests.values())}
        if self._step == 0:
            per_tensor[Part.INITIAL] = self._digests(list(weights.values()))
        return per_tensor

    def _halt(self, cause: str) -> NoReturn:
        self._with_storage(lambda storage: storage.save(self._step, asdict(self._state)))
        saved = "and saved" if self._step else "with nothing to save"
        raise Stopped(f"stopped by {cause} after step {self._step:,}, {saved}. To go on, add --resume.")

    def _baseline(self) -> Mapping[str, float]:
        metrics = self._setup.job.metrics
        if not metrics or metrics.baseline is None:
            return self._state.untrained.get(self._valid, {})
        return {name: float(value) for name, value in metrics.baseline.items()}

    def _is_baseline_unknown(self) -> bool:
        metrics = self._setup.job.metrics
        return (metrics is None or metrics.baseline is None) and self._valid not in self._state.untrained

    def _evaluate(self, evaluation: Evaluation) -> Scores:
        scores = evaluation.run(lambda: self._stop.by is not None)
        if scores is None:
            self._halt(next(filter(None, self._group.all_gather(self._stop.by))))
        if scores.values:
            deciding_metric(scores.values, self._setup.train.best_by)  # so that all processes refuse a wrong name
        if self._storage is not None:
            self._storage.plot("valid", self._step, scores.values)
            if self._step and scores.values:
                self._progress.say(f"step {self._step:,}: {_scores(scores.values, self._baseline())}")
                self._best = self._storage.offer_best(self._step, scores.values, self._valid)
        return scores

    def _evaluate_if_due(self) -> Scores | None:
        """Called before a step and not after it, so that a resumed run repeats an evaluation that a kill cut short."""
        if self._evaluation is None:
            return None
        setup, metrics = self._setup, self._setup.job.metrics
        every = setup.plan.steps_per_epoch if setup.train.eval_every is None else setup.train.eval_every
        baseline, best_by = None if metrics is None else metrics.baseline, setup.train.best_by
        # An evaluation at the start also shows a misspelt metric before any time is spent.
        if self._step == 0 and (baseline is None or (best_by is not None and best_by not in baseline)):
            self._state.untrained[self._valid] = self._evaluate(self._evaluation).values
        elif every and (since := self._step - setup.train.eval_from) > 0 and since % every == 0:
            return self._evaluate(self._evaluation)
        return None

    def _is_out_of_patience(self, scores: Scores) -> bool:
        train, history = self._setup.train, self._state.scores
        if train.patience is None or not scores.values:
            return False
        name = deciding_metric(scores.values, train.best_by)
        history[str(self._step)] = {name: scores.values[name]}
        if since_best([history[step] for step in sorted(history, key=int)], name) < train.patience:
            return False
        waited = counted(train.patience, "evaluation")
        self._say(f"stopping early: {name} has not improved in {waited}. The best model is in the folder {BEST_FOLDER}")
        return True

    def _finish(self, scores: Scores | None = None) -> Result:
        """`scores` are those of the present weights, if they are known."""
        self._require_equal(list(self._group.all_gather(self._fingerprint())))
        self._replica.require_same_tensors()
        if self._setup.backend.framework.fingerprint.has_nan(list(self._replica.parameters.values())):
            raise NonFinite("The last update left NaN in the weights. Lower optimizer.lr, or set optimizer.clip.")
        if self._state.skipping == (taken := self._step - self._state.inherited):
            raise NonFinite("No step was finite, so nothing was learnt. Check the data, the model and the loss.")
        if self._state.updates == 0:
            raise DataError("No step had anything to learn from: the loss counted no item in any. Check the data.")
        self._with_storage(lambda storage: storage.save(self._step, asdict(self._state)))
        if scores is None:
            scores = Scores({}, ()) if self._evaluation is None else self._evaluate(self._evaluation)
        baseline, warnings = dict(self._baseline()) if scores.values else {}, list(scores.doubts)
        main = deciding_metric(scores.values, self._setup.train.best_by) if scores.values else ""
        if main in baseline and not beats(scores.values, baseline, main):
            warnings.append(f"the model does not beat the baseline: {_scores({main: scores.values[main]}, baseline)}")
        if scores.values and self._is_baseline_unknown():
            warnings.append("there is no baseline, since the untrained model was not scored on this validation data")
        if self._state.skipping:
            warnings.append(f"the last {self._state.skipping} steps were not finite, so the weights may be broken")
        if (idle := taken - self._state.updates) > taken * _MOST_IDLE:
            warnings.append(f"{idle:,} of {taken:,} steps were skipped, or had nothing to learn from")
        self._replica.finish()
        speed = self._state.samples / self._state.seconds
        outcome = scores.values, baseline, self._best, tuple(warnings), self._state.actions, self._state.tallies
        result = Result(self._step, self._fingerprint(), speed, *outcome)

        def write(storage: RunStorage) -> Result:
            storage.write_model()
            storage.folder.write_result(result)
            return result

        return self._with_storage(write)
