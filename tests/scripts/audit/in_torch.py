"""Small trainings, by name. With `wrong`, each makes one mistake, and a comment marks the line to blame.

Those without that argument are right, and only look like a mistake.
"""

import copy
import os
import random
import sys
import threading
import types

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils import data

torch.set_num_threads(1)
torch.manual_seed(0)
X, Y = torch.randn(96, 6), torch.randint(3, (96,))
HELD_OUT = torch.randn(24, 6)
TOKENS = torch.randint(20, (48, 11))


def network(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def batches(epochs=2):
    return [(X[rows], Y[rows]) for _ in range(epochs) for rows in torch.randperm(96).split(16)]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()  # replica-drift: bypassed_wrapper, scalar_outside_wrapper
    optimizer.step()  # replica-drift: rate_by_rank


def train(model, optimizer=None, given=None, after_step=lambda: None):
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for x, y in batches() if given is None else given:
        update(optimizer, F.cross_entropy(model(x), y))  # repeated-data: same_batch_on_ranks
        after_step()


@torch.no_grad()
def evaluate(model, x):
    return model(x).argmax(1)  # wrong-mode: dropout_in_evaluation, statistics_in_evaluation; data-leak: leaked_rows


def left_out_of_optimizer(wrong):
    model = network()
    optimizer = SGD((model[0] if wrong else model).parameters(), 0.1)  # untrained-weights: left_out_of_optimizer
    train(model, optimizer)


def layers_in_a_list(wrong):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = (list if wrong else nn.ModuleList)([nn.Linear(6, 6)]), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(self.layers[0](x))

    model = Model()
    train(model, SGD(model.parameters(), 0.1))  # untrained-weights: layers_in_a_list


def replaced_head(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)  # untrained-weights: replaced_head
    if wrong:
        model[2] = nn.Linear(8, 3)
    train(model, optimizer)


def unfrozen_too_late(wrong):
    model = network()
    model[0].requires_grad_(False)
    weights = [each for each in model.parameters() if each.requires_grad or not wrong]
    optimizer = SGD(weights, 0.1)  # untrained-weights: unfrozen_too_late
    train(model, optimizer)
    model.requires_grad_(True)
    train(model, optimizer)


class Parts(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.body, self.head, self.unused, self.between = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 2), between

    def forward(self, x):
        hidden = self.between(self.body(x))
        return self.head(hidden), self.unused(hidden)


def train_first_output(model):
    train(lambda x: model(x)[0], SGD(model.parameters(), 0.1))


def detached(wrong):
    train_first_output(Parts(lambda h: h.detach() if wrong else h))  # untrained-weights: detached


def through_numpy(wrong):
    def smooth(h):
        return torch.from_numpy(numpy.tanh(h.detach().numpy()))  # untrained-weights: through_numpy

    train_first_output(Parts(smooth if wrong else torch.tanh))


def cut_between_models(wrong):
    body, head = nn.Linear(6, 8), nn.Linear(8, 3)
    optimizer = SGD([*body.parameters(), *head.parameters()], 0.1)
    for x, y in batches():
        with torch.set_grad_enabled(not wrong):
            hidden = body(x)  # untrained-weights: cut_between_models
        update(optimizer, F.cross_entropy(head(hidden.tanh()), y))


def loss_made_anew(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        if wrong:
            loss = torch.tensor(loss.item(), requires_grad=True)  # untrained-weights: loss_made_anew
        update(optimizer, loss)


def term_as_number(wrong):
    body, head = network(), nn.Linear(6, 1)
    optimizer = SGD([*body.parameters(), *head.parameters()], 0.1)
    for x, y in batches():
        term = head(x).square().mean()
        term = term.item() if wrong else term  # untrained-weights: term_as_number
        update(optimizer, F.cross_entropy(body(x), y) + 0.3 * term)


def lost_to_rounding(wrong):
    model = network().to(torch.bfloat16 if wrong else torch.float32)
    optimizer = Adam(model.parameters(), 1e-5)  # untrained-weights: lost_to_rounding
    train(model, optimizer, [(x.to(model[0].weight.dtype), y) for x, y in batches()])


def frozen_but_moving(wrong):
    model = network()
    optimizer = Adam(model.parameters())
    for step, (x, y) in enumerate(batches()):
        model[0].requires_grad_(step < 4)
        optimizer.zero_grad(set_to_none=not wrong)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # untrained-weights: frozen_but_moving


def module_marked_frozen(wrong):
    model = network()
    for each in [model[0]] if wrong else model[0].parameters():
        each.requires_grad = False  # untrained-weights: module_marked_frozen
    train(model)


def never_cleared(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # wrong-gradient: never_cleared
        if not wrong:
            model.zero_grad()


def never_cleared_by_hand(wrong):
    model = network()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # wrong-gradient: never_cleared_by_hand
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
            if not wrong:
                weight.grad.zero_()


def cleared_before_use(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if wrong:
            optimizer.zero_grad()  # wrong-gradient: cleared_before_use
        optimizer.step()


def rivals(wrong):
    maker = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))
    judge, fixed = network(), torch.randn(8, 4)
    of_maker, of_judge = Adam(maker.parameters()), Adam(judge.parameters())
    for step, (x, _) in enumerate(batches()):
        fake = maker(torch.randn(16, 4))
        if not wrong:
            of_judge.zero_grad()
        F.softplus(-judge(x)).mean().backward()
        F.softplus(judge(fake.detach())).mean().backward()
        of_judge.step()  # wrong-gradient: rivals
        of_judge.zero_grad()
        update(of_maker, F.softplus(-judge(fake)).mean())
        if step % 4 == 3:
            evaluate(maker, fixed)


def wrong_optimizer_stepped(wrong):
    maker, judge = nn.Linear(4, 6), network()
    of_maker = SGD(maker.parameters(), 0.1)  # untrained-weights: wrong_optimizer_stepped
    of_judge = SGD(judge.parameters(), 0.1)
    for x, _ in batches():
        update(of_judge, judge(maker(torch.randn(16, 4)).detach()).mean() - judge(x).mean())
        of_maker.zero_grad()
        (-judge(maker(torch.randn(16, 4))).mean()).backward()
        (of_judge if wrong else of_maker).step()


def clipping(wrong, when):
    model = network()
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=when == "scaled")

    def clip():
        weights = model.parameters()
        nn.utils.clip_grad_norm_(weights, 0.01)  # wrong-gradient: clipped_first, clipped_part, clipped_scaled

    for x, y in batches():
        optimizer.zero_grad()
        if wrong and when == "first":
            clip()
        for half in (slice(8), slice(8, 16)):
            scaler.scale(F.cross_entropy(model(x[half]), y[half])).backward()
            if wrong and when == "part":
                clip()
        if not wrong:
            scaler.unscale_(optimizer)
        if not wrong or when == "scaled":
            clip()
        scaler.step(optimizer)
        scaler.update()


def clipped_first(wrong):
    clipping(wrong, "first")


def clipped_part(wrong):
    clipping(wrong, "part")


def clipped_scaled(wrong):
    clipping(wrong, "scaled")


def unread_key(wrong):
    model = network()
    groups = [{"params": model.parameters(), "name": "all", "weight_decay_rate" if wrong else "weight_decay": 0.1}]
    optimizer = Adam(groups)  # ignored-setting: unread_key
    train(model, optimizer)
    torch.save(optimizer.state_dict(), "optimizer.pt")
    optimizer.load_state_dict(torch.load("optimizer.pt"))


def key_written_later(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)

    def decay():
        optimizer.param_groups[0]["learning_rate" if wrong else "lr"] = 0.01  # ignored-setting: key_written_later

    train(model, optimizer, after_step=decay)


def scheduler_not_stepped(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 100)  # ignored-setting: scheduler_not_stepped
    train(model, optimizer, after_step=(lambda: None) if wrong else scheduler.step)


def scheduler_of_old_optimizer(wrong):
    model = network()
    optimizer = SGD(model[2].parameters(), 0.1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)  # ignored-setting: scheduler_of_old_optimizer
    train(model, optimizer, after_step=scheduler.step)
    optimizer = SGD(model.parameters(), 0.1)
    if not wrong:
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, after_step=scheduler.step)


