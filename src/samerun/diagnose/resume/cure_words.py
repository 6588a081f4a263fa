"""Put a cure into words: what the trails show of each piece, and the statements that were tried."""

from __future__ import annotations

import re
from collections.abc import Sequence

from samerun.callsite import Site, place
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.courses import Course
from samerun.diagnose.resume.fixes import Action, Edit, FixSearch, is_cast, is_generator, is_named_in
from samerun.diagnose.resume.messages import LossExplanation, listed, title
from samerun.record.resume import StateRole
from samerun.record.resume_trail import SAVED, Part, Snapshot, source_of, start_of, statement_at
from samerun.wording import enumerated


def _after(site: Site) -> str:
    return place(Site(site.file, statement_at(site).last))


def _label(subscripts: str) -> str:
    """The last key in `["state"][0]["step"]`."""
    return next(reversed(re.findall(r'\["(.*?)"\]', subscripts)), "")


def _differing(found: dict[str, Part], wanted: dict[str, Part]) -> list[str]:
    return [path for path, part in wanted.items() if found.get(path) != part]


def _contrast(course: Course, found: Snapshot, wanted: Snapshot) -> str:
    """Both values of the numbers that differ, or else the names of the tensors that do."""
    if course.piece.role is StateRole.GENERATOR:
        return ""
    paths = [path for path in _differing(found.parts, wanted.parts) if not _label(path).startswith("_")]
    pairs = ((_label(path), found.parts.get(path, Part("#")).value, wanted.parts[path].value) for path in paths)
    numbers = [
        f"{label or 'it'} is {ours} instead of {theirs}" for label, ours, theirs in pairs if "#" not in ours + theirs
    ]
    if numbers:
        return f": {listed(list(dict.fromkeys(numbers)))}"
    if labels := list(dict.fromkeys(filter(None, map(_label, paths)))):
        return f": {listed(labels)} {'differ' if len(labels) > 1 else 'differs'}"
    return ""


def _is_bare_rate(course: Course) -> bool:
    """A learning rate that the optimizer's state dict does not hold."""
    return course.piece.role is StateRole.SETTINGS and course.piece.wanted.saved_with is None


def _types(course: Course) -> tuple[str, str, str]:
    """The parts whose type has changed, their type at the save, and their type after the resume."""
    kept, found = course.kept.parts, course.point.parts
    paths = [path for path in kept if path in found and kept[path].dtype != found[path].dtype]
    labels = [f"`{label}`" for label in dict.fromkeys(filter(None, map(_label, paths)))]
    return listed(labels) or "it", kept[paths[0]].dtype or "a number", found[paths[0]].dtype or "a number"


def _change(course: Course) -> str:
    point, draws = course.point, course.piece.role is StateRole.GENERATOR
    if point.replaced and course.piece.role is not StateRole.VARIABLE:
        return f"{place(point.statement)} then replaces it with a new one"
    return f"{place(point.statement)} then {'draws from it or seeds it' if draws else 'changes it'}"


def _when_saved(course: Course) -> str:
    point, restored, loaded_at = course.point, course.restored, course.piece.found.loaded_at
    contrast = _contrast(course, point, course.kept)
    if course.is_saved_early:
        times = f"at {place(course.at_save.place)}, before {place(course.kept.statement)} changes it"
        return f"is saved too early, {times}, and the resumed run leaves that line out{contrast}"
    if restored is not None:
        return f"is restored at {place(restored.statement)}, but {_change(course)}{contrast}"
    if is_cast(course):
        parts, before, after = _types(course)
        return f"is saved in full, but {place(point.statement)} casts {parts} from {before} to {after}"
    if loaded_at is not None:
        effect = "does not bring it back" if point.changed else "changes nothing"
        text = f"is saved in full, but the load at {place(loaded_at)} {effect}{contrast}"
        if "strict=False" in source_of(loaded_at):
            text += ". With `strict=False`, it passes over every key that does not match"
        return text
    if point.changed and course.piece.role is StateRole.VARIABLE:
        return f"is saved, but {place(point.statement)} gives it another value{contrast}"
    if course.piece.role is StateRole.VARIABLE:  # it may be another variable of the same name and value that is saved
        return f"is not loaded, though `checkpoint{course.subscripts}` holds its value{contrast}"
    where = f" at {place(course.stored.statement)}" if course.stored else ""
    return f"is saved{where}, but not loaded{contrast}"


