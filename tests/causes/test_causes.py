"""Whole diagnoses of the scripts in scripts/check/. Each marks the lines to blame with `# cause: KIND`."""

import re
import shutil
from pathlib import Path

import pytest
from projects import ROOT, SCRIPTS

import samerun

IN_CI = {
    "slow_late_clock_and_hash",
    "slow_process_id",
    "slow_raw_array",
    "slow_unordered_loader",
    "slow_worker_generator",
}


def case(script):
    marks = [pytest.mark.finds(*re.findall(r"# cause: ([\w-]+)", script.read_text()))]
    if script.stem.startswith("slow_"):
        marks.append(pytest.mark.slow)
    if script.stem in IN_CI:
        marks.append(pytest.mark.ci)
    return pytest.param(script, id=script.stem.removeprefix("slow_"), marks=marks)


CASES = [case(script) for script in sorted((SCRIPTS / "check").glob("*.py"))]
KERNELS = {
    "torch_race_and_memory": ("aten.index_put", "backward", "table"),
    "paddle_forward_race": ("paddle.send_ue_recv", "forward", None),
    "slow_varying_dropout": ("aten.bernoulli_", "forward", "1"),
    "slow_own_backward": ("aten.index_put_", "backward", None),
    "slow_least_squares": ("aten.linalg_lstsq", "forward", None),
}


@pytest.mark.parametrize("script", CASES)
def test_every_cause_is_found_and_confirmed(project, script):
    expected = project.adopt(script)
    before = project.files()
    result = project.check()
    findings = result["findings"]
    assert (result["verdict"], result["status"]) == ("diverged", 1), result["text"]
    assert sorted((each["kind"], each["line"] or 0) for each in findings) == expected, result["text"]
    assert all(each["confirmed"] and each["file"] == "train.py" and each["fix"] for each in findings)
    for kernel in (each for each in findings if each["kind"] == "nondeterministic-kernel"):
        assert (kernel["op"], kernel["stage"], kernel["module"]) == KERNELS[script.stem]
        assert f"--pin-op {kernel['op']}" in kernel["workaround"]
    assert project.files() == before


def test_harmless_sources_are_no_fault(project):
    project.script("""
        import os, random, time, uuid
        import numpy as np
        import tiny
        os.makedirs(f"runs/{uuid.uuid4()}-{random.random()}")
        print(os.listdir("runs"), time.time(), list({"a", "b", "c"}), os.getpid())
        values = np.empty(4)
        values[:] = 1, 2, 3, 4
        import paddle, threading
        transform, average = paddle.nn.ReLU(), paddle.nn.Embedding(2, 2)
        def prefetch(step):
            thread = threading.Thread(target=transform, args=[paddle.to_tensor([random.random()])])
            thread.start()
            thread.join()
        model = tiny.train(values, after_step=prefetch)
    """)
    result = project.check("--runs", "3")
    assert result["notes"] == []
    assert (result["verdict"], result["status"], result["findings"]) == ("identical", 0, [])
    assert (result["steps"], result["complete"], result["first_step"], result["runs"]) == (4, True, None, 3)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.finds("unknown")
