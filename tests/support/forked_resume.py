"""Test a resume with every run in a fork, and edit a script as the printed fix says."""

import contextlib
import dataclasses
import re
import shutil
import textwrap
from pathlib import Path
from types import SimpleNamespace

from samerun.callsite import Site
from samerun.diagnose.resume.diagnosis import _ResumeCheck
from samerun.record.plan import Pins, Source
from samerun.record.resume_trail import statement_at
from samerun.record.run import Ending

_OURS = ("output.txt", "errors.txt")


class ForkedLab:
    """Stands in for a lab. A run whose purpose begins with `times_out` is said to have timed out."""

    def __init__(self, server, project, records, times_out):
        self.runs, self.changes, self.wrong_loads, self.side_effects = 0, {}, {}, {}
        self.progress = SimpleNamespace(say=lambda text: None)
        self._server, self._project, self._records, self._times_out = server, project, records, times_out

    def trial(self, purpose, plan, *, command=("train.py",), files=None, keep=False, **_):
        self.runs += 1
        folder, before = self._records / f"run-{self.runs}", set(self._project.rglob("*"))
        for path, kept in (files or {}).items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(kept, path)
        # Without a journal, it takes a pin to make the probe follow files.
        plan = dataclasses.replace(plan, pins=Pins((Source.PROCESS_ID,)), leftovers=tuple(files or ()))
        run = self._server.run(self._project, folder, command, plan)
        self.changes[folder] = {}
        for index, path in enumerate(sorted(set(self._project.rglob("*")) - before, reverse=True)):
            if path.is_dir():
                path.rmdir()
            elif path.name in _OURS:
                path.rename(folder / path.name)
            elif keep:
                self.changes[folder][str(path)] = path.rename(folder / f"kept-{index}")
            else:
                path.unlink()
        if self._times_out and purpose.startswith(self._times_out):
            return dataclasses.replace(run, manifest=dataclasses.replace(run.manifest, ending=Ending.TIMED_OUT))
        return run


def diagnose(server, project, *, times_out=None):
    """`project` must be the working folder. Its train.py resumes with `--resume`."""
    shutil.rmtree(records := project.with_name("records"), ignore_errors=True)
    lab = ForkedLab(server, project, records, times_out)
    return _ResumeCheck(lab, ["train.py"], ["train.py", "--resume"], 200).diagnose()


# What a fix saves goes into a second file beside the script's own, since that may be written in any way.
_PREAMBLE = """\
import os, pickle, sys
extra, passed = {{}}, set()
def keep(key, value):
    extra[key] = value
    with open("extra.json", "wb") as file:
        pickle.dump(extra, file)
def is_due(fix):
    is_first = fix not in passed
    passed.add(fix)
    return is_first and "--resume" in sys.argv
def whole():
    with open("extra.json" if os.path.exists("extra.json") else os.devnull, "rb") as file:
        return {{**({load}), **(pickle.load(file) if file.peek() else {{}})}}
"""
_STEP = re.compile(r"(save|run) (`.*?`) (at|after|before) train\.py:(\d+)")


def _indent(line):
    return line[: len(line) - len(line.lstrip())]


def follow(findings, project, load="{}"):
    """Put each statement of the fixes where they say. `load` is code that reads the script's own checkpoint."""
    script = project / "train.py"
    lines = script.read_text().splitlines(keepends=True)
    above = [""] * (len(lines) + 1)
    steps = _STEP.findall("; ".join(finding.fix for finding in findings))
    for verb, codes, where, number in sorted(steps, key=lambda step: step[2] != "after"):
        statement = statement_at(Site(str(script), int(number)))
        index, indent = statement.first - 1, _indent(lines[statement.first - 1])
        if where == "after":
            index = statement.last
            with contextlib.suppress(IndexError):
                indent = _indent(lines[index]) if lines[index - 1].rstrip().endswith(":") else indent
        for code in re.findall("`(.*?)`", codes):
            if verb == "save":
                text = re.sub(r"checkpoint\[(.*?)\] = (.*)", r"keep(\1, \2)", code)
            else:
                text = f"if is_due({code!r}):\n    {code.replace('checkpoint[', 'whole()[')}"
            above[index] += textwrap.indent(text + "\n", indent)
    body = "".join(before + line for before, line in zip(above, [*lines, ""], strict=True))
    script.write_text(_PREAMBLE.format(load=load) + body)
