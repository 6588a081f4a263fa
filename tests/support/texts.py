"""A tiny BERT's folder and some Chinese text, for the tests of the tasks."""

import copy
import itertools
import json
import os
import random
import signal

import pytest
import torch
import transformers
import yaml

from samerun.api import predicting, training
from samerun.api.trainer import Trainer
from samerun.errors import Stopped

WORDS = ["酒店", "房间", "早餐", "服务", "干净", "方便", "位置", "价格", "很", "不", "好", "playing", "the"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL, *sorted(set("".join(WORDS[:-2]))), "play", "##ing", "the", "[", "]", "sep", "na", "null"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(WORDS[:-2], k=rng.randint(1, 12))) + " playing" for _ in range(count)]


def write_bert(folder):
    """A config and a vocabulary, without weights."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"model_type": "bert", "vocab_size": len(VOCABULARY), "max_position_embeddings": 64, **SIZES}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", "utf-8")


def write_config(project, **config):
    return project.write("config.yaml", yaml.safe_dump(config, allow_unicode=True))


def trainer(project, *overrides):
    """What `samerun train config.yaml` would train."""
    task, config = training.read_config(project / "config.yaml", overrides)
    return Trainer(**vars(task.prepare(config, print)))


def csv_text(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def scored_pairs(count, seed=0):
    """Two sentences, and how many of the first one's five words the second has kept."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words, kept = rng.sample(WORDS[:-2], 10), rng.randint(0, 5)
        rows.append(("".join(words[:5]), "".join(words[:kept] + words[5 + kept : rng.randint(6 + kept, 11)]), kept))
    return rows


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def weights_three_ways(project, *overrides, when_stopped=("data.valid=null",), stop_at_batch=9):
    """On one process, on three, and stopped by a signal in the third step and then resumed on two."""
    for procs in (1, 3):
        trainer(project, *overrides).fit(project / str(procs), procs=procs)
    stopped = trainer(project, *overrides, *when_stopped)
    collate, calls = stopped.collate, itertools.count()
    stopped.collate = lambda rows: (
        (next(calls) == stop_at_batch and os.kill(os.getpid(), signal.SIGTERM)) or collate(rows)
    )
    with pytest.raises(Stopped, match="and saved"):
        stopped.fit(project / "resumed", procs=1)
    trainer(project, *overrides).fit(project / "resumed", procs=2, resume=True)
    return [weights(project / name) for name in ("1", "3", "resumed")]


def step_and_undivided(project, undivided_loss, *overrides):
    """The gradients of one step on all rows over two processes, and those of `undivided_loss(trainer, model)`."""
    no_dropout = "architecture={hidden_dropout_prob: 1.0e-9, attention_probs_dropout_prob: 0, initializer_range: 0.3}"
    plain = ("optimizer={name: sgd, lr: 1, clip: null, warmup: 0}", "train={steps: 1, batch_size: 99, micro_batch: 3}")
    job = trainer(project, no_dropout, *plain, "data.valid=null", *overrides)
    torch.manual_seed(0)
    job.model = job.model()
    before = copy.deepcopy(job.model).eval()
    after = job.fit(project / "step", procs=2).model
    ours = [old.detach() - new.detach() for old, new in zip(before.parameters(), after.parameters(), strict=True)]
    return ours, list(
        torch.autograd.grad(undivided_loss(job, before), list(before.parameters()), materialize_grads=True)
    )


def mean_vectors(model, sentences):
    """One sentence at a time, so that neither padding nor packing takes part."""
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(VOCABULARY)})
    return torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in sentences])


def predict(project, folder, name, *text, overrides=()):
    predicting.predict(project / folder, project / name, project / "predicted.jsonl", text, overrides)
    return list(map(json.loads, (project / "predicted.jsonl").read_text("utf-8").splitlines()))


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On tiny tensors, threads spend their time waiting for each other, and many times over on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
