"""A character model from bare tensors: no module, no optimizer, and gradients from `torch.autograd.grad`."""

import options
import torch
from rules import RMSProp

TEXT = "to be or not to be that is the question " * 4
args = options.parser("bias", "race", "epsilon", "length").parse_args()
torch.manual_seed(args.seed)
if args.fault == "race":
    torch.set_num_threads(4)
letters = torch.tensor([ord(letter) % 32 for letter in TEXT], device=args.device)
table, output = (0.1 * torch.randn(32, 32, device=args.device) for _ in range(2))
bias = torch.empty(32) if args.fault == "bias" else torch.zeros(32)  # bias: uninitialized-memory
bias = bias.nan_to_num().clamp(-1, 1).to(args.device)
parameters = [each.requires_grad_() for each in (table, output, bias)]
rule = RMSProp(parameters, eps=0.0 if args.fault == "epsilon" else 1e-8)


def embed(ids, step):
    if args.fault == "race" and step >= 2:
        return table[ids]  # race: nondeterministic-kernel
    return torch.nn.functional.one_hot(ids, 32).float() @ table


for step in range(6):
    at = torch.randint(len(letters) - 1, (4096,), device=args.device)
    hidden = embed(letters[at], step)
    if args.fault == "length" and step == 3:
        hidden = hidden * (at > 0)[:, None]
    length = hidden.square().sum(1).sqrt().mean()  # length: backward, step 3
    loss = torch.nn.functional.cross_entropy(hidden.tanh() @ output + bias, letters[at + 1]) + 0.01 * length
    rule.apply(torch.autograd.grad(loss, parameters))
    print(f"step {step}: loss {loss.item():.6f}")
options.show(parameters)
