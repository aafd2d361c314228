"""The nouns: GPUs, what is read from them, and jobs.

These classes are also the stored format. So a field is never renamed, and a new one needs a default, which never
changes, so that older state loads.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal

from gpuctl.protocol import mentions
from gpuctl.protocol.grids import Axis

Kind = Literal["run", "shell", "request", "adopt", "submit"]
Occasion = Literal["start", "end", "fail", "held"]
Channel = Literal["mail", "webhook"]
ComputeMode = Literal["default", "exclusive", "prohibited"]
Outcome = Literal["done", "failed", "cancelled", "timeout", "lost"]
JobState = Literal["queued", "running", "ending"] | Outcome
# Why a job ends. Rules go by this, and never by the words of its reason.
Cause = Literal[
    "exit",  # its command or script ended by itself
    "release",
    "cancel",
    "time-limit",
    "preemption",
    "idle",
    "overrun",
    "max-wait",
    "unconfirmed",  # it was provisional, and the rest of its batch was not placed
    "dependency",
    "launch",  # its command could not be started
    "caller-gone",  # its gpuctl or its keeper died
    "reboot",
    "tasks",  # a sweep's last task has ended
    "repair",  # its end was in a damaged part of the journal
    "restore",  # it was suspended, and the driver could not bring its GPU state back
]
SuspendCause = Literal["request", "idle", "preemption", "booking", "slice"]
SuspendStep = Literal["suspending", "suspended", "resuming"]

MAX_NAME = 256  # characters of a job's name, or of a drain's reason
PROCESS_NAME_LENGTH = 15  # the kernel cuts a process's name there
TICKS_PER_SECOND = 100  # of a process's start time
_MAX_SHARED = 1024  # bytes; a request that is then refused must leave little behind


# Release 0.1.0 stored no cause. These are how its reasons begin, for the causes that a rule depends on.
_OLD_REASONS: dict[str, Cause] = {
    "it is preemptible, and made way for ": "preemption",
    "the machine was restarted": "reboot",
    "--max-wait ran out": "max-wait",
}


def cause_in_old_reason(reason: str) -> Cause | None:
    return next((cause for start, cause in _OLD_REASONS.items() if reason.startswith(start)), None)


@lru_cache(maxsize=256)
def _shared(value: object) -> object:
    """An equal value that is in use already, if there is one."""
    return value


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
    links: tuple[int, ...] = ()  # how close it is to the GPU of each index; see gpus/placement.py
    numa: int | None = None
    # A MIG slice has its parent's index and minor.
    parent: str | None = None
    slice: int | None = None
    profile: str | None = None
    memory_reserved: int = 0  # the part of its total that the driver keeps for itself

    @property
    def label(self) -> str:
        return str(self.index) if self.slice is None else f"{self.index}:{self.slice}"

    def sliced(self, uuid: str, number: int, profile: str, memory: int | None, reserved: int = 0) -> "Gpu":
        piece = replace(self, uuid=uuid, name=f"{self.name} MIG {profile}", parent=self.uuid, slice=number)
        return replace(piece, profile=profile, memory_total=memory, memory_reserved=reserved)


@dataclass(frozen=True, slots=True)
class GpuProcess:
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
    graphics: bool = False  # it draws, whether or not it computes too
    executable: str | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One GPU at one moment. None means unknown, never zero."""

    index: int
    gpu: Gpu | None  # None if it would not even say which GPU it is
    memory_used: int | None = None
    utilization: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    fault: str | None = None
    mig: bool = False
    memory_lingers: bool = False  # the kernel may keep its memory as a cache after a process exits
    xids: tuple[int, ...] = ()  # since the last reading
    energy: float | None = None  # joules since the driver was loaded
    compute_mode: ComputeMode = "default"  # "exclusive" lets one process at a time compute on it
    fabric_problem: str | None = None
    persistent: bool | None = None  # whether persistence mode is on
    mps: bool = False  # a process computes on it through MPS


@dataclass(frozen=True, slots=True)
class Reading:
    """All GPUs at one moment, or the reason why they cannot be read."""

    samples: tuple[Sample, ...] = ()
    problem: str | None = None
    driver: str | None = None  # its version


