"""Makes a share a hard cap, where the driver can limit a cgroup's GPU memory.

The cap is set before the start is journalled, so a lease says truly whether its job has the cap or the variables. The
driver forgets caps when it is loaded again. So they are all set anew whenever a new probe has begun to read the GPUs.
"""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from gpud.core import events
from gpud.core.gpus import caps
from gpud.core.state.model import Job, Lease
from gpud.devices.limiter import Answer, Limiter
from gpud.host.isolation import dmem
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup
from gpud.host.threads import in_thread
from gpud.server.ledger import Ledger
from gpud.server.workers.enforcer import Enforcer

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0


class Capper:
    def __init__(self, ledger: Ledger, enforcer: Enforcer) -> None:
        self._ledger, self._table, self._enforcer = ledger, ledger.table, enforcer
        self._limiter = Limiter()
        self._renewal_is_due = asyncio.Event()
        self._resting_until = 0.0  # uptime; after a late answer, new jobs do not wait for the driver
        self._logged: str | None = None

    async def contain(self, job: Job, lease: Lease) -> Lease:
        """As `Enforcer.contain`. The lease also says whether a sharer has its cap, or why not."""
        contained = await self._enforcer.contain(job, lease)
        if not (contained.share and job.spec.demand.gpu_mem) or contained.share.cap_problem:
            return contained
        answer = await self._set_first(job, contained)
        share = replace(contained.share, capped=answer.problem is None, cap_problem=answer.problem)
        if answer.problem and answer.may_be_set:
            # The job gets fractions now, and those would apply to a cap. A new cgroup is sure to have none.
            contained = await self._enforcer.contain(job, lease)
        return replace(contained, share=share)

    async def _set_first(self, job: Job, lease: Lease) -> Answer:
        if not lease.cgroup:
            return Answer("it has no cgroup; `gpud check` says why")
        if procfs.now().uptime < self._resting_until:
            return Answer("the driver did not answer for an earlier job")
        answer = await self._set(job, lease, lease.cgroup)
        if answer.is_late:
            self._resting_until = procfs.now().uptime + RETRY_SECONDS
        if answer.problem and answer.problem != self._logged:
            self._logged = answer.problem
            log.warning("job %s has no hard cap on its share, since %s", job.ref, answer.problem)
        return answer

    async def cap_cgroup(self, job: Job, cgroup: str) -> str | None:
        """Put a running job's cap, if it has one, on this cgroup, which must exist. Returns why that failed."""
        if not (job.lease and caps.is_capped(job)):
            return None
        return (await self._set(job, job.lease, cgroup)).problem

    async def _set(self, job: Job, lease: Lease, cgroup: str) -> Answer:
        folder, size = Cgroup(cgroup).path, job.spec.demand.gpu_mem
        assert size
        base = folder.parent if cgroup == lease.containers else self._enforcer.base_cgroup.path
        await in_thread(partial(dmem.hand_down, base, folder))
        answer = await self._limiter.set_limit(folder, [gpu.uuid for gpu in lease.holds], size)
        if answer.problem and not answer.may_be_set and (top := await in_thread(partial(dmem.withheld_by, folder))):
            hint = f"the driver may need the dmem controller, which {top} does not hand down"
            return replace(answer, problem=f"{answer.problem}; {hint}")
        return answer

    def renew_soon(self) -> None:
        self._renewal_is_due.set()

    async def keep_caps(self) -> None:
        retry: asyncio.TimerHandle | None = None
        while True:
            await self._renewal_is_due.wait()
            self._renewal_is_due.clear()
            if retry:
                retry.cancel()
            for job in list(filter(caps.is_capped, self._table.state.leased.values())):
                await self._renew(job)
            if self._table.lost_caps:
                retry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self.renew_soon)

    async def _renew(self, job: Job) -> None:
        lease = job.lease
        if lease is None or self._table.problem:
            return  # NVML stays closed while the GPUs cannot be read, and the next good reading calls for a renewal
        problems = [await self.cap_cgroup(job, cgroup) for cgroup in lease.cgroups]
        self._ledger.handle(events.CapRenewed(job, next(filter(None, problems), None)))
