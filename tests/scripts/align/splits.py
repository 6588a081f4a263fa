"""One training under many settings. Each word on the command line switches on a setting or a fault.

A line that a fault should be blamed on ends with `# blame: WORD`.
"""

import contextlib
import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

ON = set(sys.argv[1:]).__contains__
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ACCUMULATE = 2 if ON("accumulate") else 1
BATCH = 8 // ACCUMULATE // (1 if ON("large-batch") else WORLD)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, slope):
        return 2 * slope


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(12, 12)
        self.drop = nn.Dropout(0.5 if ON("other-rate") else 0.2)  # blame: other-rate redrawn
        if ON("channels"):
            self.drop = nn.Dropout1d(0.2)  # blame: channels
        if ON("inner-noise"):
            self.drop = nn.Identity()
        self.norm = nn.BatchNorm1d(12) if ON("batch-norm") else nn.Identity()  # blame: batch-norm

    def forward(self, x):
        if ON("inner-noise") and self.training:
            x = x * (torch.rand(len(x), 1, 1) + torch.rand(len(x), 1, 1))
        return x + self.drop(torch.tanh(self.norm(self.mix(x).mT).mT))  # blame: run-twice


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 12, padding_idx=0).requires_grad_(not ON("frozen"))  # blame: own-seeds
        self.block = Block()
        self.tags = nn.Linear(12, 6 if ON("wider") else 5)  # blame: wider other-file other-entry
        if ON("lazy"):
            self.tags = nn.LazyLinear(5)
        self.register_buffer("centre", torch.zeros(12))

    def forward(self, ids, noise=0):
        x, real = self.words(ids) + noise, (ids != 0)[..., None]
        if ON("checkpoint"):
            options = {"use_reentrant": ON("reentrant"), "preserve_rng_state": not ON("redrawn")}
            x = checkpoint(self.block, x, **options)  # blame: reentrant inner-noise
        else:
            x = self.block(x)
        if ON("wrong-backward"):
            x = Doubling.apply(x)  # blame: wrong-backward
        if ON("noise") and self.training:
            x = x + 0.1 * torch.randn(len(x), 1, 12) * torch.rand(len(x), 1, 1)  # blame: same-noise
        if ON("centre") and self.training:
            self.centre.lerp_(x.detach()[:, 0].mean(0), 0.1)  # blame: centre
        summary = (x * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
        if ON("unmasked"):
            summary = x.mean(1, keepdim=True)  # blame: unmasked
        return self.tags(x + summary)


def sentences(count, seed):
    source = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 11, (count,), generator=source).tolist()
    return [torch.randint(1, 30, (6 if ON("even") else length,), generator=source) for length in lengths]


def collate(rows):
    return pad_sequence(rows, batch_first=True)


def count_of(group):
    count = sum((ids != 0).sum() for ids in group)
    if WORLD > 1:
        dist.all_reduce(count)
    return count / WORLD


def loss_of(scores, ids, count):
    ignored = -100 if ON("padding-counts") else 0
    tags = (ids % 4 + 1) * (ids != 0)
    total = F.cross_entropy(scores.mT, tags, ignore_index=ignored, reduction="sum")  # blame: padding-counts
    if ON("coupled"):
        total = total + count * (scores[:, 0] @ scores[:, 1].T).logsumexp(1).mean()  # blame: coupled
    if ON("own-means"):
        return total / (ids != 0).sum() / ACCUMULATE  # blame: own-means undivided full-group
    if ON("undivided"):
        return total / (ids != 0).sum()  # blame: undivided
    return total if ON("divide-later") else total / count


def noise_for(ids):
    noise = torch.randn(len(ids), 1, 12)  # blame: noisy-inputs
    return noise * torch.randint(1, 3, (len(ids), 1, 1))


def other_words(ids):
    if ON("made-up"):
        return torch.randint(1, 30, ids.shape)
    shift = (torch.rand(len(ids), 1) * 20).long()  # blame: noisy-words
    return ((ids + shift + torch.randint(9, (len(ids), 1))) % 29 + 1) * (ids != 0)


def masked_loss(model, ids):
    """Each micro-batch takes its own mean, although they hide different numbers of words."""
    hidden = (torch.rand(ids.shape) < 0.4) | (torch.arange(ids.shape[1]) == 0)
    return F.cross_entropy(model(ids.masked_fill(hidden, 1)).mT, (ids % 5).masked_fill(~hidden, -100)) / ACCUMULATE


def weighted_loss(model, ids):
    """The random weights of each micro-batch are made to sum to 1, and not those of the whole update."""
    weights = torch.rand(len(ids))
    losses = F.cross_entropy(model(ids).mT, ids % 5, reduction="none").mean(1)
    return (weights * losses).sum() / (weights.sum() if ON("normalized") else len(ids)) / ACCUMULATE


def by_hand(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)  # blame: summed
        if not ON("summed"):
            parameter.grad /= WORLD


