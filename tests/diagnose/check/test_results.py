"""Whole diagnoses of scripts whose steps agree, and whose results may not."""

import pytest

INFERENCE = """
    import paddle

    paddle.set_device("cpu")
    ranker = paddle.nn.Sequential(paddle.nn.Linear(4, 64), paddle.nn.Dropout(0.5))
    ranker.set_state_dict({"0.weight": paddle.ones([4, 64]), "0.bias": paddle.zeros([64])})
    %s
    with paddle.no_grad():
        print(ranker(paddle.ones([2, 4])).tolist())
"""


def test_inference_alone_can_pass(project):
    project.script(INFERENCE % "ranker.eval()")
    result = project.check()
    assert (result["verdict"], result["steps"], result["evaluations"], result["runs"]) == ("identical", 0, 1, 2)
    assert "they take no training step" in result["summary"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_forgotten_eval_is_named(project):
    project.script(INFERENCE % "")
    result = project.check()
    (finding,) = result["findings"]
    assert (finding["kind"], finding["stage"], finding["line"]) == ("unseeded-rng", "evaluation", 8), result["text"]
    assert finding["confirmed"]
    assert result["first_step"] is None
    assert "`ranker.eval()`" in finding["fix"]
    assert finding["fix_verified"] and finding["diff"].endswith("\n+ranker.eval()")
    assert "its outputs are not" in (project / result["folder"] / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.ci
def test_a_cache_hides_no_cause(project):
    project.script("""
        import json, os, random, tiny
        if not os.path.exists("split.json"):
            json.dump(random.sample(range(100), 4), open("split.json", "w"))
        tiny.train(json.load(open("split.json")))
    """)
    result = project.check()
    assert [(each["kind"], each["line"], each["confirmed"]) for each in result["findings"]] == [
        ("unseeded-rng", 3, True)
    ]
    assert "only while it finds that one's files" in result["text"]


TIMED = """
    import random, time, paddle, tiny
    began = time.perf_counter()
    model = tiny.train()
    seconds = paddle.to_tensor(time.perf_counter() - began).item()
    print("accuracy", %s)
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_duration_in_a_tensor_is_no_fault(project):
    project.script(TIMED % "0.5")
    result = project.check()
    assert result["verdict"] == "identical", result["text"]
    assert "elapsed time alone" in result["text"]


@pytest.mark.slow
def test_a_score_that_is_seeded_from_the_time_is_a_fault(project):
    project.script(TIMED % "random.Random(time.time()).random()")
    assert [(each["kind"], each["line"]) for each in project.check()["findings"]] == [("clock", 5)]


@pytest.mark.slow
def test_inference_that_the_second_run_finds_cached_is_no_fault(project):
    project.script("""
        import os, paddle
        paddle.seed(0)
        encoder = paddle.nn.Linear(4, 2)
        encoder.eval()
        if not os.path.exists("corpus.pd"):
            paddle.save(encoder(paddle.ones([3, 4])), "corpus.pd")
        print((encoder(paddle.zeros([1, 4])) @ paddle.load("corpus.pd").T).tolist())
    """)
    result = project.check()
    assert (result["verdict"], result["evaluations"], result["runs"]) == ("identical", 2, 3), result["text"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_saved_average_that_a_resume_loses_is_found(project):
    project.script("""
        import copy, os, paddle
        paddle.seed(0)
        model = paddle.nn.Linear(2, 1)
        average, optimizer, start = copy.deepcopy(model), paddle.optimizer.SGD(0.1, parameters=model.parameters()), 0
        if os.path.exists("last.pd"):
            model.set_state_dict(paddle.load("last.pd"))
            start = 3
        for step in range(start, 6):
            model(paddle.ones([1, 2])).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            average.weight.set_value((average.weight + model.weight) / 2)
            if step == 2:
                paddle.save(model.state_dict(), "last.pd")
        paddle.save(average.state_dict(), "final.pd")
    """)
    result = project.check("--resume-with", "python train.py")
    assert [(each["kind"], each["stage"]) for each in result["findings"]] == [("lost-weights", "save")], result["text"]
    assert "`average`" in result["findings"][0]["message"]
