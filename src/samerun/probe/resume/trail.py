"""Follow lost state from the checkpoint to the next step, statement by statement, and try the statements of a fix.

Only the functions that save, load or lead to the step are followed. What a function below them does is charged to the
statement that calls it, which is where the user would put a fix.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from samerun.callsite import Site, is_users, user_file, user_frames, user_site, user_stack
from samerun.frameworks.position import own_work, running
from samerun.patching import announce
from samerun.probe.core import variables
from samerun.probe.core.lines import LineWatcher
from samerun.probe.resume import values
from samerun.probe.resume.generators import Generators
from samerun.probe.session import Session
from samerun.record.credentials import may_name_a_secret
from samerun.record.resume import STATE_FOLDER, ResumePlan
from samerun.record.resume_trail import (
    SAVED,
    Followed,
    Insertion,
    Part,
    Snapshot,
    Stored,
    Trail,
    start_of,
    statement_at,
)

_MOST_SNAPSHOTS = 16
"""Of one value. In the unbroken run each is a copy on disk."""
_start_of = functools.cache(start_of)


def _statement(frame: FrameType) -> Site:
    site = user_site(frame)
    assert site is not None
    return _start_of(site)


def _namespace(frame: FrameType) -> dict[str, Any]:
    """The frame's names, and the modules that the code of a fix may need to import."""
    return {**sys.modules, "np": sys.modules.get("numpy"), **frame.f_globals, **frame.f_locals}


def _beginnings(expression: str) -> Iterator[str]:
    """As in `a.b[0]`, `a.b` and `a`."""
    node = ast.parse(expression, mode="eval").body
    yield ast.unparse(node)
    while isinstance(node, ast.Attribute | ast.Subscript):
        yield ast.unparse(node := node.value)


class _Reach:
    """How the running code can name a followed value's owner."""

    def __init__(self, name: str, frames: list[FrameType]) -> None:
        """Raises while its function is not running."""
        function, _, self.name = name.rpartition(":")
        root = list(_beginnings(self.name))[-1]
        if function:
            self.frame = next(each for each in frames if each.f_code.co_name == function)
        else:
            self.frame = next((each for each in frames if root in each.f_globals), frames[0])
        self._names, self._is_global = _namespace(self.frame), not function

    def value(self, code: str = "{name}") -> Any:
        return eval(code.format(name=self.name), self._names)

    def from_innermost(self, frames: list[FrameType]) -> tuple[FrameType, str]:
        """A function that was handed the owner, or an object that leads to it, has a name of its own for that."""
        beginnings = [(text, eval(text, self._names)) for text in _beginnings(self.name)]
        for frame in reversed(frames[frames.index(self.frame) + 1 :]):
            for text, thing in beginnings:
                alias = next((name for name, value in frame.f_locals.items() if value is thing), None)
                # Assigning to a function's own name for a value would leave the caller's variable as it is.
                if alias and (text != self.name or _has_state(thing)):
                    return frame, alias + self.name.removeprefix(text)
            shares_globals = self._is_global and frame.f_globals is self.frame.f_globals
            if shares_globals and (len(beginnings) > 1 or _has_state(beginnings[0][1])):
                return frame, self.name
        return self.frame, self.name


def _has_state(thing: object) -> bool:
    """It is restored by a method or an attribute, and not by assigning to its name."""
    return any(hasattr(type(thing), name) for name in ("state_dict", "get_state", "getstate", "bit_generator"))


