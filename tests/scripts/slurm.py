"""A stand-in for `srun COMMAND...` on two nodes, and with `--serve=NODE` for the daemon on one of them.

As under SLURM, the tasks are no children of `srun`. Unlike SLURM, it leaves them running when `srun` is killed.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

NODES = 2


def run_task(link):
    with link, contextlib.suppress(OSError):
        _, outputs, _, _ = socket.recv_fds(link, 1, 2)
        task = subprocess.Popen(**json.loads(link.makefile().readline()), stdout=outputs[0], stderr=outputs[1])
        for output in outputs:
            os.close(output)
        link.sendall(str(task.wait()).encode())


def serve(node):
    server = socket.create_server(f"node{node}", family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        threading.Thread(target=run_task, args=(server.accept()[0],)).start()


def srun(command, folder):
    links = [socket.socket(socket.AF_UNIX) for _ in range(NODES)]
    for node, link in enumerate(links):
        numbers = {"PROCID": node, "NODEID": node, "LOCALID": 0, "NTASKS": NODES, "NNODES": NODES, "JOB_ID": 1}
        environment = os.environ | {f"SLURM_{name}": str(number) for name, number in numbers.items()}
        link.connect(f"node{node}")
        socket.send_fds(link, [b"."], [1, 2])
        link.sendall(json.dumps({"args": command, "cwd": folder, "env": environment}).encode() + b"\n")
    return max(abs(int(link.recv(16))) for link in links)


working_folder = os.getcwd()
os.chdir(os.path.dirname(os.path.abspath(__file__)))  # the whole path of a socket may be too long
if sys.argv[1].startswith("--serve="):
    serve(sys.argv[1].partition("=")[2])
sys.exit(srun(sys.argv[1:], working_folder))
