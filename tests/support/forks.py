"""Record many short scripts at the cost of one import of the framework."""

import json
import subprocess
import sys

from projects import SCRIPTS

from samerun.diagnose.lab.launch import Launch
from samerun.record.plan import PLAN_FILE, PLAN_VARIABLE, Plan, RunPlan


class ForkServer:
    def __init__(self, framework):
        command = [sys.executable, str(SCRIPTS / "fork_server.py"), framework]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def record(self, folder, script, *arguments, plan=None):
        """Run the script in the new `folder`, where output.txt gets what it prints. The record lies in `record`."""
        launch = Launch(["python", "train.py"], folder / "record", plan or Plan(RunPlan()), {})
        environment = {PLAN_VARIABLE: str(folder / "record" / PLAN_FILE)}
        request = {"folder": str(folder), "environment": environment, "words": [str(script), *map(str, arguments)]}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        status = int(self._process.stdout.readline())
        assert status == 0, (folder / "errors.txt").read_text()
        return launch._seal(None, status)
