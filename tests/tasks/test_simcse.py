import numpy as np
import pytest
import texts
import torch
from texts import one_thread  # noqa: F401

from samerun.errors import ConfigError, DataError
from samerun.tasks import simcse

SENTENCES = list(dict.fromkeys(row[0] for row in texts.scored_pairs(48)))
TRIPLES = list(zip(SENTENCES[:16], SENTENCES[16:32], SENTENCES[32:], strict=True))
SUPERVISED = ("data.train=triples.csv", "data.text=[a, b, c]")


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    project.write("train.txt", "\n".join(SENTENCES))
    project.write("triples.csv", texts.csv_text("abc", *TRIPLES[:-1], (*TRIPLES[-1][:2], "")))
    pairs = ((at, *row) for at, row in enumerate(texts.scored_pairs(20, 1)))
    project.write("scored.csv", texts.csv_text(("id", "a", "b", "y"), *pairs))
    data = {"train": "train.txt", "valid": "scored.csv", "text": 0, "max_length": 16}
    train = {"steps": 4, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(project, task="simcse", model="bert", pretrained=False, data=data, train=train)
    return project


@pytest.mark.parametrize("overrides", [("pooling=cls",), pytest.param(SUPERVISED, marks=pytest.mark.slow)])
def test_with_dropout_on_neither_the_number_of_processes_nor_a_stop_changes_a_bit(project, overrides):
    weights = texts.weights_three_ways(project, *overrides)
    texts.trainer(project, *overrides, "recompute=true").fit(project / "twice", procs=2)
    assert set(weights) == {texts.weights(project / "twice")}


def test_the_two_views_differ_by_dropout_alone(project):
    trainer = texts.trainer(project)
    model, batch = trainer.model(), trainer.collate([trainer.data[index] for index in range(4)])
    assert not torch.allclose(*trainer.loss.outputs(model.train(), batch)[:2], atol=1e-3)
    assert torch.allclose(*trainer.loss.outputs(model.eval(), batch)[:2], atol=1e-6)


@pytest.mark.parametrize("supervised", [False, True])
def test_the_gradients_are_those_of_the_undivided_batch(project, supervised):
    def loss(_, model):
        anchors = texts.mean_vectors(model, SENTENCES[:16] if supervised else SENTENCES)
        candidates = texts.mean_vectors(model, SENTENCES[16:-1] if supervised else SENTENCES)
        cosines = torch.cosine_similarity(anchors[:, None], candidates[None], dim=2)
        return torch.nn.functional.cross_entropy(cosines / 0.05, torch.arange(len(anchors)))

    ours, theirs = texts.step_and_undivided(project, loss, *SUPERVISED * supervised)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_copies_within_a_batch_are_no_negatives():
    def loss(*keys):
        same = torch.ones(2, 1)
        return simcse.contrastive_loss(simcse.Views(same, same, same[:1], *map(torch.tensor, keys)), 0.05).exp()

    assert loss([1, 2], [3, 4], [5]) == pytest.approx(3)
    assert loss([1, 1], [3, 4], [5]) == pytest.approx(2)
    assert loss([1, 2], [3, 3], [3]) == pytest.approx(1)
    assert loss([1, 2], [2, 1], [5]) == pytest.approx(2)


@pytest.mark.parametrize(
    ("overrides", "supervised", "samples"),
    [
        ((), False, 48),
        (("data.text=[a, b]", "data.label=y"), False, 48),
        (("data.text=[1, 2]", "data.label=3"), False, 48),
        (("data.valid_text=[a, b]", "data.valid_label=y"), False, 48),
        (("data.train=scored.csv", "data.text=[a, b]", "data.label=y"), False, 40),
        (("data.train=triples.csv", "data.text=[a, b]"), True, 16),
        ((*SUPERVISED, "supervised=false"), False, 47),
    ],
)
def test_the_columns_say_what_is_trained_and_scored_pairs_are_found(project, overrides, supervised, samples):
    trainer = texts.trainer(project, *overrides)
    assert (trainer.facts["supervised"], len(trainer.data)) == (supervised, samples)
    assert trainer.valid.values("label").tolist() == [row[2] for row in texts.scored_pairs(20, 1)]


def test_of_labelled_pairs_only_the_matches_are_positives(project, capsys):
    project.write("labelled.csv", texts.csv_text("aby", *((*row[:2], at % 2) for at, row in enumerate(TRIPLES))))
    settings = ("data.train=labelled.csv", "data.text=[a, b]", "data.label=y", "supervised=true")
    assert len(texts.trainer(project, *settings).data) == 8
    assert "dropped 8 rows: not a match" in capsys.readouterr().out
    with pytest.raises(DataError, match=r"scored.csv, line \d+: .*cosent"):
        texts.trainer(project, *settings, "data.train=scored.csv")


def test_without_scores_the_match_must_be_the_nearest(project):
    settings = ("data.valid=triples.csv", "optimizer.lr=1e-2", "train.steps=20", "train.micro_batch=16")
    result = texts.trainer(project, *SUPERVISED, *settings).fit(project / "out", procs=1)
    vectors = torch.nn.functional.normalize(texts.mean_vectors(result.model, SENTENCES[:-1]))
    right = (vectors[:16] @ vectors[16:].T).argmax(1) == torch.arange(16)
    assert result.metrics["accuracy"] == right.float().mean() > result.baseline["accuracy"]
    assert "16 of its 16 pairs" in result.warnings[0]


def test_sentence_transformers_gives_the_same_outputs_without_the_projection(project):
    from sentence_transformers import SentenceTransformer

    texts.trainer(project, "pooling=cls", "architecture.initializer_range=0.5").fit(project / "out", procs=1)
    peer = SentenceTransformer(str(project / "out" / "model"), device="cpu")
    embeddings = [row["embedding"] for row in texts.predict(project, "out", "train.txt")]
    np.testing.assert_allclose(embeddings, peer.encode(SENTENCES), atol=1e-5)
    assert list(texts.predict(project, "out", "scored.csv")[0]) == ["id", "a", "b", "y", "similarity"]


@pytest.mark.parametrize(
    ("override", "error", "words"),
    [
        ("supervised=true", ConfigError, "needs a second column"),
        ("train.batch_size=1", ConfigError, "are the negatives"),
        ("data.valid=train.txt", DataError, "no scored pairs"),
        ("data.valid_text=[a, b]", ConfigError, "valid_label"),
        ("architecture={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}", ConfigError, "no dropout"),
    ],
)
def test_bad_input_is_named(project, override, error, words):
    with pytest.raises(error, match=words):
        texts.trainer(project, override).model()
