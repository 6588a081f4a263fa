"""Record many short scripts at the cost of one import of the framework."""

import json
import os
import select
import signal
import subprocess
import sys

from projects import SCRIPTS

from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.lab.monitors import HaltMonitor
from samerun.record.events import Entered, read_events
from samerun.record.plan import PLAN_FILE, PLAN_VARIABLE, Plan, RunPlan
from samerun.record.run import Ending
from samerun.record.secrets import DIGEST_KEY_VARIABLE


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
        run = self.run(folder, folder / "record", [script, *arguments], plan or Plan(RunPlan()))
        assert run.manifest.exit_status == 0, (folder / "errors.txt").read_text()
        return run

    def run(self, folder, record, words, plan):
        """The script may fail, or halt where its plan says."""
        launch, ending = Launch(["python", "train.py"], record, plan, {}), None
        environment = {PLAN_VARIABLE: str(record / PLAN_FILE), DIGEST_KEY_VARIABLE: "00" * 16}
        request = {"folder": str(folder), "environment": environment, "words": list(map(str, words))}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        halts = HaltMonitor(record)
        while not select.select([self._process.stdout], [], [], 0.02)[0]:
            if ending is None and halts.all_halted():
                ending = Ending.STOPPED
                os.kill(next(each.pid for each in read_events(record) if isinstance(each, Entered)), signal.SIGKILL)
        return launch._seal(ending, int(self._process.stdout.readline()))
