"""A recommender with sparse gradients: SparseAdam for its tables, and Adam for the rest."""

import options
import torch
from factors import Factors

args = options.parser("race", "distance").parse_args()
torch.manual_seed(args.seed)
if args.fault == "race":
    torch.set_num_threads(4)
model = Factors(args.fault).to(args.device)
optimizers = [
    torch.optim.SparseAdam([model.users.weight, model.items.weight], 1e-2),
    torch.optim.Adam([model.hours], 1e-2),
]
for batch in range(4):
    users, baskets, hours = torch.randint(200, (4096,)), torch.randint(100, (4096, 3)), torch.randint(24, (4096,))
    known = torch.ones(4096)
    known[7] = float(batch != 2)
    loss = model(*(each.to(args.device) for each in (users, baskets, hours, known))).mean()
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    print(f"batch {batch}: loss {loss.item():.6f}")
options.show(model.parameters())
