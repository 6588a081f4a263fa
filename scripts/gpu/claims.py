"""What samerun claims, each with the experiment that would refute it. An experiment may return a remark."""

import csv
import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trials import ROOT, SAMERUN, CannotShowError, Trial, expect, only_finding

# For each case of races.py: the device on which it races, a word of the op's name, and a piece of its line.
RACES = {
    "index_add": ("cuda", "index_add", "index_add_("),
    "scatter_add": ("cuda", "scatter_add", "scatter_add("),
    "index_select": ("cuda", "index_add", "index_select("),
    "upsample": ("cuda", "upsample_bilinear2d", "interpolate("),
    "convolution": ("cuda", "convolution_backward", "conv2d("),
    "attention": ("cuda", "attention", "(heads, heads, heads)"),
    "attention_bf16": ("cuda", "attention", "heads.bfloat16()"),
    "index_put": ("cpu", "index_put", "x[:16][index]"),
}
LEFT_FREE = "deterministic form"
"""`samerun run` has these words in each line on an op that it could not pin."""
TRAINER_NEEDS = ("pydantic", "ruamel", "chardet", "json_stream")


@dataclass(frozen=True)
class Claim:
    name: str
    text: str
    experiment: Callable[[Trial], str | None]
    only_on: str | None = None
    needs: tuple[str, ...] = ()
    """Modules that a machine for training may lack."""


def race_is_found(name: str, trial: Trial) -> str:
    _, op, code = RACES[name]
    script = trial.script("races.py", name)
    result = trial.result("check", "--", *script)
    if result["verdict"] == "identical":
        expect(trial.call(*script).stdout == trial.call(*script).stdout, "check passed, yet two plain runs differ")
        raise CannotShowError("the op did not race here")
    line = trial.line_of("races.py", code)
    finding = only_finding(result, kind="nondeterministic-kernel", line=line, confirmed=True)
    expect(op in (finding["op"] or ""), f"it blames {finding['op']}")
    expect(finding["workaround"], "it offers no way to run the script unchanged")
    options = shlex.split(finding["workaround"].partition(" -- ")[0])[2:]
    expect(LEFT_FREE not in trial.expect_repeats(options, script), "its way out leaves an op unpinned")
    return f"{finding['op']} in {result['runs']} runs; {shlex.join(options)} repeats"


def expect_to_race(trial: Trial, script: tuple[str, ...]) -> None:
    """The control for a pin."""
    first, second = (trial.samerun("run", "--out", out, "--", *script).stdout for out in ("free-1", "free-2"))
    if first == second:
        raise CannotShowError("nothing raced without the pin")
    trial.expect_verdict("diverged", "diff", "free-1", "free-2")


def pin_ends_races(trial: Trial) -> None:
    script = trial.script("races.py", *RACES)
    expect(LEFT_FREE not in trial.expect_repeats(["--pin"], script), "it leaves an op unpinned")
    expect_to_race(trial, script)


def pin_names_what_it_misses(trial: Trial) -> None:
    op = "adaptive_avg_pool2d" if trial.device == "cuda" else "put_"
    said = trial.samerun("run", "--pin", "--", *trial.script("races.py", op)).stderr
    expect(f"not pinned: {op}" in said, f"it does not name {op}")


def pin_op_ends_a_race(trial: Trial) -> None:
    op = "index_add" if trial.device == "cuda" else "index_put"
    script = trial.script("races.py", op)
    expect(f"ran {op} on one CPU thread" in trial.expect_repeats(["--pin-op", op], script), "it did not move the op")
    expect_to_race(trial, script)


def pin_op_without_cpu_kernel(trial: Trial) -> None:
    said = trial.expect_repeats(
        ["--pin-op", "_scaled_dot_product_efficient_attention"], trial.script("races.py", "attention")
    )
    expect("has no CPU kernel" in said and "on one CPU thread" not in said, "it does not say where the op ran")


def sound_script_passes(trial: Trial) -> None:
    trial.expect_verdict("identical", "check", "--out", "checked", "--", *trial.script("train.py"))
    trial.samerun("report", "checked", "--html", "page.html")
    expect("identical" in (trial.folder / "page.html").read_text("utf-8"), "the page lacks the verdict")


