"""Everything that survives a restart, and the one function that changes it.

    queued -> running -> ending -> done | failed | cancelled | timeout | lost

A job may skip `running` and `ending`, but never goes back. A GPU is in at most one live lease. When it
leaves a lease it becomes a vacancy, and stays one until a reading clears it.
"""

from dataclasses import dataclass, field, replace

from gpuctl.units import commas, count
from gpud.core.model import Event, Gpu, Hold, Job, Vacancy
from gpud.core.records import (
    Booted,
    Cleared,
    Drained,
    Ended,
    Ending,
    Exited,
    Faulted,
    GpuRecord,
    Inventory,
    JobRecord,
    Joined,
    Noted,
    Queued,
    Record,
    Released,
    Repaired,
    Restored,
    Started,
)

_APPLIES_TO = {
    Started: ("queued",),
    Joined: ("running",),
    Exited: ("running", "ending"),
    Ending: ("running", "ending"),
    Released: ("running", "ending"),
    Ended: ("queued", "running", "ending"),
}


class IllegalRecord(Exception):
    """A record that does not follow from the state. The state is unchanged."""


@dataclass(frozen=True)
class Snapshot:
    """The state without ended jobs and events, which go to the history."""

    boot_id: str | None = None
    next_job: int = 1
    next_event: int = 1
    gpus: tuple[Gpu, ...] = ()
    jobs: tuple[Job, ...] = ()
    vacancies: dict[str, Vacancy] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    drains: dict[str, str] = field(default_factory=dict)
    let_go: bool = False


