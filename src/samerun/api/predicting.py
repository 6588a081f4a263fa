"""`samerun predict`."""

from __future__ import annotations

import collections
import functools
import itertools
import json
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from samerun import tasks
from samerun.api import status
from samerun.data import outputs
from samerun.data.inputs import Entry, Input, open_input, unique
from samerun.data.options import ReadOptions
from samerun.data.source import excerpt
from samerun.errors import CheckpointError, ConfigError, DataError, SamerunError
from samerun.record import steps
from samerun.record.events import EVENTS_FILE
from samerun.record.run import MANIFEST_FILE
from samerun.report import terminal
from samerun.tasks import config_file
from samerun.tasks.columns import filled
from samerun.tasks.config import Columns
from samerun.tasks.predictor import Answer, Fields, FilePredictor, Predictor
from samerun.tasks.saved import Card, SavedModel, reading
from samerun.training.sections import Section, validated
from samerun.wording import counted, plural

_ROWS_AT_ONCE = 512
_LINES_SHOWN = 3
_LINE_EVERY_SECONDS = 10


class _Data(ReadOptions):
    text: Columns = ()


class _PredictSettings(Section):
    data: _Data = _Data()


def _likely_columns(card: Card) -> list[tuple[str | int, ...] | None]:
    """The columns to try, likeliest first. None stands for a file's only column.

    It comes before numbered columns, which would split a line of prose at its commas.
    """
    trained = card.columns or (("text",), ("tokens",))
    named = [columns for columns in trained if any(isinstance(column, str) for column in columns)]
    numbered = sorted((columns for columns in trained if columns not in named), key=len, reverse=True)
    if card.pooling is not None or len(trained[0]) == 1:
        return [*named, None, *numbered]
    return [*named, *numbered]


def _with_advice(error: DataError, *, columns_given: bool) -> DataError:
    if " column" in str(error) and not columns_given:
        return DataError(f"{error}\nTo name the columns that hold the text, use --text.")
    if "data." in str(error):
        return DataError(f"{error}\nGive such a key with --set, as in --set data.KEY=VALUE.")
    return error


def _open(path: Path, card: Card, columns: Sequence[str | int], given: ReadOptions) -> Input:
    """The settings of the training files count only where this file does not speak for itself."""
    trained = card.reading.model_copy(update=given.model_dump(exclude_none=True) | {"skip_rows": given.skip_rows})
    errors = []
    for text, options in itertools.product([columns] if columns else _likely_columns(card), (given, trained)):
        try:
            source = open_input(path, text or [0], options)
        except DataError as error:
            errors += [error] if text else []
            continue
        if text or len(source.names) == 1:
            return source
    raise _with_advice(errors[0], columns_given=bool(columns))


class _OutputColumns:
    """The output's columns: the input's, and then the task's under names that those do not have."""

    def __init__(self, source: Input, fields: Fields, *, table: bool) -> None:
        spread = {field: keys if table and keys else [None] for field, keys in fields.items()}
        places = [(field, key) for field, keys in spread.items() for key in keys]
        wanted = [field if key is None else f"{field}.{key}" for field, key in places]
        self._places = dict(zip(unique(wanted, source.names), places, strict=True))
        self.names = [*source.names, *self._places]
        self.renamed = {old: new for old, new in zip(wanted, self._places, strict=True) if old != new}

    def row(self, entry: Entry, answer: Answer) -> dict[str, Any]:
        if isinstance(answer, str):
            return {**entry.columns, **dict.fromkeys(self._places)}
        ours = {name: answer[f] if key is None else answer[f][key] for name, (f, key) in self._places.items()}
        return {**entry.columns, **ours}


def _answers(predictor: Predictor, source: Input, fill: str | None) -> Iterator[tuple[Entry, Answer]]:
    entries = source.entries()
    while chunk := list(itertools.islice(entries, _ROWS_AT_ONCE)):
        rows = (filled(entry.texts, fill) for entry in chunk)
        given = {at: texts for at, texts in enumerate(rows) if any(text.strip() for text in texts)}
        answers = dict(zip(given, predictor.predict(list(given.values())) if given else (), strict=True))
        try:
            json.dumps(answers, allow_nan=False)
        except ValueError:
            raise CheckpointError("The model's outputs are not finite, so its weights are broken.") from None
        yield from ((entry, answers.get(at, "no text")) for at, entry in enumerate(chunk))


