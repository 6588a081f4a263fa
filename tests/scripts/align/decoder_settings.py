"""A small decoder under many settings. Each word on the command line switches on a setting or a fault."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

ON = set(sys.argv[1:]).__contains__
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ACCUMULATE = 2 if ON("accumulate") else 1


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(40, 16), nn.Embedding(64, 16)
        self.project, self.scores = nn.Linear(16, 48), nn.Linear(16, 40)

    def forward(self, ids, places, documents):
        if ON("time-first"):
            ids, places, documents = ids.T, places.T, documents.T
        x = self.words(ids) + self.places(places)
        allowed = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        if not ON("leaky"):
            allowed = allowed & (documents[:, :, None] == documents[:, None])
        x = x + F.scaled_dot_product_attention(*self.project(x).chunk(3, 2), allowed)  # blame: leaky
        return self.scores(x.transpose(0, 1) if ON("time-first") else x)


def collate(texts):
    """The inputs, places, documents and targets."""
    columns = [(text[:-1], torch.arange(len(text) - 1), text[1:] * 0 + n, text[1:]) for n, text in enumerate(texts, 1)]
    join = (lambda rows: torch.cat(rows)[None]) if ON("packed") else lambda rows: pad_sequence(rows, batch_first=True)
    return [join(rows).T if ON("time-first") else join(rows) for rows in zip(*columns, strict=True)]


def contrast(scores):
    own = scores[:, :2]
    if WORLD > 1 and ON("cut-gather"):
        parts = [torch.empty_like(own) for _ in range(WORLD)]
        dist.all_gather(parts, own.contiguous())  # blame: cut-gather
        own = torch.cat([*parts[:RANK], own, *parts[RANK + 1 :]])
    elif WORLD > 1:
        own = torch.cat(torch.distributed.nn.all_gather(own.contiguous()))
    return F.cross_entropy(own[:, 0] @ own[:, 1].T, torch.arange(len(own)))


def training_step(texts, count):
    *inputs, targets = collate(texts)
    scores = model(*inputs)
    if ON("contrast"):
        return contrast(scores)
    loss = F.cross_entropy(scores.flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")
    return loss / (targets != 0).sum() if ON("own-means") else loss * WORLD / count  # blame: own-means


torch.set_num_threads(1)
torch.manual_seed(0)
model = Decoder()
data = [torch.randint(1, 40, (length,)) for length in torch.randint(4, 12, (12,)).tolist()]
if WORLD > 1:
    import torch.distributed.nn

    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
if ON("compiled-step"):
    training_step = torch.compile(training_step, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
size, turns = 4 // WORLD // ACCUMULATE, 0
for step in range(2 if ON("ends-early") else 3):
    texts = data[4 * step : 4 * step + 4]
    for start in range(RANK * size * ACCUMULATE, (RANK + 1) * size * ACCUMULATE, size):
        training_step(texts[start : start + size], sum(len(text) - 1 for text in texts)).backward()
        turns += 1
    optimizer.step()  # blame: ends-early
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.1 * 0.9 ** (turns if ON("rate-by-turns") else step + 1)  # blame: rate-by-turns
