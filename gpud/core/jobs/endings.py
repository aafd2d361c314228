"""How a job ends, and whether it then runs again.

A job with processes of its own first goes to `ending`, and ends when none is left. The holder of a `request` or `adopt`
may be a login shell, so it is never signalled: that job stays `ending` until the script lets go.

The first verdict stands. But what a command did comes before any decision about it: one that ended before gpud's signal
reached it keeps its own outcome. supervision.py sees to that.
"""

from dataclasses import dataclass
from signal import Signals

from gpuctl.protocol.units import format_time
from gpud.core.gpus import memory_advice
from gpud.core.jobs import time_limits
from gpud.core.state import lifecycle
from gpud.core.state.model import Cause, Job, Now, Outcome
from gpud.core.state.records import Ended, Ending, Record, Requeued
from gpud.core.state.table import Table

# A job whose GPU state is on the move gets its SIGTERM when that is back, or else after this many times a save.
MOVES_BEFORE_SIGNAL = 4


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    cause: Cause | None  # None only for what release 0.1.0 decided
    reason: str


def verdict_so_far(job: Job) -> Verdict | None:
    if job.outcome and job.reason:
        return Verdict(job.outcome, job.cause, job.reason)
    return None


def verdict_of_exit(exit_code: int | None, signal: int | None) -> Verdict:
    if signal is None:
        return Verdict("failed" if exit_code else "done", "exit", f"exit status {exit_code}")
    name = next((known.name for known in Signals if known == signal), f"signal {signal}")
    return Verdict("failed", "exit", f"killed by {name}")


def ending_record(job: Job, verdict: Verdict, kill_at: float, now: Now) -> Ending:
    return Ending(now.wall, job.id, verdict.outcome, verdict.reason, kill_at, verdict.cause)


def begin_ending(job: Job, verdict: Verdict, now: Now) -> list[Record]:
    """Give the job its grace period. One that is ending already keeps its verdict and its deadline."""
    assert job.lease
    if not lifecycle.is_running(job):
        return []
    kill_at = now.uptime + job.lease.grace
    if job.suspension and lifecycle.is_moving(job) and not job.exited:
        kill_at += MOVES_BEFORE_SIGNAL * time_limits.save_seconds(job.suspension.memory)
    return [ending_record(job, verdict, kill_at, now)]


def cut_short(table: Table, job: Job, verdict: Verdict, now: Now) -> list[Record]:
    """End a running job for a reason of gpud's own, unless its command has ended by itself."""
    if job.id in table.exiting:
        return []
    return begin_ending(job, verdict, now)


def time_up(table: Table, job: Job, now: Now) -> list[Record]:
    if time_limits.clock_is_stopped(job):
        return []
    reason = f"it reached its time limit of {format_time(job.spec.demand.time or 0)}"
    return cut_short(table, job, Verdict("timeout", "time-limit", reason), now)


def finish(table: Table, job: Job, verdict: Verdict, now: Now) -> list[Record]:
    """Nothing of the job runs any more. `verdict` counts only if it has none yet."""
    return finish_as(table, job, verdict_so_far(job) or verdict, now)


def finish_as(table: Table, job: Job, verdict: Verdict, now: Now) -> list[Record]:
    """End the job with this verdict, or queue it for another attempt."""
    usage = table.usage_of(job)
    if job.lease and _runs_again(table, job, verdict):
        return [Requeued(now.wall, job.id, verdict.reason, retry=verdict.outcome == "failed", usage=usage)]
    usage = memory_advice.with_sure_peak(table, job, verdict.outcome, now)
    ended = Ended(now.wall, job.id, verdict.outcome, verdict.reason, usage, verdict.cause)
    return [*memory_advice.notes(job, usage, now), ended]


def _runs_again(table: Table, job: Job, verdict: Verdict) -> bool:
    """Only a submitted job does: after a preemption, a reboot or a failed restore, or if it has --retries left."""
    batch = job.spec.batch
    if batch is None or _sweep_is_called_off(table, job):
        return False
    if verdict.cause == "preemption":
        return True
    if verdict.cause == "restore":
        return batch.restart
    if verdict.cause == "reboot":
        return batch.restart and table.policy.restart_after_reboot
    return verdict.outcome == "failed" and has_retries(table, job)


def has_retries(table: Table, job: Job) -> bool:
    batch = job.spec.batch
    return batch is not None and job.retried < batch.retries and not _sweep_is_called_off(table, job)


def _sweep_is_called_off(table: Table, job: Job) -> bool:
    sweep = table.state.jobs.get(job.parent or 0)
    return sweep is not None and lifecycle.phase_of(sweep) == "called-off"
