"""The folders of torch.distributed.checkpoint and of DeepSpeed are read as the state that was saved."""

import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ckpt_models import as_json, ckpt, convert, in_torch, refusal, save_torch
from projects import SCRIPTS

from samerun.checkpoints import saved

ZERO = Path(__file__).with_name("zero")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = subprocess.run([sys.executable, SCRIPTS / "save_sharded.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def copy(ranks, tmp_path):
    return shutil.copytree(ranks / "sharded", tmp_path / "copy")


def test_shards_join_to_the_state_that_torch_gathers(ranks, tmp_path):
    for name in ("sharded", "flat-optimizer", "many-files", "sharded/.metadata", "sharded/__1_0.distcp"):
        found = as_json(tmp_path, "diff", ranks / name, ranks / "whole.pt")
        assert (found.verdict, found.part) == ("identical", None), found.text
    found = as_json(tmp_path, "inspect", ranks / "sharded")
    assert (found.framework, found.role, found.optimizer, found.step, found.epoch) == ("torch", "bundle", "adam", 1, 3)
    assert found.good_for == "exact-resume"


def test_torch_loads_what_is_converted_from_shards(ranks, tmp_path):
    whole = torch.load(ranks / "whole.pt", weights_only=False)
    for name in ("sharded", "accelerate"):
        convert(ranks / name, tmp_path / f"{name}.pt")
        loaded = torch.load(tmp_path / f"{name}.pt")
        assert list(loaded["model"]) == list(whole["model"])
        torch.testing.assert_close(loaded["model"], dict(whole["model"]), rtol=0, atol=0)
        states = (list(each["optimizer"]["state"].values()) for each in (loaded, whole))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_accelerates_subfolders(ranks, tmp_path):
    assert as_json(tmp_path, "inspect", ranks / "accelerate").good_for == "exact-resume"
    for part, changed in (("pytorch_model_fsdp_0", "0.weight"), ("optimizer_0", "0.weight/exp_avg")):
        other = shutil.copytree(ranks / "accelerate", tmp_path / part)
        assert ckpt("diff", ranks / "accelerate", other).status == 0
        shutil.rmtree(other / part)
        assert ckpt("diff", ranks / "accelerate", other).status == 2
        shutil.copytree(ranks / "accelerate-later" / part, other / part)
        assert changed in [one["name"] for one in as_json(tmp_path, "diff", ranks / "accelerate", other).differences]


def test_other_ways_to_save_are_refused_by_name(ranks):
    assert "use_collectives=False" in refusal("inspect", ranks / "no-collectives")
    assert "SAFETENSORS" in refusal("diff", ranks / "safetensors", ranks / "safetensors")


def test_no_framework_reads_the_shards(ranks):
    script = "import sys; sys.modules['torch'] = None; from samerun.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "ckpt", "diff", "sharded", "whole.pt"], cwd=ranks)
    assert done.returncode == 0


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("error", ["missing", "truncated", "corrupt"])
def test_a_damaged_file_is_named(ranks, copy, name, error):
    data = (copy / name).read_bytes()
    (copy / name).write_bytes(data[: len(data) // 2] + (bytes(len(data)) if error == "corrupt" else b""))
    if error == "missing":
        (copy / name).unlink()
    for command in (["inspect", copy], ["diff", ranks / "sharded", copy]):
        found = as_json(copy.parent, *command)
        assert (found.status, found.error) == (2, error)
        assert name in found.message


def test_a_flipped_bit_in_a_shard_is_found(copy):
    row = torch.tensor([0.0, 1, 2, 5, 6, 7]).bfloat16().view(torch.uint8).numpy().tobytes()
    (copy / "__0_0.distcp").write_bytes((copy / "__0_0.distcp").read_bytes().replace(row, b"\1" + row[1:]))
    assert "checksum" in refusal("inspect", copy)


def test_chunks_must_fill_their_tensor_and_lie_in_the_folder(copy):
    original = (copy / ".metadata").read_bytes()
    metadata = pickle.loads(original)
    metadata.state_dict_metadata["table"].chunks[0].sizes = torch.Size([3, 2])
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "chunks of table do not add up" in refusal("inspect", copy)
    (copy / ".metadata").write_bytes(original.replace(b"__1_0.distcp", b"../1_.distcp"))
    assert "outside the folder" in refusal("inspect", copy)


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_one_process_that_saves_an_optimizer_by_position(tmp_path, kind):
    model, optimizer = in_torch(kind, steps=2)
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path / "one")
    torch.save({"epoch": 4}, tmp_path / "one" / "meta.pt")  # as Lightning does
    assert ckpt("diff", tmp_path / "one", save_torch(tmp_path / "a.pt", model, optimizer, epoch=4)).status == 0
    assert ckpt("diff", tmp_path / "one", save_torch(tmp_path / "b.pt", model, optimizer, epoch=5)).status == 1


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_shards_join_to_the_state_of_stage_0(tmp_path, stage):
    found = as_json(tmp_path, "inspect", ZERO / f"stage{stage}")
    assert (found.role, found.optimizer, found.step, found.optimizer_parameters) == ("bundle", "adam", 1, 6)
    convert(ZERO / f"stage{stage}", tmp_path / "joined.pt")
    joined, whole = torch.load(tmp_path / "joined.pt"), torch.load(next(ZERO.glob("stage0/*/*.pt")), weights_only=False)
    torch.testing.assert_close(joined["model"], dict(whole["module"]), rtol=1e-6, atol=0)
    torch.testing.assert_close(joined["optimizer"]["state"], whole["optimizer"]["state"], rtol=1e-6, atol=0)
    assert [group["weight_decay"] for group in joined["optimizer"]["param_groups"]] == [0.01, 0]


@pytest.mark.parametrize(("stage", "key"), [(2, "fp32"), (3, None)])
def test_a_change_in_one_ranks_part(tmp_path, stage, key):
    first = ZERO / f"stage{stage}"
    second = shutil.copytree(first, tmp_path / "second")
    assert ckpt("diff", first, second).status == 0
    file = next(second.glob("*/zero_pp_rank_1_*_optim_states.pt"))
    checkpoint = saved.find(first, key)
    held = {"0.weight": checkpoint.weights.tensors["0.weight"], **checkpoint.optimizer.slots["0.weight"]}
    for name in ("0.weight", "exp_avg_sq"):
        value = held[name].read()[-1, -1]
        shutil.copy(first / file.relative_to(second), file)
        replace_in_storages(file, value.tobytes(), numpy.nextafter(value, 9, dtype="float32").tobytes())
        (difference,) = as_json(tmp_path, "diff", first, second).differences
        assert difference["name"].endswith(name)
    file.unlink()
    assert f"lacks {file.name}" in refusal("diff", first, second)


def replace_in_storages(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old, new) if "/data/" in name else data)


def test_stage_3_files_without_their_values_are_never_identical():
    file = next(ZERO.glob("stage3/*/*rank_0_*_model_states.pt"))
    assert "saved without values" in refusal("diff", file, file)
