"""`make bench`: gpud beside Slurm and task-spooler. docs/benchmarks.md has the method. It needs root."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import past, peers, rounds, scale, snapshots
from benchmarks.rig import GPUS, Rig
from tests.cluster import slurm
from tests.cluster.lab import ROOT, Lab

MEASURES = {
    "start": peers.start,
    "handoff": peers.hand_off,
    "tasks": peers.tasks,
    "verbs": peers.verbs,
    "idle": scale.idle,
    "waiters": scale.waiters,
    "queue": scale.long_queue,
    "rounds": rounds.rounds,
    "history": past.history,
    "ls": peers.listing,  # last, since Slurm is busy for a while afterwards
}
WITHOUT_LAB = {"snapshots": snapshots.snapshots}


def main(names):
    os.environ["EXEC"] = "1"  # the daemons are started as they are for real
    if names[:1] == ["--inside"]:
        for name in names[2:]:
            with Rig(Path(names[1], name)) as rig:
                MEASURES[name](rig)
        return 0
    known = [*WITHOUT_LAB, *MEASURES]
    if set(names) - set(known):
        return "choose among " + ", ".join(known)
    names = names or known
    for name in names:
        if name in WITHOUT_LAB:
            WITHOUT_LAB[name]()
    names = [name for name in names if name in MEASURES]
    if not names:
        return 0
    # The lab's own folders are in memory, where a sync would cost nothing.
    with tempfile.TemporaryDirectory(prefix="gpud-bench-", dir="/var/cache") as folder:
        Path(folder).chmod(0o755)
        lab = Lab()
        try:
            slurm.start(lab, settings="MaxJobCount=50000\n", nodes={"n3": "h100"}, gpus=GPUS)
            inside = [sys.executable, "-um", "benchmarks", "--inside", folder, *names]
            return lab.start(inside, cwd=ROOT, stdout=None, stderr=None).wait()
        finally:
            lab.close()


sys.exit(main(sys.argv[1:]))
