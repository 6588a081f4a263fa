import argparse
import json
import pickle
import random
import struct
import subprocess
import sys

import numpy
import paddle
import pytest
import safetensors.torch
import torch
from ckpt_models import TorchNet, as_json, ckpt, in_paddle, in_torch, refusal, same, save_paddle, save_torch, values

from samerun.checkpoints import optimizers, own, powers, saved


def inspect(path):
    return as_json(path.parent, "inspect", path)


def read(path):
    return {name: tensor.read() for name, tensor in saved.find(path).weights.tensors.items()}


@pytest.mark.parametrize(
    ("kind", "options", "family", "step"),
    [
        ("AdamW", {}, "adam", 3),
        ("RMSprop", {"momentum": 0.9}, "rmsprop", 3),
        ("SGD", {"momentum": 0.9}, "momentum", None),
        ("SGD", {}, "sgd", None),
        ("Adagrad", {}, "adagrad", 3),
        ("Adadelta", {}, "adadelta", 3),
    ],
)
def test_torch_optimizers(tmp_path, kind, options, family, step):
    assert optimizers.family_of(in_torch(kind, **options)[1].state_dict()) == family
    found = inspect(save_torch(tmp_path / "last.pt", *in_torch(kind, 3, **options), epoch=numpy.int64(2)))
    assert (found.framework, found.role, found.optimizer, found.step, found.epoch) == (
        "torch",
        "bundle",
        family,
        step,
        2,
    )


@pytest.mark.parametrize(
    ("kind", "options", "family", "step"),
    [
        ("AdamW", {}, "adam", 3),
        ("Adam", {"beta2": 0.98}, "adam", None),
        ("RMSProp", {}, "rmsprop", None),
        ("Momentum", {}, "momentum", None),
        ("Adagrad", {}, "adagrad", None),
        ("Adamax", {}, "adamax", 3),
        ("Adadelta", {}, "adadelta", None),
        ("SGD", {}, None, None),
    ],
)
def test_paddle_optimizers(tmp_path, kind, options, family, step):
    save_paddle(tmp_path / "best", *in_paddle(kind, 3, conv_name=f"{kind}{len(options)}_moment_1", **options))
    found = inspect(tmp_path / "best.pdopt")
    assert (found.framework, found.role, found.optimizer, found.step) == ("paddle", "optimizer", family, step)


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_the_step_of_a_long_paddle_run(tmp_path, kind):
    weight = paddle.create_parameter([1], "float32")
    optimizer = getattr(paddle.optimizer, kind)(parameters=[weight])
    weight.sum().backward()
    for _ in range(1500):
        optimizer.step()
    paddle.save(optimizer.state_dict(), str(tmp_path / "long.pdopt"))
    assert inspect(tmp_path / "long.pdopt").step == 1500


def test_other_betas_never_give_a_step():
    for steps in (1, 6, 500, *range(1100, 4000, 97)):
        for betas in ((0.9, 0.99), (0.9, 0.98), (0.8, 0.9995)):
            assert powers.steps_from([powers.power(beta, steps) for beta in betas]) is None
    assert powers.steps_from([powers.power(beta, 200_000) for beta in powers.DEFAULT_BETAS]) is None


def test_a_file_is_described_alone_and_a_prefix_whole(tmp_path):
    save_paddle(tmp_path / "v1.5", *in_paddle("RMSProp", 2))
    states = {"best_model_dict": {"hmean": numpy.float64(0.5)}, "epoch": 4, "global_step": 2}
    (tmp_path / "v1.5.states").write_bytes(pickle.dumps(states, 2))
    alone, whole = inspect(tmp_path / "v1.5.pdparams"), inspect(tmp_path / "v1.5")
    assert (alone.role, alone.optimizer, alone.step, alone.good_for) == ("weights", None, None, "warm-start")
    assert (alone.with_siblings["optimizer"], alone.with_siblings["step"]) == ("rmsprop", 2)
    assert (whole.role, whole.step, whole.good_for, whole.missing) == ("bundle", 2, "resume", ["generator state"])
    assert inspect(tmp_path / "v1.5.states").role == "metadata"


