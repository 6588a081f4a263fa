"""Models and data with habits that could make the bits depend on processes, evaluations or resumes."""

import dataclasses
import math
import shutil
import types

import numpy as np
import pytest
import torch
from torch import nn
from trainings import saved

import samerun
import samerun.api
from samerun import frameworks
from samerun.errors import CheckpointError, ConfigError
from samerun.training import feed, identity, loading

ROWS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))


class Odd(nn.Module):
    def __init__(self, forward, **buffers):
        super().__init__()
        self.a, self.b, self.compute = nn.Parameter(torch.randn(12)), nn.Parameter(torch.randn(12)), forward
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.compute(self, x)


def linear(model, x):
    return x @ (model.a.view(6, 2) + model.b.view(6, 2))  # both gradients then lie in one storage


def fit(model, out, procs=1, resume=False, steps=4, train=None, **fields):
    defaults = {"data": ROWS, "loss": lambda model, x: model(x).square().mean(), "optimizer": {"name": "sgd"}}
    train = {"steps": steps, "batch_size": 12, "micro_batch": 3, "eval_every": 1, **(train or {})}
    return samerun.Trainer(model, train=train, **defaults | fields).fit(out, procs=procs, resume=resume)


def track_maximum(model, x):
    model.most = torch.maximum(model.most, x.max())
    return linear(model, x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Odd(linear, edges=torch.eye(3).to_sparse(), mask=torch.tensor([-math.inf, 0])),
        lambda: Odd(track_maximum, most=torch.tensor(-math.inf)),
    ],
)
def test_odd_models_give_the_same_finite_bits(build, tmp_path):
    model = fit(build, tmp_path / "one").model
    fit(build, tmp_path / "four", procs=4, valid=ROWS)
    assert saved(tmp_path / "one") == saved(tmp_path / "four")
    assert math.isfinite(getattr(model, "most", 0))


def test_a_forked_process_adds_complex_half_and_missing_gradients_as_one_process_does(tmp_path):
    def build():
        model = Odd(forward)
        model.turn, model.narrow = nn.Parameter(torch.randn(6, dtype=torch.cfloat)), nn.Parameter(torch.ones(()).half())
        return model

    def forward(model, x):
        return linear(model, x) * model.narrow + ((x * model.turn.conj()).sum().real if x[0, 0] > 0.5 else 0)

    results = [fit(build, tmp_path / str(procs), procs, save=lambda *_: None) for procs in (1, 3)]
    assert results[0].fingerprint == results[1].fingerprint
    assert samerun.api.diff(tmp_path / "1", tmp_path / "3").verdict.value == "identical"


def graph(layout, entries=6):
    """Its edges are random, and fade with each pass."""

    def forward(model, x):
        model.edges = model.edges * 0.9
        return linear(model, x @ model.edges.to_dense())

    edges = torch.zeros(36).index_put((torch.randperm(36)[:entries],), torch.randn(entries)).view(6, 6)
    return Odd(forward, edges=edges.to_sparse(layout=layout))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_saved_resumed_and_loaded(layout, tmp_path):
    def built(seed, entries=6):
        torch.manual_seed(seed)
        return graph(layout, entries)

    edges = fit(built(0), tmp_path / "whole").model.edges.to_dense()
    torch.testing.assert_close(edges, 0.9**4 * built(0).edges.to_dense())
    fit(built(0), tmp_path / "cut", steps=2)
    with pytest.raises(CheckpointError, match="sparse buffers"):
        fit(built(0, 7), tmp_path / "cut", resume=True)
    fit(built(1), tmp_path / "cut", procs=2, resume=True)
    assert saved(tmp_path / "cut") == saved(tmp_path / "whole")

    samerun.load_checkpoint(tmp_path / "whole" / "model", other := built(2))
    assert torch.equal(other.edges.to_dense(), edges)
    assert "keeps its own" in loading.warm_start(tmp_path / "whole" / "model", other := built(2, 7)).describe()
    assert torch.equal(other.edges.to_dense(), built(2, 7).edges.to_dense())


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_paddles_sparse_buffers_are_resumed_too(form, tmp_path):
    import paddle

    def built(edges):
        model, dense = paddle.nn.Linear(6, 2), paddle.to_tensor(edges.astype("float32"))
        model.register_buffer("edges", dense.to_sparse_coo(2) if form == "coo" else dense.to_sparse_csr())
        return model

    fit(built(np.eye(3)), tmp_path, steps=2, data=ROWS.numpy())
    model = fit(built(2 * np.eye(3)[::-1]), tmp_path, resume=True, data=ROWS.numpy()).model
    np.testing.assert_array_equal(model.edges.to_dense().numpy(), np.eye(3))


