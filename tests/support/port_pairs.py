"""Pairs of scripts, each made by small edits to the torch and Paddle forms of one model."""
# ruff: noqa: E501

from dataclasses import dataclass, field

from projects import SCRIPTS

FOLDER = SCRIPTS / "align"
DATA, FORWARD, BACKWARD, UPDATE = ("data",), ("forward",), ("backward",), ("update",)


@dataclass
class Pair:
    name: str
    """The model, a slash, and what is tried."""
    edits: dict = field(default_factory=dict)
    """To the port. The last is the fault, if there is one."""
    stages: tuple = ()
    """Empty for a faithful port."""
    at: tuple = ()
    """Parts of the lines that may be blamed, if not the line of the last edit."""
    ref_edits: dict = field(default_factory=dict)
    sides: tuple = ("torch", "paddle")
    says: str = ""

    @property
    def verdict(self):
        return "diverged" if self.stages else "aligned"

    def scripts(self):
        texts = []
        for side, edits in zip(self.sides, (self.ref_edits, self.edits), strict=True):
            text = (FOLDER / f"{self.name.partition('/')[0]}_{side}.py").read_text()
            for old, new in edits.items():
                assert old in text, (self.name, old)
                text = text.replace(old, new)
            texts.append(text)
        return texts

    def lines(self):
        marks = self.at or list(self.edits.values())[-1:]
        return [n for n, line in enumerate(self.scripts()[1].split("\n"), 1) if any(mark in line for mark in marks)]


BACK, TORCH, PADDLE = ("paddle", "torch"), ("torch", "torch"), ("paddle", "paddle")
MSE, SGD, DECAY = "F.mse_loss(out, y)", "SGD(rate, parameters=parameters)", "StepDecay(0.05, 100)"


def loss(name, ref, port, stages=FORWARD, **more):
    return Pair(f"table/{name}", {MSE: port}, stages, ref_edits={MSE: ref}, **more)


def optimizer(name, ref, port, stages=UPDATE, **more):
    edit = {SGD: f"{port[:-1]}, parameters=parameters)"}
    return Pair(f"table/{name}", edit, stages, ref_edits={"SGD(parameters, lr=0.05)": ref}, **more)


def schedule(name, ref, port, stages=UPDATE, **more):
    return Pair(f"table/{name}", {DECAY: port}, stages, ref_edits={"StepLR(optimizer, 100)": ref}, **more)


SHUFFLED = {"np.arange(64)": "rng.permutation(64)"}
OTHER_ORDER = {"np.arange(64)": "np.random.default_rng(step).permutation(64)"}
MEAN_POOL = "(x * (ids != 0)[..., None]).sum(1) / (ids != 0).sum(1, keepdim=True)"
MAX_POOL = 'paddle.max(x - 1e4 * (ids == 0).astype("float32").unsqueeze(-1), axis=1)'
TORCH_MAX_POOL = "x.masked_fill((ids == 0)[..., None], -1e9).max(1).values"
FLOAT_MASK = '(ids == 0).astype("float32").unsqueeze([1, 2]) * -1e4'
WEIGHTS = "[1.0, 2.0, 0.5, 3.0]"
REVERSAL = """class Turn({}):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, slope):
        return {} * slope
rate = """
HIGH_LEVEL = """whole = paddle.Model(nn.Sequential(body, head))
whole.prepare(optimizer, nn.MSELoss())
whole.fit(paddle.io.TensorDataset([features, targets]), batch_size=16, epochs=2, shuffle=False, verbose=0)
"""
EVALUATION = """    body.eval()
    with paddle.no_grad():
        head(body(x))
    body.train()
"""
EVALUATING = {"    scheduler.step()": EVALUATION.replace("paddle", "torch") + "    scheduler.step()"}
PACKED = """nn.utils.rnn.pad_packed_sequence(self.lstm(
            nn.utils.rnn.pack_padded_sequence(self.words(ids), (ids != 0).sum(1), True, False))[0], True, 0, 5)"""


def waiting(build, clear, activation):
    """A second model, whose forward pass comes before the first one's update and its backward pass after."""
    return {
        "for step in": f"spare = nn.Linear(6, 4)\nsecond = {build}\nfor step in",
        "    loss = ": f"    guess = spare(x).{activation}()\n    loss = ",
        "    optimizer.step()\n": "    optimizer.step()\n    F.mse_loss(guess, y).backward()\n"
        f"    second.step()\n    second.{clear}()\n",
    }


