import json
import os
import random
import shutil
import signal

import pytest
import texts
import torch
import transformers
from projects import ROOT
from trainings import saved

from samerun.api import training
from samerun.data import conll, schemes
from samerun.data.schemes import Entity, Scheme
from samerun.errors import CheckpointError, ConfigError, DataError, Stopped
from samerun.tasks import tag
from samerun.tasks.tag import scores, subwords

EXAMPLE = ROOT / "examples" / "tag.yaml"
KINDS = {"酒店": "PLACE", "房间": "PLACE", "早餐": "MEAL", "playing": "GAME"}
SMALL = "embedding_size: 8, hidden_size: 16, dropout: 0.05, token_dropout: 0.02"
MODELS = {
    "characters": (f"architecture={{{SMALL}}}", "data.split_words=true"),
    "words": (f"architecture={{{SMALL}, spelling_size: 8}}",),
    "stacked": (f"architecture={{{SMALL}, spelling_size: 0, form: stacked, candidate_activation: relu}}",),
    "encoder": ("model=bert", "pretrained=false", "data.max_length=8"),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))


def tagged(count, seed, scheme):
    rng, lines = random.Random(seed), []
    for _ in range(count):
        words = rng.choices(texts.WORDS, k=rng.randint(1, 7))
        found = [Entity(at, at + 1, KINDS[word]) for at, word in enumerate(words) if word in KINDS]
        lines += [*map("{} {}\n".format, words, scheme.write(found, len(words))), "\n"]
    return "".join(lines)


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    project.write("train.txt", tagged(48, 0, Scheme.BIOES))
    project.write("dev.txt", tagged(12, 1, Scheme.BIO))
    data, train = {"train": "train.txt", "valid": "dev.txt"}, {"steps": 5, "batch_size": 12, "micro_batch": 4}
    texts.write_config(project, task="tag", model="lstm-crf", data=data, train=train | {"eval_every": 0})
    return project


def trained(project, *overrides):
    return texts.trainer(project, *overrides).fit(project / "out", procs=1)


@each_model
def test_a_stopped_run_resumes_on_other_processes_to_the_same_bits(project, model):
    whole, cut = trained(project, *model), texts.trainer(project, *model)
    loss, calls = cut.loss, iter(range(100))

    def stopping(*arguments):
        if next(calls) == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(*arguments)

    cut.loss = stopping
    with pytest.raises(Stopped, match="after step 2"):
        cut.fit(project / "cut", procs=1)
    resumed = texts.trainer(project, *model).fit(project / "cut", procs=3, resume=True)
    assert (saved(project / "cut"), resumed.metrics) == (saved(project / "out"), whole.metrics)


@each_model
def test_it_learns_and_the_moved_folder_tags_as_the_run_scored(project, model):
    result = trained(project, *model, "train.steps=40", "train.micro_batch=12", "optimizer.lr=0.03")
    gold = conll.read(project / "dev.txt").sentences
    shutil.move(project / "out" / "model", project / "moved")
    shutil.rmtree(project / "bert")
    tagger = tag.load(project / "moved")
    gold = [sentence.in_characters() for sentence in gold] if tagger.tagging.characters else gold
    predicted = tagger.tag([sentence.tokens for sentence in gold], batch_size=5)
    assert scores.scores(scores.count([sentence.entities for sentence in gold], predicted)) == result.metrics
    assert result.metrics["f1"] > 0.9
    torch.testing.assert_close(tagger.model.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    assert [len(tags) for tags in tagger.tag([[], ["", "\u200b", "[SEP]", "新" * 50], ["好"] * 300])] == [0, 4, 300]


@each_model
def test_padding_changes_no_sentences_loss(project, model):
    trainer = texts.trainer(project, *model)
    torch.manual_seed(0)
    network, samples = trainer.model().eval(), trainer.data[:8]
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter != 0 if parameter.ndim > 1 else 1)
    alone = sum(trainer.loss(network, trainer.collate([sample])).total for sample in samples)
    torch.testing.assert_close(trainer.loss(network, trainer.collate(samples)).total, alone)
    with torch.autocast("cpu", torch.bfloat16):
        assert trainer.loss(network, trainer.collate(samples)).total.item() == pytest.approx(alone.item(), rel=0.05)


def test_even_random_emissions_give_only_legal_tags(project):
    trained(project, *MODELS["characters"], "train.steps=1")
    tagger = tag.load(project / "out")
    torch.manual_seed(0)
    tagger.model.emissions.register_forward_hook(lambda _module, _inputs, emissions: 9 * torch.randn_like(emissions))
    predicted = tagger.tag(texts.sentences(30))
    assert {each[0] for tags in predicted for each in tags} == set("BIESO")
    assert all(Scheme.BIOES.write(schemes.entities(tags), len(tags)) == tags for tags in predicted)


@pytest.mark.parametrize("room", [1, 2, 5, 16])
def test_every_piece_is_read_in_a_window_that_holds_it_with_context(room):
    for count in range(1, 60):
        starts, owners = subwords.windows(count, room)
        for piece, start in enumerate(starts[owners]):
            margin = room // 8
            assert 0 <= start <= max(piece - margin, 0)
            assert min(piece + margin, count - 1) < start + room <= max(count, room)