@torch.no_grad()
def evaluate(model):
    model.train(ON("no-eval"))
    rows = sentences(10, 1)[RANK::WORLD] if ON("sharded-eval") else sentences(10, 1)
    if ON("one-batch"):
        rows = rows[:BATCH]
    for ids in DataLoader(rows, BATCH, collate_fn=collate, drop_last=ON("eval-drops")):  # blame: eval-drops
        model(ids)  # blame: no-eval raw-weights
    model.train(not ON("stays-in-eval"))


torch.set_num_threads(1)
torch.manual_seed(RANK if ON("own-seeds") else 7 if ON("other-seed") else 0)
if WORLD > 1:
    dist.init_process_group("gloo")
model = net = Tagger().to(torch.bfloat16 if ON("half-weights") else torch.float32)
average = copy.deepcopy(net)
if ON("copies"):
    average.load_state_dict(net.state_dict())
if ON("loads"):
    stored = {
        name: values + 0.01 for name, values in net.state_dict().items() if not (ON("no-head") and "tags" in name)
    }
    net.load_state_dict(stored, strict=False)  # blame: loads no-head
if ON("file"):
    with open("head.txt", "w") as file:
        print(*(0.02 * (number % 7) + 0.01 * ON("other-file") for number in range(60)), file=file)
    with open("head.txt") as file:
        net.tags.weight.data.copy_(torch.tensor(list(map(float, file.read().split()))).view(5, 12))
if ON("entry"):
    torch.save([Tagger().state_dict(), Tagger().state_dict()], "two.pt")
    net.tags.weight.data.copy_(torch.load("two.pt")[ON("other-entry")]["tags.weight"])
if ON("saves-first"):
    torch.save(net.state_dict(), "first.pt")
if ON("fsdp1"):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=ON("original"))
elif ON("fsdp2"):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (WORLD,)))
elif WORLD > 1 and not ON("by-hand"):
    model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
if ON("compile"):
    model = torch.compile(model, backend="eager")
rate, decay = 1e-5 if ON("slow") else 0.01, 0 if ON("no-decay") else 0.01
optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)  # blame: half-weights no-decay
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cpu", enabled=ON("scaler"))
data = sentences(20 if ON("short-end") else 16, 0)
if ON("backwards"):
    data.reverse()
sampler = None
if WORLD > 1 and not ON("no-sampler"):
    sampler = DistributedSampler(data, shuffle=ON("shuffle"), seed=3)  # blame: no-set-epoch large-batch
shuffle = ON("shuffle") and not sampler
loader = DataLoader(data, BATCH, shuffle, sampler, collate_fn=collate)  # blame: no-sampler backwards
unused_loader = DataLoader(data, BATCH)  # the one that is built last need not be the one that trains
if not ON("same-noise"):
    torch.manual_seed(1 + RANK)
for epoch in range(2):
    if sampler and not ON("no-set-epoch"):
        sampler.set_epoch(epoch)
    batches = list(loader)
    for start in range(0, len(batches), ACCUMULATE):
        count = count_of(group := batches[start : start + ACCUMULATE])
        for ids in group:
            if ON("picks"):
                ids = collate(sentences(999, 2))[torch.randint(999, (len(ids),))]
            if ON("hides-words") or ON("weighs"):
                (weighted_loss if ON("weighs") else masked_loss)(model, ids).backward()
                continue
            with model.no_sync() if ON("no-sync") else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=ON("bf16")):
                    words = other_words(ids) if ON("noisy-words") else ids
                    scores = model(words, noise_for(ids)) if ON("noisy-inputs") else model(words)
                if ON("clear-each"):
                    optimizer.zero_grad()  # blame: clear-each
                scaler.scale(loss_of(scores.float(), ids, count)).backward()  # blame: no-sync
            if ON("fast-schedule"):
                schedule.step()  # blame: fast-schedule
            if ON("average-each"):
                average.tags.weight.data.lerp_(net.tags.weight.data, 0.1)  # blame: average-each
        if ON("clip-first"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # blame: clip-first
        if ON("by-hand"):
            by_hand(model)
        for parameter in model.parameters() if ON("divide-later") else ():
            parameter.grad /= count
        if not ON("still-scaled"):
            scaler.unscale_(optimizer)
        if ON("fsdp1"):
            model.clip_grad_norm_(0.1)
        elif not ON("clip-first"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # blame: still-scaled
        scaler.step(optimizer)  # blame: uncleared
        scaler.update()
        if not ON("uncleared"):
            optimizer.zero_grad()
        if not ON("fast-schedule"):
            schedule.step()
        if ON("average"):
            average.tags.weight.data.lerp_(net.tags.weight.data, 0.1)
    if not ON("after-epoch-1" if epoch == 0 else "after-epoch-0"):
        evaluate(average if ON("averaged-weights") else model)
    if ON("save") and not RANK:
        saved = average if ON("saves-average") else model
        state = {"model": saved.state_dict(), "schedule": schedule.state_dict(), "ids": ids}
        torch.save(state, "last.pt")  # blame: saves-average
        torch.load("last.pt")
