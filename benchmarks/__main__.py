"""`make bench`: gpud beside Slurm and task-spooler. docs/benchmarks.md has the method. It needs root."""

import os
import sys
from pathlib import Path

from benchmarks import past, peers, rounds, scale, snapshots
from benchmarks.rig import Rig, disk_folder, slurm_lab
from tests.cluster.lab import ROOT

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
OUTSIDE_THE_LAB = {"snapshots": snapshots.snapshots, "json": peers.json_listing}


def main(names):
    os.environ["EXEC"] = "1"  # the daemons are started as they are for real
    if names[:1] == ["--inside"]:
        for name in names[2:]:
            with Rig(Path(names[1], name)) as rig:
                MEASURES[name](rig)
        return 0
    known = [*OUTSIDE_THE_LAB, *MEASURES]
    if set(names) - set(known):
        return "choose among " + ", ".join(known)
    names = names or known
    for name in names:
        if name in OUTSIDE_THE_LAB:
            OUTSIDE_THE_LAB[name]()
    names = [name for name in names if name in MEASURES]
    if not names:
        return 0
    with disk_folder() as folder, slurm_lab() as lab:
        inside = [sys.executable, "-um", "benchmarks", "--inside", folder, *names]
        return lab.start(inside, cwd=ROOT, stdout=None, stderr=None).wait()


sys.exit(main(sys.argv[1:]))
