"""Everything that survives a restart, with the indexes that make it quick to ask. apply.py changes it.

A GPU is in one exclusive lease, in shared ones, or in none. When it leaves a lease it becomes a vacancy, and stays one
until a reading clears it.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from gpuctl.protocol import sweep_rules
from gpud.core.state import lifecycle
from gpud.core.state.booking import Booking
from gpud.core.state.lanes import Queue
from gpud.core.state.model import AuditEvent, Gpu, Job, LeasedGpu, Notification, PastUse, UnleasedSpan, Vacancy
from gpud.core.state.out_of_service import OutOfService


@dataclass(frozen=True)
class Snapshot:
    """The state without ended jobs and audit events, which go to the history. Its field names are stored."""

    boot_id: str | None = None
    next_job: int = 1
    next_event: int = 1
    gpus: tuple[Gpu, ...] = ()
    jobs: tuple[Job, ...] = ()
    vacancies: dict[str, Vacancy] = field(default_factory=dict)
    service: OutOfService = field(default_factory=OutOfService)
    letters: tuple[Notification, ...] = ()
    last_at: float = 0
    shares: dict[str, PastUse] = field(default_factory=dict)
    protected: int = 0
    believed: float = 0
    bookings: tuple[Booking, ...] = ()
    next_booking: int = 1
    unleased: dict[str, tuple[UnleasedSpan, ...]] = field(default_factory=dict)
    proofs: dict[str, tuple[str, ...]] = field(default_factory=dict)


def load_of(job: Job) -> dict[str, int]:
    """What a live job counts for against its owner's caps. `watched` are those that no GPU keeps from running."""
    if job.parent:
        return {}
    if job.spec.batch and job.spec.demand.gpus:
        watched = 0
    elif job.sweep:
        watched = min(job.sweep.limit or sweep_rules.MAX_TASKS, job.sweep.size)
    else:
        watched = 1
    return {"jobs": 1, "bytes": job.spec.stored, "watched": watched}


