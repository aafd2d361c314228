"""gpud by itself: at rest, under a crowd, and with a very long queue."""

import os
import statistics
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.rig import GPUS, family, interleaved, mebibytes, report, spawn, submit, timed
from gpud.server.workers.poller import FULL_READING_WHEN_IDLE
from tests.support.harness import Wire, until

WAITERS = 500
IDLE_SECONDS = FULL_READING_WHEN_IDLE  # so that one of those costly readings is always counted


def idle(rig):
    gpud = rig.gpud(fenced=True)
    rig.as_user(lambda: timed(["sh", "-c", "gpuctl run true && gpuctl wait $(gpuctl submit true)"], gpud.env))

    def seconds():
        files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    lately = mebibytes(family(gpud.daemon.pid), "Pss")
    until(lambda: len(family(gpud.daemon.pid)) == 2, "the nursery to leave")
    pids = family(gpud.daemon.pid)
    before = seconds()
    time.sleep(IDLE_SECONDS)
    memory = ", ".join(f"{mebibytes(pids, key):.1f} MiB {key}" for key in ("Pss", "Rss"))
    print(f"\nIdle, {len(pids)} processes\n  {memory}, {(seconds() - before) / IDLE_SECONDS:.3%} of a core")
    print(f"  {lately:.1f} MiB Pss just after a submitted job")


def waiters(rig):
    gpud, ran = rig.gpud(fenced=True), rig.work / "ran"

    def waiting():
        with suppress(OSError, TypeError):
            return gpud.call("stats")["ok"]["waiting"].get("alice", {}).get("jobs")

    def connected():
        with suppress(FileNotFoundError):
            return (
                sum("socket" in os.readlink(fd) for fd in Path(f"/proc/{gpud.daemon.pid}/fd").iterdir()) > WAITERS + 4
            )

    def crowd():
        with Wire(gpud.socket) as wire:
            blocker = submit(wire, 0, (b"sleep", b"9999"), gpus=GPUS)
        gpud.await_state(blocker, "running")
        for number in range(WAITERS):
            spawn(["gpuctl", "run", "sh", "-c", f"echo {number} >>{ran}"], gpud.env)
        until(lambda: waiting() == WAITERS, "all to wait")
        return blocker

    blocker = rig.as_user(crowd)
    gpud.kill()
    start = time.perf_counter()
    gpud.start()
    until(connected, "all to come back")
    back, start = time.perf_counter() - start, time.perf_counter()
    gpud.call("cancel", job=blocker)
    until(lambda: not gpud.call("ls", limit=0)["ok"]["jobs"] and not waiting(), "all to end")
    assert sorted(map(int, ran.read_text().split())) == list(range(WAITERS))
    report(
        f"{WAITERS} waiters, each run once", {"all back after kill -9": back, "all served": time.perf_counter() - start}
    )


def long_queue(rig):
    """The queue waits for GPU 0. A grant is a `run` on another."""
    daemons = {size: rig.gpud() for size in (1000, 10_000, 100_000)}

    def fill(gpud, size):
        with Wire(gpud.socket) as wire:
            for number in range(size):
                submit(wire, number, (b"sleep", b"9999"), gpu_ids=["0"])

    def submits(gpud):
        with Wire(gpud.socket) as wire:
            starts = [(time.perf_counter(), submit(wire, os.getpid() + n, gpu_ids=["0"]))[0] for n in range(6)]
        return statistics.median(after - before for before, after in pairwise(starts))

    def restart(gpud):
        gpud.kill()
        start = time.perf_counter()
        gpud.start()
        return time.perf_counter() - start

    def memory(when):
        pids = family(daemons[100_000].daemon.pid)
        peak = Path(f"/proc/{pids[0]}/status").read_text().partition("VmHWM:")[2].split()[0]
        print(
            f"\n100000 queued, {when}\n  {mebibytes(pids, 'Pss'):.0f} MiB Pss; the daemon's peak {int(peak) >> 10} MiB"
        )

    for size, gpud in daemons.items():
        rig.as_user(partial(fill, gpud, size))
    memory("as submitted")
    for title, step in (
        ("A submit", submits),
        ("A grant", lambda gpud: timed("gpuctl run --gpu-ids 1 true", gpud.env)),
    ):
        steps = {f"{size} queued": partial(step, gpud) for size, gpud in daemons.items()}
        report(title, rig.as_user(partial(interleaved, steps, 30)), "1000 queued")
    steps = {f"{size} queued": partial(restart, gpud) for size, gpud in daemons.items()}
    report("A restart after kill -9, until the first ls", interleaved(steps, 3), "10000 queued")
    memory("after a restart")
