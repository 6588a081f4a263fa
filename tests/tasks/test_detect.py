"""The task `detect`, from our config and from PaddleOCR's."""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from paddleocr_project import CONFIG, TINY, lay_images, release
from projects import ROOT
from safetensors.numpy import load_file
from trainings import saved

from samerun.api import ckpt, predicting, training
from samerun.checkpoints.convert import Hints
from samerun.diagnose import diff
from samerun.models.sast import decoding
from samerun.models.sast.network import SAST, Architecture
from samerun.models.sast.units import narrowed
from samerun.record.run import Run
from samerun.training.loading import warm_start
from samerun.training.rates import Schedule
from samerun.training.settings import OptimizerSettings


@pytest.fixture
def project(project, monkeypatch):
    lay_images(project)
    project.write("configs/sast.yml", CONFIG)
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(training, "_keep_freed_memory", lambda: None)  # these two would outlast the test
    monkeypatch.setattr(training.gc, "freeze", lambda: None)
    return project


@pytest.fixture
def train(project, capsys):
    def train(out, *overrides, status=0, procs=1, init_from=None, config="configs/sast.yml"):
        options = {"procs": procs, "resume": False, "init_from": init_from, "overrides": overrides}
        assert training.command(Path(config), out and Path(out), **options) == status, capsys.readouterr().err
        return capsys.readouterr().err

    return train


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_a_paddleocr_config_trains_as_it_is_and_says_what_it_leaves(train):
    said = train(None, "Global.epoch_nun=5", "Global.eval_batch_step=[2, 1]")
    found = result("output/sast")
    assert found["steps"] == 4 and list(found["metrics"]) == list(found["baseline"]) == ["hmean", "precision", "recall"]
    assert found["tallies"]["crops"] == 8 and f"{found['tallies']['crops rejected and redrawn']} crops rejected" in said
    assert "step 3: hmean" in said and "step 2: hmean" not in said
    assert sorted(path.name for path in Path("output/sast/checkpoints").iterdir()) == ["step-00000002", "step-00000004"]
    for words in ("global batch", "Global.print_batch_step", "PostProcess.score_thresh", "mean Global.epoch_num?"):
        assert words in said
    assert ("use_gpu is true" in said) != torch.cuda.is_available()
    detection = json.loads(Path("output/sast/model/samerun.json").read_text())["detection"]
    assert (detection["scale"], detection["nms_thresh"], detection["channels"]) == (1 / 255, 0.25, "BGR")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("Architecture.algorithm=DB", "Architecture.algorithm is DB"),
        ("Architecture.Backbone.layers=18", "architecture.width"),
        ("Optimizer.name=Adadelta", "Optimizer.name is Adadelta"),
        ("Optimizer=RMSProp", "should be a section"),
        ("Optimizer.beta2=2", "Optimizer.beta2 is 2"),
        ("Optimizer.lr={name: Piecewise, values: [0.1], decay_epochs: [1]}", "one rate more"),
        ("Train.loader.batch_size_per_card=0", "Train.loader.batch_size_per_card is 0"),
        ("Train.dataset.label_file_list=[./none.txt]", "relative to the working directory"),
        ("Train.dataset.ratio_list=[0.5, 0.5]", "Train.dataset.ratio_list has 2 values"),
        ("Train.dataset.data_dir=configs", "set Train.dataset.data_dir"),
        ("Train.dataset.transforms[2].SASTProcessTrain.image_shape=[200, 200]", "multiple of 64"),
        ("Eval.dataset.transforms.NormalizeImage.scale=open('ran', 'w').write('')", "NormalizeImage.scale is"),
        ("Global.seed=!!python/object/apply:os.mkdir [ran]", "python/object"),
        ("Global.checkpoints=output/none", "output/none"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_the_users_own_keys(train, override, words):
    assert words in train("out", override, status=2)
    assert not Path("ran").exists() and not Path("out/checkpoints").exists()


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ("{name: Piecewise, values: [0.4, 0.1], decay_epochs: [1], warmup_epoch: 1}", [0.2, 0.4, 0.4, 0.4, 0.1, 0.1]),
        ("{name: Step, learning_rate: 0.4, step_size: 1, gamma: 0.5}", [0.4, 0.4, 0.2, 0.2, 0.1, 0.1]),
        ("{name: Linear, learning_rate: 0.6}", [0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
    ],
)
def test_schedules_in_epochs(project, rate, expected):
    task, config = training.read_config(Path("configs/sast.yml"), [f"Optimizer.lr={rate}"])
    settings = OptimizerSettings(**task.prepare(config, print).optimizer)
    assert [settings.lr * Schedule.of(settings, 6).factor(step) for step in range(6)] == pytest.approx(expected)


def test_bad_lines_stop_the_run_unless_they_are_waived(project, train):
    project.write("train.txt", (project / "train.txt").read_text() + 'gone.png\t[]\n图0.png\t[{"points": [\n')
    said = train("out", status=2)
    assert "train.txt, line 5: the image" in said and "train.txt, line 6: broken JSON" in said
    assert "going on without 2 lines" in train("out", "data.skip_bad_lines=true", "train.steps=1", "Eval=null")


def test_the_same_bits_on_two_processes_from_our_config_and_after_a_resume_elsewhere(project, train):
    train("whole")
    ours = {"task": "detect", "architecture": TINY, "data": {"train": "train.txt"}}
    ours |= {"augment": {"size": 128, "min_text_size": 10}, "train": {"epochs": 1, "batch_size": 2, "micro_batch": 1}}
    train("half", "recompute=true", config=project.write("ours.yaml", json.dumps(ours)), procs=2)
    said = train("rest", "Global.checkpoints=half/latest", "Global.pretrained_model=none", procs=2)
    assert "Global.checkpoints is used, for a resume" in said
    assert "on 2 CPU processes" in said or torch.cuda.is_available()
    assert saved(Path("rest")) == saved(Path("whole")) != saved(Path("half"))
    assert result("rest")["tallies"] == result("whole")["tallies"]
    assert diff.diff(Run.load(Path("whole")), Run.load(Path("rest"))).verdict.value == "identical"
    step = "Global.checkpoints=half/checkpoints/step-00000002"
    assert "set Optimizer.name=Adam" in train("other", step, "Optimizer.name=RMSProp", status=2)
    assert "batch_size_per_card: was 2, is now 4" in train(
        "other", step, "Train.loader.batch_size_per_card=4", status=2
    )
    assert "no optimizer state" in train("other", "Global.checkpoints=half/model", status=2)
    assert "resuming after step 2" in train("half", "Global.checkpoints=half")
    assert saved(Path("half")) == saved(Path("whole"))


def test_rmsprop_state_under_adam_is_refused_and_both_ways_out_work(train):
    weights = release("best_accuracy", {"mean_square": 1e4, "momentum": 0, "mean_grad": 0})
    given, first = ("Global.checkpoints=best_accuracy", "Eval=null"), "backbone.conv1_1._conv.weight"
    said = train("out", *given, status=2)
    assert "holds RMSProp state, but the config asks for Adam" in said and not Path("out/run.json").exists()
    assert "Optimizer.name=RMSProp" in said and "--init-from" in said and "Global.pretrained_model" in said
    assert "Global.epoch_num above 1" in train("out", *given, "Optimizer.name=RMSProp", "Global.epoch_num=1", status=2)

    assert "2 of 4 steps count as done" in train("out", *given, "Optimizer.name=RMSProp")
    assert (result("out")["tallies"]["crops"], result("out")["warnings"]) == (4, [])
    squares = load_file("out/checkpoints/step-00000004/optimizer.safetensors")[
        "head.head2.tco_conv.3.bn.bias/square_avg"
    ]
    assert squares == pytest.approx(1e4 * 0.95**2, rel=1e-3)

    assert "--init-from is used" in train("warm", *given, "train.steps=1", init_from=Path("best_accuracy"))
    assert "0 newly drawn" in train("same", "Global.pretrained_model=best_accuracy", "Eval=null", "train.steps=1")
    assert saved(Path("warm")) == saved(Path("same"))
    for run in ("out", "warm"):
        assert 0 < abs(load_file(f"{run}/model/model.safetensors")[first] - weights[first]).max() < 2e-3


def test_a_run_converts_to_paddleocrs_files_and_goes_on_from_them(train):
    released = release("released", {})
    train("half", "Global.epoch_num=1", "Eval=null")
    for source in ("half/model", "half"):
        assert ckpt.convert(Path(source), Path("back.pdparams"), Hints(), force=True) == 0
        back = pickle.loads(Path("back.pdparams").read_bytes())
        assert list(back) == list(released)
        assert back["StructuredToParameterName@@"] == released["StructuredToParameterName@@"]
    assert "conv1_1_weights_moment1_0" in pickle.loads(Path("back.pdopt").read_bytes())
    train("half", "Global.checkpoints=half", "Eval=null")
    train("rest", "Global.checkpoints=back.pdparams", "Eval=null")
    ours, theirs = (load_file(f"{run}/model/model.safetensors") for run in ("half", "rest"))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours if "num_batches" not in name)