def test_each_word_is_read_at_its_first_piece_however_long_the_sentence(project):
    words = ["playing", "酒店", "\u200b", "[SEP]", "好" * 20, "the"] * 3
    project.write("train.txt", "".join(f"{word} B-X\n" for word in words) + "\n不 O\n")
    trainer = texts.trainer(project, *MODELS["encoder"])
    batch = trainer.collate(trainer.data[::-1])
    read = [[texts.VOCABULARY[piece] for piece in row] for row in batch["input_ids"].take(batch["positions"])]
    assert (read[0][0], read[1]) == ("不", ["play", "酒", "[UNK]", "[", "好", "the"] * 3)
    assert [texts.VOCABULARY[piece] for piece in batch["input_ids"][1]] == (
        ["[CLS]", "play", "##ing", "酒", "店", "[UNK]", "[", "[SEP]"]
    )


@pytest.mark.parametrize("kind", ["nezha", "roberta", "distilbert"])
def test_an_encoders_folder_loads_in_transformers_and_serves_as_the_next_model(project, kind):
    first = trained(project, *MODELS["encoder"], f"architecture.model_type={kind}", "train.steps=2")
    theirs = transformers.AutoModelForTokenClassification.from_pretrained(project / "out" / "model")
    assert tuple(theirs.config.id2label.values()) == Scheme.BIOES.all_tags(KINDS.values())
    again = texts.trainer(project, "model=out", "data.max_length=8").model()
    torch.testing.assert_close(again.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert again.crf.transitions.abs().max() > 1e-3


def test_an_entity_of_an_unseen_type_counts_as_missed(project, capsys):
    project.write("dev.txt", "酒店 B-PLACE\n好 B-NEW\n")
    assert texts.trainer(project).metrics.baseline == pytest.approx({"f1": 2 / 3, "precision": 1, "recall": 0.5})
    assert "no entity of the types ['NEW']" in capsys.readouterr().out


def test_the_defaults_follow_the_model(project):
    def config(*overrides):
        return training.read_config(project / "config.yaml", overrides)[1]

    (project / "lstm-crf").mkdir()
    assert (config().model, config().guard is not None, config("guard=false").guard) == ("lstm-crf", True, None)
    assert config().optimizer.lr > 1e-3 > config("model=bert").optimizer.lr
    assert (config().optimizer.weight_decay, config("optimizer.name=sgd").optimizer.weight_decay) == (0.1, None)
    assert texts.trainer(project).guard is not None


def test_a_resume_notices_a_renamed_type(project):
    trained(project, *MODELS["characters"], "train.steps=1")
    project.write("train.txt", (project / "train.txt").read_text("utf-8").replace("PLACE", "PLACES"))
    with pytest.raises(CheckpointError, match="tags: was"):
        texts.trainer(project, *MODELS["characters"], "train.steps=1").fit(project / "out", procs=1, resume=True)


def test_bad_folders_and_sentences_are_refused(project):
    trained(project, *MODELS["words"], "train.steps=1")
    with pytest.raises(DataError, match="list of its tokens"):
        tag.load(project / "out").tag(["the playing"])
    with pytest.raises(ConfigError, match="--init-from"):
        texts.trainer(project, "model=out")
    with pytest.raises(CheckpointError, match="not a model that samerun train has saved"):
        tag.load(project / "bert")
    (project / "out" / "model" / "model.safetensors").write_bytes(saved(project / "out")[:-9])
    with pytest.raises(CheckpointError, match="damaged"):
        tag.load(project / "out")
    project.write("out/model/tagger.json", '{"format": 3}')
    with pytest.raises(CheckpointError, match="format 3"):
        tag.load(project / "out")


@pytest.mark.parametrize(
    ("override", "error", "words"),
    [
        ("architecture.hiden_size=2", ConfigError, "Did you mean architecture.hidden_size"),
        ("architecture.cell_activation=relu", ConfigError, "set form: stacked"),
        ("architecture={form: stacked, layers: 1}", ConfigError, "one direction"),
        ("tokenizer=bert", ConfigError, "has no tokenizer"),
        ("model=BiLSTM_CRF", ConfigError, "Did you mean lstm-crf"),
        ("data.quoting=false", ConfigError, "quoting is for tables"),
        ("data.train=outside.txt", DataError, "every tag is O"),
    ],
)
def test_bad_input_is_named(project, override, error, words):
    project.write("outside.txt", "好 O\n")
    with pytest.raises(error, match=words):
        texts.trainer(project, override)


@pytest.mark.slow
def test_the_example_beats_its_baseline_with_the_same_bits_in_any_process(project):
    for procs in ("1", "2"):
        done = project.call("samerun", "train", str(EXAMPLE), "--out", procs, "--procs", procs)
        assert done.returncode == 0, done.stderr
    result = json.loads((project / "1" / "result.json").read_text())
    assert result["metrics"]["f1"] > result["baseline"]["f1"]
    assert saved(project / "1") == saved(project / "2")


@pytest.mark.parametrize("model", [MODELS["words"], MODELS["encoder"]], ids=["lstm", "encoder"])
def test_it_trains_in_fp16_and_validates_on_sentences_that_it_sets_aside(project, model):
    trainer = texts.trainer(project, *model, "data.valid=0.25", "train.precision=fp16", "train.steps=2")
    assert (len(trainer.data), len(trainer.valid)) == (36, 12)
    result = trainer.fit(project / "out", procs=1)
    assert ("f1" in result.metrics, result.guard) == (True, {})
