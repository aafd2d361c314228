"""What there is to give out: GPUs, room on shared ones, and host resources.

Granting, explaining and forecasting all ask a `Capacity`, so a reason is always the real one.
"""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import islice
from operator import attrgetter

from gpuctl.protocol.units import MIB, format_size, format_time
from gpud.core.gpus import placement, sizes
from gpud.core.gpus.matching import suits
from gpud.core.gpus.status import awaits_reading, computing, is_emptying, memory_by_job, trouble_of
from gpud.core.state.model import Demand, Gpu, Job, Now
from gpud.core.state.table import Table

# A GPU with no more than this in use, as by an idle display server, counts as empty.
MEMORY_SLACK = 256 * MIB
TAKEN = "taken"  # the obstacle that the jobs on a GPU are

_NO_BEARING_ON_ROOM = ("time", "grace", "signal", "signal_before", "priority", "suspendable", "idle")
# Demands of one shape fit in the same room, so a long queue of them is weighed once.
shape_of = attrgetter(*(field.name for field in fields(Demand) if field.name not in _NO_BEARING_ON_ROOM))


def without_window(demand: Demand) -> Demand:
    """For asking what will be possible later, when a --window has had time to pass."""
    return replace(demand, window=None) if demand.window else demand


def _free_memory(gpu: Gpu, demand: Demand, used: float) -> float:
    """An empty GPU has room for any job that it suits."""
    return sizes.most_to_ask(gpu, demand.share) if used <= MEMORY_SLACK else sizes.room(gpu) - used


def _saved_state(job: Job) -> int:
    """The RAM that a suspended job takes beyond its --ram."""
    return job.suspension.memory if job.suspension else 0


