"""Two commands for Snakemake's cluster-generic executor, which submits with `gpuctl submit` itself."""

import os
import signal
import sys

from gpuctl import terminal
from gpuctl.client import options
from gpuctl.client.daemons import LocalBackend
from gpuctl.executor.patience import NO_FORECAST, cancel_all, is_away
from gpuctl.protocol.wire import Refusal

_LOOK_SECONDS = 0.5


def status() -> None:
    """`smk-gpud-status ID` prints `running`, `success` or `failed`."""
    try:
        if len(sys.argv) != 2:
            raise Refusal("cannot tell which job is meant", "write `smk-gpud-status ID`", "usage")
        print(_status_of(sys.argv[1]))
    except Refusal as refusal:
        terminal.complain(refusal)
        sys.exit(1)


def _status_of(id: str) -> str:
    refs = options.job_refs(id)
    if len(refs) != 1 or refs[0].target:
        raise Refusal(f"cannot look up {id!r}", "name one job of this machine", "usage")
    try:
        job = LocalBackend().job(refs[0], wait=NO_FORECAST)
    except Refusal as refusal:
        if is_away(refusal):
            return "running"  # jobs go on without the daemon, and Snakemake would stop at an error
        if refusal.code == "unknown":
            return "failed"
        raise
    if job["ended"] is None:
        return "running"
    if job["state"] == "done":
        return "success"
    terminal.say(f"job {id} ended as {job['state']}: {job['reason']}; its log is {job['log']}")
    return "failed"


def sidecar() -> None:
    """`smk-gpud-sidecar` prints a prefix for the jobs' names, and cancels the jobs that have it when Snakemake ends.

    Snakemake's own cancel command is not told of the jobs whose status is being checked at that moment, and is not run
    at all after a `kill -9`.
    """
    # Ctrl-C comes here too, but Snakemake may still be submitting. It sends SIGTERM when it has stopped.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP, signal.SIGTERM})
    snakemake, prefix = os.getppid(), f"smk{os.getpid()}"
    print(prefix, flush=True)
    while os.getppid() == snakemake and not signal.sigtimedwait({signal.SIGTERM}, _LOOK_SECONDS):
        pass
    backend = LocalBackend()
    try:
        jobs = backend.listing(mine=True)["jobs"]
        cancel_all(backend, [job["id"] for job in jobs if (job["name"] or "").startswith(f"{prefix}-")])
    except Refusal as refusal:
        hint = f"if jobs are left, end them with `gpuctl cancel --mine --name '{prefix}-*'`"
        terminal.complain(Refusal(refusal.message, hint))
        sys.exit(1)
