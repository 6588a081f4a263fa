"""One script under two settings, and models that only infer."""

import importlib.util
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
from projects import SCRIPTS

from samerun import testing
from samerun.diagnose.align.diagnosis import script_of


@dataclass
class Case:
    port: str
    """The words for the port. The last is the fault, if there is one, and `ranks` starts two processes."""
    says: str = ""
    stage: str | None = None
    """None for a right pair."""
    both: str = ""
    ref: str = ""
    script: str = "splits.py"
    step: int | None = 0
    blame: str = ""

    def command(self, words):
        launcher = "torchrun --standalone --nproc_per_node 2" if "ranks" in words.split() else "python"
        return f"{launcher} {self.script} {self.both} {words}"

    def lines(self):
        fault = self.blame or (self.both + " " + self.port).split()[-1]
        lines = enumerate((SCRIPTS / "align" / self.script).read_text().splitlines(), 1)
        return [number for number, line in lines if fault in line.partition("# blame:")[2].split()]


def served(port, says="", stage=None, **more):
    return Case(port, says, stage, script="serving.py", step=None, **more)


def decoder(*args, **more):
    return Case(*args, **more, script="decoder_settings.py")


def in_paddle(*args, **more):
    return Case(*args, **more, script="settings_paddle.py")


def under_trainer(*args, **more):
    return Case(*args, **more, script="trainers.py")


