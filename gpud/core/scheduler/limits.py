"""Per-user limits: `gpus_per_user` and `gpus_when_others_wait`, as they bear on who may start now.

Preemptible jobs neither count towards a limit nor are bound by one. A GPU counts once however many of a user's jobs
share it, and not at all while an admin has booked it for them. That of a suspended job still counts, so the job
never waits for its owner's limit. state/policy.py says whose limits apply to a user.
jobs/admission.py refuses a job that is over a limit by itself, and applies `default_time` and `max_time`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from gpuctl.protocol.units import count
from gpud.core.bookings.calendar import Calendar
from gpud.core.scheduler.bars import Bars
from gpud.core.scheduler.capacity import Capacity
from gpud.core.state.lanes import arrival
from gpud.core.state.model import Job, Now, Spec
from gpud.core.state.policy import Limits
from gpud.core.state.table import Table


@dataclass(frozen=True, order=True)
class Headroom:
    gpus: int  # how many more a user may have
    limit: str  # the one that says so, in words


class UserLimits:
    """They hold for one pass, in which no job has been given GPUs yet. `line` is in the order of arrival."""

    def __init__(self, table: Table, capacity: Capacity, bars: Bars, line: list[Job], now: Now) -> None:
        self._policy, self._capacity, self._bars, self._now = table.policy, capacity, bars, now
        self._line = line
        self._lent: defaultdict[int, set[str]] = defaultdict(set)  # by the uid of the jobs that are suspended there
        for uuid, lenders in bars.loans.lenders.items():
            for lender in lenders:
                if not lender.spec.demand.preemptible:
                    self._lent[lender.spec.uid].add(uuid)
        self._held = counted_gpus(capacity, bars.calendar)
        self.next_change = math.inf  # when a limit will begin to be saved for a large job
        # The rest is worked out when first needed.
        self._limits: dict[tuple[str, tuple[str, ...]], Limits] = {}
        self._headrooms: dict[tuple[int, str, tuple[str, ...], int], Headroom | None] = {}
        self._waiting_users: set[int] | None = None
        self._large: dict[int, list[Job]] | None = None

    def _limits_for(self, spec: Spec) -> Limits:
        key = spec.user, spec.groups
        if key not in self._limits:
            self._limits[key] = self._policy.limits_for(spec)
        return self._limits[key]

    def _others_wait(self, uid: int) -> bool:
        if self._waiting_users is None:
            self._waiting_users = set()
            for job in self._line:
                if job.spec.uid not in self._waiting_users and self._counts_as_waiting(job):
                    self._waiting_users.add(job.spec.uid)
                    if len(self._waiting_users) == 2:
                        break  # whoever asks, one of them is another user
        return bool(self._waiting_users - {uid})

    def _counts_as_waiting(self, job: Job) -> bool:
        """For others' `gpus_when_others_wait`. Two users who are both over theirs must not block each other."""
        demand = job.spec.demand
        if not demand.gpus or demand.preemptible:
            return False
        limits, has = self._limits_for(job.spec), len(self._held[job.spec.uid])
        for cap in (limits.gpus_per_user, limits.gpus_when_others_wait):
            if has and cap is not None and has + demand.gpus > cap:
                return False
        return self._bars.fits_in_the_end(job)

    def headroom(self, job: Job) -> Headroom | None:
        """By the tighter of the limits. None if there is none."""
        spec = job.spec
        if spec.demand.preemptible:
            return None
        key = spec.uid, spec.user, spec.groups, spec.demand.gpus
        if key not in self._headrooms:
            self._headrooms[key] = self._find_headroom(spec)
        return self._headrooms[key]

    def _find_headroom(self, spec: Spec) -> Headroom | None:
        limits, has = self._limits_for(spec), len(self._held[spec.uid])
        found = []
        if limits.gpus_per_user is not None:
            found.append(Headroom(limits.gpus_per_user - has, f"{limits.gpus_per_user} for each user"))
        cap = limits.gpus_when_others_wait
        if cap is not None and self._others_wait(spec.uid):
            # One job of any size may run, or a large one never would.
            more = cap - has if has else max(cap, spec.demand.gpus)
            found.append(Headroom(more, f"{cap} while others wait"))
        return min(found, default=None)

    def uncounted_gpus(self, job: Job) -> frozenset[str]:
        """Those that the job could have without adding to what its owner holds."""
        granted = self._bars.calendar.granted_gpus(job.spec.uid)
        return granted.union(self._held[job.spec.uid] if job.spec.demand.share else self._lent[job.spec.uid])

    def _usable_among(self, job: Job, uuids: frozenset[str]) -> int:
        if not (uuids and self._capacity.may_fit(job.spec.demand)):
            return 0
        return sum(gpu.uuid in uuids for gpu in self._capacity.usable(job.spec.demand))

    def _is_at_limit(self, job: Job, headroom: Headroom) -> bool:
        wanted = job.spec.demand.gpus
        if wanted <= headroom.gpus:
            return False
        return wanted - self._usable_among(job, self.uncounted_gpus(job)) > max(0, headroom.gpus)

    def blocks(self, job: Job) -> bool:
        """Whether a limit keeps the job from starting."""
        headroom = self.headroom(job)
        if headroom is None or not job.spec.demand.gpus:
            return False
        return self._is_at_limit(job, headroom) or self._saved_for(job, headroom) is not None

    def obstacle(self, job: Job) -> tuple[str, list[Job]]:
        """How a limit blocks the job, and through which other jobs."""
        headroom, spec = self.headroom(job), job.spec
        assert headroom
        if not self._is_at_limit(job, headroom) and (large := self._saved_for(job, headroom)):
            return f"{spec.user}'s limit of {headroom.limit} is being saved for job {large.marked_ref}", [large]
        held = self._held[spec.uid]
        why = f"{spec.user} holds {count(len(held), 'GPU')}, and the limit is {headroom.limit}"
        if not held:
            return f"{why}, so it cannot start unless an admin raises that, or books GPUs for it", []
        jobs = [other for uuid in sorted(held) for other in self._capacity.on[uuid] if other.spec.uid == spec.uid]
        return why, jobs

    def _saved_for(self, small: Job, headroom: Headroom) -> Job | None:
        """Under a limit, a user's own small jobs could otherwise starve a large one."""
        spec = small.spec
        if spec.inside:
            return None
        for large in self._first_of_each_size(spec.uid):
            size = large.spec.demand.gpus
            if size > spec.demand.gpus and size + spec.demand.gpus > headroom.gpus and self._comes_before(large, small):
                granted = self._bars.calendar.granted_gpus(spec.uid)
                return large if self._usable_among(small, granted) < spec.demand.gpus else None
        return None

    def _comes_before(self, large: Job, small: Job) -> bool:
        if large.spec.demand.priority != small.spec.demand.priority:
            return large.spec.demand.priority > small.spec.demand.priority
        if arrival(large) > arrival(small):
            return False
        due = large.waits_since + self._policy.overtake
        if self._now.wall < due:
            self.next_change = min(self.next_change, due)
        return self._now.wall >= due

    def _first_of_each_size(self, uid: int) -> list[Job]:
        """Of a user's jobs for several GPUs that could run: by priority, and then by age."""
        if self._large is None:
            large = [job for job in self._line if job.spec.demand.gpus > 1 and not job.spec.demand.preemptible]
            large.sort(key=attrgetter("spec.demand.priority"), reverse=True)
            firsts: dict[tuple[int, int], Job] = {}
            for job in large:
                key = job.spec.uid, job.spec.demand.gpus
                if key not in firsts and self._could_run(job):
                    firsts[key] = job
            self._large = defaultdict(list)
            for job in firsts.values():
                self._large[job.spec.uid].append(job)
        return self._large[uid]

    def _could_run(self, job: Job) -> bool:
        cap = self._limits_for(job.spec).gpus_per_user
        return (not cap or job.spec.demand.gpus <= cap) and self._bars.fits_in_the_end(job)


def counted_gpus(capacity: Capacity, calendar: Calendar) -> defaultdict[int, set[str]]:
    """The GPUs that count towards each uid's limits."""
    held: defaultdict[int, set[str]] = defaultdict(set)
    for job, uuids in capacity.jobs.values():
        if not job.spec.demand.preemptible:
            own = {job.suspension.gpu.uuid} if job.suspension else set(uuids)
            held[job.spec.uid].update(own - calendar.granted_gpus(job.spec.uid))
    return held
