"""Bounds how long a job can be passed over, so that none starves.

Three jobs are guarded: the oldest, the oldest for several GPUs, and the first in line. When another starts on something
that a guarded job waits for, the guarded one is marked as overtaken. After the `overtake` time it becomes the protected
job: it goes first, and what it needs is reserved for it. One job is protected at a time.

Who is first in line drifts as claims grow, at moments that no forecast could name. So that job becomes protected
only in the first round after a change of state. Nothing can pass it before then.
"""

import math
from collections.abc import Callable

from gpud.core.gpus.matching import suits
from gpud.core.scheduler.fairness import FairShare
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table

LONG_WAIT = 10  # in `overtake` times
# Where every job takes turns, a long wait is one `overtake` time for each so many jobs for one GPU that wait.

WAITERS_PER_OVERTAKE = 20


def guarded_jobs(
    by_age: list[Job], line: list[Job], deserves_room: Callable[[Job], bool]
) -> tuple[list[Job], list[Job]]:
    """Those that are guarded for their age, and the first in line. There may be none of either."""
    large_by_age = (job for job in by_age if job.spec.demand.gpus > 1)
    oldest = [next(filter(deserves_room, jobs), None) for jobs in (by_age, large_by_age)]
    first = next(filter(deserves_room, line), None) if oldest[0] else None
    return [job for job in oldest if job], [first] if first else []


def protected_from(table: Table, job: Job) -> float:
    """When it will have been overtaken for long enough, on the wall clock."""
    if job.overtaken is None:
        return math.inf if table.policy.overtake else -math.inf
    return job.overtaken + table.policy.overtake


def long_ago(table: Table, now: Now) -> float:
    """A job that has waited since then has waited long.

    With time slicing for all, jobs for one GPU start at once unless large jobs have the machine. So one large job
    follows another as long as that holds up few of them.
    """
    overtake = table.policy.overtake
    if not overtake:
        return -math.inf
    if table.policy.suspend.jobs != "all":
        return now.wall - LONG_WAIT * overtake
    small = sum(len(lane) for lane in table.state.queue.lanes() if lane[0].spec.demand.gpus == 1)
    return now.wall - overtake * small / WAITERS_PER_OVERTAKE


def has_waited_long(fair_share: FairShare, job: Job, long_ago: float) -> bool:
    """Such a job for several GPUs goes first whenever it fits, unless its owner is well served.

    It then follows the last large job, and the machine need not be emptied once more for it.
    """
    if job.spec.demand.gpus <= 1 or job.waits_since > long_ago:
        return False
    return not fair_share.is_well_served(job.spec.uid)


def takes_from(table: Table, job: Job, uuids: tuple[str, ...], other: Job) -> bool:
    """Whether `job`, by starting on these GPUs, takes something that `other` waits for."""
    wanted = other.spec.demand
    if wanted.gpus and any(suits(table.state.gpus[uuid], wanted) for uuid in uuids):
        return True
    return not wanted.needs.keys().isdisjoint(job.spec.demand.needs)
