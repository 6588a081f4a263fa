"""The command line and the last line of output that all workloads share."""

import argparse
import hashlib


def parser(*faults):
    arguments = argparse.ArgumentParser()
    arguments.add_argument("--fault", choices=faults, help="switch a planted fault on")
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--seed", type=int, default=0)
    return arguments


def show(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().numpy().tobytes())
    print("final", digest.hexdigest(), flush=True)
