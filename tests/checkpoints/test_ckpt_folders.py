"""Two folders that differ anywhere in weights or optimizer state are never `identical`."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from ckpt_models import as_json, ckpt, convert, in_torch, refusal, save_torch

LAYOUTS = {
    "pipeline": ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"],
    "modules": ["model.safetensors", "2_Dense/model.safetensors"],
    "two formats": ["model.safetensors", "pytorch_model.bin"],
    "two models": ["model.safetensors", "model_1.safetensors"],
    "series": ["checkpoint-10/model.safetensors", "checkpoint-9/model.safetensors"],
    "final and series": ["model.safetensors", "checkpoint-9/model.safetensors"],
    "run": ["checkpoints/step-4/model.safetensors", "best/model.safetensors"],
    "deep": ["model.pt", "a/b/c/d/.e/ema.pt"],
    "any name": ["model.pt", "ema.weights"],
    "slices": ["global_step1/mp_rank_00_model_states.pt", "global_step1/mp_rank_01_model_states.pt"],
}


def write(path, value=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    save = safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save
    save({"fc.weight": torch.full((2, 3), value)}, path)


def twins(parent, names):
    for name in names:
        write(parent / "a" / name)
    return parent / "a", shutil.copytree(parent / "a", parent / "b")


def status(first, second):
    (found,) = {ckpt("diff", *pair).status for pair in ((first, second), (second, first))}
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_is_compared(tmp_path, layout):
    first, second = twins(tmp_path, LAYOUTS[layout])
    assert status(first, second) == 0
    for name in LAYOUTS[layout]:
        write(second / name, 2.0)
        assert status(first, second) == 1, name
        (second / name).write_bytes((first / name).read_bytes()[:-9])
        assert status(first, second) == 2, name
        write(second / name)
    (second / name).unlink()
    assert status(first, second) == (0 if layout == "series" else 2)  # runs keep different numbers of checkpoints


def test_files_of_other_formats(tmp_path):
    first, second = twins(tmp_path, ["model.pt"])
    for folder in (first, second):
        (folder / "model.onnx").write_bytes(b"\x08\x01")
        for name in ("config.json", "events.out.tfevents.1", "loss.png", f"{folder.name}.log"):
            (folder / name).write_text(folder.name)
        (folder / "up").symlink_to(tmp_path)
    found = ckpt("diff", first, second)
    assert (found.status, "config.json" in found.text) == (0, True)
    (second / "model.onnx").write_bytes(b"\x08\x02")
    assert "model.onnx" in refusal("diff", first, second)


def test_equal_files_that_cannot_be_read(tmp_path):
    first, second = twins(tmp_path, ["model.pt", "head/model.pt"])
    for folder in (first, second):
        (folder / "head/model.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal("diff", first, second)


def test_optimizer_state_that_only_one_side_holds(tmp_path):
    first, second = twins(tmp_path, ["model.pt"])
    model, optimizer = in_torch(steps=1)
    torch.save(optimizer.state_dict(), first / "optimizer.pt")
    assert status(first, second) == 2
    found = as_json(tmp_path, "diff", first, second / "model.pt")
    assert (found.verdict, found.part) == ("identical", "weights")
    (second / "config.json").write_text("{}")  # now it is an exported model
    assert as_json(tmp_path, "diff", first, second).part == "weights"
    torch.save({"model": model.state_dict(), "epoch": 1}, tmp_path / "without.pt")
    assert status(save_torch(tmp_path / "with.pt", model, optimizer, epoch=1), tmp_path / "without.pt") == 2


def test_a_run_stands_for_its_latest_checkpoint(tmp_path):
    run, _ = twins(tmp_path, ["checkpoint-10/model.pt", "best/model.pt"])
    write(run / "checkpoint-9/model.pt", 2.0)
    (run / "trainer_state.json").write_text('{"global_step": 10}')
    assert status(run, run / "checkpoint-10") == status(run, run / "checkpoint-10/model.pt") == 0


def test_modules_in_subfolders_are_described_and_never_dropped_silently(tmp_path):
    folder, _ = twins(tmp_path, LAYOUTS["modules"])
    found = as_json(tmp_path, "inspect", folder)
    assert (found.tensors, [one["tensors"] for one in found.subfolders]) == (1, [1])
    assert "2_Dense" in convert(folder, tmp_path / "out.pt", "--from", "torch")
    assert "2_Dense" in refusal("diff", folder, tmp_path / "out.pt")


def test_a_pipelines_models(tmp_path):
    folder, _ = twins(tmp_path, LAYOUTS["pipeline"])
    assert [one["role"] for one in as_json(tmp_path, "inspect", folder).checkpoints] == ["weights", "weights"]
    assert "text_encoder, unet" in refusal("convert", folder, tmp_path / "out.safetensors")
    shutil.rmtree(folder / "unet")
    convert(folder, tmp_path / "out.safetensors")


def test_a_tensor_that_the_index_does_not_list(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        (folder := tmp_path / name).mkdir()
        shard = "model-00001-of-00001.safetensors"
        safetensors.torch.save_file({"a.w": torch.ones(1), "b.w": torch.tensor([value])}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.w": shard}}))
    assert status(tmp_path / "a", tmp_path / "b") == 1
