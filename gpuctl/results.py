"""What the Python API returns. docs/json.md describes the fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar


@dataclass(frozen=True)
class GpuInfo:
    host: str
    index: int
    slice: int | None
    uuid: str | None  # Slurm does not report it
    name: str
    state: str
    reason: str | None
    memory_total: int | None
    memory_used: int | None
    utilization: int | None
    jobs: list[int]
    processes: list[dict[str, Any]]
    target: str | None = None
    suspended: list[int] | None = None


@dataclass(frozen=True)
class JobInfo:
    host: str
    id: int
    sweep: int | None
    task: int | None
    tasks: dict[str, Any] | None
    user: str
    name: str | None
    command: list[str]
    demand: dict[str, Any]
    state: str
    reason: str | None
    estimate: float | None
    idle: float | None
    attempt: int
    gpus: list[int]
    submitted: float
    started: float | None
    ended: float | None
    exit_code: int | None
    signal: int | None
    cwd: str | None
    log: str | None
    peak_gpu_memory: int | None
    peak_ram: int | None
    target: str | None = None
    reason_code: str | None = None
    blocked_by: list[int | str] | None = None
    begin: float | None = None
    waited_for: str | None = None
    time_left: float | None = None
    suspended: float | None = None
    params: dict[str, str] | None = None
    error_log: str | None = None
    snapshot: str | None = None
    commit: str | None = None
    dirty: bool | None = None
    retry_of: int | None = None
    retried_as: list[int] | None = None
    cause: str | None = None

    @property
    def ok(self) -> bool:
        return self.state == "done"


@dataclass(frozen=True)
class Status:
    gpus: tuple[GpuInfo, ...]
    jobs: tuple[JobInfo, ...]
    unknown: dict[str, str] = field(default_factory=dict)  # the hosts of a pool that did not answer, and why


T = TypeVar("T", GpuInfo, JobInfo)


def build(kind: type[T], reply: Mapping[str, Any]) -> T:
    """From a replies.Gpu or a replies.Job, which has more fields. A test holds these classes to those types."""
    return kind(**{each.name: reply[each.name] for each in fields(kind) if each.name in reply})
