"""The steps of a suspension: to RAM, and back.

Each step is journalled before the driver is called. The calls are made by a child of the daemon, the caller, which
first asks the driver how the process stands and goes on from there. So after any crash the same step is simply run
again, and its `Answer` decides what follows:

- The job gives up its GPU only when its state is known to be in RAM, with no call under way.
- It counts as running again only when the driver says that it runs.
- In any other case it keeps its GPU, the reason is shown, and the driver is asked again.
"""

from dataclasses import dataclass
from typing import Literal

from gpuctl.protocol.units import MIB, format_size
from gpud.core.gpus import sizes
from gpud.core.gpus.status import computing, is_emptying, status_apart_from_leases, unexplained_memory
from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, LeasedGpu, Now, Process, SuspendCause, SuspendFailure, Suspension
from gpud.core.state.records import Record, Resuming, Stalled, Suspended, Suspending, Unsuspended, Wanted
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility

MARGIN = 256 * MIB  # of free GPU memory, beyond what the process had
MOST_SAVES = 3  # calls, after which a save is undone
RETRY_AFTER = 600.0  # from a failed save, before gpud tries that job again by itself
LONGEST_PUT_OFF = 300.0

DriverState = Literal["running", "locked", "saved", "broken", "gone"]


@dataclass(frozen=True)
class Answer:
    """What came of one caller."""

    state: DriverState | None  # of the process afterwards; None if that is not known
    failure: str | None = None  # why it is not what was wanted
    touched: bool = False  # a call that changes the process was begun
    caller: Process | None = None  # None if the driver was not called


