"""What the engine asks its driver to do, once the records of the same step have been written.

No effect is stored. Whatever a crash cuts short is asked for again when the next daemon starts.
"""

from dataclasses import dataclass

from gpud.core.state.model import Job, Notification


@dataclass(frozen=True)
class SendOffer:
    """Tell the job's gpuctl to take its GPUs."""

    job: Job


@dataclass(frozen=True)
class Launch:
    """Start a keeper, which takes the GPUs of a submitted job."""

    job: Job


@dataclass(frozen=True)
class RetryLaunch:
    job: Job
    seconds: float


@dataclass(frozen=True)
class Watch:
    """Watch the job's processes and deadlines as they are now, in place of any before."""

    job: Job


@dataclass(frozen=True)
class SendWarning:
    """Send the job its --signal."""

    job: Job


@dataclass(frozen=True)
class StopProcesses:
    job: Job


@dataclass(frozen=True)
class MoveGpuState:
    """Call the driver for a job that is suspending or resuming, until it is neither."""

    job: Job


@dataclass(frozen=True)
class SendStanding:
    job: Job


@dataclass(frozen=True)
class SendMessage:
    job_id: int
    text: str


@dataclass(frozen=True)
class TellUser:
    """News of a booking, for a user who may have no job to hear it through."""

    user: str
    text: str
    through_jobs: bool = True


@dataclass(frozen=True)
class CleanUp:
    """A job or its attempt is over. Let go of its client, its cgroup and its receipt."""

    job: Job


@dataclass(frozen=True)
class Notify:
    notification: Notification


@dataclass(frozen=True)
class ReadGpus:
    """A job may be able to start."""


@dataclass(frozen=True)
class WatchGpusEmpty:
    """A job has left, so read the GPUs often until they are clear."""


@dataclass(frozen=True)
class RenewCaps:
    """A new probe reads the GPUs, so the driver may be new too, and know nothing of the caps."""


@dataclass(frozen=True)
class ExplainWaits:
    """The reasons for which jobs wait may have changed."""


@dataclass(frozen=True)
class ContinueSoon:
    """Follow-ups are left. Send `Continue` when others have had a turn."""


Effect = (
    SendOffer
    | Launch
    | RetryLaunch
    | Watch
    | SendWarning
    | StopProcesses
    | MoveGpuState
    | SendStanding
    | SendMessage
    | TellUser
    | CleanUp
    | Notify
    | ReadGpus
    | WatchGpusEmpty
    | RenewCaps
    | ExplainWaits
    | ContinueSoon
)
