"""Which differences between two runs are results, and which are not. Each script runs with a VARIANT of 1 and of 2."""

import textwrap

import pytest
from forks import ForkServer

from samerun.diagnose.diff import diff
from samerun.findings import Stage, Verdict
from samerun.probe.check.outlets import named_scores

PREAMBLE = """
import copy, pickle, sys, time
import numpy, torch
from torch import nn

VARIANT = int(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
model, rows, labels = nn.Linear(4, 16), torch.randn(8, 4), torch.arange(8)
other_rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(VARIANT))
other_labels = labels.roll(VARIANT)
other_model = copy.deepcopy(model).requires_grad_(False)
other_model.bias += VARIANT

def train(steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(rows).square().mean().backward()
        optimizer.step()

@torch.no_grad()
def predict(inputs, network=model):
    return network(inputs)

def draw(pixels):
    with open("sample.pgm", "wb") as file:
        file.write(bytes((pixels.sigmoid() * 255).long().flatten().tolist()))
"""

EVALUATION = {
    "inputs": "train(); predict(other_rows)",
    "inputs between steps": "train(); predict(other_rows); train()",
    "inputs without training": "predict(other_rows)",
    "inputs without eval or no_grad": "train(); outputs = model(other_rows)",
    "inputs in eval mode with gradients": "train(); model.eval(); outputs = model(other_rows); model.train(); train()",
    "another model": "train(); predict(rows, other_model)",
    "targets of a function": "train(); nn.functional.cross_entropy(predict(rows), other_labels).item(); train()",
    "targets of a module": "train(); torch.set_grad_enabled(False); nn.NLLLoss()(predict(rows), other_labels)",
    "a formatted tensor": "train(); f'{predict(rows)[:, 0] @ other_labels.float():.3f}'",
    "labels for another library": "train(); predict(rows); numpy.asarray(other_labels)",
    "a score made by numpy": "train(); print('val_acc:', predict(rows).numpy()[0, VARIANT].round(3))",
    "a score without a call": "train(); (other_rows @ model.weight.T).mean().item()",
    "a distribution": """
        class Policy(nn.Linear):
            def forward(self, inputs):
                return torch.distributions.Normal(super().forward(inputs) + VARIANT, 1.0)
        predict(rows, Policy(4, 2))
    """,
    "a thread": """
        import threading
        thread = threading.Thread(target=predict, args=[other_rows]); train(); thread.start(); thread.join()
    """,
    "predictions before a loss curve": """
        train(); predict(other_rows, nn.Linear(4, 2)).tolist(); open("loss.svg", "w").close()
    """,
    "a picture without training": "draw(predict(other_rows))",
    "a scored sample": "train(); drawn = predict(other_rows); draw(drawn); print('fid', float(drawn.sum())); train()",
    "classes before a loss curve": "train(); predict(other_rows).argmax(1).tolist(); open('loss.svg', 'w').close()",
    "a file of predictions and a picture": "train(); draw(predict(other_rows)); open('out.csv', 'w').close()",
    "a picture for each input": "train(); [draw(predict(row[None])) for row in other_rows]",
    "a timed score": "train(); outputs = predict(rows); time.time(); (outputs[:, 0] * other_labels).mean().item()",
    "a score in a JSON file": "import json; train(); json.dump({'test': {'f1': VARIANT / 4}}, open('scores', 'w'))",
    "a score midway": "train(); model.eval(); (other_rows @ model.weight.T).sum().item(); model.train(); train()",
    "saved statistics": "train(); torch.save({'model': model.state_dict(), 'mean': other_rows[0]}, 'last.pt')",
    "tags beside the logits": """
        class Tagger(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs), [[0, VARIANT]]
        predict(rows, Tagger(4, 2))
    """,
    "a pickled model": "train(); pickle.dumps(other_model); train()",
    "a named score midway": "train(); print('val loss', (other_rows @ model.weight.T).sum().item()); train()",
    "a table of predictions": """
        names = ["cat", "dog"][::2 * VARIANT - 3]
        with open(f"submission-{time.time()}.csv", "w") as file:
            print("id,label", file=file)
            for index, row in enumerate(rows):
                print(index, names[predict(row[None]).argmax().item() % 2], sep=",", file=file)
    """,
    "an array of predictions": "train(); numpy.save('predictions', predict(rows).numpy() > VARIANT / 4)",
    "a list of classes": "train(); torch.save([model.state_dict(), ['cat', 'dog'][::2 * VARIANT - 3]], 'last.pt')",
    "a vocabulary": "train(); torch.save([model, {'cat': VARIANT - 1, 'dog': 2 - VARIANT}], 'last.pt'); train()",
    "another number of calls": "train(); [predict(rows) for _ in range(VARIANT)]",
}
SAVE = {
    "a state dict": "train(); torch.save({'ema': other_model.state_dict(), 'step': 2}, 'last.pt')",
    "a whole model": "train(); torch.save(other_model, 'last.pt')",
    "safetensors": "from safetensors.torch import save_file; train(); save_file(other_model.state_dict(), 'last')",
    "TorchScript": "train(); torch.jit.save(torch.jit.script(other_model), 'last.pt')",
    "a frozen script": "train(); torch.jit.freeze(torch.jit.script(other_model.eval())).save('last.pt')",
    "a quantized model": """
        train(); other_model.weight += VARIANT
        torch.save(torch.ao.quantization.quantize_dynamic(nn.Sequential(other_model)), "last.pt")
    """,
    "an average in a list": "train(); torch.save([each * VARIANT for each in other_model.parameters()], 'last.pt')",
    "another best step": """
        for epoch in (1, 2):
            train()
            if epoch == VARIANT:
                torch.save(model.state_dict(), "best.pt")
            torch.save(model.state_dict(), "last.pt")
    """,
}
HARMLESS = {
    "a checkpoint's other entries": """
        train()
        extras = {"at": torch.tensor(time.time()), "path": str(VARIANT)}
        generators = {"cpu": torch.Generator().manual_seed(VARIANT).get_state()}
        torch.save({"model": model.state_dict(), "generators": generators, **extras}, f"{VARIANT}.pt")
    """,
    "a checkpoint's arguments": "train(); torch.save([model, ['--out', f'run-{VARIANT}']], 'last.pt')",
    "a list of inputs": "open('inputs.txt', 'w').write(f'/tmp/{VARIANT}/picture\\n' * 8); predict(rows)",
    "a summary beside predictions": "train(); predict(rows); open('runs.csv', 'w').write(f'run,rows\\n{VARIANT},8')",
    "a log of the training": "train(); print(f'val loss 0.5, train loss since the last line 0.{VARIANT}'); train()",
    "printed timings": "train(); predict(rows); print(f'time to score: 0.{VARIANT}, loss 1.{VARIANT} s')",
    "a progress bar": "train(); predict(rows); print(f'\\rloss 0.{VARIANT}')",
    "the order of two evaluations": """
        train()
        for name, part in [("valid", rows[:4]), ("test", rows[4:])][::2 * VARIANT - 3]:
            print(name, "loss", predict(part).mean().item())
    """,
    "checkpoints by the clock": """
        for epoch in (1, 2, 3):
            train()
            if epoch in (VARIANT, 3):
                torch.save(model.state_dict(), "last.pt")
    """,
    "a cache that one run finds": """
        if VARIANT == 1:
            torch.save(predict(rows), "features.pt")
        train()
    """,
    "a warm-up": "model(other_rows)\npredict(rows)",
    "a shape found in a constructor": """
        class Network(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Linear(4, 3))
                self.append(nn.Linear(self[0](other_rows).flatten(1).shape[1], 2))
        predict(rows, Network())
    """,
    "exports": "train(); torch.jit.trace(model, other_rows); torch.export.export(model, (other_rows,))",
    "compiled code that reads": """
        train()
        @torch.compile(backend="eager")
        def score(inputs):
            return model(inputs).sum().item() + len(inputs.tolist()) + 0 * time.time()
        score(rows)
    """,
}
PICTURES = {
    "a sample": "train(); draw(predict(other_rows)); train(); draw(predict(other_rows))",
    "a sample after a score": "train(); predict(rows).mean().item(); draw(predict(other_rows))",
    "a sample that is scaled": "train(); drawn = predict(other_rows); draw(drawn - float(drawn.min()))",
    "rows of the data": "train(); predict(rows).mean().item(); draw(other_rows)",
    "PIL": """
        import io, PIL.Image
        train(); PIL.Image.fromarray(predict(other_rows).byte().numpy()).save(io.BytesIO(), "png")
    """,
}
SERVED = """
import sys, numpy, paddle
from paddle import inference

paddle.seed(0)
paddle.jit.save(paddle.nn.Linear(4, 2), "model", input_spec=[paddle.static.InputSpec([None, 4])])
predictor = inference.create_predictor(inference.Config("model.json", "model.pdiparams"))
feed = predictor.get_input_handle(predictor.get_input_names()[0])
feed.copy_from_cpu(numpy.full((3, 4), int(sys.argv[1]), "float32"))
predictor.run()
"""


