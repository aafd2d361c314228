"""How long a job has run, and by when it is sure to be gone."""

import math

from gpuctl.protocol.units import GIB
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, Spec
from gpud.core.state.policy import Policy
from gpud.core.state.table import Table


def longest_stay(policy: Policy, spec: Spec) -> float:
    """From its start, its grace period included. Nothing makes a script let go."""
    demand = spec.demand
    if demand.time is None or not spec.is_contained:
        return math.inf
    return demand.time + policy.grace_for(demand)


def latest_end(table: Table, job: Job, begins: float) -> float:
    """In uptime. `begins` counts only for a job that has not started."""
    lease, time = job.lease, job.spec.demand.time
    if lease is None or not job.spec.is_contained:
        return begins + longest_stay(table.policy, job.spec)
    if job.kill_at is not None:
        return job.kill_at
    if time is None or lifecycle.is_suspended(job):
        return math.inf
    return lease.begun + time + lease.grace


def time_run(job: Job, now: Now) -> float:
    """What counts against the limit of a job with a lease."""
    assert job.lease
    until = job.suspension.clock_stopped if job.suspension else now.uptime
    return until - job.lease.begun


def clock_is_stopped(job: Job) -> bool:
    """A move that is stuck counts against the limit, since the job still has its GPU."""
    return job.suspension is not None and (lifecycle.is_suspended(job) or job.suspension.trouble is None)


def save_seconds(memory: int) -> float:
    """About how long so much GPU state takes to reach RAM. An H100 took 0.8 s a GiB, and a third of that back."""
    return 5 + memory / GIB
