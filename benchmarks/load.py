"""Processor time and peak memory on large inputs, beside the same commands on a tenth of each.

Usage: python benchmarks/load.py [parameters] [tensors] [rows]
Both include the start of Python and torch, so a growth of under 10 is in proportion. The memory is that of the largest
process. `python` is the script without samerun. It needs 12 GB of memory and 16 GB of disk.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SCRIPT = """
import sys, torch
mode, layers, width = sys.argv[1], *map(int, sys.argv[2:])
torch.manual_seed(0)
def build():
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
def loss(model, batch):
    return model(batch).square().mean()
if mode == "trainer":
    import samerun
    settings = {"steps": 2, "batch_size": 2}
    samerun.Trainer(model=build, loss=loss, data=torch.ones(4, width), train=settings).fit("out", procs=1, resume=True)
    sys.exit()
model = build()
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    optimizer.zero_grad()
    loss(model, torch.ones(2, width)).backward()
    optimizer.step()
if mode == "save":
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
"""
CHARACTERS = [chr(0x4E00 + at) for at in range(2000)]
Commands = Iterator[tuple[str, list[str]]]


def model(folder: Path, layers: int, width: int) -> Commands:
    (folder / "train.py").write_text(SCRIPT)

    def script(mode: str) -> list[str]:
        return [sys.executable, "train.py", mode, str(layers), str(width)]

    yield "python, and torch.save", script("save")
    for command in ("run", "check", "watch"):
        yield command, ["samerun", command, "--", *script("plain")]
    yield "ckpt inspect", ["samerun", "ckpt", "inspect", "last.pt"]
    yield "ckpt convert", ["samerun", "ckpt", "convert", "last.pt", "port.pdparams"]
    yield "ckpt diff", ["samerun", "ckpt", "diff", "last.pt", "port"]
    yield "Trainer, 2 steps", script("trainer")
    yield "Trainer, resume", script("trainer")


def corpus(folder: Path, rows: int) -> Commands:
    rng = random.Random(0)
    with (folder / "rows.csv").open("w", encoding="utf-8") as file:
        file.write("text,label\n")
        file.writelines(f"{''.join(rng.choices(CHARACTERS, k=rng.randint(8, 40)))},{at % 2}\n" for at in range(rows))
    (bert := folder / "bert").mkdir()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS]
    (bert / "vocab.txt").write_text("\n".join(vocabulary) + "\n", "utf-8")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    (bert / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": len(vocabulary), **sizes}))
    data = {"train": "rows.csv", "text": "text", "label": "label"}
    config = {"task": "classify", "model": "bert", "pretrained": False, "data": data, "train": {"steps": 50}}
    (folder / "config.yaml").write_text(json.dumps(config))
    for name, out in (("train, 50 steps", "first"), ("the same, tokens cached", "second")):
        yield name, ["samerun", "train", "config.yaml", "--out", out, "--procs", "1"]


CASES = {
    "parameters": ("300 million parameters", lambda folder, tenths: model(folder, 3 * tenths, 3162)),
    "tensors": ("10,000 small tensors", lambda folder, tenths: model(folder, 500 * tenths, 8)),
    "rows": ("a million rows", lambda folder, tenths: corpus(folder, 100_000 * tenths)),
}


def cost(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "SAMERUN_CACHE": str(folder / "cache")}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measured(case: str, tenths: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        return {label: cost(command, Path(name)) for label, command in CASES[case][1](Path(name), tenths)}


for case in sys.argv[1:] or CASES:
    small, large = measured(case, 1), measured(case, 10)
    print(f"{CASES[case][0]:<26}{'a tenth':>19}{'the whole':>21}{'growth':>17}")
    for label, (seconds, megabytes) in large.items():
        few_seconds, few_megabytes = small[label]
        figures = f"{few_seconds:6.1f} s {few_megabytes:7,.0f} MB  {seconds:6.1f} s {megabytes:7,.0f} MB"
        print(f"  {label:<24}{figures}  {seconds / few_seconds:6.1f} x {megabytes / few_megabytes:4.1f} x", flush=True)