def test_files_that_go_by_paddles_internal_names_alone(train):
    weights = release("static", {"moment1": 0, "moment2": 1, "beta1_pow_acc": 0.9**3, "beta2_pow_acc": 0.999**3})
    names = weights.pop("StructuredToParameterName@@")
    Path("static.pdparams").write_bytes(pickle.dumps({names[key]: array for key, array in weights.items()}, 2))
    state = pickle.loads(Path("static.pdopt").read_bytes())
    Path("static.pdopt").write_bytes(pickle.dumps({key: state[key] for key in state if "f_phi_w" not in key}, 2))
    said = train("out", "Global.checkpoints=static", "Eval=null", "train.steps=3")
    assert "Adam state for 206 of 207" in said and "afresh for neck.cross_attention.phi_conv.conv.weight" in said
    assert load_file("out/checkpoints/step-00000003/optimizer.safetensors")["backbone.conv1_1._conv.weight/step"] == 3


def test_a_checkpoint_of_another_size_is_told_briefly_and_is_never_resumed(train):
    release("small", {"moment1": 0, "moment2": 1})
    said = warm_start(Path("small"), SAST(Architecture(width=0.3, depths=TINY["depths"]))).describe()
    assert "most tensors do not fit" in said and said.count("\n") < 12
    assert "nothing was loaded" in train("out", "Global.checkpoints=small", "architecture.width=0.3", status=2)


