"""Small trainings, by name. With `wrong`, each makes one mistake, and a comment marks the line to blame."""

import sys
from unittest import mock

import numpy
import paddle
import paddle.nn.functional as F
from paddle import io, nn
from paddle.optimizer import SGD, Adam, lr

paddle.seed(0)
numpy.random.seed(0)
X, Y = numpy.random.randn(96, 6).astype("float32"), numpy.random.randint(3, size=96)
HELD_OUT = numpy.random.randn(24, 6).astype("float32")
TOKENS = numpy.random.randint(20, size=(48, 11))


def network(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def sgd(model, rate=0.1):
    return SGD(rate, parameters=model.parameters())


def in_order(order):
    return [(paddle.to_tensor(X[rows]), paddle.to_tensor(Y[rows])) for rows in order.reshape(-1, 16)]


def batches():
    return in_order(numpy.random.permutation(96)) + in_order(numpy.random.permutation(96))


def update(optimizer, loss):
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer=None, given=None, after_step=lambda: None):
    optimizer = optimizer or sgd(model)
    for x, y in batches() if given is None else given:
        update(optimizer, F.cross_entropy(model(x), y))
        after_step()


@paddle.no_grad()
def evaluate(model, x):
    x = paddle.to_tensor(x)
    return model(x).argmax(1)  # wrong-mode: dropout_in_evaluation, statistics_in_evaluation; data-leak: leaked_rows


def left_out_of_optimizer(wrong):
    model = network()
    optimizer = SGD(0.1, (model[0] if wrong else model).parameters())  # untrained-weights: left_out_of_optimizer
    train(model, optimizer)


class Parts(nn.Layer):
    def __init__(self, between):
        super().__init__()
        self.body, self.head, self.unused, self.between = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 2), between

    def forward(self, x):
        hidden = self.between(self.body(x))
        return self.head(hidden), self.unused(hidden)


def train_first_output(model):
    train(lambda x: model(x)[0], sgd(model))


def detached(wrong):
    train_first_output(Parts(lambda h: h.detach() if wrong else h))  # untrained-weights: detached


def gradient_stopped(wrong):
    def stop(h):
        h.stop_gradient = wrong  # untrained-weights: gradient_stopped
        return h

    train_first_output(Parts(stop))


def through_numpy(wrong):
    def smooth(h):
        return paddle.to_tensor(numpy.tanh(h.numpy()))  # untrained-weights: through_numpy

    train_first_output(Parts(smooth if wrong else paddle.tanh))


def cut_between_models(wrong):
    body, head = nn.Linear(6, 8), nn.Linear(8, 3)
    optimizer = SGD(0.1, body.parameters() + head.parameters())
    for x, y in batches():
        with paddle.set_grad_enabled(not wrong):
            hidden = body(x)  # untrained-weights: cut_between_models
        update(optimizer, F.cross_entropy(head(hidden.tanh()), y))


def term_as_number(wrong):
    body, head = network(), nn.Linear(6, 1)
    optimizer = SGD(0.1, body.parameters() + head.parameters())
    for x, y in batches():
        term = head(x).square().mean()
        term = term.item() if wrong else term  # untrained-weights: term_as_number
        update(optimizer, F.cross_entropy(body(x), y) + 0.3 * term)


def replaced_head(wrong):
    model = network()
    optimizer = SGD(0.1, model.parameters())  # untrained-weights: replaced_head
    if wrong:
        model[2] = nn.Linear(8, 3)
    train(model, optimizer)


def lost_to_rounding(wrong):
    model = network()
    for bias in (model[0].bias, model[2].bias):
        bias.set_value(paddle.ones_like(bias))
    train(model, SGD(1e-12 if wrong else 0.1, model.parameters()))  # untrained-weights: lost_to_rounding


def module_marked_frozen(wrong):
    model = network()
    for each in [model[0]] if wrong else model[0].parameters():
        each.stop_gradient = True  # untrained-weights: module_marked_frozen
    train(model)


def never_cleared(wrong):
    model = network()
    optimizer = sgd(model)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # wrong-gradient: never_cleared
        if not wrong:
            model.clear_gradients()


def cleared_before_use(wrong):
    model = network()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.clear_grad()
        F.cross_entropy(model(x), y).backward()
        if wrong:
            optimizer.clear_grad()  # wrong-gradient: cleared_before_use
        optimizer.step()