class State:
    def __init__(self, snapshot: Snapshot) -> None:
        self.boot_id = snapshot.boot_id
        self.next_job = snapshot.next_job
        self.next_event = snapshot.next_event
        self.gpus = {gpu.uuid: gpu for gpu in snapshot.gpus}
        self.vacancies = dict(snapshot.vacancies)
        self.faults = dict(snapshot.faults)  # reasons by UUID, as are the drains
        self.drains = dict(snapshot.drains)
        self.let_go = snapshot.let_go
        self.jobs = {job.id: job for job in snapshot.jobs}
        self.events: list[Event] = []
        # Indexes into `jobs`.
        self.queue = {job.id: job for job in snapshot.jobs if job.state == "queued"}
        self.running = {job.id: job for job in snapshot.jobs if job.state != "queued"}
        self.owners = {hold.uuid: job for job in snapshot.jobs for hold in job.holds}
        self.by_key = {(job.spec.uid, job.spec.key): job for job in snapshot.jobs}

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.boot_id,
            self.next_job,
            self.next_event,
            tuple(self.gpus.values()),
            tuple(job for job in self.jobs.values() if job.live),
            dict(self.vacancies),
            dict(self.faults),
            dict(self.drains),
            self.let_go,
        )

    def forget_past(self) -> None:
        """Drop what a snapshot leaves out."""
        self.events = []
        self.jobs = {job.id: job for job in self.jobs.values() if job.live}
        self.by_key = {key: job for key, job in self.by_key.items() if job.live}

    def check(self, record: Record) -> None:
        """Raise IllegalRecord unless `record` can be applied."""
        if isinstance(record, Queued) and record.job in self.jobs:
            raise IllegalRecord(f"job id {record.job} is in use")
        if not isinstance(record, JobRecord):
            return
        job = self.jobs.get(record.job)
        if job is None or job.state not in _APPLIES_TO[type(record)]:
            story = "; ".join(event.text for event in self.events if event.job == record.job)
            now = job.state if job else "unknown"
            raise IllegalRecord(f"{type(record).__name__} for job {record.job}, which is {now} ({story})")
        if isinstance(record, Started):
            for hold in record.lease.holds:
                if hold.uuid in self.owners:
                    raise IllegalRecord(f"GPU {hold.index} is held by job {self.owners[hold.uuid].id}")

    def apply(self, record: Record) -> None:
        self.check(record)
        match record:
            case Booted():
                self.boot_id, self.let_go = record.boot_id, False
                self.gpus, self.vacancies, self.faults = {}, {}, {}
            case Noted():
                self._log(record.at, record.kind, record.text, record.job, record.user, record.gpus)
            case Repaired():
                self.next_job = max(self.next_job, record.next_job)
                self._log(record.at, "repaired", "the journal was repaired", None, None, ())
            case Queued():
                job = Job(record.job, record.spec, submitted=record.at)
                self.jobs[job.id] = self.queue[job.id] = self.by_key[job.spec.uid, job.spec.key] = job
                self.next_job = max(self.next_job, job.id + 1)
                self._tell(job, record.at, "queued", f"asked for {count(job.spec.demand.gpus, 'GPU')}")
            case _ if isinstance(record, JobRecord):
                self._advance(self.jobs[record.job], record)
            case _:
                self._change_gpus(record)

    def _change_gpus(self, record: GpuRecord) -> None:
        match record:
            case Inventory():
                self.gpus = {gpu.uuid: gpu for gpu in record.gpus}
            case Cleared():
                self.vacancies.pop(record.uuid, None)
            case Faulted():
                self.faults[record.uuid] = record.reason
            case Drained():
                why = f"by {record.user}" + (f": {record.reason}" if record.reason else "")
                self.drains |= dict.fromkeys(record.uuids, why)
                self.let_go |= record.let_go
                self._tell_of_gpus(record, "drained", f"drained {why}")
            case Restored():
                for uuid in record.uuids:
                    self.drains.pop(uuid, None)
                    self.faults.pop(uuid, None)
                    # The admin's word stands in for the memory sign. A reading must still show no process.
                    if vacancy := self.vacancies.get(uuid):
                        self.vacancies[uuid] = replace(vacancy, baseline=None)
                self.let_go = False
                self._tell_of_gpus(record, "restored", f"put back in service by {record.user}")

    def _tell_of_gpus(self, record: Drained | Restored, kind: str, text: str) -> None:
        indices = tuple(self.gpus[uuid].index for uuid in record.uuids if uuid in self.gpus)
        self._log(record.at, kind, f"GPU {commas(indices)} {text}" if indices else text, None, record.user, indices)

    def _advance(self, job: Job, record: JobRecord) -> None:
        match record:
            case Started():
                job.state, job.started, job.lease = "running", record.at, record.lease
                self.running[job.id] = self.queue.pop(job.id)
                for hold in job.holds:
                    self.owners[hold.uuid] = job
                    self.vacancies.pop(hold.uuid, None)
                where = f"on GPU {commas(job.indices)}" if job.holds else "with no GPU"
                self._tell(job, record.at, "started", f"started {where}")
            case Joined():
                job.guests = record.guests
                self._tell(job, record.at, "joined", f"joined by pid {record.guests[-1].pid}")
            case Exited():
                job.exit_code, job.signal = record.exit_code, record.signal
            case Ending():
                job.state, job.kill_at = "ending", record.kill_at
                job.outcome, job.reason = record.outcome, record.reason
                self._tell(job, record.at, "ending", f"ending ({record.reason})")
            case Released():
                assert job.lease
                given = [hold for hold in job.holds if hold.uuid in record.uuids]
                self._vacate(job, given)
                self._tell(job, record.at, "released", f"gave back GPU {commas(h.index for h in given)}")
                job.lease = replace(job.lease, holds=tuple(h for h in job.holds if h not in given))
            case Ended():
                job.state = job.outcome = record.outcome
                job.ended, job.reason, job.peak_gpu_memory = record.at, record.reason, record.peak_gpu_memory
                self.queue.pop(job.id, None)
                self.running.pop(job.id, None)
                self._vacate(job, list(job.holds))
                self._tell(job, record.at, record.outcome, record.reason)

    def _vacate(self, job: Job, holds: list[Hold]) -> None:
        for hold in holds:
            del self.owners[hold.uuid]
            self.vacancies[hold.uuid] = Vacancy(job.id, hold.baseline, after=self.next_event)

    def _tell(self, job: Job, at: float, kind: str, text: str) -> None:
        self._log(at, kind, text, job.id, job.spec.user, tuple(job.indices))

    def _log(self, at: float, kind: str, text: str, job: int | None, user: str | None, gpus: tuple[int, ...]) -> None:
        self.events.append(Event(self.next_event, at, kind, text, job, user, gpus))
        self.next_event += 1
