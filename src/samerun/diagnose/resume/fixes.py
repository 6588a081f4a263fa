"""Find the statements that cure a resume, by running the resumed script with them.

Each statement is the code that the fix prints, executed at the line that the fix names. It is given what the code for
saving gave in the unbroken run. Of the statements that cure the run together, only those remain that it needs.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from samerun.callsite import Site
from samerun.diagnose.compare import Difference, StepDifference
from samerun.diagnose.resume import courses, lost_state
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.courses import Course
from samerun.diagnose.resume.lost_state import LostPiece, StateLoss
from samerun.diagnose.resume.matching import compare_from
from samerun.diagnose.resume.search import LossCause, ResumeSearch, failure, name_of_piece, smallest_part
from samerun.findings import Kind
from samerun.record.events import Held, Holding
from samerun.record.resume import ResumePlan, StateRole
from samerun.record.resume_trail import SAVED, Followed, Insertion, Trail, source_of, start_of, statement_at
from samerun.record.run import Ending, Run
from samerun.record.steps import Part

_MOST_OF_A_KIND = 3
"""Of the offsets, iterators or loop starts that are tried one by one."""
_MOST_VARIABLES = 32
_RANGE_START = re.compile(r"^\s*for\b.*\brange\(\s*([A-Za-z_][\w.]*)\s*(?:\+\s*(\d+)\s*)?,", re.DOTALL)
_RANGE_LENGTH = re.compile(r"^\s*for\b.*\brange\(\s*([A-Za-z_][\w.]*)\s*\)", re.DOTALL)
_LOAD_WITHOUT_CAST = (
    '{name}.state.update({{[p for group in {name}.param_groups for p in group["params"]][i]: state '
    'for i, state in {saved}["state"].items()}})'
)


class Action(Enum):
    RESTORE = "save a piece, and put it back"
    RESET = "take away an offset into the data that only the resumed run has"
    SHIFT = "start the loop at another count"
    SKIP = "advance an iterator past the batches that are done"


@dataclass(frozen=True, eq=False)
class Edit:
    action: Action
    insertion: Insertion
    course: Course | None = None
    """Set if the insertion needs a value from the checkpoint."""
    piece: LostPiece | None = None
    """What is restored or reset, or the loop's counter."""
    name: str = ""


@dataclass
class Cure:
    """The edits that a run has shown to cure one cause."""

    cause: LossCause
    edits: list[Edit]


def followed(pieces: Sequence[Held]) -> tuple[Followed, ...]:
    return tuple(dict.fromkeys(filter(None, map(courses.followed_as, pieces))))


def can_be_tried(opening: Holding, unbroken: Run, checkpoint: ResumePoint) -> bool:
    """A trainer saves within the very call that trains, where no line of the user's runs. Ranks each need their own."""
    saves_itself = checkpoint.saved_at not in (None, *opening.stack)
    return saves_itself and bool(checkpoint.files) and not checkpoint.library and len(unbroken.manifest.steps) == 1


def is_cast(course: Course) -> bool:
    kept, found = course.kept.parts, course.point.parts
    return any(path in found and part.dtype != found[path].dtype for path, part in kept.items())


def _insertion(site: Site, opened_from: Sequence[Site], code: str, snapshot: int | None = None) -> Insertion:
    """After a statement, or after the whole loop around it, if that loop is over before the step opens."""
    statement = statement_at(site)
    lines = [each.line for each in opened_from if each.file == site.file]
    over = (loop for loop in statement.loops if not any(loop[0] <= line <= loop[1] for line in lines))
    first, last = next(over, (statement.first, statement.last))
    return Insertion(Site(site.file, first), last, code, snapshot)


