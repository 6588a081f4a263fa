"""The pure parts of the trainer."""

import collections
import itertools

import pytest

from samerun.training.plan import BatchPlan, shuffled
from samerun.training.rates import Schedule
from samerun.training.settings import OptimizerSettings
from samerun.training.tree import Tree, fold, most_subtrees


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 1000])
def test_each_epoch_takes_every_sample_once(size):
    plan = BatchPlan(seed=3, size=size, batch_size=7, micro_batch=3, length=lambda index: index % 5)
    epochs = [
        [sample for step in steps for micro in plan.micro_batches(step) for sample in micro.samples]
        for steps in (range(plan.steps_per_epoch), range(plan.steps_per_epoch, 2 * plan.steps_per_epoch))
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(size))
    assert size < 16 or epochs[0] != epochs[1]


def test_every_order_is_about_equally_likely():
    counts = collections.Counter(tuple(shuffled(range(3), 3, key)) for key in range(900))
    assert len(counts) == 6
    assert all(110 < count < 190 for count in counts.values())


def test_a_file_sorted_by_label_gives_mixed_batches():
    plan = BatchPlan(seed=0, size=8000, batch_size=32, micro_batch=8)
    shares = [sum(sample < 4000 for sample in plan.samples(step)) for step in range(250)]
    variance = sum((share - 16) ** 2 for share in shares) / 250
    assert 6 < variance < 10  # a binomial's is 8


def test_a_late_step_of_a_huge_data_set_is_found_directly():
    plan = BatchPlan(seed=0, size=10**15, batch_size=4, micro_batch=2)
    assert len(set(plan.samples(10**14))) == 4


def test_the_order_and_the_seeds_never_change():
    """A checkpoint stores neither, so another formula would break every resume."""
    (first, second) = BatchPlan(seed=1, size=100, batch_size=4, micro_batch=2).micro_batches(30)
    assert (first.samples, second.samples, first.seed, second.seed) == ((31, 35), (82, 71), 2686447614, 527068179)


def test_no_two_micro_batches_share_a_seed():
    plan = BatchPlan(seed=0, size=100, batch_size=32, micro_batch=8)
    seeds = {plan.seed_for(step, index) for step in range(40_000) for index in range(5)}
    assert len(seeds) == 200_000
    assert max(seeds) < 2**32


def test_micro_batches_hold_like_lengths_and_the_halves_balance():
    parts = BatchPlan(seed=0, size=32, batch_size=32, micro_batch=8, length=lambda index: index).micro_batches(0)
    assert [{min(part.samples) for part in half} for half in (parts[:2], parts[2:])] == [{0, 24}, {8, 16}]
    assert all(max(part.samples) - min(part.samples) == 7 for part in parts)


def test_packed_micro_batches_get_equal_sums_of_lengths():
    plan = BatchPlan(seed=0, size=30, batch_size=30, micro_batch=8, length=lambda index: index + 5, packed=True)
    parts = [part.samples for part in plan.micro_batches(0)]
    assert (sorted(sum(parts, ())), sorted(map(len, parts))) == (list(range(30)), [7, 7, 8, 8])
    sums = [sum(map(plan.length, part)) for part in parts]
    assert max(sums) - min(sums) <= 6


@pytest.mark.parametrize(("leaves", "processes"), list(itertools.product([1, 2, 5, 7, 8], [1, 2, 3, 4, 9])))
@pytest.mark.parametrize("first_cost", [1, 7])
def test_any_number_of_processes_adds_in_the_same_order(leaves, processes, first_cost):
    def add(left, right):
        return f"({left}+{right})"

    tree, mail = Tree.of([first_cost] + [1] * (leaves - 1), processes), collections.defaultdict(collections.deque)
    assert len(tree.pieces()) <= most_subtrees(leaves, processes)
    for rank in reversed(range(processes)):  # sums only travel to lower ranks
        sums = {node: fold(node, str, add) for node in tree.subtrees(rank)}

        def carry(value, source, target, rank=rank):
            if rank == source:
                mail[source, target].append(value)
            return mail[source, target].popleft() if rank == target else None

        total = tree.join(sums, add, carry)
        assert total == (fold(range(leaves), str, add) if rank == 0 else None)
    assert not any(mail.values())


def test_a_long_micro_batch_gets_a_process_to_itself():
    assert Tree.of([900, 130, 220, 310], 2).owners == (0, 1, 1, 1)
    assert Tree.of([5, 5, 5, 5], 2).owners == (0, 0, 1, 1)


def test_schedules():
    def factors(**settings):
        schedule = Schedule.of(OptimizerSettings(**settings), 6)
        return pytest.approx([schedule.factor(step) for step in range(6)], abs=1e-3)

    assert factors(warmup=2, schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors(warmup=0.3, schedule="cosine") == [0.5, 1, 1, 0.854, 0.5, 0.146]
    assert factors() == [1] * 6
