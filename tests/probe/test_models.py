import torch

from samerun import frameworks
from samerun.probe.core.models import Models


def test_a_module_without_weights_is_no_model_even_after_it_was_named():
    models, loss = Models(frameworks.load("torch")), torch.nn.CrossEntropyLoss()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    for module in (loss, *model.modules()):
        models.add(module)
    assert (models.name(loss), models.name(model[1])) == ("", "1")
    assert models.model_of(loss) is None
    assert models.model_of(model[1]) is model
    loss.scale = torch.nn.Parameter(torch.ones(1))
    assert models.model_of(loss) is loss