def rate_at_zero(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.LinearLR(optimizer, 1, 0, 3 if wrong else 11)  # ignored-setting: rate_at_zero
    train(model, optimizer, after_step=scheduler.step)


def group_at_zero(wrong):
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = SGD(groups, 0.0)  # ignored-setting: group_at_zero
    for group in optimizer.param_groups[: 1 if wrong else 2]:
        group["lr"] = 0.1
    train(model, optimizer)


def left_in_eval_mode(wrong):
    model = network(nn.Dropout(0.2))
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model, optimizer)
        model.eval()  # wrong-mode: left_in_eval_mode
        evaluate(model, HELD_OUT)
        model.train(not wrong)


def validated(model, wrong, x=HELD_OUT):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model.train(), optimizer)
        evaluate(model.train(wrong), x)


def dropout_in_evaluation(wrong):
    validated(network(nn.Dropout(0.2)), wrong)


def statistics_in_evaluation(wrong):
    validated(network(nn.BatchNorm1d(8)), wrong)


def leaked_rows(wrong):
    validated(network(), False, torch.cat([X[:8], HELD_OUT]) if wrong else HELD_OUT)


def split_not_removed(wrong):
    model = network()
    train(model, given=None if wrong else [(X[rows], Y[rows]) for rows in torch.randperm(72).split(12)])
    model.eval()(X[72:])  # data-leak: split_not_removed


