"""Two hosts, which are network namespaces joined by one link and to nothing else, and a SLURM on them."""

import contextlib
import shutil
import subprocess
import sys

import psutil
import pytest
from projects import SCRIPTS

OWN_PROCESS_IDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


def _end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()
    process.communicate()


class Hosts(contextlib.ExitStack):
    """Their addresses are 10.0.0.1 and 10.0.0.2, on the interface `wire`."""

    def own(self, process):
        """Have the process and its children killed at the end."""
        self.callback(_end, process)
        return process

    def _started(self, commands, lack):
        """Each command prints a line once it is ready."""
        processes = [self.own(subprocess.Popen(command, stdout=subprocess.PIPE)) for command in commands]
        if not all(process.stdout.readline() for process in processes):
            pytest.skip(f"this user cannot make {lack}")
        return processes

    def link(self):
        """Sets `prefixes`: for each host, the words that run a command on it."""
        if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
            pytest.skip("needs iproute2 and util-linux")
        holding = ["unshare", "--net", "sh", "-c", "echo made; exec sleep 3600"]
        holders = self._started([holding] * 2, "a network namespace")
        self.prefixes = [["nsenter", f"--target={holder.pid}", "--net"] for holder in holders]
        wire = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.call([*self.prefixes[0], *wire.split()]):
            pytest.skip("this kernel has no veth")
        for number, host in enumerate(self.prefixes, 1):
            for words in (f"address add 10.0.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.check_call([*host, "ip", *words.split()])

    def start_slurm(self, project):
        """Give each host process ids of its own and a daemon, and the project an `srun` that starts a task on each."""
        (folder := project.folder.parent / "slurm").mkdir()
        (folder / "srun").write_text(f"#!{sys.executable} -S\n{(SCRIPTS / 'slurm.py').read_text()}")
        (folder / "srun").chmod(0o755)
        commands = [
            [*host, *OWN_PROCESS_IDS, folder / "srun", f"--serve={at}"] for at, host in enumerate(self.prefixes)
        ]
        self._daemons = self._started(commands, "a PID namespace")
        project.environment["PATH"] = f"{folder}:{project.environment['PATH']}"
        project.environment |= {"GLOO_SOCKET_IFNAME": "wire", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}

    def tasks(self):
        """The living processes that the daemons have started."""
        found = []
        for daemon in self._daemons:
            for process in psutil.Process(daemon.pid).children()[0].children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [process] if process.cmdline() else []  # a dying process loses its memory first
        return found