def test_a_sparse_parameter_is_refused_and_not_left_untrained(tmp_path):
    model = Odd(linear)
    model.edges = nn.Parameter(torch.eye(3).to_sparse())
    with pytest.raises(ConfigError, match="edges cannot be trained"):
        fit(model, tmp_path)


def test_a_buffer_that_the_state_dict_renames_still_moves_once_a_step(tmp_path):
    def count(model, x):
        model.calls = model.calls + 1
        return linear(model, x)

    model = Odd(count, calls=torch.tensor(0))
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(passes=state.pop("calls")))
    assert fit(model, tmp_path).model.calls == 4


class Merging(nn.Linear):
    """As LoRA layers do, it folds its update into the frozen weight for evaluation."""

    def __init__(self):
        super().__init__(6, 2)
        self.update, self.merged = nn.Parameter(torch.zeros(2, 6)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.update.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.update.T)


def test_an_evaluation_that_changes_parameters_is_undone(tmp_path):
    fit(Merging, tmp_path / "plain")
    model = fit(Merging, tmp_path / "evaluated", valid=ROWS).model
    assert saved(tmp_path / "plain") == saved(tmp_path / "evaluated")
    assert model.update.any()
    assert not model.training


def test_a_pretrained_part_in_evaluation_mode_is_trained_with_dropout(tmp_path):
    modes = set()
    part = Odd(lambda model, x: modes.add(model.training) or linear(model, x)).eval()
    fit(nn.Sequential(part), tmp_path)
    assert modes == {True}


@pytest.mark.parametrize("cache", [None, torch.zeros(1)])
def test_a_buffer_that_appears_or_grows_is_refused(cache, tmp_path):
    def caching(model, x):
        model.cache = x[0]
        return linear(model, x)

    with pytest.raises(ConfigError, match=r"cache.*non-persistent"):
        fit(Odd(caching, cache=cache), tmp_path)


def test_an_overflowing_running_variance_is_no_success(tmp_path):
    def build():
        return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))

    data = torch.cat([ROWS[1:], ROWS[:1] * 1e20])
    with pytest.raises(samerun.NonFinite, match=r"0\.running_var"):
        fit(build, tmp_path / "bare", data=data)
    result = fit(build, tmp_path / "guarded", data=data, guard=True)
    assert result.model[0].running_var.isfinite().all()
    assert result.guard == {"skip": 2}


def test_a_coupled_loss_trains_a_returned_parameter_and_moves_its_buffer_once(tmp_path):
    def loss(outputs, offsets):
        model.calls += 1
        return outputs.square().mean() + offsets.square().mean()

    model = Odd(lambda model, x: x @ model.a.view(6, 2), calls=torch.tensor(0.0))
    before = model.b.detach().clone()
    fit(model, tmp_path, procs=2, loss=samerun.Coupled(lambda model, x: (model(x), model.b), loss, recompute=True))
    assert model.calls == 4
    assert (model.b.abs() < before.abs()).all()


def test_a_data_set_may_keep_a_file_open(tmp_path):
    class OnDisk:
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            file.seek(index * 24)
            return torch.frombuffer(bytearray(b"".join(file.read(1) for _ in range(24))), dtype=torch.float32)

    (tmp_path / "rows").write_bytes(ROWS.numpy().tobytes())
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        fit(lambda: Odd(linear), tmp_path / "disk", procs=3, data=OnDisk())
    fit(lambda: Odd(linear), tmp_path / "memory")
    assert saved(tmp_path / "disk") == saved(tmp_path / "memory")


class Columns:
    def __init__(self, rows):
        self.encodings, self.shape = {"x": rows}, rows.shape

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return types.SimpleNamespace(x=self.encodings["x"][index])