class TrailFollower:
    def __init__(self, session: Session, plan: ResumePlan, lines: LineWatcher, generators: Generators) -> None:
        self.values: values.Values
        """Set once the script has imported a framework."""
        self._session, self._plan, self._generators = session, plan, generators
        self._trail = Trail([], [], [], [])
        self._active = self._has_ended = False
        self._frames: dict[FrameType, Site] = {}
        """The followed frames that are running, and the statement that each is at."""
        self._functions: dict[CodeType, bool] = {}
        self._checkpoint_statement: Site | None = None
        self._latest: dict[Followed, tuple[dict[str, Part], object]] = {}
        self._counts: Counter[Followed] = Counter()
        self._waiting: list[Insertion] = []
        self._threads: dict[threading.Thread, Site | None] = {}
        """Those that were alive at the last look, oldest first, each with the statement that started it."""
        if plan.follows or plan.insertions:
            lines.leaving.append(self._at_line)
            lines.returning.append(self._returning)
        if plan.follows and plan.capture:
            for module in (pickle, json):
                for function in ("dump", "dumps"):
                    announce(module, function, 0, ("obj",), self._dumping)

    def _is_at_checkpoint(self) -> bool:
        return self._plan.capture and self._plan.follows and self._session.steps == self._plan.describe_at

    def writing(self) -> None:
        if self._is_at_checkpoint() and not self._active and user_stack() == self._plan.saved_from:
            with self._session.guarded(), own_work():
                self._begin()
                self._look(list(self._frames), at_checkpoint=True)

    def reading(self, path: str) -> None:
        if path in self._plan.checkpoint_files and not self._has_ended and hasattr(self, "values") and user_frames():
            with self._session.guarded(), own_work():
                is_first = not self._active
                self._begin()
                if is_first:
                    self._look(list(self._frames), always=True)
                if path == self._plan.checkpoint_files[-1] and self._checkpoint_statement is None:
                    self._checkpoint_statement = _statement(user_frames()[-1])
                    self._waiting = list(self._plan.insertions)

    def _begin(self) -> None:
        if not self._active:
            self._threads = dict.fromkeys(threading.enumerate())
        self._active = True
        self._frames = {frame: _statement(frame) for frame in user_frames()}
        self._functions |= {frame.f_code: True for frame in self._frames}

    def step_opens(self) -> None:
        if self._active and self._plan.follows:
            self._session.report(self._trail)

    def backward_begins(self) -> None:
        if self._active:
            self._active, self._has_ended, self._frames = False, True, {}

    def _is_followed(self, code: CodeType) -> bool:
        if code not in self._functions:
            lines = {line for _, _, line in code.co_lines()} - {code.co_firstlineno}
            file = user_file(code.co_filename)
            self._functions[code] = any(each.file == file and each.line in lines for each in self._plan.opened_from)
        return self._functions[code]

    def _at_line(self, _left: Site | None, frame: FrameType) -> None:
        if self._active and not own_work.active and not running.modules and self._is_followed(frame.f_code):
            statement = _statement(frame)
            if self._frames.get(frame) != statement:
                with self._session.guarded(), own_work():
                    self._insert(frame, statement)
                    self._statement_ended(frame)
                    self._frames[frame] = statement

    def _returning(self, frame: FrameType, _value: object) -> None:
        if frame in self._frames and not own_work.active:
            with self._session.guarded(), own_work():
                self._insert(frame, None)
                self._statement_ended(frame)
                del self._frames[frame]

    def _statement_ended(self, frame: FrameType) -> None:
        if (statement := self._frames.get(frame)) is None:
            return
        is_read = statement == self._checkpoint_statement and statement not in self._trail.statements
        if statement not in self._trail.statements:
            self._trail.statements.append(statement)
        frames = [each for each in user_frames() if each in self._frames]
        self._look(frames, at_checkpoint=is_read, always=statement in self._plan.loaded_at)

    def _read(self, followed: Followed, frames: list[FrameType]) -> tuple[Any, Any, FrameType, str]:
        """The value, its owner, and the innermost frame that can name the owner, with that name."""
        if self._generators.is_global(followed.name):
            return eval(followed.read, _namespace(frames[-1])), None, frames[-1], ""
        reach = _Reach(followed.name, frames)
        return reach.value(followed.read), reach.value(), *reach.from_innermost(frames)

    def _parts(self, followed: Followed, value: object) -> dict[str, Part]:
        return self.values.parts(value, hide_numbers=may_name_a_secret(followed.name))

    def _look(self, frames: list[FrameType], *, at_checkpoint: bool = False, always: bool = False) -> None:
        statement = self._frames[frames[-1]]
        assigned = statement_at(statement).assigns if statement in self._trail.statements else ()
        thread_from = next(filter(None, reversed(self._threads.values())), None)
        self._threads = {thread: self._threads.get(thread, statement) for thread in threading.enumerate()}
        for followed in self._plan.followed:
            value, owner, frame, name, parts = None, None, frames[-1], "", {}
            with contextlib.suppress(Exception):  # it does not exist yet, or is half built
                value, owner, frame, name = self._read(followed, frames)
                parts = self._parts(followed, value)
            before, former = self._latest.get(followed, (parts, owner))
            self._latest[followed] = parts, owner
            replaced = former is not owner and (followed.read != "{name}" or parts != before)
            # Assigning the value that a variable has already would still undo a fix before it.
            changed = replaced or parts != before or name in assigned
            if (changed or at_checkpoint or always) and self._counts[followed] < _MOST_SNAPSHOTS:
                self._counts[followed] += 1
                if self._plan.capture and parts:
                    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                        values.store(_kept(self._session.folder, len(self._trail.snapshots)), self.values.freeze(value))
                place, is_numpy = self._frames[frame], values.is_from_numpy(value)
                snapshot = Snapshot(followed, statement, place, name, parts, changed, replaced, at_checkpoint, is_numpy)
                self._trail.snapshots.append(snapshot._replace(thread_from=thread_from))

    def _dumping(self, thing: object) -> None:
        if self._is_at_checkpoint() and is_users(sys._getframe(2)):  # past the function that announces the call
            with self._session.guarded(), own_work():
                self.serializing(thing)

    def serializing(self, thing: object) -> None:
        """Note which of the followed values the script is about to save."""
        if not self._is_at_checkpoint() or not (frames := user_frames()):
            return
        contents = self.values.parts(thing)
        self._trail.keys.extend(key for key in values.keys_of(thing) if key not in self._trail.keys)
        for followed in self._plan.followed:
            with contextlib.suppress(Exception):
                parts = self.values.parts(self._read(followed, frames)[0])
                self._trail.stored.append(Stored(followed, _statement(frames[-1]), *_search(followed, parts, contents)))

    def _insert(self, frame: FrameType, following: Site | None) -> None:
        for insertion in [each for each in self._waiting if _is_due(each, self._frames.get(frame), following)]:
            self._waiting.remove(insertion)
            names = _namespace(frame)
            try:
                if insertion.snapshot is not None:
                    names[SAVED] = self.values.thaw(values.fetch(_kept(self._plan.donor or "", insertion.snapshot)))
                former = dict(names)
                exec(insertion.code, names)
            except Exception:  # the fix does not work
                self._session.halt(differed=True)
            for name in former:
                if names[name] is not former[name]:
                    variables.assign(frame, name, names[name])


