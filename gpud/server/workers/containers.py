"""Makes the cgroup for a job's containers when the job asks for it, and removes it after the job.

The daemon never talks to a container engine, and knows no container by name. It acts only on cgroups of its own.
"""

import asyncio
from functools import partial

from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Lease
from gpud.host.isolation.slices import Slices
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup
from gpud.host.threads import in_thread
from gpud.server.ledger import Ledger
from gpud.server.workers.tasks import Spawn

# dockerd goes on starting a container whose client has been ended. So a cgroup is kept empty this long after its job.
SHUT_SECONDS = 5.0
LOOK_AGAIN = 0.1
STRAY_SECONDS = 10.0  # between looks for cgroups that belong to no job


class NoCgroup(Exception):
    """The job is in order, and the text says why its containers cannot be part of it."""


class Containers:
    def __init__(self, ledger: Ledger, slices: Slices | None, spawn: Spawn) -> None:
        self._ledger, self._table, self._slices, self._spawn = ledger, ledger.table, slices, spawn
        self._making = asyncio.Lock()
        self._of_jobs: set[str] = set()  # those that are a job's, or were until just now
        self._retiring: set[str] = set()
        self._is_sharing_ram = False

    async def cgroup_for(self, job: Job) -> str:
        async with self._making:
            lease, attempt = _lease_for_containers(job), job.attempt
            if self._slices is None or lease.cgroup is None:
                raise NoCgroup("jobs have no cgroups here")
            name = lease.containers or self._slices.new_name(job.id)
            minors = [self._table.state.gpus[gpu.uuid].minor for gpu in lease.holds]
            allowed = [minor for minor in minors if minor is not None] if lease.fenced else None
            problem = await in_thread(partial(self._slices.make, name, allowed, job.spec.demand.needs))
            # If it goes no further, the new cgroup is a stray.
            if job.attempt != attempt:
                raise _refusal(job, "it has been queued again")
            _lease_for_containers(job)
            if problem:
                raise NoCgroup(problem)
            if lease.containers is None:
                self._ledger.handle(events.Enclose(job, name))
            self._of_jobs.add(name)
            return name

    def _in_use(self) -> set[str]:
        leases = (job.lease for job in self._table.state.leased.values())
        return {lease.containers for lease in leases if lease and lease.containers}

    def retire_unused(self) -> None:
        if not self._of_jobs:
            return
        for name in sorted(self._of_jobs - self._in_use()):
            self._of_jobs.remove(name)
            self._retiring.add(name)
            self._spawn(self._retire(name))

    async def _retire(self, name: str) -> None:
        assert self._slices
        await in_thread(partial(self._slices.shut, name))
        until = procfs.now().uptime + SHUT_SECONDS
        while procfs.now().uptime < until:
            if Cgroup(name).is_populated():
                Cgroup(name).kill()
            await asyncio.sleep(LOOK_AGAIN)
        await in_thread(partial(self._slices.remove, name))
        self._retiring.remove(name)

    async def run(self) -> None:
        """Remove the strays once they are empty. A crash leaves some, as does a container that is started again."""
        if self._slices is None:
            return
        self._of_jobs |= self._in_use()
        while True:
            async with self._making:
                for name in sorted(set(self._slices.existing()) - self._in_use() - self._retiring):
                    await in_thread(partial(self._slices.remove, name))
            await asyncio.sleep(STRAY_SECONDS)

    def tick(self) -> None:
        if self._of_jobs and not self._is_sharing_ram:
            self._is_sharing_ram = True
            self._spawn(self._share_ram())

    async def _share_ram(self) -> None:
        assert self._slices
        for job in list(self._table.state.leased.values()):
            lease, limit = job.lease, job.spec.demand.ram
            if lease and lease.cgroup and lease.containers and limit and "--ram" in lease.enforced:
                await in_thread(partial(self._slices.share_ram, lease.cgroup, lease.containers, limit))
        self._is_sharing_ram = False


def _lease_for_containers(job: Job) -> Lease:
    """A job that is ending may still start one, as to save its work."""
    if not (job.lease and lifecycle.has_lease(job)):
        raise _refusal(job, f"it is {lifecycle.shown_state(job)}")
    if not job.spec.is_contained:
        raise _refusal(job, "gpuctl did not start its processes")
    if job.suspension:
        raise _refusal(job, f"it is {job.suspension.step}", f"try again after `gpuctl resume --wait {job.marked_ref}`")
    return job.lease


def _refusal(job: Job, why: str, hint: str = "start it under `gpuctl run`, from a shell outside that job") -> Refusal:
    return Refusal(f"cannot start a container in job {job.marked_ref}: {why}", hint)
