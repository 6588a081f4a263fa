"""Classifying the titles of CSL with BERT-base, beside Hugging Face Trainer: accuracy, macro-F1 and speed.

Forty steps end on the steep part of the learning curve, where small things show. So both get the same initial head,
the same batches and the same rate at each step, and differ in their draws of dropout alone.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

MODEL = "google-bert/bert-base-chinese"
LENGTH, BATCH, START = 64, 32, "start"
OPTIMIZER = {"lr": 5e-5, "weight_decay": 0.01, "warmup": 0.1, "schedule": "linear", "clip": 1.0}
PEER, OURS, WEIGHTED = "Trainer", "samerun", "samerun, balanced weights"


def read(path: Path) -> list[list[str]]:
    """Each row's title and label."""
    return [line.split("\t")[-2:] for line in path.read_text("utf-8").rstrip("\n").split("\n")]


def write_start(train: Path, seed: int) -> None:
    """The pretrained encoder under a new head, from which both start."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(seed)
    names = dict(enumerate(sorted({label for _, label in read(train)})))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=names)
    model.save_pretrained(train.with_name(START))
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(train.with_name(START))


def train_peer(train: Path, out: Path, seed: int) -> None:
    import torch
    import transformers

    from samerun.training import plan, rates, settings

    tokenizer = transformers.AutoTokenizer.from_pretrained(train.with_name(START))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(train.with_name(START))
    rows, numbers = read(train), {label: number for number, label in model.config.id2label.items()}
    order = plan.BatchPlan(seed, len(rows), BATCH, BATCH)
    rows = [rows[at] for step in range(order.steps_per_epoch) for at in order.samples(step)]
    samples = [{**tokenizer(text, truncation=True, max_length=LENGTH), "label": numbers[y]} for text, y in rows]
    arguments = transformers.TrainingArguments(
        str(out),
        seed=seed,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=OPTIMIZER["lr"],
        weight_decay=OPTIMIZER["weight_decay"],
        max_grad_norm=OPTIMIZER["clip"],
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), samples)
    # Trainer's own warm-up starts at rate 0, which loses a step.
    schedule = rates.Schedule.of(settings.OptimizerSettings(**OPTIMIZER), order.steps_per_epoch)
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, schedule.factor)
    result = trainer.train()
    model.save_pretrained(out / "model")
    (out / "result.json").write_text(json.dumps({"samples_per_second": result.metrics["train_samples_per_second"]}))


def command(who: str, train: Path, out: Path, seed: int) -> list[str]:
    if who == PEER:
        return [sys.executable, __file__, "--data", str(train), "--peer", str(out), "--seeds", str(seed)]
    config = {
        "task": "classify",
        "model": START,
        "data": {"train": str(train), "text": 0, "label": 1, "header": False, "quoting": False, "max_length": LENGTH},
        "class_weights": "balanced" if who == WEIGHTED else None,
        "train": {"seed": seed, "epochs": 1, "batch_size": BATCH},
        "optimizer": OPTIMIZER,
    }
    train.with_name("config.yaml").write_text(yaml.safe_dump(config))
    return [sys.executable, "-m", "samerun", "train", str(train.with_name("config.yaml")), "--out", str(out)]


def scores(folder: Path, rows: list[list[str]]) -> tuple[float, float]:
    """Accuracy and macro-F1, with nothing of samerun's."""
    import torch
    import transformers
    from sklearn import metrics

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts, gold = zip(*sorted(rows, key=lambda row: len(row[0])), strict=True)
    answers = []
    for start in range(0, len(texts), BATCH):
        batch = list(texts[start : start + BATCH])
        inputs = tokenizer(batch, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
        with torch.inference_mode():
            answers += [model.config.id2label[number] for number in model(**inputs).logits.argmax(1).tolist()]
    return metrics.accuracy_score(gold, answers), metrics.f1_score(gold, answers, average="macro")


def run(who: str, train: Path, valid: list[list[str]], seed: int) -> tuple[float, float, float]:
    out = train.with_name("out")
    if (done := subprocess.run(command(who, train, out, seed), capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    result = *scores(out / "model", valid), json.loads((out / "result.json").read_text())["samples_per_second"]
    shutil.rmtree(out)
    return result


def show(title: str, accuracy: float, f1: float, speed: float) -> None:
    print(f"{title}: accuracy {accuracy:.4f}, macro-F1 {f1:.4f}, {speed:.2f} samples/s", flush=True)


def compare(options: argparse.Namespace, train: Path) -> None:
    rows, valid = read(options.data / "train.tsv"), read(options.data / "dev.tsv")[: options.dev_rows]
    chosen = random.Random(0).sample(rows, options.rows)
    train.write_text("".join(f"{text}\t{label}\n" for text, label in chosen), "utf-8")
    gold = [label for _, label in valid]
    print(f"{len(chosen)} rows, one epoch; the commonest label scores {max(map(gold.count, gold)) / len(gold):.4f}")
    results: dict[str, list[tuple[float, float, float]]] = {PEER: [], OURS: []}
    for seed in options.seeds:
        write_start(train, seed)
        for who, earlier in results.items():
            earlier.append(run(who, train, valid, seed))
            show(f"{who}, seed {seed}", *earlier[-1])
    means = {who: [statistics.mean(column) for column in zip(*runs, strict=True)] for who, runs in results.items()}
    for who, mean in means.items():
        show(f"{who}, mean", *mean)
    gain, ratio = 100 * (means[OURS][0] - means[PEER][0]), means[OURS][2] / means[PEER][2]
    print(f"samerun against Trainer: {gain:+.2f} points of accuracy, at {ratio:.2f}x its speed", flush=True)
    if not options.no_weights:
        show(f"{WEIGHTED}, seed {seed}", *run(WEIGHTED, train, valid, seed))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="CSL's folder cls_ctg, with train.tsv and dev.tsv")
parser.add_argument("--rows", type=int, default=1280, help="how many training rows to draw")
parser.add_argument("--dev-rows", type=int, help="score only the first so many")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--no-weights", action="store_true", help="leave out the last seed's run with class weights")
parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
options = parser.parse_args()
if options.peer:
    train_peer(options.data, options.peer, options.seeds[0])
else:
    with tempfile.TemporaryDirectory() as scratch:
        compare(options, Path(scratch, "train.tsv"))
