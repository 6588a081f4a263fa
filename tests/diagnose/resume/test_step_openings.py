"""The resume test on scripts with module calls that are no part of a step."""

import shutil

import pytest
from projects import SCRIPTS

pytestmark = pytest.mark.slow


def diagnose(project, script):
    shutil.copyfile(SCRIPTS / "resume" / script, project / "train.py")
    result = project.check("--resume-with", "python train.py --resume")
    return {each["kind"]: each for each in result["findings"]}, result["text"]


def test_a_workers_transforms_and_a_scripts_own_scheduler_stay_out_of_the_batches_handed_in(project):
    findings, text = diagnose(project, "torch_transforms.py")
    assert sorted(findings) == ["lost-data-position", "lost-scheduler"], text
    assert all(each["confirmed"] for each in findings.values()), text


def test_an_evaluation_with_gradients_before_the_checkpoint_does_not_open_the_step(project):
    findings, text = diagnose(project, "torch_evaluation.py")
    assert sorted(findings) == ["lost-rng", "lost-scheduler"], text
    assert all(each["fix_verified"] for each in findings.values()), text
