"""What clients are told of a job's share of a GPU."""

from gpuctl.protocol import replies
from gpuctl.protocol.shares import share_variables
from gpud.core.gpus import memory_advice
from gpud.core.state.model import Job
from gpud.core.state.table import Table


def variables(job: Job) -> dict[str, str]:
    """Under a cap CUDA reports the cap as the total, so a fraction would leave the job a part of its share."""
    share = job.lease.share if job.lease else None
    if share is None or share.capped:
        return {}
    return share_variables(job.spec.demand.gpu_mem, share.gpu_memory)


def add_to_job(view: replies.Job, table: Table, job: Job) -> None:
    peak, enough = job.usage.peak_on_one_gpu, memory_advice.enough(job, job.usage)
    view["gpu_mem_advice"] = {"peak": peak, "enough": enough} if peak and enough else None
    view["share_limit"], view["cap_problem"] = None, None
    share = job.lease.share if job.lease else None
    if share and share.capped:
        view["share_limit"], view["cap_problem"] = "cap", table.lost_caps.get(job.id)
    elif share:
        # `gpuctl request` cannot set its script's variables.
        view["share_limit"] = "variables" if job.spec.is_contained else None
        view["cap_problem"] = share.cap_problem
