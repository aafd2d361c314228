"""A launch that fails through no fault of the command's costs the job nothing but time.

The job steps out of the line, and is tried again after a pause that doubles. If the fault lasts, the job is held,
or its whole sweep, until its owner lets it go. A new daemon begins the count anew.
"""

import math

from gpuctl.protocol.units import format_time
from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Postponed, Record, Resumed, Updated
from gpud.core.state.table import FailedLaunches, Table

FIRST_PAUSE, LAST_PAUSE = 1.0, 30.0
DEMOTED_SECONDS = 60.0  # for so long, the owner's submitted jobs let everyone else's go first


def is_demoted(table: Table, job: Job, now: Now) -> bool:
    """A launch that fails costs its owner nothing in fairness, so they would win each turn, and waste it."""
    return job.spec.batch is not None and now.uptime < table.demoted_until.get(job.spec.uid, 0)


def hangs(table: Table, job: Job, why: str, now: Now) -> list[Record]:
    """Its keeper is still trying. Meanwhile its GPUs go to others."""
    table.demoted_until[job.spec.uid] = now.uptime + DEMOTED_SECONDS
    return [Postponed(now.wall, job.id, f"{why}; it starts when that answers")]


def failed(table: Table, job: Job, why: str, is_lasting: bool, began: float, now: Now) -> list[Record]:
    """`is_lasting`: no wait would mend it. That ends a single job, but must not burn through a sweep."""
    if is_lasting and not job.parent:
        return endings.finish(table, job, Verdict("failed", "launch", why), now)
    if job.held:
        return []
    table.demoted_until[job.spec.uid] = now.uptime + DEMOTED_SECONDS
    failures = table.failed_launches.setdefault(job.parent or job.id, FailedLaunches(since=began))
    failures.count += 1
    lasted = now.uptime - failures.since
    if lasted < table.policy.hold_after:
        left = format_time(math.ceil(table.policy.hold_after - lasted))
        then = f"it is tried again in {format_time(pause(table, job))}, and held if this lasts {left} more"
        return [Postponed(now.wall, job.id, f"{why}; {then}")]
    del table.failed_launches[job.parent or job.id]
    return hold(table, job, f"for {format_time(int(lasted))}, no launch worked: {why}", now)


def pause(table: Table, job: Job) -> float:
    """Before the next try of a job whose launch has just failed."""
    failures = table.failed_launches[job.parent or job.id].count
    return min(LAST_PAUSE, FIRST_PAUSE * 2.0 ** min(failures - 1, 16))


def hold(table: Table, job: Job, why: str, now: Now) -> list[Record]:
    """Hold a job, or the whole of a sweep or a task's sweep, and tell its owner why."""
    whole = job.parent if job.parent in table.state.tasks else job.id
    records: list[Record] = [Postponed(now.wall, whole, why, gave_up=True)]
    for task in table.state.tasks.get(whole, {}).values():
        if lifecycle.is_waiting(task) and not task.held:
            records.append(Updated(now.wall, task.id, "gpud", held=True))
    return records


def is_postponed(job: Job) -> bool:
    """Whether it is to be tried again with no word from its owner."""
    return lifecycle.phase_of(job) == "queued" and job.postponed is not None and not job.held


def put_back(job: Job, now: Now) -> list[Record]:
    return [Resumed(now.wall, job.id)] if is_postponed(job) else []


def succeeded(table: Table, job: Job) -> None:
    table.failed_launches.pop(job.parent or job.id, None)
    table.demoted_until.pop(job.spec.uid, None)
