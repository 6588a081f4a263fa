"""The step tracker, driven as a framework's hooks would drive it, with a fake framework in this process."""

import gc
import re
from types import SimpleNamespace

import pytest
from projects import ROOT

from samerun.frameworks.position import own_work
from samerun.probe.check.fingerprints import StepFingerprints
from samerun.probe.core.events import Listener
from samerun.probe.core.listeners import StepLimit
from samerun.probe.core.tracker import Tracker
from samerun.probe.session import Session
from samerun.record.events import Exited, Landmark, Passed, Problem, read_events
from samerun.record.plan import Plan, RunPlan
from samerun.record.steps import Part, read_steps, stream_path


class Tensor:
    shape = ()

    def __init__(self, value, leaves=()):
        self.value, self.leaves, self.grad = value, list(leaves), None


class Model:
    training = True

    def __init__(self):
        self.weight = Tensor(1.0)


class Optimizer:
    def __init__(self, model):
        self.param_groups = [{"params": [model.weight]}]


class Halted(BaseException):
    pass


class Script:
    """Plays a training script and its framework."""

    def __init__(self, folder, **plan):
        self.hooks_asked = []
        hooks = ("follow_grad", "follow_objects", "follow_fetches", "follow_values", "follow_reads")
        framework = SimpleNamespace(
            name="fake",
            hooks=SimpleNamespace(**{name: lambda _, name=name: self.hooks_asked.append(name) for name in hooks}),
            graphs=SimpleNamespace(leaves=lambda loss: loss.leaves, saved_targets=lambda _: None),
            fingerprint=SimpleNamespace(
                is_tensor=lambda value: isinstance(value, Tensor),
                digests=lambda tensors: [0 if each is None else hash(each.value) % 2**64 for each in tensors],
                hash_name=lambda _: "fake",
                has_nan=lambda tensors: any(each.value != each.value for each in tensors),
                scalar=lambda tensor: tensor.value,
            ),
            state=SimpleNamespace(
                contents=lambda model: ({}, {"weight": model.weight}, {}),
                optimized=lambda optimizer: list(optimizer.param_groups[0]["params"]),
                gradient=lambda tensor: tensor.grad,
                is_trainable=lambda _: True,
                is_computed=lambda _: False,
                records_gradients=lambda: True,
                rank=lambda: 0,
                environment=dict,
            ),
        )
        self.folder, self.session = folder, Session(Plan(RunPlan(), **plan), folder)
        self.session.halt = self._halt
        self.tracker, self.model = Tracker(self.session, framework), Model()
        self.tracker.module_built(self.model)

    def _halt(self, *, differed):
        raise Halted(differed)

    def optimizer(self):
        self.tracker.optimizer_created(optimizer := Optimizer(self.model))
        return optimizer

    def backward(self, batch=0.5):
        self.tracker.call_begins(self.model, ((Tensor(batch),), {}))
        self.tracker.backward_begins(Tensor(2.0, [self.model.weight]))
        self.model.weight.grad = Tensor(0.25)
        self.tracker.backward_ended()

    def update(self, optimizer, change=-0.125):
        with self.tracker.updating(optimizer, with_closure=False):
            self.model.weight.value += change

    def train(self, batches):
        optimizer = self.optimizer()
        for batch in batches:
            self.backward(batch)
            self.update(optimizer)

    def events(self, kind):
        return [event for event in read_events(self.folder) if isinstance(event, kind)]


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def listener(**methods):
    return type("Made", (Listener,), methods)()


def log_of(script, events, **options):
    """Listen to these events. Each is logged with the number of steps that had ended."""
    log = []

    def logging(name):
        return lambda *_: log.append((name, script.tracker.steps))

    script.tracker.listen([listener(**{name: logging(name) for name in events.split()})], **options)
    return log


def updates_of(script):
    updates = []
    script.tracker.listen([listener(update_ended=lambda _, update: updates.append(update))])
    return updates