def rivals(wrong):
    maker, judge = nn.Linear(4, 6), network()
    of_maker, of_judge = sgd(maker), sgd(judge)
    for x, _ in batches():
        fake = maker(paddle.randn([16, 4]))
        loss = F.softplus(-judge(x)).mean() + F.softplus(judge(fake if wrong else fake.detach())).mean()
        update(of_judge, loss)
        F.softplus(-judge(maker(paddle.randn([16, 4])))).mean().backward()
        of_maker.step()  # wrong-gradient: rivals
        of_maker.clear_grad()


def clipped_first(wrong):
    model = network()
    optimizer = sgd(model)
    for x, y in batches():
        if wrong:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # wrong-gradient: clipped_first
        F.cross_entropy(model(x), y).backward()
        if not wrong:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.clear_grad()


def clipped_scaled(wrong):
    model = network()
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):  # or Paddle switches the scaler off on a CPU
        optimizer, scaler = sgd(model), paddle.amp.GradScaler(init_loss_scaling=1024, use_dynamic_loss_scaling=False)
    for x, y in batches():
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if not wrong:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # wrong-gradient: clipped_scaled
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()


def unread_key(wrong):
    model = network()
    groups = [{"params": model.parameters(), "lr" if wrong else "learning_rate": 0.1, "share": 0.5}]
    optimizer = Adam(parameters=groups)  # ignored-setting: unread_key
    train(model, optimizer, after_step=lambda: groups[0]["share"])


def scheduler_not_stepped(wrong):
    model = network()
    scheduler = lr.LinearWarmup(lr.StepDecay(0.1, 2), 20, 0.0, 0.1)  # ignored-setting: scheduler_not_stepped
    train(model, sgd(model, scheduler), after_step=(lambda: None) if wrong else scheduler.step)


def scheduler_not_connected(wrong):
    model = network()
    scheduler = lr.StepDecay(0.1, 2)  # ignored-setting: scheduler_not_connected
    train(model, sgd(model, scheduler.get_lr() if wrong else scheduler), after_step=scheduler.step)


def rate_at_zero(wrong):
    model = network()
    scheduler = lr.PolynomialDecay(0.1, 3 if wrong else 11, 0.0)  # ignored-setting: rate_at_zero
    train(model, sgd(model, scheduler), after_step=scheduler.step)


def left_in_eval_mode(wrong):
    model = network(nn.Dropout(0.2))
    optimizer = sgd(model)
    for _ in range(2):
        train(model, optimizer)
        model.eval()  # wrong-mode: left_in_eval_mode
        evaluate(model, HELD_OUT)
        if not wrong:
            model.train()


def validated(model, wrong, x=HELD_OUT):
    optimizer = sgd(model)
    for _ in range(2):
        model.train()
        train(model, optimizer)
        if not wrong:
            model.eval()
        evaluate(model, x)


def dropout_in_evaluation(wrong):
    validated(network(nn.Dropout(0.2)), wrong)


def dropout_as_function(wrong):
    class Dropout(nn.Layer):
        def forward(self, x):
            return F.dropout(x, 0.2, training=wrong or self.training)  # wrong-mode: dropout_as_function

    validated(network(Dropout()), False)


def statistics_in_evaluation(wrong):
    validated(network(nn.BatchNorm1D(8)), wrong)


def leaked_rows(wrong):
    validated(network(), False, numpy.concatenate([X[:8], HELD_OUT]) if wrong else HELD_OUT)


class Rows(io.Dataset):
    def __init__(self, rng=None):
        self.rng = rng

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return X[row] + numpy.float32((self.rng or numpy.random).normal()), Y[row]


def order_of_loader(wrong):
    model, rows = network(), Rows()
    optimizer, sampler = sgd(model), io.DistributedBatchSampler(rows, 16, shuffle=True)
    loader = io.DataLoader(rows, batch_sampler=sampler)  # repeated-data: order_of_loader
    for epoch in range(2):
        sampler.set_epoch(0 if wrong else epoch)
        train(model, optimizer, loader)


def unsharded_stream(wrong):
    class Stream(io.IterableDataset):
        def __iter__(self):
            return ((X[row], Y[row]) for row in (range(96) if wrong else range(io.get_worker_info().id, 96, 2)))

    train(network(), given=io.DataLoader(Stream(), batch_size=16, num_workers=2))  # repeated-data: unsharded_stream


def draws_of_workers(wrong):
    rows = Rows(numpy.random.RandomState(0) if wrong else None)
    train(network(), given=io.DataLoader(rows, batch_size=16, num_workers=2))  # repeated-data: draws_of_workers


