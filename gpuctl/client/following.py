"""Follows a job from outside, through restarts of its daemon."""

from __future__ import annotations

import os
import time

from gpuctl.client import connection
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.units import is_whole
from gpuctl.protocol.wire import TIME_LIMIT_STATUS, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.protocol.replies import Job

RETRY_SECONDS = 0.2
NO_STATUS = 125


def look_again(backend: Backend, ref: JobRef, last: Job, wait: float) -> Job:
    """The job after up to `wait` seconds. While its daemon cannot be reached, it is as it was `last` seen."""
    try:
        return backend.job(ref, wait=wait)
    except Refusal as refusal:
        # A denial counts too: a socket that systemd has just made has yet to get its group.
        is_away = isinstance(refusal, connection.Away) or refusal.code == "denied"
        if not is_away or backend.is_gone_for_good():
            raise
        time.sleep(connection.SELDOM_SECONDS if isinstance(refusal, connection.Down) else RETRY_SECONDS)
        if backend.target:
            return {**last, "reason": refusal.message}
        return last


def enclosing_job() -> JobRef | None:
    """The job of this machine's daemon that this process runs in, if any."""
    id = os.environ.get("GPUD_JOB_ID", "")
    is_of_slurm = id == os.environ.get("SLURM_JOB_ID") and "GPUD_JOB_KEY" not in os.environ
    return JobRef(int(id)) if is_whole(id) and not is_of_slurm else None


def log_path(job: Job, verb: str = "read the log of") -> bytes:
    """Refused unless the job was submitted, and is the caller's own."""
    what = f"cannot {verb} job {JobRef.of(job)}"
    if job["kind"] != "submit":
        raise Refusal(f"{what}: it has no log", "only `gpuctl submit` keeps one")
    path = job["access"]["log"] if job["access"] else None
    is_anothers = job["uid"] != os.geteuid() and "target" not in job
    if not path or is_anothers:
        raise Refusal(f"{what}: it belongs to {job['user']}", "a log is its owner's alone", "denied")
    return path


def log_paths(job: Job) -> list[bytes]:
    """Its log, and then the file for its stderr, if that is another."""
    path, errors = log_path(job), job["access"] and job["access"].get("error_log")
    return [path, errors] if errors and errors != path else [path]


def has_failed(job: Job) -> bool:
    """A sweep has if one of its tasks has, even if the rest were then cancelled."""
    return job["state"] in ("failed", "timeout", "lost") or bool(job["tasks"] and job["tasks"]["failed"])


def exit_status(job: Job) -> int:
    """The status that a shell would give for an ended job."""
    if job["state"] == "done":
        return 0
    if job["state"] == "timeout":
        return TIME_LIMIT_STATUS
    if job["signal"]:
        return 128 + job["signal"]
    return job["exit_code"] or NO_STATUS