QUICK = [
    Case("ranks accumulate sharded-eval", "dropout masks", both="short-end save"),
    Case("accumulate own-means", "short ones weigh more", "forward", step=1),
    Case(
        "accumulate undivided", "2 times too large. The gradients of the 2 micro-batches are summed", "backward", "even"
    ),
    Case("ranks no-sampler", "Ranks 0 and 1 read the same rows", "data"),
    Case("accumulate", "Padding reaches the sample", "forward", "unmasked", step=1, blame="unmasked"),
    Case("checkpoint redrawn", "draws another mask", "backward"),
    served("singly reversed warm-up script", "10 calls"),
    served("no-head", "head.weight, head.bias", "evaluation"),
    Case("no-head", "other values of tags.weight, tags.bias", "update", "loads"),
    Case("no-decay", "weight decay is none against 0.01", "update", "slow"),
    Case("other-file", "tags.weight", "update", "file"),
    Case("channels", "0.2 for whole channels", "forward"),
]
RIGHT = [
    Case("accumulate divide-later", both="average"),
    Case("ranks by-hand"),
    Case("ranks own-seeds"),
    Case("ranks fsdp2 accumulate"),
    Case("ranks fsdp1"),
    Case("ranks fsdp1 original"),
    Case("accumulate", ref="ranks fsdp2"),
    Case("ranks", "the order of shuffling", both="shuffle"),
    Case("accumulate", "the random numbers drawn at", both="noise"),
    Case("accumulate", "the random numbers drawn at", both="noisy-inputs"),
    Case("accumulate", "the random numbers drawn at", both="noisy-words"),
    Case("ranks", "the random numbers drawn at", both="weighs even"),
    Case("checkpoint reentrant", "recomputed masks"),
    Case("compile"),
    Case("scaler accumulate"),
    Case("bf16 accumulate", "lower precision moves the gradient by"),
    decoder("packed"),
    decoder("accumulate", both="time-first"),
    decoder("ranks", both="contrast"),
    decoder("accumulate compiled-step"),
    in_paddle("recompute", "recomputed masks"),
    in_paddle("static accumulate"),
    in_paddle("workers shares", both="stream"),
    in_paddle("inference", "1 call of a model"),
    Case("bf16", "lower precision", both="batch-norm"),  # the bias before the norm has no true gradient
    Case("bf16", "lower precision", script="corners.py"),
    served("forward singly"),
    served("left"),
    served("reversed", "Of the 5,002 samples that the port evaluates, 4,096", both="many"),
    served("singly subclass", "10 calls"),
    Case("accumulate", both="lazy"),
    Case("accumulate checkpoint", "the random numbers drawn at", both="inner-noise"),
    Case("copies other-seed", "the initial values of"),
    Case("other-seed", "the initial values of", both="file saves-first"),
    Case("ranks fsdp2 other-seed", "the initial values of"),
    in_paddle("other-draws", "the initial values of"),
    Case("accumulate", both="channels"),
    served("singly", both="ensemble"),
    served("singly", ref="checks-export"),
    served("trace singly"),
    served("export"),
    served("bf16", "lower precision"),
]
FAULTY = [
    Case("ranks own-means", "Each of the ranks takes its own mean", "forward"),
    Case("accumulate own-means", "is divided as a full one", "backward", "even short-end", step=2, blame="full-group"),
    Case("bf16 accumulate own-means", "weigh", "forward", step=1),
    Case("accumulate", "Padded positions count", "forward", "padding-counts", step=1, blame="padding-counts"),
    Case("accumulate", "do not add up", "forward", "coupled", blame="coupled"),
    Case("ranks large-batch", "The global batches differ. This update has 16 samples in the port", "data"),
    Case("ranks no-set-epoch", "set_epoch", "data", "shuffle", step=2),
    Case("ranks no-sync", "never averaged", "backward"),
    Case("ranks by-hand summed", "2 times too large. The gradients of the 2 ranks are summed", "backward"),
    Case("ranks by-hand clip-first", "the norm is that of one rank", "update"),
    Case("ranks by-hand own-seeds", "The ranks begin with different values", "update"),
    Case("ranks same-noise", "draw the same random numbers", "forward", "noise even"),
    Case("ranks same-noise", "draw the same random numbers", "forward", "noisy-inputs even", blame="noisy-inputs"),
    Case("ranks same-noise", "draw the same random numbers", "data", "noisy-words even", blame="noisy-words"),
    Case("accumulate undivided", "2 times too large", "backward", "noisy-words even"),
    Case("accumulate backwards", "other samples", "data", "noisy-words even"),
    Case("accumulate clear-each", "clears them", "backward"),
    Case("uncleared", "left from before", "backward", step=1),
    Case("scaler still-scaled", "after a gradient scaler has unscaled", "update"),
    Case("accumulate fast-schedule", "stepped 2 times", "update"),
    Case("accumulate", "statistics from 4 samples", "forward", "even batch-norm", blame="batch-norm"),
    Case("checkpoint", "2 times in a step", "forward", "batch-norm", blame="run-twice"),
    Case("ranks", "the samples of one rank", "forward", "centre", blame="centre"),
    Case("accumulate average-each", "2 times in a step", "update", ref="average"),
    Case("checkpoint reentrant", "no gradient reaches block.mix.weight", "backward", "frozen"),
    Case("wrong-backward", "2 times the reference's", "backward"),
    Case("other-rate", "dropout at 0.5", "forward"),
    Case("wider", "[6, 12] in the port, and [5, 12] in the reference", "forward"),
    Case("half-weights", "16 bits", "update", "slow"),
    Case("no-eval", "training mode", "evaluation", step=1),
    Case("eval-drops", "never sees 2", "evaluation", step=1),
    Case("", "other values", "evaluation", ref="averaged-weights", step=1, blame="raw-weights"),
    Case("saves-average", "what they save", "save", "save", step=1),
    decoder("packed leaky", "packed into the same row", "forward"),
    decoder("accumulate own-means", "weigh", "forward", "time-first"),
    decoder("accumulate compiled-step own-means", "weigh", "forward"),
    decoder("ranks cut-gather", "gathered without their gradients", "backward", "contrast"),
    decoder("accumulate rate-by-turns", "learning rate", "update", step=1),
    decoder("ends-early", "The port ends after 2 updates", "update", step=2),
    in_paddle("workers", "own share", "data", "stream", step=1),
    in_paddle("accumulate workers", "own share", "data", "stream"),
    in_paddle("recompute redrawn", "draws another mask", "backward"),
    in_paddle("accumulate undivided", "2 times too large", "backward"),
    served("no-eval", "training mode", "evaluation"),
    served("trace no-eval", "training mode", "evaluation"),
    served("more-classes", "[4, 8] in the port, and [3, 8] in the reference", "evaluation"),
    served("singly", "Padding reaches the sample", "evaluation", both="unmasked", blame="unmasked"),
    served("singly", "Padding reaches the sample", "evaluation", both="unmasked convolved", blame="unmasked"),
    served("cut", "6 positions in the port", "data"),
    served("warm-up shifted", "given other values", "data"),
    served("drops-last", "never sees 2", "evaluation"),
    served("drops-last", "evaluates 5,002 samples, and the port never sees 2", "evaluation", both="many"),
    Case("accumulate", "both evaluate 1 batch,", "evaluation", "one-batch", step=1, blame="eval-drops"),
    served("other-labels", "output 1", "evaluation", both="labels"),
    Case("other-entry", "other values of tags.weight", "update", "entry"),
    Case("channels", "", "forward", "compile", blame="channels"),
    in_paddle("rows", "0.2 for whole channels", "forward"),
    Case("loads", "The port loads its weights", "update"),
    Case("accumulate checkpoint redrawn", "other gradients", "backward", "inner-noise", blame="inner-noise"),
]
TRAINERS = [
    under_trainer("ranks accumulate", "calls of a model in evaluation", both="lightning shuffle"),
    under_trainer("accumulate divided-twice", "once too often", "backward", "lightning"),
    under_trainer("ranks accumulate", both="shuffle"),
    under_trainer("ranks prepared-schedule", "2 times as fast", "update", step=1),
]


