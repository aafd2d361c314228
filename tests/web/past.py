"""Gives a daemon that has yet to start a history, with jobs at any time."""

import time

from gpud.core.state.durable import Snapshot
from gpud.core.state.model import Demand, Job, Lease, LeasedGpu, Process, Spec, Stint
from gpud.store import frames, recovery
from gpud.store.history import History

HOUR, DAY = 3600, 86400


def give_past(gpud, stints):
    """Each is a user, a GPU, and how many seconds ago the job began and ended. Their ids count from 1."""
    now, jobs = time.time(), []
    for id, (user, gpu, begun_ago, ended_ago) in enumerate(stints, start=1):
        begun, ended = now - begun_ago, now - ended_ago
        spec = Spec(str(id), "run", 61001, user, Demand(), client=None, command=(b"train",))
        lease = Lease((LeasedGpu(f"GPU-{gpu}", gpu),), holders=(Process(0, 0),), grace=0)
        stint = Stint(begun, ended, (gpu,))
        jobs.append(Job(id, spec, begun, state="done", started=begun, ended=ended, lease=lease, stints=(stint,)))
    gpud.state.mkdir(mode=0o700)
    history = History(gpud.state / "history.db")
    history.add(jobs, [])
    history.close()
    marker = frames.new_marker()
    (gpud.state / "snapshot").write_bytes(recovery.pack_snapshot(1, Snapshot(None, len(jobs) + 1, 1, last_at=now)))
    (gpud.state / "journal").write_bytes(frames.header(marker) + frames.frame(marker, 1, []))
