"""The arguments of each verb. A new field needs a default: older clients do not send it.

These classes are the wire's format. intake.py turns them into the core's, so that either can change without the other.
"""

from dataclasses import dataclass, field
from typing import Literal

from gpud.core.state.model import Channel, Need, Occasion, Sweep


@dataclass(frozen=True)
class Demand:
    gpus: int = 1
    gpus_max: int | None = None
    gpu_ids: tuple[str, ...] = ()  # indices, or UUIDs or their beginnings
    types: tuple[str, ...] = ()
    gpu_mem: int | None = None
    share: bool = False
    max_util: int | None = None
    window: float | None = None
    cpus: int | None = None
    ram: int | None = None
    res: tuple[Need, ...] = ()
    priority: int = 0
    preemptible: bool = False
    suspendable: bool = False
    idle: float | None = None
    time: float | None = None
    grace: float | None = None
    signal: int | None = None
    signal_before: float = 0


@dataclass(frozen=True)
class Batch:
    log: bytes
    own_log: bool = False
    retries: int = 0
    restart: bool = True
    tty: bool = False
    max_wait: float | None = None
    sweep: Sweep | None = None
    whole: bool = False
    provisional: bool = False
    begin: float | None = None
    hold: bool = False
    error_log: bytes | None = None
    fills_logs: bool = False
    overwrite: bool = False
    snapshot: bytes | None = None
    commit: str | None = None
    dirty: bool | None = None
    # Version 1 accepts these, and ignores them.
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    task: int | None = None


@dataclass(frozen=True)
class Ask:
    key: str
    kind: Literal["run", "shell", "request"]
    demand: Demand = field(default_factory=Demand)
    command: tuple[bytes, ...] = ()
    cwd: bytes | None = None
    name: str | None = None
    script: tuple[int, ...] = ()
    job: int | None = None  # once the client knows the id, asking again only finds the job
    notify: tuple[Occasion, ...] = ()
    channels: tuple[Channel, ...] = ()
    payload: bytes = b""


@dataclass(frozen=True)
class Ref:
    job: int
    task: int | None = None


@dataclass(frozen=True)
class Submit:
    key: str
    command: tuple[bytes, ...]
    cwd: bytes
    batch: Batch
    payload: bytes  # for the keeper; the daemon only stores it
    demand: Demand = field(default_factory=Demand)
    name: str | None = None
    after: tuple[Ref, ...] = ()
    after_any: tuple[Ref, ...] = ()
    notify: tuple[Occasion, ...] = ()
    channels: tuple[Channel, ...] = ()


@dataclass(frozen=True)
class Fit:
    demand: Demand = field(default_factory=Demand)


@dataclass(frozen=True)
class Confirm:
    job: int
    key: str


@dataclass(frozen=True)
class Begin:
    job: int
    key: str
    attempt: int
    command: int
    shown: tuple[bytes, ...] | None = None
    code_changed: str | None = None


@dataclass(frozen=True)
class Code:
    snapshot: bytes | None = None
    commit: str | None = None
    dirty: bool | None = None


@dataclass(frozen=True)
class Retry:
    key: str
    job: int
    task: int | None = None
    after: tuple[Ref, ...] | None = None
    once: bool = False  # refuse it if other retries have left nothing to mend
    # The rest are changes.
    after_any: tuple[Ref, ...] = ()
    tasks: tuple[int, ...] | None = None  # of a sweep: only these
    demand: Demand = field(default_factory=Demand)
    changes: tuple[str, ...] = ()  # the fields of `demand` that count
    limit: int | None = None
    name: str | None = None
    max_wait: float | None = None
    notify: tuple[Occasion, ...] = ()
    channels: tuple[Channel, ...] = ()
    payload: bytes | None = None
    code: Code | None = None


