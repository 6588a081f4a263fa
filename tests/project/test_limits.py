"""Large inputs take work in proportion, and those past a limit are refused."""

import gzip
import json
import pickle
import sys
import zipfile

import numpy
import pytest
from PIL import Image

from samerun.checkpoints import compare, summary, writing
from samerun.checkpoints.convert import Hints
from samerun.checkpoints.formats import paddle_pickle, pickles, torch_zip
from samerun.checkpoints.stored import Damage, Stored, Unreadable
from samerun.data import inputs, jsonrows, labelled_images, outputs, regions, text
from samerun.data.options import ReadOptions
from samerun.data.tables import open_table
from samerun.errors import ConfigError, DataError
from samerun.tasks import config_file, labels


def lines_run(work):
    """A measure of work that no other process disturbs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def ones():
    return Stored.of(numpy.ones(2, "float32"))


def a_group_each(folder, count):
    """As detectron2 builds its optimizer; here with the names of a submodule."""
    groups = [{"params": [at], "param_names": [f"{at}.bias"], "lr": 0.1} for at in range(count)]
    optimizer = {"state": {at: {"momentum_buffer": ones()} for at in range(count)}, "param_groups": groups}
    torch_zip.write(folder / "a.pt", {"model": {f"net.{at}.bias": ones() for at in range(count)}, "opt": optimizer})
    return lambda: writing.convert_file(folder / "a.pt", folder / "b.pt", Hints())


def across_frameworks(folder, count):
    torch_zip.write(folder / "a.pt", {f"module.{at}.bias": ones() for at in range(count)})
    paddle_pickle.write(folder / "b.pdparams", {f"net.{at}.bias": ones() for at in range(count)})
    return lambda: compare.compare(folder / "a.pt", folder / "b.pdparams")


def deflated(folder, count):
    torch_zip.write(folder / "a.pt", {f"{at}.bias": ones() for at in range(count)})
    with zipfile.ZipFile(folder / "a.pt") as old, zipfile.ZipFile(folder / "b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))

    def work():
        assert compare.compare(folder / "a.pt", folder / "b.pt").verdict.value == "identical"

    return work


def columns_of_one_name(folder, count):
    (folder / "wide.csv").write_text(f"text{',x' * 5 * count}\nword{',1' * 5 * count}\n")
    return lambda: inputs.open_input(folder / "wide.csv", ["text"], ReadOptions())


@pytest.mark.parametrize("case", [a_group_each, across_frameworks, deflated, columns_of_one_name])
def test_work_grows_in_proportion(case, tmp_path):
    counts = []
    for turn, size in enumerate((3, 25, 250)):  # the first only imports
        (folder := tmp_path / str(turn)).mkdir()
        counts.append(lines_run(case(folder, size)))
    assert counts[2] < 10.5 * counts[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\na,1\n{},0\n"),
        ("a.tsv", "text\tlabel\na\t1\n{}\t0\n"),
        ("a.jsonl", '{{"text": "a"}}\n\n{{"text": "{}"}}\n'),
        ("a.json", '[\n{{"text": "a"}},\n{{"text": "{}"}}]'),
    ],
)
def test_a_row_past_the_limit_is_refused(name, content, tmp_path, monkeypatch):
    for module in (text, jsonrows):
        monkeypatch.setattr(module, "LONGEST_ROW", 100_000)
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(content.format("x" * 99_000).encode()))
    assert len(list(open_table(path, ["text"]).rows())) == 2
    path.write_bytes(gzip.compress(content.format("x" * 300_000).encode()))
    with pytest.raises(DataError, match="line 3: this row is over the limit of 100,000 characters"):
        list(open_table(path, ["text"]).rows())


def test_a_fault_early_in_a_json_array_is_found_without_reading_the_rest(tmp_path):
    rows = json.dumps([{"text": "word"}] * 100_000).replace('"word"', "word", 1).encode()
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(rows.replace(b"word", "词".encode(), 1))[:-9])
    with pytest.raises(DataError, match="line 1: this is not valid JSON"):
        open_table(path, ["text"])


def test_a_polygon_past_the_limit_is_left_out(tmp_path):
    Image.new("RGB", (32, 16)).save(tmp_path / "a.png")
    (tmp_path / "gt_a.txt").write_text("2,2,28,2,28,12,2,12," * 2501 + "word\n")
    (remark,) = labelled_images.check(regions.LabelReader(None).read(tmp_path)).remarks
    assert remark.cause == "it has 10,004 points, and the limit is 10,000. It is left out"


def test_a_config_past_the_limit_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(config_file, "_MOST_VALUES", 100)
    (tmp_path / "a.yaml").write_text("a:\n" + "- 1\n" * 200 + "\tbroken")
    with pytest.raises(ConfigError, match="over 100 values"):
        config_file.read(tmp_path / "a.yaml")


def test_a_pickle_past_the_limit_is_not_called_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "_MOST_OPERATIONS", 1000)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(list(range(2000))))
    with pytest.raises(Unreadable, match="is over a limit") as caught:
        summary.summarise(tmp_path / "a.pkl")
    assert caught.value.damage is Damage.UNSUPPORTED


def test_a_million_repeats_of_one_character_are_scanned_once(tmp_path):
    """A pattern that scans them anew from each would take hours."""
    digits = "1" * 1_000_000
    assert labels.number_of(f"{digits}x") is None
    assert outputs.inert(f"-{digits}x") == f"'-{digits}x"
    (tmp_path / "labels.csv").write_text(f"a.jpg{',' * 1_000_000}x")
    (fault,) = labelled_images.check(regions.LabelReader(None).read(tmp_path / "labels.csv")).faults
    assert "is not followed by a tab" in str(fault)
