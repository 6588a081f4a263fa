import io
import math
import random
import shutil

import numpy as np
import pytest
import torch
import toys
from gradient_norms import actions, healthy
from trainings import both, saved

import samerun
from samerun import frameworks
from samerun.guard.policy import Action
from samerun.training.plan import BatchPlan


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_spike_is_clipped_at_any_scale_and_nothing_else_is(scale):
    norms = healthy(1000, scale)
    norms[300] *= 50
    norms[400] = 0
    ((step, decision),) = actions(norms).items()
    assert (step, decision.action) == (300, Action.CLIP)
    assert norms[300] * decision.scale == pytest.approx(scale * math.exp(-0.5 + 0.3), rel=0.3)


def test_a_nan_does_not_poison_the_statistics():
    norms = healthy(100)
    norms[50], norms[51], norms[60] = math.nan, math.inf, 100
    assert {at: d.action for at, d in actions(norms).items()} == {50: Action.SKIP, 51: Action.SKIP, 60: Action.CLIP}


@pytest.mark.parametrize("factor", [30, 1e6])
def test_a_lasting_change_of_scale_is_accepted(factor):
    taken = actions(healthy(100) + healthy(600, factor))
    assert max(taken) < 200
    assert Action.GIVE_UP not in {decision.action for decision in taken.values()}


def test_it_never_skips_for_ever():
    for bad in ([math.nan] * 60, [math.nan, math.nan, 1.0] * 30):
        taken = [decision.action for decision in actions(healthy(30) + bad).values()]
        assert taken[: taken.index(Action.GIVE_UP)].count(Action.ROLL_BACK) == 3


class Loop:
    """A user's loop, with Adam and batch norm."""

    def __init__(self, framework, *, guarded=True, **options):
        self.library = library = __import__(framework)
        self.backend, is_torch = frameworks.backend(framework), framework == "torch"
        (library.manual_seed if is_torch else library.seed)(0)
        nn = library.nn
        self.model = nn.Sequential(
            nn.Linear(4, 8), (nn.BatchNorm1d if is_torch else nn.BatchNorm1D)(8), nn.Linear(8, 1)
        )
        if is_torch:
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        else:
            self.optimizer = library.optimizer.Adam(0.01, parameters=self.model.parameters())
        self.guard = samerun.Guard(self.model, self.optimizer, **options) if guarded else None

    def backward(self, seed, factor=1.0):
        x = self.backend.tensors.from_numpy(np.random.default_rng(seed).normal(size=(16, 4)).astype("float32"))
        loss = (self.model(x * (math.nan if factor is None else 1.0)) - x[:, :1]).square().mean() * (factor or 1.0)
        loss.backward()
        return loss

    def run(self, seeds, bad=()):
        for seed in seeds:
            loss = self.backward(seed, None if seed in bad else 1.0)
            if self.guard is None or self.guard.allows(loss):
                self.optimizer.step()
            (self.optimizer.zero_grad if self.library is torch else self.optimizer.clear_grad)()
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}

    def gradients(self):
        return np.concatenate([p.grad.numpy().ravel() for p in self.model.parameters() if p.grad is not None])


@both
def test_a_skipped_step_leaves_no_trace_and_other_steps_keep_their_bits(framework, caplog):
    guarded = Loop(framework)
    assert guarded.run(range(12), bad={0, 5, 6}) == Loop(framework, guarded=False).run([1, 2, 3, 4, *range(7, 12)])
    assert [(event.step, event.action.value) for event in guarded.guard.events] == [(n, "skip") for n in (0, 5, 6)]
    assert "step 5: the loss is nan; skipped the update" in caplog.text


def poison(loop):
    weight = next(iter(loop.model.parameters()))
    loop.backend.tensors.assign(weight, weight * math.nan)


@both
def test_broken_weights_are_rolled_back_with_the_optimizer_and_the_buffers(framework):
    guarded, plain = Loop(framework), Loop(framework, guarded=False)
    guarded.run(range(8))
    poison(guarded)
    assert guarded.run(range(8, 13)) == plain.run([0])
    assert "went back to the weights of step 1" in guarded.guard.events[-1].message
    assert guarded.run([0]) == plain.run([0])


@both
def test_a_restored_guard_rolls_back_as_the_saved_one_would(framework, tmp_path):
    first = Loop(framework)
    first.run(range(8))
    first.library.save(first.guard.state_dict(), str(tmp_path / "guard"))
    stored = first.library.load(str(tmp_path / "guard"))
    results = []
    for restore in (True, False):
        if restore:
            first.guard, original = samerun.Guard(first.model, first.optimizer), first.guard
            first.guard.load_state_dict(stored)
        else:
            first.guard = original
        poison(first)
        results.append(first.run(range(8, 20)))
    assert results[0] == results[1]
    assert np.isfinite(results[0]["0.weight"]).all()


@both
def test_it_gives_up_with_a_diagnosis(framework):
    with pytest.raises(samerun.NonFinite, match="No step has been finite"):
        Loop(framework).run(range(50), bad=range(50))
    with pytest.raises(samerun.NonFinite, match="each of 3 rollbacks to step 1"):
        Loop(framework).run(range(50), bad=range(5, 50))


