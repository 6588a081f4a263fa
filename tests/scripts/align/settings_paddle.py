"""A Paddle training under several settings. Each word on the command line switches on a setting or a fault."""

import sys

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

ON = set(sys.argv[1:]).__contains__
SIZE = 4 if ON("accumulate") else 8


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 12), nn.Linear(12, 1)
        self.block = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Dropout(0.2))  # blame: redrawn
        if ON("rows"):
            self.block[2] = nn.Dropout(0.2, axis=0)  # blame: rows

    def forward(self, x):
        x = self.first(x)
        x = recompute(self.block, x, preserve_rng_state=not ON("redrawn")) if ON("recompute") else self.block(x)
        return self.last(x)


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        worker, samples = paddle.io.get_worker_info(), rows.numpy().reshape(-1, SIZE, 6)
        if ON("shares"):
            samples = samples[worker.id :: worker.num_workers]
        yield from samples.reshape(-1, 6)


def streamed():
    loader = paddle.io.DataLoader(Stream(), batch_size=SIZE, num_workers=2 * ON("workers"))  # blame: workers
    return paddle.concat(list(iter(loader))).reshape([-1, 8, 6])


paddle.seed(0)
model, rows = Net(), paddle.randn([3, 8, 6])
if ON("other-draws"):
    for layer in (model.first, model.last):
        nn.initializer.TruncatedNormal(std=0.4)(layer.weight)
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))
if ON("static"):
    model = paddle.jit.to_static(model, full_graph=True, backend=None)
for batch in streamed() if ON("stream") else rows:
    for part in batch.split(8 // SIZE):
        loss = nn.functional.mse_loss(model(part[:, :5]), part[:, 5:])  # blame: undivided
        (loss if ON("undivided") else loss * (SIZE / 8)).backward()
    optimizer.step()
    optimizer.clear_grad()
model.eval()
if ON("inference"):
    paddle.jit.save(model, "net", input_spec=[paddle.static.InputSpec([None, 5], "float32")])
    predictor = paddle.inference.create_predictor(paddle.inference.Config("net.json", "net.pdiparams"))
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(rows[0, :, :5].numpy())
    predictor.run()
else:
    model(rows[0, :, :5])
