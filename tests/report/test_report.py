"""What the page holds. The records here are written by hand, so that no framework has to start."""

import json
import math
import os
import re

import pytest
from records import MARKUP, Page, checked, draw, from_step_3, record

from samerun.api import diagnosing, reporting
from samerun.diagnose import verdicts
from samerun.findings import Diagnosis, Finding, Kind, Stage, Verdict
from samerun.record.align.measures import Alignment, Measure, save
from samerun.record.events import Saved
from samerun.record.outline import RunRole
from samerun.record.run import Ending, Run
from samerun.record.watch import Fault, GuardActed, Symptom
from samerun.report import result_file
from samerun.report.page import rendering


def test_a_check_opens_with_its_verdict_and_can_be_redrawn(tmp_path, capsys):
    diagnosis = checked(tmp_path / "check")
    diagnosing.conclude(lambda: diagnosis, None)
    assert f"page: {tmp_path}/check/report.html" in capsys.readouterr().out
    assert result_file.load(tmp_path / "check").diagnosis == diagnosis
    page = draw(tmp_path / "check")
    assert page.html == (tmp_path / "check/report.html").read_text("utf-8")
    order = ["diverged at step 3", "clock: words, backward", "words:12", "Loss", "first difference, step 3", "spreads"]
    assert sorted(order, key=page.text.index) == order
    assert page.spread["head.weight"] == ["same"] * 3 + ["gradients"]
    assert "777" not in page.text, "a pinned experiment is not one of the user's runs"


def test_users_text_stays_text(tmp_path):
    text = f"{MARKUP}\x1b[2J\u202e\udcff"
    folder = tmp_path / "<b>&"
    result = diagnosing.conclude(lambda: checked(folder, text), None)
    others = [record(tmp_path / f"<i onclick=c>{n}", [1.0, n], environment={"a": MARKUP * n}) for n in (1, 2, 3)]
    for page in (draw(folder, *others), Page(result._repr_html_())):
        assert page.text.count(MARKUP + r"\x1b[2J\u202e\udcff") >= 13
        assert not {"script", "img", "iframe", "object"} & {name for name, _ in page.tags}
        attributes = [pair for _, attributes in page.tags for pair in attributes.items()]
        assert not [name for name, _ in attributes if name.startswith("on") or name == "src"]
        assert all(value.startswith(("#", "data:")) for name, value in attributes if name == "href")
        assert not re.search(r"url\(|@import|\x1b|\u202e", page.html)


def test_code_in_a_message_is_shown_as_code_and_stays_text():
    html = str(rendering._with_code("call `f(a < b, '<i>')` at once, and not `"))
    assert [name for name, _ in Page(html).tags] == ["code", "i", "i"]
    assert Page(html).text == "call `f(a < b, '<i>')` at once, and not `"


