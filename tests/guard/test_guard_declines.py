"""`run --guard` says what it cannot guard, and does not harm it."""

import pytest

SCRIPT = """
    import torch
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Shrink(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.9)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    sharded, closed, shrunk, by_hand = models = [torch.nn.Linear(2, 1) for _ in range(4)]
    # This optimizer refuses to give its state before the script has gathered it.
    zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.Adam)
    sgd, shrink = torch.optim.SGD(closed.parameters()), Shrink(shrunk.parameters(), {})
    for _ in range(4):
        sum(model(torch.ones(2)) for model in (sharded, closed, by_hand)).backward()
        zero.step()
        zero.zero_grad()
        sgd.step(lambda: None)
        shrink.step()
        by_hand.weight.data -= by_hand.weight.grad
    print([model.weight.tolist() for model in models])
"""


@pytest.mark.slow
@pytest.mark.ci
def test_each_update_that_it_cannot_stop_is_named_and_left_alone(project):
    project.script(SCRIPT)
    guarded = project.record("record", "--guard")
    assert (guarded.returncode, guarded.stdout) == (0, project.call("python", "train.py").stdout), guarded.stderr
    summary = guarded.stderr.partition("recorded 12 steps")[2]
    assert "ZeroRedundancyOptimizer is not guarded from step" in summary
    assert "SGD is not always guarded: its `step` is given a closure" in summary
    assert "Shrink is not always guarded: it changes the weights without a gradient" in summary
    assert "updates written by hand are not guarded" in summary
    assert "never had to act" not in summary


def test_a_run_without_an_update_was_not_guarded(project):
    guarded = project.record("record", "--guard", command=("python", "-c", "pass"))
    assert "nothing was guarded" in guarded.stderr
