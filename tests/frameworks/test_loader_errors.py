"""A Paddle data set that raises in the loader's thread, where a plain run waits for ever."""

import pytest

SCRIPT = """
    import itertools
    import sys

    import paddle

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise ValueError("the third row is damaged")
            return paddle.full([3], float(index))

    paddle.seed(0)
    model = paddle.nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    try:
        for batch in itertools.islice(paddle.io.DataLoader(Rows()), int(sys.argv[1])):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
    except ValueError:
        if "catch" not in sys.argv:
            raise
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "verdict", "says"),
    [
        ("4", "inconclusive", "ValueError: the third row is damaged"),
        ("4 catch", "inconclusive", "A plain run hangs there"),
        ("2", "identical", "all 2 steps"),
    ],
)
def test_a_rerun_fails_at_the_batch_that_never_comes(project, arguments, verdict, says):
    project.script(SCRIPT)
    result = project.check("--timeout", "100", command=("python", "train.py", *arguments.split()))
    assert result["verdict"] == verdict, result["text"]
    assert says in result["text"]
    assert "timed out" not in result["summary"]
