"""The search for causes that no seed pins, against a fake lab."""

import itertools

import pytest
from fake_lab import STEPS, FakeLab, Line, blamed, confirmed

from samerun.diagnose.check import explain
from samerun.diagnose.check.races import TRIALS
from samerun.record.plan import Source
from samerun.record.steps import Part

INNOCENT = (Line(101, Source.ENTROPY), Line(102, Source.PYTHON_RNG), Line(103, Source.CLOCK))


def kernel(number, op="aten.index_put", step=2, part=Part.GRADIENTS, **more):
    return Line(number, Source.KERNELS, step, part, op=op, **more)


def never(released):
    return False


def once_on_release_of(source):
    releases = itertools.count()
    return lambda released: source in released and next(releases) == 0


@pytest.mark.parametrize("varies_in_replays", [True, False])
@pytest.mark.parametrize("part", [Part.LOSS, Part.GRADIENTS, Part.WEIGHTS])
def test_a_racing_kernel_is_named(part, varies_in_replays):
    race = kernel(5, part=part, varies_in_replays=varies_in_replays)
    search = FakeLab(*INNOCENT, race).search()
    assert blamed(search) == confirmed(race)
    cause = search.causes[0]
    assert (cause.op.op, cause.by_switch, cause.difference.step, cause.difference.part) == (race.op, False, 2, part)
    assert 2 <= cause.trials <= TRIALS


def test_a_kernel_in_the_backward_pass_takes_two_short_and_two_whole_runs():
    lab = FakeLab(*INNOCENT, kernel(5))
    lab.search()
    assert lab.steps_taken == [3, 3, STEPS, STEPS]


@pytest.mark.parametrize(
    ("on_gpu", "seems_to_heed", "heeds", "options"),
    [
        (True, True, True, "--pin"),
        (True, True, False, "--pin-op aten.convolution_backward"),
        (True, False, False, "--pin-op aten.convolution_backward"),
        (False, True, True, "--pin-op aten.convolution_backward"),
    ],
)
def test_an_op_leaves_its_gpu_only_if_its_deterministic_form_does_not_help(on_gpu, seems_to_heed, heeds, options):
    facts = {"on_gpu": on_gpu, "replays_agree_under_switch": seems_to_heed, "heeds_switch": heeds}
    lab = FakeLab(*INNOCENT, race := kernel(5, "aten.convolution_backward", **facts))
    search = lab.search()
    assert blamed(search) == confirmed(race)
    assert lab.ops_on_one_thread == (set() if options == "--pin" else {race.op})
    finding = explain.finding(search.causes[0], ["train"])
    assert finding.workaround == f"samerun run {options} -- train"
    assert ("use_deterministic_algorithms" in finding.fix) == heeds


def test_a_kernel_that_varies_without_effect_is_dropped():
    harmless, race = kernel(4, "aten.sort", step=None), kernel(5)
    assert blamed(FakeLab(harmless, race).search()) == confirmed(race)


def test_races_and_a_seeded_cause_are_all_found():
    lines = Line(1, Source.NUMPY_RNG, step=0), kernel(2), kernel(3, "aten.put", step=6), Line(4, Source.ARRIVAL, step=8)
    search = FakeLab(*lines, *INNOCENT).search()
    assert blamed(search) == confirmed(*lines)
    assert {cause.site.line: cause.difference.step for cause in search.causes} == {1: 0, 2: 2, 3: 6, 4: 8}


def test_a_kernel_that_only_the_switch_pins_says_so():
    race = kernel(5, pinned_by_name=False)
    search = FakeLab(race).search()
    assert blamed(search) == confirmed(race)
    assert (search.causes[0].op.op, search.causes[0].by_switch) == (race.op, True)


@pytest.mark.parametrize("source", [Source.ARRIVAL, Source.PROCESS_ID, Source.LIBRARY_CLOCK, Source.HEAP])
def test_the_pin_that_settles_the_runs_is_blamed_and_those_tried_beside_it_are_not(source):
    race = Line(5, source, step=3)
    touched = [Line(20 + at, other) for at, other in enumerate({Source.ARRIVAL, Source.PROCESS_ID} - {source})]
    assert blamed(FakeLab(race, *touched, *INNOCENT).search()) == confirmed(race)