@dataclass(frozen=True, slots=True)
class Need:
    name: str
    count: int = 1


@dataclass(frozen=True, slots=True)
class Demand:
    gpus: int = 1
    gpu_ids: tuple[str, ...] = ()  # indices or UUIDs as asked for; whole UUIDs once admitted
    types: tuple[str, ...] = ()
    gpu_mem: int | None = None
    time: float | None = None
    grace: float | None = None
    signal: int | None = None  # a warning, sent `signal_before` seconds ahead of the time limit
    signal_before: float = 0
    gpus_max: int | None = None
    share: bool = False
    max_util: int | None = None
    window: float | None = None
    cpus: int | None = None
    ram: int | None = None
    res: tuple[Need, ...] = ()
    priority: int = 0
    preemptible: bool = False
    suspendable: bool = False
    idle: float | None = None  # its own idle limit

    @property
    def needs(self) -> dict[str, int]:
        """Its host resources. No admin's name can begin with a dash."""
        if not (self.cpus or self.ram or self.res):
            return {}
        named = {need.name: need.count for need in self.res if need.count}
        built_in = {name: amount for name, amount in (("--cpus", self.cpus), ("--ram", self.ram)) if amount}
        return built_in | named


@dataclass(frozen=True, slots=True)
class Span:
    """Task numbers, `last` included."""

    first: int
    last: int
    step: int = 1

    @property
    def tasks(self) -> range:
        return range(self.first, self.last + 1, self.step)


@dataclass(frozen=True)
class Sweep:
    spans: tuple[Span, ...]  # in rising order
    limit: int | None = None  # tasks at a time
    axes: tuple[Axis, ...] = ()  # of its grid
    max_failures: int | None = None

    @cached_property
    def size(self) -> int:
        return sum(len(span.tasks) for span in self.spans)


@dataclass(frozen=True, slots=True)
class Param:
    name: str
    value: bytes


@dataclass(frozen=True, slots=True)
class Batch:
    """The options that only a submitted job has."""

    log: bytes  # its path, which may hold {task}, and the other placeholders if `fills_logs` is set
    own_log: bool = False  # `log` is only the start of the path, and the job's id completes it
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    retries: int = 0
    restart: bool = True
    tty: bool = False
    max_wait: float | None = None
    sweep: Sweep | None = None
    task: int | None = None
    whole: bool = False  # all its tasks start now, or none does
    provisional: bool = False  # GPUs are set aside for it, but it starts only once confirmed
    begin: float | None = None  # it does not start before then
    hold: bool = False  # it is held from the start
    error_log: bytes | None = None  # for stderr, if that does not go to `log`
    fills_logs: bool = False  # releases before 0.4.0 left all placeholders but {task} in a log's path
    overwrite: bool = False  # its first attempt empties its logs
    params: tuple[Param, ...] = ()  # of a grid's task
    snapshot: bytes | None = None  # the folder with the copy of its code
    commit: str | None = None
    dirty: bool | None = None
    retry_of: int | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    """What was asked for, and by whom."""

    key: str  # chosen by the client, so that a repeated request makes no second job
    kind: Kind
    uid: int
    user: str
    demand: Demand
    client: Process | None  # the gpuctl that waits for it; a submitted job has none
    script: tuple[Process, ...] = ()  # for `request` and `adopt`: the processes that hold the lease
    command: tuple[bytes, ...] = ()
    cwd: bytes | None = None
    name: str | None = None
    inside: tuple[int, ...] = ()  # the jobs whose GPUs the caller's script held when it asked
    batch: Batch | None = None
    notify: tuple[Occasion, ...] = ()
    channels: tuple[Channel, ...] = ()
    launch: str | None = None  # the name under which its owner's identity and environment are stored
    stored: int = 0  # their size, and its command's
    groups: tuple[str, ...] = ()  # those of its owner's that had limits of their own
    site_priority: int = 0  # a --priority that an admin gave

    def __post_init__(self) -> None:
        """The jobs of a long queue are mostly alike, so they share what is equal."""
        demand, batch = self.demand, self.batch
        texts = (*demand.types, *demand.gpu_ids, *(need.name for need in demand.res))
        sizes = {"kind": 0, "user": 0, "cwd": len(self.cwd or b""), "demand": len(texts) + sum(map(len, texts))}
        if batch and not (batch.sweep or batch.after or batch.after_any or batch.params):
            sizes["batch"] = sum(len(text or "") for text in (batch.log, batch.error_log, batch.snapshot, batch.commit))
        for name, size in sizes.items():
            if size <= _MAX_SHARED:
                object.__setattr__(self, name, _shared(getattr(self, name)))
        words = (_shared(word) if len(word) <= _MAX_SHARED else word for word in self.command[:8])
        object.__setattr__(self, "command", (*words, *self.command[8:]))

    @property
    def is_contained(self) -> bool:
        """Whether gpuctl starts the job's processes. gpud never moves or signals any others."""
        return self.kind not in ("request", "adopt")


