"""The phases of a job, and the records that take it from one to the next.

`TRANSITIONS` is the whole rule. A record that it does not list for a job's phase is illegal, and is neither applied nor
written. docs/architecture.md has it as a diagram.

A job's GPUs and its processes are two things. It has GPUs while it has a lease. It has processes of its own, which gpud
may signal, only if gpuctl or a keeper started them: a script that used `request` or `adopt` has a lease and no more.

A sweep never runs itself. Its tasks are jobs of their own, and go through the same phases as any other.
"""

from typing import Literal

from gpud.core.state.model import Job, JobState
from gpud.core.state.records import (
    Calling,
    Confirmed,
    Due,
    Enclosed,
    Ended,
    Ending,
    Exited,
    JobRecord,
    Joined,
    Lingering,
    Measured,
    Overtaken,
    Postponed,
    Protected,
    Released,
    Requeued,
    Resumed,
    Resuming,
    Signalled,
    Stalled,
    Started,
    Suspended,
    Suspending,
    Throttled,
    Unsuspended,
    Updated,
    Wanted,
    Warned,
)

Phase = Literal["queued", "running", "suspending", "suspended", "resuming", "ending", "ended", "sweeping", "called-off"]

TRANSITIONS: dict[Phase, dict[type[JobRecord], Phase]] = {
    # It has no lease. It may be in line, or parked: held, postponed, or waiting for other jobs or its --begin.
    "queued": {
        Updated: "queued",
        Throttled: "queued",
        Confirmed: "queued",
        Postponed: "queued",
        Resumed: "queued",
        Due: "queued",
        Overtaken: "queued",
        Protected: "queued",
        Started: "running",
        Ended: "ended",
    },
    # It has a lease, and nothing has been decided about its end.
    "running": {
        Updated: "running",
        Warned: "running",
        Measured: "running",
        Joined: "running",
        Enclosed: "running",
        Lingering: "running",
        Exited: "running",
        Released: "running",
        Suspending: "suspending",
        Ending: "ending",
        Requeued: "queued",
        Ended: "ended",
    },
    # Its GPU state is being moved to RAM. If that fails, it runs on, or else the move is undone.
    "suspending": {
        Updated: "suspending",
        Measured: "suspending",
        Exited: "suspending",
        Calling: "suspending",
        Stalled: "suspending",
        Wanted: "suspending",
        Suspended: "suspended",
        Resuming: "resuming",
        Unsuspended: "running",
        Ending: "ending",
        Requeued: "queued",
        Ended: "ended",
    },
    # It has its processes and its host resources, and no GPU.
    "suspended": {
        Updated: "suspended",
        Measured: "suspended",
        Exited: "suspended",
        Wanted: "suspended",
        Resuming: "resuming",
        Ending: "ending",
        Requeued: "queued",
        Ended: "ended",
    },
    # It has its GPU again, and its state is being moved back. If there turns out to be no room, that is put off.
    "resuming": {
        Updated: "resuming",
        Measured: "resuming",
        Exited: "resuming",
        Calling: "resuming",
        Stalled: "resuming",
        Wanted: "resuming",
        Suspended: "suspended",
        Unsuspended: "running",
        Ending: "ending",
        Requeued: "queued",
        Ended: "ended",
    },
    # Its outcome is known. It keeps its lease until its processes have gone, or its script has let go.
    # GPU state that is on the move goes back to the GPU, so that the job can save its work.
    "ending": {
        Measured: "ending",
        Enclosed: "ending",
        Exited: "ending",
        Released: "ending",
        Ending: "ending",
        Signalled: "ending",
        Calling: "ending",
        Stalled: "ending",
        Suspended: "ending",
        Resuming: "ending",
        Unsuspended: "ending",
        Requeued: "queued",
        Ended: "ended",
    },
    # A sweep whose tasks are still being queued or run.
    "sweeping": {
        Updated: "sweeping",
        Confirmed: "sweeping",
        Postponed: "sweeping",
        Due: "sweeping",
        Ending: "called-off",
        Ended: "ended",
    },
    # A sweep that queues no more tasks, and ends with the last that runs.
    "called-off": {
        Updated: "called-off",
        Confirmed: "called-off",
        Postponed: "called-off",
        Due: "called-off",
        Ending: "called-off",
        Ended: "ended",
    },
    "ended": {},
}

# `Job.state` is stored and sent. A keeper takes any value but "running" and "ending" for the end of its job.
_STATE_IN_PHASE: dict[Phase, JobState] = {
    "queued": "queued",
    "running": "running",
    "suspending": "running",
    "suspended": "running",
    "resuming": "running",
    "ending": "ending",
    "sweeping": "queued",
    "called-off": "queued",
}


def phase_of(job: Job) -> Phase:
    if job.state == "queued" and job.sweep:
        return "called-off" if job.outcome else "sweeping"
    if job.state == "running" and job.suspension:
        return job.suspension.step
    if job.state == "queued" or job.state == "running" or job.state == "ending":
        return job.state
    return "ended"


def allows(job: Job, record: JobRecord) -> bool:
    return type(record) in TRANSITIONS[phase_of(job)]


def state_after(job: Job, record: JobRecord) -> JobState:
    """An ended job's state is its outcome."""
    if isinstance(record, Ended):
        return record.outcome
    return _STATE_IN_PHASE[TRANSITIONS[phase_of(job)][type(record)]]


def is_waiting(job: Job) -> bool:
    """It is live, and has no lease. A live sweep counts, whatever its tasks are doing."""
    return job.state == "queued"


def is_running(job: Job) -> bool:
    """It has started, and nothing has been decided about its end. It may be suspended."""
    return job.state == "running"


def is_suspended(job: Job) -> bool:
    """Its GPU state is in RAM, and it has no GPU."""
    return job.suspension is not None and job.suspension.step == "suspended"


def is_moving(job: Job) -> bool:
    """Its GPU state is on its way to RAM or back."""
    return job.suspension is not None and job.suspension.step != "suspended"


def is_ending(job: Job) -> bool:
    return job.state == "ending"


def has_lease(job: Job) -> bool:
    """An ended job remembers its last lease in `Job.lease`, but does not have it."""
    return is_running(job) or is_ending(job)


def has_processes(job: Job) -> bool:
    """Whether it has processes that gpud watches, and may signal."""
    return has_lease(job) and job.lease is not None and job.lease.command is not None


def has_succeeded(job: Job) -> bool:
    return job.state == "done"


def shown_state(job: Job) -> str:
    """The state that users see. A sweep is shown as running from the start of its first task."""
    phase = phase_of(job)
    if phase == "called-off":
        return "ending"
    if is_waiting(job) and job.held:
        return "held"
    if phase == "sweeping" and job.started:
        return "running"
    return job.state