def align(folder, cases):
    folders = [folder / str(number) for number in range(len(cases))]
    for each, case in zip(folders, cases, strict=True):
        each.mkdir()
        shutil.copy(SCRIPTS / "align" / case.script, each)
        (each / "commands").write_text(f"{case.command(case.ref)}\n{case.command(case.port)}")
    done = subprocess.run([sys.executable, SCRIPTS / "align/warm.py", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(folder.glob("*/.samerun/*/samples"))
    return [json.loads((each / "result.json").read_text()) for each in folders]


def shortfall(case, result):
    wanted = [] if case.stage is None else [("split-mismatch", case.stage, case.step, True)]
    found = [(each["kind"], each["stage"], each["step"], each["line"] in case.lines()) for each in result["findings"]]
    is_right = result["verdict"] == ("diverged" if wanted else "aligned") and found == wanted
    if is_right and result["evaluations"] + result["steps"] and case.says in json.dumps(result):
        return None
    findings = [{key: each[key] for key in ("stage", "step", "line", "message")} for each in result["findings"]]
    return f"{case}\n{result['summary']}\n{findings}\n"


def assert_as_expected(folder, cases):
    shortfalls = list(filter(None, map(shortfall, cases, align(folder, cases))))
    assert not shortfalls, "\n".join(shortfalls)


def test_right_splits_pass_and_the_factor_of_a_wrong_one_is_named_at_its_line(tmp_path):
    assert_as_expected(tmp_path, QUICK)


@pytest.mark.slow
def test_right_pairs_are_aligned(tmp_path):
    assert_as_expected(tmp_path, RIGHT)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_every_fault(tmp_path, part):
    assert_as_expected(tmp_path, FAULTY[part::2])


@pytest.mark.slow
def test_lightning_and_accelerate(tmp_path):
    assert_as_expected(tmp_path, TRAINERS)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))), reason="needs ONNX Runtime")
def test_onnx_runtime_is_compared_at_its_inputs_and_outputs(tmp_path):
    assert_as_expected(tmp_path, [served("onnx singly"), served("onnx no-head", "head.weight", "evaluation")])


@pytest.mark.slow
def test_evaluations_that_cannot_be_compared_are_inconclusive(tmp_path):
    cases = [
        served("other-texts", "Give both the same samples"),
        served("complex", "could not follow the unreadable tensor (torch.complex64)"),
        Case("after-epoch-1", "they evaluate after different steps", ref="after-epoch-0"),
        served("", "only the reference calls model2", ref="ensemble"),
    ]
    for case, result in zip(cases, align(tmp_path, cases), strict=True):
        assert result["verdict"] == "inconclusive" and case.says in result["summary"]


@pytest.mark.slow
def test_no_pass_rests_on_equal_draws_that_hide_how_the_samples_are_weighted(tmp_path):
    cases = [
        Case("accumulate", "other random numbers", both="hides-words even", ref="ranks"),
        Case("ranks", "other random numbers", both="weighs normalized even"),
        Case("ranks", "other random numbers", both="picks"),
        Case("ranks", "all samples of an update the same", both="noisy-words made-up even"),
    ]
    for case, result in zip(cases, align(tmp_path, cases), strict=True):
        assert result["verdict"] == "inconclusive" and case.says in result["summary"], result["summary"]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.finds("split-mismatch")
def test_a_real_launcher_and_the_assertion(project):
    project.write("splits.py", (SCRIPTS / "align/splits.py").read_text())
    launcher = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node 2"
    result = project.diagnose("align", "--ref", "python splits.py", "--port", f"{launcher} splits.py no-sampler")
    assert result["status"] == 1 and "read the same rows" in result["text"], result["text"]
    ref = [sys.executable, "splits.py"]
    assert testing.assert_aligned(ref, [*ref, "accumulate"], cwd=project.folder).steps == 4
    with pytest.raises(AssertionError, match="learning rate"):
        testing.assert_aligned(ref, [*ref, "accumulate", "fast-schedule"], cwd=project.folder)


@pytest.mark.parametrize(
    ("command", "same"),
    [
        (["torchrun", "--nproc_per_node", "2", "./train.py", "config.py"], True),
        (["python", "-m", "paddle.distributed.launch", "train.py"], True),
        (["sh", "-c", "WORLD=2 python train.py --fast"], True),
        (["python", "other/train.py"], False),
        (["python", "-m", "train"], False),
    ],
)
def test_a_script_is_known_under_any_launcher(command, same):
    assert (script_of(command) == script_of(["python", "train.py"])) is same
