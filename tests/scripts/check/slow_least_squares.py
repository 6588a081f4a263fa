"""A kernel that varies even on one thread, in the set-up before the first step."""

import torch

torch.manual_seed(0)
x, y = torch.randn(300, 40), torch.randn(300, 3)
model = torch.nn.Linear(40, 3, bias=False)
with torch.no_grad():
    for _ in range(6):
        model.weight += torch.linalg.lstsq(x, y).solution.T  # cause: nondeterministic-kernel
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