def test_all_that_an_exact_resume_needs(tmp_path):
    model, optimizer = in_torch(steps=2)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    generators = {"a": torch.get_rng_state(), "b": numpy.random.get_state(), "c": random.getstate()}
    assert inspect(save_torch(tmp_path / "a.pt", model, optimizer, **generators)).missing == ["scheduler state"]
    more = {"sched": scheduler.state_dict(), "amp": torch.amp.GradScaler("cpu").state_dict()}
    found = inspect(save_torch(tmp_path / "b.pt", model, optimizer, **generators, **more))
    assert (found.good_for, found.generators, found.scaler) == ("exact-resume", ["torch", "numpy", "python"], True)


def test_a_trainers_folder_with_shards(tmp_path):
    model, optimizer = in_torch(steps=2)
    folder = tmp_path / "out" / "checkpoint-10"
    folder.mkdir(parents=True)
    (tmp_path / "out" / "checkpoint-9").mkdir()
    where = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(model.state_dict())}
    for shard in set(where.values()):
        safetensors.torch.save_file({n: t for n, t in model.state_dict().items() if where[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "trainer_state.json").write_text('{"global_step": 2, "epoch": 0.5, "best_metric": NaN}')
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    torch.save(argparse.Namespace(seed=1), folder / "training_args.bin")
    found = inspect(tmp_path / "out")
    assert (found.optimizer, found.step, found.good_for, found.layout) == ("adam", 2, "exact-resume", "torch")
    assert same(read(folder), values(model))
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "lacks model-00002-of-00002.safetensors" in refusal("inspect", folder)


def test_our_own_checkpoint(tmp_path):
    weights = {"fc.weight": numpy.ones((2, 3), "float32")}
    slots = {f"fc.weight/{slot}": weights["fc.weight"] for slot in ("exp_avg", "exp_avg_sq")}
    for step in (9, 10):
        manifest = own.Manifest(step, "torch", "adamw", {"optimizer.lr": 0.5}, {})
        files = {own.WEIGHTS_FILE: weights, own.OPTIMIZER_FILE: slots}
        own.write(own.folder_for(tmp_path / "run", step), own.Checkpoint(manifest, files))
    for path in (tmp_path / "run", tmp_path / "run" / "checkpoints", own.folder_for(tmp_path / "run", 10)):
        found = as_json(tmp_path, "inspect", path)
        assert (found.role, found.optimizer, found.step, found.good_for) == ("bundle", "adam", 10, "exact-resume")
    assert found.optimizer_settings == {"lr": 0.5, "name": "adamw"}
    with (own.folder_for(tmp_path / "run", 10) / own.WEIGHTS_FILE).open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"!")
    assert "changed after it was written" in refusal("inspect", tmp_path / "run")


def test_a_folder_of_several_checkpoints_has_each_described(tmp_path):
    for name in ("best", "latest"):
        save_paddle(tmp_path / "out" / name, *in_paddle(steps=1))
    assert [one["optimizer"] for one in inspect(tmp_path / "out").checkpoints] == ["adam", "adam"]
    assert "2 checkpoints: best, latest" in refusal("diff", tmp_path / "out", tmp_path / "out" / "best")


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_values_are_read_as_torch_reads_them(tmp_path, zipped):
    flat = torch.arange(24.0)
    tensors = {
        "a.view": flat[4:16].view(4, 3).t(),
        "a.strided": flat[1::5],
        "a.expanded": flat[:3].expand(2, 3),
        "a.scalar": torch.tensor(7),
        "a.empty": torch.zeros(0, 3),
        "a.parameter": torch.nn.Parameter(torch.ones(2)),
        **{f"b.{kind}": flat.to(getattr(torch, kind)) for kind in ("bfloat16", "half", "bool", "int8", "double")},
    }
    torch.save(tensors, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    found = {name: array.astype("float64") for name, array in read(tmp_path / "w.pt").items()}
    assert same(found, {name: tensor.detach().double().numpy() for name, tensor in tensors.items()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["zip", "legacy", "script"])
def test_a_model_that_was_saved_whole(tmp_path, how):
    model = TorchNet()
    if how == "script":
        torch.jit.trace(model.eval(), torch.zeros(2, 1, 4, 4), check_trace=False).save(tmp_path / "m.pt")
    else:
        torch.save(model, tmp_path / "m.pt", _use_new_zipfile_serialization=how == "zip")
    assert same(read(tmp_path / "m.pt"), values(model))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_paddle_values_under_each_protocol(tmp_path, protocol):
    big = numpy.random.default_rng(0).normal(size=(40, 30)).astype("float32")
    arrays = {"a.w": big, "a.fortran": numpy.asfortranarray(big), "a.swapped": big.astype(">f8"), "a.none": big[:0]}
    sliced = {"a.cut@@.0": big.ravel()[:700], "a.cut@@.1": big.ravel()[700:]}
    table = {"a.cut": {"OriginShape": big.shape, "slices": list(sliced)}}
    (tmp_path / "w.pdparams").write_bytes(pickle.dumps({**arrays, **sliced, "UnpackBigParamInfor@@": table}, protocol))
    assert same(read(tmp_path / "w.pdparams"), {**arrays, "a.cut": big})


def test_paddles_nested_and_low_level_tensors(tmp_path):
    half, ones = paddle.to_tensor([1.0, 2.5]).astype("bfloat16"), paddle.ones([2])
    tree = {"model": {"a.w": half, "a.low": ones.value().get_tensor()}, "rng": paddle.get_rng_state()}
    paddle.save(tree, str(tmp_path / "any.name"))
    assert {name: array.tolist() for name, array in read(tmp_path / "any.name").items()} == {
        "a.w": [1.0, 2.5],
        "a.low": [1.0, 1.0],
    }
    found = inspect(tmp_path / "any.name")
    assert (found.framework, found.generators) == ("paddle", ["paddle"])


def test_a_static_graphs_folder(tmp_path):
    arrays = {"conv1_weights": numpy.arange(600, dtype="float32").reshape(200, 3), "fc.b_0": numpy.arange(2)}
    for name, array in arrays.items():
        tensor = paddle.to_tensor(array)
        paddle.save(tensor, str(tmp_path / "old" / name), use_binary_format=True)
    assert same(read(tmp_path / "old"), arrays)
    (tmp_path / "m.pdiparams").write_bytes(b"".join((tmp_path / "old" / name).read_bytes() for name in arrays))
    assert "static graph or inference model" in refusal("inspect", tmp_path / "m.pdiparams")


def test_names_stay_text(tmp_path):
    torch.save({"[bold]a.\x1b[2J\ngood for: all\ud800": torch.ones(1)}, tmp_path / "w.pt")
    assert "[bold]a.\\x1b[2J\\ngood for: all\\ud800" in ckpt("inspect", tmp_path / "w.pt", "--tensors").text
    assert inspect(tmp_path / "w.pt").tensors == 1


def test_json_never_replaces_a_checkpoint(tmp_path):
    path = save_torch(tmp_path / "a.pt", *in_torch())
    before = path.read_bytes()
    assert "would overwrite" in refusal("inspect", tmp_path, "--json", path)
    assert path.read_bytes() == before


def test_no_framework_is_imported(tmp_path):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\x80\x3f")
    script = """if True:
        import sys
        import samerun.checkpoints.optimizers
        assert "numpy" not in sys.modules
        sys.modules["torch"] = sys.modules["paddle"] = None
        from samerun.cli import app
        assert app(["ckpt", "inspect", "a.safetensors"], standalone_mode=False) == 0
        assert "ml_dtypes" not in sys.modules, "it is slow to import"
        for command in ("convert a.safetensors b.pt", "convert b.pt c.pdparams", "diff a.safetensors c.pdparams"):
            assert app(["ckpt", *command.split()], standalone_mode=False) == 0
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "identical" in done.stdout, done.stderr
