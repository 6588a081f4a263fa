"""What the commands do with each kind of input. Each function lists its uses of a spoilt copy of a seed."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from seeds import EXAMPLES

from samerun.errors import SamerunError

Uses = Iterator[Callable[[], object]]


class FalsePass(Exception):
    pass


def _text_file(folder: Path) -> Path:
    return next(path for path in folder.iterdir() if path.name.replace(".", "-") == folder.name)


def checkpoints(folder: Path, seed: Path, scratch: Path) -> Uses:
    from samerun.checkpoints import compare, summary, writing
    from samerun.report import checkpoints as report

    def inspect() -> None:
        report.show_summary(found := summary.summarise(folder), tensors=True)
        report.write_json(report.summary_fields(found), scratch / "out.json")

    def diff(other: Path) -> None:
        report.show_comparison(found := compare.compare(folder, other))
        report.write_json(report.comparison_fields(found), scratch / "out.json")

    def convert(name: str) -> None:
        report.show_converted(writing.convert_file(folder, scratch / name, writing.Hints(linear=["*0.w*"]), force=True))

    yield from (inspect, partial(diff, seed), partial(diff, folder))
    yield from (partial(convert, f"out.{suffix}") for suffix in ("pt", "pdparams", "safetensors"))


def _fingerprints(run: Path) -> list[list[object]]:
    """A last line without its line break is no step."""
    lines = (line for path in sorted(run.glob("steps-*.jsonl")) for line in path.read_bytes().split(b"\n")[:-1])
    parts = ("batch", "loss", "gradients", "weights")
    return [[entry.get(part) for part in parts] for entry in map(json.loads, lines) if "step" in entry]


def records(folder: Path, seed: Path, scratch: Path) -> Uses:
    from samerun.api import reporting
    from samerun.diagnose.diff import diff
    from samerun.findings import Verdict
    from samerun.record.run import Run
    from samerun.report import as_json, terminal

    def compare(run: Path, other: Path) -> None:
        terminal.show(result := diff(Run.load(run), Run.load(other)))
        as_json.encode(as_json.fields(result))
        if result.verdict is Verdict.IDENTICAL:
            ours, theirs = _fingerprints(run), _fingerprints(other)
            ends = None if result.complete else result.steps
            if ours[:ends] != theirs[:ends] or not all(map(any, ours)):
                raise FalsePass(result.summary)

    yield partial(reporting.report, [folder], scratch / "page.html")
    if (seed / "run.json").exists():
        yield partial(reporting.report, [seed, folder], scratch / "page.html")
        yield from (partial(compare, folder, other) for other in (seed, folder))


def tables(folder: Path, _seed: Path, scratch: Path) -> Uses:
    from samerun.data import inputs, outputs
    from samerun.data.options import ReadOptions
    from samerun.data.tables import open_table

    def train(*columns: str | int) -> None:
        table = open_table(_text_file(folder), columns)
        "".join(cell for row in table.rows() for cell in row.cells).encode()  # as a tokenizer does
        table.describe()

    def predict(name: str, column: str | int) -> None:
        source = inputs.open_input(_text_file(folder), [column], ReadOptions())
        with outputs.writing(scratch / name, source.names) as write:
            for entry in source.entries():
                write(entry.columns)

    yield from (partial(train, "text", "label"), partial(train, 0), partial(train, 0, 1))
    yield from (partial(predict, "out.csv", "text"), partial(predict, "out.jsonl", 0))


def labels(folder: Path, _seed: Path, _scratch: Path) -> Uses:
    from samerun.data import conll, images, labelled_images, regions, untagged
    from samerun.data.options import ReadOptions

    def predict() -> None:
        if source := untagged.open_untagged(path, (), ReadOptions()):
            list(source.entries())

    def detect() -> None:
        checked = labelled_images.check(regions.LabelReader(None).read(path))
        labelled_images.listed([*checked.faults, *checked.remarks])
        for image in {image.path for image in checked.images}:
            images.read(image)

    if (path := _text_file(folder)).suffix != ".conll":
        yield detect
        return
    yield lambda: [sentence.in_characters() for sentence in conll.read(path).sentences]
    yield from (partial(conll.read, path, 1, 3), predict)


def configs(folder: Path, _seed: Path, _scratch: Path) -> Uses:
    from samerun.api import training
    from samerun.diagnose.align import mapping_file

    path = _text_file(folder)
    os.chdir(EXAMPLES)  # where the data files are
    if path.stem == "mapping":
        yield partial(mapping_file.read, path)
    else:
        yield partial(training.read_config, path, ())
        yield partial(training.read_config, path, ("train.steps=3", "optimizer.groups.0.lr=1"))


READERS = {reader.__name__: reader for reader in (checkpoints, records, tables, labels, configs)}


def resealed(files: dict[str, bytes]) -> dict[str, bytes]:
    """With checksums that fit, as if the fault had been there when the files were written."""
    import xxhash

    from samerun.checkpoints import own

    files = dict(files)
    for name in [name for name in files if Path(name).name in ("run.json", own.MANIFEST_FILE)]:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, SamerunError):
            fields = json.loads(files[name])
            for each in fields["checksums"]:
                fields["checksums"][each] = xxhash.xxh3_64_hexdigest(files[str(Path(name).with_name(each))])
            if fields.pop("seal", None):
                fields["seal"] = own._seal(fields)
            files[name] = json.dumps(fields).encode()
    return files