def test_micro_batches_up_to_an_update_are_one_step(script):
    optimizer = script.optimizer()
    log = log_of(script, "call_begins backward_begins backward_ended update_begins update_ended step_ended")
    script.backward()
    script.backward()
    script.update(optimizer)
    micro_batch = [("call_begins", 0), ("backward_begins", 0), ("backward_ended", 0)]
    assert log == [*micro_batch, *micro_batch, ("update_begins", 0), ("update_ended", 0), ("step_ended", 1)]
    assert script.session.steps == 1


def test_step_within_step_is_one_update(script):
    updates, wrapper = updates_of(script), script.optimizer()
    with script.tracker.updating(wrapper, with_closure=True):
        script.update(script.optimizer())
        assert script.tracker.is_updating
    assert [(update.optimizer, update.with_closure) for update in updates] == [(wrapper, True)]
    assert not script.tracker.is_updating


def test_an_update_that_raises_is_no_step(script):
    updates, optimizer = updates_of(script), script.optimizer()
    with pytest.raises(KeyError), script.tracker.updating(optimizer, with_closure=False):
        raise KeyError
    script.update(optimizer)
    assert len(updates) == script.tracker.steps == 1


def test_an_update_that_a_scaler_skips_is_one_step(script):
    updates, optimizer = updates_of(script), script.optimizer()
    with script.tracker.scaler_updating(optimizer), script.tracker.scaler_updating(optimizer):
        pass
    with script.tracker.scaler_updating(optimizer):
        script.update(optimizer)
    script.update(optimizer)
    assert [(update.scaled, update.skipped) for update in updates] == [(True, True), (True, False), (False, False)]


def test_an_update_by_hand_ends_its_step_at_the_next_call_or_the_exit(script):
    log = log_of(script, "call_begins hand_update_seen")
    script.backward()
    script.backward()
    script.model.weight.value -= 0.5
    script.backward()
    script.model.weight.value -= 0.5
    script.tracker.exiting()
    calls = [("call_begins", 0)] * 2
    assert log == [*calls, ("hand_update_seen", 0), ("call_begins", 1), ("hand_update_seen", 1)]


def test_beside_an_optimizer_a_change_by_hand_is_no_step(script):
    log = log_of(script, "hand_update_cancelled hand_update_seen update_ended")
    script.backward()
    optimizer = script.optimizer()
    script.model.weight.value -= 0.5
    script.backward()
    script.update(optimizer)
    script.tracker.exiting()
    assert log == [("hand_update_cancelled", 0), ("update_ended", 0)]


@pytest.mark.parametrize("with_backward", [False, True])
def test_the_loss_of_grad_counts_only_in_a_step_without_backward(script, with_backward):
    losses = []
    script.tracker.listen([listener(backward_begins=lambda _, loss: losses.append(loss.value))])
    optimizer = script.optimizer()
    script.tracker.grad_begins(Tensor(7.0), [script.model.weight])
    script.tracker.grad_ended([Tensor(1.0)])
    if with_backward:
        script.backward()
    script.update(optimizer)
    assert losses == [2.0 if with_backward else 7.0]


def test_listeners_hear_in_order_and_their_own_work_is_no_event(script):
    heard = []

    def first(_self, module, inputs):
        heard.append("first")
        script.tracker.call_begins(module, inputs)

    script.tracker.listen([listener(call_begins=first), listener(call_begins=lambda *_: heard.append("second"))])
    script.backward()
    with own_work():
        script.train([1.0])
    assert (heard, script.tracker.steps) == (["first", "second"], 0)


def test_a_failing_listener_ends_the_recording_but_not_an_essential_listener(script):
    def refuse(_self, _update):
        if script.tracker.steps:
            raise OverflowError

    heard = []
    failing, later = listener(call_begins=lambda *_: 1 / 0), listener(call_begins=lambda *_: heard.append("later"))
    script.tracker.listen([failing, later, listener(ESSENTIAL=True, update_begins=refuse)])
    with pytest.raises(OverflowError):
        script.train([1.0, 2.0])
    (problem,) = script.events(Problem)
    assert "ZeroDivisionError" in problem.message
    assert not heard and not own_work.active


