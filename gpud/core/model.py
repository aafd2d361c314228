"""The nouns: GPUs, what is read from them, and jobs.

These classes are also the stored format. A new field needs a default, so that older state still loads.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["run", "shell", "request", "adopt"]
Outcome = Literal["done", "failed", "cancelled", "timeout", "lost"]
JobState = Literal["queued", "running", "ending"] | Outcome


@dataclass(frozen=True, slots=True)
class Now:
    """A moment on two clocks. Deadlines use `uptime`, which nobody can set and a restart does not reset."""

    wall: float
    uptime: float


@dataclass(frozen=True, slots=True)
class Process:
    """One process of the current boot. The start time, in ticks, tells it from later users of its pid."""

    pid: int
    start: int


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: str
    index: int
    name: str
    memory_total: int | None = None
    simulated: bool = False
    minor: int | None = None  # /dev/nvidiaN follows the minor number, which need not be the index


@dataclass(frozen=True, slots=True)
class Tenant:
    """A process that the driver lists on a GPU."""

    pid: int
    memory: int | None = None
    compute: bool = True
    name: str | None = None
    uid: int | None = None
    user: str | None = None
    lineage: tuple[Process, ...] = ()  # itself, then its ancestors
    cgroup: str | None = None
    container: str | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One GPU at one moment. None means unknown, never zero."""

    index: int
    gpu: Gpu | None  # None if it would not even say which GPU it is
    memory_used: int | None = None
    utilization: int | None = None
    tenants: tuple[Tenant, ...] | None = None
    fault: str | None = None
    mig: bool = False
    memory_lingers: bool = False  # the kernel may keep its memory as a cache after a process exits
    xids: tuple[int, ...] = ()  # since the last reading


@dataclass(frozen=True, slots=True)
class Reading:
    """All GPUs at one moment, or the reason why they cannot be read."""

    samples: tuple[Sample, ...] = ()
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Demand:
    gpus: int = 1
    gpu_ids: tuple[str, ...] = ()  # indices or UUIDs as asked for; whole UUIDs once admitted
    types: tuple[str, ...] = ()
    gpu_mem: int | None = None
    time: float | None = None
    grace: float | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    """What was asked for, and by whom."""

    key: str  # chosen by the client, so that a repeated request makes no second job
    kind: Kind
    uid: int
    user: str
    demand: Demand
    client: Process  # the gpuctl that asked
    script: tuple[Process, ...] = ()  # for `request` and `adopt`: the processes that hold the lease
    command: tuple[bytes, ...] = ()
    cwd: bytes | None = None
    name: str | None = None
    inside: tuple[int, ...] = ()  # the jobs whose GPUs the caller's script held when it asked

    @property
    def is_contained(self) -> bool:
        """Whether gpuctl starts the job's processes. gpud never moves or signals any others."""
        return self.kind not in ("request", "adopt")


@dataclass(frozen=True, slots=True)
class Hold:
    """One GPU of a lease. `baseline` is its unexplained memory at the grant."""

    uuid: str
    index: int
    baseline: int | None = None


@dataclass(frozen=True, slots=True)
class Lease:
    holds: tuple[Hold, ...]
    holders: tuple[Process, ...]  # the job ends when the last of them dies
    grace: float
    command: Process | None = None  # None unless the job is contained
    deadline: float | None = None  # uptime
    port: int | None = None
    cgroup: str | None = None
    fenced: bool = False  # whether a device filter hides the other GPUs from it


@dataclass(slots=True)
class Job:
    id: int
    spec: Spec
    submitted: float
    state: JobState = "queued"
    lease: Lease | None = None
    started: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None  # known as soon as the job is ending
    reason: str | None = None
    kill_at: float | None = None  # uptime
    exit_code: int | None = None
    signal: int | None = None
    peak_gpu_memory: int | None = None
    guests: tuple[Process, ...] = ()  # the processes that joined by `exec`

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def holds(self) -> tuple[Hold, ...]:
        return self.lease.holds if self.lease else ()

    @property
    def indices(self) -> list[int]:
        return [hold.index for hold in self.holds]

    @property
    def exited(self) -> bool:
        return self.exit_code is not None or self.signal is not None

    @property
    def label(self) -> str:
        return f"{self.spec.user} #{self.id}"


@dataclass(frozen=True, slots=True)
class Vacancy:
    """A GPU that a job has left, and that no reading has yet shown to be clean."""

    job: int
    baseline: int | None
    after: int  # only a reading begun after this event counts


@dataclass(frozen=True, slots=True)
class Event:
    """A line of the audit trail."""

    seq: int
    time: float
    kind: str
    text: str
    job: int | None = None
    user: str | None = None
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class EventFilter:
    job: int | None = None
    user: str | None = None
    since: float | None = None

    def passes(self, event: Event) -> bool:
        return (
            self.job in (None, event.job)
            and self.user in (None, event.user)
            and (self.since is None or event.time >= self.since)
        )