def ranks_pass(trial: Trial) -> str:
    ranks = min(trial.gpus, 2) if trial.device == "cuda" else 2
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = sys.executable, "-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}"
    trial.expect_verdict("identical", "check", "--", *torchrun, "train.py", trial.device)
    return f"world size {ranks}, {'NCCL' if trial.device == 'cuda' else 'gloo'}"


def unseeded_generator_is_found(trial: Trial) -> None:
    result = trial.result("check", "--", *trial.script("train.py", "--fault=unseeded"))
    only_finding(result, kind="unseeded-rng", confirmed=True)


def lost_generator_is_found(trial: Trial) -> None:
    script = trial.script("train.py", "--save")
    result = trial.result("check", "--resume-with", shlex.join([*script, "--resume"]), "--", *script)
    finding = only_finding(result, kind="lost-rng", confirmed=True)
    expect(("cuda" in finding["fix"]) == (trial.device == "cuda"), "the fix restores another device's generator")


def overflow_is_found(op: str, stage: str, trial: Trial) -> None:
    result = trial.result("watch", "--", *trial.script("train.py", f"--fault={op}"))
    finding = only_finding(result, stage=stage, line=trial.line_of("train.py", f".{op}()"), confirmed=True)
    expect(op in f"{finding['op']} {finding['message']}", f"it blames {finding['op']}")
    expect(result["first_step"] == 5, f"it names step {result['first_step']}")


def watching_changes_nothing(trial: Trial) -> None:
    script = trial.script("train.py", "--scaler")
    plain = trial.call(*script).stdout
    for command in (["run"], ["run", "--guard"], ["watch"]):  # `watch` exits with 0 only if it finds no fault
        expect(
            trial.samerun(*command, "--", *script).stdout.startswith(plain), f"{shlex.join(command)} changes the bits"
        )


def guard_survives(trial: Trial) -> None:
    script = trial.script("train.py", "--fault=exp")
    expect(trial.call(*script).stdout == "nan", "the script survives without the guard")
    guarded = trial.samerun("run", "--guard", "--", *script)
    expect(guarded.stdout != "nan" and "skipped 1 update (first at step 5)" in guarded.stderr, "it did not skip step 5")


def audit_tells(trial: Trial) -> None:
    trial.expect_verdict("clean", "audit", "--", *trial.script("train.py"))
    only_finding(trial.result("audit", "--", *trial.script("train.py", "--fault=untrained")), kind="untrained-weights")


def align_tells(trial: Trial) -> None:
    def against_cpu(*options: str) -> tuple[str, ...]:
        reference = shlex.join([sys.executable, "train.py", "cpu"])
        return "align", "--steps", "4", "--ref", reference, "--port", shlex.join(trial.script("train.py", *options))

    trial.expect_verdict("aligned", *against_cpu())
    only_finding(trial.result(*against_cpu("--fault=epsilon")), module="1")


def checkpoint_is_read(trial: Trial) -> None:
    trial.call(*trial.script("train.py", "--save"))
    found = trial.result("ckpt inspect", "last.pt")
    expect((found["optimizer"], found["step"]) == ("adam", 16), f"it finds {found['optimizer']}, step {found['step']}")
    trial.samerun("ckpt", "convert", "last.pt", "last.safetensors")
    trial.samerun("ckpt", "diff", "last.pt", "last.safetensors")  # it exits with 0 only if they agree


def _tagger(trial: Trial) -> dict[str, object]:
    data = {"train": str(ROOT / "examples/tag-train.conll"), "valid": str(ROOT / "examples/tag-dev.conll")}
    return {"task": "tag", "model": "lstm-crf", "data": data}