def test_a_source_that_no_pin_reaches_is_located_and_not_confirmed(project):
    project.script("""
        import tiny
        with open("/dev/urandom", "rb") as device:
            values = list(device.read(8))
        tiny.train(values)
    """)
    result = project.check()
    assert result["status"] == 1
    assert [(each["kind"], each["line"], each["confirmed"]) for each in result["findings"]] == [("unknown", 3, False)]
    assert "not confirmed" in result["text"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_second_run_that_resumes_at_the_end_is_a_leftover(project):
    project.script("""
        import pathlib, tiny
        done = pathlib.Path("done.txt")
        start = int(done.read_text()) if done.exists() else 0
        tiny.train(steps=3 - start)
        done.write_text("3")
    """)
    result = project.check()
    assert [(each["kind"], each["line"]) for each in result["findings"]] == [("leftover-state", 3)]
    assert result["runs"] == 5  # the only file is read at one line, so no run has to look for that


@pytest.mark.slow
@pytest.mark.ci
def test_imports_are_spared_collections_and_the_script_is_not(project):
    """The first stage never closes its file, which only the collection at exit flushes."""
    project.write("prepare.py", "file = open('values.txt', 'w')\ndef write(): file.write('1234')\nwrite()")
    project.script("""
        import gc
        passes = lambda: sum(each["collections"] for each in gc.get_stats())
        usual, before = gc.get_threshold(), passes()
        import tiny
        assert passes() - before < 100 and gc.get_threshold() == usual and gc.isenabled()
        import random
        tiny.train([int(digit) + random.random() for digit in open("values.txt").read()])
        unused = random.random()
    """)
    result = project.check(command=("sh", "-c", "python prepare.py && python train.py"))
    assert [(each["line"], each["confirmed"]) for each in result["findings"]] == [(7, True)], result["text"]
    assert result["text"].count("find the line") == 1  # against the run that released the generator


@pytest.mark.slow
def test_what_pin_holds_is_not_blamed_when_another_cause_remains(project):
    project.script("""
        import random, time, tiny
        first = random.random()
        second = random.random()
        tiny.train([first, second, time.time_ns() % 1000003])
    """)
    result = project.check(command=("samerun", "run", "--pin", "--", "python", "train.py"))
    assert [(each["kind"], each["line"]) for each in result["findings"]] == [("clock", 4)], result["text"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_cause_takes_one_module_and_one_line(project, tmp_path):
    """Follows CONTRIBUTING.md to the letter, in a copy of the package."""
    recipe = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Add a cause")[2]
    line, name, module = re.search(
        r"plan.py`: `(.+?)`.*?`(causes/\w+.py)`.*?```python\n(.+?)```", recipe, re.S
    ).groups()
    package = shutil.copytree(Path(samerun.__file__).parent, tmp_path / "src" / "samerun")
    plan = package / "record" / "plan.py"
    plan.write_text(plan.read_text().replace("    PROCESS_ID =", f"    {line}\n    PROCESS_ID ="))
    (package / name).write_text(module)
    project.environment["PYTHONPATH"] = str(package.parent)
    project.script("""
        import threading, tiny
        print(threading.get_native_id())
        tiny.train([threading.get_native_id()])
    """)
    (finding,) = project.check()["findings"]
    assert (finding["kind"], finding["line"], finding["confirmed"]) == ("environment", 3, True)
    assert finding["message"] == "threading.get_native_id() reaches the training."


@pytest.mark.slow
def test_hash_order_is_not_blamed_where_the_user_has_fixed_it(project):
    project.script("""
        import os, tiny
        words = list({"a", "bb", "ccc"})
        tiny.train([*map(len, words), int.from_bytes(os.urandom(16), "little") % 10**6])
    """)
    (finding,) = project.check(command=("env", "PYTHONHASHSEED=0", "python", "train.py"))["findings"]
    assert (finding["kind"], finding["line"], finding["workaround"]) == ("unseeded-rng", 3, None)


IN_STEP = """
    import multiprocessing, queue, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import tiny
    def work(index, results):
        time.sleep(0.001)
        results.put(index)
"""
# Each worker starts a little after the one before, and so nearly always finishes after it.
WORKERS = [
    pytest.param("threading.Thread(target=work, args=(index, results)).start()", id="threads"),
    pytest.param("pool.submit(work, index, results)", id="pool", marks=[pytest.mark.slow, pytest.mark.ci]),
]


@pytest.mark.parametrize("start", WORKERS)
def test_workers_that_mostly_finish_in_order_are_found(project, start):
    project.script(f"""{IN_STEP}
    results, pool = queue.Queue(), ThreadPoolExecutor(16)
    for index in range(16):
        {start}
        time.sleep(0.0005)
    tiny.train([results.get() for _ in range(16)])
    """)
    result = project.check()
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("data-order", True)], result["text"]


@pytest.mark.slow
@pytest.mark.ci
def test_workers_whose_results_are_taken_in_order_are_no_fault(project):
    project.script(f"""{IN_STEP}
    def square(index):
        return abs(index) ** 2
    with multiprocessing.get_context("fork").Pool(3) as processes, ThreadPoolExecutor(6) as threads:
        values = list(threads.map(square, processes.map(square, range(12))))
    results = queue.Queue(maxsize=2)
    threading.Thread(target=lambda: [work(value, results) for value in values]).start()
    tiny.train([results.get() for _ in values])
    """)
    result = project.check("--runs", "3")
    assert (result["verdict"], result["steps"]) == ("identical", 12), result["text"]


@pytest.mark.slow
def test_processes_that_mostly_finish_in_order_are_found(project):
    project.script("""
        import multiprocessing, time
        context = multiprocessing.get_context("fork")
        def work(index, begin, results):
            time.sleep(max(0, begin + index / 250 - time.perf_counter()))
            for _ in range(4):
                abs(index)
            results.put(index)
        results, begin = context.Queue(), time.perf_counter() + 0.5
        for index in range(16):
            context.Process(target=work, args=(index, begin, results)).start()
        values = [results.get() for _ in range(16)]
        import tiny
        tiny.train(values)
    """)
    result = project.check()
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("data-order", True)], result["text"]


