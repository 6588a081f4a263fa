"""One training in plain torch, or as `split.py MODE [divided]` with DeepSpeed on any number of ranks."""

import sys

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
batches = torch.randn(4, 16, 6)
groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (1, 2)]
optimizer = torch.optim.AdamW(groups, 0.01)


def loss_of(network, rows):
    return (network(rows[:, :5].to(model[0].bias.dtype)).float() - rows[:, 5:]).square().mean()


def with_deepspeed(mode):
    from train import MODES, deepspeed, join

    join()
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    config = {"train_batch_size": 16, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0, **MODES[mode]}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in batches:
        for rows in batch[rank::ranks].chunk(2):
            engine.backward(loss_of(engine, rows) / (2 if "divided" in sys.argv else 1))  # divided
            engine.step()
    torch.distributed.destroy_process_group()


if sys.argv[1:]:
    with_deepspeed(sys.argv[1])
else:
    for batch in batches:
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