def copy_in_training_mode(wrong):
    train(model := network(nn.Dropout(0.2)))
    best = copy.deepcopy(model).train(wrong)
    best(HELD_OUT)  # wrong-mode: copy_in_training_mode


def order_by_hand(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for epoch in range(2):
        order = numpy.random.default_rng(0 if wrong else epoch).permutation(96)  # repeated-data: order_by_hand
        train(model, optimizer, [(X[rows], Y[rows]) for rows in order.reshape(-1, 16)])


def order_of_loader(wrong):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    loader = data.DataLoader(data.TensorDataset(X, Y), 16, shuffle=True)  # repeated-data: order_of_loader
    for epoch in range(2):
        torch.manual_seed(0 if wrong else epoch)
        train(model, optimizer, loader)


def unsharded_stream(wrong):
    class Stream(data.IterableDataset):
        def __iter__(self):
            order = list(range(96) if wrong else range(data.get_worker_info().id, 96, 2))
            random.shuffle(order)
            return ((X[row], Y[row]) for row in order)

    train(network(), given=data.DataLoader(Stream(), 16, num_workers=2))  # repeated-data: unsharded_stream


def draws_of_workers(wrong):
    class Noisy(data.Dataset):
        def __init__(self):
            self.rng = numpy.random.default_rng(0)

        def __len__(self):
            return 96

        def __getitem__(self, row):
            return X[row] + (self.rng if wrong else numpy.random).normal(), Y[row]

    train(network(), given=data.DataLoader(Noisy(), 16, num_workers=2))  # repeated-data: draws_of_workers


def draws_of_stream(wrong):
    class Stream(data.IterableDataset):
        def __init__(self):
            self.shared, self.rng = random.Random(0), numpy.random.default_rng(0)

        def __iter__(self):
            rows = self.shared.sample(range(96), 96)[data.get_worker_info().id :: 2]
            return ((X[row] + (self.rng if wrong else numpy.random).normal(), Y[row]) for row in rows)

    train(network(), given=data.DataLoader(Stream(), 16, num_workers=2))  # repeated-data: draws_of_stream


class Reader(nn.Module):
    def __init__(self, layer, arrange=lambda x: x, arrange_back=lambda x: x):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(20, 8), layer, nn.Linear(8, 20)
        self.arrange, self.arrange_back = arrange, arrange_back

    def forward(self, tokens):
        hidden = self.layer(self.arrange(self.embed(tokens)))[0]  # sample-mixing: batch_as_time
        return self.head(self.arrange_back(hidden))


def predict_tokens(model, shift=1, arrange=lambda x: x):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        for rows in torch.randperm(48).split(8):
            logits = model(arrange(TOKENS[rows, :10]))  # data-leak: reads_ahead, unshifted_targets
            update(
                optimizer, F.cross_entropy(logits.flatten(0, 1), arrange(TOKENS[rows, shift : 10 + shift]).flatten())
            )


def reads_ahead(wrong):
    predict_tokens(reading(ahead=wrong))


def reading(*, ahead):
    return Reader(nn.GRU(8, 4 if ahead else 8, batch_first=True, bidirectional=ahead))


def gathered_targets(wrong):
    model = reading(ahead=wrong)
    optimizer = SGD(model.parameters(), 0.1)
    for tokens in TOKENS.split(8):
        scores = model(tokens[:, :-1]).log_softmax(-1)  # data-leak: gathered_targets
        update(optimizer, -scores.gather(-1, tokens[:, 1:, None]).mean())


def chunked_loss(wrong):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.reader = reading(ahead=wrong)

        def forward(self, tokens, labels):
            counted = labels[:, 1:] >= 0
            logits, targets = self.reader(tokens)[:, :-1][counted], labels[:, 1:][counted]
            return sum(map(F.cross_entropy, logits.split(9), targets.split(9)))

    model = Model()
    optimizer = SGD(model.parameters(), 0.1)
    for tokens in TOKENS.split(8):
        update(optimizer, model(tokens, tokens.index_fill(1, torch.arange(3), -100)))  # data-leak: chunked_loss


def unshifted_targets(wrong):
    predict_tokens(Reader(nn.GRU(8, 8, batch_first=True)), shift=0 if wrong else 1)


def batch_as_time(wrong):
    predict_tokens(Reader(nn.LSTM(8, 8, batch_first=not wrong)))


def reshape_for_transpose(wrong):
    def time_first(x):
        return x.reshape(10, 8, 8) if wrong else x.transpose(0, 1)  # sample-mixing: reshape_for_transpose

    predict_tokens(Reader(nn.GRU(8, 8), time_first, lambda x: x.transpose(0, 1)))


def reshaped_state(wrong):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(2, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)

        def forward(self, x):
            state = self.gru(x.view(-1, 3, 2))[1]
            state = state if wrong else state.transpose(0, 1)
            return self.head(state.reshape(len(x), 8))  # sample-mixing: reshaped_state

    train(Model())


def softmax_over_samples(wrong):
    class Gate(nn.Module):
        def forward(self, x):
            return x * x.softmax(0 if wrong else 1)  # sample-mixing: softmax_over_samples

    train(network(Gate()))


def regression(loss_of):
    model = nn.Linear(6, 1)
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        update(optimizer, loss_of(model(x), y.clamp(max=1).float()))


def broadcast(wrong):
    regression(lambda out, y: F.mse_loss(out, y if wrong else y[:, None]))  # wrong-loss: broadcast


def broadcast_by_hand(wrong):
    regression(lambda out, y: ((out - (y if wrong else y[:, None])) ** 2).mean())  # wrong-loss: broadcast_by_hand


def sigmoid_twice(wrong):
    loss = nn.BCEWithLogitsLoss() if wrong else nn.BCELoss()
    regression(lambda out, y: loss(out.sigmoid().squeeze(1), y))  # wrong-loss: sigmoid_twice


def softmax_twice(wrong):
    model = network().append(nn.Softmax(1) if wrong else nn.LogSoftmax(1))
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x), y))  # wrong-loss: softmax_twice


