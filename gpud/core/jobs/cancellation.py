"""`cancel`, and giving up on a submitted job that has waited as long as it may."""

import math

from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle, sweeps
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Ended, Record, Split
from gpud.core.state.table import Table

CONFIRM_SECONDS = 60.0  # for which a provisional job waits for the rest of its batch
MAX_WAIT_RAN_OUT = Verdict("cancelled", "max-wait", "--max-wait ran out")
_UNCONFIRMED = Verdict("cancelled", "unconfirmed", "its gpuctl left before all of the batch was placed")


def on_request(reason: str) -> Verdict:
    return Verdict("cancelled", "cancel", reason)


def cancel(table: Table, job: Job, verdict: Verdict, now: Now, *, force: bool = False) -> list[Record]:
    """With `force` there is no grace period, and a script loses its GPUs at once."""
    if not job.live:
        return []
    if job.sweep:
        records = cancel_if_waiting(table, job, verdict, now)
        for task in filter(lifecycle.has_lease, table.state.members(job)):
            records += cancel(table, task, verdict, now, force=force)
        return records
    if _may_run_again(table, job):
        # Its processes are being ended already. The new verdict keeps it from being queued after that.
        kill_at = now.uptime if force else (job.kill_at or 0)
        return [endings.ending_record(job, verdict, kill_at, now)]
    if lifecycle.is_waiting(job) or (force and not job.spec.is_contained):
        return endings.finish(table, job, verdict, now)
    if job.exit_code == 0 and job.spec.kind != "shell" and not job.lingering:
        verdict = endings.verdict_of_exit(0, None)  # only what it left behind is still to be ended
    if force:
        return [endings.ending_record(job, endings.verdict_so_far(job) or verdict, now.uptime, now)]
    return endings.begin_ending(job, verdict, now)


def _may_run_again(table: Table, job: Job) -> bool:
    if job.cause == "preemption":
        return True
    if job.outcome == "lost":
        return job.spec.batch is not None
    # Until the signal of a time limit reaches the command, that may still fail by itself.
    may_fail = job.outcome == "failed" or (job.outcome == "timeout" and job.id in table.unsignalled)
    return may_fail and endings.has_retries(table, job)


def cancel_if_waiting(table: Table, job: Job, verdict: Verdict, now: Now) -> list[Record]:
    """End it only if it has not started. A sweep is called off, and its running tasks go on."""
    if not lifecycle.is_waiting(job):
        return []
    if not job.sweep:
        return endings.finish(table, job, verdict, now)
    records: list[Record] = []
    if lifecycle.phase_of(job) == "sweeping":
        records.append(endings.ending_record(job, verdict, now.uptime, now))
    for task in table.state.members(job):
        records += cancel_if_waiting(table, task, verdict, now)
    return records


def cancel_future_task(table: Table, sweep: Job, task: int, verdict: Verdict, now: Now) -> list[Record]:
    """Cancel a task that is not a job yet."""
    if not (sweep.live and sweeps.is_to_come(sweep, task)):
        return []
    id = table.state.next_job
    return [
        Split(now.wall, id, sweep.id, task, early=True),
        Ended(now.wall, id, verdict.outcome, verdict.reason, cause=verdict.cause),
    ]


def give_up_waiting(table: Table, jobs_below: int, now: Now) -> list[Record]:
    """End the submitted jobs whose wait has run out. Only those with ids below `jobs_below` have had their chance."""
    records: list[Record] = []
    for job in table.state.timed_waiters.values():
        assert job.spec.batch
        if job.provisional:
            if abs(_waited(job, now)) >= CONFIRM_SECONDS:
                records += cancel_if_waiting(table, job, _UNCONFIRMED, now)
            continue
        is_offered = any(member.id in table.offers for member in table.state.members(job))
        is_overdue = _wait_left(job, now) <= 0
        if is_overdue and job.id < jobs_below and not (job.started or is_offered):
            records += cancel_if_waiting(table, job, MAX_WAIT_RAN_OUT, now)
    return records


def _wait_left(job: Job, now: Now) -> float:
    """Of its --max-wait, which counts from its --begin if it has one."""
    assert job.spec.batch
    waited = _waited(job, now)
    if job.waits_since > job.submitted:
        waited = min(waited, now.wall - job.waits_since)
    return (job.spec.batch.max_wait or 0) - waited


def next_to_give_up(table: Table, now: Now) -> float:
    """When the next --max-wait runs out, on the wall clock."""
    waits = (_wait_left(job, now) for job in table.state.timed_waiters.values() if not job.provisional)
    soonest = min((left for left in waits if left > 0), default=math.inf)
    # The wall clock's numbers are coarser than uptime's, so a very short wait could add nothing.
    return max(now.wall + soonest, math.nextafter(now.wall, math.inf))


def _waited(job: Job, now: Now) -> float:
    """By uptime where that is known, so that a wrong wall clock costs no job."""
    if job.queued_uptime is None:
        return now.wall - job.submitted
    return now.uptime - job.queued_uptime
