"""`samerun run --pin` and `--pin-op`."""

import json
import signal

import pytest
from projects import SCRIPTS

from samerun.record.events import OpPinned
from samerun.record.run import Run

CASES = SCRIPTS / "check"


def test_pin_repeats_what_is_unseeded_and_keeps_the_rest(project):
    project.script("""
        import json, multiprocessing, os, random, secrets, time, uuid
        import numpy as np

        def draw(results):
            results.put([random.random(), np.random.default_rng().random()])

        if __name__ == "__main__":
            import paddle, tiny
            workers = []
            for method in ("fork", "fork", "spawn", "spawn"):
                context = multiprocessing.get_context(method)
                results = context.Queue()
                context.Process(target=draw, args=(results,)).start()
                workers += results.get()
            loose = [random.random(), random.Random().random(), np.random.rand(), paddle.rand([1]).item()]
            loose += [hash("text"), int.from_bytes(os.urandom(4), "big"), *workers]
            random.seed(5)
            own = [random.random(), np.random.default_rng(5).random(), os.listdir("data"), np.empty(3).tolist()]
            unique = [uuid.uuid4().hex, secrets.token_hex(4), os.urandom(16).hex(), time.time()]
            print(json.dumps([loose, own, unique]))
            tiny.train()
    """)
    for name in "qwertyuiop":
        project.write(f"data/{name}", "")
    runs = [project.record("a", "--pin"), project.record("b", "--pin"), project.record("c", "--seed", "1")]
    first, second, other_seed = (json.loads(done.stdout.splitlines()[0]) for done in runs)
    assert first[0] == second[0]
    assert len({*first[0], *other_seed[0]}) == 2 * len(first[0]), "every source, worker and seed has its own stream"
    assert first[1] == other_seed[1] == [0.6229016948897019, 0.8050029237453802, sorted("qwertyuiop"), [0, 0, 0]]
    assert all(ours != theirs for ours, theirs in zip(first[2], second[2], strict=True))
    assert "not pinned: the clock (train.py:19)" in runs[0].stderr
    assert "not pinned: uuid (train.py:19)" in runs[0].stderr


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(["RANK=0", "RANK=1"], id="torchrun"),
        pytest.param(["SLURM_PROCID=0", "SLURM_PROCID=1"], id="srun"),
        pytest.param([f"SLURM_PROCID=1 OMPI_COMM_WORLD_RANK={rank}" for rank in (2, 3)], id="mpirun within a job"),
        pytest.param(
            ["SLURM_PROCID=0", "SLURM_PROCID=0 LOCAL_RANK=1", "NODE_RANK=1", "NODE_RANK=1 LOCAL_RANK=1"], id="Lightning"
        ),
    ],
)
def test_each_rank_gets_its_own_stream_in_any_order_of_start(project, ranks):
    def draws(out, order):
        command = "sh", "-c", "; ".join(f"{variables} python train.py" for variables in order)
        return project.record(out, "--pin", command=command).stdout.split()

    project.script("import random\nprint(random.random())")
    first, second = draws("a", ranks), draws("b", ranks[::-1])
    assert first == second[::-1]
    assert len(set(first)) == len(ranks)


@pytest.mark.slow
@pytest.mark.ci
def test_pin_sets_torchs_switches_and_says_what_they_miss(project):
    project.script("""
        from warnings import simplefilter
        import os, torch
        simplefilter("ignore")
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(4)
        model = torch.nn.Linear(32, 50)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        table = model(torch.ones(1, 32)).T * model.weight
        table[torch.randint(0, 50, (40000,))].mul(torch.randn(40000, 32)).sum().backward()
        optimizer.step()
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
        print(torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic, os.environ["CUBLAS_WORKSPACE_CONFIG"])
    """)
    done = project.record("a", "--pin")
    assert done.stdout == "False True :4096:8\n"
    assert "not pinned: put_, for want of a deterministic form (train.py:11)" in done.stderr
    assert "UserWarning" not in done.stderr
    pinned = project.check(command=("samerun", "run", "--pin", "--", "python", "train.py"))
    assert pinned["verdict"] == "identical", pinned["text"]


PADDLE_INDEX_PUT = """
    import paddle
    paddle.seed(0)
    paddle.base.core.set_num_threads(4)
    model, ids = paddle.nn.Linear(16, 16), paddle.randint(0, 50, [60000])
    optimizer = paddle.optimizer.SGD(1e-7, parameters=model.parameters())
    for _ in range(4):
        values = paddle.nn.functional.dropout(model(paddle.randn([60000, 16])))
        paddle.{op}(paddle.zeros([50, 16]), [ids], values, accumulate=True).square().mean().backward()
        optimizer.step()
"""
RACES_IN_BACKWARD = {
    "torch": """
        import torch
        torch.manual_seed(0)
        torch.set_num_threads(4)
        table = torch.nn.Parameter(torch.randn(50, 32))
        optimizer = torch.optim.SGD([table], 0.1)
        for _ in range(4):
            table[torch.randint(0, 50, (40000,))].mul(torch.randn(40000, 32)).sum().backward()
            optimizer.step()
        print("threads", torch.get_num_threads())
    """,
    "paddle": """
        import paddle
        paddle.seed(0)
        paddle.base.core.set_num_threads(4)
        model, ends = paddle.nn.Linear(16, 16), paddle.randint(0, 100, [2, 60000])
        optimizer = paddle.optimizer.SGD(1e-5, parameters=model.parameters())
        for _ in range(4):
            nodes = model(paddle.randn([100, 16]))
            paddle.geometric.send_uv(nodes, nodes.tanh(), ends[0], ends[1], "mul").square().sum().backward()
            optimizer.step()
        print("threads", 4)
    """,
}


@pytest.mark.parametrize(
    ("script", "op"),
    [
        pytest.param(RACES_IN_BACKWARD["torch"], "index", id="torch, by its forward name"),
        pytest.param(RACES_IN_BACKWARD["paddle"], "send_uv", id="paddle backward"),
        pytest.param(
            PADDLE_INDEX_PUT.format(op="index_put"),
            "index_put",
            id="paddle index_put",
            marks=[pytest.mark.slow, pytest.mark.ci],
        ),
        pytest.param(
            PADDLE_INDEX_PUT.format(op="index_put_"),
            "index_put",
            id="paddle index_put, in place",
            marks=[pytest.mark.slow, pytest.mark.ci],
        ),
        pytest.param((CASES / "paddle_forward_race.py").read_text(), "paddle.send_ue_recv", id="paddle forward"),
        pytest.param((CASES / "slow_varying_dropout.py").read_text(), "dropout", id="dropout", marks=pytest.mark.slow),
    ],
)
def test_pin_op_ends_a_race(project, script, op):
    project.script(script)
    runs = [project.record(out, "--pin-op", op) for out in "ab"]
    assert project.diagnose("diff", "a", "b")["verdict"] == "identical"
    assert Run.load(project / "a").events(OpPinned) == [OpPinned(op)]
    assert "threads 1" not in runs[0].stdout


def test_an_op_that_never_ran_is_reported(project):
    project.script("import tiny\ntiny.train()")
    assert "no op named drpout ran" in project.record("a", "--pin-op", "drpout").stderr


def test_run_passes_on_the_commands_status(project):
    assert project.record("a", command=("sh", "-c", "exit 7")).returncode == 7


def test_run_keeps_outputs_and_dies_of_the_commands_signal(project):
    done = project.record("a", command=("sh", "-c", "echo kept > output; kill -TERM $$"))
    assert done.returncode == -signal.SIGTERM
    assert (project / "output").read_text() == "kept\n"