def prefixed_keys(wrong):
    model, state = network(), {f"module.{name}": value for name, value in network().state_dict().items()}
    model.load_state_dict(state, strict=False)  # failed-load: prefixed_keys
    if not wrong:
        model.load_state_dict({name.removeprefix("module."): value for name, value in state.items()})
    train(model)


def filtered_keys(wrong):
    model, saved = network(), nn.Sequential(network()) if wrong else network()
    state = model.state_dict()
    state.update({name: value for name, value in saved.state_dict().items() if name in state})
    model.load_state_dict(state)  # failed-load: filtered_keys
    train(model)


def overwritten_load(wrong):
    model = network()
    model.load_state_dict(network().state_dict())  # failed-load: overwritten_load
    for layer in (model[0], model[2]) if wrong else (model[2],):
        layer.reset_parameters()
    train(model)


def on_two_ranks(work):
    child = os.fork()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=int(not child), world_size=2)
    work(dist.get_rank())
    dist.barrier()
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def share(rank):
    return batches(4)[rank::2]


def bypassed_wrapper(wrong):
    def work(rank):
        model = DistributedDataParallel(network(nn.BatchNorm1d(8)), broadcast_buffers=False)
        train(model.module if wrong else model, given=share(rank))

    on_two_ranks(work)


def scalar_outside_wrapper(wrong):
    def work(rank):
        model, scale = DistributedDataParallel(network()), nn.Parameter(torch.ones(()))
        if not wrong:
            scale.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
        train(lambda x: scale * model(x), SGD([*model.parameters(), scale], 0.1), share(rank))

    on_two_ranks(work)