@pytest.mark.parametrize(
    ("events", "by_hand", "hooks"),
    [
        ("call_begins", True, ["follow_grad"]),
        ("scaling non_finite_read", False, ["follow_objects", "follow_reads"]),
        ("fetch_begins", False, ["follow_fetches"]),
    ],
)
def test_costly_hooks_wait_for_a_listener(script, events, by_hand, hooks):
    log_of(script, events, by_hand=by_hand)
    assert script.hooks_asked == hooks


def test_the_limit_halts_only_a_script_that_goes_on(tmp_path):
    script, ends = Script(tmp_path, limit=2), []
    script.tracker.listen([StepLimit(script.tracker), listener(run_ended=lambda _: ends.append(script.tracker.steps))])
    script.train([1.0, 2.0])
    assert not ends
    with pytest.raises(Halted):
        script.backward()
    assert ends == [2]


def test_weights_that_are_freed_with_their_optimizer_are_screened(script):
    script.tracker.listen([StepFingerprints(script.tracker)])
    optimizer = script.optimizer()
    for change in (0.5, float("nan")):
        script.backward()
        script.update(optimizer, change)
    assert not script.events(Passed)
    del optimizer, script.model
    gc.collect()
    assert script.events(Passed) == [Passed(Landmark.NON_FINITE, 2)]
    script.tracker.exiting(failing=True)
    assert script.events(Exited) == [Exited("main", True)]


def test_a_run_halts_at_the_first_step_that_differs_from_an_earlier_run(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        folder.mkdir()
    earlier, later = Script(first), Script(second, against=str(first))
    for script in (earlier, later):
        script.tracker.listen([StepFingerprints(script.tracker)])
    earlier.train([1.0, 2.0, 3.0])
    with pytest.raises(Halted, match="True"):
        later.train([1.0, 5.0, 3.0])
    pairs = zip(*(read_steps(stream_path(folder, "main")) for folder in (first, second)), strict=False)
    assert [ours.first_difference(theirs) for ours, theirs in pairs] == [None, Part.BATCH]


def test_a_fork_counts_its_own_steps(script):
    log = log_of(script, "forked step_ended")
    script.train([1.0])
    script.tracker.forked()
    script.train([1.0])
    assert log == [("step_ended", 1), ("forked", 0), ("step_ended", 1)]


def test_the_listener_of_the_contributors_guide_works(script, capfd):
    guide = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Add a listener")[2]
    module = {}
    exec(re.search(r"```python\n(.+?)```", guide, re.S)[1], module)
    script.tracker.listen([module["SkippedUpdates"](script.tracker)])
    script.train([1.0])
    with script.tracker.scaler_updating(script.optimizer()):
        pass
    assert capfd.readouterr().err == "samerun: step 1 was skipped\n"


class StockOptimizer(Optimizer):
    __module__ = "fake.optim"


def test_an_update_without_gradients_before_training_is_no_step(tmp_path):
    script = Script(tmp_path)
    script.tracker.optimizer_created(optimizer := StockOptimizer(script.model))
    script.update(optimizer, change=0)
    assert script.tracker.steps == 0
    script.backward()
    script.model.weight.grad = None  # cleared too early, which is a step with a fault
    script.update(optimizer, change=0)
    assert script.tracker.steps == 1


@pytest.mark.parametrize(("kind", "gradient"), [(Optimizer, None), (StockOptimizer, Tensor(0.25))])
def test_a_first_update_that_may_change_the_weights_is_a_step(tmp_path, kind, gradient):
    script = Script(tmp_path)
    script.tracker.optimizer_created(optimizer := kind(script.model))
    script.model.weight.grad = gradient
    script.update(optimizer)
    assert script.tracker.steps == 1
