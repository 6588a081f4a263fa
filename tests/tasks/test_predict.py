import csv
import json
import shutil

import pandas
import pytest
import safetensors.torch
import texts
import transformers
from projects import ROOT, Project
from texts import one_thread  # noqa: F401
from typer.testing import CliRunner

from samerun import cli
from samerun.api import predicting, training
from samerun.errors import CheckpointError, ConfigError, DataError, SamerunError

TAGGED = "Ada B-PER\nsaw O\nNew B-LOC\nYork I-LOC\n. O\n\nwe O\nsaw O\nAda B-PER\n\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = Project(tmp_path_factory.mktemp("trained"))
    texts.write_bert(home / "bert")
    home.write(
        "train.csv", texts.csv_text(("review", "y"), *zip(texts.sentences(9), ["=up", "-1", "x"] * 3, strict=True))
    )
    home.write("tags.txt", TAGGED * 4)
    data, train = {"train": "train.csv", "text": "review", "label": "y", "max_length": 16}, {"steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMERUN_CACHE", str(home / "cache"))
        for task in ("classify", "mlm"):
            texts.write_config(home, task=task, model="bert", pretrained=False, data=data, train=train)
            texts.trainer(home, "architecture.initializer_range=0.5").fit(home / task, procs=1)
    texts.write_config(home, task="tag", model="lstm-crf", data={"train": "tags.txt"}, train={"steps": 25})
    texts.trainer(home, "optimizer.lr=0.02").fit(home / "tag", procs=1)
    return home.folder


@pytest.fixture
def project(project, trained):
    for task in ("classify", "mlm", "tag"):
        shutil.copytree(trained / task / "model", project / task / "model")
    project.write("new.csv", "id,review\n1,酒店很好\n2,\n\n,\n4,房间\n")
    return project


def test_the_command_writes_csv_in_which_no_text_is_a_formula(project, monkeypatch):
    cells = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "-1.5", "a;=1\n好"]
    with (project / "in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("=name", "review"), *((cell, "房间很干净") for cell in cells)])
    monkeypatch.chdir(project.folder)
    for out, status in (("in.csv", 2), ("sub/out.csv", 0)):
        assert CliRunner().invoke(cli.app, ["predict", "classify/model", "in.csv", "--out", out]).exit_code == status
    with (project / "sub" / "out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == [
        "'=name",
        "review",
        "prediction",
        "probability",
        *(f"probabilities.{y}" for y in ("-1", "=up", "x")),
    ]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in cells[:-2]] + cells[-2:]
    assert sum(map(float, rows[0][4:])) == pytest.approx(1)


def test_rows_keep_their_order_across_chunks(project, monkeypatch):
    sentences = texts.sentences(30, 5)
    project.write("new.csv", texts.csv_text(("review", "n"), *zip(sentences, range(30), strict=True)))
    monkeypatch.setattr(predicting, "_ROWS_AT_ONCE", 7)
    rows = texts.predict(project, "classify", "new.csv")
    assert [(row["review"], int(row["n"])) for row in rows] == list(zip(sentences, range(30), strict=True))
    theirs = transformers.pipeline("text-classification", str(project / "classify" / "model"))(
        sentences, truncation=True
    )
    assert [row["probability"] for row in rows] == pytest.approx([each["score"] for each in theirs], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.csv", "id,review\n1,酒店很好\n2,\n\n,\n4,房间\n"),
        ("new.csv", 'review\n酒店很好\n""\n\n房间\n'),
        ("new.txt", "酒店很好\n\n \n房间\n"),
        ("new.jsonl", '{"review": "酒店很好"}\n{"review": ""}\n\n{}\n{"review": "房间"}\n\n'),
        ("new.json", '[{"review": "酒店很好"}, {"review": ""}, {"review": null}, {"review": "房间"}]'),
    ],
)
def test_a_row_without_text_keeps_its_place(project, capsys, name, content):
    project.write(name, content)
    rows = texts.predict(project, "classify", name)
    assert [row["prediction"] is None for row in rows] == [False, True, True, False]
    assert "left 2 without a prediction: no text" in capsys.readouterr().err


def test_an_empty_row_of_a_workbook_or_parquet_file_keeps_its_place(project):
    frame = pandas.DataFrame({"review": ["酒店", None, "房间"]})
    frame.to_parquet(project / "new.parquet")
    frame.to_excel(project / "new.xlsx", index=False)
    for name in ("new.parquet", "new.xlsx"):
        assert [row["prediction"] is None for row in texts.predict(project, "classify", name)] == [False, True, False]


def test_json_values_and_late_keys_are_kept_and_no_column_is_overwritten(project):
    given = [{"id": n, "body": "好", "prediction": [n, {"a": None}]} for n in range(250)] + [
        {"body": "不", "late": 0.5}
    ]
    project.write("new.jsonl", "\n".join(map(json.dumps, given)))
    rows = texts.predict(project, "classify", "new.jsonl", "body")
    assert all(row.items() >= theirs.items() and row["prediction_2"] for row, theirs in zip(rows, given, strict=True))
    predicting.predict(project / "classify", project / "new.jsonl", project / "out.csv", ["body"])
    assert list(csv.DictReader((project / "out.csv").read_text("utf-8").splitlines()))[-1]["late"] == "0.5"