class Reader(nn.Layer):
    def __init__(self, layer, arrange=lambda x: x, arrange_back=lambda x: x):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(20, 8), layer, nn.Linear(8, 20)
        self.arrange, self.arrange_back = arrange, arrange_back

    def forward(self, tokens):
        hidden = self.layer(self.arrange(self.embed(tokens)))[0]  # sample-mixing: batch_as_time
        return self.head(self.arrange_back(hidden))


def predict_tokens(model, shift=1):
    optimizer = sgd(model)
    for _ in range(2):
        for rows in numpy.random.permutation(48).reshape(-1, 8):
            logits = model(paddle.to_tensor(TOKENS[rows, :10]))  # data-leak: reads_ahead, unshifted_targets
            update(optimizer, F.cross_entropy(logits, paddle.to_tensor(TOKENS[rows, shift : 10 + shift])))


def reads_ahead(wrong):
    predict_tokens(Reader(nn.GRU(8, 4, direction="bidirect") if wrong else nn.GRU(8, 8)))


def one_hot_targets(wrong):
    model = Reader(nn.GRU(8, 4, direction="bidirect") if wrong else nn.GRU(8, 8))
    optimizer = sgd(model)
    for tokens in paddle.to_tensor(TOKENS).split(6):
        scores = F.log_softmax(model(tokens[:, :-1]))  # data-leak: one_hot_targets
        update(optimizer, -(scores * F.one_hot(tokens[:, 1:], 20)).mean())


def unshifted_targets(wrong):
    predict_tokens(Reader(nn.GRU(8, 8)), shift=0 if wrong else 1)


def batch_as_time(wrong):
    predict_tokens(Reader(nn.LSTM(8, 8, time_major=wrong)))


def reshape_for_transpose(wrong):
    def time_first(x):
        return x.reshape([10, 8, 8]) if wrong else x.transpose([1, 0, 2])  # sample-mixing: reshape_for_transpose

    predict_tokens(Reader(nn.GRU(8, 8, time_major=True), time_first, lambda x: x.transpose([1, 0, 2])))


def regression(loss_of):
    model = nn.Linear(6, 1)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, loss_of(model(x), y.clip(max=1).astype("float32")))


def broadcast(wrong):
    regression(lambda out, y: nn.MSELoss()(out, y if wrong else y[:, None]))  # wrong-loss: broadcast


def broadcast_by_hand(wrong):
    regression(lambda out, y: ((out - (y if wrong else y[:, None])) ** 2).mean())  # wrong-loss: broadcast_by_hand


def sigmoid_twice(wrong):
    loss = nn.BCEWithLogitsLoss() if wrong else nn.BCELoss()
    regression(lambda out, y: loss(F.sigmoid(out).squeeze(1), y))  # wrong-loss: sigmoid_twice


def softmax_twice(wrong):
    model = nn.Sequential(network(), nn.Softmax())
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, nn.CrossEntropyLoss(use_softmax=wrong)(model(x), y))  # wrong-loss: softmax_twice


def prefixed_keys(wrong):
    model = nn.Sequential(network())
    (model if wrong else model[0]).set_state_dict(network().state_dict())  # failed-load: prefixed_keys
    train(model)


def filtered_keys(wrong):
    model, saved = network(), nn.Sequential(network()) if wrong else network()
    state = model.state_dict()
    state.update({name: value for name, value in saved.state_dict().items() if name in state})
    model.set_state_dict(state)  # failed-load: filtered_keys
    train(model)


def overwritten_load(wrong):
    model = network()
    model.set_state_dict(network().state_dict())  # failed-load: overwritten_load
    for layer in (model[0], model[2]) if wrong else (model[2],):
        nn.initializer.Normal()(layer.weight)
    train(model)


def bypassed_wrapper(wrong):
    """It needs a launcher."""
    paddle.distributed.init_parallel_env()
    inner = network(nn.BatchNorm1D(8))
    model = paddle.DataParallel(inner)
    train(inner if wrong else model, given=batches()[paddle.distributed.get_rank() :: 2])


def fitted(wrong):
    model = paddle.Model(nn.Sequential(network(nn.Dropout(0.2)), nn.Softmax() if wrong else nn.Identity()))
    model.prepare(sgd(model, lr.StepDecay(0.1, 2)), nn.CrossEntropyLoss())
    model.fit(Rows(), Rows(), batch_size=16, epochs=2, verbose=0)  # wrong-loss: fitted


globals()[sys.argv[1]](*[word == "wrong" for word in sys.argv[2:]])
