"""Valid inputs, made by the programs that users' own come from. Each is a folder."""

import argparse
import csv
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
_ZERO = Path(__file__).parents[2] / "tests/checkpoints/zero"
_SAVE_SHARDED = Path(__file__).parents[2] / "tests/scripts/save_sharded.py"
_SCRIPT = """
import os, sys, torch
fault = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
optimizer, start = torch.optim.Adam(model.parameters(), 0.2 if fault == "rate" else 0.1), 0
if fault == "resume":
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    start = saved["step"]
for step in range(start, 8):
    loss = model(torch.full((4, 2), step + 1.0)).square().mean()
    if fault == "nan":
        loss = loss * torch.tensor(4.0 - step).log()
    if fault == "unseeded" and step > 2:
        loss = loss * __import__("random").random()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if fault in ("save", "resume"):
        torch.save({"model": model.state_dict(), "step": step + 1}, "last.pt")
"""
_PADDLEOCR = """
Global: {use_gpu: false, epoch_num: 2, save_model_dir: out, eval_batch_step: [0, 10], pretrained_model: last, seed: 1}
Architecture: {algorithm: SAST, Transform: , Backbone: {name: ResNet_SAST, layers: 50}, Neck: {with_cab: true}}
Optimizer: {name: %s, regularizer: {name: L2, factor: 0.1}}
PostProcess: {name: SASTPostProcess, nms_thresh: 0.25}
Train:
  dataset:
    data_dir: &here ./
    label_file_list: [tag-train.conll]
    ratio_list: [0.5]
    transforms: [DecodeImage: {img_mode: BGR}, DetLabelEncode: , SASTProcessTrain: {image_shape: [128, 128]}]
  loader: {shuffle: true, batch_size_per_card: 2}
Eval:
  dataset:
    data_dir: *here
    label_file_list: [tag-dev.conll]
    transforms: [DetResizeForTest: {resize_long: 128}, NormalizeImage: {scale: 1./255., mean: [0.4, 0.5, 0.6]}]
train: {micro_batch: 1}
"""
_ROWS = [("text", "label"), *(("房间很干净，早餐不错", "1"), ('a "quoted", long\nreview', "0"), ("fine", "1")) * 3]


def _alone(folder: Path, name: str) -> Path:
    (home := folder / name.replace(".", "-")).mkdir(parents=True, exist_ok=True)
    return home / name


def _train(out: Path) -> None:
    import torch

    import samerun

    data = torch.utils.data.TensorDataset(torch.arange(16.0).reshape(8, 2))
    samerun.Trainer(
        model=lambda: torch.nn.Linear(2, 1),
        loss=lambda model, batch: model(batch[0]).square().mean(),
        data=data,
        valid=data,
        train={"steps": 4, "batch_size": 4, "eval_every": 2},
    ).fit(out, procs=1)


def _sharded(folder: Path) -> None:
    (made := folder / "made").mkdir()
    subprocess.run([sys.executable, _SAVE_SHARDED], cwd=made, check=True, capture_output=True)
    for name in ("sharded", "flat-optimizer", "accelerate"):
        (made / name).rename(folder / name)
    shutil.rmtree(made)
    for name in ("stage2", "stage3"):
        shutil.copytree(_ZERO / name, folder / name)


def checkpoints(folder: Path) -> None:
    import numpy
    import paddle
    import safetensors.torch
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    bundle = {name: each.state_dict() for name, each in (("model", model), ("opt", optimizer), ("sched", scheduler))}
    bundle |= {"best": numpy.float32(1), "epoch": 1, "args": argparse.Namespace(lr=0.1)}
    torch.save(bundle, _alone(folder, "zip.pt"))
    torch.save(bundle, _alone(folder, "legacy.pt"), _use_new_zipfile_serialization=False)
    torch.save(model, _alone(folder, "module.pt"))
    safetensors.torch.save_file(model.state_dict(), _alone(folder, "one.safetensors"), {"format": "pt"})
    index = _alone(folder, "model.safetensors.index.json")
    shards = {name: f"model-{at}-of-7.safetensors" for at, name in enumerate(model.state_dict())}
    index.write_text(json.dumps({"weight_map": shards}))
    for name, tensor in model.state_dict().items():
        safetensors.torch.save_file({name: tensor}, index.with_name(shards[name]))
    index.with_name("trainer_state.json").write_text('{"global_step": 3, "epoch": 0.5}')

    layer = paddle.nn.Sequential(paddle.nn.Linear(3, 2))
    adam = paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.1, 5), parameters=layer.parameters())
    layer(paddle.ones([3])).sum().backward()
    adam.step()
    paddle.save(layer.state_dict(), str(pair := _alone(folder, "pair.pdparams")))
    paddle.save(adam.state_dict(), str(pair.with_suffix(".pdopt")), protocol=2)
    pair.with_suffix(".states").write_bytes(pickle.dumps({"best_model_dict": {"acc": numpy.float64(1)}, "epoch": 3}, 2))
    paddle.save({"model": layer.state_dict(), "opt": adam.state_dict()}, str(_alone(folder, "nested.pdparams")))
    paddle.save(layer[0].weight, str(_alone(folder, "static")), use_binary_format=True)

    from samerun.checkpoints import writing

    writing.convert_file(folder / "zip-pt/zip.pt", _alone(folder, "ours.safetensors"), writing.Hints(linear=["*"]))
    _train(run := folder / "run")
    max((run / "checkpoints").iterdir()).rename(folder / "trainer")
    shutil.rmtree(run)
    _sharded(folder)


