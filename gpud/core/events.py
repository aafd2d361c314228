"""Everything that the engine can be told. An event is never stored: the records that it leads to are."""

from dataclasses import dataclass

from gpud.core.bookings import admission as bookings
from gpud.core.jobs.endings import Verdict
from gpud.core.jobs.recovery import Receipt
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.jobs.updates import Change
from gpud.core.state.model import Job, Lease, Notification, Process, Reading, Spec
from gpud.core.state.policy import Policy
from gpud.core.state.records import Record
from gpud.core.suspension.steps import Answer

# These ask for a new duty. Each gives a proposal, which counts only once it is on disk.


@dataclass(frozen=True)
class Admit:
    spec: Spec
    enclosing: tuple[Job, ...] = ()  # the jobs that the caller is in
    follows: tuple[Job, ...] = ()  # those that the new one is to run after


@dataclass(frozen=True)
class Adopt:
    spec: Spec


@dataclass(frozen=True)
class Confirm:
    job: Job


@dataclass(frozen=True)
class TakeOffer:
    job: Job
    lease: Lease  # from `offers.lease_for`, with the cgroup that the command has been put in
    shown: tuple[bytes, ...] | None = None  # its line of a --file
    code_changed: str | None = None


@dataclass(frozen=True)
class Update:
    job: Job
    change: Change
    user: str
    is_admin: bool


@dataclass(frozen=True)
class Join:
    job: Job
    guests: tuple[Process, ...]


@dataclass(frozen=True)
class Enclose:
    """A cgroup has been made for the job's containers."""

    job: Job
    containers: str


@dataclass(frozen=True)
class Drain:
    names: tuple[str, ...]
    everything: bool
    off: bool
    reason: str
    user: str


@dataclass(frozen=True)
class Book:
    wish: bookings.Wish
    booker: bookings.Booker


@dataclass(frozen=True)
class ChangeBooking:
    id: int
    change: bookings.Change
    booker: bookings.Booker


@dataclass(frozen=True)
class CancelBooking:
    id: int
    booker: bookings.Booker


@dataclass(frozen=True)
class Suspend:
    job: Job
    user: str
    by_admin: bool = False  # who is not its owner


@dataclass(frozen=True)
class Resume:
    job: Job
    user: str
    is_admin: bool = False


@dataclass(frozen=True)
class CallDriver:
    """This process is ready to call the driver for a job that is suspending or resuming."""

    job: Job
    caller: Process
    deadline: float  # uptime


@dataclass(frozen=True)
class Prove:
    """The result of `gpud check --suspend`, by UUID."""

    driver: str
    passed: tuple[str, ...]
    failed: tuple[str, ...]
    user: str


ProposingEvent = (
    Admit
    | Adopt
    | Confirm
    | TakeOffer
    | Update
    | Join
    | Enclose
    | Drain
    | Book
    | ChangeBooking
    | CancelBooking
    | Suspend
    | Resume
    | CallDriver
    | Prove
)

# From a job's owner, or an admin. These take effect even on a full disk.


@dataclass(frozen=True)
class Cancel:
    job: Job
    verdict: Verdict
    force: bool = False
    only_if_waiting: bool = False


@dataclass(frozen=True)
class CancelMany:
    """They are decided together, so that none starts on the GPUs that another leaves."""

    each: tuple[Cancel, ...]


@dataclass(frozen=True)
class CancelFutureTask:
    sweep: Job
    task: int
    verdict: Verdict


@dataclass(frozen=True)
class Release:
    job: Job
    indices: frozenset[int]


@dataclass(frozen=True)
class WaiterListens:
    """The gpuctl of a waiting job is connected, and ready for an offer."""

    job: Job


@dataclass(frozen=True)
class OfferFailed:
    job: Job


UserEvent = Cancel | CancelMany | CancelFutureTask | Release | WaiterListens | OfferFailed

# What is seen of a job's processes.


@dataclass(frozen=True)
class LaunchHangs:
    job: Job
    why: str


@dataclass(frozen=True)
class LaunchFailed:
    job: Job
    why: str
    is_lasting: bool  # no wait would mend it
    began: float  # uptime


@dataclass(frozen=True)
class LaunchMayBeRetried:
    job: Job


@dataclass(frozen=True)
class SeenRunning:
    job: Job


@dataclass(frozen=True)
class RamMeasured:
    job: Job
    peak: int