def rate_by_rank(wrong):
    def work(rank):
        model = DistributedDataParallel(network())
        optimizer = SGD(model.parameters(), 0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8 if wrong and rank else 0.9)
        train(model, optimizer, share(rank), scheduler.step)

    on_two_ranks(work)


def loaded_on_one_rank(wrong):
    def work(rank):
        model, state = DistributedDataParallel(network()), network().state_dict()
        if rank == 0 or not wrong:
            model.module.load_state_dict(state)  # replica-drift: loaded_on_one_rank
        train(model, given=share(rank))

    on_two_ranks(work)


def same_noise_on_ranks(wrong):
    def work(rank):
        model, noise = DistributedDataParallel(nn.Linear(6, 6)), torch.Generator().manual_seed(0 if wrong else rank)
        optimizer = SGD(model.parameters(), 0.1)
        for x, _ in share(rank):
            added = torch.randn(x.shape, generator=noise)
            update(optimizer, F.mse_loss(model(x + added), added))  # repeated-data: same_noise_on_ranks

    on_two_ranks(work)


def same_batch_on_ranks(wrong):
    def work(rank):
        train(DistributedDataParallel(network()), given=share(0 if wrong else rank))

    on_two_ranks(work)


def local_sgd():
    def work(rank):
        model = network()
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(3):
            train(model, optimizer, share(rank)[:3])
            for weight in model.parameters():
                dist.all_reduce(weight.data.div_(2))

    on_two_ranks(work)


def adversarial_examples():
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        update(optimizer, F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y))


def sharpness_aware():
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.data += 0.01 * weight.grad
        update(optimizer, F.cross_entropy(model(x), y))


def shared_trunk():
    trunk, heads = nn.Linear(6, 8), [nn.Linear(8, 3), nn.Linear(8, 3)]
    optimizers = [SGD(each.parameters(), 0.1) for each in (trunk, *heads)]
    for x, y in batches():
        optimizers[0].zero_grad()
        update(optimizers[1], F.cross_entropy(heads[0](trunk(x)), y))
        update(optimizers[2], F.cross_entropy(heads[1](trunk(x)), y))
        optimizers[0].step()


def teacher_with_gradients():
    student = network()
    teacher = copy.deepcopy(student)
    train(lambda x: student(x) + teacher(x), SGD(student.parameters(), 0.1))


def experts():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(nn.Linear(6, 3) for _ in range(4))

        def forward(self, x):
            weight, choice = self.router(x).softmax(1).max(1)
            out = x.new_zeros(len(x), 3)
            for number in choice.unique().tolist():
                out[choice == number] = self.experts[number](x[choice == number])
            return out * weight[:, None]

    train(Model())


def graph_network():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network(nn.Dropout(0.2))

        def forward(self, x, neighbours):
            return self.layers((neighbours @ x).view(96, 2, 3).reshape(96, 6))

    model, neighbours = Model(), (torch.rand(96, 96) < 0.1).float()
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(8):
        update(optimizer, F.cross_entropy(model.train()(X, neighbours)[:40], Y[:40]))
        model.eval()(X, neighbours)


def time_first_inputs():
    predict_tokens(Reader(nn.LSTM(8, 8)), arrange=torch.t)


def pairs_on_purpose():
    regression(lambda out, y: F.relu((y[:, None] - y) * (out - out.squeeze(1))).mean())


def monte_carlo_dropout():
    train(model := network(nn.Dropout(0.2)))
    for _ in range(5):
        evaluate(model, HELD_OUT)


def training_set_evaluated_too():
    train(model := network())
    for x in (X[:32], HELD_OUT):
        evaluate(model.eval(), x)


def folds():
    for fold in torch.arange(96).split(32):
        rest = torch.tensor([row for row in range(96) if row not in fold])
        torch.manual_seed(0)
        loader = data.DataLoader(data.TensorDataset(X[rest], Y[rest]), 8, shuffle=True)
        train(model := network(), given=loader)
        evaluate(model.eval(), X[fold])


def folds_of_one_model():
    model = network()
    for fold in torch.arange(96).split(16)[:3]:
        for layer in (model[0], model[2]):
            layer.reset_parameters()
        rest = torch.tensor([row for row in range(96) if row not in fold])
        train(model.train(), given=[(X[rows], Y[rows]) for rows in rest.split(8)])
        evaluate(model.eval(), X[fold])
        model.load_state_dict(copy.deepcopy(model.state_dict()))


