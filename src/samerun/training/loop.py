"""The training loop. Every process runs all of it; rank 0 also writes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from samerun.errors import ConfigError, DataError, NonFinite, SamerunError, Stopped
from samerun.guard.policy import State
from samerun.record.steps import Layout, Part, summarize
from samerun.training import identity, stopping, update
from samerun.training.evaluation import Evaluation, Scores, beats
from samerun.training.history import step_entry
from samerun.training.job import Progress, Result
from samerun.training.keeper import Keeper, Start
from samerun.training.replica import Replica
from samerun.training.setup import Setup
from samerun.training.step import Outcome, Step
from samerun.training.team import Team

T = TypeVar("T")
_COMPARE_REPLICAS_EVERY = 100
_MOST_IDLE = 0.05


@dataclass
class _Carried:
    """What a checkpoint holds besides the tensors and the step."""

    seconds: float = 0.0
    samples: int = 0
    untrained: dict[str, dict[str, float]] = field(default_factory=dict)
    """The scores before the first step, by the digest of the validation data."""
    guard: dict[str, Any] = field(default_factory=lambda: State().to_plain())
    actions: dict[str, int] = field(default_factory=dict)
    """How often the guard took each."""
    skipping: int = 0
    """Steps since the last update."""
    updates: int = 0
    inherited: int = 0
    """Steps that count as done because another program's checkpoint was resumed."""
    tallies: dict[str, int] = field(default_factory=dict)

    def count(self, outcome: Outcome[Any], done: update.Update) -> None:
        self.samples += outcome.samples
        for tallies in outcome.tallies:
            self.tallies |= {name: self.tallies.get(name, 0) + count for name, count in tallies.items()}
        self.guard, self.skipping = done.guard.to_plain(), self.skipping + 1 if done.skipped else 0
        self.updates += done.had_gradients and not done.skipped
        if done.event is not None:
            self.actions[done.event.action.value] = self.actions.get(done.event.action.value, 0) + 1


class _News(NamedTuple):
    stop: str | None
    weights: str | None


def _scores(values: Mapping[str, float], baseline: Mapping[str, float]) -> str:
    beside = {name: f" (baseline {value:.4f})" for name, value in baseline.items()}
    return ", ".join(f"{name} {value:.4f}{beside.get(name, '')}" for name, value in values.items())


