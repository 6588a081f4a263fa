"""Train a stacked ReLU LSTM-CRF that overflows, on resume-ner, with each remedy. Prints a Markdown table.

Every row changes only the keys that it lists. Nothing is timed, so the machine need not be quiet.
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

from samerun.api import training
from samerun.api.trainer import Trainer
from samerun.data import conll
from samerun.errors import NonFinite

LONGEST = 40
"""Longer sentences are left out of training, to save time. All sentences are scored."""
SETTING = {
    "task": "tag",
    "model": "lstm-crf",
    "architecture": {
        "form": "stacked",
        "candidate_activation": "relu",
        "cell_activation": "relu",
        "embedding_size": 32,
        "bigram_size": 0,
        "hidden_size": 32,
        "dropout": 0.1,
        "token_dropout": 0.0,
    },
    "train": {"epochs": 5, "batch_size": 32, "micro_batch": 32, "eval_every": 0, "save_every": 0},
    "optimizer": {"name": "sgd", "lr": 0.03, "momentum": 0.9, "warmup": 0, "schedule": "linear"},
    "guard": False,
}
ROWS = {
    "no guard": [],
    "tight clipping": ["optimizer.clip=5"],
    "loose clipping": ["optimizer.clip=10"],
    "lower rate": ["optimizer.lr=0.005"],
    "guard": ["guard=true"],
}
"""The rivals' values are the best of those tried on dev, with other seeds: see docs/figures.md."""


def write_config(data, split, folder):
    corpus = conll.read(data / "resume-ner" / "train.char.bmes")
    with (folder / "short.bmes").open("w", encoding="utf-8") as file:
        for sentence in corpus.sentences:
            if len(sentence.tokens) <= LONGEST:
                tags = corpus.scheme.write(sentence.entities, len(sentence.tokens))
                file.writelines([*map("{}\t{}\n".format, sentence.tokens, tags), "\n"])
    files = {"train": "short.bmes", "valid": str(data.resolve() / "resume-ner" / f"{split}.char.bmes")}
    (folder / "config.yaml").write_text(yaml.safe_dump(SETTING | {"data": files}))
    return folder / "config.yaml"


def run(config_file, overrides):
    """The F1, or None if the run blew up; and a word on how it went."""
    task, config = training.read_config(config_file, overrides)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            result = Trainer(**vars(task.prepare(config, lambda _: None))).fit(Path(folder) / "run", procs=1)
        except NonFinite as error:
            return None, str(error).split(". ")[0]
    return result.metrics["f1"], f"F1 {result.metrics['f1']:.4f} {result.guard or ''}"


def table_row(name, scores):
    finished = [100 * score for score in scores if score is not None]
    mean = f"{statistics.mean(finished):.2f}" if finished else "-"
    spread = f"{min(finished):.2f} to {max(finished):.2f}" if finished else "-"
    keys = "".join(f" (`{key}`)" for key in ROWS[name])
    return f"| {name}{keys} | {len(finished)} of {len(scores)} | {mean} | {spread} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="the folder that holds resume-ner")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one core")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the setting")
    options = parser.parse_args()
    lines = [f"| Remedy | Runs finished | Mean {options.split} F1 of those | Range |", "|---|---|---|---|"]
    workers = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, workers:
        config = write_config(options.data, options.split, Path(folder))
        runs = {
            (name, seed): workers.submit(run, config, [*options.set, *ROWS[name], f"train.seed={seed}"])
            for name in options.rows
            for seed in options.seeds
        }
        for (name, seed), future in runs.items():
            print(f"{name}, seed {seed}: {future.result()[1]}", file=sys.stderr, flush=True)
    lines += [table_row(name, [runs[name, seed].result()[0] for seed in options.seeds]) for name in options.rows]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
