"""torch.distributed steps a new optimizer on zeros before it saves or loads one. That is no step of the training."""

from samerun.record.run import Run

SCRIPT = """
    import torch
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.optim import _NamedOptimizer

    model = torch.nn.Linear(4, 1)
    weights, moments = get_state_dict(model, torch.optim.Adam(model.parameters()))
    optimizer = torch.optim.Adam(model.parameters())
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    _NamedOptimizer(dict(model.named_parameters()), torch.optim.Adam).init_state()
    for _ in range(2):
        model(torch.ones(4)).backward()
        optimizer.step()
"""


def test_only_the_steps_of_the_training_are_recorded(project):
    project.script(SCRIPT)
    done = project.record("record")
    assert done.returncode == 0, done.stderr
    assert [step.loss is not None for step in Run.load(project / "record").steps("main")] == [True, True]
