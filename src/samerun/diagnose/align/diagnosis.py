"""`samerun align`: choose how to compare the two commands, and give the verdict.

Two scripts that train are compared op by op, which pairs the weights of any two models but needs the same batches in
one eager process. One script under two settings is compared by sample, which needs the same model but takes any split
of the batch. So are two scripts that only infer. Either way hands over to the other where it cannot decide.
"""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samerun.diagnose import verdicts
from samerun.diagnose.align.by_op import ByOp
from samerun.diagnose.align.by_sample.diagnosis import BySample, redrawn_mask
from samerun.diagnose.align.by_sample.evidence import OtherModel
from samerun.diagnose.align.by_sample.runs import SampleRuns
from samerun.diagnose.align.runs import AlignRuns
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, Lab, LabProgress, open_lab, remarks
from samerun.errors import SamerunError
from samerun.findings import Diagnosis, Kind, Verdict
from samerun.record.plan import AlignPlan
from samerun.wording import counted


def script_of(command: Sequence[str]) -> str:
    """The script or module that a command runs, whichever launcher starts it."""
    words = shlex.split(command[2]) if list(command[:2]) == ["sh", "-c"] and len(command) == 3 else list(command)
    scripts = [os.path.abspath(word) for word in words if word.endswith((".py", ".sh"))]
    modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
    return next(iter([*scripts, *modules[-1:], shlex.join(words)]))


@dataclass
class _Comparison:
    lab: Lab
    ref: Sequence[str]
    port: Sequence[str]
    folder: Path
    plan: AlignPlan
    timeout: float | None

    def __post_init__(self) -> None:
        self._same_script = script_of(self.ref) == script_of(self.port)
        self._kind = Kind.SPLIT_MISMATCH if self._same_script else Kind.PORT_MISMATCH
        self._runs = SampleRuns(self.lab, self.ref, self.port, self.folder, self.plan.steps, self.timeout)

    def _by_sample(self) -> Diagnosis:
        return BySample(self._runs, self.folder, same_script=self._same_script).diagnose()

    def _by_op(self, other_model: OtherModel | None = None) -> Diagnosis:
        runs = AlignRuns(self.lab, self.ref, self.port, self.folder, self.plan, self.timeout)
        try:
            result = ByOp(runs, self.folder, self.plan, self._kind).diagnose()
        finally:
            runs.close()
        if result.try_by_sample and other_model is None:
            try:
                return self._by_sample()
            except OtherModel as error:
                other_model = error
        if result.obstacle:
            advice = (
                "The script must build the same weights under both settings, and the whole model on every rank."
                if self._same_script
                else "First compare the two scripts without this setting, and then one script with and without it."
            )
            return verdicts.inconclusive(
                f"{result.obstacle}. That is followed only where both sides have the same model"
                f"{f', but {other_model}' if other_model else ', in the same framework'}. {advice}"
            )
        if result.diagnosis.verdict is Verdict.ALIGNED:
            return redrawn_mask(self._runs, result.recomputes, self._kind) or result.diagnosis
        return result.diagnosis

    def diagnose(self) -> Diagnosis:
        try:
            if not self._same_script or self.plan.mapping:
                return self._by_op()
            try:
                return self._by_sample()
            except OtherModel as error:
                return self._by_op(error)
        except SamerunError as error:
            return verdicts.inconclusive(str(error))
        finally:
            self._runs.close()


def align(
    ref: Sequence[str],
    port: Sequence[str],
    folder: Path,
    progress: LabProgress,
    *,
    steps: int,
    mapping: dict[str, list[str]],
    timeout: float | None,
) -> Diagnosis:
    plan = AlignPlan("ref", str(folder.absolute() / "tape"), steps, mapping=mapping)
    with open_lab(ref, folder, progress, timeout) as lab:
        progress.say(f"Comparing up to {counted(steps, 'step')} of both commands. {WHAT_IS_UNDONE}")
        diagnosis = _Comparison(lab, ref, port, folder, plan, timeout).diagnose()
    said = (*diagnosis.notes, *remarks(lab), *dict.fromkeys(lab.workspace.notes))
    return replace(diagnosis, notes=said, runs=lab.runs)
