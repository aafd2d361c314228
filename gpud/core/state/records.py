"""The records of the journal. Each states a decision already taken, so replay decides nothing again.

A record is stored as its tag and its fields, so neither is ever renamed. lifecycle.py says which records a job may get.
"""

from dataclasses import dataclass
from typing import Any

from gpud.core.state import codec
from gpud.core.state.booking import Booking
from gpud.core.state.model import (
    Cause,
    Demand,
    Gpu,
    Job,
    Lease,
    LeasedGpu,
    Notification,
    Now,
    Outcome,
    Process,
    Spec,
    SuspendFailure,
    Suspension,
    UnleasedSpan,
    Usage,
)


@dataclass(frozen=True, slots=True)
class Booted:
    """The machine has a new boot id. Remembered pids mean nothing now."""

    at: float
    boot_id: str


@dataclass(frozen=True, slots=True)
class Inventory:
    """The GPUs as last listed, kept so that a daemon that starts with a broken driver still knows them."""

    at: float
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True, slots=True)
class Queued:
    at: float
    job: int
    spec: Spec
    awaits: tuple[int, ...] = ()
    doomed: str | None = None
    uptime: float | None = None


@dataclass(frozen=True, slots=True)
class Split:
    """A task of a sweep becomes a job."""

    at: float
    job: int
    sweep: int
    task: int
    early: bool = False


@dataclass(frozen=True, slots=True)
class Updated:
    """None leaves a thing as it is."""

    at: float
    job: int
    user: str
    time: float | None = None
    held: bool | None = None
    priority: int | None = None
    site_priority: int | None = None
    keep: float | None = None
    by_admin: bool = False
    demand: Demand | None = None  # of a job that waits, but for its time and priority
    limit: int | None = None  # a sweep's tasks at a time
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Throttled:
    """A task steps out of the line because its sweep's limit was lowered, or back into it."""

    at: float
    job: int
    on: bool


@dataclass(frozen=True, slots=True)
class Postponed:
    """Its launch failed through no fault of its command. It is out of the line until Resumed, or let go."""

    at: float
    job: int
    reason: str
    gave_up: bool = False  # it is held too


@dataclass(frozen=True, slots=True)
class Resumed:
    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Due:
    """Its --begin has come."""

    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Confirmed:
    """A provisional job may start, and so may its tasks. It is one record, so that a crash cannot part them."""

    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Overtaken:
    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Protected:
    """From now on, what this job needs is kept for it."""

    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Started:
    """`uid`, `key` and `share` repeat the job's, so that a repair can keep the lease even if its Queued is lost."""

    at: float
    job: int
    lease: Lease
    uid: int
    key: str
    command: tuple[bytes, ...] | None = None  # for a line of a --file, which only the runner reads
    share: bool = False
    waited_for: str | None = None
    code_changed: str | None = None


@dataclass(frozen=True, slots=True)
class Warned:
    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Measured:
    at: float
    job: int
    usage: Usage


@dataclass(frozen=True, slots=True)
class Joined:
    """`guests` replaces the job's list, so that the dead drop out of it."""

    at: float
    job: int
    guests: tuple[Process, ...]


@dataclass(frozen=True, slots=True)
class Enclosed:
    """The job has got a cgroup for its containers."""

    at: float
    job: int
    containers: str


@dataclass(frozen=True, slots=True)
class Lingering:
    """The job's containers have outlived its command."""

    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Exited:
    """The command has ended. Processes that it started may still run."""

    at: float
    job: int
    exit_code: int | None
    signal: int | None


@dataclass(frozen=True, slots=True)
class Ending:
    """The job's processes get SIGTERM now, and SIGKILL at `kill_at`."""

    at: float
    job: int
    outcome: Outcome
    reason: str
    kill_at: float
    cause: Cause | None = None


@dataclass(frozen=True, slots=True)
class Signalled:
    """The SIGTERM of an Ending has reached a handler, so the next daemon must not send it again."""

    at: float
    job: int


@dataclass(frozen=True, slots=True)
class Released:
    """A script gave back some of its GPUs, and keeps the others."""

    at: float
    job: int
    uuids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Suspending:
    """The job's GPU state is to be moved to RAM. It keeps its GPU until that is done."""

    at: float
    job: int
    suspension: Suspension


@dataclass(frozen=True, slots=True)
class Calling:
    """This child of the daemon may now call the driver for the job. No other does while it lives."""

    at: float
    job: int
    caller: Process
    deadline: float  # uptime


@dataclass(frozen=True, slots=True)
class Stalled:
    """A call left the job's GPU state in doubt, or half way. The job keeps its GPU, and the driver is asked again."""

    at: float
    job: int
    trouble: str


@dataclass(frozen=True, slots=True)
class Suspended:
    """The job's GPU state is in RAM and its fence is shut, so it gives up its GPU."""

    at: float
    job: int
    put_off: str | None = None  # why a restore was called off before it began
    retry_at: float = 0  # uptime


@dataclass(frozen=True, slots=True)
class Wanted:
    """A suspended job is in line to go on."""

    at: float
    job: int
    uptime: float
    user: str | None  # who asked for that; None if its CUDA process has gone


@dataclass(frozen=True, slots=True)
class Resuming:
    """The job has its GPU again, and its state is to be moved back."""

    at: float
    job: int
    uptime: float
    gpu: LeasedGpu
    failure: SuspendFailure | None = None  # if this undoes a suspension that did not work


@dataclass(frozen=True, slots=True)
class Unsuspended:
    """The job has its GPU, and nothing more is to be moved."""

    at: float
    job: int
    uptime: float
    failure: SuspendFailure | None = None


@dataclass(frozen=True, slots=True)
class Proved:
    """`gpud check --suspend` has passed for these GPU models under this driver, and for no others."""

    at: float
    driver: str
    models: tuple[str, ...]
    user: str


