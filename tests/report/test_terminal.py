"""On the terminal users' text stays text, and colour is only for those who want it."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import pytest
from records import record
from typer.testing import CliRunner

from samerun.cli import app
from samerun.findings import Diagnosis, Finding, Kind, Stage, Verdict
from samerun.report import terminal

ODD = "[bold red]:smile:[/oops] 中文\x1b[31m\x1b]0;title\x07\r\x08\x9b2J\u202e\u2028\udcff"
SHOWN = r"[bold red]:smile:[/oops] 中文\x1b[31m\x1b]0;title\x07\r\x08\x9b2J\u202e\u2028\udcff"
PROGRESS = """
from samerun.report import terminal, training
with training.TrainingProgress() as progress:
    progress.begin(0, 2)
    progress.advance(2, 0.5, 8)
with terminal.TerminalProgress() as progress:
    progress.begin(1, "record")
"""


def diagnosis(text):
    words = dict.fromkeys(("evidence", "op", "module", "file", "code", "workaround"), text)
    finding = Finding(Kind.CLOCK, text, text, stage=Stage.FORWARD, line=1, details=(text,), **words)
    return Diagnosis(Verdict.DIVERGED, "diverged", tensors=(text,), findings=(finding,), notes=(text,), folder=text)


def test_markup_and_control_characters_are_shown_and_not_obeyed(capsys):
    terminal.show(diagnosis(ODD))
    terminal.say(ODD)
    said = capsys.readouterr()
    assert (said.out.count(SHOWN), said.err) == (12, f"samerun: {SHOWN}\n")


def test_a_line_break_in_a_name_forges_no_line(capsys):
    terminal.show(diagnosis("a\nidentical: all is well"))
    assert not re.search("^identical", capsys.readouterr().out, re.M)


def test_the_colours_of_a_scripts_output_are_dropped(capsys):
    terminal.say("it failed.\nIts last output:\n  \x1b[1;31mValueError\x1b[0m")
    assert capsys.readouterr().err.endswith("\n  ValueError\n")


def printed(arguments, *, on_terminal, **variables):
    settings = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
    environment = {name: value for name, value in os.environ.items() if name not in settings}
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([sys.executable, *arguments], env=environment | {"TERM": "xterm"} | variables, **streams):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # how a terminal says that it has ended
            while data := os.read(ours, 1 << 16):
                output += data
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize("words", [pytest.param("diverged", marks=pytest.mark.slow), "step 2/2"])
def test_styles_are_only_for_a_terminal_without_no_color(tmp_path, words):
    runs = [record(tmp_path / str(loss), [loss]) for loss in (1.0, 2.0)]
    arguments = ["-m", "samerun", "diff", *runs] if words == "diverged" else ["-c", PROGRESS]
    styled, piped = (printed(arguments, on_terminal=on_terminal) for on_terminal in (True, False))
    plain = printed(arguments, on_terminal=True, NO_COLOR="1")
    assert all(words in output for output in (styled, piped, plain))
    assert re.search(r"\x1b\[[\d;]*m", styled) and not re.search(r"\x1b\[[\d;]*m", plain)
    assert "\x1b" not in piped and "\r" not in piped


def test_forced_colour_brings_no_animation(monkeypatch, capsys):
    for name in ("NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-color")
    with terminal.TerminalProgress() as progress:
        progress.begin(1, "record")
        progress.advance(5)
    assert capsys.readouterr().err == "\x1b[2mrun 1: record\x1b[0m\n\n"


@pytest.mark.parametrize(("typed", "offered"), [("rep", "report"), ("check --resu", "--resume-with")])
def test_the_shell_is_offered_commands_and_options(typed, offered):
    words = {"COMP_WORDS": f"samerun {typed}", "COMP_CWORD": str(len(typed.split()))}
    result = CliRunner().invoke(app, prog_name="samerun", env={"_SAMERUN_COMPLETE": "complete_bash", **words})
    assert result.output.split() == [offered]


def test_a_closed_pipe_changes_neither_the_status_nor_the_json(tmp_path):
    runs = [record(tmp_path / name, [1.0]) for name in "ab"]
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "samerun", "diff", *runs, "--json", tmp_path / "result.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "identical"


@pytest.mark.parametrize(("options", "times"), [("--layers 2", 3), ("--layers 2 " * 9 + "--end", 1)])
def test_a_long_command_is_shown_once(options, times):
    command = f"python train.py {options}"
    finding = Finding(Kind.CLOCK, "varies", "seed it", workaround=f"samerun run --pin -- {command}")
    notes = (f"On a GPU, use: samerun run --pin -- {command}",)
    text = terminal.as_text(Diagnosis(Verdict.DIVERGED, "diverged", findings=(finding, finding), notes=notes))
    assert (text.count(command), text.count("--pin -- <the same command>")) == (times, 3 - times)
