"""A run's folder: `run.json`, the steps and the results of each process, and the events."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import xxhash

from samerun import __version__
from samerun.errors import RecordError
from samerun.record import FORMAT, drafts, secrets, typed
from samerun.record.events import EVENTS_FILE, Event, Training, read_events
from samerun.record.results import Result, count_evaluations, read_results, results_path, results_paths
from samerun.record.steps import Step, read_steps, stream_path, stream_paths

MANIFEST_FILE = "run.json"
E = TypeVar("E")


class Ending(str, Enum):
    UNFINISHED = "unfinished"
    """Still running, or samerun was killed."""
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    """Stopped between two steps, as planned."""
    TIMED_OUT = "timed-out"
    BROKEN = "broken"
    """The probe failed, so steps may be missing."""


@dataclass(frozen=True)
class RunManifest:
    command: list[str]
    """With a placeholder for each value that is not plainly harmless."""
    started: str
    host: dict[str, str]
    ending: Ending = Ending.UNFINISHED
    exit_status: int | None = None
    seconds: float = 0.0
    steps: dict[str, int] = field(default_factory=dict)
    """Per stream."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Per file, so that a record that was cut or changed later is not taken for a shorter run."""
    samerun: str = __version__
    evaluations: dict[str, int] | None = None
    """Per stream of results. None in a record of format 1, which holds steps alone."""
    timed: tuple[str, ...] = ()
    """The keys of the results that `check` has shown to vary with elapsed time alone. They are not compared."""

    def write(self, folder: Path) -> None:
        drafts.write_text(folder / MANIFEST_FILE, json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1))

    def sealed(self, folder: Path, ending: Ending, exit_status: int | None, seconds: float) -> RunManifest:
        streams, results = stream_paths(folder), results_paths(folder)
        files = [*streams.values(), *results.values(), *folder.glob(EVENTS_FILE)]
        return dataclasses.replace(
            self,
            ending=ending,
            exit_status=exit_status,
            seconds=round(seconds, 3),
            steps={name: _count_steps(path) for name, path in streams.items()},
            evaluations={name: count_evaluations(path) for name, path in results.items()},
            checksums={path.name: checksum(path) for path in files},
        )


def _count_steps(path: Path) -> int:
    with path.open("rb") as file:
        return sum(line.startswith(b'{"step"') and line.endswith(b"\n") for line in file)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: RunManifest
    output: str = ""
    """The end of what the command printed. It may hold secrets, so it is never stored."""
    loaded: bool = False
    """It was not recorded just now, so every value in it is checked."""

    @classmethod
    def load(cls, folder: Path) -> Run:
        manifest = _read_manifest(folder)
        files = [folder / Path(name).name for name in manifest.checksums]
        for path, expected in zip(files, manifest.checksums.values(), strict=True):
            if not os.path.isfile(path) or checksum(path) != expected:
                state = "was cut short or changed" if os.path.isfile(path) else "has gone missing"
                raise RecordError(f"{path} {state} since it was recorded. Copy the record again, or record anew.")
        streams = stream_paths(folder)
        if manifest.ending is not Ending.UNFINISHED:  # a process that outlived the command may have added one
            streams = {name: path for name, path in streams.items() if path in files}
        steps = {name: _count_steps(path) for name, path in streams.items()}
        results = {name: count_evaluations(path) for name, path in results_paths(folder).items() if path in files}
        unsealed = {*folder.glob(EVENTS_FILE)} - {*files} if steps or results else ()
        described = steps == manifest.steps and results == (manifest.evaluations or {})
        if manifest.ending is not Ending.UNFINISHED and (unsealed or not described):
            raise RecordError(f"{folder / MANIFEST_FILE} does not describe the files beside it. Copy the record again.")
        command = secrets.redact_command(manifest.command)  # an older record may hold secrets
        return cls(folder, dataclasses.replace(manifest, command=command, steps=steps), loaded=True)

    @property
    def ending(self) -> Ending:
        return self.manifest.ending

    @property
    def step_count(self) -> int:
        return max(self.manifest.steps.values(), default=0)

    def steps(self, stream: str) -> Iterator[Step]:
        return read_steps(stream_path(self.folder, stream)) if stream in self.manifest.steps else iter(())

    @property
    def has_results(self) -> bool:
        """Whether the record would hold evaluations and saved models, if the run made any."""
        return self.manifest.evaluations is not None

    @property
    def evaluation_count(self) -> int:
        return sum((self.manifest.evaluations or {}).values())

    @property
    def is_empty(self) -> bool:
        return not (self.step_count or self.evaluation_count)

    @property
    def result_streams(self) -> list[str]:
        return list(self.manifest.evaluations or ())

    def results(self, stream: str) -> Iterator[Result]:
        return read_results(results_path(self.folder, stream)) if stream in self.result_streams else iter(())

    @cached_property
    def _events(self) -> list[Event]:
        return list(read_events(self.folder, checked=self.loaded))

    def events(self, cls: type[E]) -> list[E]:
        return [event for event in self._events if isinstance(event, cls)]

    @property
    def environment(self) -> dict[str, str]:
        """The host's facts, and those of the first training process."""
        first = min(self.events(Training), key=lambda event: event.stream, default=None)
        return secrets.redact_facts({**self.manifest.host, **(first.environment if first else {})})


def _read_manifest(folder: Path) -> RunManifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        cause = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        raise RecordError(f"{folder} is not a run: {cause}. Make one with: samerun run --out DIR -- COMMAND")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) not in range(1, FORMAT + 1):
            raise RecordError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade samerun.")
        return typed.built(RunManifest, fields)
    except (OSError, *typed.MALFORMED) as error:
        raise RecordError(f"{path} is cut short or damaged ({error}). Copy the record again.") from error
