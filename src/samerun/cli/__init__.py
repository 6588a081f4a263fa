"""The command line. Each command imports its work only when it runs, so that `--help` is instant."""

import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from samerun import __version__
from samerun.cli import ckpt, training
from samerun.cli.ckpt import JsonFile

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

_WITHOUT_SCRIPT = ("train", "predict", "ckpt", "diff", "report")
"""The other commands start the user's script, and must encode each path as the script does."""
_TAKES_COMMAND = {"allow_interspersed_args": False}
Command = Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", hidden=True)]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Folder for the records.  [default: a new one under .samerun/]")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"samerun {__version__}")
        raise typer.Exit


@app.callback()
def _samerun(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find out why a PyTorch or PaddlePaddle training run does not repeat.

    Exit status: 0 nothing wrong; 1 a fault found; 2 bad input, or no conclusion.
    """


def _step_limit(text: str) -> int | None:
    if text == "all":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise typer.BadParameter(f"{text!r} is neither a positive whole number nor 'all'.", param_hint="--steps")
    return int(text)


@app.command(context_settings=_TAKES_COMMAND)
def check(
    command: Command = None,
    steps: Annotated[str, typer.Option(metavar="N|all", help="How many steps to compare.")] = "200",
    runs: Annotated[int, typer.Option(metavar="N", min=2, help="How many runs must agree.")] = 2,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", min=0.001, help="Seconds that one run may take.")
    ] = None,
    resume_with: Annotated[
        str | None, typer.Option(metavar='"CMD"', help="Test the resume: stop after a checkpoint, and go on with CMD.")
    ] = None,
    patch: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Try edits until the runs agree, and save them for patch -p1.")
    ] = None,
    out: Out = None,
    json_file: JsonFile = None,
) -> None:
    """Tell whether a script repeats, and if not, why.

    Runs COMMAND, your unchanged training command, several times. For example: samerun check -- python train.py
    """
    from samerun import api

    limit = _step_limit(steps)
    diagnosis = api.check(
        command or [],
        steps=limit,
        runs=runs,
        timeout=timeout,
        resume_with=resume_with,
        patch=patch,
        out=out,
        json_file=json_file,
    )
    raise typer.Exit(diagnosis.exit_status)


@app.command(context_settings=_TAKES_COMMAND)
def audit(
    command: Command = None,
    steps: Annotated[str, typer.Option(metavar="N|all", help="How many steps to audit.")] = "200",
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND[:FILE:LINE]", help="Report this finding only as a note. May be repeated."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", min=0.001, help="Seconds that the run may take.")
    ] = None,
    out: Out = None,
    json_file: JsonFile = None,
) -> None:
    """Find the silent mistakes in one run of a script.

    Runs COMMAND, your unchanged training command, once. For example: samerun audit -- python train.py
    """
    from samerun import api

    limit = _step_limit(steps)
    diagnosis = api.audit(
        command or [], steps=limit, timeout=timeout, accept=accept or [], out=out, json_file=json_file
    )
    raise typer.Exit(diagnosis.exit_status)


@app.command(context_settings=_TAKES_COMMAND)
def watch(
    command: Command = None,
    steps: Annotated[str, typer.Option(metavar="N|all", help="How many steps to watch.")] = "all",
    stop: Annotated[bool, typer.Option("--stop", help="End the training at the first non-finite step.")] = False,
    resume_with: Annotated[
        str | None, typer.Option(metavar='"CMD"', help="If a rerun is needed, start it from a checkpoint with CMD.")
    ] = None,
    out: Out = None,
    json_file: JsonFile = None,
) -> None:
    """Find the op and line that make a training run overflow.

    Runs COMMAND as your real training, and explains a NaN as it happens. For example: samerun watch -- python train.py
    """
    from samerun import api

    diagnosis = api.watch(
        command or [], steps=_step_limit(steps), stop=stop, resume_with=resume_with, out=out, json_file=json_file
    )
    raise typer.Exit(diagnosis.exit_status)


@app.command()
def align(
    ref: Annotated[str, typer.Option(metavar='"CMD"', help="The command that is taken to be right.")],
    port: Annotated[str, typer.Option(metavar='"CMD"', help="The command that should compute the same.")],
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="How many steps to compare.")] = 20,
    mapping: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML that says which parameters belong together.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", min=0.001, help="Seconds that one run may take.")
    ] = None,
    out: Out = None,
    json_file: JsonFile = None,
) -> None:
    """Find where two commands stop computing the same: a port, another split of the batch, a switch, a served model.

    Runs both unchanged scripts, torch or Paddle. For example: samerun align --ref "python a.py" --port "python b.py"
    """
    from samerun import api

    diagnosis = api.align(ref, port, steps=steps, mapping=mapping, timeout=timeout, out=out, json_file=json_file)
    raise typer.Exit(diagnosis.exit_status)


@app.command(context_settings=_TAKES_COMMAND)
def run(
    command: Command = None,
    pin: Annotated[bool, typer.Option("--pin", help="Pin every source of variation that can be pinned.")] = False,
    pin_op: Annotated[
        list[str] | None, typer.Option(metavar="OP", help="Run this op on one CPU thread. May be repeated.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Seed for what the script leaves unseeded; implies --pin.")
    ] = None,
    guard: Annotated[
        bool,
        typer.Option("--guard", help="Skip non-finite updates, clip spikes, and roll back after repeated trouble."),
    ] = False,
    out: Out = None,
) -> None:
    """Record one run at full length; with --pin, make it repeat.

    Runs COMMAND once, keeps its outputs, and exits as it does. For example: samerun run --pin -- python train.py
    """
    from samerun import api

    pin = pin or seed is not None
    status = api.run(command or [], pin=pin, pin_ops=pin_op or [], seed=seed or 0, guard=guard, out=out)
    if status < 0:  # die of the same signal, so that a scheduler sees what it would have seen
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


@app.command()
def diff(
    run_a: Annotated[Path, typer.Argument(help="The folder of a recorded run.")],
    run_b: Annotated[Path, typer.Argument(help="The folder of another.")],
    json_file: JsonFile = None,
) -> None:
    """Compare two recorded runs.

    Shows the first differing step and tensors, and what differed in versions, hardware, threads, flags and arguments.
    """
    from samerun import api

    raise typer.Exit(api.diff(run_a, run_b, json_file=json_file).exit_status)


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Folders of any diagnosis, of a run or of a train.")
    ],
    html: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")],
) -> None:
    """Draw records as one page that works offline.

    Runs are compared with the first of them. For example: samerun report before after --html page.html
    """
    from samerun.api import reporting

    raise typer.Exit(reporting.command(folders, html))


app.command()(training.train)
app.command()(training.predict)
app.add_typer(ckpt.app, name="ckpt")


def _use_utf8() -> None:
    """In an ASCII locale, switch to UTF-8, so that Chinese files and columns can be named. May restart the process."""
    if sys.getfilesystemencoding() != "ascii":
        return
    if sys.argv[1:] and sys.argv[1] in _WITHOUT_SCRIPT and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper) and output.encoding == "ascii":
            output.reconfigure(encoding="utf-8", errors=output.errors)


def main() -> None:
    _use_utf8()
    try:
        app(prog_name="samerun")
    except Exception:
        import traceback

        traceback.print_exc()
        raise SystemExit(2) from None  # Python's own status would be 1, which means that a fault was found