def test_of_several_pools_the_one_whose_order_matters_is_blamed():
    race = Line(2, Source.ARRIVAL, step=3)
    assert blamed(FakeLab(Line(1, Source.ARRIVAL), race, Line(3, Source.ARRIVAL)).search()) == confirmed(race)


@pytest.mark.parametrize("framed", [Source.ENTROPY, Source.PYTHON_RNG, Source.CLOCK])
@pytest.mark.parametrize("part", [Part.BATCH, Part.LOSS, Part.GRADIENTS])
def test_a_race_that_strikes_just_as_a_suspect_is_released_does_not_frame_it(part, framed):
    options = {"step": 2, "part": part, "strikes": once_on_release_of(framed)}
    race = Line(5, Source.ARRIVAL, **options) if part is Part.BATCH else kernel(5, **options)
    sources = [cause.source for cause in FakeLab(*INNOCENT, race).search().causes]
    assert sources in ([race.source], [None])


def test_a_race_that_strikes_in_every_other_experiment_is_found():
    turns = itertools.cycle([False, True])
    race = Line(5, Source.ARRIVAL, step=2, strikes=lambda released: next(turns))
    assert blamed(FakeLab(*INNOCENT, race).search()) == confirmed(race)


def test_a_race_that_stays_away_for_a_few_runs_is_not_credited_to_the_last_pin():
    runs = itertools.count(1)
    unknown = Line(5, None, step=2, part=Part.WEIGHTS, strikes=lambda released: next(runs) % 6 == 2)
    assert [(cause.source, cause.confirmed) for cause in FakeLab(unknown).search().causes] == [(None, False)]


def test_a_pin_under_which_the_script_fails_is_taken_back():
    race = Line(5, Source.LIBRARY_CLOCK, step=3)
    lab = FakeLab(Line(1, Source.PROCESS_ID), race, fails_under=Source.PROCESS_ID)
    assert [(cause.source, cause.confirmed) for cause in lab.search().causes] == [(race.source, True)]
    assert Source.PROCESS_ID not in lab.experiments.race_pins


def test_leftovers_on_the_heap_that_are_equal_by_chance_are_found_by_another_fill():
    heap = Line(5, Source.HEAP, step=3, strikes=never)
    assert blamed(FakeLab(*INNOCENT, heap).search()) == confirmed(heap)


def test_a_race_that_strikes_in_no_experiment_is_not_confirmed():
    assert blamed(FakeLab(*INNOCENT, kernel(5, strikes=never)).search()) == [(None, None, False)]


def test_an_op_that_varies_under_every_switch_is_confirmed_by_its_remembered_results():
    (cause,) = FakeLab(*INNOCENT, Line(5, None, 2, Part.LOSS, op="aten.sample", pinned_by_name=False)).search().causes
    assert (cause.op.op, cause.site.line, cause.confirmed, cause.by_remembering) == ("aten.sample", 5, True, True)


def test_shared_weights_are_pinned_before_any_suspect_is_released():
    """Otherwise the race would be blamed on whatever is released first, as its difference precedes all kernels."""
    race = Line(5, Source.SHARED_WEIGHTS, step=0)
    lab = FakeLab(*INNOCENT, race)
    assert blamed(lab.search()) == confirmed(race)
    assert lab.purposes.count("pin everything") == 1


def test_shared_weights_that_race_in_no_experiment_are_still_the_suspect():
    race = Line(5, Source.SHARED_WEIGHTS, step=0, strikes=never)
    assert blamed(FakeLab(*INNOCENT, race).search()) == [(race.source, 5, False)]


def test_a_kernel_that_no_pin_settles_is_named_but_not_confirmed():
    search = FakeLab(Line(5, None, 2, Part.GRADIENTS, op="custom.scatter", pinned_by_name=False)).search()
    assert (blamed(search), search.searched_to) == ([(Source.KERNELS, 5, False)], 2)
    assert search.causes[0].op.op == "custom.scatter"