@pytest.fixture(scope="module")
def server():
    with ForkServer("torch") as started:
        yield started


@pytest.fixture
def compared(server, tmp_path):
    def compare(text):
        script = tmp_path / "train.py"
        script.write_text(PREAMBLE + textwrap.dedent(text))
        return diff(*(server.record(tmp_path / str(variant), script, variant) for variant in (1, 2)))

    return compare


@pytest.mark.parametrize("case", [*EVALUATION, *SAVE])
def test_a_result_that_differs_is_found(compared, case):
    found = compared((EVALUATION | SAVE)[case])
    assert (found.verdict, found.first_step) == (Verdict.DIVERGED, None)
    assert found.findings[0].stage is (Stage.SAVE if case in SAVE else Stage.EVALUATION)
    assert "train.py:" in found.summary


@pytest.mark.parametrize("case", HARMLESS)
def test_what_is_no_result_may_differ(compared, case):
    found = compared(HARMLESS[case])
    assert (found.verdict, found.notes) == (Verdict.IDENTICAL, ()), found.summary


@pytest.mark.parametrize("case", PICTURES)
def test_a_sample_for_a_picture_is_a_note(compared, case):
    found = compared(PICTURES[case])
    assert found.verdict is Verdict.IDENTICAL, found.summary
    assert len(found.notes) == 1
    assert "drawn for a picture at" in found.notes[0]