def _masked_lm(trial: Trial) -> dict[str, object]:
    reviews = ROOT / "examples/reviews-train.csv"
    characters = {each for row in csv.DictReader(reviews.read_text("utf-8").splitlines()) for each in row["review"]}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(characters)]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    (bert := trial.folder / "bert").mkdir()
    (bert / "vocab.txt").write_text("\n".join(words) + "\n", "utf-8")
    (bert / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": len(words), **sizes}))
    data = {"train": str(reviews), "text": "review", "max_length": 32}
    return {"task": "mlm", "model": "bert", "pretrained": False, "data": data}


def trainer_repeats(configure: Callable[[Trial], dict[str, object]], trial: Trial) -> None:
    def fingerprint(out: str, *options: str) -> str:
        trial.samerun("train", "config.yaml", "--out", out, *options)
        return json.loads((trial.folder / out / "result.json").read_text())["fingerprint"]

    device = "gpu" if trial.device == "cuda" else "cpu"
    train = {"steps": 40, "batch_size": 8, "micro_batch": 4, "save_every": 4, "device": device}
    (trial.folder / "config.yaml").write_text(json.dumps(configure(trial) | {"train": train}))
    unbroken = fingerprint("one", "--procs=1")
    with trial.started(*SAMERUN, "train", "config.yaml", "--out", "killed", "--procs=1") as process:
        while process.poll() is None and not any((trial.folder / "killed/checkpoints").glob("step-*[0-9]")):
            trial.check_time()
            time.sleep(0.005)
        process.kill()
    expect(process.returncode <= 0, f"the run to be killed exited with status {process.returncode}")
    if (trial.folder / "killed/result.json").exists():
        raise CannotShowError("the run ended before it could be killed")
    expect(fingerprint("killed", "--resume", "--procs=2") == unbroken, "the resumed run on 2 processes has other bits")


def tagger_repeats_and_predicts(trial: Trial) -> None:
    trainer_repeats(_tagger, trial)
    shutil.copy(ROOT / "examples/tag-dev.conll", trial.folder)
    trial.samerun("predict", "one", "tag-dev.conll", "--out", "predicted.jsonl")
    expect((trial.folder / "predicted.jsonl").read_text("utf-8"), "it predicts nothing")


def overheads(trial: Trial) -> str:
    def seconds(*command: str) -> float:
        return float(trial.call(*command, *trial.script("timed.py")).stdout.splitlines()[0])

    plain, commands = seconds(), ("run", "watch", "run --guard", "run --pin")
    ratios = [f"{command} {seconds(*SAMERUN, *command.split(), '--') / plain:.2f}x" for command in commands]
    return f"plain {plain * 1000:.1f} ms, {', '.join(ratios)}"


OVERHEADS = Claim("overheads", "what a transformer's step costs under each command", overheads)
"""It is measured, and not judged. Nothing may run beside it."""
# The longest come first.
CLAIMS = (
    *(
        Claim(name, f"`check` finds a race in {name}, and its way out works", partial(race_is_found, name), device)
        for name, (device, _, _) in RACES.items()
    ),
    Claim("resume", "`check --resume-with` finds the device's lost generator", lost_generator_is_found),
    Claim(
        "align", "`align` passes the device against a CPU, and finds another epsilon", align_tells, needs=("ruamel",)
    ),
    Claim(
        "train-bert",
        "`train` gives BERT the same bits after a kill, resumed on 2 processes",
        partial(trainer_repeats, _masked_lm),
        needs=(*TRAINER_NEEDS, "transformers"),
    ),
    Claim(
        "train-lstm", "the same for an LSTM-CRF, which `predict` runs", tagger_repeats_and_predicts, needs=TRAINER_NEEDS
    ),
    Claim("unseeded", "`check` finds the device's unseeded generator", unseeded_generator_is_found),
    Claim("ranks", "`check` passes a sound script under torchrun", ranks_pass),
    Claim("pin", "`--pin` ends all these races at once, and `diff` tells", pin_ends_races),
    Claim("pin-op", "`--pin-op` ends a race on one CPU thread", pin_op_ends_a_race),
    Claim("pin-op-gpu", "`--pin-op` says that attention has no CPU kernel", pin_op_without_cpu_kernel, "cuda"),
    Claim("not-pinned", "`--pin` names an op that it misses, with warnings ignored", pin_names_what_it_misses),
    Claim("same-bits", "`run`, `--guard` and `watch` keep the bits under a float16 scaler", watching_changes_nothing),
    Claim("forward", "`watch` finds a float16 overflow", partial(overflow_is_found, "exp", "forward")),
    Claim("backward", "`watch` finds a NaN in the backward pass", partial(overflow_is_found, "sqrt", "backward")),
    Claim("guard", "`--guard` carries a run past an overflow", guard_survives),
    Claim("audit", "`audit` passes a sound script, and finds untrained weights", audit_tells),
    Claim("sound", "`check` passes a sound script, and `report` draws it", sound_script_passes),
    Claim("ckpt", "`ckpt` inspects, converts and compares what the device saved", checkpoint_is_read),
)
