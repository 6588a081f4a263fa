"""The masked-LM setting that several benchmarks share: hotel reviews, BERT's Chinese vocabulary, 32 x 128 tokens."""

import argparse
import csv
import json
import random
import subprocess
import sys
from pathlib import Path

import yaml

VOCABULARY = "google-bert/bert-base-chinese"
SIZES = {
    "2x128": {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512},
    "6x384": {"num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536},
    "12x768": {"num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
}
RATE, VALID_ROWS = 5e-4, 500


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="a folder with ChnSentiCorp_htl_all.csv")
    return parser


def split(data: Path, folder: Path, copies: int = 1) -> None:
    """Write train.csv and valid.csv."""
    with (data / "ChnSentiCorp_htl_all.csv").open(encoding="utf-8", newline="") as file:
        reviews = [row["review"] for row in csv.DictReader(file) if row["review"].strip()]
    random.Random(0).shuffle(reviews)
    for name, rows in (("train", reviews[VALID_ROWS:] * copies), ("valid", reviews[:VALID_ROWS])):
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["review"], *([row] for row in rows)])


def write_config(folder: Path, size: str, steps: int, model_type: str = "bert") -> Path:
    config = {
        "task": "mlm",
        "model": VOCABULARY,
        "pretrained": False,
        "architecture": {"model_type": model_type, **SIZES[size]},
        "data": {"train": "train.csv", "text": "review", "max_length": 128},
        "train": {"steps": steps, "batch_size": 32},
        "optimizer": {"lr": RATE, "weight_decay": 0.01, "warmup": 0.1},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def command(config: Path, out: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", "samerun", "train", str(config), "--out", str(out), *options]


def train(config: Path, out: Path, *options: str) -> dict:
    subprocess.run(command(config, out, *options), check=True, capture_output=True)
    return json.loads((out / "result.json").read_text())
