"""Who may have the GPU of a suspended job. That job can go on only there, so it lends the GPU, and does not give it up.

- It is lent only to a job that will give it back: one with a time limit, a preemptible one, or one that gpud can
  suspend in its turn. A job that was suspended to let others through lends only to limits of up to `max_wait`.
- When the borrower has ended, the suspended job is next, unless it is preemptible. Where long jobs take turns, the one
  that runs may first make way for a new job, until a suspended one is overdue.

A booking comes before both rules: its owner's jobs may have its GPUs. turns/resuming.py gives the GPU back.
"""

import math
from collections.abc import Hashable
from functools import cached_property

from gpud.core.bookings.calendar import NO_GPUS, Calendar
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, SuspendCause, Suspension
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility
from gpud.core.suspension.budget import Budget

# On one GPU, not counting short jobs. More would use up the RAM for saved state, and hold up large jobs.
MOST_TAKING_TURNS = 3


def suspension_of(job: Job) -> Suspension:
    assert job.suspension
    return job.suspension


def longest_loan(table: Table, cause: SuspendCause) -> float:
    """The longest time limit that a borrower may have."""
    return table.policy.suspend.max_wait if cause == "slice" else math.inf


def leaves_in_time(table: Table, job: Job, cause: SuspendCause) -> bool:
    """Whether a borrower gives the GPU back without being suspended."""
    demand = job.spec.demand
    has_limit = demand.time is not None and demand.time <= longest_loan(table, cause)
    return job.spec.is_contained and (has_limit or demand.preemptible)


def can_be_suspended_on(table: Table, job: Job, uuid: str) -> bool:
    """As far as can be known before it runs."""
    has_failed_for_good = job.suspend_failure and not job.suspend_failure.retry_at
    if has_failed_for_good or not eligibility.has_consent(table.policy, job.spec):
        return False
    return not (eligibility.of_gpu(table, uuid) or eligibility.of_proof(table, uuid))


def may_lend(table: Table, job: Job, waiter: Job, cause: SuspendCause, budget: Budget) -> bool:
    """Whether a running job that gpud can suspend would get its GPU back from this waiter."""
    memory = eligibility.memory_of(table, job)
    if leaves_in_time(table, waiter, cause):
        return not budget.lack(memory)
    # The waiter is guessed to need as much RAM, when its own turn comes.
    return can_be_suspended_on(table, waiter, job.gpus[0].uuid) and not budget.lack(2 * memory)


def goes_on_by_itself(job: Job) -> bool:
    suspension = suspension_of(job)
    return suspension.wanted is not None or suspension.cause == "idle"


class Loans:
    def __init__(self, table: Table, calendar: Calendar, now: Now) -> None:
        self._table, self._calendar, self._now = table, calendar, now
        self.lenders: dict[str, list[Job]] = {}  # by UUID, the jobs that are suspended there, or about to be
        for job in table.state.suspended.values():
            if lifecycle.phase_of(job) in ("suspending", "suspended"):
                self.lenders.setdefault(suspension_of(job).gpu.uuid, []).append(job)
        self._barred: dict[Hashable, frozenset[str]] = {}

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self._table)

    def _still_on(self, uuid: str) -> list[Job]:
        """A plan is kept to explain waits by, and some of its lenders may have gone on or ended since."""
        return [job for job in self.lenders.get(uuid, ()) if job.suspension]

    def in_line(self, uuid: str) -> list[Job]:
        """The suspended jobs that would go on if this GPU were free, in no order."""
        found = []
        for job in self._still_on(uuid):
            is_ready = lifecycle.is_suspended(job) and self._now.uptime >= suspension_of(job).retry_at
            is_booked = uuid in self._calendar.barred_gpus(job)
            if is_ready and goes_on_by_itself(job) and not is_booked and job.id not in self._table.exiting:
                found.append(job)
        return found

    def kept_for(self, uuid: str) -> list[Job]:
        """Those of them that come before every waiter."""
        if any(suspension_of(job).hands_on for job in self._still_on(uuid)):
            return []
        in_line = self.in_line(uuid)
        return [job for job in in_line if not job.spec.demand.preemptible or self._now.uptime >= self.overdue_at(job)]

    def overdue_at(self, job: Job) -> float:
        """From when a borrower that can be suspended must make way for it, in uptime."""
        suspension = suspension_of(job)
        max_wait = self._table.policy.suspend.max_wait
        if suspension.wanted is None:
            # An idle job may be blocked in a CUDA call, which does not show.
            return suspension.clock_stopped + max_wait if suspension.cause == "idle" else math.inf
        return suspension.wanted + (max_wait if suspension.cause in ("slice", "preemption") else 0)

    def refusing(self, job: Job, uuid: str) -> list[Job]:
        """The jobs that are suspended on this GPU, and whose wait for it would have no bound if `job` had it."""
        table, found = self._table, []
        for lender in self._still_on(uuid):
            suspension = suspension_of(lender)
            if leaves_in_time(table, job, suspension.cause):
                continue
            takes_turns = lender.lease and lender.lease.fenced and eligibility.gives_gpu_back(table, lender)
            has_room = not self._budget.lack(suspension.memory, is_borrower=True)
            if not (takes_turns and has_room and can_be_suspended_on(table, job, uuid)):
                found.append(lender)
        return found

    def barred_gpus(self, job: Job) -> frozenset[str]:
        if not self.lenders:
            return NO_GPUS
        table = self._table
        time_limits = leaves_in_time(table, job, "idle"), leaves_in_time(table, job, "slice")
        kind = job.spec.uid, time_limits, eligibility.has_consent(table.policy, job.spec), job.suspend_failure
        if kind not in self._barred:
            barred = {uuid for uuid in self.lenders if self._is_next(uuid) or self.refusing(job, uuid)}
            self._barred[kind] = frozenset(barred) - self.booked_for(job)
        return self._barred[kind]

    def booked_for(self, job: Job) -> frozenset[str]:
        return self._calendar.own_gpus(job.spec.uid)

    def _is_next(self, uuid: str) -> bool:
        """Whether a suspended job has its turn. For one that is only idle, that is when the GPU comes free."""
        kept_for = self.kept_for(uuid)
        if any(suspension_of(job).wanted is not None for job in kept_for):
            return True
        return bool(kept_for) and all(map(self._table.is_leaving, self._table.state.holders(uuid)))

    def shared_with(self, job: Job) -> frozenset[str]:
        """The GPUs on which long jobs take turns, and whose present holder may make way for this new job first."""
        open_gpus = filter(self.all_can_wait, self.lenders)
        if leaves_in_time(self._table, job, "slice"):
            return frozenset(open_gpus)
        uncrowded = (uuid for uuid in open_gpus if len(self.lenders[uuid]) + 1 < MOST_TAKING_TURNS)
        return frozenset(uuid for uuid in uncrowded if not self.refusing(job, uuid))

    def all_can_wait(self, uuid: str) -> bool:
        """Whether those that have asked for this GPU only take turns on it, and none is overdue."""
        asking = [job for job in self.kept_for(uuid) if suspension_of(job).wanted is not None]
        return all(suspension_of(job).cause == "slice" and self._now.uptime < self.overdue_at(job) for job in asking)

    def barred_for_long(self, job: Job) -> frozenset[str]:
        """Those that are barred to it by a job which stays suspended until someone resumes it."""
        if all(goes_on_by_itself(lender) for uuid in self.lenders for lender in self._still_on(uuid)):
            return NO_GPUS
        barred = self.barred_gpus(job)
        return frozenset(uuid for uuid in barred if not all(map(goes_on_by_itself, self.refusing(job, uuid))))
