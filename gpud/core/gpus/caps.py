"""Which shares the driver could hold to a hard cap. server/workers/capper.py sets the caps."""

from gpud.core.gpus import sizes
from gpud.core.state import lifecycle
from gpud.core.state.model import Gpu, Job, Now, Share
from gpud.core.state.records import Record, note_to_owner
from gpud.core.state.table import Table

OLDEST_DRIVER = 615


def share_for(table: Table, job: Job, gpus: list[Gpu]) -> Share | None:
    """For the lease of a job that is about to start on these GPUs."""
    demand = job.spec.demand
    if not (demand.share and gpus):
        return None
    problem = _obstacle(table, job) if demand.gpu_mem else None
    if demand.gpu_mem and any(gpu.simulated for gpu in gpus):
        problem = "its GPUs are simulated"
    return Share(max(map(sizes.room, gpus)), cap_problem=problem)


def _obstacle(table: Table, job: Job) -> str | None:
    if not job.spec.is_contained:
        return "it is a script's lease, which has no cgroup"
    if not table.driver_is_at_least(OLDEST_DRIVER):
        return f"that needs NVIDIA's driver {OLDEST_DRIVER} or later, and this machine has {table.driver or 'none'}"
    return None


def may_get_one(table: Table, job: Job) -> bool:
    """Whether the job's start may have to wait for the driver."""
    demand = job.spec.demand
    return bool(demand.share and demand.gpu_mem) and _obstacle(table, job) is None


def is_capped(job: Job) -> bool:
    share = job.lease.share if job.lease else None
    return share is not None and share.capped and lifecycle.has_lease(job)


def renewed(table: Table, job: Job, problem: str | None, now: Now) -> list[Record]:
    """The cap was set again, or could not be. The job goes on either way, and its owner is told of a failure once."""
    if problem is None or not is_capped(job):
        table.lost_caps.pop(job.id, None)
        return []
    is_news = job.id not in table.lost_caps
    table.lost_caps[job.id] = f"it could not be set again, since {problem}"
    if not is_news:
        return []
    text = f"job {job.marked_ref} may have lost the hard cap on its share: {table.lost_caps[job.id]}"
    return [note_to_owner(job, "cap-lost", f"{text}; it goes on, and gpud keeps trying", now)]
