"""`samerun report`, and the page that a diagnosis leaves in its folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from samerun.errors import RecordError, SamerunError, explain
from samerun.findings import Diagnosis
from samerun.record import drafts
from samerun.record.run import MANIFEST_FILE
from samerun.report import result_file, terminal
from samerun.report.page import diagnoses, rendering, runs

PAGE_FILE = "report.html"
_FOLDERS_SUGGESTED = 3


def _is_run(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file()


def _require_records(folder: Path) -> None:
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise RecordError(f"{folder} {cause}. Give the folder of a check, a watch, an align, a run or a train.")
    if _is_run(folder) or diagnoses.is_diagnosis(folder):
        return
    inner = [str(path) for path in sorted(folder.iterdir()) if _is_run(path) or diagnoses.is_diagnosis(path)]
    advice = f"Give the folders in it, such as {', '.join(inner[-_FOLDERS_SUGGESTED:])}"
    advice = advice if inner else "Make some with: samerun run --out DIR -- COMMAND"
    raise RecordError(f"{folder} holds no records of samerun. {advice}")


def _require_writable(html: Path) -> None:
    if not html.parent.is_dir() or (html.exists() and not html.is_file()):
        raise SamerunError(f"--html {html} cannot be written: give a file in a folder that exists.")
    if html.exists() and html.stat().st_size and html.suffix.lower() not in (".html", ".htm"):
        raise SamerunError(f"--html {html} would overwrite a file that is not named .html. Choose another name.")


def report(folders: Sequence[Path], html: Path) -> None:
    """Write one page on these folders. Those of `run` and `train` are compared with the first of them."""
    _require_writable(html)
    distinct = list({folder.resolve(): folder for folder in folders}.values())
    for folder in distinct:
        _require_records(folder)
    recorded = [folder for folder in distinct if _is_run(folder)]
    sections = [diagnoses.section(folder, result_file.load(folder)) for folder in distinct if folder not in recorded]
    sections += [runs.section(recorded)] if recorded else []
    drafts.write_text(html, rendering.render(sections))


def command(folders: Sequence[Path], html: Path) -> int:
    """Returns the exit status, which tells whether the page was written, whatever is on it."""
    try:
        report(folders, html)
    except SamerunError as error:
        terminal.say(str(error))
        return 2
    except OSError as error:
        terminal.say(f"{html} was not written: {explain(error).replace('--out', '--html')}")
        return 2
    terminal.show_page(html)
    return 0


def leave_page(diagnosis: Diagnosis, folder: Path) -> None:
    section = diagnoses.section(folder, result_file.save(diagnosis, folder))
    drafts.write_text(folder / PAGE_FILE, rendering.render([section]))
    terminal.show_page(folder / PAGE_FILE)
