"""The trainer on two hosts, which are network namespaces joined by one link and to nothing else."""

import re
import shutil
import subprocess

import pytest
import toys
from trainings import both, saved, unbroken, wait_for_step

from samerun import api

pytestmark = pytest.mark.slow

SCRIPT = """
    import sys, time, samerun, toys
    framework, out, pause = sys.argv[1:]
    fields = {"valid": toys.Points(20, 1), "before_loss": lambda: time.sleep(float(pause))}
    try:
        toys.trainer(framework, train={**toys.LONG, "timeout": 20}, **fields).fit(out, resume=True)
    except samerun.SamerunError as error:
        sys.exit(f"{type(error).__name__}: {error}")
"""


def launcher(framework, rank, port):
    if framework == "torch":
        return ["torchrun", "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.0.0.1", f"--master-port={port}"]
    # What paddle.distributed.launch sets. Itself, it needs a host name that the other host can look up.
    places = [f"10.0.0.{number}:{port + 10}" for number in (1, 2)]
    variables = {"TRAINER_ID": rank, "TRAINERS_NUM": 2, "MASTER": f"10.0.0.1:{port}"}
    variables |= {"CURRENT_ENDPOINT": places[rank], "TRAINER_ENDPOINTS": ",".join(places)}
    return ["env", *(f"PADDLE_{name}={value}" for name, value in variables.items()), "python"]


@both
def test_a_cut_link_stops_both_hosts_and_the_run_resumes_to_the_same_bits(framework, project, hosts):
    def launch(port, pause):
        return [
            hosts.own(
                project.start(*host, *launcher(framework, rank, port), "train.py", framework, f"out{rank}", pause)
            )
            for rank, host in enumerate(hosts.prefixes)
        ]

    project.write("train.py", SCRIPT)
    shutil.copy(toys.__file__, project.folder)
    project.environment["GLOO_SOCKET_IFNAME"] = "wire"
    nodes = launch(29500, "0.05")
    wait_for_step(nodes[0], project / "out0", 4)
    subprocess.check_call([*hosts.prefixes[1], "ip", "link", "set", "wire", "down"])
    for rank, node in enumerate(nodes):
        said = node.communicate(timeout=120)[1]
        assert node.returncode != 0
        assert re.search(f"LostPeer: process {rank} (had no answer|lost touch).* resume the run", said), said
    assert not (project / "out0" / "result.json").exists()

    subprocess.check_call([*hosts.prefixes[1], "ip", "link", "set", "wire", "up"])
    nodes = launch(29501, "0")
    said = [node.communicate(timeout=300)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert "resuming after step" in said[0]
    assert saved(project / "out0") == unbroken(framework, project / "whole")
    assert api.diff(project / "out0", project / "whole").verdict.value == "identical"