class Capacity:
    def __init__(self, table: Table, now: Now) -> None:
        self._table, self._now, self._samples = table, now, table.samples
        self.gpus = table.managed()
        self.on: dict[str, tuple[Job, ...]] = dict.fromkeys(table.state.gpus, ())  # the jobs on each GPU
        self.left = Counter(table.policy.capacity)  # of host resources
        self.jobs: dict[int, tuple[Job, tuple[str, ...]]] = {}  # each with its UUIDs
        # The GPUs that `without` has taken a job off. The last reading shows more on them than there would be.
        self._vacated: set[str] = set()
        self._troubles = {gpu.uuid: trouble for gpu in self.gpus if (trouble := trouble_of(table, gpu))}
        self._emptying = {uuid for uuid, trouble in self._troubles.items() if is_emptying(table, uuid, trouble)}
        self._averages: dict[tuple[str, float], tuple[float | None, float | None] | None] = {}
        self._forget_sums()
        for job in table.state.leased.values():
            self.take(job, tuple(gpu.uuid for gpu in job.gpus))
            self.left["--ram"] -= _saved_state(job)
        for id, offer in table.offers.items():
            self.take(table.state.jobs[id], offer.uuids)

    def _forget_sums(self) -> None:
        """These are worked out when first needed, and hold until a job comes or goes."""
        self._empty: list[Gpu] | None = None
        self._spare: list[float] | None = None
        self._loads: dict[str, tuple[int, int]] = {}

    def take(self, job: Job, uuids: tuple[str, ...]) -> None:
        self._forget_sums()
        self.jobs[job.id] = job, uuids
        if needs := job.spec.demand.needs:
            self.left.subtract(needs)
        for uuid in uuids:
            self.on[uuid] = (*self.on.get(uuid, ()), job)

    def without(self, jobs: Iterable[Job]) -> "Capacity":
        """A copy, as things will be when these jobs have ended and the driver has cleaned up after them."""
        then = copy.copy(self)
        then.on, then.left, then.jobs = dict(self.on), self.left.copy(), dict(self.jobs)
        then._troubles = {uuid: found for uuid, found in self._troubles.items() if uuid not in self._emptying}
        then._vacated = vacated = self._vacated | self._emptying
        then._forget_sums()
        for job in jobs:
            _, uuids = then.jobs.pop(job.id)
            if needs := job.spec.demand.needs:
                then.left.update(needs)
            then.left["--ram"] += _saved_state(job)
            vacated.update(uuids)
            for uuid in uuids:
                then.on[uuid] = tuple(other for other in then.on[uuid] if other is not job)
        return then

    def emptied(self) -> "Capacity":
        return self.without(job for job, _ in self.jobs.values())

    @property
    def is_emptying(self) -> bool:
        """Whether the driver is still cleaning up after a job."""
        return bool(self._emptying)

    def is_sound(self, uuid: str) -> bool:
        """Whether nothing but jobs keeps others off it."""
        return uuid not in self._troubles or uuid in self._emptying

    def obstacle(self, gpu: Gpu, demand: Demand) -> str | None:
        """What keeps a job from a GPU that suits it: TAKEN, or words that follow the GPU's name."""
        jobs, trouble = self.on[gpu.uuid], self._troubles.get(gpu.uuid)
        is_faulty = trouble is not None and trouble.state == "faulty"
        if jobs and not (demand.share and jobs[0].spec.demand.share) and not is_faulty:
            return TAKEN
        if trouble and not (demand.share and trouble.state == "busy"):
            if trouble.state == "stuck" and awaits_reading(self._table, gpu.uuid):
                return "is being handed on"
            return f"is {trouble.state} ({trouble.reason})"
        if (jobs or trouble) and self._samples[gpu.uuid].compute_mode == "exclusive":
            return "cannot be shared, as its compute mode is Exclusive_Process"
        if lack := self._lack_of_room(gpu, demand):
            return lack
        return None if gpu.uuid in self._vacated else self._recent_use_in_the_way(gpu, demand)

    def _load(self, gpu: Gpu) -> tuple[int, int]:
        """Its number of tenants, which are jobs and processes in no job, and the memory that counts as taken."""
        if gpu.uuid not in self._loads:
            self._loads[gpu.uuid] = self._measure_load(gpu)
        return self._loads[gpu.uuid]

    def _measure_load(self, gpu: Gpu) -> tuple[int, int]:
        table, uuid = self._table, gpu.uuid
        jobs, holders = self.on[uuid], table.state.holders(uuid)
        if uuid in self._vacated and not any(job.spec.demand.share for job in holders):
            return len(jobs), self._memory_that_stays(uuid) + sum(job.spec.demand.gpu_mem or 0 for job in jobs)
        measured = memory_by_job(table, uuid)
        strangers = sum(table.job_of(process, uuid) not in holders for process in computing(table, uuid))
        of_nobody = max(0, (self._samples[uuid].memory_used or 0) - sum(measured.get(job.id, 0) for job in holders))
        # A sharer counts for what it was promised, or for what it uses if that is more.
        of_jobs = sum(max(job.spec.demand.gpu_mem or 0, measured.get(job.id, 0)) for job in jobs)
        return len(jobs) + strangers, of_nobody + of_jobs

    def _memory_that_stays(self, uuid: str) -> int:
        """When the GPU's owner has left: what was there before it, and what bystanders have."""
        table = self._table
        before = sum(gpu.baseline or 0 for job in table.state.holders(uuid) for gpu in job.gpus if gpu.uuid == uuid)
        bystanders = [process for process in table.processes_on(uuid) if (uuid, process.pid) in table.bystanders]
        return before + sum(process.memory or 0 for process in bystanders)

    def _spare_memory(self, gpu: Gpu, demand: Demand) -> float:
        tenants, memory = self._load(gpu)
        return sizes.room(gpu) - memory if tenants else _free_memory(gpu, demand, memory)

    def _lack_of_room(self, gpu: Gpu, demand: Demand) -> str | None:
        if not (demand.gpu_mem or demand.share):
            return None
        if demand.gpu_mem:
            spare = self._spare_memory(gpu, demand)
            return f"has under {format_size(demand.gpu_mem)} free" if spare < demand.gpu_mem else None
        tenants, memory = self._load(gpu)
        limits = self._table.policy.sharing
        use = None if gpu.uuid in self._vacated else self._samples[gpu.uuid].utilization
        if tenants >= limits.tenants:
            return f"has {tenants} tenants already"
        if gpu.memory_total and 100 * memory >= limits.memory * gpu.memory_total:
            return f"has {limits.memory}% or more of its memory taken"
        if demand.max_util is None and use is not None and use >= limits.utilization:
            return f"is at {limits.utilization}% use or more"
        return None

    def _recent_use_in_the_way(self, gpu: Gpu, demand: Demand) -> str | None:
        """By the job's --max-util and --window."""
        if demand.max_util is None and not demand.window:
            return None
        window = demand.window or 0
        if (gpu.uuid, window) not in self._averages:
            self._averages[gpu.uuid, window] = self._table.averages(gpu.uuid, window, self._now)
        averages = self._averages[gpu.uuid, window]
        over = f" over {format_time(window)}" if window else ""
        if averages is None:
            return f"has yet to be watched{over}"
        use, memory = averages
        if demand.max_util is not None:
            if use is None:
                return "does not report its use"
            if use > demand.max_util:
                return f"is above {demand.max_util}% use{over}"
        if demand.gpu_mem and _free_memory(gpu, demand, memory or 0) < demand.gpu_mem:
            return f"has had under {format_size(demand.gpu_mem)} free{over}"
        return None

    def _empty_gpus(self) -> list[Gpu]:
        if self._empty is None:
            self._empty = [gpu for gpu in self.gpus if not self.on[gpu.uuid] and gpu.uuid not in self._troubles]
        return self._empty

    def _each_usable(self, demand: Demand, barred: Collection[str]) -> Iterator[Gpu]:
        candidates = self.gpus if demand.share else self._empty_gpus()
        for gpu in candidates:
            if gpu.uuid not in barred and suits(gpu, demand) and not self.obstacle(gpu, demand):
                yield gpu

    def usable(self, demand: Demand, barred: Collection[str] = ()) -> list[Gpu]:
        return list(self._each_usable(demand, barred))

    def may_fit(self, demand: Demand) -> bool:
        """A quick test of its GPUs, by which most of a long queue is passed over. False is sure, and True is not."""
        if not demand.share:
            return demand.gpus <= len(self._empty_gpus())
        if not (demand.gpu_mem and demand.gpus):
            return True
        if self._spare is None:
            least = Demand(share=True, gpu_mem=1)
            sharable = (gpu for gpu in self.gpus if not self.obstacle(gpu, least))
            self._spare = sorted((self._spare_memory(gpu, least) for gpu in sharable), reverse=True)
        return demand.gpus <= len(self._spare) and demand.gpu_mem <= self._spare[demand.gpus - 1]

    def short_of(self, demand: Demand) -> list[str]:
        """The host resources of which too little is left."""
        return [name for name, amount in demand.needs.items() if amount > self.left[name]]

    def fits(self, demand: Demand, barred: Collection[str] = ()) -> bool:
        if not self.may_fit(demand) or self.short_of(demand):
            return False
        enough = islice(self._each_usable(demand, barred), demand.gpus)
        return len(list(enough)) == demand.gpus

    def choose(
        self,
        demand: Demand,
        barred: Collection[str] = (),
        most: int | None = None,
        preferred: Sequence[Collection[str]] = (),
    ) -> tuple[str, ...]:
        """The GPUs for a demand that fits. One for a range, such as -n 2-8, gets as many as it can, up to `most`.

        Each set in `preferred` is used up before the next, and the other GPUs come last.
        """
        if demand.gpu_ids or not demand.gpus:
            return demand.gpu_ids  # CUDA numbers the devices in the order listed, so that is kept
        usable = self.usable(demand, barred)
        available = len(usable) if most is None else min(len(usable), most)
        count = max(demand.gpus, min(demand.gpus_max or 0, available))
        chosen: list[Gpu] = []
        for uuids in preferred:
            among = [gpu for gpu in usable if gpu.uuid in uuids]
            usable = [gpu for gpu in usable if gpu.uuid not in uuids]
            chosen += self._best(among, demand, min(len(among), count - len(chosen)))
        chosen += self._best(usable, demand, count - len(chosen))
        return tuple(gpu.uuid for gpu in sorted(chosen, key=lambda gpu: gpu.index))

    def _best(self, gpus: list[Gpu], demand: Demand, count: int) -> list[Gpu]:
        if not count:
            return []
        if demand.share:
            return sorted(gpus, key=lambda gpu: self._rank_for_sharing(gpu, demand))[:count]
        return placement.choose(gpus, count)

    def _rank_for_sharing(self, gpu: Gpu, demand: Demand) -> tuple[float, ...]:
        """The lowest is best. Shares with a size are packed, so that whole GPUs stay whole. Others are spread."""
        tenants, memory = self._load(gpu)
        if demand.gpu_mem:
            return not self.on[gpu.uuid], not tenants, memory - (gpu.memory_total or 0)
        return tenants, self._samples[gpu.uuid].utilization or 0, memory