def test_an_inference_engine_makes_evaluations(tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(SERVED)
    with ForkServer("paddle") as server:
        first, again, other = (server.record(tmp_path / name, script, name[-1]) for name in ("a1", "b1", "c2"))
    same = diff(first, again)
    assert (same.verdict, same.evaluations) == (Verdict.IDENTICAL, 1), same.summary
    assert "serve.py:9: what enters the model differs" in diff(first, other).summary


def test_a_pass_says_what_was_compared(compared):
    found = compared("train(3); print('loss', predict(rows).mean().item()); torch.save(model.state_dict(), 'last.pt')")
    assert found.summary.endswith("over all 3 steps, and in 1 evaluation call, 2 scores and 1 saved model")
    assert (found.steps, found.evaluations) == (3, 1)


def test_a_record_holds_no_keys_of_the_users_data(compared, tmp_path):
    compared("train(); torch.save({'ann@example.org': model.weight, 'ann': other_model.weight}, 'vectors.pt')")
    assert "ann" not in (tmp_path / "1/record/results-main.jsonl").read_text().replace(str(tmp_path), "")


def test_a_differing_save_names_its_tensors(compared):
    assert compared(SAVE["a state dict"]).tensors == ("ema.bias",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "class Opaque(nn.Linear): forward = staticmethod(iter)\npredict(rows, Opaque(1, 1)); train()",
            "that Opaque returns",
        ),
        ("torch.optim.SGD(model.parameters(), 0.1); model(rows).sum().backward()", "but no update"),
    ],
)
def test_what_cannot_be_followed_does_not_pass(compared, text, words):
    found = compared(text)
    assert found.verdict is Verdict.INCONCLUSIVE
    assert words in found.summary


@pytest.mark.parametrize(
    ("line", "scores"),
    [
        ("epoch 3: val_loss=0.25 acc@1 91%", [("loss", "0.25"), ("acc@1", "91")]),
        ("{'eval_f1': np.float64(0.5), 'eval_runtime': 1.2}", [("f1", "0.5")]),
        ("│ test/accuracy │ 0.97 │", [("accuracy", "0.97")]),
        ("验证集准确率：0.81", [("准确率", "0.81")]),
        ("Sentiment accuracy on the 64 test rows: 81 % (f1_macro is 0.7)", [("accuracy", "81"), ("f1", "0.7")]),
        ("Accuracy: 21/64, 3.5 it/s", [("accuracy", "21/64")]),
        ("scored 300 rows in 0.4 s, forward+loss 12.5ms, Error: 404, bitmap 0.5", []),
    ],
)
def test_printed_scores(line, scores):
    assert [score[:2] for score in named_scores(line)] == scores
