import numpy as np
import pytest
import texts
import torch
from scipy.stats import spearmanr
from texts import one_thread  # noqa: F401

from samerun.errors import CheckpointError, ConfigError, DataError

ROWS = [(first, second, kept / 2) for first, second, kept in texts.scored_pairs(40)]
VALID = [(first, second, kept / 2) for first, second, kept in texts.scored_pairs(20, 1)]


def write(project, name, rows):
    project.write(name, texts.csv_text(("a", "b", "y"), *rows))


def with_labels(project, *cells):
    write(project, "train.csv", [(*row[:2], cell) for row, cell in zip(ROWS, cells, strict=False)])


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    write(project, "train.csv", ROWS)
    write(project, "valid.csv", VALID)
    data = {"train": "train.csv", "valid": "valid.csv", "text": ["a", "b"], "label": "y", "max_length": 16}
    train = {"steps": 4, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(project, task="pair", model="bert", pretrained=False, data=data, train=train)
    return project


@pytest.mark.parametrize("objective", ["classify", "cosent", pytest.param("cosine", marks=pytest.mark.slow)])
def test_neither_the_number_of_processes_nor_a_stop_changes_a_bit(project, objective):
    assert len(set(texts.weights_three_ways(project, f"objective={objective}"))) == 1


@pytest.mark.parametrize("objective", ["cosine", "cosent"])
def test_the_gradients_are_those_of_the_undivided_batch(project, objective):
    rows = [(first, second, 10 * score - 7) for first, second, score in ROWS[:14]]
    write(project, "train.csv", rows)

    def loss(_, model):
        first, second, scores = zip(*rows, strict=True)
        cosines = torch.cosine_similarity(texts.mean_vectors(model, first), texts.mean_vectors(model, second))
        if objective == "cosine":
            return ((cosines - (torch.tensor(scores) - min(scores)) / (max(scores) - min(scores))) ** 2).mean()
        ranked = [(low, high) for low in range(14) for high in range(14) if scores[low] < scores[high]]
        return torch.log(1 + sum(torch.exp(20 * (cosines[low] - cosines[high])) for low, high in ranked))

    torch.testing.assert_close(*texts.step_and_undivided(project, loss, f"objective={objective}"), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_sentence_transformers_gives_the_same_outputs(project, pooling):
    from sentence_transformers import SentenceTransformer

    settings = (f"pooling={pooling}", "data.max_length=9", "architecture.initializer_range=0.5")
    result = texts.trainer(project, *settings).fit(project / "out", procs=1)
    peer = SentenceTransformer(str(project / "out" / "model"), device="cpu")
    first, second, scores = map(list, zip(*VALID, strict=True))
    embeddings = [row["embedding"] for row in texts.predict(project, "out", "valid.csv", "b")]
    np.testing.assert_allclose(embeddings, peer.encode(second), atol=1e-5)
    cosines = peer.similarity_pairwise(peer.encode(first), peer.encode(second))
    rows = texts.predict(project, "out", "valid.csv")
    np.testing.assert_allclose([row["similarity"] for row in rows], cosines, atol=1e-5)
    np.testing.assert_allclose([row["predicted_score"] for row in rows], 2.5 * cosines.clamp(0), atol=1e-4)
    assert result.metrics["spearman"] == pytest.approx(spearmanr(cosines, scores).statistic, abs=0.02)
    assert texts.trainer(project, "model=out", "pretrained=true").facts["pooling"] == pooling


def test_training_beats_the_untuned_encoder(project):
    for name, rows in (("train.csv", texts.scored_pairs(300)), ("valid.csv", texts.scored_pairs(60, 1))):
        # Filler that says nothing about the score misleads the untuned encoder.
        write(project, name, [("the " * (at % 7) + a, b, kept / 2) for at, (a, b, kept) in enumerate(rows)])
    settings = ("train={steps: 40, eval_every: 0, micro_batch: 32}", "optimizer.lr=1e-2")
    result = texts.trainer(project, *settings).fit(project / "out", procs=1)
    assert result.metrics["spearman"] > result.baseline["spearman"] + 0.1
    assert result.warnings == ()


def test_two_labels_are_classified_and_stand_beside_the_commonest(project, capsys):
    rows = [(at, f'"{first}', second, int(score > 1)) for at, (first, second, score) in enumerate(ROWS)]
    rows += [(40, "NS", "好", 0), (41, "好", "NS", 0), (42, "好", "", 1)]
    project.write("paws.tsv", "".join("\t".join(map(str, row)) + "\n" for row in [("id", "a", "b", "y"), *rows]))
    result = texts.trainer(project, "data.train=paws.tsv", "data.valid=paws.tsv").fit(project / "out", procs=1)
    said = capsys.readouterr().out
    assert "dropped 2 rows: NS in place of a sentence (lines 42, 43)" in said
    assert "dropped 1 row: an empty sentence (line 44)" in said
    assert result.baseline["accuracy"] == np.bincount([row[3] for row in rows[:40]]).max() / 40
    assert any("overlaps the training data in 40 of its 40 pairs" in warning for warning in result.warnings)
    predicted = texts.predict(project, "out", "paws.tsv")
    assert result.metrics["accuracy"] == np.mean([row["prediction"] == row["y"] for row in predicted[:40]])
    assert (len(predicted), predicted[42]["prediction"]) == (43, None)


def test_a_pair_in_the_other_order_is_overlap(project):
    write(project, "valid.csv", [*VALID, (ROWS[0][1], ROWS[0][0], 1)])
    assert "in 1 of its 21 pairs" in texts.trainer(project).fit(project / "out", procs=1).warnings[0]


def test_scores_are_read_as_people_write_them(project, capsys):
    with_labels(project, '"3,5"', " 4 ", "", "NaN", "\u22121.5", "1e0")
    trainer = texts.trainer(project)
    assert trainer.data.values("label").tolist() == [3.5, 4, -1.5, 1]
    assert trainer.facts["score_range"] == (-1.5, 4)
    assert "dropped 2 rows: no score (lines 4, 5)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cells", "objective"), [(["0", "1.0", "1", "NA"], "classify"), (["是", "否"], "classify"), ([0, 0.5, 1], "cosine")]
)
def test_the_labels_choose_the_objective(project, cells, objective):
    with_labels(project, *cells)
    assert texts.trainer(project, "data.valid=null").facts["objective"] == objective


