"""The search for causes that a seed pins, against a fake lab."""

import itertools

import pytest
from fake_lab import STEPS, FakeLab, Line, blamed, confirmed

from samerun.diagnose.lab.reruns import STANDARD_PINS, ExperimentError
from samerun.record.plan import Source
from samerun.record.steps import Part

SEEDED = (Source.ENTROPY, Source.PYTHON_RNG, Source.TORCH_RNG, Source.HASH, Source.LISTING, Source.MEMORY, Source.CLOCK)


def innocents(*sources):
    return [Line(100 + at, source) for at, source in enumerate(sources)]


@pytest.mark.parametrize("part", [Part.BATCH, Part.LOSS, Part.GRADIENTS, Part.WEIGHTS])
@pytest.mark.parametrize("source", [*STANDARD_PINS, Source.LEFTOVER])
def test_one_cause_is_found_among_innocent_suspects(source, part):
    cause = Line(7, source, step=3, part=part)
    search = FakeLab(*innocents(*(each for each in SEEDED if each is not source)), cause).search()
    assert blamed(search) == confirmed(cause)
    difference = search.causes[0].difference
    assert (difference.step, difference.part, search.searched_to) == (3, part, None)


def test_any_three_causes_are_all_found_each_with_its_own_step():
    for guilty in itertools.combinations(SEEDED, 3):
        causes = [Line(at + 1, source, step=6 - 2 * at) for at, source in enumerate(guilty)]
        search = FakeLab(*causes, *innocents(*(each for each in SEEDED if each not in guilty))).search()
        assert blamed(search) == confirmed(*causes)
        assert {each.site.line: each.difference.step for each in search.causes} == {1: 6, 2: 4, 3: 2}


def test_private_generators_are_a_cause_each_and_a_global_one_is_one_cause():
    private = [Line(1, Source.ENTROPY, step=0), Line(2, Source.ENTROPY, step=5)]
    draws = [Line(3, Source.NUMPY_RNG, step=1), Line(4, Source.NUMPY_RNG, step=2)]
    assert blamed(FakeLab(*private, *draws).search()) == confirmed(*private, draws[0])


def test_a_knock_on_effect_is_no_cause():
    """A folder lists in another order only because a generator has named its files."""
    names = Line(1, Source.ENTROPY, step=2)
    listing = Line(2, Source.LISTING, step=2, needs=names)
    later = Line(3, Source.MEMORY, step=4, needs=names)
    assert blamed(FakeLab(names, listing, later).search()) == confirmed(names)


def test_a_cause_that_needs_an_innocent_suspect_to_vary_is_found():
    harmless_alone = Line(1, Source.ENTROPY)
    cause = Line(2, Source.MEMORY, step=4, needs=harmless_alone)
    other = Line(3, Source.PYTHON_RNG, step=0)
    assert blamed(FakeLab(harmless_alone, cause, other).search()) == confirmed(cause, other)


@pytest.mark.parametrize("variant", [2, 3, 4, 5])
def test_a_coin_that_falls_the_pinned_way_is_tossed_again(variant):
    coin = Line(5, Source.PYTHON_RNG, step=1, variants=(variant,))
    assert blamed(FakeLab(*innocents(Source.ENTROPY, Source.CLOCK), coin).search()) == confirmed(coin)


def test_a_coin_that_never_falls_otherwise_leaves_an_unconfirmed_unknown():
    search = FakeLab(Line(5, Source.PYTHON_RNG, step=1, variants=()), *innocents(Source.ENTROPY)).search()
    assert blamed(search) == [(None, None, False)]
    assert search.causes[0].difference.step == 1


def test_a_baseline_that_never_settles_frames_no_suspect():
    unknown = Line(9, None, step=2)
    search = FakeLab(unknown, *innocents(*SEEDED)).search()
    assert (blamed(search), search.searched_to) == ([(None, 9, False)], 2)


def test_the_steps_before_an_unexplained_difference_are_still_searched():
    early, unknown, hidden = Line(1, Source.ENTROPY, step=1), Line(2, None, step=5), Line(3, Source.HASH, step=7)
    search = FakeLab(early, unknown, hidden).search()
    assert (blamed(search), search.searched_to) == ([*confirmed(early), (None, 2, False)], 5)


def test_a_script_that_fails_under_a_standard_pin_ends_the_search():
    lab = FakeLab(Line(1, Source.ENTROPY, step=1), fails_under=Source.CLOCK)
    with pytest.raises(ExperimentError):
        lab.search()
    assert lab.runs == 1


def test_an_interrupted_search_keeps_what_it_found_and_confirms_none_of_it():
    causes = [Line(1, Source.ENTROPY, step=1), Line(2, Source.ENTROPY, step=2)]
    (whole := FakeLab(*causes)).search()
    search = FakeLab(*causes, interrupted_at=whole.runs).new_search()
    with pytest.raises(KeyboardInterrupt):
        search.run()
    assert blamed(search) == [(Source.ENTROPY, 1, False), (Source.ENTROPY, 2, False)]


def test_a_timeout_while_a_line_is_sought_costs_only_that_line():
    draws = [Line(1, Source.NUMPY_RNG), Line(2, Source.NUMPY_RNG, step=1)]
    lab = FakeLab(*draws, other := Line(3, Source.MEMORY, step=2), hangs_in="find the line")
    assert blamed(lab.search()) == [(Source.NUMPY_RNG, None, True), *confirmed(other)]
    (note,) = lab.experiments.notes
    assert f"run {lab.purposes.index('find the line') + 1} (find the line) timed out" in note
    assert "--timeout" in note and "--steps" not in note  # it took no step, so fewer would not help


def test_a_timeout_while_a_race_is_confirmed_keeps_the_other_causes():
    lines = Line(1, Source.ENTROPY, step=0), Line(2, Source.SHARED_WEIGHTS, step=2)
    search = FakeLab(*lines, hangs_in="unpin shared-weights").new_search()
    with pytest.raises(ExperimentError, match="timed out"):
        search.run()
    assert blamed(search) == confirmed(lines[0])


def test_the_likeliest_suspect_takes_three_experiments_and_one_of_them_is_short():
    lab = FakeLab(*innocents(Source.CLOCK, Source.HASH, Source.MEMORY), Line(7, Source.PYTHON_RNG, step=1))
    lab.search()
    assert lab.purposes == ["pin everything", "unpin python's generator", "unpin all other suspects"]
    assert lab.steps_taken == [STEPS, 2, STEPS]


def test_the_experiments_grow_with_the_logarithm_of_the_suspects():
    for guilty in range(64):
        lines = [Line(at + 1, Source.ENTROPY, step=0 if at == guilty else None) for at in range(64)]
        lab = FakeLab(*lines)
        assert blamed(lab.search()) == confirmed(lines[guilty])
        assert lab.runs <= 3 + 2 * (guilty + 1).bit_length(), lab.purposes


def test_forks_need_no_fresh_baseline_where_another_preloader_has_agreed():
    cause = Line(7, Source.TORCH_RNG, step=3)
    lab = FakeLab(cause, preloads=True)
    assert blamed(lab.search()) == confirmed(cause)
    assert len(lab.forked_from) == lab.runs == 3


@pytest.mark.parametrize("others", [(), (Line(9, Source.TORCH_RNG, step=1),)])
def test_what_forks_of_one_preloader_share_is_not_blamed_on_a_released_suspect(others):
    at_import = Line(7, Source.LIBRARY_CLOCK, step=3, runs_in_preloader=True)
    assert blamed(FakeLab(at_import, *others, preloads=True).search()) == confirmed(at_import, *others)