@dataclass(frozen=True, slots=True)
class LeasedGpu:
    """One GPU of a lease. `baseline` is its unexplained memory at the grant."""

    uuid: str
    index: int
    baseline: int | None = None


@dataclass(frozen=True, slots=True)
class Share:
    """What holds a sharer to its part of each GPU: a cap in the driver, or else only its variables."""

    gpu_memory: int  # what CUDA reports as the total of its largest GPU; 0 if that is unknown
    capped: bool = False
    cap_problem: str | None = None  # why a job with a --gpu-mem has no cap


@dataclass(frozen=True, slots=True)
class Lease:
    holds: tuple[LeasedGpu, ...]  # its GPUs
    holders: tuple[Process, ...]  # the job ends when the last of them dies
    grace: float
    command: Process | None = None  # None unless the job is contained
    deadline: float | None = None  # uptime
    port: int | None = None
    cgroup: str | None = None
    fenced: bool = False  # whether a device filter hides the other GPUs from it
    begun: float = 0  # uptime; each suspension moves it on, so that the time limit does not count that
    enforced: tuple[str, ...] = ()  # the host resources that its cgroup holds it to
    share: Share | None = None  # releases before 0.4.0 gave a sharer neither a cap nor variables
    by_uuid: bool = False  # CUDA's numbers may not have been the driver's at the grant
    resumed: Now | None = None  # when it last got its GPU back
    containers: str | None = None  # a second cgroup, for Docker's containers. It is made when the job asks for it

    @property
    def cgroups(self) -> list[str]:
        return [name for name in (self.cgroup, self.containers) if name]


@dataclass(frozen=True, slots=True)
class Suspension:
    """A job's GPU state is in RAM, or on its way there or back. gpud/core/suspension has the rules.

    Only in the step "suspended" has the lease no GPU. Times are uptime, since no suspension outlasts a reboot.
    """

    cause: SuspendCause
    reason: str
    process: Process  # the job's one CUDA process, unless `memory` is 0
    gpu: LeasedGpu
    memory: int  # 0 if it has no CUDA process, or no longer
    room: int  # the free GPU memory without which no restore is tried
    clock_stopped: float  # its time limit does not count the time since then
    wanted: float | None = None  # since when it has been in line to go on
    hands_on: bool = False  # it makes way for a waiter, and no job has had its GPU since
    by_admin: bool = False  # then its owner cannot resume it
    step: SuspendStep = "suspending"
    since: float | None = None  # when it gave up its GPU, on the wall clock
    put_offs: int = 0  # how often a restore was called off before it began
    retry_at: float = 0
    # The rest is about the step that is under way.
    caller: Process | None = None  # the child that is calling the driver, until its answer is known
    caller_deadline: float = 0
    calls: int = 0
    in_doubt: bool = False  # an earlier call may have changed something, or still be at work
    trouble: str | None = None  # why the last call did not get there


@dataclass(frozen=True, slots=True)
class SuspendFailure:
    why: str
    retry_at: float | None  # when gpud may try again by itself, on the wall clock; None for never


@dataclass(frozen=True, slots=True)
class Stint:
    """A time for which a job held one set of GPUs."""

    begun: float
    ended: float
    gpus: tuple[int, ...]

    @property
    def gpu_seconds(self) -> float:
        return max(0, self.ended - self.begun) * len(self.gpus)