@pytest.mark.parametrize(
    ("cells", "override", "error", "words"),
    [
        ([0, 1, 2, "3.0"], "pooling=mean", ConfigError, "classes, or degrees"),
        ([0.5, 1, "high", 2], "pooling=mean", DataError, r"train.csv, line 4: the score 'high'"),
        (["yes", "no"], "objective=cosent", DataError, "line 2: .* objective: classify"),
        ([0.5, 1, 45], "data.score_range=[0, 5]", DataError, "line 4: the score 45 is outside"),
        ([2, "2.0"], "objective=cosine", DataError, "the same score"),
        ([0, 1], "pooling=mean", DataError, "valid.csv, line .* does not occur"),
        ([0, 1], "temperature=0.1", ConfigError, "no effect"),
        ([0, 1], "data.text=a", ConfigError, "two columns"),
        ([0, 1], "data.label=b", DataError, "would read the answer"),
    ],
)
def test_bad_input_is_named(project, cells, override, error, words):
    with_labels(project, *cells)
    with pytest.raises(error, match=words):
        texts.trainer(project, override)


def test_a_resume_notices_another_pooling(project):
    texts.trainer(project).fit(project / "out", procs=1)
    with pytest.raises(CheckpointError, match="pooling: was mean, is now max"):
        texts.trainer(project, "pooling=max").fit(project / "out", procs=1, resume=True)
