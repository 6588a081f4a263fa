"""The record's format, and what is kept out of it."""

import random

import pytest

from samerun.diagnose.check.suspects import shortest_prefix
from samerun.record.secrets import redact
from samerun.record.steps import Layout, Part, Step, StreamWriter, read_steps, stream_path, summarize, tag


def make_step(index, digests):
    layout = Layout(tuple(f"tensor{number}" for number in range(len(digests))), ("xxh3-64",))
    parts = dict.fromkeys((Part.BATCH, Part.LOSS, Part.GRADIENTS, Part.WEIGHTS), summarize(digests))
    return Step(index, parts, layout, dict.fromkeys((Part.GRADIENTS, Part.WEIGHTS), tag(digests)), -1.234567890123e-7)


@pytest.mark.parametrize("count", [1, 41, 69, 138, 276, 277, 10_000])
def test_a_step_takes_under_a_kilobyte_and_names_what_differs(tmp_path, count):
    rng = random.Random(0)
    digests = [rng.getrandbits(64) for _ in range(count)]
    steps = [make_step(99_998, digests), make_step(99_999, [*digests[:-1], rng.getrandbits(64)])]
    writer = StreamWriter(tmp_path, "main")
    for step in steps:
        writer.write(step)
    path = stream_path(tmp_path, "main")
    assert list(read_steps(path)) == steps
    assert len(path.read_bytes().splitlines(keepends=True)[-1]) <= 1000
    named = steps[0].differing_tensors(steps[1], Part.WEIGHTS)
    assert named[-1] == f"tensor{count - 1}"
    assert len(named) <= 1 + count // 276


def test_a_second_process_in_one_role_gets_a_stream_of_its_own(tmp_path):
    assert [StreamWriter(tmp_path, "main").name for _ in range(2)] == ["main", "main.2"]


@pytest.mark.parametrize("answer", range(1, 41))
def test_narrowing_finds_the_first_that_matters_in_few_tries(answer):
    tries = []
    assert shortest_prefix(lambda count: tries.append(count) or count >= answer, 0, 40) == answer
    assert len(tries) <= 2 * answer.bit_length()


def test_a_sort_key_in_source_is_no_secret():
    for code in ("sorted(words, key=len)", "rows.sort(key=lambda row: row[0])"):
        assert redact(code) == code
    assert "hunter2" not in redact("login(user, key='hunter2') https://host/?key=hunter2 key=hunter2")


def test_a_recorded_setting_is_not_taken_for_a_key(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
    assert redact("AVX512_CORE_BF16") == "AVX512_CORE_BF16"