@pytest.mark.slow
def test_an_installed_library_is_named_with_the_call_that_first_differs(project):
    project.write("vendor/dice-1.dist-info/RECORD", "dice.py,,")
    project.write("vendor/dice.py", """
        import functools, random
        class Die:
            def __init__(self):
                self._rng = random.Random()
            def seed(self, value):
                self._rng.seed(value)
            def roll(self):
                return self._rng.random()
        make = functools.singledispatch(lambda name: Die())
    """)  # fmt: skip
    project.environment["PYTHONPATH"] = str(project / "vendor")
    project.script("""
        import dice, tiny
        die = dice.make("fair")
        values = [die.roll(), die.roll()]
        tiny.train(values)
    """)
    (finding,) = project.check()["findings"]
    assert (finding["file"], finding["line"], finding["fix_verified"]) == ("train.py", 2, True)
    assert re.match(r"dice takes .* train.py:3: values = ", finding["message"])
    assert finding["diff"].endswith("\n+die.seed(1234)")


@pytest.mark.slow
def test_the_leftover_that_matters_is_named_and_a_cache_folder_stays_whole(project):
    project.script("""
        import pathlib, tiny
        cache, best = pathlib.Path("cache"), pathlib.Path("best.txt")
        if not cache.exists():
            cache.mkdir()
            for name in "abc": (cache / name).write_text("1")
        values = [len((cache / "a").read_text()), (cache / "b").stat().st_size]
        values.append(len(best.read_text()) if best.exists() else 0)
        tiny.train(values)
        best.write_text("done")
    """)
    result = project.check()
    (finding,) = result["findings"]
    assert (finding["line"], finding["confirmed"]) == (7, True), result["text"]
    assert re.search(r"finds best.txt as .* train.py:9", finding["message"])


VARYING_OPS = {
    "paddle.class_center_sample": """
        import paddle, tiny
        _, chosen = paddle.nn.functional.class_center_sample(paddle.arange(2), 1000, 5, group=False)
        tiny.train(chosen.tolist()[::-1])
    """,
    "native.jitter": """
        import ctypes, torch
        @torch.library.custom_op("native::jitter", mutates_args=())
        def jitter(x: torch.Tensor) -> torch.Tensor:
            ctypes.CDLL(None).getrandom(ctypes.byref(noise := ctypes.c_uint32()), 4, 0)
            return x + noise.value / 2**32
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        model(jitter(torch.ones(2))).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("op", VARYING_OPS)
def test_an_op_that_no_switch_makes_repeat_is_confirmed(project, op):
    project.script(VARYING_OPS[op])
    result = project.check()
    (finding,) = result["findings"]
    assert (finding["op"], finding["confirmed"], finding["workaround"]) == (op, True, None), result["text"]
    assert op.partition(".")[2] in finding["code"]
    assert not (project / result["folder"] / "op-results").exists()