def _is_due(insertion: Insertion, left: Site | None, following: Site | None) -> bool:
    file, first = insertion.place
    was_within, is_within = (
        site is not None and site.file == file and first <= site.line <= insertion.last_line
        for site in (left, following)
    )
    return is_within if insertion.before else was_within and not is_within


def _kept(folder: Path | str, index: int) -> Path:
    return Path(folder, STATE_FOLDER, f"snapshot{index}.pickle")


def _search(followed: Followed, parts: dict[str, Part], contents: dict[str, Part]) -> tuple[str | None, str]:
    """Where a saved object holds all parts of a value, or else in which other type it holds them."""
    first = next(iter(parts))
    starts = [path.removesuffix(first) for path in contents if path.endswith(first)]
    if not first and not parts[first].value.startswith("#"):  # any counter may happen to equal this number
        starts = [start for start in starts if start.endswith(f'["{followed.name.replace(":", ".").split(".")[-1]}"]')]
    for start in starts:
        if all(contents.get(start + path) == part for path, part in parts.items()):
            return start, ""
    for start in starts if first else ():
        pairs = ((contents.get(start + path, part).dtype, part.dtype) for path, part in parts.items())
        if dtypes := [stored for stored, live in pairs if stored != live]:
            return None, dtypes[0]
    return None, ""
