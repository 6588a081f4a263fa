"""A training with moving averages, evaluations and saves, all local to `main`. FAULT picks what goes wrong."""

import copy
import os

import torch
from torch import nn

FAULT = os.environ.get("FAULT")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.prior = nn.Linear(4, 3), nn.Parameter(torch.zeros(5))
        self.register_buffer("threshold", torch.tensor(torch.nan))

    def forward(self, x, floor=1.0):
        scores = self.body(x) + self.prior.logsumexp(0)
        if self.training:
            return scores
        scores = scores.masked_fill(torch.tensor([False, False, True]), -torch.inf) if FAULT == "masks" else scores
        return scores + torch.log(scores.sigmoid() * floor) if floor < 1 else scores  # underflow: evaluation, step 29


class Shrinking(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["seen"] = seen = self.state[parameter].get("seen", torch.tensor(0.0)) + 1
            self.state[parameter]["heat"] = torch.exp(seen * 13)  # heat: update, step 6


def main():
    torch.manual_seed(0)
    model = Ranker()
    optimizer = (Shrinking if FAULT == "heat" else torch.optim.Adam)(model.parameters(), 0.01)
    average = copy.deepcopy(model)
    shadow = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    for step in range(40):
        x = torch.randn(6, 4)
        x[0] = 1e12 if (FAULT, step) == ("moment", 37) else x[0]
        optimizer.zero_grad()
        model.train()(x).square().mean().backward()
        optimizer.step()  # moment: update, step 37
        with torch.no_grad():
            if FAULT == "masks":
                model.prior[1] = -torch.inf
            if (FAULT, step) == ("sunk", 5):
                model.prior[2] -= torch.tensor(3e38) * 2  # sunk: update, step 5
            count, share = (39 - step if FAULT == "average" else 2), -1 if (FAULT, step) == ("shadow", 3) else 0.5
            average.body.weight += (model.body.weight - average.body.weight) / count  # average: update, step 39
            shadow["body.bias"] *= torch.tensor(share).sqrt()  # shadow: update, step 3
            if step == 29:
                scores, wanted = model.eval()(x, 0.0 if FAULT == "underflow" else 1.0)[:, 0], torch.arange(6.0)
                wanted = (wanted - int(FAULT == "score")).sqrt()  # score: evaluation, step 29
                print((scores - wanted).square().mean().item(), scores[: 0 if FAULT == "masks" else 6].mean().item())
    size = 1e6 if FAULT == "export" else 1
    torch.save({"weight": (model.body.weight * size).half()}, "half.pt")  # export: save, step 39
    torch.save({"shadow": shadow, "model": model.state_dict(), "best": torch.tensor(torch.inf)}, "last.pt")
    print("final", model.body.weight.sum().item())


main()