class State:
    def __init__(self, snapshot: Snapshot) -> None:
        self.boot_id = snapshot.boot_id
        self.next_job = snapshot.next_job
        self.next_event = snapshot.next_event
        self.gpus = {gpu.uuid: gpu for gpu in snapshot.gpus}
        self.vacancies = dict(snapshot.vacancies)
        self.out_of_service = deepcopy(snapshot.service)
        self.notifications = dict.fromkeys(snapshot.letters)  # those still to be delivered
        self.new_notifications = OrderedDict(self.notifications)  # of those, the ones not yet handed to the notifier
        self.last_at = snapshot.last_at  # the time of the last record
        self.believed = snapshot.believed or snapshot.last_at  # see retention.py
        self.past_use = dict(snapshot.shares)  # by uid
        self.unleased = dict(snapshot.unleased)  # by user; see gpus/unleased_spans.py
        self.protected = snapshot.protected  # a job's id; see scheduler/overtaking.py
        self.bookings = {booking.id: booking for booking in snapshot.bookings}  # those that are over stay a week
        self.next_booking = snapshot.next_booking
        self.proofs = dict(snapshot.proofs)  # by driver version, the GPU models that `gpud check --suspend` passed
        self.events: list[AuditEvent] = []
        self.jobs: dict[int, Job] = {}
        # The rest are indexes into `jobs`. Each live job is in one of the first three.
        self.queue = Queue()
        self.parked: dict[int, Job] = {}  # held, postponed, deferred, waiting for other jobs, or a sweep
        self.leased: dict[int, Job] = {}  # running or ending
        self.suspended: dict[int, Job] = {}  # those of them that are in any step of a suspension
        self.owners: dict[str, Job] = {}  # by UUID, of exclusive leases
        self.sharers: dict[str, list[Job]] = {}
        self.by_key: dict[tuple[int, str], Job] = {}
        self.tasks: dict[int, dict[int, Job]] = {}  # the live ones, of each live sweep
        self.dependants: defaultdict[int, list[Job]] = defaultdict(list)
        self.retries: dict[int, list[int]] = {}  # by the job that they repeat
        self.timed_waiters: dict[int, Job] = {}  # submitted with --max-wait, or provisional
        self.deferred: dict[int, Job] = {}
        self.to_follow_up: set[int] = set()  # see jobs/followups.py
        self.loads: dict[int, Counter[str]] = {}  # by uid
        for job in snapshot.jobs:
            self.add(job)
            self.occupy(job)

    def snapshot(self) -> Snapshot:
        return replace(self.snapshot_without_jobs(), jobs=tuple(job for job in self.jobs.values() if job.ended is None))

    def snapshot_without_jobs(self) -> Snapshot:
        return Snapshot(
            self.boot_id,
            self.next_job,
            self.next_event,
            tuple(self.gpus.values()),
            (),
            dict(self.vacancies),
            deepcopy(self.out_of_service),
            tuple(self.notifications),
            self.last_at,
            dict(self.past_use),
            self.protected,
            self.believed,
            bookings=tuple(self.bookings.values()),
            next_booking=self.next_booking,
            unleased=dict(self.unleased),
            proofs=dict(self.proofs),
        )

    def launches_in_use(self) -> set[str]:
        return {job.spec.launch for job in self.jobs.values() if job.ended is None and job.spec.launch}

    def load_of_user(self, uid: int) -> Counter[str]:
        return self.loads.get(uid, Counter())

    def holders(self, uuid: str) -> list[Job]:
        return [self.owners[uuid]] if uuid in self.owners else self.sharers.get(uuid, [])

    def in_the_way(self, uuid: str, share: bool) -> list[Job]:
        """The holders of this GPU that a new job could not be beside."""
        return [job for job in self.holders(uuid) if not (share and job.spec.demand.share)]

    def protected_job(self) -> Job | None:
        return self.jobs[self.protected] if self.protected in self.queue else None

    def members(self, job: Job) -> list[Job]:
        """The jobs that run: a sweep's live tasks, or the job itself."""
        return list(self.tasks.get(job.id, {}).values()) if job.sweep else [job]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = self.by_key[job.spec.uid, job.spec.key] = job
        self.next_job = max(self.next_job, job.id + 1)
        if job.spec.uid not in self.loads:
            self.loads[job.spec.uid] = Counter()
        self.loads[job.spec.uid].update(load_of(job))
        if job.sweep:
            self.tasks[job.id] = {}
        if job.parent in self.tasks:
            self.tasks[job.parent][job.id] = job
        if job.retry_of:
            self.retries.setdefault(job.retry_of, []).append(job.id)
        if not all(id in self.jobs and self.jobs[id].live for id in job.awaits):
            job.awaits = ()
            job.doomed = "a job that it was to run after was lost in a repair of the journal"
        for id in job.awaits:
            self.dependants[id].append(job)
        self.index(job)

    def index(self, job: Job) -> None:
        """Put a job that is new or has changed in the indexes where it now belongs."""
        self.queue.discard(job)
        self.parked.pop(job.id, None)
        self.timed_waiters.pop(job.id, None)
        self.deferred.pop(job.id, None)
        if lifecycle.has_lease(job):
            self.leased[job.id] = job
        else:
            self.leased.pop(job.id, None)
        if job.suspension:
            self.suspended[job.id] = job
        else:
            self.suspended.pop(job.id, None)
        if lifecycle.is_waiting(job):
            if job.sweep or job.held or job.postponed or job.awaits or job.doomed or job.deferred or job.throttled:
                self.parked[job.id] = job
            else:
                self.queue.add(job)
            if job.deferred:
                self.deferred[job.id] = job
            if _waits_only_so_long(job):
                self.timed_waiters[job.id] = job
        if job.parent or job.sweep or job.doomed:
            self.to_follow_up.add(job.parent or job.id)

    def occupy(self, job: Job) -> None:
        for gpu in job.gpus:
            if job.spec.demand.share:
                self.sharers[gpu.uuid] = [*self.holders(gpu.uuid), job]
            else:
                self.owners[gpu.uuid] = job

    def vacate(self, job: Job, gpus: Sequence[LeasedGpu]) -> None:
        """Make these GPUs of the job's vacancies."""
        shares = job.spec.demand.share
        for gpu in gpus:
            if others := [other for other in self.holders(gpu.uuid) if other is not job]:
                self.sharers[gpu.uuid] = others
            elif shares:
                del self.sharers[gpu.uuid]
            else:
                del self.owners[gpu.uuid]
            self.vacancies[gpu.uuid] = Vacancy(job.id, gpu.baseline, self.next_event, shares)

    def audit(self, at: float, kind: str, text: str, job: int | None, user: str | None, gpus: tuple[int, ...]) -> None:
        self.events.append(AuditEvent(self.next_event, at, kind, text, job, user, gpus))
        self.next_event += 1

    def forget(self, ended: Sequence[Job], events: int) -> None:
        """Drop these jobs, and so many of the oldest audit events. The history has them now."""
        del self.events[:events]
        for job in ended:
            del self.jobs[job.id]
            if job.retry_of:
                self.retries[job.retry_of].remove(job.id)
                if not self.retries[job.retry_of]:
                    del self.retries[job.retry_of]
            key = job.spec.uid, job.spec.key
            if self.by_key.get(key) is job:
                del self.by_key[key]


def _waits_only_so_long(job: Job) -> bool:
    batch = job.spec.batch
    if batch is None or job.stints:
        return False
    return batch.max_wait is not None or (batch.provisional and not job.parent)
