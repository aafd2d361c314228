"""Plays the queue forward: nobody comes, every job uses its whole limit and grace period, and each then succeeds.

The engine decides everything. This file plays only the parts of the clock, the keepers, the probe and
the driver. No job is idle, and GPU state moves in no time. Whatever follows a suspension is a guess.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpud.core import events
from gpud.core.bookings import phases
from gpud.core.engine import Engine
from gpud.core.forecast.copying import MAX_STARTS
from gpud.core.gpus.status import computing, is_emptying, trouble_of
from gpud.core.jobs import cancellation
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.jobs.time_limits import latest_end
from gpud.core.scheduler import offers
from gpud.core.state import lifecycle, records
from gpud.core.state.model import GpuProcess, Job, Now, Process, Reading
from gpud.core.suspension import eligibility
from gpud.core.suspension.steps import Answer

MAX_EFFORT = 120_000  # jobs weighed, over all rounds
ROUND_EFFORT = 40  # what a round costs beside the jobs that it weighs
MOVE_EFFORT = 1000  # jobs with no limit may take turns for ever
_NOBODY = Process(0, 0)

Guesser = Callable[[Job, Now], float]  # the uptime at which a running job with no limit ends


@dataclass(frozen=True)
class Start:
    place: int
    at: float  # on the wall clock
    is_guess: bool


@dataclass
class Rehearsal:
    engine: Engine
    now: Now
    guess_end: Guesser
    starts: dict[int, Start] = field(default_factory=dict)  # the first of each job, and of each sweep's next task
    protected_at: dict[int, float] = field(default_factory=dict)
    has_guessed: bool = False

    def __post_init__(self) -> None:
        self._table, self._state = self.engine.table, self.engine.table.state
        self._samples = {uuid: replace(sample, xids=()) for uuid, sample in self._table.samples.items()}
        self._guessed_ends: dict[tuple[int, int], float] = {}  # by job and attempt
        self._counted = set(self._state.leased)  # a job that runs again takes no second place
        self._awaited = {job.id for job in self._state.jobs.values() if lifecycle.is_waiting(job)}
        self._effort = self._places = 0
        self._is_fenced = any(job.lease and job.lease.fenced for job in self._state.leased.values())

    def run(self) -> None:
        for gpu in self._table.managed():
            if (trouble := trouble_of(self._table, gpu)) and is_emptying(self._table, gpu.uuid, trouble):
                self._clear(gpu.uuid, self._state.vacancies[gpu.uuid].baseline)
        self._finish_moves()
        self._take_offers()
        while self._awaited and self._places < MAX_STARTS and self._effort < MAX_EFFORT:
            self._end_what_is_due()
            changes = self._table.changes
            self._round()
            # What one round decides may let a booking move to other GPUs in the next.
            is_unsettled = self._table.round_was_cut or (self._state.bookings and self._table.changes != changes)
            has_moved = self._finish_moves()
            if self._take_offers() or has_moved or is_unsettled:
                continue
            if not self._move_on():
                return

    def _send(self, event: events.Event) -> None:
        for record in self.engine.handle_in_memory(event, self.now).records:
            if isinstance(record, records.Protected):
                self.protected_at.setdefault(record.job, record.at)
            elif isinstance(record, records.Ended):
                self._awaited.discard(record.job)

    def _round(self) -> None:
        state, table = self._state, self._table
        if len(phases.in_force(table, self.now)) < len(phases.not_over(table, self.now)):
            self.has_guessed = True  # that the owner of a booking stays away
        self._effort += ROUND_EFFORT + len(state.gpus) + len(state.queue.lanes()) * (1 + len(state.vacancies))
        reading = Reading(tuple(self._samples.values()), driver=table.driver)
        self._send(events.GpusRead(reading, state.next_event, state.next_job))

    def _finish_moves(self) -> bool:
        """Whether there were any."""
        moving = list(filter(lifecycle.is_moving, self._state.suspended.values()))
        for job in moving:
            assert job.suspension
            self.has_guessed = True
            self._effort += MOVE_EFFORT
            gpu, is_save = job.suspension.gpu, lifecycle.phase_of(job) == "suspending"
            self._take_off(job, gpu.uuid)
            if not is_save and job.suspension.memory:
                self._put_on(job, job.suspension.memory)
            self._guessed_ends.pop((job.id, job.attempt), None)
            self._send(events.DriverAnswered(job, Answer("saved" if is_save else "running", touched=True)))
        return bool(moving)

    def _put_on(self, job: Job, memory: int) -> None:
        """Give a job for one GPU the one process with which it can be suspended."""
        assert job.lease
        (gpu,) = job.gpus
        if sample := self._samples.get(gpu.uuid):
            process = GpuProcess(-job.id, memory, uid=job.spec.uid, lineage=job.lease.holders)
            processes, used = (*(sample.processes or ()), process), (sample.memory_used or 0) + memory
            self._samples[gpu.uuid] = replace(sample, processes=processes, memory_used=used)

    def _take_offers(self) -> bool:
        """Whether there were any."""
        offered = [self._state.jobs[id] for id in self._table.offers]
        for job in offered:
            lease = offers.lease_for(self._table, job, (_NOBODY,), None, self.now)
            if lease:
                self._send(events.TakeOffer(job, replace(lease, fenced=self._is_fenced)))
            else:
                self._send(events.OfferFailed(job))
            if lifecycle.has_lease(job):
                self._note_start(job)
                if self._is_fenced and eligibility.has_consent(self._table.policy, job.spec):
                    self._put_on(job, memory=1)
        return bool(offered)

    def _note_start(self, job: Job) -> None:
        demand = job.spec.demand
        goes_by_use = demand.max_util is not None or demand.window or (demand.share and not demand.gpu_mem)
        self.has_guessed = self.has_guessed or bool(goes_by_use)
        if job.id in self._counted:
            return
        self._counted.add(job.id)
        self._places += 1
        for id in (job.id, job.parent):
            if id in self._awaited:
                self._awaited.remove(id)
                self.starts[id] = Start(self._places, self.now.wall, self.has_guessed or self._may_lose_its_turn(job))

    def _may_lose_its_turn(self, job: Job) -> bool:
        """A running job with no limit may end at any time, and a waiting one with no limit then get in first."""
        others = [other for other in self._state.leased.values() if other is not job]
        if not any(self._is_endless(other) for other in others):
            return False
        firsts = (lane[0] for lane in self._state.queue.lanes())
        rivals = (other for other in firsts if (other.spec.uid, other.spec.demand) != (job.spec.uid, job.spec.demand))
        return any(self._is_endless(other) and not other.spec.demand.preemptible for other in rivals)

    def _is_endless(self, job: Job) -> bool:
        return job.id not in self._table.exiting and latest_end(self._table, job, self.now.uptime) == math.inf

    def _end_of(self, job: Job) -> float:
        if job.id in self._table.exiting:
            return self.now.uptime
        if lifecycle.phase_of(job) == "suspended":
            return math.inf
        if (end := latest_end(self._table, job, self.now.uptime)) < math.inf:
            return end
        key = job.id, job.attempt
        if key not in self._guessed_ends:
            self._guessed_ends[key] = self.guess_end(job, self.now)
        return self._guessed_ends[key]

    def _limit_of(self, job: Job) -> float:
        """When it is told to end."""
        assert job.lease
        is_bound = lifecycle.phase_of(job) == "running" and job.spec.is_contained and job.id not in self._table.exiting
        return job.lease.deadline if is_bound and job.lease.deadline is not None else math.inf

    def _move_on(self) -> bool:
        """Go to the next moment at which something happens. False if there is none."""
        now, running = self.now, self._state.leased.values()
        uptime = min((min(self._end_of(job), self._limit_of(job)) for job in running), default=math.inf)
        wall = min(self._table.next_round, cancellation.next_to_give_up(self._table, now))
        if min(uptime, wall) == math.inf:
            return False
        if wall - now.wall < uptime - now.uptime:
            self.now = Now(wall, now.uptime + (wall - now.wall))
        elif uptime > now.uptime:
            self.now = Now(now.wall + (uptime - now.uptime), uptime)
        return True

    def _end_what_is_due(self) -> None:
        for job in list(self._state.leased.values()):
            if self._limit_of(job) <= self.now.uptime:
                self._send(events.TimeUp(job))
            if self._end_of(job) <= self.now.uptime:
                self._end(job)

    def _end(self, job: Job) -> None:
        gpus = job.gpus
        if self._is_endless(job):
            self.has_guessed = True
        for gpu in gpus:
            self._take_off(job, gpu.uuid)
        if job.cause == "preemption":
            self._send(events.SignalReachesCommand(job))  # or its exit would count as a success
        self._send(events.KeeperReported(job, KeeperReport(exit_code=0, empty=True), has_others=False))
        for gpu in gpus:
            if not job.spec.demand.share:
                self._clear(gpu.uuid, gpu.baseline)

    def _take_off(self, job: Job, uuid: str) -> None:
        """Its processes leave the GPU, and their memory with them."""
        if (sample := self._samples.get(uuid)) is None:
            return
        own = [process for process in sample.processes or () if self._table.job_of(process, uuid) is job]
        left = tuple(process for process in sample.processes or () if process not in own)
        memory = max(0, (sample.memory_used or 0) - sum(process.memory or 0 for process in own))
        is_in_use = any(process in left for process in computing(self._table, uuid))
        utilization = sample.utilization if is_in_use or sample.utilization is None else 0
        self._samples[uuid] = replace(sample, processes=left, memory_used=memory, utilization=utilization)

    def _clear(self, uuid: str, baseline: int | None) -> None:
        """Whatever was on a GPU under its lease goes with that. Bystanders stay."""
        if (sample := self._samples.get(uuid)) is None:
            return
        left = tuple(process for process in sample.processes or () if (uuid, process.pid) in self._table.bystanders)
        memory = (baseline or 0) + sum(process.memory or 0 for process in left)
        utilization = None if sample.utilization is None else 0
        self._samples[uuid] = replace(sample, processes=left, memory_used=memory, utilization=utilization)