# fmt: off
PAIRS = [
    *(Pair(f"{model}/faithful") for model in ("decoder", "encoder", "images", "recurrent", "table", "rivals")),
    *(Pair(f"{model}/faithful-back", sides=BACK) for model in ("decoder", "encoder", "images", "recurrent", "rivals")),
    Pair("decoder/nameless", {".query": ".c", ".key": ".a", ".value": ".b"}),
    Pair("decoder/nameless-fault", {".query": ".c", ".key": ".a", ".value": ".b", "F.gelu(": "F.relu("}, FORWARD),
    Pair("decoder/fused-attention", {"scores.softmax(-1) @ v": "F.scaled_dot_product_attention(q, k, v, is_causal=True)"}, sides=TORCH),
    Pair("decoder/gelu-form", {"self.second(x)))": "self.second(x)), approximate=True)"}, FORWARD, says="GELU"),
    Pair("decoder/gelu-form-back", {"nn.GELU()": 'nn.GELU("tanh")'}, FORWARD, sides=BACK),
    Pair("decoder/scale", {"(WIDTH // HEADS) ** -0.5": "WIDTH**-0.5"}, FORWARD),
    Pair("decoder/no-scale", {"q * (WIDTH // HEADS) ** -0.5, k": "q, k"}, FORWARD),
    Pair("decoder/mask-diagonal", {"-1e9), 1)": "-1e9), 2)"}, FORWARD, ("mask = ", "+ mask")),
    Pair("decoder/no-mask", {"F.softmax(scores + mask)": "F.softmax(scores)"}, FORWARD),
    Pair("decoder/softmax-axis", {"scores + mask)": "scores + mask, axis=2)"}, FORWARD),
    Pair("decoder/heads-not-turned-back", {"(weights, v).transpose([0, 2, 1, 3])": "(weights, v)", "[0, 0, WIDTH]": "x.shape"}, FORWARD, ("mixed",)),
    Pair("decoder/heads-split", {"[0, 0, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])": "[0, HEADS, LENGTH, -1])"}, FORWARD, ("HEADS, LENGTH", "self.heads")),
    Pair("decoder/no-residual", {"x = x + self.attention": "x = self.attention"}, FORWARD, ("self.attention(", "self.out(")),
    Pair("decoder/post-norm", {"x + self.attention(self.first(x), mask)": "self.first(x + self.attention(x, mask))"}, FORWARD, ("self.attention(", "self.value(")),
    Pair("decoder/positions-reversed", {"paddle.arange(LENGTH)": "paddle.arange(LENGTH).clip(0, 5)"}, FORWARD, ("positions",)),
    Pair("decoder/no-positions", {"self.words(ids) + self.places(positions)": "self.words(ids)"}, FORWARD),
    Pair("decoder/no-last-norm", {"self.last(x)": "x"}, FORWARD, ("self.words.weight",)),
    Pair("decoder/no-bias", {"nn.Linear(WIDTH, 32)": "nn.Linear(WIDTH, 32, bias_attr=False)"}, FORWARD),
    Pair("decoder/untied", {"self.words.weight": "self.head.weight", "        self.stack =": "        self.head = nn.Embedding(VOCAB, WIDTH)\n        self.stack ="}, BACKWARD, ("self.head",)),
    Pair("phrases/larger-table", {"nn.Embedding(30, 8": "nn.Embedding(40, 8"}, FORWARD, says="[40, 8] where the reference has"),
    Pair("decoder/tied", {}, FORWARD + BACKWARD, ("self.words.weight",), {"self.lm_head.weight = self.wte.weight": "pass"}),
    Pair("decoder/list-not-optimized", {" + [p for layer in model.stack for p in layer.parameters()]": ""}, UPDATE, ("AdamW",)),
    Pair("decoder/labels-not-shifted", {"to_tensor(text[:, 1:])": "to_tensor(text[:, :-1].copy())"}, DATA, ("labels",)),
    Pair("decoder/beta", {'"beta2": 0.95, ': ""}, UPDATE, ("AdamW",), says="beta2"),
    Pair("decoder/decay-on-all", {"if p.ndim > 1": ""}, UPDATE, ("AdamW",)),
    Pair("decoder/no-clip", {"grad_clip=clip, ": ""}, UPDATE, ("AdamW",)),
    Pair("decoder/warm-up", {"2, 1e-3, 3e-3": "3, 0, 3e-3"}, UPDATE),
    Pair("encoder/float-mask", {"(ids != 0).unsqueeze([1, 2])": FLOAT_MASK}),
    Pair("encoder/inverted-mask", {"(ids != 0).unsqueeze": "(ids == 0).unsqueeze"}, FORWARD, ("keep",), says="True keeps"),
    Pair("encoder/ones-as-mask", {"unsqueeze([1, 2])": 'unsqueeze([1, 2]).astype("float32")'}, FORWARD, ("keep",)),
    Pair("encoder/no-mask", {"self.encoder(x, keep)": "self.encoder(x)"}, FORWARD),
    Pair("encoder/mask-on-queries", {"unsqueeze([1, 2])": "unsqueeze([1, 3])"}, FORWARD, ("keep",)),
    Pair("encoder/activation", {', activation="gelu"': ""}, FORWARD, ("EncoderLayer",)),
    Pair("encoder/pre-norm", {'"gelu"': '"gelu", normalize_before=True'}, FORWARD),
    Pair("encoder/heads", {"WIDTH, 2, 24": "WIDTH, 4, 24"}, FORWARD),
    Pair("encoder/no-embedding-scale", {"self.words(ids) * WIDTH**0.5": "self.words(ids)"}, FORWARD),
    Pair("encoder/waves", {"np.stack([np.sin": "np.concatenate([np.sin"}, FORWARD, ("waves",)),
    Pair("encoder/no-kinds", {'x = x + self.kinds((ids > 15).astype("int64"))': "pass"}, FORWARD, ("x + self.waves", "self.encoder(x", "self.kinds")),
    Pair("encoder/no-padding-index", {"VOCAB, WIDTH, padding_idx=0": "VOCAB, WIDTH"}),
    Pair("encoder/unmasked-max", {MAX_POOL: "paddle.max(x, axis=1)"}, FORWARD),
    Pair("encoder/first-token", {MAX_POOL: "x[:, 0]"}, FORWARD, ref_edits={TORCH_MAX_POOL: MEAN_POOL}),
    Pair("encoder/last-token", {MAX_POOL: "x[:, -1]"}, FORWARD, ref_edits={TORCH_MAX_POOL: "x[:, 0]"}),
    Pair("encoder/no-tanh", {"paddle.tanh(self.pooler(pooled))": "self.pooler(pooled)"}, FORWARD),
    Pair("encoder/extra-relu", {"self.head(pooled)": "F.relu(self.head(pooled))"}, FORWARD),
    Pair("encoder/smoothing", {"epsilon=0.1": "epsilon=0.2"}, FORWARD),
    Pair("encoder/time-first", {"x.transpose(0, 1), src_key_padding_mask=ids == 0).transpose(0, 1)": "x)"}, FORWARD, ("EncoderLayer", "self.encoder(x"), {"(x, keep)": "(x)"}, BACK),
    Pair("images/padding-not-counted", {", exclusive=False": ""}, FORWARD, ("AvgPool2D",), says="exclusive=False"),
    Pair("images/average-for-max", {"nn.MaxPool2D": "nn.AvgPool2D"}, FORWARD),
    Pair("images/slope", {"self.up(y), 0.2)": "self.up(y))"}, FORWARD),
    Pair("images/hard-sigmoid", {"(y, 1)))": "(y, 1)), slope=0.2)"}, FORWARD),
    Pair("images/groups", {"GroupNorm(2": "GroupNorm(3"}, FORWARD),
    Pair("images/reflected", {"3, padding=1)": '3, padding=1, padding_mode="reflect")'}, FORWARD),
    Pair("images/channels-last", {"y.flatten(1)": "y.transpose([0, 2, 3, 1]).flatten(1)"}, FORWARD),
    Pair("images/relu-before-norm", {"F.relu(self.bn(self.conv(x)))": "self.bn(F.relu(self.conv(x)))"}, FORWARD),
    Pair("images/left-in-eval", {"    model.train()\n": ""}, FORWARD, ("self.bn",), says="mode"),
    Pair("images/instance-norm", {"GroupNorm(2, 6)": "InstanceNorm2D(6)"}, FORWARD, ref_edits={"GroupNorm(2, 6)": "InstanceNorm2d(6)"}),
    Pair("images/instance-norm-affine", {"GroupNorm(2, 6)": "InstanceNorm2D(6)"}, ref_edits={"GroupNorm(2, 6)": "InstanceNorm2d(6, affine=True)"}),
    Pair("images/no-nesterov", {" use_nesterov=True,": ""}, UPDATE, ("Momentum",)),
    Pair("images/no-decay", {", weight_decay=5e-4": ""}, UPDATE, ("Momentum",)),
    Pair("images/scaling", {"(images[index] - 0.5) / 0.3": "(images[index] - 0.5) / 0.25"}, DATA, ("in loader",)),
    Pair("images/channel-order", {"images[index] -": "images[index, ::-1] -"}, DATA, ("in loader",)),
    Pair("images/last-batch", {"shuffle=True": "shuffle=True, drop_last=True"}, DATA, ("loader", "model(x)")),
    Pair("images/unshuffled", {", shuffle=True": ""}, says="another order"),
    Pair("recurrent/first-state", {"outputs[:, -1]": "outputs[:, 0]"}, FORWARD),
    Pair("recurrent/time-major", {"nn.GRU(8, 8)": "nn.GRU(8, 8, time_major=True)"}, FORWARD),
    Pair("recurrent/padding-row", {"25, 8, padding_idx=0": "25, 8"}, BACKWARD),
    Pair("recurrent/padding-zeroed", {}, FORWARD, ("Embedding",), {", padding_idx=0": ""}),
    Pair("recurrent/softmax-axis", {"F.softmax(scores, axis=1)": "F.softmax(scores)"}, FORWARD),
    Pair("recurrent/zero-fill", {"scores, -1e9": "scores, 0.0"}, FORWARD),
    Pair("recurrent/joined-backwards", {"[pooled, last]": "[last, pooled]"}, FORWARD),
    Pair("recurrent/sigmoid-twice", {"binary_cross_entropy(": "binary_cross_entropy_with_logits("}, FORWARD, ("chances",)),
    Pair("recurrent/clip-kind", {"ClipGradByValue": "ClipGradByGlobalNorm"}, UPDATE),
    loss("huber", "F.smooth_l1_loss(out, y, beta=0.5)", "F.smooth_l1_loss(out, y, delta=0.5)", says="is_huber"),
    loss("huber-right", "F.smooth_l1_loss(out, y)", "F.smooth_l1_loss(out, y)", ()),
    loss("sum", MSE, 'F.mse_loss(out, y, reduction="sum")'),
    loss("by-hand", MSE, "((out - y) ** 2).sum(1).mean() / 4", ()),
    loss("kl", 'F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean")', "F.kl_div(F.log_softmax(out), F.softmax(y))"),
    loss("kl-right", 'F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean")', 'F.kl_div(F.log_softmax(out), F.softmax(y), "batchmean")', ()),
    loss("class-weights", f"F.cross_entropy(out, y.argmax(1), torch.tensor({WEIGHTS}))", "F.cross_entropy(out, y.argmax(1))"),
    loss("class-weights-right", f"F.cross_entropy(out, y.argmax(1), torch.tensor({WEIGHTS}))", f"F.cross_entropy(out, y.argmax(1), paddle.to_tensor({WEIGHTS}))", ()),
    loss("other-class-weights", f"F.cross_entropy(out, y.argmax(1), torch.tensor({WEIGHTS}))", "F.cross_entropy(out, y.argmax(1), paddle.to_tensor([1.0, 2.0, 2.0, 3.0]))"),
    loss("positive-weight", f"F.binary_cross_entropy_with_logits(out, (y > 0).float(), pos_weight=torch.tensor({WEIGHTS}))", f'F.binary_cross_entropy_with_logits(out, (y > 0).astype("float32"), paddle.to_tensor({WEIGHTS}))'),
    loss("contrastive", "F.cross_entropy(F.normalize(out) @ F.normalize(y).T / 0.05, torch.arange(16))", "F.cross_entropy(20 * F.cosine_similarity(out[:, None], y[None], -1), paddle.arange(16))", ()),
    loss("normalized-axis", "F.mse_loss(F.normalize(out), y)", "F.mse_loss(F.normalize(out, axis=0), y)"),
    loss("triplet", "F.triplet_margin_loss(out, y, y.roll(1, 0))", "F.triplet_margin_loss(out, y, y.roll(1, 0))", ()),
    loss("penalty", f"{MSE} + 1e-3 * sum(p.square().sum() for p in parameters)", f"{MSE} + 1e-3 * sum(p.square().sum() for p in parameters)", ()),
    loss("other-penalty", f"{MSE} + 1e-3 * head.weight.abs().sum()", f"{MSE} + 1e-3 * head.weight.square().sum()"),
    loss("median", "(out - y).abs().median()", "(out - y).abs().median()"),
    optimizer("adagrad", "Adagrad(parameters, 0.05)", "Adagrad(rate)"),
    optimizer("adagrad-right", "Adagrad(parameters, 0.05)", "Adagrad(rate, 1e-10)", ()),
    optimizer("adadelta", "Adadelta(parameters, 0.05)", "Adadelta(rate)"),
    optimizer("adadelta-right", "Adadelta(parameters, 0.05)", "Adadelta(rate, rho=0.9)", ()),
    optimizer("adamax-right", "Adamax(parameters, 0.05)", "Adamax(rate)", ()),
    optimizer("rmsprop-right", "RMSprop(parameters, 0.05)", "RMSProp(rate, 0.99, 1e-16)", ()),
    optimizer("amsgrad", "Adam(parameters, 0.05, amsgrad=True)", "Adam(rate)"),
    optimizer("adam-epsilon", "Adam(parameters, 0.05, eps=1e-6)", "Adam(rate)"),
    optimizer("adam-l2-right", "Adam(parameters, 0.05, weight_decay=0.01)", "Adam(rate, weight_decay=0.01)", ()),
    optimizer("default-decay", "AdamW(parameters, 0.05, weight_decay=0)", "AdamW(rate)"),
    optimizer("no-momentum", "SGD(parameters, 0.05, 0.9)", "SGD(rate)"),
    optimizer("dampening", "SGD(parameters, 0.05, 0.9, 0.1)", "Momentum(rate, 0.9)"),
    optimizer("unscheduled", "SGD(parameters, 0.05)", "SGD(0.01)"),
    schedule("cosine-right", "CosineAnnealingLR(optimizer, 8)", "CosineAnnealingDecay(0.05, 8)", ()),
    schedule("cosine-length", "CosineAnnealingLR(optimizer, 8)", "CosineAnnealingDecay(0.05, 9)"),
    schedule("milestones", "MultiStepLR(optimizer, [3, 6])", "MultiStepDecay(0.05, [3, 7])"),
    schedule("linear-right", "LinearLR(optimizer, 1.0, 0.0, 8)", "PolynomialDecay(0.05, 8, 0.0)", ()),
    schedule("linear-end", "LinearLR(optimizer, 1.0, 0.0, 8)", "PolynomialDecay(0.05, 8)"),
    schedule("one-cycle", "OneCycleLR(optimizer, 0.05, 8, cycle_momentum=False)", "OneCycleLR(0.05, 8, phase_pct=0.5)"),
    Pair("table/not-handed-over", {"SGD(rate": "SGD(0.05"}, UPDATE, ref_edits={"optimizer, 100": "optimizer, 2"}, says="learning_rate"),
    Pair("table/stepped-first", {"0.05, 100": "0.05, 2", "    rate.step()\n": "", "    loss.backward()": "    loss.backward()\n    rate.step()"}, UPDATE, ("rate.step",), {"optimizer, 100": "optimizer, 2"}),
    Pair("table/cleared-early", {"    optimizer.step()\n    optimizer.clear_grad()": "    optimizer.clear_grad()\n    optimizer.step()"}, UPDATE, ("clear_grad",)),
    Pair("table/accumulated", {"    optimizer.step()\n": "    if step % 2 == 0:\n        continue\n    optimizer.step()\n"}, UPDATE, ("optimizer.step",)),
    Pair("table/accumulated-right", {"    optimizer.step()\n": "    if step % 2 == 0:\n        continue\n    optimizer.step()\n"}, ref_edits={"    optimizer.zero_grad()\n": "", "    optimizer.step()\n": "    if step % 2:\n        optimizer.step()\n        optimizer.zero_grad()\n"}),
    Pair("table/unused-head", {"head(hidden)": "head(hidden) if step % 2 == 0 else hidden[:, :4]", "SGD(rate": "Momentum(rate, 0.9"}, UPDATE, ("clear_grad",), {"head(hidden)": "head(hidden) if step % 2 == 0 else hidden[:, :4]", "lr=0.05": "0.05, 0.9"}, says="set_to_zero"),
    Pair("table/frozen-in-vain", {"rate = ": "body.stop_gradient = True\nrate = "}, BACKWARD, ("stop_gradient",), {"optimizer = ": "body.requires_grad_(False)\noptimizer = "}),
    Pair("table/frozen", {"rate = ": "head.bias.stop_gradient = True\nrate = "}, BACKWARD, ("stop_gradient",)),
    Pair("table/detached", {"head(hidden)": "head(hidden.detach())"}, BACKWARD),
    Pair("table/not-detached", {}, BACKWARD, ("head(hidden)",), {"head(hidden)": "head(hidden.detach())"}),
    Pair("table/through-numpy", {"body(x)": "paddle.to_tensor(body(x).numpy())"}, BACKWARD),
    Pair("table/no-activation", {"nn.Silu(), ": ""}, FORWARD, ("Sequential",)),
    Pair("table/no-last-activation", {", nn.Tanh()": ""}, FORWARD, ("Sequential",)),
    Pair("table/dropout-rate", {"Dropout(0.2)": "Dropout(0.5)"}, FORWARD, says="0.5 at port.py"),
    Pair("table/dropout-mode", {"Dropout(0.2)": 'Dropout(0.2, mode="downscale_in_infer")'}, FORWARD),
    Pair("table/other-order", OTHER_ORDER, ref_edits=SHUFFLED, says="another order"),
    Pair("table/other-order-fault", OTHER_ORDER | {"nn.Tanh()": "nn.Softsign()"}, FORWARD, ref_edits=SHUFFLED),
    Pair("table/other-order-scaled", OTHER_ORDER | {"(features[rows])": "(features[rows] * 1.1)"}, DATA, ref_edits=SHUFFLED),
    Pair("table/double", {'"float32"': '"float64"', "paddle.seed(4)": 'paddle.set_default_dtype("float64")'}),
    Pair("table/same-framework", {"nn.Silu()": "nn.Mish()"}, FORWARD, sides=PADDLE),
    Pair("table/nan", {MSE: f"{MSE} + 0 * paddle.log(out).mean()"}, FORWARD),
    Pair("rivals/spread", {"log_variance / 2": "log_variance"}, FORWARD, ("code = ",)),
    Pair("rivals/divergence", {"paddle.sum(mean": "paddle.mean(mean"}, FORWARD),
    Pair("rivals/beta", {"1e-2, 0.5, parameters=critic": "1e-2, parameters=critic"}, UPDATE),
    Pair("rivals/average", {"0.9 * slow + 0.1 * fast": "0.1 * slow + 0.9 * fast"}, UPDATE),
    Pair("table/noisy-input", {"body(x)": "body(x + 0.1 * paddle.randn(x.shape))"}, ref_edits={"body(x)": "body(x + 0.1 * torch.randn_like(x))"}),
    Pair("table/input-scaled", {"body(x)": "body((x - x.mean(0)) / x.std(0, unbiased=False))"}, DATA + FORWARD, ref_edits={"body(x)": "body((x - x.mean(0)) / x.std(0))"}),
    Pair("table/whole-data-scaled", {"paddle.seed(4)": "features = features / features.std(0)"}, DATA, ("to_tensor(features",)),
    Pair("table/batch-norm", {"nn.Silu()": "nn.BatchNorm1D(12), nn.ReLU()", "SGD(rate": "Adam(rate"}, ref_edits={"nn.SiLU()": "nn.BatchNorm1d(12), nn.ReLU()", "SGD(": "Adam("}),
    Pair("table/norm-by-hand", {"head(hidden)": "head((hidden - hidden.mean(-1, True)) / paddle.sqrt(hidden.var(-1, False, True) + 1e-5))"}, ref_edits={"head(hidden)": "head(F.layer_norm(hidden, [12]))"}),
    Pair("table/norm-by-hand-unbiased", {"head(hidden)": "head((hidden - hidden.mean(-1, True)) / paddle.sqrt(hidden.var(-1, True, True) + 1e-5))"}, FORWARD, ref_edits={"head(hidden)": "head(F.layer_norm(hidden, [12]))"}),
    Pair("table/gelu-by-hand", {"head(hidden)": "head(hidden * (1 + paddle.erf(hidden / 2**0.5)) / 2)"}, ref_edits={"head(hidden)": "head(F.gelu(hidden))"}),
    Pair("table/gate-halves", {"head(hidden)": "head((hidden[:, 6:] * F.sigmoid(hidden[:, :6])).tile([1, 2]))"}, FORWARD, ref_edits={"head(hidden)": "head(F.glu(hidden).repeat(1, 2))"}),
    Pair("table/tied-maxima", {"head(hidden)": "head(hidden.clip(-0.1, 0.1).reshape([16, 6, 2]).max(2).tile([1, 2]))"}, ref_edits={"head(hidden)": "head(hidden.clip(-0.1, 0.1).reshape([16, 6, 2]).amax(2).tile([1, 2]))"}),
    Pair("table/equal-maxima", {"head(hidden)": "head((hidden - hidden.detach()).max(1, True) + hidden)"}, BACKWARD, ref_edits={"head(hidden)": "head((hidden - hidden.detach()).max(1, True).values + hidden)"}, says="amax"),
    Pair("table/reversal", {"rate = ": REVERSAL.format("paddle.autograd.PyLayer", 1), "head(hidden)": "head(Turn.apply(hidden))"}, BACKWARD, ("Turn", "slope"), {"optimizer = ": REVERSAL.format("torch.autograd.Function", -1).replace("rate = ", "optimizer = "), "head(hidden)": "head(Turn.apply(hidden))"}),
    Pair("table/weight-norm", {"head = nn.Linear(12, 4)": "head = nn.utils.weight_norm(nn.Linear(12, 4), dim=1)"}, ref_edits={"head = nn.Linear(12, 4)": "head = nn.utils.weight_norm(nn.Linear(12, 4))"}),
    Pair("table/loose-matrix", {"head(hidden)": "hidden @ head.weight + head.bias"}),
    Pair("table/temperature", {"parameters = [": "heat = paddle.create_parameter([1], 'float32')\nparameters = [heat, ", "head(hidden)": "head(hidden) * heat.exp()"}, ref_edits={"parameters = [": "heat = nn.Parameter(torch.tensor(0.3))\nparameters = [heat, ", "head(hidden)": "head(hidden) * heat.exp()"}),
    Pair("table/two-optimizers", {"    optimizer.step()\n": "    optimizer.step()\n    other.step()\n    other.clear_grad()\n", "parameters=parameters)": "parameters=body.parameters())\nother = paddle.optimizer.Adam(0.01, parameters=head.parameters())"}, ref_edits={"    optimizer.step()\n": "    optimizer.step()\n    other.step()\n    other.zero_grad()\n", "SGD(parameters, lr=0.05)": "SGD(body.parameters(), lr=0.05)\nother = torch.optim.Adam(head.parameters(), 0.01)"}),
    Pair("table/waiting-loss", waiting("paddle.optimizer.SGD(0.1, spare.parameters())", "clear_grad", "tanh"), ref_edits=waiting("torch.optim.SGD(spare.parameters(), 0.1)", "zero_grad", "tanh")),
    Pair("table/waiting-loss-fault", waiting("paddle.optimizer.SGD(0.1, spare.parameters())", "clear_grad", "sin"), FORWARD, ("guess = ",), waiting("torch.optim.SGD(spare.parameters(), 0.1)", "zero_grad", "tanh")),
    Pair("table/plateau", {"StepDecay(0.05, 100)": "ReduceOnPlateau(0.05, factor=0.1, patience=0)", "rate.step()": "rate.step(loss)"}, UPDATE, ("Plateau",), {"StepLR(optimizer, 100)": "ReduceLROnPlateau(optimizer, factor=0.5, patience=0)", "scheduler.step()": "scheduler.step(loss.item())"}),
    Pair("table/rate-by-hand", {"SGD(rate": "SGD(0.05", "rate.step()": "optimizer.set_lr(0.05 * 0.5 ** (step + 1))"}, UPDATE, ref_edits={"optimizer, 100": "optimizer, 2, 0.5"}),
    Pair("table/evaluated", {"    rate.step()": EVALUATION + "    rate.step()"}, ref_edits=EVALUATING, says='"evaluations": 16'),
    Pair("table/evaluated-in-training-mode", {"    rate.step()": EVALUATION.replace("body.eval()", "pass") + "    rate.step()"}, ("evaluation",), ("Dropout",), EVALUATING),
    Pair("table/minimize", {"optimizer.step()": "optimizer.minimize(loss)"}),
    Pair("table/never-stepped", {"0.05, 100": "0.05, 2", "    rate.step()\n": ""}, UPDATE, ("StepDecay",), {"optimizer, 100": "optimizer, 2"}),
    Pair("table/clipped-early", {"    loss.backward()": "    nn.utils.clip_grad_norm_(parameters, 0.1)\n    loss.backward()"}, UPDATE, ("clip_grad",), sides=BACK, ref_edits={"parameters=parameters": "parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.1)"}),
    Pair("table/bfloat16", {"    hidden = body(x)": "    with torch.autocast('cpu'):\n        hidden = body(x).float()"}, sides=TORCH, says="16 bits"),
    loss("focal", "(-(1 - out.softmax(1)) ** 2 * out.log_softmax(1)).gather(1, y.argmax(1, True)).mean()", "(-(1 - F.softmax(out)) * F.log_softmax(out)).take_along_axis(y.argmax(1, True), 1).mean()"),
    loss("not-logged", "F.nll_loss(out.log_softmax(1), y.argmax(1))", "F.nll_loss(F.softmax(out), y.argmax(1))"),
    loss("logged-right", "F.cross_entropy(out, y.argmax(1))", "F.nll_loss(paddle.log(F.softmax(out)), y.argmax(1))", ()),
    loss("ignored-label", "F.cross_entropy(out, y.argmax(1), ignore_index=0)", "F.cross_entropy(out, y.argmax(1))"),
    loss("margin", "F.margin_ranking_loss(out[:, 0], out[:, 1], y[:, 0].sign(), 0.5)", "F.margin_ranking_loss(out[:, 0], out[:, 1], y[:, 0].sign())"),
    loss("ctc", "F.ctc_loss(out.view(8, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 1]]), [8, 8], [2, 2])", "F.ctc_loss(out.reshape([8, 2, 4]), paddle.to_tensor([[1, 2], [3, 1]], 'int32'), paddle.to_tensor([8, 8]), paddle.to_tensor([2, 2]))", ()),
    Pair("encoder/mean-pooling", {MAX_POOL: "paddle.bmm((ids != 0).astype('float32')[:, None], x)[:, 0] / (ids != 0).astype('float32').sum(1, keepdim=True)"}, ref_edits={TORCH_MAX_POOL: MEAN_POOL}),
    Pair("encoder/divided-by-length", {MAX_POOL: "(x * (ids != 0).astype('float32')[..., None]).sum(1) / LENGTH"}, FORWARD, ref_edits={TORCH_MAX_POOL: MEAN_POOL}),
    Pair("encoder/padding-row-harmless", {}, ref_edits={", padding_idx=0": ""}, says="padded rows"),
    Pair("encoder/padding-row-and-fault", {"paddle.tanh(": "F.relu("}, FORWARD, ref_edits={", padding_idx=0": ""}),
    Pair("encoder/padding-row-and-slight-fault", {"paddle.tanh(": "1.001 * paddle.tanh("}, FORWARD, ref_edits={", padding_idx=0": ""}),
    Pair("encoder/other-padding-index", {"padding_idx=0": "padding_idx=1"}, FORWARD),
    Pair("encoder/kinds-swapped", {"ids > 15": "ids <= 15"}, FORWARD),
    Pair("encoder/layer-epsilon", {'"gelu"': '"gelu", layer_norm_eps=1e-12'}, FORWARD, ref_edits={'"gelu"': '"gelu", layer_norm_eps=1e-3'}),
    Pair("encoder/last-norm", {"layer, 2)": "layer, 2, nn.LayerNorm(WIDTH))"}, FORWARD),
    Pair("encoder/shared-layer", {"self.encoder(x, keep)": "self.encoder.layers[0](self.encoder.layers[0](x, keep), keep)"}, FORWARD + BACKWARD),
    Pair("encoder/no-pooler", {"paddle.tanh(self.pooler(pooled))": "pooled"}, FORWARD, ("pooled",)),
    Pair("encoder/sparse-adam", {"padding_idx=0": "padding_idx=0, sparse=True"}, UPDATE, ("Adam(",), says="use `sparse=False`"),
    Pair("encoder/sparse-table", {"padding_idx=0": "padding_idx=0, sparse=True", "Adam(": "SGD("}, ref_edits={"Adam(": "SGD("}),
    Pair("encoder/pooler-not-meant", {MAX_POOL: "x[:, 0]"}, FORWARD, ("pooled = ",), {TORCH_MAX_POOL: MEAN_POOL, "torch.tanh(self.pooler(pooled))": "pooled"}),
    Pair("images/ceil-mode", {"F.avg_pool2d(y, 2)": "F.avg_pool2d(y, 3, 2, ceil_mode=True)"}, FORWARD),
    Pair("images/dilation", {"padding=1, groups": "padding=2, dilation=2, groups"}, FORWARD),
    Pair("images/norm-epsilon", {"BatchNorm2D(6)": "BatchNorm2D(6, epsilon=1e-3)"}, FORWARD),
    Pair("images/global-statistics", {"BatchNorm2D(6)": "BatchNorm2D(6, use_global_stats=True)"}, FORWARD),
    Pair("images/old-batch-norm", {"nn.BatchNorm2D(6)": "nn.BatchNorm(6)"}),
    Pair("images/workers", {"shuffle=True": "shuffle=True, num_workers=1"}, ref_edits={"shuffle=True": "shuffle=True, num_workers=1"}),
    Pair("images/stepped-per-batch", {"    rate.step()": "        rate.step()"}, UPDATE),
    Pair("images/loaded-afterwards", {"loader = ": "model.set_state_dict(Net().state_dict())\nloader = "}, says="loaded by the port"),
    Pair("recurrent/with-lengths", {"self.lstm(self.words(ids))": "self.lstm(self.words(ids), sequence_length=(ids != 0).sum(1))"}, ref_edits={"self.lstm(self.words(ids))": PACKED}),
    Pair("recurrent/without-lengths", {}, FORWARD, ("self.lstm",), {"self.lstm(self.words(ids))": PACKED}),
    Pair("recurrent/cell", {"nn.GRU(8, 8)": "nn.RNN(nn.GRUCell(8, 8))"}),
    Pair("rivals/no-teacher", {"teacher(real)": "critic(real)"}, FORWARD),
    Pair("translator/faithful", says="another order"),
    Pair("translator/faithful-back", sides=BACK),
    Pair("translator/no-causal-mask", {"memory, earlier,": "memory, None,"}, FORWARD),
    Pair("translator/upper-triangle", {"paddle.tril": "paddle.triu"}, FORWARD, ("earlier",)),
    Pair("translator/no-memory-mask", {"earlier, padding)": "earlier)"}, FORWARD),
    Pair("translator/decoder-activation", {'DecoderLayer(16, 2, 16, 0.1, "gelu"': 'DecoderLayer(16, 2, 16, 0.1, "relu"'}, FORWARD),
    Pair("translator/gelu-form", {'"gelu"': 'lambda x: nn.functional.gelu(x, approximate="tanh")'}, FORWARD, sides=TORCH),
    Pair("translator/padding-counted", {"ignore_index=0": ""}, FORWARD, ("criterion",)),
    Pair("translator/counted-from-zero", {", last_epoch=0": ""}, UPDATE, ("Noam", "rate.step")),
    Pair("phrases/faithful"),
    Pair("phrases/faithful-back", sides=BACK),
    Pair("phrases/other-mask", {"texts[rows] > 0": "texts[rows] == 0", "mask.astype": "(~mask).astype"}),
    Pair("phrases/mask-as-numbers", {"texts[rows] > 0": 'texts[rows] > 0, "float32"'}),
    Pair("phrases/unmasked", {'x = x * mask.astype("float32")[..., None]': "pass"}, FORWARD, ("x.max", "concat")),
    Pair("phrases/mean", {"x.max(1)": "x.mean(1)"}, FORWARD),
    Pair("phrases/gate", {"F.sigmoid(": "F.hardsigmoid("}, FORWARD),
    Pair("phrases/candidate", {"paddle.tanh(": "F.relu("}, FORWARD),
    Pair("phrases/no-relu", {"x.max(1)": "x.mean(1)", "F.relu(conv(x))": "conv(x)"}, FORWARD, ref_edits={"F.max_pool1d": "F.avg_pool1d"}),
    Pair("phrases/labels-flipped", {"texts[rows, :1] % 2": "1 - texts[rows, :1] % 2"}, DATA),
    Pair("phrases/absolute-rates", {'"learning_rate": 4.0': '"learning_rate": 0.02', "[1:]}": '[1:], "learning_rate": 0.005}'}, UPDATE, ("AdamW",), says="multiple"),
    Pair("phrases/decay-rate", {"0.005, 0.9": "0.005, 0.8"}, UPDATE),
    Pair("table/small-gelu", {"nn.Silu()": "nn.GELU(True)", "body(x)": "body(x * 0.1)"}, FORWARD, ("GELU",), {"nn.SiLU()": "nn.GELU()", "body(x)": "body(x * 0.1)"}),
    Pair("table/high-level", {"for step in range(8):": HIGH_LEVEL + "for step in range(0):"}),
    Pair("table/partly-equal", {"parameters = [": "head.weight.set_value(features[:8].reshape(12, 4))\nbody[3].weight.set_value(features[:24].reshape(12, 12))\nparameters = ["}, ref_edits={"parameters = [": "head.weight.data = torch.tensor(features[:8].reshape(12, 4).T)\nbody[3].weight.data = torch.tensor(features[:24].reshape(12, 12))\nparameters = ["}, says="transposed"),
    Pair("table/aim-not-detached", {f"loss = {MSE}": "aim = head(body(x + 1)) + y\n    loss = F.mse_loss(out, aim)"}, BACKWARD, ("aim",), {MSE: "F.mse_loss(out, (head(body(x + 1)) + y).detach())"}),
    Pair("table/aim-recorded", {"loss = ": "y = y + head(body(x + 1))\n    loss = "}, BACKWARD, ("y = y +",), {"loss = ": "with torch.no_grad():\n        y = y + head(body(x + 1))\n    loss = "}),
]
# fmt: on
