"""Feed spoilt files to one of samerun's readers: python scripts/fuzz tables --out FOLDER

A fault is any exception but samerun's own, a crash, a use that takes over 3 s of processor time or 1 GB of memory, or a
damaged record that compares as identical. One input for each distinct fault is kept in FOLDER, and --replay tries
those again. A mutant that draws a new message from the reader is mutated further.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from mutations import mutated
from readers import READERS, resealed

from samerun.errors import SamerunError

_SECONDS, _MEMORY = 3, 1 << 30
_LARGEST_PARENT = 30_000


class Hang(BaseException):
    pass


def _on_hang(_number: int, _frame: object) -> None:
    raise Hang


def _signature(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/samerun/" in frame.filename]
    if isinstance(error, Hang | RecursionError):  # these strike anywhere within the code at fault
        return f"{type(error).__name__} in {Path(frames[-1].filename).name if frames else 'the harness'}"
    where = f"{Path(frames[-1].filename).name}:{frames[-1].name}:{frames[-1].line}" if frames else "the harness"
    return f"{type(error).__name__} at {where}"


def _outcomes(reader: str, folder: Path, seed: Path, scratch: Path, seconds: float) -> Iterator[tuple[str, str]]:
    """For each use that fails, where it did; and the traceback, unless it was with a clear error."""
    for use in READERS[reader](folder, seed, scratch):
        signal.setitimer(signal.ITIMER_VIRTUAL, 10 * seconds)  # which kills: native code may never run a handler
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                use()
        except SamerunError as error:
            yield _signature(error) + _signature(error.__cause__ or error), ""
        except (Exception, Hang) as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            yield _signature(error), "".join(traceback.format_exception(error, limit=-12))[-5000:]
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Fuzzer:
    def __init__(self, reader: str, out: Path) -> None:
        self.reader, self.seeds, self.faults = reader, out / "seeds", out / "faults"
        self.input, self.scratch, self.tried = out / "input", out / "scratch", multiprocessing.Value("q", lock=False)
        if not self.seeds.exists():
            shutil.rmtree(draft := out / "draft", ignore_errors=True)
            draft.mkdir(parents=True)
            subprocess.run([sys.executable, Path(__file__).with_name("seeds.py"), reader, draft], check=True)
            draft.rename(self.seeds)
        for folder in (self.faults, self.scratch):
            folder.mkdir(exist_ok=True)
        os.fsync = lambda _: None
        signal.signal(signal.SIGPROF, _on_hang)
        for seed in self.seeds.iterdir():  # this also imports what the reader needs
            assert not [text for _, text in self.outcomes(seed, 0) if text], seed

    def outcomes(self, folder: Path, seconds: float = _SECONDS) -> list[tuple[str, str]]:
        return list(_outcomes(self.reader, folder, self.seeds / folder.name, self.scratch, seconds))

    def keep(self, signature: str, text: str) -> None:
        if not (home := self.faults / hashlib.sha1(signature.encode()).hexdigest()[:8]).exists():
            shutil.copytree(self.input, home)
            (home / "fault.txt").write_text(f"{signature}\n{text}", "utf-8", "backslashreplace")

    def lay(self, name: str, files: dict[str, bytes]) -> Path:
        shutil.rmtree(self.input, ignore_errors=True)
        for file, content in files.items():
            (path := self.input / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return self.input / name

    def fuzz(self, rng: random.Random, goes_on: Callable[[], bool]) -> None:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + _MEMORY, resource.RLIM_INFINITY))
        originals = [
            (seed.name, {str(path.relative_to(seed)): path.read_bytes() for path in seed.rglob("*") if path.is_file()})
            for seed in sorted(self.seeds.iterdir())
        ]
        parents, seen = list(originals), set()
        while goes_on():
            name, files = rng.choice(originals if rng.random() < 0.7 else parents)
            files = dict(files)
            for file in rng.choices(sorted(files), k=rng.choice((1, 1, 1, 2, 3))):
                files[file] = mutated(file, files[file], rng)
            if len(files) > 3 and rng.random() < 0.03:
                del files[rng.choice(sorted(files))]
            found = self.outcomes(self.lay(name, files := resealed(files) if rng.random() < 0.7 else files))
            self.tried.value += 1
            for signature, text in found:
                if text:
                    self.keep(signature, text)
                elif signature not in seen and max(map(len, files.values())) < _LARGEST_PARENT:
                    seen.add(signature)
                    parents.append((name, files))

    def run(self, seconds: float, inputs: int, seed: int) -> None:
        """In a child, so that a crash is just another fault."""
        deadline, before = time.monotonic() + seconds, sum(os.times()[2:4])

        def goes_on() -> bool:
            return time.monotonic() < deadline and self.tried.value < inputs

        while goes_on():
            rng = random.Random(f"{seed} {self.tried.value}")
            (child := multiprocessing.get_context("fork").Process(target=self.fuzz, args=(rng, goes_on))).start()
            child.join()
            if child.exitcode:
                self.tried.value += 1
                self.keep(f"the process ended with status {child.exitcode}", "")
        spent = sum(os.times()[2:4]) - before
        print(f"{self.reader}: {self.tried.value:,} inputs in {spent:.0f} s of processor time")

    def replay(self) -> int:
        """Returns how many of the kept inputs still fail."""
        failing, homes = 0, sorted(self.faults.iterdir())
        for home in homes:
            found = dict(pair for pair in self.outcomes(next(home.glob("*/"))) if pair[1])
            failing += bool(found)
            for signature, text in found.items():
                print(home.name, signature, "|", re.sub(r"\s+", " ", ascii(text.strip().splitlines()[-1]))[:120])
        print(f"{self.reader}: {failing} of {len(homes)} kept inputs fail")
        return failing


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("reader", choices=READERS)
parser.add_argument("--out", type=Path, required=True, help="for the seeds and the faults")
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--inputs", type=int, default=sys.maxsize, help="stop after so many")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--replay", action="store_true")
options = parser.parse_args()
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
fuzzer = Fuzzer(options.reader, options.out.resolve() / options.reader)
if not options.replay:
    fuzzer.run(options.seconds, options.inputs, options.seed)
sys.exit(fuzzer.replay() > 0)