@dataclass(frozen=True)
class CapRenewed:
    job: Job
    problem: str | None  # why its cap could not be set again


@dataclass(frozen=True)
class WarningDue:
    job: Job


@dataclass(frozen=True)
class TimeUp:
    job: Job


@dataclass(frozen=True)
class CommandExited:
    """Its keeper is about to say how."""

    job: Job


@dataclass(frozen=True)
class KeeperReported:
    job: Job
    report: KeeperReport
    has_others: bool  # the job may have processes that are not below the keeper


@dataclass(frozen=True)
class ExitStatusLost:
    job: Job


@dataclass(frozen=True)
class SignalWasDelayed:
    """The SIGTERM of an ending job had to wait for the disk, or for its GPU state."""

    job: Job


@dataclass(frozen=True)
class SignalReachesCommand:
    """The command of an ending job still lives, and is about to get its first signal."""

    job: Job


@dataclass(frozen=True)
class SignalHandled:
    job: Job


@dataclass(frozen=True)
class WillNotDie:
    job: Job
    processes: str  # their names


@dataclass(frozen=True)
class WaiterGone:
    job: Job


@dataclass(frozen=True)
class HoldersGone:
    job: Job


@dataclass(frozen=True)
class ContainersGone:
    """The last container of a lingering job has ended."""

    job: Job
    out_of_ram: str | None


@dataclass(frozen=True)
class ProcessesGone:
    job: Job


@dataclass(frozen=True)
class DriverAnswered:
    job: Job
    answer: Answer
    fence_problem: str | None = None  # why its fence could not be shut, where the answer called for that


@dataclass(frozen=True)
class StateMoved:
    job: Job
    part: float


@dataclass(frozen=True)
class SuspendedProcessGone:
    job: Job


ProcessEvent = (
    LaunchHangs
    | LaunchFailed
    | LaunchMayBeRetried
    | SeenRunning
    | RamMeasured
    | CapRenewed
    | WarningDue
    | TimeUp
    | CommandExited
    | KeeperReported
    | ExitStatusLost
    | SignalWasDelayed
    | SignalReachesCommand
    | SignalHandled
    | WillNotDie
    | WaiterGone
    | HoldersGone
    | ContainersGone
    | ProcessesGone
    | DriverAnswered
    | StateMoved
    | SuspendedProcessGone
)

# The machine, the disk, and the daemon itself.


@dataclass(frozen=True)
class DaemonStarted:
    boot_id: str
    receipts: dict[int, Receipt]  # by job
    dead_commands: frozenset[int]  # the jobs with a lease whose command is not there


@dataclass(frozen=True)
class GpusRead:
    """A reading, and with it a round of scheduling."""

    reading: Reading
    before_event: int  # what `next_event` was when the reading began
    before_job: int  # and `next_job`
    is_stale: bool = False  # it is too old to grant on


@dataclass(frozen=True)
class ReadingIsSlow:
    pass


@dataclass(frozen=True)
class SettingsChanged:
    policy: Policy


@dataclass(frozen=True)
class ProposalWritten:
    records: list[Record]


@dataclass(frozen=True)
class DiskFailed:
    why: str


@dataclass(frozen=True)
class DiskRecovered:
    pass


@dataclass(frozen=True)
class Archived:
    """The history has these ended jobs now, and so many of the oldest audit events."""

    jobs: list[Job]
    events: int


@dataclass(frozen=True)
class SaveUsage:
    only_new_peaks: bool = False


@dataclass(frozen=True)
class ForgetUnleased:
    before: float  # unleased use up to this time is older than `keep_history`


@dataclass(frozen=True)
class TimePassed:
    seconds: float  # of uptime, since the last of these


@dataclass(frozen=True)
class NotificationSettled:
    notification: Notification


@dataclass(frozen=True)
class Note:
    """A line for the audit trail."""

    kind: str
    text: str
    job: Job | None = None
    tell_owner: bool = False


@dataclass(frozen=True)
class Continue:
    """Nothing has happened. The engine goes on with the follow-ups that it has left."""


DaemonEvent = (
    DaemonStarted
    | GpusRead
    | ReadingIsSlow
    | SettingsChanged
    | ProposalWritten
    | DiskFailed
    | DiskRecovered
    | Archived
    | SaveUsage
    | ForgetUnleased
    | TimePassed
    | NotificationSettled
    | Note
    | Continue
)
Event = ProposingEvent | UserEvent | ProcessEvent | DaemonEvent