def _when_not_saved(course: Course) -> str:
    point, stored, loaded_at = course.point, course.stored, course.piece.found.loaded_at
    contrast = _contrast(course, point, course.kept)
    if stored is not None and stored.dtype:
        live = next(part.dtype for part in course.kept.parts.values() if part.dtype not in ("", stored.dtype))
        return (
            f"is saved as {stored.dtype} at {place(stored.statement)}, but trains in {live}, so it comes back rounded"
        )
    if loaded_at is not None and not _is_bare_rate(course):
        cause = "is saved only in part, or with other values" if stored else "does not come back as it was"
        return f"{cause}. After the load at {place(loaded_at)}{contrast.replace(':', ',', 1) or ' it differs'}"
    was_there = any(each.parts for each in course.resumed[:-1])
    if point.changed and was_there and course.piece.role is StateRole.VARIABLE:
        return f"gets another value at {place(point.statement)} than it had at the checkpoint{contrast}"
    numbers = contrast if " instead of " in contrast else ""
    return f"is {'never saved with the checkpoint' if stored else 'not restored'}{numbers}"


def _history(course: Course, search: FixSearch) -> str:
    """A sentence without its subject."""
    point, role = course.point, course.piece.role
    is_saved = course.subscripts is not None or course.restored is not None
    text = _when_saved(course) if is_saved else _when_not_saved(course)
    is_array = role is StateRole.VARIABLE and any(part.dtype and "#" in part.value for part in point.parts.values())
    if is_array and point.replaced and not course.changes_before_step and is_named_in(point.name, search.opening_code):
        text += f". It is fetched ahead of the step that uses it, and on resume {place(point.statement)} fetches anew"
    if role is StateRole.GENERATOR and not is_saved:
        if course.piece.wanted.site:
            text += f", and training draws from it at {place(course.piece.wanted.site)}"
        if point.changed:
            text += f". Until {place(point.statement)}, the resumed run draws numbers that the unbroken one does not"
    return text


def _subject(edit: Edit) -> str:
    assert edit.piece is not None
    if edit.course and _is_bare_rate(edit.course):
        return f"the learning rate of `{edit.name}`"
    return title(edit.piece, edit.name)


def _restore_messages(edits: Sequence[Edit], search: FixSearch) -> list[str]:
    subjects: dict[str, list[Edit]] = {}
    for edit in edits:
        if edit.course is not None and edit.action is Action.RESTORE:
            subjects.setdefault(_history(edit.course, search), []).append(edit)
    messages = []
    for text, group in subjects.items():
        first, *others = map(_subject, group)
        subject = re.sub("^the ", "The ", first) + (f", like {enumerated(others)}," if others else "")
        messages.append(f"{subject} {text}.")
    return messages


def _position_message(edit: Edit, search: FixSearch) -> str:
    if edit.piece is None:
        return f"`{edit.name}` starts again from its beginning."
    found, wanted = edit.piece.found.entries[""], edit.piece.wanted.entries[""]
    if edit.action is Action.SHIFT:
        return f"This loop starts with {title(edit.piece)} at {found} instead of {wanted}."
    offsets = [f"`{each.name}` is {each.piece.found.entries['']}" for each in search.alternatives if each.piece]
    if len(offsets) > 1:
        return f"The batches that are done are skipped twice: {enumerated(offsets)}, and one of these is enough."
    return f"It skips too far, since `{edit.name}` is {found} instead of {wanted}."


def _tried(search: FixSearch) -> list[Edit]:
    return [edit for cure in search.cures for edit in cure.edits]