@dataclass(frozen=True, slots=True)
class Usage:
    observed: float = 0  # GPU-seconds for which the use is known
    busy: float = 0  # those of them in which a kernel ran
    energy: float | None = None  # joules
    peak_gpu_memory: int | None = None
    peak_ram: int | None = None
    partial: bool = False  # the job ran for a time while no daemon measured it
    idle: float | None = None  # GPU-seconds in which its GPUs did no work; release 0.1.0 did not measure them
    peak_on_one_gpu: int | None = None  # set at the end of a job with a --gpu-mem, if it was measured well enough

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            self.observed + other.observed,
            self.busy + other.busy,
            other.energy if self.energy is None else self.energy + (other.energy or 0),
            max(self.peak_gpu_memory or 0, other.peak_gpu_memory or 0) or None,
            max(self.peak_ram or 0, other.peak_ram or 0) or None,
            self.partial or other.partial,
            other.idle if self.idle is None else self.idle + (other.idle or 0),
        )


@dataclass(slots=True)
class Progress:
    """How far a sweep has come."""

    last: int = -1  # the tasks up to this one have become jobs
    early: list[int] = field(default_factory=list)  # and these, out of turn
    ended: dict[str, int] = field(default_factory=dict)  # how many, by outcome
    unfinished: list[int] = field(default_factory=list)  # the tasks that ended without success
    first_failure: int | None = None  # that task's job id
    first_reason: str | None = None
    gpu_seconds: float = 0
    forgiven: int = 0  # the failures from before it was last let go, which --max-failures does not count

    @property
    def failures(self) -> int:
        return sum(number for outcome, number in self.ended.items() if outcome not in ("done", "cancelled"))


@dataclass(slots=True)
class Job:
    id: int
    spec: Spec
    submitted: float
    state: JobState = "queued"  # see lifecycle.py
    lease: Lease | None = None
    started: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None  # known as soon as the job is ending
    reason: str | None = None
    kill_at: float | None = None  # uptime
    exit_code: int | None = None
    signal: int | None = None
    guests: tuple[Process, ...] = ()  # the processes that joined by `exec`
    warned: bool = False  # its --signal has been sent
    attempt: int = 1
    retried: int = 0  # the attempts that --retries paid for
    held: bool = False
    awaits: tuple[int, ...] = ()  # the jobs that must end first
    doomed: str | None = None  # why it never can start
    parent: int | None = None  # the sweep that it is a task of
    progress: Progress | None = None
    stints: tuple[Stint, ...] = ()  # those that are over
    usage: Usage = Usage()
    overtaken: float | None = None  # since when; see scheduler/overtaking.py
    protected: float | None = None  # likewise
    keep_until: float | None = None  # it is not reclaimed as idle before then
    signalled: bool = False  # it is ending, and its SIGTERM has reached a handler
    postponed: str | None = None  # why its last launch failed, until it is tried again; or why gpud has held it
    admin_set: tuple[str, ...] = ()  # which of "held", "priority" and "time" an admin has decided
    queued_uptime: float | None = None  # of a job that waits only so long; below 0 if that was before this boot
    last_seen: float = 0  # the last time at which it is known to have run
    cause: Cause | None = None  # of its outcome
    deferred: bool = False  # its --begin has not come
    waited_for: str | None = None  # what was in its way last, before it started
    suspension: Suspension | None = None
    suspensions: tuple[Stint, ...] = ()  # the times for which it was suspended, and that are over
    suspend_failure: SuspendFailure | None = None  # the last
    throttled: bool = False  # a task that was queued before its sweep's limit was lowered, and is now beyond it
    code_changed: str | None = None  # how its repository changed while it waited
    lingering: bool = False  # its command has ended, and it goes on while its containers run

    def __post_init__(self) -> None:
        if self.reason and self.cause is None:
            self.cause = cause_in_old_reason(self.reason)

    @property
    def sweep(self) -> Sweep | None:
        return self.spec.batch.sweep if self.spec.batch else None

    @property
    def task(self) -> int | None:
        return self.spec.batch.task if self.spec.batch else None

    @property
    def params(self) -> dict[str, bytes]:
        return {param.name: param.value for param in self.spec.batch.params} if self.spec.batch else {}

    @property
    def retry_of(self) -> int | None:
        return self.spec.batch.retry_of if self.spec.batch else None

    @property
    def provisional(self) -> bool:
        return bool(self.spec.batch and self.spec.batch.provisional)

    @property
    def begin(self) -> float | None:
        return self.spec.batch.begin if self.spec.batch else None

    @property
    def waits_since(self) -> float:
        """The time before its --begin earns it nothing."""
        batch = self.spec.batch
        return max(self.submitted, batch.begin) if batch and batch.begin else self.submitted

    @property
    def ref(self) -> str:
        """The id as people write it: 12.3 for task 3 of sweep 12."""
        return f"{self.parent}.{self.task}" if self.parent else str(self.id)

    @property
    def marked_ref(self) -> str:
        """`ref`, for a sentence that a client may show. See gpuctl/protocol/mentions.py."""
        return mentions.job(self.ref)

    @property
    def marked_id(self) -> str:
        return mentions.job(self.id)

    @property
    def open_since(self) -> float:
        """When the stint that is under way began."""
        resumed = self.lease.resumed.wall if self.lease and self.lease.resumed else 0
        return max(self.started or 0, self.stints[-1].ended if self.stints else 0, resumed)

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def is_made_up(self) -> bool:
        """Whether it only stands for a task that has not become a job, and so has its sweep's id."""
        return self.id == self.parent

    @property
    def gpus(self) -> tuple[LeasedGpu, ...]:
        """Those of its lease, or of its last one if it has ended. A job that is suspended has none."""
        return self.lease.holds if self.lease else ()

    @property
    def indices(self) -> list[int]:
        return [gpu.index for gpu in self.gpus]

    @property
    def exited(self) -> bool:
        return self.exit_code is not None or self.signal is not None

    @property
    def label(self) -> str:
        """As in "alice #41", for a sentence."""
        return f"{self.spec.user} #{self.marked_ref}"


