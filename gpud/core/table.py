"""The allocation table: the durable state, and beside it what a restart may forget."""

from dataclasses import dataclass, field

from gpud.core.model import Gpu, Job, Process, Sample, Tenant, Usage
from gpud.core.state import State


@dataclass(frozen=True)
class Policy:
    """The settings that bear on decisions."""

    gpus: tuple[str, ...] | None = None  # indices or UUIDs to manage; None for all
    grace: float = 30
    max_grace: float = 600
    fatal_xids: tuple[int, ...] | None = None  # None for the usual ones
    restart_after_reboot: bool = True


@dataclass(frozen=True)
class Offer:
    """GPUs set aside for a waiter until it takes them. Nothing runs on an offer, so it is not journalled."""

    uuids: tuple[str, ...]
    expires: float  # uptime


@dataclass
class Table:
    state: State
    policy: Policy = field(default_factory=Policy)
    most_watched: int = 4096  # live jobs of one user that cost the daemon descriptors

    # From the last reading.
    samples: dict[str, Sample] = field(default_factory=dict)
    problem: str | None = "the GPUs have not been read yet"
    read_after: int = 0  # the reading began after every event with a lower number
    seen: set[str] = field(default_factory=set)  # the GPUs that any reading has listed
    usage: dict[int, Usage] = field(default_factory=dict)  # of running jobs, newer than their own
    metered: dict[str, tuple[float, float | None]] = field(default_factory=dict)  # when, and the energy then
    troubles: dict[str, tuple[str, float | None]] = field(default_factory=dict)  # see readings.py
    trespassers: set[tuple[str, Process]] = field(default_factory=set)  # those already reported

    slow: bool = False  # the reading under way is taking long
    unwritable: str | None = None  # why the last write to the journal failed

    offers: dict[int, Offer] = field(default_factory=dict)
    absent: set[int] = field(default_factory=set)  # waiters that let an offer lapse; they keep their place

    @property
    def paused(self) -> str | None:
        """Why nothing is being granted."""
        if self.state.let_go:
            return self.unwritable
        return self.unwritable or self.problem or ("the NVIDIA driver is slow to answer" if self.slow else None)

    def managed(self) -> list[Gpu]:
        """The GPUs that may be granted, by index."""
        names = self.policy.gpus
        return [gpu for gpu in self.known() if names is None or any(is_named(gpu, name) for name in names)]

    def known(self) -> list[Gpu]:
        return sorted(self.state.gpus.values(), key=lambda gpu: gpu.index)

    def offered(self, uuid: str) -> Job | None:
        return next((self.state.jobs[id] for id, offer in self.offers.items() if uuid in offer.uuids), None)

    def tenants(self, uuid: str) -> tuple[Tenant, ...]:
        sample = self.samples.get(uuid)
        return (sample.tenants if sample else None) or ()

    def enclosing(self, lineage: tuple[Process, ...], cgroup: str | None) -> list[Job]:
        """The running jobs that a process is in, by its cgroup or its ancestors, nearest first."""
        leases = [(job, job.lease) for job in self.state.running.values() if job.lease]
        jobs = [job for job, lease in leases if lease.cgroup and f"{cgroup}/".startswith(f"{lease.cgroup}/")]
        for process in lineage:
            jobs += [job for job, lease in leases if process in lease.holders or process in job.guests]
        return jobs

    def job_of(self, tenant: Tenant, uuid: str) -> Job | None:
        """The job that a process on this GPU belongs to. A script may hold several leases."""
        jobs = self.enclosing(tenant.lineage, tenant.cgroup)
        owner = self.state.owners.get(uuid)
        if any(job is owner for job in jobs):
            return owner
        # A script's processes are its own affair, and one started with nohup has no ancestor in it.
        if owner and not owner.spec.is_contained and tenant.uid == owner.spec.uid and not jobs:
            return owner
        return next(iter(jobs), None)

    def usage_of(self, job: Job) -> Usage:
        return self.usage.get(job.id, job.usage)

    def forget(self, job: int) -> None:
        """Drop what was kept for a job that has started or ended."""
        self.offers.pop(job, None)
        self.usage.pop(job, None)
        self.absent.discard(job)


def is_named(gpu: Gpu, name: str) -> bool:
    """Whether `name` is this GPU's index, its UUID, or the start of its UUID, as CUDA allows."""
    name = name.lower()
    return name == str(gpu.index) or (name.startswith("gpu-") and gpu.uuid.lower().startswith(name))