def _summary(out: Path, rows: int, counts: Mapping[str, int], lines: Mapping[str, list[int]]) -> str:
    notes = [f"wrote {out}: {counted(rows, 'row')}"]
    for reason, count in counts.items():
        places = ", ".join(map(str, lines[reason])) + (", ..." if count > _LINES_SHOWN else "")
        notes.append(f"left {count:,} without a prediction: {reason} ({plural(count, 'line')} {places})")
    return "\n  ".join(notes)


def _write(answers: Iterator[tuple[Entry, Answer]], layout: _OutputColumns, out: Path) -> None:
    counts: collections.Counter[str] = collections.Counter()
    lines: dict[str, list[int]] = collections.defaultdict(list)
    rows, said_at = 0, time.monotonic()
    with outputs.writing(out, layout.names) as write:
        for rows, (entry, answer) in enumerate(answers, 1):
            write(layout.row(entry, answer))
            if isinstance(answer, str):
                counts[answer] += 1
                lines[answer] = [*lines[answer], entry.line][:_LINES_SHOWN]
            if rows % _ROWS_AT_ONCE == 0 and time.monotonic() - said_at > _LINE_EVERY_SECONDS:
                terminal.say(f"{rows:,} rows so far")
                said_at = time.monotonic()
        if rows == counts.total():
            raise DataError(f"No row can be predicted: {', '.join(counts) or 'there is none'}. Check --text.")
    terminal.say(_summary(out, rows, counts, lines))


def _refuse_to_overwrite(path: Path, out: Path) -> None:
    if out.exists() and path.exists() and out.samefile(path):
        raise SamerunError(f"--out is the input, {path}, which would be lost. Choose another file.")
    run = out.resolve().parent
    if (run / MANIFEST_FILE).exists() and out.resolve() in (run / EVENTS_FILE, *steps.stream_paths(run).values()):
        raise SamerunError(f"{out} is the record of a run. Choose another file.")


def _predict_rows(
    predictor: Predictor, card: Card, path: Path, out: Path, text: Sequence[str], settings: Mapping[str, Any]
) -> None:
    table = outputs.is_table(out)
    data = validated(_PredictSettings, settings).data
    columns = [int(column) if column.isdecimal() else column for column in text] or data.text
    options = ReadOptions(**data.model_dump(exclude={"text"}))
    if len(columns) > predictor.most_columns:
        raise ConfigError(
            f"--text names {len(columns)} columns, but this model reads at most {predictor.most_columns}."
        )
    source = predictor.open_own(path, columns, options) if predictor.open_own else None
    source = source or _open(path, card, columns, options)
    layout = _OutputColumns(source, predictor.fields(len(source.text_names)), table=table)
    terminal.say(f"{source.description}\n  the text is in {' and '.join(map(excerpt, source.text_names))}")
    for old, new in itertools.islice(layout.renamed.items(), _LINES_SHOWN):
        terminal.say(f"the input has a column {excerpt(old)}, so the new one is called {excerpt(new)}")
    _write(_answers(predictor, source, card.fill), layout, out)


def predict(folder: Path, path: Path, out: Path, text: Sequence[str] = (), overrides: Sequence[str] = ()) -> None:
    _refuse_to_overwrite(path, out)
    saved, settings = SavedModel.open(folder), config_file.overridden({}, overrides)
    if saved.is_outdated:
        terminal.say(f"warning: {saved.folder} is from before its run was made longer, and that has not finished")
    with reading(saved.folder):
        predictor = tasks.named(saved.card.task).predictor(saved)
    if not isinstance(predictor, FilePredictor):
        _predict_rows(predictor, saved.card, path, out, text, settings)
    elif text:
        raise ConfigError(f"--text names a column, but this model reads {predictor.reads}. Leave it out.")
    else:
        predictor.predict(path, out, settings, terminal.say)


def command(folder: Path, path: Path, out: Path, *, text: Sequence[str], overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished file is removed
    try:
        work = functools.partial(predict, folder, path, out, text, overrides)
        return status.of(work, "predicting", f"interrupted, so {out} was not written.")
    finally:
        signal.signal(signal.SIGTERM, before)
