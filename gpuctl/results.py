"""What the Python API returns. docs/json.md describes the fields."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar


@dataclass(frozen=True)
class GpuInfo:
    host: str
    index: int
    slice: int | None
    uuid: str
    name: str
    state: str
    reason: str | None
    memory_total: int | None
    memory_used: int | None
    utilization: int | None
    jobs: list[int]
    processes: list[dict[str, Any]]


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

    @property
    def ok(self) -> bool:
        return self.state == "done"


@dataclass(frozen=True)
class Status:
    gpus: tuple[GpuInfo, ...]
    jobs: tuple[JobInfo, ...]


T = TypeVar("T", GpuInfo, JobInfo)


def build(kind: type[T], view: dict[str, Any]) -> T:
    """A newer daemon may send more."""
    return kind(**{field.name: view[field.name] for field in fields(kind)})