def test_neither_secrets_nor_output_are_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_<very>secret")
    run = Run.load(record(tmp_path / "c/run-1", [1.0], command=["t.py", "--password", "hunter2"], environment={
        "hub_token": "abcdefgh", "data": "s3://me:letmein@bucket", "note": "x " * 2497 + "hf_<very>secret",
    }))  # fmt: skip
    output = verdicts.last_output(Run(run.folder, run.manifest, "patient 17\nValueError"))
    fields = {"notes": ("it read hf_<very>secret",), "folder": str(tmp_path / "c")}
    diagnosing.conclude(lambda: Diagnosis(Verdict.INCONCLUSIVE, f"inconclusive: it failed.{output}", **fields), None)
    assert "patient 17" in capsys.readouterr().out
    for name in ("report.html", "diagnosis.json"):
        text = (tmp_path / "c" / name).read_text("utf-8")
        assert "it failed" in text and "it read ***" in text
        assert not [secret for secret in ("hf_", "hunter2", "abcdefgh", "letmein", "patient") if secret in text]


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ZeroDivisionError(), KeyboardInterrupt()])
def test_a_page_that_fails_changes_no_verdict(tmp_path, monkeypatch, capsys, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(rendering, "render", fail)
    result = diagnosing.conclude(lambda: checked(tmp_path / "check"), tmp_path / "result.json")
    assert (result.verdict, result.exit_status) == (Verdict.DIVERGED, 1)
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "diverged"
    said = capsys.readouterr()
    assert "the page was not written" in said.err and "page:" not in said.out
    assert result_file.load(tmp_path / "check").diagnosis.verdict is Verdict.DIVERGED


def test_a_folder_without_a_result_shows_a_fault_but_never_a_pass(tmp_path):
    checked(tmp_path / "differs")
    for name in ("run-1", "run-2"):
        record(tmp_path / "agrees" / name, [1.0, 2.0], role=RunRole.CHECKED)
    assert "diverged at step 3: the loss is identical, the gradients are not" in draw(tmp_path / "differs").text
    text = draw(tmp_path / "agrees").text
    assert "inconclusive" in text and "keeps no result" in text and "identical" not in text


def test_a_result_is_shown_without_its_damaged_records(tmp_path):
    result_file.save(checked(tmp_path / "check"), tmp_path / "check")
    (tmp_path / "check/run-2/steps-main.jsonl").write_text("")
    text = draw(tmp_path / "check").text
    assert "words:12" in text and "No curves are shown" in text and "cut short" in text


def test_two_runs_show_where_and_how_they_part(tmp_path):
    first = record(tmp_path / "a/run", [1.0] * 300, streams=["main", "rank1"])
    losses, settings = [1.0] * 5 + [1.0000001] * 295, {"environment": {"torch": "2.1"}, "streams": ["main", "rank1"]}
    page = draw(first, record(tmp_path / "b/run", losses, changed=from_step_3, **settings))
    assert "diverged at step 3 in rank1" in page.text and "Of rank1, one of 2 processes" in page.text
    assert page.spread["head.weight"][:6] == ["same"] * 3 + ["gradients", "both", "both"]
    assert page.spread["编码器.bias"][:6] == ["same"] * 5 + ["both"]
    assert page.spread["the loss"][:6] == ["same"] * 5 + ["value"]
    assert set(page.spread["the batch"]) == {"same"} and "to 299" in page.text
    assert "torch2.02.1" in page.text and "Distance in loss from the first run (a/run)" in page.text
    assert "1<mark>.0000001</mark>" in page.html


def test_several_runs_are_identical_only_if_all_are(tmp_path):
    same = [record(tmp_path / name, [1.0, 2.0]) for name in "abc"]
    assert "identical: 3 runs agree" in draw(*same).text
    assert "inconclusive: 1 of the 3" in draw(*same, record(tmp_path / "d", [1.0], ending=Ending.FAILED)).text
    assert "diverged at step 1: 1 of the 3" in draw(*same, record(tmp_path / "e", [1.0, 3.0])).text
    assert "inconclusive" in draw(*(record(tmp_path / name, [math.nan] * 3) for name in "fg")).text


@pytest.mark.parametrize("pattern", ["encoder.layer.{}.attention.{}", "layers.{}{}"])
def test_a_large_model_is_shown_by_layer(tmp_path, pattern):
    names = [pattern.format(layer, part) for layer in range(20) for part in "qkvo"]
    first = record(tmp_path / "a", [1.0], names=names)
    rows = draw(first, record(tmp_path / "b", [1.0], names=names, changed=lambda *of: of[2] == names[29])).spread
    (differing,) = (name for name, cells in rows.items() if cells == ["both"])
    assert 20 <= len(rows) <= 50 and re.search(r"\.7", differing)


def test_a_resumed_run_is_drawn_from_its_checkpoint(tmp_path):
    losses, saved = [float(step) for step in range(10)], [Saved("last.pt", 3, None)]
    record(tmp_path / "c/run-1", losses, role=RunRole.UNBROKEN, events=saved)
    record(tmp_path / "c/run-2", losses[:3], events=saved, ending=Ending.STOPPED)
    options = {"start": 3, "command": ["python", "train.py", "--resume"], "changed": lambda step, *_: step > 5}
    record(tmp_path / "c/run-3", losses[3:], role=RunRole.RESUMED, **options)
    page = draw(tmp_path / "c")
    assert all(words in page.text for words in ("resumed at step 3", "difference, step 6", "train.py --resume"))
    assert page.spread["head.weight"] == ["same"] * 3 + ["both"] * 4


def test_a_watch_shows_its_norms_and_what_is_not_finite(tmp_path):
    losses, norms = [1.0, 2.0, 3.0, math.inf, math.nan, math.nan, -math.inf], [1.0, 1e9, math.inf, *[None] * 4]
    fault = Fault("main", Symptom.GRADIENTS, 2, 2, 2, ["head.weight"], None, has_nan=False)
    record(tmp_path / "w/run-1", losses, role=RunRole.WATCHED, norms=norms, events=[fault])
    text = draw(tmp_path / "w").text
    expected = ["non-finite at step 2", "first fault, step 2", "Gradient norm", "Weight norm", "logarithmic"]
    expected += ["NaN at steps 4, 5", "+inf at step 3", "-inf at step 6", "+inf at step 2"]
    assert [words for words in expected if words not in text] == []


def test_a_norm_that_the_probe_left_out_is_taken_from_the_fault(tmp_path):
    fault = Fault("main", Symptom.GRADIENTS, 2, 2, 2, ["head.weight"], None)
    record(tmp_path / "w/run-1", [1.0] * 3, role=RunRole.WATCHED, norms=[1.0, 2.0, None], events=[fault])
    assert "NaN at step 2" in draw(tmp_path / "w").text


def test_an_align_whose_port_crashed_shows_both_commands(tmp_path):
    for number, side in enumerate(("ref", "twin", "port"), 1):
        role, settings = {"ref": RunRole.REFERENCE, "port": RunRole.PORT}.get(side), {"numpy": side}
        record(tmp_path / f"a/run-{number}", [], role=role, command=["python", f"{side}.py"], environment=settings)
    text = draw(tmp_path / "a").text
    assert all(words in text for words in ("samerun align", "inconclusive", "ref.py", "port.py", "numpyrefport"))
    assert "twin" not in text


def test_source_lines_are_kept_as_they_ran_and_without_secrets(tmp_path):
    script = tmp_path / "训练.py"
    script.write_bytes('# coding: gbk\nlogin(token="abcdefgh")\nrows.sort(key=len)  # 排序\n\nfit()\n'.encode("gbk"))
    finding = Finding(Kind.CLOCK, "m", "f", file=str(script), line=3, code="rows.sort(key=len)  # 排序")
    diagnosing.leave_page(Diagnosis(Verdict.DIVERGED, "diverged", findings=(finding,), folder=str(tmp_path)))
    script.write_text("edited()\n" * 5)
    reporting.report([tmp_path], tmp_path / "page.html")
    text = Page((tmp_path / "page.html").read_text("utf-8")).text
    assert '2login(token="***")' in text and "3rows.sort(key=len)  # 排序" in text and "5fit()" in text
    assert "edited" not in text and "abcdefgh" not in text + (tmp_path / result_file.FILE).read_text("utf-8")


def test_a_run_shows_what_the_guard_did(tmp_path):
    acts = [GuardActed("main", 1, "skip", ""), GuardActed("main", 2, "clip", ""), GuardActed("main", 3, "clip", "")]
    text = draw(record(tmp_path / "guarded", [1.0, math.nan, 9.0, 8.0], events=acts)).text
    assert "recorded: 4 steps" in text and "skip at step 1" in text and "clip at steps 2, 3" in text
    assert "non-finite at step 1" in draw(record(tmp_path / "plain", [1.0, math.nan, 9.0])).text


def test_an_align_shows_each_error_against_its_tolerance(tmp_path):
    errors = [0.0, *[1e-7] * 400, 0.25, *[0.5] * 400, math.inf, math.nan]
    measures = [Measure(Stage.FORWARD, "output", f"层{at}.", 0, e, 1e-5, 1.0) for at, e in enumerate(errors)]
    (tmp_path / "a").mkdir()
    save(Alignment(tuple(measures), (1.0, None, 2.0), (1.5, math.nan), {}), tmp_path / "a")
    sides = {"file": "port.py", "line": 3, "code": "gelu(x)", "ref_file": "ref.py", "ref_line": 9, "ref_code": MARKUP}
    findings = (Finding(Kind.PORT_MISMATCH, "differs", "mend", **sides),)
    result_file.save(Diagnosis(Verdict.DIVERGED, "diverged", first_step=0, findings=findings), tmp_path / "a")
    page = draw(tmp_path / "a")
    assert all(words in page.text for words in ("port.py:3", "ref.py:9", MARKUP, "NaN at step 1", "Of 804 rows"))
    assert re.search(r'<tr class="marked"><td[^>]*>层401\.', page.html)
    assert "层400.output" in page.text and "层802.output" in page.text and "层803.output" in page.text


@pytest.mark.parametrize("error", [1e-7, 0.5])
def test_an_align_stresses_no_loss_or_rate_that_is_within_tolerance(tmp_path, error):
    measures = [Measure(Stage.UPDATE, what, f"my {what}", 0, error, 1e-5, 1.0) for what in ("loss", "rate")]
    (tmp_path / "a").mkdir()
    save(Alignment(tuple(measures), (1.0,), (1.0 + error,), {}), tmp_path / "a")
    result_file.save(Diagnosis(Verdict.DIVERGED, "diverged", first_step=0), tmp_path / "a")
    page = draw(tmp_path / "a")
    assert "my loss" in page.text and ("my rate" in page.text) == ("<mark>" in page.html) == (error > 1e-5)


def test_a_result_shows_itself_in_a_notebook(tmp_path):
    result = diagnosing.conclude(lambda: checked(tmp_path / "check"), None)
    assert isinstance(result, Diagnosis)
    html = result._repr_html_()
    assert "words:12" in html and "first difference" in html and "<html" not in html
    selectors = re.findall(r"^\s*([^@\s/][^{}\n;]*)\{", re.search("<style>(.*)</style>", html, re.S)[1], re.M)
    assert len(selectors) > 50 and all(each.startswith(".samerun") for each in selectors)
    os.rename(tmp_path / "check", tmp_path / "moved")
    assert "words:12" in result._repr_html_() and "first difference" not in result._repr_html_()


def test_bad_input_is_named_and_nothing_is_lost(tmp_path, capsys):
    run, page = record(tmp_path / "runs/run-1", [1.0]), tmp_path / "page.html"
    (script := tmp_path / "train.py").write_text("mine")
    page.write_text("earlier")
    for name, text in (("newer", '{"format": 2}'), ("cut", '{"format": 1, "ver'), ("empty", None)):
        (tmp_path / name).mkdir()
        (tmp_path / name / ("diagnosis.json" if text else "notes")).write_text(text or "")
    (record(tmp_path / "damaged", [1.0]) / "steps-main.jsonl").write_text("")
    cases = [
        ("nowhere", page, "does not exist"), ("train.py", page, "is a file"), ("empty", page, "holds no records"),
        ("runs", page, f"such as {run}"), ("newer", page, "Upgrade"), ("cut", page, "damaged"),
        ("damaged", page, "cut short"), (run, script, "would overwrite"), (run, tmp_path, "cannot be written"),
        (run, tmp_path / "no/page.html", "cannot be written"),
    ]  # fmt: skip
    for folder, html, words in cases:
        assert reporting.command([run, tmp_path / folder], html) == 2
        assert words in capsys.readouterr().err
    assert (script.read_text(), page.read_text()) == ("mine", "earlier")


@pytest.mark.slow
def test_a_real_watch_leaves_its_page(project):
    project.script("import tiny\ntiny.train([1, 2, 'nan'])")
    done = project.call("samerun", "watch", "--out", "记录", "--", "python", "train.py")
    assert done.returncode == 1 and done.stdout.endswith("page: 记录/report.html\n")
    assert project.call("samerun", "report", "记录", "--html", "again.html").returncode == 0
    assert (project / "again.html").read_bytes() == (project / "记录/report.html").read_bytes()
    text = Page((project / "again.html").read_text("utf-8")).text
    assert "non-finite at step 2" in text and "Gradient norm" in text and "tiny.py:" in text
