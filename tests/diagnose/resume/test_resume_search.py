"""The search for the lost state that changes a resumed run, against a fake resume."""

import itertools

import pytest
from fake_lab import FakeResume

from samerun.diagnose.lab.reruns import ExperimentError
from samerun.findings import Kind
from samerun.record.resume import StateRole
from samerun.record.steps import Part

KINDS = {
    StateRole.WEIGHTS: Kind.LOST_WEIGHTS,
    StateRole.OPTIMIZER: Kind.LOST_OPTIMIZER,
    StateRole.SCALER: Kind.LOST_SCALER,
    StateRole.GENERATOR: Kind.LOST_RNG,
}


def found(search):
    return {cause.loss.kind: cause.confirmed for cause in search.causes}


def test_lost_state_is_sorted_into_causes_and_harmless_with_one_run_each(tmp_path):
    for count in range(1, len(KINDS) + 1):
        for guilty in itertools.combinations(KINDS, count):
            resume = FakeResume(tmp_path, KINDS, {role: (step, Part.LOSS) for step, role in enumerate(guilty)})
            search = resume.search()
            assert found(search) == {KINDS[role]: True for role in guilty}
            assert [cause.difference.step for cause in search.causes] == list(range(count))
            assert {loss.kind for loss in search.harmless} == {KINDS[role] for role in KINDS if role not in guilty}
            assert (search.unexplained, resume.runs) == (None, 1 + len(KINDS))


def test_a_single_loss_takes_one_run(tmp_path):
    resume = FakeResume(tmp_path, [StateRole.OPTIMIZER], {StateRole.OPTIMIZER: (0, Part.WEIGHTS)})
    assert (found(resume.search()), resume.runs) == ({Kind.LOST_OPTIMIZER: True}, 1)


@pytest.mark.parametrize(
    ("missing", "part", "kind"),
    [
        ("batches", Part.BATCH, Kind.LOST_DATA_POSITION),
        ("rates", Part.WEIGHTS, Kind.LOST_SCHEDULER),
        (StateRole.VARIABLE, Part.LOSS, Kind.LOST_SCHEDULER),
    ],
)
def test_what_the_frameworks_state_does_not_hold_is_tried_next(tmp_path, missing, part, kind):
    search = FakeResume(tmp_path, [StateRole.GENERATOR, StateRole.VARIABLE], {missing: (1, part)}).search()
    assert found(search) == {kind: True}


def test_nothing_is_confirmed_while_a_difference_remains(tmp_path):
    effects = {StateRole.OPTIMIZER: (0, Part.WEIGHTS), "unknown": (2, Part.LOSS)}
    search = FakeResume(tmp_path, [StateRole.OPTIMIZER, StateRole.SCALER], effects).search()
    assert found(search) == {Kind.LOST_OPTIMIZER: False}
    assert ([loss.kind for loss in search.harmless], search.unexplained.step) == ([Kind.LOST_SCALER], 2)


def test_a_crash_with_the_state_put_back_leaves_every_loss_a_suspect(tmp_path):
    search = FakeResume(
        tmp_path, [StateRole.OPTIMIZER, StateRole.SCALER], {StateRole.OPTIMIZER: (0, Part.WEIGHTS)}, crashes=True
    ).new_search()
    with pytest.raises(ExperimentError):
        search.run()
    assert found(search) == {Kind.LOST_OPTIMIZER: False, Kind.LOST_SCALER: False}
