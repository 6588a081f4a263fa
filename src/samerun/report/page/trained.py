"""What the trainer leaves besides its record: the result, and the curves that it writes for TensorBoard."""

from __future__ import annotations

import bisect
import json
import math
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samerun.errors import RecordError
from samerun.record import typed
from samerun.report.page import series
from samerun.report.page.axes import number
from samerun.report.page.content import Cell, Chart, Curve, Events, Figure, PageTable, Tone
from samerun.training.folder import BOARD_FOLDER, FORMAT, RESULT_FILE

_HEADER, _FOOTER = struct.Struct("<Q4x"), 4
_MOST_METRICS = 6
Points = tuple["array[int]", "array[float]"]


@dataclass(frozen=True)
class Trained:
    label: str
    colour: int
    metrics: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    facts: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scalars: dict[str, Points] = field(default_factory=dict)
    """By TensorBoard's tag. Their steps count the updates made, and so are one more than the record's."""

    def curve(self, tag: str, shift: int = 0) -> Curve:
        steps, values = self.scalars.get(tag, ((), ()))
        return Curve(self.label, array("q", (step + shift for step in steps)), values, self.colour)

    @property
    def guard(self) -> list[Events]:
        """The steps at which the guard acted. TensorBoard's file holds a running count of each action."""
        steps = {}
        for tag in (tag for tag in self.scalars if tag.startswith("guard/")):
            _, at, counts, _ = self.curve(tag, -1)
            rises = zip(at, counts, [0.0, *counts], strict=False)
            steps[tag.removeprefix("guard/")] = [step for step, count, before in rises if count > before]
        return series.guard_events(steps)

    @property
    def scores(self) -> str:
        beside = {name: f" (baseline {number(value)})" for name, value in self.baseline.items()}
        return ", ".join(f"{name} {number(value)}{beside.get(name, '')}" for name, value in self.metrics.items())


def _records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own reader checks each record's sums in Python, which takes minutes for a long run."""
    data, at = path.read_bytes(), 0
    while at + _HEADER.size <= len(data):
        start = at + _HEADER.size
        at = start + _HEADER.unpack_from(data, at)[0] + _FOOTER
        if at <= len(data):  # else a kill cut it short
            yield data[start : at - _FOOTER]


def _scalars(folder: Path) -> dict[str, Points]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto import event_pb2

    scalars: dict[str, Points] = {}
    for path in sorted(folder.glob("events.out.tfevents.*.samerun")):
        try:
            for event in map(event_pb2.Event.FromString, _records(path)):
                if event.HasField("session_log"):  # a resume: these steps are taken again
                    for steps, values in scalars.values():
                        kept = bisect.bisect_left(steps, event.step)
                        del steps[kept:], values[kept:]
                for value in event.summary.value:
                    steps, values = scalars.get(value.tag) or scalars.setdefault(value.tag, (array("q"), array("d")))
                    if not steps or event.step > steps[-1]:
                        steps.append(event.step)
                        values.append(value.simple_value)
        except DecodeError as error:
            raise RecordError(f"{path} is damaged") from error
    return scalars


def _result(path: Path) -> dict[str, Any]:
    def scores(values: Mapping[str, Any]) -> dict[str, float]:
        return {name: math.nan if value is None else float(value) for name, value in values.items()}

    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) != FORMAT:
            raise RecordError(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade samerun.")
        best, speed = fields.get("best") or {}, float(fields["samples_per_second"])
        return {
            "metrics": scores(fields["metrics"]),
            "baseline": scores(fields["baseline"]),
            "best": scores(best.get("metrics", {})),
            "best_step": typed.whole(best["step"]) if best else None,
            "facts": [("samples a second", f"{speed:,.1f}"), ("fingerprint", str(fields["fingerprint"]))],
            "warnings": list(map(str, fields["warnings"])),
        }
    except typed.MALFORMED as error:
        raise RecordError(f"{path} is cut short or damaged ({error!r}). Copy the folder again.") from error


def read(folder: Path, label: str, colour: int) -> Trained:
    result = _result(folder / RESULT_FILE) if (folder / RESULT_FILE).exists() else {}
    scalars, reason = {}, f"it has none in {BOARD_FOLDER}/"
    try:
        scalars = _scalars(folder / BOARD_FOLDER)
    except ImportError:
        reason = "TensorBoard is missing (pip install tensorboard)"
    except RecordError as error:
        reason = str(error)
    notes = [] if scalars else [f"The gradient norms and evaluations of {label} are not shown: {reason}."]
    return Trained(label, colour, **result, notes=notes, scalars=scalars)


def _score_row(run: Trained, name: str) -> list[Cell]:
    value, baseline, best = run.metrics[name], run.baseline.get(name), run.best.get(name)
    gain, tone = "", Tone.BAD if math.isnan(value) else Tone.PLAIN
    if baseline is not None and math.isfinite(value - baseline):
        gain = ("+" if value > baseline else "") + number(value - baseline)
        tone = Tone.GOOD if (value < baseline if "loss" in name else value > baseline) else Tone.BAD
    ends = [each for each in (value, baseline) if each is not None and math.isfinite(each)]
    full = max([1.0, *ends])
    drawn = math.isfinite(value) and min(ends) >= 0
    return [
        Cell(name),
        Cell("", tone, bar=(value / full, ends[1] / full if len(ends) > 1 else None) if drawn else None),
        Cell(number(value)),
        Cell("" if baseline is None else number(baseline)),
        Cell(gain, tone),
        Cell("" if best is None else number(best)),
        Cell("" if best is None else f"{run.best_step:,}"),
    ]


def scores(runs: Sequence[Trained]) -> list[Figure]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    several = len(runs) > 1
    rows = [
        ([Cell(run.label)] if several else []) + _score_row(run, name)
        for name in names
        for run in runs
        if name in run.metrics
    ]
    head = (["run"] if several else []) + ["metric", "", "final", "baseline", "difference", "best model", "at step"]
    caption = "On the validation data. The bar is the final model, and the mark is the baseline."
    return [PageTable("Metrics", head, rows, caption, range(2 + several, len(head)))] if rows else []


def curves(runs: Sequence[Trained]) -> list[Figure]:
    events = series.merged([each for run in runs for each in run.guard])
    norms = [run.curve("train/gradient_norm", -1) for run in runs]
    lanes = ", and the lanes show what the guard did" if events else ""
    charts = [Chart("Gradient norm", norms, events=events, caption=f"The norm is taken before clipping{lanes}.")]
    tags = dict.fromkeys(tag for run in runs for tag, (steps, _) in run.scalars.items() if len(steps) > 1)
    for tag in [tag for tag in tags if tag.startswith("valid/")][:_MOST_METRICS]:
        name = tag.removeprefix("valid/")
        baselines = {run.baseline[name] for run in runs if math.isfinite(run.baseline.get(name, math.nan))}
        level = ("baseline", baselines.pop()) if len(baselines) == 1 else None
        charts.append(Chart(f"Validation {name}", [run.curve(tag) for run in runs], level=level, half=True))
    charts.append(Chart("Learning rate", [run.curve("train/lr", -1) for run in runs], half=True))
    return [*series.charts(*charts)]
