import json
import subprocess
import sys

import numpy as np
import pytest
from port_pairs import BACKWARD, PAIRS, TORCH, Pair
from projects import ROOT, SCRIPTS

from samerun.diagnose.align import mapping_file
from samerun.errors import SamerunError
from samerun.record.align import measures
from samerun.record.align.sketches import gap

EXAMPLE = ROOT / "examples" / "port"
NAMED = {pair.name: pair for pair in PAIRS}
QUICK = (
    "decoder/faithful",
    "decoder/gelu-form",
    "images/faithful",
    "table/other-order-scaled",
    "table/detached",
    "table/milestones",
)


def align(folder, *pairs, files=None):
    """The JSON of each pair's diagnosis. `files` gives further files by the name of the pair."""
    folders = [folder / str(number) for number in range(len(pairs))]
    for each, pair in zip(folders, pairs, strict=True):
        each.mkdir()
        texts = dict(zip(("ref.py", "port.py"), pair.scripts(), strict=True)) | (files or {}).get(pair.name, {})
        for name, text in texts.items():
            (each / name).write_text(text)
    done = subprocess.run([sys.executable, SCRIPTS / "align/warm.py", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(folder.glob("*/.samerun/*/tape"))
    return [json.loads((each / "result.json").read_text()) for each in folders]


def assert_as_expected(pair, result):
    shown = f"{pair.name}: {json.dumps(result, indent=1)}"
    assert result["verdict"] == pair.verdict and result["steps"], shown
    assert pair.says in json.dumps(result), shown
    assert len(result["findings"]) == bool(pair.stages), shown
    for finding in result["findings"]:
        assert finding["stage"] in pair.stages and finding["line"] in pair.lines(), shown
        assert (finding["file"], finding["ref_file"]) == ("port.py", "ref.py"), shown
        assert finding["message"] and finding["fix"], shown


def test_faithful_ports_pass_and_a_fault_of_each_stage_is_found_at_its_line(tmp_path):
    pairs = [NAMED[name] for name in QUICK]
    narrow = Pair("table/narrow", {"12": "10"})
    *results, refused = align(tmp_path, *pairs, narrow)
    for pair, result in zip(pairs, results, strict=True):
        assert_as_expected(pair, result)
    paired = measures.load(next(tmp_path.glob("0/.samerun/align-*"))).pairs
    assert paired["Layer.attention.key.weight"] == "h.0.c_attn.weight[16:32].T"
    assert paired["Layer#2.first.bias"] == "h.1.ln_1.bias"
    assert results[5]["first_step"] == 6
    assert refused["verdict"] == "inconclusive"
    assert "different architectures" in refused["summary"] and "3.weight [10, 10]" in refused["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_every_pair(tmp_path, part):
    pairs = PAIRS[part::8]
    for pair, result in zip(pairs, align(tmp_path, *pairs), strict=True):
        assert_as_expected(pair, result)


@pytest.mark.slow
def test_what_cannot_be_compared_is_inconclusive_and_says_why(tmp_path):
    late = {"    rate.step()": "    assert step < 3, 'out of luck'"}
    reasons = {
        "the port exited with status 1 after 4 steps": Pair("table/crash", late),
        "the reference exited with status 1": Pair("table/ref-crash", ref_edits={"import torch\n": "import nowhere\n"}),
        "the port took no step": Pair("table/idle", {"    optimizer.step()\n": ""}),
        "the reference took no step": Pair("table/ref-idle", ref_edits={"range(8)": "range(0)"}),
        "no parameter of the port could be paired": Pair(
            "table/other", {"12": "10", "(6,": "(5,", "(x)": "(x[:, 1:])", "10, 4": "10, 1"}
        ),
        "only in the port": Pair("table/deeper", {"nn.Tanh()": "nn.Tanh(), nn.Linear(12, 12)"}),
        "only in the reference": Pair("decoder/shallower", {"Layer(), Layer()": "Layer()"}),
        "NaN or infinite at step 0": Pair(
            "table/both-nan", {"(out, y)": "(out.log(), y)"}, ref_edits={"(out, y)": "(out.log(), y)"}
        ),
        "gradients are all zero": Pair(
            "table/flat", {"(out, y)": "(out * 0, y)"}, ref_edits={"(out, y)": "(out * 0, y)"}
        ),
    }
    for reason, result in zip(reasons, align(tmp_path, *reasons.values()), strict=True):
        assert result["verdict"] == "inconclusive" and reason in result["summary"], (reason, result)


@pytest.mark.slow
def test_no_evaluation_or_kind_of_dropout_is_passed_over(tmp_path):
    def evaluating(result):
        last = "self.head(y.flatten(1))"
        return {f"return {last}": f"y = {last}\n        return y if self.training else {result}"}

    def dropping(layer):
        return {"self.pool(y)": f"self.pool(nn.{layer}(0.2).train(self.training)(y))"}

    unscored = {"(model(data.tensors[0]).argmax(1) == data.tensors[1])": "model(data.tensors[0])"}
    square = unscored | evaluating("torch.stack([y, 2 * y], 1)")
    expected = [
        (Pair("images/fewer", evaluating("y[:, :3]")), "inconclusive", "[20, 3] in the port"),
        (Pair("images/nan", evaluating("y * float('nan')")), "diverged", "in evaluation"),
        (Pair("images/turned", unscored | evaluating("torch.stack([y, 2 * y], 2)"), ref_edits=square), "aligned", ""),
        (Pair("images/kind", dropping("Dropout"), ref_edits=dropping("Dropout2d")), "diverged", "whole channels"),
        (Pair("images/same-kind", dropping("Dropout2D"), ref_edits=dropping("Dropout2d")), "aligned", ""),
    ]
    expected[2][0].sides = TORCH
    for (pair, verdict, says), result in zip(expected, align(tmp_path, *(each[0] for each in expected)), strict=True):
        assert result["verdict"] == verdict and says in json.dumps(result), (pair.name, result)
        assert verdict != "aligned" or result["evaluations"], pair.name


@pytest.mark.slow
def test_a_mapping_file_overrides_the_pairing(tmp_path):
    nameless = NAMED["decoder/nameless"].edits
    thirds = {"c": "0:16", "a": "16:32", "b": "32:48"}
    layers = {"Layer": "h.0", "Layer#2": "h.1"}
    given = "".join(
        f"{ours}.attention.{name}.weight: {theirs}.c_attn.weight[{rows}]\n"
        for ours, theirs in layers.items()
        for name, rows in thirds.items()
    )
    files = {
        "decoder/given": given,
        "table/turned": "3.weight: 3.weight.T",
        "table/misspelt": "3.weight: 3.wieght",
        "table/unknown": "3.wieght: 3.weight",
        "table/misfit": "3.weight: 0.weight",
    }
    pairs = [Pair(name, nameless if "given" in name else {}) for name in files]
    pairs[1].sides = TORCH
    results = align(tmp_path, *pairs, files={name: {"mapping.yaml": text} for name, text in files.items()})
    assert [each["verdict"] for each in results] == ["aligned", "diverged", *["inconclusive"] * 3]
    assert results[0]["runs"] == 3
    assert "the reference trains with no such parameter. Did you mean 3.weight?" in results[2]["summary"]
    assert "the port trains with no such parameter" in results[3]["summary"]
    assert "[12, 12], with 0.weight, [12, 6]" in results[4]["summary"]


@pytest.mark.slow
def test_a_reference_that_waits_for_the_port_gives_the_same_verdicts(tmp_path):
    shorter = Pair("table/shorter", {"range(8)": "range(5)"}, says="The port ends after 5 steps")
    longer = Pair("table/longer", {"range(8)": "range(11)"}, says="The reference ends after 8 steps")
    uncleared = Pair("table/uncleared", {"optimizer.clear_grad()": "pass"}, BACKWARD, ("backward",))
    pairs = [
        *(NAMED[f"table/{name}"] for name in ("faithful", "milestones", "other-order")),
        shorter,
        longer,
        uncleared,
    ]
    results = align(tmp_path, *pairs, files={pair.name: {"small-disk": ""} for pair in pairs})
    for pair, result in zip(pairs, results, strict=True):
        assert_as_expected(pair, result)
    assert [each["complete"] for each in results[:2]] == [True, False]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.finds("port-mismatch")
def test_the_command_leaves_the_users_files_alone(project):
    saving = {"    rate.step()": "    paddle.save(head.state_dict(), 'best.pdparams')"}
    for name, text in zip(("ref.py", "port.py"), Pair("table/", saving | {"Silu": "Mish"}).scripts(), strict=True):
        project.write(name, text)
    project.write("best.pdparams", "a real checkpoint")
    before = project.files()
    result = project.diagnose("align", "--ref", "python ref.py", "--port", "python port.py")
    assert result["status"] == 1 and "port.py:11" in result["text"] and "(reference)" in result["text"]
    project.write("port.py", Pair("table/", saving).scripts()[1])
    result = project.diagnose("align", "--steps", "3", "--ref", "python ref.py", "--port", "python port.py")
    assert (result["status"], result["steps"], result["complete"]) == (0, 3, False)
    assert project.files().keys() == before.keys() and project.files()["best.pdparams"] == before["best.pdparams"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "stage"), [(None, None), ("epsilon", "forward"), ("pooling", "forward"), ("schedule", "update")]
)
def test_the_sentence_bert_example(project, fault, stage):
    port = f"python {EXAMPLE / 'port.py'}" + f" --fault {fault}" * bool(fault)
    result = project.diagnose("align", "--steps", "8", "--ref", f"python {EXAMPLE / 'ref.py'}", "--port", port)
    assert result["status"] == bool(fault), result["text"]
    if fault:
        (finding,) = result["findings"]
        assert finding["stage"] == stage and f'FAULT == "{fault}"' in finding["code"], result["text"]
    else:
        assert "no true gradient" in result["text"] and "Dropout" not in result["text"]


def test_no_mean_hides_an_element_and_nan_equals_no_number():
    ref = np.array([0, 1, np.nan, np.inf, np.inf, 2], "float32")
    own = np.array([0, np.nan, np.nan, np.inf, -np.inf, 2.5], "float32")
    with np.errstate(all="ignore"):
        assert gap(own, ref).tolist() == [0, np.inf, 0, 0, np.inf, 0.5]


def test_names_in_a_mapping_file_stay_text(tmp_path):
    text = "0.1: on\r\n权重: [a, 'b[0:4]']\r\nLayer#2.w: c.T  # a comment\r\nalone: []\r\n"
    (tmp_path / "map.yaml").write_text(text, "utf-8-sig", newline="")
    expected = {"0.1": ["on"], "权重": ["a", "b[0:4]"], "Layer#2.w": ["c.T"], "alone": []}
    assert mapping_file.read(tmp_path / "map.yaml") == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "holds no pairs"),
        ("a：b\n", "holds no pairs. Line 1 has a full-width"),
        ("a:\u00a0b\nc: d\n", "Line 1 has a full-width or non-breaking"),
        ("a: b\n\tc: d\n", "not tabs"),
        ("a: b\na: c\n", "line 2: a is given twice"),
        ("a:\n  b: c\n", "line 2: this is not a name"),
        ("a: b\nc:\n", "line 2: a name is missing"),
        ("a: [b\n", "line 2"),
        ("a: b\nc: " + "[" * 100, "line 2: it is nested over 64 deep"),
    ],
)
def test_a_bad_mapping_file_is_refused(tmp_path, text, problem):
    (tmp_path / "map.yaml").write_text(text, "utf-8")
    with pytest.raises(SamerunError, match=problem):
        mapping_file.read(tmp_path / "map.yaml")


