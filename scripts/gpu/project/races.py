"""Train through ops that may race, and print a digest of all gradients: python races.py DEVICE OP..."""

import hashlib
import sys
import warnings

import torch
from torch.nn.functional import adaptive_avg_pool2d, conv2d, interpolate, scaled_dot_product_attention

warnings.filterwarnings("ignore")
device, *names = sys.argv[1:]
ROWS, TOKENS = (65536, 4096) if device == "cuda" else (40960, 64)


def through(name, x, index):
    heads = x[: 2 * TOKENS].view(1, 2, TOKENS, 64)
    match name:
        case "index_add":
            return x.new_zeros(16, 64).index_add_(0, index, x) / 4096
        case "scatter_add":
            return x.new_zeros(16, 64).scatter_add(0, index[:, None].expand_as(x), x) / 4096
        case "index_select":
            return x.index_select(0, index) - x.detach()
        case "index_put":
            return x[:16][index] - x.detach()
        case "upsample":
            return interpolate(x[:64].view(1, 4, 32, 32), scale_factor=8.0, mode="bilinear")
        case "convolution":
            return conv2d(x.view(-1, 4, 128, 128), model.weight[:4, :36].view(4, 4, 3, 3))
        case "attention":
            return scaled_dot_product_attention(heads, heads, heads)
        case "attention_bf16":
            return scaled_dot_product_attention(*[heads.bfloat16()] * 3).float()
        case "adaptive_avg_pool2d":
            return adaptive_avg_pool2d(x[None, None], 3)
        case "put_":
            return x + x.new_zeros(64).put_(index[:1], x.new_ones(1))


torch.manual_seed(0)
torch.set_num_threads(4)  # a CPU kernel needs several threads to race
model = torch.nn.Linear(64, 64).to(device)
optimizer, digest = torch.optim.SGD(model.parameters(), 0.01), hashlib.sha256()
for _ in range(4):
    x, index = model(torch.randn(ROWS, 64, device=device)), torch.randint(16, (ROWS,), device=device)
    optimizer.zero_grad()
    sum(through(name, x, index).square().mean() for name in names).backward()
    digest.update(model.weight.grad.cpu().numpy().tobytes())
    optimizer.step()
print(digest.hexdigest())
