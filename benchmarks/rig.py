"""What the measures share: root daemons on the stand-in driver, an ordinary user, and a stopwatch."""

import os
import pickle
import shutil
import statistics
import tempfile
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import msgpack

from tests.cluster import slurm
from tests.cluster.lab import UIDS, Lab
from tests.support import driver
from tests.support.harness import Gpud

GPUS = 8
QUIET = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]


@contextmanager
def slurm_lab(image=None):
    """A Slurm with one node, which has as many GPUs as gpud."""
    with closing(Lab(image)) as lab:
        slurm.start(lab, settings="MaxJobCount=50000\n", nodes={"n3": "h100"}, gpus=GPUS)
        yield lab


@contextmanager
def disk_folder():
    """A lab's own folders are in memory, where a sync would cost nothing."""
    with tempfile.TemporaryDirectory(prefix="gpud-bench-", dir="/var/cache") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


class Rig:
    def __init__(self, folder):
        self.folder, self.work, self._daemons = folder, folder / "work", []
        self.work.mkdir(parents=True)
        os.chown(self.work, UIDS["alice"], UIDS["alice"])
        self._library = driver.build(folder / "lib")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.close()

    def gpud(self, fenced=False, simulate=None):
        daemon = Gpud(self.folder / str(len(self._daemons)))
        self._daemons.append(daemon)
        daemon.folder.mkdir()
        gpus = driver.Driver(daemon.folder / "nvml", self._library, GPUS, timed=True)
        daemon.env["XDG_STATE_HOME"] = str(self.work / daemon.folder.name)
        daemon.start(simulate, gpus, cgroups=fenced, socket_mode="0666", socket_group="root")
        assert not fenced or not (daemon.listing()["lapses"] + daemon.listing()["notes"]), "the fence is off"
        return daemon

    def as_user(self, work, user="alice"):
        """The result of `work`, done in a process of that user's."""
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setgroups([])
                os.setgid(UIDS[user])
                os.setuid(UIDS[user])
                os.chdir(self.work)
                os.write(writer, pickle.dumps(work()))
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as result:
            value = pickle.load(result)
        os.waitpid(pid, 0)
        return value


def spawn(command, env):
    argv = command.split() if isinstance(command, str) else command
    return os.posix_spawn(shutil.which(argv[0]), argv, env, file_actions=QUIET)


def timed(command, env):
    """Seconds for a whole process."""
    argv = command.split() if isinstance(command, str) else command
    argv = [shutil.which(argv[0]), *argv[1:]]
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(argv[0], argv, env, file_actions=QUIET), 0)
    assert not status, f"{command} failed"
    return time.perf_counter() - start


def interleaved(steps, rounds):
    """The median of each step. A step gives one figure or several."""
    figures = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            figures[name] += result if isinstance(result := step(), list) else [result]
    return {name: statistics.median(values) for name, values in figures.items()}


def report(title, medians, *bases):
    print(f"\n{title}")
    for name, seconds in medians.items():
        ratios = "".join(f"  {seconds / medians[base]:6.2f} x {base}" for base in bases if name not in bases)
        print(f"  {name:28} {seconds * 1000:10.2f} ms{ratios}")


def submit(wire, number, command=(b"python", b"train.py"), more=None, **demand):
    """What `SEED=$number gpuctl submit` sends, with an environment of 5 KB."""
    environment = {b"VARIABLE_%d" % n: b"%0112d" % n for n in range(40)} | {
        b"PATH": b"/usr/bin",
        b"SEED": b"%d" % number,
    }
    contact = {"contact": {"mail": [], "webhook": None, "environment": {}}} if more else {}
    payload = msgpack.packb({"environment": environment, "cpus": sorted(os.sched_getaffinity(0)), **contact})
    job = {"command": command, "cwd": b"/", "batch": {"log": b"/dev/null"}, "payload": payload, "demand": demand}
    return wire.call("submit", key=os.urandom(16).hex(), **job, **(more or {}))["ok"]["job"]


def family(pid):
    children = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(each for file in children for child in file.read_text().split() for each in family(int(child)))]


def mebibytes(pids, key):
    """`key` is Pss, in which pages that several share count once, or Rss."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) / 1024