def _restoring(course: Course, opened_from: Sequence[Site]) -> Edit:
    piece, point = course.piece, course.point
    casts = piece.role is StateRole.OPTIMIZER and "load_state_dict" in piece.found.load and is_cast(course)
    code = (_LOAD_WITHOUT_CAST if casts else piece.found.load).format(name=point.name, saved=SAVED)
    return Edit(
        Action.RESTORE, _insertion(point.place, opened_from, code, course.kept_index), course, piece, point.name
    )


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _is_ahead(piece: LostPiece) -> bool:
    wanted, found = (_whole_number(each.entries.get("", "")) for each in (piece.wanted, piece.found))
    return piece.role is StateRole.VARIABLE and wanted is not None and found is not None and found > wanted


def _is_open(cause: LossCause) -> bool:
    """The search has not shown that one certain piece is to blame."""
    return cause.loss.batches or cause.loss.rates or not cause.confirmed


class FixSearch:
    def __init__(self, search: ResumeSearch, checkpoint: ResumePoint, opening: Holding) -> None:
        """`opening` is the resumed run's."""
        self.cures: list[Cure] = []
        self.is_complete = False
        """The edits cure the run with no help from the probe, but for the causes in `without_edit`."""
        self.without_edit: list[LossCause] = []
        self.failed: list[Edit] = []
        self.alternatives: list[Edit] = []
        """Resets of which each cures the run alone."""
        self.remainder: Difference | None = None
        """An evaluation or a saved model that still differs once the steps are cured."""
        self.keys: Sequence[str] = ()
        self.opening_code = " ".join(map(source_of, opening.stack))
        self._search, self._evidence, self._checkpoint, self._opening = search, search.evidence, checkpoint, opening
        self._place = ResumePlan(checkpoint_files=checkpoint.reading_order, opened_from=opening.stack)
        self._judges_results = any(not isinstance(cause.difference, StepDifference) for cause in search.causes)
        self._outcomes: dict[ResumePlan, tuple[bool, Difference | None]] = {}
        self._trail = Trail([], [], [], [])
        self._courses: list[Course] = []
        self._restores: dict[str, Edit] = {}

    def run(self) -> None:
        causes = self._search.causes
        if not causes or not self._follow():
            return
        certain = [Cure(cause, own[:1]) for cause in causes if not _is_open(cause) and (own := self._own(cause))]
        self.without_edit = [cause for cause in causes if not _is_open(cause) and not self._own(cause)]
        if not self._cure_all(certain):
            for cure in certain:
                self._cure_one(cure.cause)

    def _follow(self) -> bool:
        evidence = self._evidence
        if not (unbroken := evidence.donor.events(Trail)):
            return False
        extra = [Followed(name, "None") for name in self._opening.iterators] + self._step_counters()
        values = tuple(dict.fromkeys([*followed([piece.wanted for piece in evidence.lost]), *extra]))
        loads = tuple(start_of(piece.found.loaded_at) for piece in evidence.lost if piece.found.loaded_at)
        plan = dataclasses.replace(self._place, follows=True, followed=values, loaded_at=loads, stop_at=0)
        purpose = "resume, and follow the lost state"
        run = self._search.resume(purpose, plan, None)
        if run.ending is Ending.TIMED_OUT:
            raise failure(run, purpose)
        if not (resumed := run.events(Trail)):
            return False
        self._trail, self.keys = resumed[-1], unbroken[-1].keys
        for piece in evidence.lost:
            if course := courses.course_of(piece, unbroken[-1], self._trail, self._checkpoint):
                self._courses.append(course)
        self._restores = {
            each.piece.key: _restoring(each, self._opening.stack) for each in self._courses if each.can_be_restored
        }
        return True

    @property
    def read_at(self) -> Site | None:
        """The statement that reads the checkpoint."""
        return next((each.statement for each in self._trail.snapshots if each.at_checkpoint), None)

    def is_called_in_loop(self, site: Site) -> bool:
        """Whether the line belongs to a function that leads to the step, and that a loop calls, as for each epoch."""
        stack, function = self._opening.stack, statement_at(site).function
        functions = [(each.file, statement_at(each).function) for each in stack]
        if not function or (site.file, function) not in functions:
            return False
        return any(statement_at(each).loops for each in stack[: functions.index((site.file, function))])

    def dropped_before(self, site: Site) -> Site | None:
        """A statement that gives the variable for the loaded checkpoint another value, on the way to `site`."""
        statements, read = self._trail.statements, self.read_at
        if read is None or site not in statements:
            return None
        between, names = statements[statements.index(read) + 1 : statements.index(site)], statement_at(read).assigns
        return next(
            (each for each in between if each.file == read.file and {*names} & {*statement_at(each).assigns}), None
        )

    def _step_counters(self) -> list[Followed]:
        """The variables that hold how many steps are done, and are no constants that happen to equal that."""
        done, first = {"": str(self._evidence.start)}, lost_state.opening(self._evidence.donor, 0)
        constants = {each.key for each in first.pieces if each.entries == done} if first else set()
        names = [each.name for each in self._opening.pieces if each.entries == done and each.key not in constants]
        return [Followed(name, "{name}") for name in names[:_MOST_OF_A_KIND]] if self._opening.iterators else []

    def _restores_of(self, pieces: Sequence[LostPiece]) -> list[Edit]:
        """One state dict may hold several of the pieces."""
        edits: dict[Insertion, Edit] = {}
        for edit in filter(None, (self._restores.get(piece.key) for piece in pieces)):
            edits.setdefault(edit.insertion, edit)
        return list(edits.values())

    def _own(self, cause: LossCause) -> list[Edit]:
        return self._restores_of(cause.loss.pieces)

    def _cures(self, edits: Sequence[Edit], helped: Sequence[StateLoss]) -> bool:
        return self._outcome(edits, helped)[0]

    def _outcome(self, edits: Sequence[Edit], helped: Sequence[StateLoss]) -> tuple[bool, Difference | None]:
        """The probe puts back the losses in `helped`."""
        evidence = self._evidence
        if not edits:
            return False, None
        # At the same line, a generator is put back last, since the other statements may draw from it.
        ordered = sorted(edits, key=lambda edit: (is_generator(edit), edit.insertion.code))
        plan = dataclasses.replace(
            self._search.plan(helped, keeping=[edit.piece.key for edit in edits if edit.piece]),
            insertions=tuple(edit.insertion for edit in ordered),
            checkpoint_files=self._place.checkpoint_files,
            opened_from=self._place.opened_from,
            against_from=evidence.start,
        )
        if plan not in self._outcomes:
            names = ", ".join(
                dict.fromkeys(
                    name_of_piece(edit.piece) if edit.piece else edit.name for edit in edits[:_MOST_OF_A_KIND]
                )
            )
            purpose = f"resume with a fix for {names}{' and more' if len(edits) > _MOST_OF_A_KIND else ''}"
            run = self._search.resume(purpose, plan, evidence.donor)
            if run.ending is Ending.TIMED_OUT:
                raise failure(run, purpose)
            difference = compare_from(evidence.donor, evidence.start, run).difference
            if isinstance(difference, StepDifference):
                agrees = difference.part is None and plan.follow_batches  # the probe cannot move the end of a loop
            else:
                agrees = difference is None or not self._judges_results
            ran = run.ending in (Ending.FINISHED, Ending.STOPPED) and run.step_count > 0
            self._outcomes[plan] = agrees and ran, difference
        return self._outcomes[plan]

    def _cure_one(self, cause: LossCause) -> None:
        own, others = self._own(cause), [each.loss for each in self._search.causes if each is not cause]
        if not self._cures(own, others):
            self.failed += own[:1]
            return
        self.cures.append(Cure(cause, smallest_part(own, lambda part: self._cures(part, others))))

    def _cure_all(self, certain: list[Cure]) -> bool:
        base, helped = [edit for cure in certain for edit in cure.edits], [each.loss for each in self.without_edit]

        def suffices(edits: Sequence[Edit]) -> bool:
            return self._cures([*base, *edits], helped)

        if (found := next(filter(suffices, self._attempts(base)), None)) is None:
            return False
        needed = [] if not found or suffices([]) else smallest_part(found, suffices)
        if any(edit.action is Action.RESET for edit in needed):
            others = [edit for edit in needed if edit.action is not Action.RESET]
            self.alternatives = [edit for edit in self._resets() if suffices([*others, edit])]
        self.is_complete, self.remainder = True, self._outcome([*base, *needed], helped)[1]
        cures = {id(cure.cause): cure for cure in certain}
        for edit in needed:
            cause = self._cause_of(edit, [*base, *needed], helped)
            cures.setdefault(id(cause), Cure(cause, [])).edits.append(edit)
        self.cures = list(cures.values())
        for cure in (each for each in certain if len(each.edits) > 1):  # the later edits may do the first one's work
            if self._cures([edit for each in self.cures for edit in each.edits if edit is not cure.edits[0]], helped):
                del cure.edits[0]
        return True

    def _cause_of(self, edit: Edit, edits: Sequence[Edit], helped: Sequence[StateLoss]) -> LossCause:
        causes = self._search.causes
        if owner := next((each for each in causes if edit.piece in each.loss.pieces and not each.loss.batches), None):
            return owner
        others = [each for each in edits if each is not edit]
        vague = [each for each in causes if each.loss.batches or each.loss.rates] or causes
        if is_generator(edit) and edit.piece:
            difference = self._outcome(others, helped)[1] or vague[0].difference
            return LossCause(StateLoss(Kind.LOST_RNG, [edit.piece]), difference, True)
        if len(vague) == 1:
            return vague[0]
        difference = self._outcome(others, helped)[1] or self._evidence.difference
        in_data = isinstance(difference, StepDifference) and difference.part in (Part.BATCH, None)
        return next((each for each in vague if each.loss.batches == in_data), vague[0])

    def _attempts(self, base: Sequence[Edit]) -> Iterator[list[Edit]]:
        """What to try beside `base`, the likeliest first."""
        causes, position = self._search.causes, self._evidence.position
        taken = {edit.insertion for edit in base}

        def restores(pieces: Sequence[LostPiece]) -> list[Edit]:
            return [edit for edit in self._restores_of(pieces) if edit.insertion not in taken]

        pieces = [piece for cause in causes for piece in cause.loss.pieces]
        if not any(map(_is_open, causes)):
            yield from ([], restores(pieces))
            return
        in_data = any(cause.loss.batches for cause in causes)
        if in_data:
            pieces += [piece for piece in self._evidence.lost if piece.role is StateRole.GENERATOR and piece.moves]
        companions, variables = restores(pieces), restores(lost_state.variables(self._evidence.lost))
        variables = [edit for edit in variables if edit.insertion not in {each.insertion for each in companions}]
        likely = [edit for edit in variables if in_data and self._looks_like_data(edit.name)]
        is_ahead = (position.first_batch_of or 0) > self._evidence.start
        if in_data and position.surplus:
            yield from ([shift, *companions] for shift in self._shifts())
        if is_ahead:
            yield from ([reset, *companions] for reset in self._resets())
        if likely:
            yield likely + companions
        if in_data and not is_ahead:
            yield from ([skip, *(self._after(skip, edit) for edit in companions)] for skip in self._skips())
        yield (likely + [edit for edit in variables if edit not in likely])[:_MOST_VARIABLES] + companions
        if in_data and position.first_batch_of is None:
            yield from ([reset, *companions] for reset in self._resets())

    def _looks_like_data(self, name: str) -> bool:
        """This only decides what is tried first."""
        return is_named_in(name, self.opening_code) or bool(re.search(r"(sampler|loader|data)\w*\.", name.lower()))

    def _resets(self) -> list[Edit]:
        edits = []
        for piece in self._evidence.lost:
            snapshots = courses.snapshots_of(courses.followed_as(piece.wanted), self._trail)
            if snapshots and not piece.moves and _is_ahead(piece):
                last = snapshots[-1]
                insertion = _insertion(last.place, self._opening.stack, f"{last.name} = {piece.wanted.entries['']}")
                edits.append(Edit(Action.RESET, insertion, piece=piece, name=last.name))
        return edits[:_MOST_OF_A_KIND]

    def _shifts(self) -> list[Edit]:
        """A loop's start is computed from its counter at the save, so that it is right for every checkpoint."""
        edits = []
        for course in self._courses:
            piece, loop = course.piece, courses.changed_by(course.at_save.followed, self._trail)
            wanted = _whole_number(piece.wanted.entries.get("", ""))
            saved = _whole_number(course.kept.parts[""].value) if "" in course.kept.parts else None
            if loop and wanted is not None and saved is not None and (start := _RANGE_START.match(source_of(loop))):
                more = wanted - saved - int(start[2] or 0)
                code = f"{start[1]} = {SAVED}" + (f" {'+' if more > 0 else '-'} {abs(more)}" if more else "")
                insertion = Insertion(loop, loop.line, code, course.kept_index, before=True)
                edits.append(Edit(Action.SHIFT, insertion, course, piece, course.kept.name))
        return edits[:_MOST_OF_A_KIND]

    def _skips(self) -> list[Edit]:
        """With several backward passes, a step usually takes a batch for each. A GAN's may share one."""
        counter, places = self._places_to_skip()
        before = lost_state.opening(self._evidence.donor, self._evidence.start)
        passes = before.backward_passes if before else 1
        counts = [(site, name, counter) for site, name in places]
        if passes > 1:
            counts[:0] = [(site, name, f"{counter} * {self._name_of_count(passes, site)}") for site, name in places]
        return [
            Edit(
                Action.SKIP, _insertion(site, self._opening.stack, f"for _ in range({count}): next({name})"), name=name
            )
            for site, name, count in counts
        ]

    def _places_to_skip(self) -> tuple[str, list[tuple[Site, str]]]:
        """The variable that counts the steps, and each iterator with the line after which it can be advanced."""
        places, counters, done = [], self._step_counters(), str(self._evidence.start)
        counter = ""
        for each in self._trail.snapshots:
            if each.followed in counters and each.parts and each.parts[""].value == done:
                counter = counter or each.name
            elif each.followed.name in self._opening.iterators and each.parts and each.changed and counter:
                places.append((each.place, each.name))
        # An iterator that was made before the counter was loaded is advanced where the counter gets its value.
        loaded = [each for each in self._trail.snapshots if each.followed in counters and each.name == counter]
        if loaded and not places:
            places = [(loaded[-1].place, name.rpartition(":")[2]) for name in self._opening.iterators]
        return counter, places[:_MOST_OF_A_KIND]

    def _name_of_count(self, passes: int, site: Site) -> str:
        """The variable in the `range` of the loop over micro-batches, if `site` can read it. Otherwise the number."""
        equal = {each.name.rpartition(":")[2] for each in self._opening.pieces if each.entries == {"": str(passes)}}
        for line in self._opening.stack:
            statement = statement_at(line)
            if (line.file, statement.function) == (site.file, statement_at(site).function):
                for first, _ in reversed(statement.loops):
                    if (length := _RANGE_LENGTH.match(source_of(Site(line.file, first)))) and length[1] in equal:
                        return length[1]
        return str(passes)

    def _after(self, skip: Edit, edit: Edit) -> Edit:
        """Skipping may draw from a generator, so that is put back afterwards, unless its own place is later still."""
        statements = self._trail.statements
        skipped_at, own = skip.insertion.place, edit.insertion.place
        is_later = skipped_at in statements and own in statements[statements.index(skipped_at) + 1 :]
        if not is_generator(edit) or is_later:
            return edit
        insertion = skip.insertion._replace(code=edit.insertion.code, snapshot=edit.insertion.snapshot)
        return dataclasses.replace(edit, insertion=insertion)


def is_named_in(name: str, code: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", code) is not None


def is_generator(edit: Edit) -> bool:
    return edit.piece is not None and edit.piece.role is StateRole.GENERATOR