@dataclass(frozen=True)
class Update:
    job: int
    task: int | None = None
    time: float | None = None
    held: bool | None = None
    priority: int | None = None
    keep: float | None = None
    among_own: bool = False
    demand: Demand = field(default_factory=Demand)
    changes: tuple[str, ...] = ()  # the fields of `demand` that count
    limit: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class Take:
    job: int
    key: str
    keeper: int | None = None
    command: int | None = None


@dataclass(frozen=True)
class Withdraw:
    job: int
    key: str
    timed_out: bool = False


@dataclass(frozen=True)
class Report:
    job: int
    key: str
    exit_code: int | None = None
    signal: int | None = None
    empty: bool = False
    abandoned: bool = False
    peak_ram: int | None = None
    emptied_at: float | None = None
    interrupted: bool = False


@dataclass(frozen=True)
class Containers:
    job: int
    key: str


@dataclass(frozen=True)
class Release:
    job: int
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Held:
    job: int | None = None
    gpus: tuple[int, ...] = ()
    script: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cancel:
    job: int
    force: bool = False
    task: int | None = None


@dataclass(frozen=True)
class CancelMine:
    jobs: tuple[int, ...]
    queued: bool = False
    force: bool = False
    of_anyone: bool = False  # other people's jobs are then not passed over, and the caller must be an admin


@dataclass(frozen=True)
class Join:
    job: int
    task: int | None = None


@dataclass(frozen=True)
class ProveSuspend:
    driver: str = ""
    passed: tuple[str, ...] = ()  # UUIDs
    failed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Adopt:
    pid: int


@dataclass(frozen=True)
class Drain:
    gpus: tuple[str, ...] = ()
    all: bool = False
    off: bool = False
    reason: str = ""
    begins: float | None = None  # it makes a maintenance window
    ends: float | None = None
    key: str = ""  # for a window, as in Reserve


@dataclass(frozen=True)
class Reserve:
    key: str  # chosen by the client, so that a repeated request makes no second booking
    begins: float
    ends: float
    gpus: int = 1
    gpu_ids: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    user: str | None = None  # the caller, unless it is given
    reason: str = ""


@dataclass(frozen=True)
class UpdateReservation:
    """None leaves a thing as it is. `begins` alone moves the booking, and keeps its length."""

    id: int
    begins: float | None = None
    ends: float | None = None
    time: float | None = None  # its whole length, in place of `ends`
    gpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    types: tuple[str, ...] | None = None
    reason: str | None = None


@dataclass(frozen=True)
class CancelReservation:
    id: int


@dataclass(frozen=True)
class Reservations:
    id: int | None = None  # only this one, even if it is over
    past: bool = False  # those that took place and are over, in place of the others


@dataclass(frozen=True)
class Limits:
    user: str | None = None


@dataclass(frozen=True)
class Ls:
    mine: bool = False
    user: str | None = None
    after: int = 0
    limit: int | None = None
    fold: bool = False
    line: int | None = None  # list those that wait in their likely order, leaving out the first so many
    fresh: bool = True
    begun: bool = False  # list all that have ever run, as if they ran now


@dataclass(frozen=True)
class Trends:
    since: float
    until: float | None = None
    points: int = 120


@dataclass(frozen=True)
class Unleased:
    user: str | None = None
    since: float | None = None
    after: str | None = None


@dataclass(frozen=True)
class Stats:
    pass


@dataclass(frozen=True)
class Show:
    job: int
    task: int | None = None
    events: bool = True
    wait: float = 0


@dataclass(frozen=True)
class Tasks:
    job: int
    after: int = -1  # a task's number
    unsuccessful: bool = False


@dataclass(frozen=True)
class Failures:
    job: int
    task: int | None = None
    after: int = -2  # a task's number
    limit: int | None = None


@dataclass(frozen=True)
class Newest:
    pass


@dataclass(frozen=True)
class History:
    user: str | None = None
    since: float | None = None
    tasks: bool = False
    before: int | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Events:
    job: int | None = None
    user: str | None = None
    since: float | None = None
    after: int = 0
    tail: int | None = None
    wait: bool = False
