"""The shape of everything that a daemon sends. docs/json.md and docs/protocol.md say what the fields mean.

The daemon's views return these types, Slurm's jobs are put in them, and the client reads them. `typing` is slow to
import, so the modules that `gpuctl run` loads import this one only under TYPE_CHECKING.

Python 3.10 cannot mark a single key as optional, so the optional keys of a type are in a base class of its own.
"""

from typing import Any, TypedDict

Message = dict[str, Any]  # a frame whose shape is not known yet


class _MentionOfTime(TypedDict, total=False):
    time: float
    length: int  # of its words


class Mention(_MentionOfTime):
    """Where a sentence names a job, a command or a time. See mentions.py."""

    field: str
    at: int
    job: str | None


class _WithMentions(TypedDict, total=False):
    mentions: list[Mention]


class _FromTarget(_WithMentions, total=False):
    target: str  # added by a client that asked with --on


class _DemandExtras(TypedDict, total=False):
    suspendable: bool  # releases before 0.3.0 send neither of these
    idle: float | None


class Demand(_DemandExtras):
    gpus: int
    gpus_max: int | None
    gpu_ids: list[int | str] | None
    type: str | None
    gpu_mem: int | None
    share: bool
    max_util: int | None
    window: float | None
    cpus: int | None
    ram: int | None
    res: dict[str, int]
    priority: int
    preemptible: bool
    time: float | None
    grace: float | None
    signal: int | None
    signal_before: float | None


class _TasksExtras(TypedDict, total=False):
    suspended: int  # of those that count as running
    max_failures: int | None  # releases before 0.4.0 send neither this nor the next
    params: list[str]  # their names


class Tasks(_TasksExtras):
    """A sweep's progress. Slurm's listing has only live tasks, so there the counts of ended ones are None."""

    total: int | None
    waiting: int
    running: int
    done: int | None
    failed: int | None
    cancelled: int | None
    unsuccessful: list[int] | None
    limit: int | None
    spans: list[list[int]]  # the first task, the last and the step


class Stint(TypedDict):
    begun: float
    ended: float
    gpus: list[int]


class _AccessExtras(TypedDict, total=False):
    error_log: bytes | None  # releases before 0.4.0 do not send it


class Access(_AccessExtras):
    """What a job's owner needs to read its log or attach to it. JSON leaves it out."""

    log: bytes | None
    terminal: str | None


class Event(_FromTarget):
    host: str
    seq: int
    time: float
    kind: str
    text: str
    job: int | None
    user: str | None
    gpus: list[int]


class Usage(TypedDict):
    stints: list[Stint]
    gpu_seconds: float | None
    gpu_seconds_used: float | None
    energy: float | None
    peak_gpu_memory: int | None
    peak_ram: int | None
    partial: bool | None


class _Prospect(TypedDict, total=False):
    """More about a wait. Release 0.1.0 sends none of these."""

    reason_code: str | None
    blocked_by: list[int | str]  # jobs, and bookings such as "R3"
    place_is_guess: bool
    guess: float | None  # its likely start, where jobs with no limit leave `estimate` unknown
    passable_until: float | None  # until when smaller jobs may start before it


class Suspension(TypedDict):
    """Where a job's GPU state is. The job's `reason` says why, and what it waits for."""

    step: str  # "suspending", "suspended" or "resuming"
    cause: str  # "request", "idle", "preemption", "booking" or "slice"
    gpu: int  # the one that it goes on with
    memory: int  # bytes
    progress: float | None  # from 0 to 1, while memory moves
    wanted: bool  # it is in line to go on


class _OfSuspending(TypedDict, total=False):
    """Releases before 0.3.0 send none of these."""

    suspended: float | None  # since when, from the end of its save to the end of its restore
    suspension: Suspension | None
    suspensions: list[Stint]  # the times for which it was suspended and had no GPU, with the one under way
    cannot_suspend: str | None  # of a running job that gpud may suspend by itself: why it could not now


class _OfStudies(TypedDict, total=False):
    """Releases before 0.4.0 send none of these."""

    params: dict[str, str] | None
    error_log: str | None
    snapshot: str | None
    commit: str | None
    dirty: bool | None
    code_changed: str | None  # how its repository changed while it waited
    retry_of: int | None
    retried_as: list[int]
    cause: str | None  # of its end


class MemoryAdvice(TypedDict):
    peak: int  # bytes, on any one GPU
    enough: int  # a --gpu-mem that should do


class _OfShares(TypedDict, total=False):
    """Releases before 0.4.0 send none of these."""

    share_limit: str | None  # "cap" or "variables"
    cap_problem: str | None
    gpu_mem_advice: MemoryAdvice | None