@dataclass(frozen=True, slots=True)
class Vacancy:
    """A GPU that a job has left, and that no reading has yet shown to be clean."""

    job: int
    baseline: int | None
    after: int  # only a reading begun after this event counts
    shared: bool = False  # others may rightly be there


@dataclass(frozen=True, slots=True)
class PastUse:
    """What fairness remembers of a user. See past_use.py."""

    used: float = 0  # GPU-seconds, faded up to `at`
    at: float = 0
    lengths: float = 0  # these two give the usual length of their jobs
    runs: float = 0
    served: dict[str, float] = field(default_factory=dict)  # when a job last started, by its number of GPUs


@dataclass(frozen=True, slots=True)
class UnleasedSpan:
    """A time in which a user computed on GPUs with no lease. See gpus/unleased_spans.py."""

    begun: float
    ended: float
    gpu_seconds: float


@dataclass(frozen=True, slots=True)
class Notification:
    """A mail or webhook call that has yet to be delivered."""

    job: int
    occasion: Occasion
    channel: Channel


@dataclass(frozen=True, slots=True)
class AuditEvent:
    """A line of the audit trail."""

    seq: int
    time: float
    kind: str
    text: str
    job: int | None = None
    user: str | None = None
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class AuditFilter:
    job: int | None = None
    user: str | None = None
    since: float | None = None

    def passes(self, event: AuditEvent) -> bool:
        return (
            self.job in (None, event.job)
            and self.user in (None, event.user)
            and (self.since is None or event.time >= self.since)
        )


@dataclass(frozen=True, slots=True)
class JobFilter:
    """Picks ended jobs. With `tasks`, a sweep's tasks stand in its place."""

    user: str | None = None
    since: float | None = None
    tasks: bool = False

    def passes(self, job: Job) -> bool:
        is_left_out = job.sweep if self.tasks else job.parent
        return (
            job.ended is not None
            and not is_left_out
            and self.user in (None, job.spec.user)
            and (self.since is None or job.ended >= self.since)
        )
