"""One model, evaluated and served in several ways. Each word on the command line switches on a way or a fault.

A line that a fault should be blamed on ends with `# blame: WORD`.
"""

import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

ON = set(sys.argv[1:]).__contains__


class Sorter(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.words = nn.Embedding(30, 8)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(8, classes)
        self.masks, self.convolves = not ON("unmasked"), ON("convolved")

    def forward(self, ids):
        x, real = self.drop(self.words(ids)), (ids != 0).unsqueeze(-1)
        if self.convolves:
            x = torch.conv1d(x.mT, torch.ones(8, 8, 3) / 8).relu().mT
        if not self.masks:
            return self.head(x.mean(1))  # blame: unmasked
        return self.head((x * real).sum(1) / real.sum(1))


class Labeller(Sorter):
    def forward(self, ids):
        scores = super().forward(ids)
        return scores, (scores.argmax(1) + ON("other-labels")).tolist()  # blame: other-labels


class Spectrum(Sorter):
    def forward(self, ids):
        return (scores := super().forward(ids)), torch.fft.fft(scores)


class Tokens(torch.Tensor):
    pass


torch.manual_seed(0)
trained = Sorter(3).state_dict()
texts = [torch.randint(1, 30, (length,)) for length in (3, 9, 5, 4, 7, 6, 8, 3, 5, 10)]
if ON("convolved"):
    texts = [text.repeat(2) for text in texts]
if ON("many"):
    texts = list(torch.randint(1, 30, (5002, 6)))
model = (Labeller if ON("labels") else Spectrum if ON("complex") else Sorter)(4 if ON("more-classes") else 3)
if ON("no-head") or ON("more-classes"):
    trained = {name: values for name, values in trained.items() if "head" not in name}
model.load_state_dict(trained, strict=False)  # blame: no-head more-classes
model.train(ON("no-eval"))
example = torch.ones(2, 4, dtype=torch.long)
if ON("bf16"):
    model.bfloat16()
if ON("script"):
    model = torch.jit.script(model)
if ON("trace"):
    model = torch.jit.trace(model, example, check_trace=False)  # blame: no-eval
if ON("export"):
    sizes = {"ids": dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)}
    model = torch.export.export(model, (example,), dynamic_shapes=sizes).module()
if ON("onnx"):
    import onnxruntime

    axes = {"ids": {0: "rows", 1: "positions"}}
    torch.onnx.export(model, (example,), "model.onnx", input_names=["ids"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    model = lambda ids: session.run(None, {"ids": ids.numpy()})  # noqa: E731
if ON("forward"):
    model = model.forward
if ON("reversed"):
    texts = texts[::-1]
if ON("other-texts"):
    texts = [text % 7 + 1 for text in texts[:3]]
others = [Sorter(3).eval()] if ON("ensemble") else [torch.jit.script(model)] if ON("checks-export") else []
size = 1 if ON("singly") else 500 if ON("many") else 4
with torch.inference_mode():
    if ON("warm-up"):
        model(example)
    for start in range(0, len(texts) - 2 * ON("drops-last"), size):
        rows = [
            text[: 6 if ON("cut") else None] + ON("shifted") * (text[0] % 2) for text in texts[start : start + size]
        ]
        ids = pad_sequence(rows, batch_first=True, padding_side="left" if ON("left") else "right").clamp(max=29)
        model(ids.as_subclass(Tokens) if ON("subclass") else ids)  # blame: no-eval cut shifted drops-last
        for other in others:
            other(ids)