@both
def test_spikes_and_fixed_limits_change_the_gradients(framework):
    loop = Loop(framework)
    loop.run(range(20))
    assert loop.guard.allows(loop.backward(20, 300.0))
    assert np.linalg.norm(loop.gradients()) < 5
    by_norm, by_value = Loop(framework, clip_norm=0.01), Loop(framework, clip_value=0.01)
    assert by_norm.guard.allows(by_norm.backward(0)) and by_value.guard.allows(by_value.backward(0))
    assert np.linalg.norm(by_norm.gradients()) == pytest.approx(0.01)
    assert np.abs(by_value.gradients()).max() == pytest.approx(0.01)
    by_error = Loop(framework, clip_error=0.5)
    (by_error.model(by_error.library.ones([6, 4])) * 1000).sum().backward()
    assert by_error.model[2].bias.grad.item() == 6 * 0.5


@both
def test_sparse_gradients_are_screened(framework):
    library = __import__(framework)
    table = library.nn.Embedding(5, 2, sparse=True)
    if framework == "torch":
        optimizer = torch.optim.SGD(table.parameters(), 1.0)
    else:
        optimizer = library.optimizer.SGD(1.0, parameters=table.parameters())
    guard, before = samerun.Guard(table, optimizer, clip_norm=0.5), table.weight.detach().numpy().copy()
    for factor in (math.inf, 3.0):
        (table(library.arange(2)) * factor).sum().backward()
        assert guard.allows() == (factor == 3)
        optimizer.step()
    assert np.linalg.norm(table.weight.detach().numpy() - before) == pytest.approx(0.5)


def test_a_scalers_own_overflows_are_left_to_it():
    loop, scaler = Loop("torch", guarded=False), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    guard = samerun.Guard(loop.model, loop.optimizer, scaler=scaler)
    for _ in range(30):
        loop.optimizer.zero_grad()
        scaler.scale(loss := loop.model(torch.eye(4)).square().sum() * 1000).backward()
        scaler.unscale_(loop.optimizer)
        if guard.allows(loss):
            scaler.step(loop.optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**120
    assert not guard.events
    torch.save(guard.state_dict(), stored := io.BytesIO())
    assert torch.load(io.BytesIO(stored.getvalue()), weights_only=True)["policy"]["good_step"] is not None


@pytest.mark.slow
def test_all_ranks_skip_when_one_has_a_bad_loss(project):
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    project.script("""
        import torch, samerun
        torch.distributed.init_process_group("gloo")
        rank, model = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        guard = samerun.Guard(model, torch.optim.SGD(model.parameters(), 0.1))
        loss = model(torch.ones(2)).sum() + (float("inf") if rank else 0)
        loss.backward()
        print(f"allowed {guard.allows(loss)}")
        torch.distributed.destroy_process_group()
    """)
    done = project.call(
        "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py"
    )
    assert done.stdout.count("allowed False") == 2, done.stderr


def troubled(framework, **fields):
    """A trainer whose loss is NaN in the last micro-batch of steps 6 to 11, whichever process computes it."""
    plan = BatchPlan(0, 70, 20, 4)
    bad = {random.Random(plan.micro_batches(step)[-1].seed).random() for step in range(6, 12)}

    def collate(indices):
        return random.random() in bad, frameworks.backend(framework).runtime.collate([points[at] for at in indices])

    def loss(model, batch):
        is_bad, (x, ids, y) = batch
        return toys.cross_entropy(framework)(model(x * (math.nan if is_bad else 1.0), ids), y)

    points, train = toys.Points(), {"steps": 20, "save_every": 1, "keep": 20, "average": 0.5}
    return toys.trainer(framework, data=range(70), collate=collate, loss=loss, train=train, **fields)


@both
def test_the_trainer_keeps_its_bits_across_a_rollback(framework, tmp_path):
    result = troubled(framework, guard=True).fit(tmp_path / "one", procs=1)
    assert (result.guard["skip"], result.guard["roll back"]) == (5, 1)
    for step, procs in ((8, 3), (12, 1)):
        name = f"checkpoints/step-{step:08d}"
        shutil.copytree(tmp_path / "one" / name, tmp_path / str(step) / name)
        assert troubled(framework, guard=True).fit(tmp_path / str(step), procs=procs, resume=True).guard == result.guard
        assert saved(tmp_path / str(step)) == saved(tmp_path / "one")
    with pytest.raises(samerun.NonFinite, match=r"At step 6, the loss is nan.*guard: true"):
        troubled(framework).fit(tmp_path / "bare", procs=2)


def test_a_guard_that_never_acts_changes_no_bit_of_the_trainers(tmp_path):
    assert toys.trainer(guard=True).fit(tmp_path / "on", procs=1).guard == {}
    toys.trainer().fit(tmp_path / "off", procs=1)
    toys.trainer(guard={"clip_error": 1e-3}).fit(tmp_path / "clipped", procs=1)
    assert saved(tmp_path / "on") == saved(tmp_path / "off") != saved(tmp_path / "clipped")
