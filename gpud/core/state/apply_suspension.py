"""How the records of a suspension change the state. It is the part of apply.py that is about them."""

from dataclasses import replace

from gpuctl.protocol.units import format_size
from gpud.core.state import lifecycle, past_use
from gpud.core.state.durable import State
from gpud.core.state.model import Job, Now, PastUse, Stint, Suspension
from gpud.core.state.records import (
    Calling,
    Resuming,
    Stalled,
    Suspended,
    Suspending,
    SuspensionRecord,
    Unsuspended,
    Wanted,
)


def fits(job: Job, record: SuspensionRecord) -> bool:
    """The phase of an ending job does not say which step its suspension is at."""
    if isinstance(record, Suspending):
        return len(job.gpus) == 1
    if isinstance(record, Wanted | Resuming):
        return job.suspension is not None
    return lifecycle.is_moving(job)


def apply(state: State, job: Job, record: SuspensionRecord) -> None:
    if isinstance(record, Suspending):
        job.suspension = record.suspension
        size = format_size(record.suspension.memory)
        _audit(state, job, record, "suspending", f"moving {size} to RAM: {record.suspension.reason}")
        return
    suspension = job.suspension
    assert suspension
    match record:
        case Calling():
            in_doubt = suspension.in_doubt or suspension.caller is not None
            job.suspension = replace(
                suspension,
                caller=record.caller,
                caller_deadline=record.deadline,
                calls=suspension.calls + 1,
                in_doubt=in_doubt,
            )
        case Stalled():
            job.suspension = replace(suspension, caller=None, in_doubt=True, trouble=record.trouble)
            if record.trouble != suspension.trouble:
                _audit(state, job, record, "stalled", f"still {suspension.step}: {record.trouble}")
        case Suspended():
            _give_up_gpu(state, job, suspension, record)
        case Wanted():
            _put_in_line(state, job, suspension, record)
        case Resuming():
            _take_gpu(state, job, suspension, record)
        case Unsuspended():
            _go_on(state, job, suspension, record)


def _for_next_step(suspension: Suspension) -> Suspension:
    return replace(suspension, caller=None, caller_deadline=0, calls=0, in_doubt=False, trouble=None)


def _give_up_gpu(state: State, job: Job, suspension: Suspension, record: Suspended) -> None:
    assert job.lease
    stint, uid = Stint(job.open_since, record.at, tuple(job.indices)), str(job.spec.uid)
    job.stints += (stint,)
    charge = past_use.worth(stint.begun, stint.ended, len(stint.gpus))
    state.past_use[uid] = past_use.with_charge(state.past_use.get(uid, PastUse()), charge, record.at)
    state.vacate(job, job.gpus)
    job.lease = replace(job.lease, holds=())
    suspension = replace(_for_next_step(suspension), step="suspended", since=suspension.since or record.at)
    text = f"suspended, and off GPU {suspension.gpu.index}"
    if record.put_off:
        suspension = replace(
            suspension, trouble=record.put_off, put_offs=suspension.put_offs + 1, retry_at=record.retry_at
        )
        text = f"stays suspended: {record.put_off}"
    job.suspension = suspension
    _audit(state, job, record, "suspended", text)


def _put_in_line(state: State, job: Job, suspension: Suspension, record: Wanted) -> None:
    if record.user is None:
        job.suspension = replace(suspension, memory=0, room=0, retry_at=0)
        text = f"its CUDA process (pid {suspension.process.pid}) has ended"
    else:
        job.suspension = replace(suspension, by_admin=False, retry_at=0)
        text = f"{record.user} asked to resume it"
    if suspension.wanted is None and not job.suspension.by_admin:
        job.suspension = replace(job.suspension, wanted=record.uptime)
    _audit(state, job, record, "wanted", text)


def _take_gpu(state: State, job: Job, suspension: Suspension, record: Resuming) -> None:
    _give_back_time(job, suspension, record.uptime)
    assert job.lease
    if lifecycle.is_suspended(job):
        _close_gap(job, suspension, record.at)
        job.lease = replace(job.lease, holds=(record.gpu,), resumed=Now(record.at, record.uptime))
        state.occupy(job)
        state.vacancies.pop(record.gpu.uuid, None)
    job.suspension = replace(_for_next_step(suspension), step="resuming", clock_stopped=record.uptime)
    note_taken(state, record.gpu.uuid)
    if record.failure:
        job.suspend_failure = record.failure
        _audit(state, job, record, "suspend-failed", f"it could not be suspended: {record.failure.why}")
    _audit(state, job, record, "resuming", f"moving {format_size(suspension.memory)} back to GPU {record.gpu.index}")


def _go_on(state: State, job: Job, suspension: Suspension, record: Unsuspended) -> None:
    if suspension.trouble is None:  # or a job could escape its limit by keeping the driver from answering
        _give_back_time(job, suspension, record.uptime)
    assert job.lease
    if job.lease.resumed:
        job.lease = replace(job.lease, resumed=Now(job.lease.resumed.wall, record.uptime))  # its turn begins now
    job.suspend_failure = record.failure or job.suspend_failure
    if record.failure is None:
        _audit(state, job, record, "continued", f"goes on, on GPU {suspension.gpu.index}")
    elif suspension.step == "suspending":
        _audit(state, job, record, "suspend-failed", f"it could not be suspended: {record.failure.why}")
    else:
        _audit(state, job, record, "resume-failed", f"it could not be resumed: {record.failure.why}")
    job.suspension = None


def _give_back_time(job: Job, suspension: Suspension, uptime: float) -> None:
    lease, seconds = job.lease, uptime - suspension.clock_stopped
    assert lease
    deadline = None if lease.deadline is None else lease.deadline + seconds
    job.lease = replace(lease, begun=lease.begun + seconds, deadline=deadline)


def open_gap(job: Job, suspension: Suspension, until: float) -> Stint:
    """The time for which a job that is suspended has had no GPU."""
    begun = job.stints[-1].ended
    return Stint(begun, max(begun, until), (suspension.gpu.index,))


def _close_gap(job: Job, suspension: Suspension, at: float) -> None:
    job.suspensions += (open_gap(job, suspension, at),)


def note_taken(state: State, uuid: str) -> None:
    """A job has got this GPU, so those that are suspended on it have made way as they were to."""
    for job in state.suspended.values():
        if job.suspension and job.suspension.hands_on and job.suspension.gpu.uuid == uuid:
            job.suspension = replace(job.suspension, hands_on=False)


def drop(job: Job, at: float) -> None:
    """The job, or its attempt, is over."""
    if job.suspension and lifecycle.is_suspended(job):
        _close_gap(job, job.suspension, at)
    job.suspension = None


def _audit(state: State, job: Job, record: SuspensionRecord, kind: str, text: str) -> None:
    assert job.suspension
    state.audit(record.at, kind, text, job.id, job.spec.user, (job.suspension.gpu.index,))