@dataclass(frozen=True, slots=True)
class Ended:
    at: float
    job: int
    outcome: Outcome
    reason: str
    usage: Usage | None = None
    cause: Cause | None = None


@dataclass(frozen=True, slots=True)
class Requeued:
    """An attempt is over, and the job waits for its next."""

    at: float
    job: int
    reason: str
    retry: bool  # whether it counts against --retries
    usage: Usage


@dataclass(frozen=True, slots=True)
class Notified:
    """A notification has been delivered, or given up on."""

    at: float
    letter: Notification  # the name under which it is stored


@dataclass(frozen=True, slots=True)
class Cleared:
    """A reading showed that the last holder has left this GPU."""

    at: float
    uuid: str


@dataclass(frozen=True, slots=True)
class Faulted:
    at: float
    uuid: str
    reason: str


@dataclass(frozen=True, slots=True)
class Drained:
    """With no `uuids` it is the whole machine, and NVML stays closed until the next Restored or Booted."""

    at: float
    uuids: tuple[str, ...]
    user: str
    reason: str


@dataclass(frozen=True, slots=True)
class Restored:
    """An admin has put these GPUs back in service, whatever had taken them out."""

    at: float
    uuids: tuple[str, ...]
    user: str
    machine: bool = False  # the drain of the whole machine ends too


@dataclass(frozen=True, slots=True)
class Identified:
    """A GPU has given its UUID at last. What an admin decided under the made-up one holds for it."""

    at: float
    made_up: str
    uuid: str


@dataclass(frozen=True, slots=True)
class Noted:
    """An event for the audit trail that changes no state."""

    at: float
    kind: str
    text: str
    job: int | None = None
    user: str | None = None
    gpus: tuple[int, ...] = ()
    tell: tuple[int, ...] = ()  # the jobs whose users should see it at once


@dataclass(frozen=True, slots=True)
class Repaired:
    """Ids below `next_job` may have been given out in a part of the journal that was lost."""

    at: float
    next_job: int


@dataclass(frozen=True, slots=True)
class Clocked:
    """The wall clock is believed up to this time; see retention.py."""

    at: float
    believed: float


@dataclass(frozen=True, slots=True)
class Booked:
    """A booking as it now is, whether new or changed."""

    at: float
    booking: Booking
    news: str | None = None  # for the audit trail
    tell: bool = False  # its owner should hear the news at once
    charge: float = 0  # GPU-seconds that count in its owner's fair share


@dataclass(frozen=True, slots=True)
class BookingForgotten:
    at: float
    id: int


@dataclass(frozen=True, slots=True)
class Tallied:
    """`spans` take the place of the slice `start:stop` of this user's unleased use."""

    at: float
    user: str
    start: int
    stop: int
    spans: tuple[UnleasedSpan, ...]


SuspensionRecord = Suspending | Calling | Stalled | Suspended | Wanted | Resuming | Unsuspended
JobRecord = (
    Updated
    | Throttled
    | Postponed
    | Resumed
    | Due
    | Confirmed
    | Overtaken
    | Protected
    | Started
    | Warned
    | Measured
    | Joined
    | Enclosed
    | Lingering
    | Exited
    | Ending
    | Signalled
    | Released
    | Ended
    | Requeued
    | SuspensionRecord
)
GpuRecord = Inventory | Cleared | Faulted | Drained | Restored | Identified | Proved
BookingRecord = Booked | BookingForgotten
Record = (
    Booted | Queued | Split | JobRecord | GpuRecord | BookingRecord | Notified | Noted | Repaired | Clocked | Tallied
)

_BY_TAG: dict[str, type[Record]] = {
    "booted": Booted,
    "inventory": Inventory,
    "queued": Queued,
    "split": Split,
    "updated": Updated,
    "postponed": Postponed,
    "throttled": Throttled,
    "resumed": Resumed,
    "due": Due,
    "confirmed": Confirmed,
    "overtaken": Overtaken,
    "protected": Protected,
    "started": Started,
    "warned": Warned,
    "measured": Measured,
    "joined": Joined,
    "enclosed": Enclosed,
    "lingering": Lingering,
    "exited": Exited,
    "ending": Ending,
    "signalled": Signalled,
    "released": Released,
    "ended": Ended,
    "requeued": Requeued,
    "posted": Notified,
    "cleared": Cleared,
    "faulted": Faulted,
    "drained": Drained,
    "restored": Restored,
    "identified": Identified,
    "booked": Booked,
    "booking-forgotten": BookingForgotten,
    "noted": Noted,
    "repaired": Repaired,
    "clocked": Clocked,
    "tallied": Tallied,
    "suspending": Suspending,
    "calling": Calling,
    "stalled": Stalled,
    "suspended": Suspended,
    "wanted": Wanted,
    "resuming": Resuming,
    "unsuspended": Unsuspended,
    "proved": Proved,
}
_TAGS = {kind: tag for tag, kind in _BY_TAG.items()}


def note_to_owner(job: Job, kind: str, text: str, now: Now) -> Noted:
    """A line of the audit trail about a job, which its owner also sees at once."""
    return Noted(now.wall, kind, text, job.id, job.spec.user, tuple(job.indices), tell=(job.id,))


def dump(record: Record) -> dict[str, Any]:
    return {"record": _TAGS[type(record)], **codec.dump(record)}


def load(data: Any) -> Record:
    fields = dict(data) if isinstance(data, dict) else {}
    tag = fields.pop("record", None)
    if not isinstance(tag, str) or tag not in _BY_TAG:
        raise codec.Mismatch(f"record {tag!r} is unknown")
    return codec.load(_BY_TAG[tag], fields)
