"""The kinds of fault that scripts/fuzz has found, and a short run of it."""

import json
import subprocess
import sys

import pytest
from projects import ROOT
from records import record

from samerun import api
from samerun.api import reporting, training
from samerun.errors import ConfigError, RecordError
from samerun.record import events, typed
from samerun.record.align import measures
from samerun.record.outline import ListedRun
from samerun.record.run import checksum
from samerun.report.result_file import SavedDiagnosis


def spoil(run, name, old, new, *, reseal=True):
    text = (run / name).read_text()
    assert old in text
    (run / name).write_text(text.replace(old, new))
    if reseal and name != "run.json":
        fields = json.loads((run / "run.json").read_text())
        fields["checksums"][name] = checksum(run / name)
        (run / "run.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run.json", '"python"', "3"),
        ("run.json", '"seconds": 1.0', '"seconds": "1"'),
        ("run.json", '"main": 2', '"other": 2'),
        ("run.json", '"main": 2', '"main": 1'),
        ("run.json", '"steps-main.jsonl"', f'"{"x" * 300}"'),
        ("events.jsonl", '{"torch":"2.0"}', '"text"'),
        ("events.jsonl", '"2.0"', "{}"),
        ("events.jsonl", '"2.0"', "[" * 5000),
        ("steps-main.jsonl", '"step":1', '"step":"1"'),
        ("steps-main.jsonl", '"step":1', f'"step":{2**64}'),
        ("steps-main.jsonl", '"value":2.0', f'"value":{10**400}'),
        ("steps-main.jsonl", '"loss":"2.0"', '"loss":null'),
        ("steps-main.jsonl", '"head.weight"', "7"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_value_in_a_record_is_named_and_never_identical(tmp_path, name, old, new):
    spoil(run := record(tmp_path / "run", [1.0, 2.0]), name, old, new)
    assert api.diff(run, run).verdict.value == "inconclusive"
    with pytest.raises(RecordError, match=str(run)):
        reporting.report([run], tmp_path / "page.html")


@pytest.mark.parametrize("name", ["steps-main.jsonl", "events.jsonl"])
def test_a_record_that_has_lost_a_checksum_is_refused(tmp_path, name):
    run = record(tmp_path / "run", [1.0, 2.0])
    fields = json.loads((run / "run.json").read_text())
    del fields["checksums"][name]
    (run / "run.json").write_text(json.dumps(fields))
    assert "does not describe the files beside it" in api.diff(run, run).summary


@pytest.mark.parametrize("error", ["1", None, 10**400], ids=["text", "null", "huge"])
def test_a_wrong_value_in_an_alignment_is_named(tmp_path, error):
    measure = {"stage": "forward", "what": "loss", "name": "", "step": 0, "error": error, "tolerance": 1.0, "scale": 1}
    fields = {"format": 1, "measures": [measure], "ref_losses": [], "port_losses": [], "pairs": {}}
    (tmp_path / measures.FILE).write_text(json.dumps(fields))
    with pytest.raises(RecordError, match=measures.FILE):
        reporting.report([tmp_path], tmp_path / "page.html")


def test_every_stored_class_can_be_read_by_its_annotations():
    for kind in (*events.Event.__args__, ListedRun, SavedDiagnosis):
        with pytest.raises(TypeError, match="is no dict"):
            typed.built(kind, [])


_DOUBLING = "a0: &a0 {x: 1}\n" + "".join(f"a{at + 1}: &a{at + 1} {{<<: [*a{at}, *a{at}]}}\n" for at in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"data: {{train: {'镐' * 200}}}", "data.train: .* cannot be read: File name too long"),
        ("data: {train: ~nobody-here/a.csv}", "there is no file"),
        (r'data: {train: "\udcff"}', "it is not UTF-8"),
        (r'data: {train: "\ud83d"}', "half of a character"),
        ("data: !!bool x", "does not fit its tag"),
        ("data: !!timestamp x", "line 3: failed to construct timestamp"),
        ("data: " + "[" * 100, "nested over 64 deep"),
        (_DOUBLING, "aliases expand|a0 is not a setting"),
    ],
    ids=lambda text: text[:20],
)
def test_an_odd_config_is_named(tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(f"task: tag\nmodel: lstm-crf\n{text}\n", "utf-8")
    with pytest.raises(ConfigError, match=words):
        training.read_config(tmp_path / "config.yaml", ())


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["checkpoints", "records", "tables", "labels", "configs"])
def test_a_short_run_of_the_fuzzer_finds_nothing(tmp_path, reader):
    fuzzer = ROOT / "scripts" / "fuzz"
    done = subprocess.run([sys.executable, fuzzer, reader, "--out", tmp_path, "--inputs", "150"], capture_output=True)
    assert (done.returncode, b" 150 inputs" in done.stdout) == (0, True), done.stdout + done.stderr