class _JobExtras(_FromTarget, _Prospect, _OfSuspending, _OfStudies, _OfShares, total=False):
    begin: float | None  # release 0.1.0 does not send this or the next two
    waited_for: str | None  # why it waited, once it has started
    time_left: float | None
    events: list[Event]  # only from `show`
    nodes: str | None  # only on Slurm
    gpu_seconds_idle: float | None  # release 0.1.0 does not send this
    containers_cgroup: str | None  # releases before 0.4.0 do not send this or the next
    lingering: bool


class Job(Usage, _JobExtras):
    host: str
    id: int
    sweep: int | None
    task: int | None
    tasks: Tasks | None
    attempt: int
    after: list[int]
    after_any: list[int]
    user: str
    uid: int | None
    kind: str
    name: str | None
    command: list[str]
    demand: Demand
    state: str
    reason: str | None
    place: int | None
    estimate: float | None
    idle: float | None
    enforced: list[str] | None
    gpus: list[int]
    uuids: list[str]
    pid: int | None
    cgroup: str | None
    fenced: bool
    submitted: float
    started: float | None
    ended: float | None
    exit_code: int | None
    signal: int | None
    cwd: str | None
    log: str | None
    access: Access | None


class GpuProcess(TypedDict):
    pid: int
    user: str | None
    name: str | None
    kind: str
    container: str | None
    memory: int | None
    job: int | None


class _GpuExtras(_FromTarget, total=False):
    suspended: list[int]  # the jobs that will go on with it; releases before 0.3.0 do not send this


class Gpu(_GpuExtras):
    host: str
    index: int
    slice: int | None
    sliced: bool
    uuid: str | None  # Slurm does not report it
    name: str
    simulated: bool
    state: str
    reason: str | None
    memory_total: int | None
    memory_used: int | None
    utilization: int | None
    jobs: list[int]
    users: list[str]
    processes: list[GpuProcess]


class BookedDemand(TypedDict):
    gpus: int
    gpu_ids: list[int | str] | None
    type: str | None


class Reservation(_FromTarget):
    """A booking, or a maintenance window."""

    host: str
    id: str  # such as "R3"
    kind: str  # "booking" or "maintenance"
    user: str | None  # whose jobs may use it; None for maintenance
    by: str  # who made it
    reason: str
    state: str  # "upcoming", "active", "lent", "ended" or "cancelled"
    begins: float
    ends: float | None  # None for maintenance that lasts until an admin ends it
    demand: BookedDemand
    gpus: list[int]  # those set aside for it, which may change until it begins
    jobs: list[int]  # its owner's, that are on them
    at_risk: bool
    risk: str | None  # what may keep it from its GPUs


class Reserved(TypedDict):
    """The reply to `reserve`, `update_reservation` and `cancel_reservation`."""

    now: float
    reservation: Reservation


class Calendar(TypedDict):
    """The reply to `reservations`, the earliest first."""

    now: float
    reservations: list[Reservation]


class Limit(TypedDict):
    value: float | None
    source: str | None  # "user", "group NAME" or "everyone"


class FairShare(TypedDict):
    gpu_seconds: float  # recent use, faded
    part: float  # of everyone's, from 0 to 1
    rank: int  # 1 is the user who has had least
    users: int


class SiteRules(TypedDict):
    """Settings that are the same for everyone. Times are seconds."""

    grace: float
    max_grace: float
    overtake: float
    idle_warn: float
    idle_reclaim: float | None
    horizon: float
    no_show: float | None
    short_gpus: int
    short_time: float | None


class SuspendRules(TypedDict):
    """The settings under [suspend], and whether they can be applied."""

    jobs: str  # "marked", "all" or "none"
    ram: int
    ram_used: int
    slice: float
    max_wait: float
    driver: str | None  # its version
    problem: str | None  # why gpud suspends nothing by itself


class _LimitsExtras(TypedDict, total=False):
    suspend: SuspendRules | None  # releases before 0.3.0 do not send it


class Limits(_LimitsExtras):
    """The reply to `limits`."""

    host: str
    user: str
    is_admin: bool
    # By the setting's name: gpus_per_user, gpus_when_others_wait, default_time, max_time, and reserve in GPU-seconds.
    limits: dict[str, Limit]
    gpus_held: int  # those that count towards a limit
    gpu_seconds_booked: float  # those that count towards `reserve`
    fair_share: FairShare
    site: SiteRules


class Causes(TypedDict):
    """What lies behind a listing's sentences, so that `gpud check` can give the remedy."""

    warning: str | None  # of the first
    gpus: dict[str, str]  # by UUID, for those whose reason has a remedy of its own


class _ListingExtras(TypedDict, total=False):
    reservations: list[Reservation]  # those that are not over
    causes: Causes
    suspend: SuspendRules  # releases before 0.3.0 do not send it
    history_problem: str | None
    enforce: str
    nodes: list[list[str]]  # only on Slurm: a row of the table for each node and model


