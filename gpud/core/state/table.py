"""The allocation table: the durable state, and beside it what a restart may forget.

Anyone may read it. Only the engine, and the core's functions that it calls, write to it.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from gpud.core.state.durable import State
from gpud.core.state.model import Gpu, GpuProcess, Job, Now, Process, Sample, UnleasedSpan, Usage
from gpud.core.state.policy import Policy

MAX_WINDOW = 3600.0


@dataclass
class Idleness:
    """How long a running job has left its GPUs unused. Times are uptime. See scheduler/idle_reclaim.py."""

    since: float
    warned: bool = False
    reclaim_at: float | None = None
    spared_until: float = 0  # it has just been resumed, and may be about to use its GPU


@dataclass
class MemoryWatch:
    """What the readings have shown of a job with a --gpu-mem. Times are uptime. See gpus/memory_advice.py."""

    read_at: float
    peak: int = 0  # on any one GPU
    first_used: float | None = None
    last_used: float = 0
    has_gap: bool = False
    unclear_readings: int = 0


@dataclass
class FailedLaunches:
    """Of one job or sweep, since its last start. See jobs/launch_failures.py."""

    since: float  # uptime
    count: int = 0


@dataclass(frozen=True)
class Offer:
    """GPUs set aside for a waiter until it takes them. Nothing runs on an offer, so it is not journalled."""

    uuids: tuple[str, ...]
    expires: float  # uptime
    waited_for: str | None = None


@dataclass
class Table:
    state: State
    policy: Policy = field(default_factory=Policy)
    max_watched: int = 4096  # live jobs of one user that cost the daemon descriptors
    ignores_idleness: bool = False  # as a forecast does
    unwritable: str | None = None  # why the last write to the journal failed

    # Of the rounds of scheduling.
    changes: int = 0  # counts those that bear on who starts when
    changes_planned: int = -1  # what that was at the last plan
    next_round: float = math.inf  # when a rule will decide otherwise though nothing else happens, on the wall clock
    round_was_cut: bool = False  # the last left work undone, so that others could have a turn

    # From the readings, by UUID.
    samples: dict[str, Sample] = field(default_factory=dict)
    problem: str | None = "the GPUs have not been read yet"
    driver: str | None = None  # its version
    slow: bool = False  # the reading under way is taking long
    read_after: int = 0  # the last reading began after every audit event with a lower number
    seen: set[str] = field(default_factory=set)  # the GPUs that any reading has listed
    metered: dict[str, float] = field(default_factory=dict)  # when each GPU was last read
    energy_read: dict[str, tuple[float, float]] = field(default_factory=dict)  # when, and its counter then
    # When the use and memory of each GPU changed, and to what.
    recent_use: dict[str, deque[tuple[float, int | None, int | None]]] = field(default_factory=dict)
    troubles: dict[str, tuple[str, float | None]] = field(default_factory=dict)  # see gpus/readings.py
    reported_unleased: set[tuple[str, Process]] = field(default_factory=set)  # see gpus/unleased_use.py
    # See gpus/unleased_metering.py. Times are uptime.
    unleased_from: dict[tuple[str, str], float] = field(default_factory=dict)  # by UUID and user
    unsaved_unleased: dict[str, UnleasedSpan] = field(default_factory=dict)  # by user
    # By UUID and pid; see gpus/bystanders.py.
    bystanders: dict[tuple[str, int], str] = field(default_factory=dict)  # "graphics" or "ignored"
    from_job: dict[tuple[str, int], bool] = field(default_factory=dict)

    # Of jobs that wait, by id.
    offers: dict[int, Offer] = field(default_factory=dict)
    absent: set[int] = field(default_factory=set)  # they let an offer lapse, and keep their place
    failed_launches: dict[int, FailedLaunches] = field(default_factory=dict)  # a task's are under its sweep's id
    demoted_until: dict[int, float] = field(default_factory=dict)  # by uid, after a launch that failed

    # Of jobs that have a lease, by id.
    usage: dict[int, Usage] = field(default_factory=dict)  # newer than the job's own
    gpu_processes: dict[int, list[GpuProcess]] = field(default_factory=dict)  # on any GPU, at the last reading
    early_peaks: dict[int, tuple[float, int]] = field(default_factory=dict)  # see gpus/metering.py
    memory_watches: dict[int, MemoryWatch] = field(default_factory=dict)
    idleness: dict[int, Idleness] = field(default_factory=dict)
    warned_of_overrun: set[int] = field(default_factory=set)  # see scheduler/overrun.py
    lost_caps: dict[int, str] = field(default_factory=dict)  # see gpus/caps.py
    exiting: set[int] = field(default_factory=set)  # the command has ended, and its status is about to come
    unsignalled: set[int] = field(default_factory=set)  # being ended, but no signal has reached the command
    seen_running: dict[int, float] = field(default_factory=dict)  # when last, on the wall clock
    undying: dict[int, str] = field(default_factory=dict)  # the processes that outlast SIGKILL
    moved: dict[int, float] = field(default_factory=dict)  # the part of its GPU state that has reached RAM, or left it

    @property
    def paused(self) -> str | None:
        """Why nothing is being granted."""
        if self.unwritable:
            return self.unwritable
        if self.state.out_of_service.let_go:
            return None  # the GPUs go unread because an admin drained them, and each shows as drained
        if self.problem:
            return self.problem
        return "the NVIDIA driver is slow to answer" if self.slow else None

    def managed(self) -> list[Gpu]:
        """The GPUs that may be granted, by index."""
        names = self.policy.gpus
        if names is None:
            return self.known()
        chosen = {gpu.uuid for gpu in self.known() if any(is_named(gpu, name) for name in names)}
        return [gpu for gpu in self.known() if gpu.uuid in chosen or gpu.parent in chosen]

    def known(self) -> list[Gpu]:
        return sorted(self.state.gpus.values(), key=lambda gpu: (gpu.index, -1 if gpu.slice is None else gpu.slice))

    def is_split(self, uuid: str) -> bool:
        """Whether MIG is on, so that only this GPU's slices are leased."""
        sample = self.samples.get(uuid)
        return sample is not None and sample.mig

    def driver_is_at_least(self, version: int) -> bool:
        major = (self.driver or "").partition(".")[0]
        return major.isdecimal() and int(major) >= version

    def claimants(self, uuid: str) -> list[Job]:
        """The jobs that hold this GPU, and those that have been offered it."""
        offered = [self.state.jobs[id] for id, offer in self.offers.items() if uuid in offer.uuids]
        return self.state.holders(uuid) + offered

    def averages(self, uuid: str, window: float, now: Now) -> tuple[float | None, float | None] | None:
        """Of use and memory. None until the GPU has been watched for so long."""
        use: float | None = 0
        memory: float | None = 0
        until, since = now.uptime, now.uptime - window
        for at, use_then, memory_then in reversed(self.recent_use.get(uuid, ())):
            weight = (until - max(at, since)) / window if window else 1
            use = None if use is None or use_then is None else use + weight * use_then
            memory = None if memory is None or memory_then is None else memory + weight * memory_then
            if at <= since:
                return use, memory
            until = at
        return None

    def processes_on(self, uuid: str) -> tuple[GpuProcess, ...]:
        sample = self.samples.get(uuid)
        return sample.processes if sample and sample.processes else ()

    def enclosing(self, lineage: tuple[Process, ...], cgroup: str | None) -> list[Job]:
        """The jobs that a process is in, by its cgroup or its ancestors, nearest first."""
        leases = [(job, job.lease) for job in self.state.leased.values() if job.lease]
        jobs = [job for job, lease in leases for own in lease.cgroups if f"{cgroup}/".startswith(f"{own}/")]
        for process in lineage:
            jobs += [job for job, lease in leases if process in lease.holders or process in job.guests]
        return jobs

    def job_of(self, process: GpuProcess, uuid: str) -> Job | None:
        """The job that a process on this GPU belongs to."""
        jobs = self.enclosing(process.lineage, process.cgroup)
        holders = self.state.holders(uuid)
        # A script may have several leases, so the one for this GPU comes first.
        for job in jobs:
            if any(job is holder for holder in holders):
                return job
        if jobs:
            return jobs[0]
        # A process that a script started with nohup has no ancestor in that script.
        scripts = (job for job in holders if not job.spec.is_contained and process.uid == job.spec.uid)
        return next(scripts, None)

    def usage_of(self, job: Job) -> Usage:
        return self.usage.get(job.id, job.usage)

    def is_leaving(self, job: Job) -> bool:
        """Whether a job's GPUs will come free with no further decision."""
        suspension = job.suspension
        if suspension and suspension.step == "suspending" and suspension.trouble is None:
            return True
        return job.spec.is_contained and (job.outcome is not None or job.id in self.exiting)

    def forget(self, job: int) -> None:
        """Drop what was known of a job's wait or its attempt, now that this is over."""
        self.offers.pop(job, None)
        self.absent.discard(job)
        self.usage.pop(job, None)
        self.gpu_processes.pop(job, None)
        self.early_peaks.pop(job, None)
        self.memory_watches.pop(job, None)
        self.idleness.pop(job, None)
        self.warned_of_overrun.discard(job)
        self.lost_caps.pop(job, None)
        self.exiting.discard(job)
        self.unsignalled.discard(job)
        self.seen_running.pop(job, None)
        self.undying.pop(job, None)
        self.moved.pop(job, None)


def is_named(gpu: Gpu, name: str) -> bool:
    """Whether `name` is this GPU's index, its UUID, or the start of its UUID, as CUDA allows."""
    name = name.lower()
    return name == gpu.label or (name.startswith(("gpu-", "mig-")) and gpu.uuid.lower().startswith(name))