def begin(
    table: Table,
    job: Job,
    cause: SuspendCause,
    reason: str,
    now: Now,
    *,
    hands_on: bool = False,
    by_admin: bool = False,
) -> Suspending:
    """`eligibility.of_job` has found no obstacle."""
    assert job.lease
    (gpu,), memory = job.gpus, eligibility.memory_of(table, job)
    process = table.gpu_processes[job.id][0].lineage[0] if memory else job.lease.holders[0]
    # A job that has filled its GPU had no margin before either.
    room = memory + min(MARGIN, max(0, _free_memory(table, gpu.uuid)) // 2)
    wanted = None if cause in ("request", "idle") else now.uptime
    suspension = Suspension(cause, reason, process, gpu, memory, room, now.uptime, wanted, hands_on, by_admin)
    return Suspending(now.wall, job.id, suspension)


def should_save(job: Job) -> bool:
    """Whether the next call is to move the job's state to RAM. Otherwise it is to get the job running."""
    suspension = job.suspension
    assert suspension
    return suspension.step == "suspending" and lifecycle.is_running(job) and suspension.calls <= MOST_SAVES


def is_frozen(job: Job) -> bool:
    """Whether the job's processes stand still while it is suspended.

    An idle job's go on, and can ask for the GPU. So do those of any job with an --idle, which is likely a notebook.
    Without a CUDA process, the job must stand still, or it might look for its GPU and find none.
    """
    assert job.suspension
    runs_on = job.suspension.cause == "idle" or job.spec.demand.idle is not None
    return lifecycle.is_running(job) and not (runs_on and job.suspension.memory)


def _free_memory(table: Table, uuid: str) -> int:
    return sizes.room(table.state.gpus[uuid]) - (table.samples[uuid].memory_used or 0)


def is_alone_on_its_gpu(table: Table, job: Job) -> bool:
    """Whether processes compute on the GPU of a suspension, and all are the job's own."""
    assert job.suspension
    uuid = job.suspension.gpu.uuid
    processes = computing(table, uuid)
    return bool(processes) and all(table.job_of(process, uuid) is job for process in processes)


def lack_of_room(table: Table, job: Job) -> str | None:
    """What the last reading shows against a restore. One that fails for want of memory can never be tried again."""
    suspension = job.suspension
    assert suspension
    uuid, name = suspension.gpu.uuid, f"GPU {suspension.gpu.index}"
    if uuid not in table.state.gpus:
        return f"the driver no longer lists {name}"
    status = status_apart_from_leases(table, table.state.gpus[uuid])
    is_only_its_own = status.state in ("busy", "stuck") and is_alone_on_its_gpu(table, job)
    if status.state != "free" and (is_emptying(table, uuid, status) or not is_only_its_own):
        return f"{name} is {status.state} ({status.reason})"
    sample = table.samples[uuid]
    if not suspension.memory:
        return None
    if not sample.persistent:
        return f"persistence mode is off on {name}; an admin can turn it on with `nvidia-smi -pm 1`"
    if sample.memory_used is None or _free_memory(table, uuid) < suspension.room:
        return f"{name} has under {format_size(suspension.room)} free"
    return None


def would_have_room(table: Table, job: Job) -> bool:
    """Whether a restore would find enough memory, once the jobs on its GPU had left."""
    assert job.suspension
    uuid = job.suspension.gpu.uuid
    theirs = sum(eligibility.memory_of(table, holder) for holder in table.state.holders(uuid))
    return _free_memory(table, uuid) + theirs >= job.suspension.room


def resume(table: Table, job: Job, now: Now, failure: str | None = None) -> Resuming:
    """Nobody has the job's GPU, and `lack_of_room` has found nothing."""
    assert job.suspension
    gpu = table.state.gpus[job.suspension.gpu.uuid]
    leased = LeasedGpu(gpu.uuid, gpu.index, unexplained_memory(table.samples[gpu.uuid]))
    return Resuming(now.wall, job.id, now.uptime, leased, _failed_save(failure, now) if failure else None)


def _failed_save(why: str, now: Now) -> SuspendFailure:
    return SuspendFailure(why, now.wall + RETRY_AFTER)


def _is_in_doubt(suspension: Suspension, answer: Answer) -> bool:
    """Whether a caller before this answer's may have changed something, or left a call at work."""
    return suspension.in_doubt or suspension.caller not in (None, answer.caller)


def gives_up_gpu(job: Job, answer: Answer) -> bool:
    """Whether this answer lets the job do without its GPU. Its fence must then be shut before `take_answer`."""
    suspension = job.suspension
    assert suspension
    if suspension.step == "suspending":
        return answer.state == "saved" and lifecycle.is_running(job)
    return answer.state in ("saved", None) and not (answer.touched or _is_in_doubt(suspension, answer))


def runs_after(job: Job, answer: Answer) -> bool:
    """Whether this answer means that nothing of the job is locked or in RAM."""
    suspension = job.suspension
    assert suspension
    is_untouched = answer.state is None and not (answer.touched or _is_in_doubt(suspension, answer))
    return answer.state in ("running", "gone") or (is_untouched and suspension.step == "suspending")


def take_answer(job: Job, answer: Answer, fence_problem: str | None, now: Now) -> list[Record]:
    suspension = job.suspension
    if suspension is None or not lifecycle.is_moving(job):
        return []
    is_save, why = suspension.step == "suspending", answer.failure or suspension.trouble or "it was called off"
    if gives_up_gpu(job, answer) and not fence_problem:
        if is_save:
            return [Suspended(now.wall, job.id)]
        pause = min(LONGEST_PUT_OFF, 2.0 ** min(suspension.put_offs, 16))
        return [Suspended(now.wall, job.id, put_off=why, retry_at=now.uptime + pause)]
    if answer.state == "broken":
        return _lose(job, why, now)
    if runs_after(job, answer):
        if answer.state == "gone":
            why = "its CUDA process has ended"
        has_failed = is_save and lifecycle.is_running(job)
        return [Unsuspended(now.wall, job.id, now.uptime, _failed_save(why, now) if has_failed else None)]
    if is_save and answer.state == "saved":
        failure = _failed_save(fence_problem, now) if fence_problem else None
        return [Resuming(now.wall, job.id, now.uptime, job.gpus[0], failure)]
    return [Stalled(now.wall, job.id, why)]


def _lose(job: Job, why: str, now: Now) -> list[Record]:
    """The process can never use its GPU again. If the job runs anew, gpud does not suspend it by itself."""
    assert job.lease
    records: list[Record] = [Unsuspended(now.wall, job.id, now.uptime, SuspendFailure(why, retry_at=None))]
    if lifecycle.is_running(job):
        verdict = Verdict("lost", "restore", f"its GPU state was lost: {why}")
        records.append(endings.ending_record(job, verdict, now.uptime + job.lease.grace, now))
    return records


def process_gone(job: Job, now: Now) -> list[Record]:
    """Nothing is left to restore. The rest of the job still needs its GPU back before it can go on."""
    if lifecycle.phase_of(job) != "suspended" or not (job.suspension and job.suspension.memory):
        return []
    return [Wanted(now.wall, job.id, now.uptime, user=None)]