def test_an_align_that_measured_nothing_still_leaves_its_page(project):
    result = project.diagnose("align", "--ref", "python -c pass", "--port", "python -c pass", "--out", "records")
    assert result["verdict"] == "inconclusive" and "page was not written" not in result["text"]
    assert "the reference took no step" in (project / "records/report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_weight_that_only_the_port_has_is_found_under_a_scaler_and_a_name_may_end_in_t(tmp_path):
    scaled = {
        "for step in": "scaler = torch.amp.GradScaler('cpu')\nfor step in",
        "loss.backward()": "scaler.scale(loss).backward()",
        "optimizer.step()": "scaler.step(optimizer); scaler.update()",
    }
    extra = {
        "parameters = [": "head.T = nn.Parameter(torch.zeros(1))\nparameters = [",
        "head(hidden)": "head(hidden) + head.T * 1e-3",
    }
    pairs = Pair("table/extra", scaled | extra, ref_edits=scaled), Pair("table/named", extra, ref_edits=extra)
    for pair in pairs:
        pair.sides = TORCH
    lonely, named = align(tmp_path, *pairs, files={"table/named": {"mapping.yaml": "Linear.T: Linear.T"}})
    assert (lonely["verdict"], named["verdict"]) == ("diverged", "aligned"), (lonely, named)
