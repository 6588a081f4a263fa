"""One fault at step 2, named by the first argument, in a script with the habits that the further ones name.

It prints all the state that a replay could have disturbed.
"""

import hashlib
import itertools
import logging
import os
import random
import sys
import threading
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun.frameworks import links

FAULT, *HABITS = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
calls, seen, ticks, total, noise = 0, [], itertools.count(), torch.zeros(()), np.random.default_rng(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.register_buffer("average", torch.ones(6))
        self.turn, self.history, self.generator = 0, [], torch.Generator().manual_seed(1)

    def block(self, hidden):
        return nn.functional.dropout(self.norm(hidden), 0.25)

    def forward(self, x, shift):
        self.turn += 1
        self.history.append(self.turn)
        if "rebind" in HABITS:
            self.head.weight.data = self.head.weight.data * 0.9
        if "in_place" in HABITS:
            x.mul_(2)
        hidden = self.body(x) * random.uniform(1, 2) + np.random.rand() + torch.rand(6, generator=self.generator)
        if {"checkpoint", "reentrant"}.intersection(HABITS):
            hidden = checkpoint(self.block, hidden, use_reentrant="reentrant" in HABITS)
        else:
            hidden = self.block(hidden)
        count = 0 if (FAULT, self.turn) == ("buffer", 3) else 1
        self.average = (self.average + hidden.detach().mean(0)) / count  # buffer
        scores = self.head(hidden)
        for habit in HABITS:
            scores = EFFECTS.get(habit, lambda scores: scores)(scores)
        return scores + torch.log(shift)  # log


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(context, incoming):
        return incoming / (2 * context.saved_tensors[0].sqrt())  # function


def talk(scores):
    global calls
    calls += 1
    seen.append(calls)
    print("call", calls)
    logging.info("logged")
    warnings.warn("warned", stacklevel=1)
    return scores + noise.normal()


def tick(scores):
    next(ticks)
    return scores


def write(scores):
    with open("log.txt", "a") as file:
        file.write("call\n")
    return scores


def add_up(scores):
    total.add_(1)
    return scores


def reduce(scores):
    torch.distributed.all_reduce(torch.ones(1))
    return scores


def misfire(scores):
    """A fault that depends on state outside the model. It is no transient one."""
    return scores * seen.pop() if seen else scores


EFFECTS = {"talk": talk, "tick": tick, "write": write, "add_up": add_up, "reduce": reduce, "misfire": misfire}
if "reduce" in HABITS:
    os.environ["GLOO_SOCKET_IFNAME"] = links.loopback()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = Net()
if FAULT == "transient":
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3))
if "hook" in HABITS:
    model.body.register_forward_hook(lambda module, inputs, output: seen.append(len(seen)))
    model.head.weight.register_post_accumulate_grad_hook(lambda weight: print("accumulated"))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", 4.0, enabled="half" in HABITS)
for step, part in itertools.product(range(4), range(2 if "accumulate" in HABITS else 1)):
    is_bad = (step, part) == (2, int("accumulate" in HABITS))
    x, shift = torch.randn(8, 4), torch.ones(8, 1)
    shift[5] = -1 if is_bad and FAULT == "log" else 1
    x[3, 0] = torch.nan if is_bad and FAULT == "data" else 0
    if is_bad and "misfire" in HABITS:
        seen.append(torch.nan)
    with torch.autocast("cpu", torch.float16, enabled="half" in HABITS):
        scores = model(x) if FAULT == "transient" else model(x, shift)
        if is_bad and FAULT == "transient":  # another thread writes to the result, as in a race
            racer = threading.Thread(target=lambda: scores.data.fill_(torch.nan))  # noqa: B023
            racer.start()
            racer.join()
        loss = nn.functional.mse_loss(nn.functional.dropout(scores, 0.1), torch.ones(3))  # it warns of the shapes
    if is_bad and FAULT == "root":
        loss = loss + (scores.float() * 0).sqrt().sum()  # root
    if is_bad and FAULT == "function":
        loss = loss + Root.apply(scores * 0).sum()
    if is_bad and FAULT == "ratio":
        loss = loss + scores[:0].sum() / scores[:0].numel()  # ratio
    scaler.scale(loss).backward()
    if "accumulate" in HABITS and not part:
        continue
    optimizer.param_groups[0]["lr"] = torch.nan if is_bad and FAULT == "rate" else 0.01
    scaler.step(optimizer)  # rate
    scaler.update()
    gradients = [each.grad.clone() for each in model.parameters()]
    tensors = [*model.state_dict().values(), *gradients, total, torch.rand(1)]
    print(step, hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
    optimizer.zero_grad()
print(calls, seen, next(ticks), noise.random(), random.random(), np.random.rand())
if "write" in HABITS:
    print(os.path.getsize("log.txt"))
if isinstance(model, Net):
    print(model.turn, model.history, torch.rand(1, generator=model.generator))