def records(folder: Path) -> None:
    (project := folder / "project").mkdir()
    (project / "train.py").write_text(_SCRIPT)
    script = f"{sys.executable} train.py"
    commands = {
        "run": ["run", "--guard", "--", sys.executable, "train.py", "none"],
        "check": ["check", "--", sys.executable, "train.py", "unseeded"],
        "watch": ["watch", "--", sys.executable, "train.py", "nan"],
        "resume": ["check", "--resume-with", f"{script} resume", "--", sys.executable, "train.py", "save"],
        "align": ["align", "--steps", "3", "--ref", f"{script} none", "--port", f"{script} rate"],
    }
    for name, (command, *rest) in commands.items():
        words = [sys.executable, "-m", "samerun", command, "--out", folder / name, *rest]
        assert subprocess.run(words, cwd=project, capture_output=True).returncode == (name != "run"), name
    _train(folder / "train")
    unread = (*folder.glob("*/files"), *folder.glob("train/[bcm]*/"))
    for path in (project, *unread):
        shutil.rmtree(path)
    for path in folder.glob("*/report.html"):
        path.unlink()


def tables(folder: Path) -> None:
    import openpyxl
    import pyarrow.parquet

    for name, delimiter in (("commas.csv", ","), ("semicolons.csv", ";"), ("tabs.tsv", "\t")):
        with _alone(folder, name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("Reviews",), ()] * (delimiter == ";") + _ROWS)
    objects = [{"text": text, "label": int(label), "tokens": text.split()} for text, label in _ROWS[1:]]
    lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects).encode()
    _alone(folder, "objects.jsonl").write_bytes(lines)
    _alone(folder, "packed.jsonl.gz").write_bytes(gzip.compress(lines))
    _alone(folder, "array.json").write_text(json.dumps(objects, indent=1))
    _alone(folder, "lists.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _ROWS))
    _alone(folder, "lines.txt").write_text("".join(f"{text}\n" for text, _ in _ROWS), "utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), _alone(folder, "arrow.parquet"), compression=None)
    book = openpyxl.Workbook()
    for row in _ROWS:
        book.active.append((*row, "=1+1"))
    book.save(_alone(folder, "book.xlsx"))


def labels(folder: Path) -> None:
    from PIL import Image

    tagged = "# a comment\n张 B-PER\n三 I-PER\n来 O\n\n-DOCSTART- O\n\nNew B-LOC\nYork I-LOC\n# O\n\n" * 2
    _alone(folder, "bio.conll").write_text(tagged, "utf-8")
    columns = "1\t北\tNN\tB-LOC\n2\t京\tNN\tE-LOC\n3\tLi\tNN\tS-PER\n\n"
    _alone(folder, "bmes.conll").write_text(columns * 3, "utf-8")
    points = [[2, 2], [28, 2], [28, 12], [2, 12]]
    items = json.dumps([{"transcription": text, "points": points} for text in ("word", "###")])
    quoted = items.replace('"', '""')
    for name, text, image in (
        ("paddle.txt", f"图.png\t{items}\n图.png\t[]\n", "图.png"),
        ("sheet.csv", f'a.tiff,"{quoted}"\n', "a.tiff"),
        ("gt_img_1.txt", '2,2,28,2,28,12,2,12,word\n2,2,28,2,28,12,2,12,###\n2, 2, 28, 12, "box"\n', "img_1.jpg"),
    ):
        (path := _alone(folder, name)).write_text(text, "utf-8")
        Image.new("RGB", (32, 16), "white").save(path.with_name(image))


def configs(folder: Path) -> None:
    for name in ("classify", "detect", "mlm", "pair", "simcse", "tag"):
        text = (EXAMPLES / f"{name}.yaml").read_text("utf-8")
        text = text.replace("rendered/train.txt", "tag-train.conll").replace("rendered/valid.txt", "tag-dev.conll")
        _alone(folder, f"{name}.yaml").write_text(text, "utf-8")
    for name, rest in (
        ("Adam", "beta1: 0.9, lr: {name: Cosine, learning_rate: 0.1, warmup_epoch: 1}"),
        ("RMSProp", "epsilon: 0.1, lr: {name: Piecewise, decay_epochs: [1], values: [0.1, 0.01]}"),
        ("Momentum", "momentum: 0.9, lr: {name: Step, learning_rate: 0.1, step_size: 1, gamma: 0.5}"),
    ):
        _alone(folder, f"{name}.yaml").write_text(_PADDLEOCR % f"{name}, {rest}")
    _alone(folder, "mapping.yaml").write_text("head.weight: fc.weight.T\nqkv: [q, 'k[0:4]']\nunused: []\n")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    globals()[sys.argv[1]](Path(sys.argv[2]).resolve())
