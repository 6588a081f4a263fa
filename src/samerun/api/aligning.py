"""`samerun align`."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from samerun import system
from samerun.api.diagnosing import conclude
from samerun.diagnose import folders
from samerun.diagnose.commands import parse_command
from samerun.errors import SamerunError
from samerun.findings import Diagnosis
from samerun.report import terminal


def align(
    ref: str,
    port: str,
    *,
    steps: int = 20,
    mapping: Path | None = None,
    timeout: float | None = None,
    out: Path | None = None,
    json_file: Path | None = None,
) -> Diagnosis:
    """Find where the training that the command `port` starts first departs from that of `ref`, within `steps` steps.

    `mapping` is a YAML file that gives, for parameters of the port, the reference's.
    """

    def diagnose() -> Diagnosis:
        system.require_probe()
        from samerun.diagnose.port import align as aligning
        from samerun.diagnose.port import mapping_file

        commands = parse_command(ref, "--ref", "python ref.py"), parse_command(port, "--port", "python port.py")
        if steps < 1:
            raise SamerunError(f"--steps is {steps}, but at least one step must be compared.")
        given = {} if mapping is None else mapping_file.read(mapping)
        folder = folders.new_folder("align", out)
        with terminal.TerminalProgress() as progress:
            diagnosis = aligning.align(*commands, folder, progress, steps=steps, mapping=given, timeout=timeout)
        return dataclasses.replace(diagnosis, folder=os.path.relpath(folder))

    return conclude(diagnose, json_file)