def test_columns_by_number_and_settings_for_reading(project):
    (project / "new.csv").write_bytes("7|酒店\n8|房間\n".encode("big5"))
    rows = texts.predict(project, "classify", "new.csv", "1", overrides=["data.encoding=big5", "data.header=false"])
    assert [(row["column_0"], row["column_1"]) for row in rows] == [("7", "酒店"), ("8", "房間")]


def test_masks_are_filled_as_the_pipeline_fills_them_even_in_a_long_text(project):
    near = "酒店很好房间干[MASK]早餐服务方便"
    project.write("new.txt", f"酒[MASK]很[MASK]\n酒店\n{'不' * 80}{near}{'不' * 80}\n")
    short, none, long = texts.predict(project, "mlm", "new.txt")
    pipeline = transformers.pipeline("fill-mask", str(project / "mlm" / "model"), top_k=len(texts.VOCABULARY))
    expected = [*pipeline(short["text"]), pipeline(near)]
    for ours, theirs in zip(short["candidates"] + long["candidates"], expected, strict=True):
        best = {each["token_str"]: each["score"] for each in theirs if each["token_str"] not in texts.SPECIAL}
        assert {each["token"]: each["probability"] for each in ours} == pytest.approx(dict([*best.items()][:5]), 1e-4)
    assert short["filled"] == "酒{}很{}".format(*(mask[0]["token"].removeprefix("##") for mask in short["candidates"]))
    assert none["filled"] is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", "Ada saw New York.\nwe saw Ada\n"),
        ("new.txt", TAGGED),
        ("new.txt", "Ada\nsaw\nNew\nYork\n.\n\nwe\nsaw\nAda\n"),
        (
            "new.iob2",
            "# text = x\n1\tAda\tO\n2\tsaw\tO\n3\tNew\tO\n4\tYork\tO\n5\t.\tO\n\n1\twe\tO\n2\tsaw\tO\n3\tAda\tO\n",
        ),
        ("new.jsonl", '{"tokens": ["Ada", "saw", "New", "York", "."]}\n{"tokens": ["we", "saw", "Ada"]}\n'),
        ("new.csv", "id,text\n1,Ada saw New York .\n2,we saw Ada\n"),
    ],
)
def test_a_tagger_reads_sentences_in_every_layout(project, name, content):
    project.write(name, content)
    first, second = texts.predict(project, "tag", name)
    assert (first["tags"], second["tags"]) == (["B-PER", "O", "B-LOC", "I-LOC", "O"], ["O", "O", "B-PER"])
    assert first["entities"][1] == {"text": "New York", "type": "LOC", "start": 8, "end": 16}


def test_a_fault_late_in_the_input_leaves_the_earlier_output(project):
    texts.predict(project, "classify", "new.csv")
    project.write("new.csv", "id,review\n" + "1,好\n" * 600 + "1,好,好\n")
    before = project.files()
    with pytest.raises(DataError, match="line 602"):
        texts.predict(project, "classify", "new.csv")
    assert project.files() == before


@pytest.mark.parametrize(
    ("folder", "out", "text", "error", "words"),
    [
        ("classify", "new.csv", [], SamerunError, "is the input"),
        ("classify", "link.csv", [], SamerunError, "is the input"),
        ("classify", "out.xlsx", [], SamerunError, "ends in .jsonl or .csv"),
        ("classify", "out.csv", ["reviw"], DataError, "Did you mean 'review'"),
        ("tag", "out.csv", [], DataError, "use --text"),
        ("tag", "out.csv", ["id", "review"], ConfigError, "at most 1"),
        ("mlm", "out.csv", [], DataError, r"No row can be predicted: no \[MASK\]"),
        (".", "out.csv", [], CheckpointError, "holds no samerun.json"),
        ("stopped", "out.csv", [], CheckpointError, "has not finished"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(project, folder, out, text, error, words):
    (project / "link.csv").symlink_to("new.csv")
    (project / "stopped" / "checkpoints").mkdir(parents=True)
    before = project.files()
    with pytest.raises(error, match=words):
        predicting.predict(project / folder, project / "new.csv", project / out, text)
    assert project.files() == before


def test_a_damaged_or_newer_folder_is_refused(project):
    file = project / "classify" / "model" / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    for damage, words in [
        (lambda: safetensors.torch.save_file({n: w / 0 for n, w in weights.items()}, file), "not finite"),
        (
            lambda: safetensors.torch.save_file({n: w for n, w in weights.items() if "bert" in n}, file),
            "lack classifier",
        ),
        (lambda: file.write_bytes(b"x"), "damaged"),
        (lambda: file.with_name("samerun.json").write_text('{"format": 3}'), "Upgrade"),
    ]:
        damage()
        with pytest.raises(CheckpointError, match=words):
            texts.predict(project, "classify", "new.csv")


@pytest.mark.parametrize("name", ["mlm", "pair", "simcse", "classify"])
def test_the_examples_are_valid(project, name):
    texts.write_bert(project / "bert")
    tiny = [f"model={project / 'bert'}", "pretrained=false", "architecture=null"]
    task, config = training.read_config(ROOT / "examples" / f"{name}.yaml", tiny)
    said = []
    job = task.prepare(config, said.append)
    assert len(job.data) > len(job.valid) > 0
    assert not any("dropped" in line for line in said)
