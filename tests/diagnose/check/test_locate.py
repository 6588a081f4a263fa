"""The line at which a confirmed source enters, against a fake lab."""

import pytest
from fake_lab import FakeLab, Line, blamed, confirmed

from samerun.record.plan import Source

LOCATING = "find the line"


@pytest.mark.parametrize("guilty", range(1, 10))
@pytest.mark.parametrize("source", [Source.TORCH_RNG, Source.CLOCK, Source.HASH, Source.LEFTOVER])
def test_the_one_line_that_matters_is_found_in_a_few_short_runs(source, guilty):
    lines = [Line(number, source, step=2 if number == guilty else None) for number in range(1, 10)]
    lab = FakeLab(*lines)
    assert blamed(lab.search()) == confirmed(lines[guilty - 1])
    lengths = [steps for purpose, steps in zip(lab.purposes, lab.steps_taken, strict=True) if purpose == LOCATING]
    assert set(lengths) == {3} and len(lengths) <= 6


def test_the_only_draw_from_a_generator_needs_no_experiment():
    lab = FakeLab(draw := Line(4, Source.TORCH_RNG, step=2))
    assert blamed(lab.search()) == confirmed(draw)
    assert LOCATING not in lab.purposes


def test_the_line_is_that_of_the_first_difference():
    late, early = Line(1, Source.TORCH_RNG, step=6), Line(2, Source.TORCH_RNG, step=2)
    assert blamed(FakeLab(late, early).search()) == confirmed(early)


def test_of_two_clock_readings_the_later_is_blamed():
    start, stop = Line(1, Source.CLOCK, step=2), Line(2, Source.CLOCK, step=2)
    assert blamed(FakeLab(start, stop).search()) == confirmed(stop)


def test_a_line_that_the_probe_did_not_see_is_the_first_whose_values_differ():
    unseen = Line(2, Source.HASH, step=1, sighted=False)
    follower = Line(3, Source.HASH, step=1, sighted=False, needs=unseen)
    assert blamed(FakeLab(Line(1, Source.CLOCK), unseen, follower).search()) == confirmed(unseen)


def test_a_line_that_was_seen_is_not_blamed_for_one_that_was_not():
    unseen, seen = Line(1, Source.HASH, step=1, sighted=False), Line(2, Source.HASH)
    assert blamed(FakeLab(unseen, seen).search()) == confirmed(unseen)
