"""Import a framework once, then run each script that is asked for in a fork, with the probe in it."""

import importlib
import json
import os
import runpy
import sys
import traceback

from samerun.probe import entry

importlib.import_module(sys.argv[1])
if sys.argv[1] == "torch":
    importlib.import_module("torch._dynamo")  # the first optimizer would

for line in sys.stdin:
    request = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.chdir(request["folder"])
    os.environ.update(request["environment"])
    os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    sys.argv, status = request["words"], 0
    entry.enter()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)