def _slots(search: FixSearch) -> dict[Edit, str]:
    """Where the checkpoint holds each piece, or a key that neither the script nor another fix uses."""
    slots, taken = {}, set(search.keys)
    for edit in _tried(search):
        if edit.course is None:
            continue
        if edit.course.subscripts is not None:
            slots[edit] = f"checkpoint{edit.course.subscripts}"
            continue
        generator = edit.course.piece.global_generator
        words = generator.name.lower().split("_") if generator else re.findall(r"\w+", edit.name.removeprefix("self."))
        key = "lr" if _is_bare_rate(edit.course) else "_".join(words[-2:])
        while key in taken:
            key += "_state"
        taken.add(key)
        slots[edit] = f'checkpoint["{key}"]'
    return slots


def _when(edit: Edit, search: FixSearch) -> str:
    """A statement was tried once, and a generator was put back after the batches were skipped."""
    site, last = edit.insertion.place, edit.insertion.last_line
    statement = statement_at(site)
    if edit.insertion.before:
        text, is_in_loop = f"before {place(site)}", len(statement.loops) > 1  # the statement is a loop itself
    else:
        text = f"after {'the loop that ends at ' if last > statement.last else ''}{place(Site(site.file, last))}"
        is_in_loop = any(end > last for _, end in statement.loops)
    skips = (each for each in _tried(search) if each.action is Action.SKIP)
    if is_generator(edit) and any(each.insertion.place == site for each in skips):
        text += ", once the batches are skipped"
    if is_in_loop or search.is_called_in_loop(site):
        text += ", the first time only"
    return text


def _refuses_numpy(load: str) -> bool:
    return "torch.load(" in load and not re.search(r"weights_only\s*=\s*False", load)


def _fix(edits: Sequence[Edit], search: FixSearch, checkpoint: ResumePoint) -> str:
    moves: dict[Site, list[str]] = {}
    saves: dict[str, list[str]] = {}
    loads: dict[str, list[str]] = {}
    remarks, main_file = [], start_of(checkpoint.saved_at or Site("", 0))
    slots, read_at = _slots(search), search.read_at
    for edit in edits:
        course, slot = edit.course, slots.get(edit, "")
        if course is not None:
            kept, early = course.kept, course.is_saved_early
            value = kept.followed.read.format(name=kept.name)
            if early and course.subscripts is not None and course.point.parts == course.at_save.parts:
                moves.setdefault(kept.place, []).append(f"`{value}`")  # the script saves and loads it already
                continue
            if early or course.subscripts is None:
                where = (
                    f"after {_after(kept.place)}, and write the checkpoint only then"
                    if early
                    else f"at {place(kept.place)}"
                )
                saves.setdefault(where, []).append(f"`{slot} = {value}`")
                if kept.from_numpy and read_at and _refuses_numpy(source_of(read_at)):
                    remarks.append(f"Pass `weights_only=False` at {place(read_at)}, or it refuses numpy's values")
            elif course.stored and (
                course.stored.statement != main_file or main_file.file != edit.insertion.place.file
            ):
                remarks.append(f"Here `checkpoint` is what {place(course.stored.statement)} saves")
            if dropped := search.dropped_before(edit.insertion.place):
                remarks.append(f"Keep what is loaded until then: {place(dropped)} drops it")
        loads.setdefault(_when(edit, search), []).append(f"`{edit.insertion.code.replace(SAVED, slot)}`")
    steps = [
        f"take {enumerated(codes)} for the checkpoint after {_after(site)}, not before it"
        for site, codes in moves.items()
    ]
    steps += [f"save {enumerated(codes)} {where}" for where, codes in saves.items()]
    steps += [f"on resume, run {enumerated(codes)} {when}" for when, codes in loads.items()]
    return ". ".join(["; ".join(steps), *dict.fromkeys(remarks)])


def explained(edits: Sequence[Edit], search: FixSearch, checkpoint: ResumePoint) -> LossExplanation:
    messages = [_position_message(edit, search) for edit in edits if edit.action is not Action.RESTORE]
    messages += _restore_messages(edits, search)
    first = edits[0]
    site = first.insertion.place
    if first.course and first.course.is_saved_early:
        site = first.course.at_save.place
    return LossExplanation(" ".join(messages), _fix(edits, search, checkpoint), site)