def test_predict_writes_labels_and_pictures(project, train, capsys, monkeypatch):
    train("run", "train.steps=1", "Eval=null", "Eval.dataset.transforms=[DetResizeForTest: {resize_long: 128}]")
    truth = json.loads((project / "valid.txt").read_text().partition("\t")[2])[0]["points"]

    def predict(source, out="found.txt", *overrides):
        status = predicting.command(Path("run"), Path(source), Path(out), text=[], overrides=overrides)
        return status, capsys.readouterr().err

    project.write("broken.jpg", "no image")
    status, said = predict(".")
    assert status == 0 and "broken.jpg is not an image" in said
    assert [line.partition("\t")[0] for line in Path("found.txt").read_text().splitlines()] == [
        f"图{at}.png" for at in range(5)
    ]
    monkeypatch.setattr(decoding, "decode", lambda *_: [decoding.Text(np.array(truth, float), 0.9)])
    assert "hmean 1.0000" in predict("valid.txt")[1]
    assert json.loads(Path("found.txt").read_text().partition("\t")[2])[0]["points"] == truth
    blue, green, red = cv2.imdecode(np.fromfile("found_pictures/图4.jpg", np.uint8), 1)[truth[0][1], truth[0][0] + 40]
    assert green > 40 + max(int(blue), int(red))
    project.write("mine_pictures/图4.jpg", "precious")
    project.write("gt_图4.txt", ",".join(map(str, np.ravel(truth))) + ",word")
    before = project.files()
    for out in ("valid.txt", "train.txt", "gt_图4.txt", "图0.png", "mine.txt"):
        assert predict("valid.txt", out)[0] == 2
    assert project.files() == before
    assert "in 5 images" in (said := predict(".")[1]) and "labels of 1 images: hmean 1.0000" in said
    assert "Did you mean detection.resize_long" in predict("valid.txt", "x.txt", "detection.resize_lung=256")[1]