class Listing(_ListingExtras):
    """The reply to `ls`."""

    now: float
    gpus: list[Gpu]
    jobs: list[Job]
    more: int
    after: int
    warnings: list[str]
    lapses: list[str]
    notes: list[str]


class Shown(TypedDict):
    """The reply to `show`."""

    now: float
    job: Job


class Moved(Shown):
    """The reply to `suspend` and `resume`."""

    changed: bool  # false if it was so already
    warnings: list[str]


class HistoryPage(TypedDict):
    now: float
    jobs: list[Job]
    more: bool


class TaskPage(HistoryPage):
    after: int  # asks for the next page


class Failures(TaskPage):
    """What has become of a job's tasks that did not succeed. `jobs` has the last run of those that are left."""

    left: int
    mended: int
    retrying: int
    under_way: list[int]  # the live jobs that retry them
    family: list[int]  # the job that was first submitted, its retries, and theirs


class Newest(TypedDict):
    job: int | None


class Payload(TypedDict):
    """What a submitted job was stored with."""

    payload: bytes
    command: list[bytes]
    cwd: bytes
    params: dict[str, bytes]


class EventPage(TypedDict):
    events: list[Event]
    more: bool
    after: int


class Trends(TypedDict):
    now: float
    begin: float
    step: float
    gpus: dict[str, dict[str, list[int | None]]]  # by UUID, `utilization`, `memory_used` and `memory_peak`


class UnleasedSpan(TypedDict):
    user: str
    begun: float
    ended: float
    gpu_seconds: float


class UnleasedPage(TypedDict):
    spans: list[UnleasedSpan]
    after: str | None  # asks for the next page; None on the last


class WaitingOfUser(TypedDict):
    jobs: int
    longest: float | None
    lowest: int  # priority


class WaitHistogram(TypedDict):
    bounds: list[int]
    counts: list[int]
    sum: float


class _StatsExtras(TypedDict, total=False):
    history_problem: str | None  # release 0.1.0 does not send it
    suspensions: dict[str, int]  # by cause. Releases before 0.3.0 send neither this nor the next
    suspend_failures: dict[str, int]  # of "suspend" and of "resume"


class Stats(_StatsExtras):
    paused: str | None
    waiting: dict[str, WaitingOfUser]
    waits: WaitHistogram
    ended: dict[str, int]
    troubles: dict[str, int]


class _StandingExtras(_WithMentions, total=False):
    warnings: list[str]  # in reply to `ask`, `submit` and `retry`
    lingering: bool  # its containers have outlived its command


class Standing(_StandingExtras):
    """How a job stands: the reply to most verbs that make or change one, and also a notice."""

    job: int
    state: str
    outcome: str | None
    reason: str | None
    kept: bool


class _CancelledExtras(TypedDict, total=False):
    cannot_save: list[str]  # the jobs and tasks that are ended while suspended, such as "12.3"


class Cancelled(Standing, _CancelledExtras):
    """The reply to `cancel`."""

    ref: str
    kind: str
    was_live: bool


class CancelledMine(_CancelledExtras):
    jobs: list[int]
    kept: bool


class Waiting(_WithMentions, _Prospect):
    """The notice of why a job waits."""

    job: int
    place: int | None
    estimate: float | None
    reason: str


class _GrantExtras(TypedDict, total=False):
    share_variables: dict[str, str]  # releases before 0.4.0 do not send it


class Grant(_GrantExtras):
    """What a client needs to set a job's variables. The reply to `take` or `begin` has it if `granted` is true."""

    gpus: list[int]
    attempt: int
    sweep: int | None
    task: int | None
    uuids: list[str]
    visible: list[str]
    ports: list[int]


class Joined(Grant):
    """The reply to `join`."""

    job: int
    key: str


class Containers(TypedDict):
    """Where a job's containers belong. Without a `cgroup`, `problem` says why there is none."""

    cgroup: str | None
    slice: str | None  # the same cgroup, as systemd names it
    problem: str | None


class Adopted(TypedDict):
    job: int
    gpus: list[int]


class HeldLease(TypedDict):
    job: int
    gpus: list[int]


class Held(TypedDict):
    leases: list[HeldLease]


class Released(TypedDict):
    kept: bool


class _DrainedExtras(TypedDict, total=False):
    reservation: Reservation  # the window that `begins` made


class Drained(_DrainedExtras):
    uuids: list[str]
    closed: bool | None
    notes: list[str]


class _FitExtras(TypedDict, total=False):
    daemon: str  # added by an agent: it is the same for two names of one host


class Fit(_FitExtras):
    now: int
    slots: int
    waiting: int


class LogBlock(TypedDict):
    """A piece of a log, as an agent sends it."""

    inode: int
    size: int
    at: int
    data: bytes
