"""The pages of real diagnoses and trainings, and how a real browser lays them out."""

import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest
import toys
from projects import SCRIPTS
from records import MARKUP, Page, checked, draw, from_step_3, record

from samerun import testing
from samerun.report import result_file

pytestmark = pytest.mark.slow

MEASURE = """<!DOCTYPE html><iframe src="page.html" style="width:%dpx;height:900px;border:0" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
const boxes = (within, selector) =>
    [...within.querySelectorAll(selector)].map(each => each.getBoundingClientRect()).filter(box => box.width);
const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom - 3 && b.top < a.bottom - 3;
let overlaps = 0, outside = 0, labels = 0;
for (const chart of all('.chart')) {
    const own = boxes(chart, '.x, .y span, .mark span, .lane span'), frame = chart.getBoundingClientRect();
    labels += own.length;
    overlaps += own.filter(a => own.some(b => meet(a, b))).length;
    outside += own.filter(box => box.left < frame.left || box.right > frame.right).length;
}
for (const spread of all('.spread'))
    outside += boxes(spread, '.grid span').filter(box => box.right > spread.getBoundingClientRect().right).length;
const squeezed = all('.grid div:not(.steps) code')
    .filter(each => each.textContent.length < 13 && each.offsetHeight > 20).length;
const root = page.documentElement;
document.body.textContent = JSON.stringify({
    labels, overlaps, outside, squeezed, surplus: root.scrollWidth - root.clientWidth, text: page.body.innerText,
    active: all('script, img').length, loaded: this.contentWindow.performance.getEntriesByType('resource').length,
    curves: boxes(page, 'path.curve').length,
});"></iframe>"""


def in_browser(folder, width):
    """The page may run no script, so another one measures it through a frame."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("no Chromium")
    (folder / "measure.html").write_text(MEASURE % width)
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    options += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *options, (folder / "measure.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.S)[1]))


@pytest.mark.parametrize("width", [340, 1280])
def test_a_browser_shows_text_as_text_and_every_label_legibly(tmp_path, width):
    result_file.save(checked(tmp_path / "check", MARKUP * 3), tmp_path / "check")
    losses = [1e30 if step == 700 else math.nan if step > 11_000 else 1 / (1 + step) for step in range(12_000)]
    first = record(tmp_path / ("很长的名字" * 9), losses)
    draw(tmp_path / "check", first, record(tmp_path / "b", [2 * loss for loss in losses], changed=from_step_3))
    seen = in_browser(tmp_path, width)
    assert MARKUP * 3 in seen["text"] and "编码器.weight" in seen["text"]
    assert seen["labels"] > 30 and seen["curves"] >= 6
    faults = {name: seen[name] for name in ("overlaps", "outside", "squeezed", "surplus", "active", "loaded")}
    assert not any(faults.values()), faults


def page_of(project, result):
    return Page((project / result["folder"] / "report.html").read_text("utf-8"))


def test_the_page_of_a_check(project):
    project.script("import random, tiny\ntiny.train([1, 2, random.random(), 4])  # 随机 <b>")
    page = page_of(project, project.check())
    assert "random.random(), 4])  # 随机 <b>" in page.text and "first difference, step 2" in page.text
    assert page.spread["the batch"][-3:] == ["same", "same", "value"]


def test_the_page_of_a_run_against_its_stored_record(project):
    project.script("import os, tiny\ntiny.train([1, 2, float(os.environ['THIRD']), 4])")
    record = project / "record"
    testing.assert_same_run("train.py", record, update=True, cwd=project.folder, env={"THIRD": 3})
    with pytest.raises(AssertionError, match="diverged at step 2"):
        testing.assert_same_run("train.py", record, cwd=project.folder, env={"THIRD": 5})
    (copy,) = project.folder.glob(".samerun/*/stored")
    page = Page(copy.with_name("report.html").read_text("utf-8"))
    assert "Distance in loss from the first run (stored)" in page.text
    assert page.spread["the batch"][-3:] == ["same", "value", "same"]


def test_the_page_of_a_resume(project):
    project.adopt(SCRIPTS / "resume/torch_steps.py")
    project.environment["FAULTS"] = "optimizer"
    result = project.check("--resume-with", "python train.py --resume")
    page, step = page_of(project, result), result["first_step"]
    assert f"resumed at step {step}" in page.text and f"first difference, step {step}" in page.text
    assert set(page.spread["the batch"]) == {"same"} and page.spread["0.weight"][:2] == ["weights", "both"]


def test_the_page_of_two_trainings(tmp_path):
    for name, rate in (("a", 0.02), ("b", 0.03)):
        trainer = toys.trainer(valid=toys.Points(20, 1), train={"eval_every": 3}, optimizer={"lr": rate})
        result = trainer.fit(tmp_path / name, procs=1)
    text = draw(tmp_path / "a", tmp_path / "b").text
    expected = ["diverged", "optimizer.lr0.020.03", "Gradient norm", "Validation loss", f"{result.metrics['loss']:.4g}"]
    assert [words for words in expected if words not in text] == []