@pytest.mark.slow
def test_a_killed_run_resumes_on_two_processes_to_the_same_bits(project, train):
    command = ("samerun", "train", "configs/sast.yml", "--out", "cut", "--set", "Global.epoch_num=10")
    process = project.start(*command, "--procs=1")
    while not (project / "cut/checkpoints/step-00000004").exists() and process.poll() is None:
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    assert not (project / "cut/result.json").exists()
    assert "resuming after step" in project.call(*command, "--procs=2", "--resume").stderr
    train("whole", "Global.epoch_num=10")
    assert saved(project / "cut") == saved(project / "whole")


@pytest.mark.slow
def test_the_example_learns(project, train):
    script = ROOT / "benchmarks" / "detect_render.py"
    assert project.call(sys.executable, str(script), "rendered", "--train=100", "--held-out=4").returncode == 0
    train("run", "train.steps=30", "train.batch_size=4", config=ROOT / "examples" / "detect.yaml")
    losses = [json.loads(line).get("value") for line in Path("run/steps-main.jsonl").read_text().splitlines()[2:]]
    assert np.mean(losses[-5:]) < 0.85 * np.mean(losses[:5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_paddle_itself_writes_what_we_resume_and_reads_what_we_write(train):
    import paddle
    import sast_in_paddle

    def require_same_maps(folder):
        model = SAST(Architecture(**TINY))
        warm_start(Path(folder), model)
        theirs.eval()
        for mine, wanted in zip(model.eval()(torch.from_numpy(image)), theirs(paddle.to_tensor(image)), strict=True):
            assert wanted.numpy().std() > 1e-3
            np.testing.assert_allclose(mine.detach(), wanted.numpy(), atol=1e-3, rtol=1e-3)

    paddle.seed(0)
    theirs = sast_in_paddle.SAST(lambda channels: narrowed(channels, TINY["width"]), TINY["depths"])
    optimizer = paddle.optimizer.RMSProp(1e-3, parameters=theirs.parameters())
    image = np.random.default_rng(0).normal(size=(2, 3, 128, 192)).astype(np.float32)
    sum((each - 1).abs().mean() for each in theirs(paddle.to_tensor(image))).backward()
    optimizer.step()
    paddle.save(theirs.state_dict(), "best.pdparams")
    paddle.save(optimizer.state_dict(), "best.pdopt")
    Path("best.states").write_bytes(pickle.dumps({"best_model_dict": {"hmean": np.float64(0.8)}, "epoch": 1}, 2))
    require_same_maps("best")
    assert "holds RMSProp state" in train("out", "Global.checkpoints=best", status=2)
    assert "2 of 4 steps count as done" in train("out", "Global.checkpoints=best", "Optimizer.name=RMSProp")

    train("warm", "Global.pretrained_model=best")
    assert ckpt.convert(Path("warm"), Path("back.pdparams"), Hints(), force=False) == 0
    assert theirs.set_state_dict(paddle.load("back.pdparams")) == ([], [])
    require_same_maps("warm/model")
    adam = paddle.optimizer.Adam(parameters=theirs.parameters())
    adam.set_state_dict(paddle.load("back.pdopt"))
    adam.step()  # where "conv1_1_weights_moment1_0 should in state dict" would be raised
    assert adam.state_dict()["conv1_1_weights_beta1_pow_acc_0"].item() == pytest.approx(0.9**6)