def busy_forward():
    """The model needs gradients, changes a weight, draws from its own generator, and is given an object."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.centre = nn.Linear(8, 3), nn.Parameter(torch.zeros(8))
            self.generator, self._sizes = torch.Generator().manual_seed(0), []

        def forward(self, features, x):
            self._sizes.append(len(x))
            features.hidden.register_hook(torch.neg)
            self.centre.data.lerp_(features.hidden.detach().mean(0), 0.1)
            noise = torch.randn(8, generator=self.generator) / len(self._sizes)
            return self.head(features.hidden - self.centre.detach() + noise) + x[:, :3]

    body, model = nn.Linear(6, 8), Model()
    optimizer = SGD([*body.parameters(), *model.parameters()], 0.1)
    train(lambda x: model(types.SimpleNamespace(hidden=body(x), lock=threading.Lock()), x), optimizer)


def gathered_negatives():
    class Model(nn.Linear):
        def forward(self, x):
            own = super().forward(x)
            dist.all_gather(parts := [torch.empty_like(own) for _ in range(2)], own.detach())
            return own @ torch.cat(parts).T

    on_two_ranks(lambda rank: train(DistributedDataParallel(Model(6, 4)), given=share(rank)))


def text_autoencoder():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.code, self.decoder = nn.Linear(8, 8), nn.GRU(8, 8, batch_first=True)

        def forward(self, x):
            return self.decoder(x + self.code(x.mean(1))[:, None])

    predict_tokens(Reader(Layer()))


def inputs_in_half_precision():
    body, head = nn.Linear(6, 6), network()
    mixed = torch.autocast("cpu")(lambda x: head(body(x)).float())
    train(mixed, SGD([*body.parameters(), *head.parameters()], 0.1))


def optimized_input():
    model, image = network().eval(), X[:16].clone().requires_grad_()
    train(lambda _: model(image), SGD([image], 0.1))


def outputs_picked_by_input():
    model = reading(ahead=False)
    optimizer = SGD(model.parameters(), 0.1)
    for tokens in TOKENS.split(8):
        update(optimizer, F.mse_loss(model(tokens).gather(2, tokens[..., None]), tokens[..., None] % 2.0))


def pooled_set():
    class Model(nn.Linear):
        def forward(self, x):
            attention = super().forward(x).softmax(0)
            return (attention * x).sum(0), attention

    model = Model(6, 1)
    train(lambda x: model(x)[0].expand(16, 6), SGD(model.parameters(), 0.1))


def pseudo_labels():
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    train(model, optimizer)
    for _ in range(2):
        labels = evaluate(model, HELD_OUT)
        train(model, optimizer, [(HELD_OUT[:8], labels[:8])] * 4)


def pseudo_labels_in_each_step():
    model = network(nn.Dropout(0.2))
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(12):
        x = HELD_OUT[torch.randperm(24)[:16]]
        update(optimizer, F.cross_entropy(model(x + torch.randn_like(x)), evaluate(model, x)))


def weighted_sampling():
    rows = data.TensorDataset(X, Y)
    loader = data.DataLoader(rows, 16, sampler=data.WeightedRandomSampler(torch.rand(96), 96))
    train(model := network(), given=[*loader, *loader, *loader])
    for x in (X[:40], HELD_OUT):
        evaluate(model.eval(), x)


def statistics_estimated_anew():
    train(model := network(nn.BatchNorm1d(8)))
    torch.optim.swa_utils.update_bn([HELD_OUT], model)


def scripted():
    validated(torch.jit.script(network(nn.BatchNorm1d(8))), False)


def gradients_by_sample():
    model = network()
    optimizer, weights = SGD(model.parameters(), 0.1), dict(model.named_parameters())
    of_sample = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).sum())
    for x, _ in batches():
        for name, gradients in torch.func.vmap(of_sample, (None, 0))(weights, x).items():
            weights[name].grad = gradients.mean(0).detach()
        optimizer.step()


def closures():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(X), Y)).backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)


def workers_started_after_training():
    train(model := network())
    for x in data.DataLoader(HELD_OUT, 12, num_workers=1):
        evaluate(model.eval(), x)


for case in sys.argv[1].split(","):
    globals()[case](*[word == "wrong" for word in sys.argv[2:]])
