import json

import numpy as np
import pytest
import texts
import torch
import transformers
from trainings import saved, wait_for_step

from samerun.api.training import read_config
from samerun.errors import CheckpointError, ConfigError, DataError
from samerun.tasks import mlm, tokens
from samerun.tasks.masking import Masking


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    rows = zip(texts.sentences(50), texts.sentences(50, 1), strict=True)
    project.write("train.csv", "name,content\n" + "".join(f"{name},{content}\n" for name, content in rows))
    data = {"train": "train.csv", "valid": "train.csv", "text": ["name", "content"], "max_length": 24}
    train = {"steps": 6, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(project, task="mlm", model="bert", pretrained=False, data=data, train=train)
    return project


def pieces(sample):
    return [texts.VOCABULARY[number] for number in sample["ids"]]


@pytest.mark.slow
@pytest.mark.ci
def test_the_command_survives_a_kill_and_leaves_a_folder_that_transformers_loads(project):
    settings = ("architecture.model_type=nezha", "train.steps=60", "train.save_every=5", "optimizer.lr=5e-3")
    command = ("samerun", "train", "config.yaml", "--out", "out", *(f"--set={setting}" for setting in settings))
    process = project.start(*command, "--procs", "2")
    wait_for_step(process, project / "out", 5)
    process.kill()
    process.communicate()
    done = project.call(*command, "--procs", "1", "--resume")
    assert (done.returncode, "resuming after step" in done.stderr) == (0, True), done.stderr
    result = texts.trainer(project, *settings).fit(project / "whole", procs=1)
    assert saved(project / "out") == saved(project / "whole")

    written = json.loads((project / "out" / "result.json").read_text())
    assert written["metrics"] == result.metrics
    assert written["metrics"]["loss"] < written["baseline"]["loss"] - 0.3
    assert written["metrics"]["accuracy"] > written["baseline"]["accuracy"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(project / "out" / "model")
    inputs = transformers.AutoTokenizer.from_pretrained(project / "out" / "model")("酒店很好", return_tensors="pt")
    assert model.config.model_type == "nezha"
    assert torch.equal(model(**inputs).logits, result.model(**inputs).logits)
    again = project.call(*command)
    assert (again.returncode, "already holds a run" in again.stderr) == (2, True)


def test_whole_word_masking_gives_the_same_bits_on_any_number_of_processes(project):
    for procs in (1, 3):
        texts.trainer(project, "masking.whole_word=true").fit(project / str(procs), procs=procs)
    assert saved(project / "1") == saved(project / "3")


@pytest.mark.parametrize("kind", ["bert", "nezha", "roberta", "ernie", "albert", "electra", "distilbert"])
def test_the_gradients_match_the_models_own_loss(project, kind):
    trainer = texts.trainer(project, f"architecture.model_type={kind}")
    np.random.seed(0)
    model, batch = trainer.model().eval(), trainer.collate([trainer.data[index] for index in range(8)])
    widths = []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    total, count = mlm.loss(model, batch)
    ours = torch.autograd.grad(total / count, list(model.parameters()), materialize_grads=True)
    labels = torch.full_like(batch["input_ids"], -100).put(batch.pop("positions"), batch.pop("labels"))
    theirs = torch.autograd.grad(model(**batch, labels=labels).loss, list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    assert widths[0] == count


def test_masking_is_80_10_10_and_keeps_clear_of_special_tokens():
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(texts.VOCABULARY)})
    np.random.seed(0)
    before = np.random.randint(len(texts.VOCABULARY), size=(400, 200))
    after, ordinary = before.copy(), before >= len(texts.SPECIAL)
    positions, labels = Masking.of(tokenizer, 0.15).apply(after)
    shown = after.take(positions)
    assert len(positions) / ordinary.sum() == pytest.approx(0.15, abs=0.005)
    assert ordinary.take(positions).all()
    assert (labels == before.take(positions)).all()
    assert (np.delete(after, positions) == np.delete(before, positions)).all()
    assert ((shown == tokenizer.mask_token_id).mean(), (shown == labels).mean()) == pytest.approx((0.8, 0.1), abs=0.015)
    assert set(shown) & set(range(len(texts.SPECIAL))) == {tokenizer.mask_token_id}


def test_whole_words_are_masked_together(project):
    project.write("train.csv", "name,content\n酒店服务,早餐 playing\n")
    trainer = texts.trainer(project, "masking={whole_word: true, rate: 0.3}")
    assert "".join(pieces(trainer.data[0])) == "[CLS]酒店服务[SEP]早餐play##ing[SEP]"
    np.random.seed(0)
    chosen = [set(trainer.collate([trainer.data[0]])["positions"].tolist()) for _ in range(50)]
    for word in ({1, 2}, {3, 4}, {6, 7}, {8, 9}):
        assert {len(word & positions) for positions in chosen} == {0, 2}
    assert any(len({6, 8} & positions) == 1 for positions in chosen)


def test_a_step_with_nothing_masked_is_no_nan(project):
    with pytest.raises(DataError, match="No step had anything to learn from"):
        texts.trainer(project, "masking.rate=1e-9").fit(project / "never", procs=1)
    result = texts.trainer(project, "masking.rate=0.002").fit(project / "out", procs=2)
    assert all(parameter.isfinite().all() for parameter in result.model.parameters())
    assert any("of 6 steps were skipped, or had nothing" in warning for warning in result.warnings)


def test_texts_are_taken_as_they_are_and_the_longer_is_cut_first(project, capsys):
    project.write("train.csv", f"name,content\n{'好' * 40},酒店\nNA,null\n,房间\n , \n[SEP],\n")
    project.write("more.jsonl", '{"content": "很", "name": "不"}\n')
    data = texts.trainer(project, "data.max_length=9", "data.train=[train.csv, more.jsonl]").data
    assert [" ".join(pieces(data[index])) for index in range(len(data))] == [
        "[CLS] 好 好 好 好 [SEP] 酒 店 [SEP]",
        "[CLS] na [SEP] null [SEP]",
        "[CLS] [SEP] 房 间 [SEP]",
        "[CLS] [ sep ] [SEP] [SEP]",
        "[CLS] 不 [SEP] 很 [SEP]",
    ]
    assert data[1]["types"].tolist() == [0, 0, 0, 1, 1]
    assert "dropped 1 row" in capsys.readouterr().out


def test_tokens_are_cached_by_the_content_of_data_and_vocabulary(project, monkeypatch, token_cache):
    def tokenizes(*overrides):
        calls.clear()
        texts.trainer(project, *overrides)
        return bool(calls)

    calls, encode = [], tokens.encode
    monkeypatch.setattr(tokens, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    assert (tokenizes(), tokenizes(), tokenizes("data.max_length=10")) == (True, False, True)
    (project / "train.csv").rename(project / "moved.csv")
    moved = ("data.train=moved.csv", "data.valid=null")
    assert not tokenizes(*moved)
    project.write("moved.csv", (project / "moved.csv").read_text("utf-8").replace("好", "不"))
    assert tokenizes(*moved)
    project.write("bert/vocab.txt", "\n".join(texts.SPECIAL + texts.VOCABULARY[:4:-1]))
    assert tokenizes(*moved)
    for file in token_cache.rglob("ids.values"):
        file.write_bytes(file.read_bytes()[::-1])
    assert tokenizes(*moved)


def test_text_that_is_decoded_differently_is_tokenized_anew_and_stops_a_resume(project, monkeypatch):
    (project / "train.csv").write_bytes((project / "train.csv").read_text("utf-8").encode("gbk"))
    with monkeypatch.context() as other_detector:
        other_detector.setattr("chardet.detect", lambda *_, **__: {"encoding": "latin-1", "confidence": 1})
        texts.trainer(project).fit(project / "out", procs=1)
    with pytest.raises(CheckpointError, match="training data"):
        texts.trainer(project).fit(project / "out", procs=1, resume=True)


def test_a_resume_notices_one_changed_character(project):
    texts.trainer(project).fit(project / "out", procs=1)
    project.write("train.csv", (project / "train.csv").read_text("utf-8").replace("好", "不", 1))
    with pytest.raises(CheckpointError, match="training data"):
        texts.trainer(project).fit(project / "out", procs=1, resume=True)


def test_a_finished_run_serves_as_the_next_ones_model(project):
    first = texts.trainer(project).fit(project / "first", procs=1)
    second = texts.trainer(project, "model=first", "pretrained=true").fit(project / "second", procs=1)
    third = texts.trainer(project).fit(project / "third", procs=1, init_from=project / "first")
    assert second.baseline == third.baseline == first.metrics
    with pytest.raises(ConfigError, match="pretrained: false"):
        texts.trainer(project, "model=first", "pretrained=true", "architecture.hidden_size=8").model()


def test_a_bare_vocabulary_sets_the_models_size(project):
    project.write("small.txt", "\n".join(["好", *texts.SPECIAL]))
    config = texts.trainer(project, "tokenizer=small.txt").model().config
    assert (config.vocab_size, config.pad_token_id) == (6, 1)


@pytest.mark.parametrize(
    ("override", "error", "words"),
    [
        ("architecture.num_hiden_layers=2", ConfigError, "Did you mean num_hidden_layers"),
        ("architecture.model_type=gpt2", ConfigError, "no masked LM"),
        ("data.max_length=65", ConfigError, "at most 64"),
        ("architecture.vocab_size=5", ConfigError, "vocab_size is 5"),
        ("data.text=contnet", DataError, "content"),
        ("model=.", ConfigError, "config.json"),
        ("tokenizer=train.csv", ConfigError, r"lacks \[PAD\]"),
    ],
)
def test_bad_input_is_named(project, override, error, words):
    with pytest.raises(error, match=words):
        texts.trainer(project, override)


def test_a_pattern_may_start_at_home_and_an_idle_label_is_named(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    task, config = read_config(project / "config.yaml", ["data.train=~/tr*.csv", "data.label=name"])
    task.prepare(config, (said := []).append)
    assert config.data.train == (project / "train.csv",)
    assert any("data.label has no effect" in line for line in said)