class Loop:
    def __init__(self, setup: Setup, replica: Replica, team: Team, stop: stopping.Request, progress: Progress) -> None:
        self._setup, self._replica, self._team, self._stop, self._progress = setup, replica, team, stop, progress
        self._digests = setup.backend.framework.fingerprint.digests
        self._keeper: Keeper | None = None
        self._step, self._carried = 0, _Carried()
        self._best: dict[str, Any] | None = None
        job, self._evaluation, self._valid = setup.job, None, ""
        if job.valid is not None:
            self._evaluation = Evaluation(job, job.valid, setup.plan, setup.feed, replica, team)
            self._valid = identity.of_data(job.valid, setup.feed)

    def run(self, out: Path, start: Start) -> Result:
        with contextlib.ExitStack() as stack:
            self._start(stack, out, start)
            while self._step < self._setup.steps:
                self._evaluate_if_due()
                began = time.monotonic()
                outcome = self._train()
                self._carried.seconds += time.monotonic() - began
                if stop := next(filter(None, (news.stop for news in outcome.news)), None):
                    self._halt(stop)
                if self._keeper is not None and self._keeper.is_due(self._step):
                    began = time.monotonic()
                    self._keeper.save(self._step, asdict(self._carried))
                    self._carried.seconds += time.monotonic() - began
            return self._finish()

    def _with_keeper(self, work: Callable[[Keeper], T]) -> T:
        """The others wait for rank 0 to do it."""
        return self._team.first(lambda: work(self._keeper))  # type: ignore[arg-type]

    def _say(self, text: str) -> None:
        if self._team.rank == 0:
            self._progress.say(text)

    def _start(self, stack: contextlib.ExitStack, out: Path, start: Start) -> None:
        setup, replica, team = self._setup, self._replica, self._team
        dense = {name: tensor for name, tensor in replica.weights().items() if name not in replica.sparse}
        settings = {"weights": identity.of_model(dense, replica.parameters)} | setup.deciding()
        if replica.sparse:
            settings["sparse buffers"] = {name: list(part.shape) for name, part in replica.sparse.items()}
        facts = identity.Facts(settings, identity.environment(setup.backend), team.size)
        for rank, theirs in enumerate(everyones := team.share(facts)):
            if changes := identity.changes(everyones[0].settings, theirs.settings):
                raise ConfigError(f"From process 0 to process {rank}, this changes:{changes}\nGive all the same.")
            if changes := identity.changes(everyones[0].environment, theirs.environment):
                self._say(f"warning: the bits may depend on the hosts. From process 0 to process {rank}:{changes}")
        if team.rank == 0:
            self._keeper = Keeper(setup, replica, out, self._progress.say)
        self._step, carried = self._with_keeper(lambda keeper: keeper.open(stack, facts, start))
        self._carried = _Carried(**carried)
        if team.size > 1:
            ours = replica.files()
            files = {name: team.spread(ours.get(name, {})) for name in team.share(list(ours))[0]}
            if team.rank > 0:
                replica.restore(files)
        if self._keeper is not None:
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

    def _train(self) -> Outcome[_News]:
        setup, replica, index = self._setup, self._replica, self._step
        compared = self._fingerprint() if self._team.size > 1 and index % _COMPARE_REPLICAS_EVERY == 1 else None
        step = Step(setup.job, setup.plan, setup.feed, replica, self._team, index)
        outcome = step.compute(lambda: _News(self._stop.by, compared))
        if index % _COMPARE_REPLICAS_EVERY == 0:
            replica.require_same_tensors()
        self._require_equal([news.weights for news in outcome.news])
        per_tensor = self._digests_before_update(outcome) if self._keeper is not None else {}
        guard = State.from_plain(self._carried.guard)
        done = update.apply(setup, replica, outcome, index, guard, self._carried.updates)
        self._step += 1
        self._carried.count(outcome, done)
        if self._keeper is not None:
            weights, hash_name = replica.weights(), setup.backend.framework.fingerprint.hash_name
            layout = Layout(tuple(weights), (hash_name(next(iter(replica.parameters.values()))),))
            per_tensor[Part.WEIGHTS] = self._digests(list(weights.values()))
            self._keeper.history.write(
                step_entry(index, outcome.batch, outcome.loss, layout, per_tensor, skipped=done.skipped)
            )
            self._show(self._keeper, outcome, done)
        return outcome

    def _show(self, keeper: Keeper, outcome: Outcome[_News], done: update.Update) -> None:
        rate = self._setup.optimizer.lr * self._setup.schedule.factor(self._step - 1)
        keeper.plot("train", self._step, {"loss": outcome.loss, "gradient_norm": done.norm, "lr": rate})
        if done.event is not None:
            self._progress.say(f"guard: {done.event.message}")
            keeper.plot("guard", self._step, self._carried.actions)
        self._progress.advance(self._step, outcome.loss, outcome.samples)

    def _digests_before_update(self, outcome: Outcome[_News]) -> dict[Part, list[int]]:
        weights = self._replica.weights()
        per_tensor = {Part.GRADIENTS: self._digests([outcome.gradients.get(name) for name in weights])}
        if self._step == 0:
            per_tensor[Part.INITIAL] = self._digests(list(weights.values()))
        return per_tensor

    def _halt(self, cause: str) -> NoReturn:
        self._with_keeper(lambda keeper: keeper.save(self._step, asdict(self._carried)))
        saved = "and saved" if self._step else "with nothing to save"
        raise Stopped(f"stopped by {cause} after step {self._step:,}, {saved}. To go on, add --resume.")

    def _baseline(self) -> Mapping[str, float]:
        metrics = self._setup.job.metrics
        if not metrics or metrics.baseline is None:
            return self._carried.untrained.get(self._valid, {})
        return {name: float(value) for name, value in metrics.baseline.items()}

    def _is_baseline_unknown(self) -> bool:
        metrics = self._setup.job.metrics
        return (metrics is None or metrics.baseline is None) and self._valid not in self._carried.untrained

    def _evaluate(self, evaluation: Evaluation) -> Scores:
        scores = evaluation.run(lambda: self._stop.by is not None)
        if scores is None:
            self._halt(next(filter(None, self._team.share(self._stop.by))))
        if self._keeper is not None:
            self._keeper.plot("valid", self._step, scores.values)
            if self._step and scores.values:
                self._progress.say(f"step {self._step:,}: {_scores(scores.values, self._baseline())}")
                self._best = self._keeper.offer_best(self._step, scores.values, self._valid)
        return scores

    def _evaluate_if_due(self) -> None:
        """Before a step and not after it, so that an evaluation that a kill cut short is made up for."""
        if self._evaluation is None:
            return
        setup, metrics = self._setup, self._setup.job.metrics
        every = setup.plan.steps_per_epoch if setup.train.eval_every is None else setup.train.eval_every
        if self._step == 0 and (metrics is None or metrics.baseline is None):
            self._carried.untrained[self._valid] = self._evaluate(self._evaluation).values
        elif every and (since := self._step - setup.train.eval_from) > 0 and since % every == 0:
            self._evaluate(self._evaluation)

    def _finish(self) -> Result:
        self._require_equal(list(self._team.share(self._fingerprint())))
        self._replica.require_same_tensors()
        if self._setup.backend.framework.fingerprint.has_nan(list(self._replica.parameters.values())):
            raise NonFinite("The last update left NaN in the weights. Lower optimizer.lr, or set optimizer.clip.")
        if self._carried.skipping == (taken := self._step - self._carried.inherited):
            raise NonFinite("No step was finite, so nothing was learnt. Check the data, the model and the loss.")
        if self._carried.updates == 0:
            raise DataError("No step had anything to learn from: the loss counted no item in any. Check the data.")
        self._with_keeper(lambda keeper: keeper.save(self._step, asdict(self._carried)))
        scores = Scores({}, ()) if self._evaluation is None else self._evaluate(self._evaluation)
        baseline, warnings = dict(self._baseline()) if scores.values else {}, list(scores.doubts)
        if (main := next(iter(scores.values), None)) in baseline and not beats(scores.values, baseline, main):
            warnings.append(f"the model does not beat the baseline: {_scores({main: scores.values[main]}, baseline)}")
        if scores.values and self._is_baseline_unknown():
            warnings.append("there is no baseline, since the untrained model was not scored on this validation data")
        if self._carried.skipping:
            warnings.append(f"the last {self._carried.skipping} steps were not finite, so the weights may be broken")
        if (idle := taken - self._carried.updates) > taken * _MOST_IDLE:
            warnings.append(f"{idle:,} of {taken:,} steps were skipped, or had nothing to learn from")
        self._replica.finish()
        speed = self._carried.samples / self._carried.seconds
        outcome = scores.values, baseline, self._best, tuple(warnings), self._carried.actions, self._carried.tallies
        result = Result(self._step, self._fingerprint(), speed, *outcome)

        def write(keeper: Keeper) -> Result:
            keeper.write_model()
            keeper.folder.write_result(result)
            return result

        return self._with_keeper(write)
