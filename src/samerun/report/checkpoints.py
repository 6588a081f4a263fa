"""What `samerun ckpt` found, as terminal text and JSON."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samerun.checkpoints import optimizers
from samerun.checkpoints.stored import shape_text, some
from samerun.checkpoints.summary import Inventory, Summary, Use
from samerun.findings import Verdict
from samerun.patching import override
from samerun.record import secrets
from samerun.report import as_json
from samerun.report.terminal import Screen

if TYPE_CHECKING:
    from samerun.checkpoints.differences import Comparison
    from samerun.checkpoints.writing import Converted

FORMAT = 1
_TWO_VALUES = re.compile(r"(?![\d,]+ of [\d,]+ values|equal as numbers)(holds |)(.*?) against (.*)", re.DOTALL)
"""How a difference reads that is not between two tensors."""
_DIFFERENCES_SHOWN = 30
_COLOURS = {Verdict.IDENTICAL: "green", Verdict.DIVERGED: "red", Verdict.INCONCLUSIVE: "yellow"}
_USES = {
    Use.EXACT_RESUME: "an exact resume",
    Use.RESUME: "a resume, but not an exact one",
    Use.WARM_START: "a warm start only",
    Use.NOTHING: "nothing on its own",
}
_SETTINGS_SHOWN = ("lr", "betas", "momentum", "alpha", "rho", "eps", "weight_decay")


class _Lines(Screen):
    def __init__(self) -> None:
        super().__init__(sys.stdout)

    @override
    def line(self, *pieces: str | tuple[str, str]) -> None:
        """A name from a file must not be able to forge a line of the report."""
        styled = ((piece, "") if isinstance(piece, str) else piece for piece in pieces)
        super().line(*((words.replace("\n", "\\n").replace("\x1b", "\\x1b"), style) for words, style in styled))

    def notes(self, notes: tuple[str, ...]) -> None:
        for note in notes:
            self.line(("note: ", "bold"), note)


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _pairs(values: Mapping[str, Any]) -> str:
    return some((f"{key}={f'{v:.6g}' if isinstance(v, float) else v}" for key, v in values.items()), 10)


def _weights(held: Inventory) -> str:
    types = ", ".join(f"{count} {dtype}" for dtype, count in held.dtypes.items())
    text = f"{held.tensors} tensors ({types}), {held.parameters:,} values"
    text += f", under '{held.weights_key}'" if held.weights_key else ""
    text += f", with the prefix {held.prefix}" if held.prefix else ""
    return text + (f", in {held.layout}'s layout" if held.layout not in (None, held.framework) else "")


def _optimizer(held: Inventory) -> str:
    name = optimizers.title(held.optimizer_variant or held.optimizer or "unknown kind")
    if held.optimizer == "adam" and not held.optimizer_variant:
        name = "Adam or a relative, such as AdamW"
    settings = {key: held.optimizer_settings[key] for key in _SETTINGS_SHOWN if key in held.optimizer_settings}
    return f"{name}, with state for {held.optimizer_parameters} parameters" + (
        f"; {_pairs(settings)}" if settings else ""
    )


def _rows(held: Inventory) -> dict[str, str | None]:
    has_optimizer = held.optimizer_parameters is not None
    classes = some(held.unknown_classes, 12)
    at = "" if held.scheduler_step is None else f", at step {held.scheduler_step}"
    return {
        "weights": _weights(held) if held.tensors and "weights" not in held.missing else None,
        "optimizer": _optimizer(held) if has_optimizer else None,
        "step": str(held.step) if held.step is not None else "not saved" if has_optimizer else None,
        "epoch": None if held.epoch is None else str(held.epoch),
        "scheduler": f"saved{at}" if held.scheduler else None,
        "generators": ", ".join(held.generators),
        "scaler": "saved" if held.scaler else None,
        "other": _pairs({key: value for key, value in held.values.items() if key not in ("epoch", "global_step")}),
        "classes": f"{classes} (named in the file, never run)" if classes else None,
    }


def show_summary(summary: Summary, *, tensors: bool = False) -> None:
    screen, own, whole = _Lines(), summary.own, summary.with_siblings or summary.own

    def rows(pairs: Mapping[str, str | None]) -> None:
        for label, text in pairs.items():
            if text:
                screen.line((f"  {label:<11}", "cyan"), text)

    screen.line((f"{summary.path}: ", "bold"), f"{own.role.value}, {own.format}, {_size(own.size)}")
    names = (str(file.relative_to(summary.path)) if summary.path in file.parents else file.name for file in own.files)
    rows({"files": some(names, 8) if len(own.files) > 1 else None, **_rows(own)})
    if whole is not own:
        screen.line(f"beside it, {some((file.name for file in whole.files if file not in own.files), 8)}:")
        rows({label: text for label, text in _rows(whole).items() if text != _rows(own)[label]})
    use = ("with the files beside it, " if whole.good_for is not own.good_for else "") + _USES[whole.good_for]
    screen.line(("good for: ", "bold"), use, f". Missing: {', '.join(whole.missing)}." if whole.missing else ".")
    screen.notes(summary.notes)
    width = min(max(map(len, summary.shapes), default=0), 80)
    for name, (dtype, shape) in summary.shapes.items() if tensors else ():
        screen.line(f"  {name:<{width}}  {dtype:<8}  {shape_text(shape)}")


def show_comparison(comparison: Comparison) -> None:
    screen, differences = _Lines(), comparison.differences
    kinds = [difference.kind.value for difference in differences]
    part = f" in the {comparison.part.value}" if comparison.part else ""
    headline = {
        Verdict.IDENTICAL: f"identical{part}: all {comparison.compared} entries agree",
        Verdict.DIVERGED: f"different: {', '.join(f'{kinds.count(kind)} {kind}' for kind in dict.fromkeys(kinds))}"
        f" ({comparison.compared} entries compared)",
        Verdict.INCONCLUSIVE: f"inconclusive: {comparison.compared} entries agree, but not all could be compared",
    }[comparison.verdict]
    screen.line((headline, f"bold {_COLOURS[comparison.verdict]}"))
    rank = {kind: index for index, kind in enumerate(dict.fromkeys(kinds))}
    worst_first = sorted(differences, key=lambda one: (rank[one.kind.value], "/" in one.name, -(one.relative or 0)))
    for difference in worst_first[:_DIFFERENCES_SHOWN]:
        screen.line((f"  {difference.kind.value:<11}", "cyan"), f"{difference.name}: {difference.detail}")
    if len(differences) > _DIFFERENCES_SHOWN:
        screen.line(f"  and {len(differences) - _DIFFERENCES_SHOWN} more: --json lists them all")
    for reason in comparison.skipped:
        screen.line(("not compared: ", "yellow"), reason)
    screen.notes(comparison.notes)


def show_converted(converted: Converted) -> None:
    screen = _Lines()
    for path, holds in converted.written.items():
        screen.line((f"wrote {path}: ", "bold"), holds)
    screen.notes(converted.notes)


def _without_secrets(name: str, value: Any) -> Any:
    """Scripts save their arguments in their checkpoints, so texts are treated as in a recorded command."""
    return secrets.redact_value(name.rpartition(".")[2], value) if isinstance(value, str) else value


def summary_fields(summary: Summary) -> dict[str, Any]:
    def fields(held: Inventory) -> dict[str, Any]:
        values = {name: _without_secrets(name, value) for name, value in held.values.items()}
        named = dataclasses.asdict(held) | {"values": values}
        return {"file_format" if key == "format" else key: value for key, value in named.items()}

    return {
        "path": summary.path,
        **fields(summary.own),
        "with_siblings": summary.with_siblings and fields(summary.with_siblings),
        "shapes": {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in summary.shapes.items()},
        "notes": summary.notes,
    }


def comparison_fields(comparison: Comparison) -> dict[str, Any]:
    fields = dataclasses.asdict(comparison)
    for difference in fields["differences"]:
        if difference["kind"].value == "changed" and (found := _TWO_VALUES.fullmatch(difference["detail"])):
            values = (_without_secrets(difference["name"], each.strip("'")) for each in found.groups()[1:])
            difference["detail"] = found[1] + " against ".join(values)
    return {"verdict": comparison.verdict, **fields}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, enum.Enum):
        return value.value
    return str(value) if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)) else value


def write_json(fields: Mapping[str, Any], path: Path) -> None:
    as_json.write(_plain({"format": FORMAT, **fields}), path)