@pytest.mark.parametrize("wrap", [Columns, lambda rows: [types.SimpleNamespace(x=row) for row in rows]])
def test_a_resume_notices_one_changed_sample_among_many(wrap, tmp_path):
    rows = np.zeros((1000, 6), "float32")
    fields = {"collate": lambda samples: torch.tensor(np.stack([sample.x for sample in samples]))}
    for _ in range(2):
        fit(lambda: Odd(linear), tmp_path, resume=True, data=wrap(rows.copy()), **fields)
    rows[501, 2] = 1
    with pytest.raises(CheckpointError, match="training data"):
        fit(lambda: Odd(linear), tmp_path, resume=True, data=wrap(rows), **fields)


def test_a_half_trained_model_does_not_pass_for_a_new_one(tmp_path):
    calls = iter(range(6))
    model = Odd(lambda model, x: linear(model, x) + next(calls))
    with pytest.raises(StopIteration):
        fit(model, tmp_path)
    with pytest.raises(CheckpointError, match="Build it anew"):
        fit(model, tmp_path, resume=True)


def test_other_files_in_the_folder_are_safe(project):
    draft = project.write("a/.paper.draft", "mine")
    project.write("b/events.jsonl", "mine")
    fit(lambda: Odd(linear), project / "a")
    assert draft.exists()
    with pytest.raises(samerun.SamerunError, match=r"events\.jsonl"):
        fit(lambda: Odd(linear), project / "b")


def test_a_coupled_loss_differentiates_through_a_buffer_as_the_forward_pass_left_it(tmp_path):
    def normalised(model, x):
        model.scale = 0.5 * model.scale + x.std()
        return linear(model, x) / model.scale

    def trained(recompute, procs):
        loss = samerun.Coupled(lambda model, x: model(x), lambda outputs: outputs.var(), recompute=recompute)
        return fit(lambda: Odd(normalised, scale=torch.ones(())), tmp_path / f"{recompute}{procs}", procs, loss=loss)

    assert trained(False, 1).fingerprint == trained(True, 1).fingerprint == trained(False, 2).fingerprint


def test_the_average_leaves_a_mask_infinite(tmp_path):
    result = fit(lambda: Odd(linear, mask=torch.tensor([-math.inf, 0])), tmp_path, train={"average": 0.9})
    assert result.model.mask.tolist() == [-math.inf, 0]


def test_a_baseline_may_be_a_tensor(tmp_path):
    metrics = samerun.Metrics(lambda model, x: model(x), lambda _: {"score": 1}, {"score": torch.tensor(0.5)})
    assert fit(lambda: Odd(linear), tmp_path, valid=ROWS, metrics=metrics).baseline == {"score": 0.5}


def test_a_score_without_its_baseline_says_so(tmp_path):
    assert not any("no baseline" in each for each in fit(lambda: Odd(linear), tmp_path, valid=ROWS).warnings)
    assert "no baseline" in fit(lambda: Odd(linear), tmp_path, resume=True, steps=5, valid=ROWS[:12]).warnings[0]


def test_a_run_made_shorter_has_no_best_model_from_beyond_its_end(tmp_path):
    settings = {"valid": ROWS, "train": {"save_every": 2}}
    assert fit(lambda: Odd(linear), tmp_path, steps=6, **settings).best["step"] == 6
    for step in (4, 6):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08}")
    assert fit(lambda: Odd(linear), tmp_path, resume=True, steps=3, **settings).best["step"] == 3


def test_a_packed_sequence_moves_to_a_device_by_its_own_rules():
    runtime = types.SimpleNamespace(seed=lambda *_: None, move=lambda tensor, device: tensor.to("meta"))
    backend = dataclasses.replace(frameworks.backend("torch"), runtime=runtime)
    batches = feed.Feed(backend, "gpu", None, lambda rows: {"x": nn.utils.rnn.pack_sequence(rows)})
    packed = batches.batch(ROWS, types.SimpleNamespace(seed=0, samples=[0, 1]))["x"]
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")


def test_keys_that_a_release_of_transformers_adds_or_drops_are_no_change():
    before = {"architecture.old": 1, "architecture.width": 8, "train.seed": 0}
    now = {"architecture.new": 2, "architecture.width": 16}
    changes = identity.changes(identity.with_our_defaults(before, now), now)
    assert [line.split(":")[0].strip() for line in changes.split("\n")[1:]] == ["architecture.width", "train.seed"]
