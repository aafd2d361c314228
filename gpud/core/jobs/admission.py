"""Lets a job into the queue, or refuses at once one that is malformed, over a limit, or could never start."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpuctl.protocol.units import GIB, commas, count, format_size, format_time
from gpuctl.protocol.wire import Refusal
from gpud.core.jobs import feasibility, validation
from gpud.core.state.dependencies import why_doomed
from gpud.core.state.durable import load_of
from gpud.core.state.model import Demand, Job, Now, Spec
from gpud.core.state.records import Queued
from gpud.core.state.table import Table

MAX_JOBS, MAX_STORED = 200_000, 2 * GIB  # live, of one user


def admit(table: Table, spec: Spec, enclosing: Sequence[Job], follows: Sequence[Job], now: Now) -> Queued:
    """`enclosing` are the jobs that the caller is in, and `follows` those that the new one is to run after."""
    for job in enclosing:
        _check_asking_from(job, spec)
    spec = _with_default_time(table, spec)
    validation.check(table.policy, spec)
    check_max_time(table, spec)
    demand = possible_demand(table, spec, None, now)

    inside = tuple(dict.fromkeys(job.id for job in enclosing if job.gpus or job.spec.demand.needs))
    awaits = tuple(dict.fromkeys(job.id for job in follows if job.live))
    reasons = (why_doomed(spec, job) for job in follows if not job.live)
    doomed = next(filter(None, reasons), None)
    is_timed = spec.batch is not None and (spec.batch.max_wait is not None or spec.batch.provisional)
    spec = replace(spec, demand=demand, inside=inside)
    return Queued(now.wall, table.state.next_job, spec, awaits, doomed, now.uptime if is_timed else None)


def possible_demand(table: Table, spec: Spec, replaces: Job | None, now: Now) -> Demand:
    """The demand with whole UUIDs, unless it is beyond the machine or its owner's limits."""
    _check_gpus_per_user(table, spec, now)
    feasibility.check_resources(table, spec.demand)
    _check_load(table, spec, replaces)
    demand = replace(spec.demand, gpu_ids=feasibility.resolve_gpu_ids(table, spec.demand))
    feasibility.check_gpus(table, demand)
    return demand


def _check_asking_from(job: Job, spec: Spec) -> None:
    if job.spec.is_contained and job.gpus:
        raise Refusal(
            f"cannot ask for GPUs inside job {job.marked_id}, which holds GPU {commas(job.indices)}: "
            "it could wait for itself",
            "run the command without gpuctl to use this job's GPUs, or ask from outside the job",
        )
    if job.lease and job.lease.fenced and not spec.is_contained and spec.demand.gpus:
        raise Refusal(
            f"cannot request GPUs inside job {job.marked_id}: its fence would keep the script from opening them",
            "use `gpuctl run -- CMD` here, or ask from outside the job",
        )


def _with_default_time(table: Table, spec: Spec) -> Spec:
    """A job with no --time gets `default_time`, or `max_time` if that is shorter or the only one set."""
    limits = table.policy.limits_for(spec)
    times = [time for time in (limits.default_time, limits.max_time) if time]
    if spec.demand.time is not None or not times:
        return spec
    return replace(spec, demand=replace(spec.demand, time=min(times)))


def check_max_time(table: Table, spec: Spec) -> None:
    most = table.policy.limits_for(spec).max_time
    if most and (spec.demand.time or 0) > most:
        why = f"cannot allow {format_time(spec.demand.time or 0)}: your limit here is {format_time(most)}"
        raise Refusal(why, f"use --time {format_time(most)}, and save checkpoints; or ask an admin")


def _check_gpus_per_user(table: Table, spec: Spec, now: Now) -> None:
    """GPUs that an admin has booked for the job's owner come on top of the limit."""
    demand, most = spec.demand, table.policy.limits_for(spec).gpus_per_user
    if most is None or demand.preemptible:
        return
    own = (booking for booking in table.state.bookings.values() if booking.uid == spec.uid and booking.by_admin)
    if demand.gpus > most + sum(booking.demand.gpus for booking in own if not booking.is_over(now.wall)):
        hint = f"ask for at most {most}, or use idle GPUs with --preemptible"
        raise feasibility.impossible(f"cannot grant {count(demand.gpus, 'GPU')}: your limit here is {most}", hint)


def _check_load(table: Table, spec: Spec, replaces: Job | None) -> None:
    has, adds = table.state.load_of_user(spec.uid), Counter(load_of(Job(0, spec, 0)))
    if replaces:
        adds.subtract(load_of(replaces))
    caps = {
        "jobs": (MAX_JOBS, f"{MAX_JOBS} jobs"),
        "bytes": (MAX_STORED, f"{format_size(MAX_STORED)} of commands"),
        "watched": (table.max_watched, f"{table.max_watched} jobs that wait in a terminal or need no GPU"),
    }
    for what, (cap, words) in caps.items():
        if has[what] + adds[what] > cap:
            hint = "wait until some have ended; a sweep with a limit, as in --array 0-999%8, counts for less"
            raise Refusal(f"cannot accept the job: you would have over {words}", hint, "limit")
