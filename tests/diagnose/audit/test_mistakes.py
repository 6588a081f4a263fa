"""Each mistake that `audit` knows, in both frameworks: found on its line, and gone once it is mended."""

import re

import pytest
from forks import ForkServer
from projects import SCRIPTS

from samerun.diagnose.audit.diagnosis import judge
from samerun.findings import Verdict
from samerun.record.audit import AuditPlan
from samerun.record.plan import Plan

FRAMEWORKS = ("torch", "paddle")
RIGHT = (
    "local_sgd", "adversarial_examples", "sharpness_aware", "shared_trunk", "teacher_with_gradients", "experts",
    "graph_network", "time_first_inputs", "pairs_on_purpose", "monte_carlo_dropout", "training_set_evaluated_too",
    "folds", "pseudo_labels", "closures", "pseudo_labels_in_each_step", "weighted_sampling",
    "statistics_estimated_anew", "scripted", "gradients_by_sample", "folds_of_one_model", "busy_forward",
    "gathered_negatives", "text_autoencoder", "pooled_set", "inputs_in_half_precision", "optimized_input",
    "outputs_picked_by_input",
)  # fmt: skip


def script(framework):
    return SCRIPTS / "audit" / f"in_{framework}.py"


def marked(framework):
    """Each case with its kind and line, from comments of the form `# KIND: CASE, CASE`."""
    for number, line in enumerate(script(framework).read_text().splitlines(), 1):
        for kind, cases in re.findall(r"([a-z]+-[a-z]+): ([\w, ]+)", line.partition("#")[2]):
            for case in cases.split(", "):
                yield framework, case, kind, number


MISTAKES = [each for framework in FRAMEWORKS for each in marked(framework)]


def cases(*, always_in):
    """The cases of one framework run in every test run. Their twins, and those with several processes, are slow."""
    for framework, case, kind, line in MISTAKES:
        starts_processes = re.search("rank|wrapper|workers|stream", case)
        marks = [] if framework == always_in and not starts_processes else [pytest.mark.slow]
        yield pytest.param(framework, case, kind, line, id=f"{framework}-{case}", marks=marks)


@pytest.fixture(scope="module")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.__exit__()


@pytest.fixture
def audit(servers, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(framework, *arguments):
        if framework not in servers:
            servers[framework] = ForkServer(framework)
        return judge(servers[framework].record(tmp_path, script(framework), *arguments, plan=Plan(AuditPlan())))

    return run


@pytest.mark.parametrize(("framework", "case", "kind", "line"), list(cases(always_in="torch")))
def test_a_mistake_gives_one_finding_on_its_line(audit, framework, case, kind, line):
    diagnosis = audit(framework, case, "wrong")
    assert [(each.kind.value, each.line) for each in diagnosis.findings] == [(kind, line)], diagnosis
    assert diagnosis.verdict is Verdict.FAULTY


@pytest.mark.parametrize(("framework", "case", "kind", "line"), list(cases(always_in=None)))
def test_a_mended_script_is_clean(audit, framework, case, kind, line):
    diagnosis = audit(framework, case, "mended")
    assert diagnosis.verdict is Verdict.CLEAN, diagnosis


@pytest.mark.parametrize("case", RIGHT)
def test_what_only_looks_like_a_mistake_is_clean(audit, case):
    diagnosis = audit("torch", case)
    assert diagnosis.verdict is Verdict.CLEAN, diagnosis


def test_a_worker_started_after_training_does_not_blame_the_optimizer(audit):
    diagnosis = audit("torch", "workers_started_after_training")
    assert (diagnosis.verdict, diagnosis.notes) == (Verdict.CLEAN, ())
