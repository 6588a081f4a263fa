"""Masked-LM gradients, speed and validation loss, beside Hugging Face Trainer."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hotel_reviews

GROUP = 50
"""Trainer groups by length within so many batches, longest first, so fewer steps would not be typical of it."""
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def peer(folder: Path, size: str, steps: int, sampling: str = "random", *save: str, **variables: str) -> float:
    script = [sys.executable, str(Path(__file__).with_name("masked_lm_peer.py"))]
    command = [*script, str(folder), size, str(steps), sampling, *save]
    done = subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | variables)
    return float(done.stdout.split()[-1])


def ours(folder: Path, size: str, steps: int, model_type: str = "bert") -> float:
    config = hotel_reviews.write_config(folder, size, steps, model_type)
    return hotel_reviews.train(config, folder / f"{model_type}-{size}-{steps}")["samples_per_second"]


def speed(folder: Path) -> None:
    for size, steps, peer_steps in (("2x128", 2 * GROUP, 20), ("6x384", 16, 8)):
        bert, nezha = ours(folder, size, steps), ours(folder, size, steps, "nezha")
        print(f"{size}: samerun {bert:.1f} samples/s with BERT, {nezha:.1f} with NeZha", flush=True)
        peers = {"Trainer": peer(folder, size, peer_steps)}
        peers["Trainer, malloc tuned"] = peer(folder, size, peer_steps, **KEEP_MEMORY)
        if size == "2x128":
            peers["Trainer, grouped by length"] = peer(folder, size, GROUP, "group_by_length")
            peers["Trainer, with both"] = peer(folder, size, GROUP, "group_by_length", **KEEP_MEMORY)
        for name, theirs in peers.items():
            print(f"  {name}: {theirs:.1f} samples/s; samerun is {bert / theirs:.2f}x", flush=True)


def validation_loss(model_folder: Path, valid: Path) -> float:
    """With nothing of samerun's: transformers' own collator and loss, and the same masks for every model."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(hotel_reviews.VOCABULARY)
    model = transformers.AutoModelForMaskedLM.from_pretrained(model_folder)
    with valid.open(encoding="utf-8", newline="") as file:
        rows = [tokenizer(row["review"], truncation=True, max_length=128) for row in csv.DictReader(file)]
    collator, total, count = transformers.DataCollatorForLanguageModeling(tokenizer), 0.0, 0
    torch.manual_seed(0)
    for start in range(0, len(rows), 8):
        batch = collator(rows[start : start + 8])
        masked = int((batch["labels"] >= 0).sum())
        with torch.no_grad():
            total, count = total + model(**batch).loss.item() * masked, count + masked
    return total / count


def quality(folder: Path, steps: int = 228) -> None:
    """After one epoch."""
    ours(folder, "2x128", steps)
    peer(folder, "2x128", steps, "random", str(folder / "theirs"), **KEEP_MEMORY)
    models = folder / f"bert-2x128-{steps}" / "model", folder / "theirs"
    mine, theirs = (validation_loss(model, folder / "valid.csv") for model in models)
    print(f"validation loss after {steps} steps: samerun {mine:.4f}, Trainer {theirs:.4f}: {mine / theirs - 1:+.2%}")


def gradients(folder: Path) -> None:
    """One step's, with dropout off, against transformers' own loss on the undivided batch with the same masks."""
    import torch
    import transformers
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from samerun import Trainer
    from samerun.api.training import read_config

    no_dropout = [f"architecture.{name}_dropout_prob=0.0" for name in ("hidden", "attention_probs")]
    task, config = read_config(hotel_reviews.write_config(folder, "2x128", 1), [*no_dropout, "optimizer.clip=0"])
    job = task.prepare(config, lambda _: None)
    model, collate, batches, mine = job.model(), job.collate, [], []
    model.save_pretrained(folder / "initial")
    job.model, job.collate = model, lambda samples: batches.append(collate(samples)) or batches[-1]
    with register_optimizer_step_pre_hook(
        lambda *_: mine.extend(parameter.grad.clone() for parameter in model.parameters())
    ):
        Trainer(**vars(job)).fit(folder / "one-step", procs=1)
    for batch in batches:
        batch["labels"] = torch.full_like(batch["input_ids"], -100).put(batch.pop("positions"), batch["labels"])
    whole = {
        name: torch.nn.utils.rnn.pad_sequence([row for batch in batches for row in batch[name]], True, filler)
        for name, filler in (("input_ids", 0), ("attention_mask", 0), ("labels", -100))
    }
    reference = transformers.AutoModelForMaskedLM.from_pretrained(folder / "initial")
    theirs = torch.autograd.grad(reference(**whole).loss, list(reference.parameters()))
    mine, theirs = (torch.cat([gradient.flatten() for gradient in each]) for each in (mine, theirs))
    worst = (mine - theirs).abs().max()
    print(f"gradients differ by at most {worst:.1e}, which is {worst / theirs.abs().max():.1e} of the largest")


parser = hotel_reviews.parser(__doc__)
parser.add_argument("--only", choices=["speed", "loss", "gradients"])
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    hotel_reviews.split(arguments.data, Path(scratch))
    for name, measure in (("gradients", gradients), ("speed", speed), ("loss", quality)):
        if arguments.only in (None, name):
            measure(Path(scratch))
