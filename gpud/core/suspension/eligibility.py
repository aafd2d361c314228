"""Whether a job can be suspended, and why not.

A save that works does not prove that the restore will, and a failed restore ends the job. So only the case that the
driver is known to handle is allowed: one CUDA process on one whole GPU. gpud asks more before it suspends a job by
itself: its owner's or the site's consent, a fence, and a pass of `gpud check --suspend` for this driver and model.
"""

from dataclasses import dataclass

from gpuctl.protocol import mentions
from gpud.core.gpus import bystanders
from gpud.core.gpus.status import MPS_SERVER, computing, describe
from gpud.core.jobs.validation import why_never_suspended
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, Spec
from gpud.core.state.policy import Policy
from gpud.core.state.table import Table

OLDEST_DRIVER = 580  # up to 570, a cycle failed in a process that could open only some of the machine's GPUs
_GOES_ON = "it goes on as before"


@dataclass(frozen=True)
class Obstacle:
    why: str
    hint: str = _GOES_ON


def has_consent(policy: Policy, spec: Spec) -> bool:
    """Whether gpud may suspend such a job by itself."""
    jobs = policy.suspend.jobs
    return (jobs == "all" or (jobs == "marked" and spec.demand.suspendable)) and not why_never_suspended(spec)


def of_site(table: Table) -> Obstacle | None:
    if table.policy.suspend.jobs == "none":
        return Obstacle('suspending is turned off here, by `jobs = "none"` under [suspend]', "ask an admin")
    if table.problem:
        return Obstacle(table.problem, f"try again when `{mentions.LS}` shows no warning")
    if table.driver is None:
        return Obstacle(f"it needs NVIDIA's driver {OLDEST_DRIVER} or later, and these GPUs report none")
    if not table.driver_is_at_least(OLDEST_DRIVER):
        why = f"it needs NVIDIA's driver {OLDEST_DRIVER} or later, and this machine has {table.driver}"
        return Obstacle(why, "ask an admin to upgrade the driver")
    return None


def of_gpu(table: Table, uuid: str) -> Obstacle | None:
    if obstacle := of_site(table):
        return obstacle
    gpu, sample = table.state.gpus.get(uuid), table.samples.get(uuid)
    if gpu is None:  # a suspended job has no claim on its GPU, so one that vanishes is forgotten
        return Obstacle("the driver no longer lists its GPU")
    if sample is None or sample.fault or uuid in table.state.out_of_service.faults:
        return Obstacle(f"GPU {gpu.label} is faulty")
    if gpu.parent or sample.mig:
        return Obstacle("the driver cannot suspend a process on a MIG slice")
    if not sample.persistent:
        hint = f"an admin can turn it on with `nvidia-smi -i {gpu.index} -pm 1`"
        return Obstacle(f"persistence mode is off on GPU {gpu.label}, and a restore needs it", hint)
    if sample.mps or any(bystanders.is_one_of(process, MPS_SERVER) for process in table.processes_on(uuid)):
        return Obstacle(f"MPS runs on GPU {gpu.label}, and the driver cannot suspend its clients")
    return None


def of_proof(table: Table, uuid: str) -> Obstacle | None:
    model = table.state.gpus[uuid].name
    if model in table.state.proofs.get(table.driver or "", ()):
        return None
    why = f"`gpud check --suspend` has not passed for driver {table.driver} on {model}"
    return Obstacle(why, "ask an admin to run it")


def of_machine(table: Table) -> Obstacle | None:
    """Why gpud can suspend a job by itself on none of its GPUs, whatever the fence."""
    obstacles = [of_gpu(table, gpu.uuid) or of_proof(table, gpu.uuid) for gpu in table.managed()]
    return obstacles[0] if obstacles and all(obstacles) else of_site(table)


def _of_processes(table: Table, job: Job, uuid: str, may_have_none: bool) -> Obstacle | None:
    own = table.gpu_processes.get(job.id, [])
    if others := [process for process in computing(table, uuid) if process not in own]:
        return Obstacle(f"its GPU is also used by {describe(others)}, which is not in the job")
    if not own and may_have_none:
        return None
    if not own:
        return Obstacle("it has no CUDA process on its GPU", "try again once it has begun to use the GPU")
    if len(own) > 1:
        return Obstacle(f"it has {len(own)} processes on the GPU, and only a job with one can be suspended")
    (process,) = own
    if process not in table.processes_on(uuid):
        return Obstacle("its CUDA process is on a GPU that is not the job's")
    if process.graphics or not process.compute:
        return Obstacle("its process draws, and the driver cannot save that")
    if process.uid != job.spec.uid or not process.lineage:
        return Obstacle("its CUDA process runs as another user")
    if not process.memory or table.samples[uuid].memory_used is None:
        return Obstacle("the driver does not say how much GPU memory it has")
    return None


def of_job(table: Table, job: Job, *, may_have_no_process: bool = False) -> Obstacle | None:
    """Why a job with a lease cannot be suspended now, even at its owner's request. budget.py has the RAM."""
    if why := why_never_suspended(job.spec):
        return Obstacle(why)
    if lifecycle.is_ending(job) or job.id in table.exiting:
        return Obstacle("it is ending", f"see `gpuctl show {job.marked_ref}`")
    if job.suspension:
        return Obstacle(f"it is {job.suspension.step}", "try again when it runs")
    if job.lingering or (job.lease and job.lease.containers):
        return Obstacle("it uses containers, which gpud cannot suspend")
    (gpu,) = job.gpus
    for other in table.state.suspended.values():
        is_here = other.suspension and other.suspension.gpu.uuid == gpu.uuid
        if is_here and lifecycle.is_running(other) and not gives_gpu_back(table, other):
            return Obstacle("it has borrowed the GPU of a suspended job, which might then keep it for ever")
    return of_gpu(table, gpu.uuid) or _of_processes(table, job, gpu.uuid, may_have_no_process)


def to_gpud(table: Table, job: Job, now: Now, *, is_borrower: bool = False) -> Obstacle | None:
    """Why gpud cannot suspend a job with a lease by itself now.

    A borrower that must give its GPU back needs no CUDA process: without one it is only frozen and fenced off.
    """
    assert job.lease
    if not has_consent(table.policy, job.spec):
        return Obstacle(why_never_suspended(job.spec) or "it is not --suspendable")
    may_have_no_process = is_borrower and not job.spec.demand.preemptible
    if obstacle := of_job(table, job, may_have_no_process=may_have_no_process) or of_proof(table, job.gpus[0].uuid):
        return obstacle
    if not job.lease.fenced:
        return Obstacle("it has no fence to keep it off the GPU meanwhile")
    failure = job.suspend_failure
    if failure and (failure.retry_at is None or now.wall < failure.retry_at):
        return Obstacle(f"that failed before ({failure.why})")
    return None


def memory_of(table: Table, job: Job) -> int:
    """The GPU memory that a save of the job would put in RAM."""
    return sum(process.memory or 0 for process in table.gpu_processes.get(job.id, []))


def could_be_again(table: Table, job: Job) -> bool:
    """Whether gpud may suspend a job by itself once it has gone on."""
    assert job.lease
    assert job.suspension
    uuid = job.suspension.gpu.uuid
    is_proved = uuid in table.state.gpus and not of_proof(table, uuid)
    return is_proved and job.lease.fenced and has_consent(table.policy, job.spec)


def gives_gpu_back(table: Table, job: Job) -> bool:
    """Whether another job could wait for its GPU once it has gone on, and not for ever."""
    return job.spec.demand.time is not None or job.spec.demand.preemptible or could_be_again(table, job)
