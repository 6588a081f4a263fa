"""Axes, thinning, the size of a page, and the trainer's curves."""

import json
import math
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import draw, record

from samerun.errors import SamerunError
from samerun.record.run import Ending
from samerun.report.page import axes, drawing, rendering
from samerun.report.page.content import Chart, Curve, PageSection, Tone
from samerun.training.storage import TensorBoardWriter


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=8))
def test_any_values_fit_an_axis_with_few_distinct_ticks(values):
    axis = axes.over_values(values)
    assert all(-1e-6 <= axis.place(value) <= 1 + 1e-6 for value in values)
    labels = [tick.label for tick in axis.ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 12
    for tick in axis.ticks:
        if 1e-300 < abs(float(tick.label)) < math.inf:
            assert axis.place(float(tick.label)) == pytest.approx(tick.at, abs=1e-4)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.31, 0.69], "0.3 0.4 0.5 0.6 0.7"),
        ([0.5, 0.6, 0.7, 900], "0.1 1 10 100 1000"),
        ([0, 2e-8, 3e-8, 4e-6], "0 1e-8 1e-7 1e-6 1e-5"),
    ],
)
def test_ticks_are_round(values, labels):
    assert [tick.label for tick in axes.over_values(values).ticks] == labels.split()


def test_one_odd_step_in_100000_is_drawn():
    values = [1.0] * 100_000
    values[31_234], values[60_001], values[77_777], values[99_999] = 7.0, -3.0, math.nan, math.inf
    drawn = drawing.draw(Chart("Loss", [Curve("a", range(100_000), values)]), 800)
    numbers = list(map(int, re.findall(r"-?\d+", drawn.lines[0].band)))
    points = list(zip(numbers[::2], numbers[1::2], strict=True))
    assert len(points) <= 1600
    for (x, y), step in ((min(points, key=lambda p: p[1]), 31_234), (max(points, key=lambda p: p[1]), 60_001)):
        assert x / drawing.SIZE == pytest.approx(drawn.x.place(step), abs=0.002)
        assert 1 - y / drawing.SIZE == pytest.approx(drawn.y.place(values[step]), abs=0.001)
    assert [(lane.name, lane.words) for lane in drawn.lanes] == [("NaN", "at step 77,777"), ("+inf", "at step 99,999")]


def test_a_line_breaks_at_a_nan_and_a_lone_value_is_a_dot():
    values = [1.0] * 100 + [math.nan, 2.0, math.nan]
    many = Chart("Loss", [Curve("a", range(9), [1.0] + [math.nan] * 8)])
    assert drawing.draw(many, 800).lanes[0].words == "at 8 steps, from 1 to 8"
    (line,) = drawing.draw(Chart("Loss", [Curve("a", range(103), values)]), 800).lines
    assert (line.path.count("M"), line.dots.count("M")) == (2, 1)


def test_a_page_gets_coarser_rather_than_larger(monkeypatch):
    rng = random.Random(0)
    chart = Chart("Loss", [Curve("a", range(4000), [rng.random() for _ in range(4000)])])
    sections = [PageSection("run", "a", Tone.PLAIN, "recorded", notes=["x " * 3_000_000], figures=[chart])]
    limit = len(rendering.render(sections).encode()) - 1
    assert limit < rendering.LARGEST_BYTES < 5_000_000
    monkeypatch.setattr(rendering, "LARGEST_BYTES", limit)
    assert len(rendering.render(sections).encode()) <= limit
    with pytest.raises(SamerunError, match="fewer folders"):
        rendering.render(sections * 9)


@pytest.mark.parametrize(("status", "words"), [(1, "non-finite: the training blew up after 2"), (2, "incomplete")])
def test_a_training_that_failed_says_so(tmp_path, status, words):
    (folder := record(tmp_path / "t", [1.0, 2.0], ending=Ending.FAILED, status=status)).joinpath("plan.json").unlink()
    (folder / "checkpoints").mkdir()
    assert words in draw(folder).text


def test_a_training_run_shows_its_scores_and_curves_across_a_resume(tmp_path):
    (folder := record(tmp_path / "trained", [1.0] * 6)).joinpath("plan.json").unlink()
    for start, norms, clips in ((0, [1, 2, 3, 555, 555], {2: 1, 4: 2}), (3, [4, 5, 6], {6: 2})):
        board = TensorBoardWriter(folder / "tensorboard", start)
        for step, norm in enumerate(norms, start + 1):
            board.add("train", step, {"gradient_norm": norm})
            board.add("valid", step, {"f1": step / 10})
            board.add("guard", step, {"clip": clips[step]} if step in clips else {})
        board.close()
    with max((folder / "tensorboard").iterdir()).open("ab") as cut_short:
        cut_short.write(b"\x40" + bytes(20))
    scores = {"metrics": {"f1": 0.6, "loss": None}, "baseline": {"f1": 0.75}, "warnings": ["it does not beat"]}
    result = {"format": 1, "steps": 6, "fingerprint": "abc", "samples_per_second": 9.0, **scores}
    (folder / "result.json").write_text(json.dumps(result))
    page = draw(folder)
    expected = ["f1 0.6 (baseline 0.75), loss NaN", "it does not beat", "clip at steps 1, 5", "Validation f1"]
    assert [words for words in expected if words not in page.text] == []
    assert "step 3\ntrained: 4" in page.text and "555" not in page.text
    assert re.search(r'class="bad number">-0\.15', page.html)
