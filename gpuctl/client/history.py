"""Fetches the history, and adds it up by user and period. Periods are in the caller's time zone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from fnmatch import fnmatchcase

from gpuctl.client.backend import Backend
from gpuctl.protocol.replies import Job, UnleasedSpan

GROUPS = ("user", "name", "day", "week", "month")
TOTAL = "(total)"  # in place of a user


def ended(
    backend: Backend, user: str | None, since: float | None, tasks: bool, most: int | None = None
) -> Iterator[Job]:
    """Ended jobs, the highest id first."""
    before = None
    while most is None or most > 0:
        page = backend.history(user=user, since=since, tasks=tasks, before=before, limit=most)
        yield from page["jobs"]
        if not page["more"]:
            return
        before = page["jobs"][-1]["id"]
        if most is not None:
            most -= len(page["jobs"])


def ended_tasks(backend: Backend, sweep: int, unsuccessful: bool) -> Iterator[Job]:
    """In the order of their numbers."""
    after = -1
    while True:
        page = backend.tasks(sweep, after=after, unsuccessful=unsuccessful)
        yield from page["jobs"]
        if not page["more"]:
            return
        after = page["after"]


def is_named(job: Job, pattern: str | None) -> bool:
    """`pattern` may have a shell's wildcards. None matches every job."""
    if pattern is None or job["name"] == pattern:
        return True
    return bool(job["name"] and fnmatchcase(job["name"], pattern))


def jobs_since(backend: Backend, user: str | None, since: float) -> Iterator[Job]:
    """Jobs that run or have run. The live ones are fetched first, so that none is missed as it ends."""
    live = {job["id"]: job for job in backend.ls(limit=0, begun=True)["jobs"] if user in (None, job["user"])}
    for job in ended(backend, user, since, tasks=True):
        live.pop(job["id"], None)
        yield job
    yield from live.values()


def unleased_since(backend: Backend, user: str | None, since: float) -> list[UnleasedSpan] | None:
    """The use of GPUs with no lease. None if the backend does not measure it."""
    spans: list[UnleasedSpan] = []
    after = None
    while page := backend.unleased(user=user, since=since, after=after):
        spans += page["spans"]
        after = page["after"]
        if after is None:
            return spans
    return None


@dataclass
class Row:
    """Sums are None where nothing was measured."""

    period: str | None
    user: str
    name: str | None
    jobs: int = 0
    gpu_seconds: float = 0
    gpu_seconds_used: float | None = None
    energy: float | None = None
    peak_gpu_memory: int | None = None
    peak_ram: int | None = None
    waits: list[float] = field(default_factory=list)
    gpu_seconds_idle: float | None = None
    gpu_seconds_unleased: float | None = None
    seconds_suspended: float = 0

    def add(self, job: Job, held: float, wait: float | None) -> None:
        """What a job used is spread evenly over the time for which it held its GPUs."""
        self.jobs += 1
        self.gpu_seconds += held
        if wait is not None:
            self.waits.append(wait)
        share = held / job["gpu_seconds"] if job["gpu_seconds"] else 0
        if job["gpu_seconds_used"] is not None:
            self.gpu_seconds_used = (self.gpu_seconds_used or 0) + share * job["gpu_seconds_used"]
        if (idle := job.get("gpu_seconds_idle")) is not None:
            self.gpu_seconds_idle = (self.gpu_seconds_idle or 0) + share * idle
        if job["energy"] is not None:
            self.energy = (self.energy or 0) + share * job["energy"]
        if job["peak_gpu_memory"] is not None:
            self.peak_gpu_memory = max(self.peak_gpu_memory or 0, job["peak_gpu_memory"])
        if job["peak_ram"] is not None:
            self.peak_ram = max(self.peak_ram or 0, job["peak_ram"])


def _period(moment: float, by: str) -> tuple[str | None, float]:
    """The name of the period that `moment` is in, and when that period ends."""
    day = date.fromtimestamp(moment)
    if by == "day":
        name, following = day.isoformat(), day + timedelta(days=1)
    elif by == "week":
        name, following = f"{day:%G-W%V}", day + timedelta(days=7 - day.weekday())
    elif by == "month":
        name, following = f"{day:%Y-%m}", (day.replace(day=1) + timedelta(days=31)).replace(day=1)
    else:
        return None, float("inf")
    return name, datetime.combine(following, time()).timestamp()


def _seconds_by_period(begun: float, ended: float, by: str) -> Iterator[tuple[str | None, float]]:
    while begun < ended:
        period, boundary = _period(begun, by)
        yield period, min(ended, boundary) - begun
        begun = boundary


def _key(row: Row) -> tuple[str, str, str]:
    return row.period or "", row.user, row.name or ""


def _count(job: Job, rows: dict[tuple[str, str, str], Row], by: str, since: float, until: float) -> None:
    """A job counts in each period in which it ran, and its wait in the one in which it first started."""
    held: dict[str | None, float] = {}
    for stint in job["stints"]:
        for period, seconds in _seconds_by_period(max(since, stint["begun"]), min(until, stint["ended"]), by):
            held[period] = held.get(period, 0) + seconds * len(stint["gpus"])
    name = job["name"] if by == "name" else None
    for number, (period, seconds) in enumerate(held.items()):
        first = job["stints"][0]["begun"]
        row = Row(period, job["user"], name)
        row = rows.setdefault(_key(row), row)
        row.add(job, seconds, first - job["submitted"] if number == 0 and first >= since else None)
    for span in job.get("suspensions", ()):
        for period, seconds in _seconds_by_period(max(since, span["begun"]), min(until, span["ended"]), by):
            row = Row(period, job["user"], name)
            rows.setdefault(_key(row), row).seconds_suspended += seconds


def reports(jobs: Iterator[Job], groups: tuple[str, ...], since: float, until: float) -> dict[str, list[Row]]:
    """A report for each way of grouping, from one pass over the jobs."""
    tables: dict[str, dict[tuple[str, str, str], Row]] = {by: {} for by in groups}
    for job in jobs:
        for by, rows in tables.items():
            _count(job, rows, by, since, until)
    return {by: [rows[key] for key in sorted(rows)] for by, rows in tables.items()}


def with_unleased(rows: list[Row], spans: list[UnleasedSpan], by: str, since: float, until: float) -> list[Row]:
    """These rows with their unleased use, and new ones for use that has no job beside it.

    A span's use is spread evenly over its time. It belongs to no job, so by name it is in the row that has none.
    """
    found = {_key(row): replace(row, gpu_seconds_unleased=0) for row in rows}
    for span in spans:
        for period, seconds in _seconds_by_period(max(since, span["begun"]), min(until, span["ended"]), by):
            row = Row(period, span["user"], None)
            row = found.setdefault(_key(row), row)
            share = seconds / (span["ended"] - span["begun"])
            row.gpu_seconds_unleased = (row.gpu_seconds_unleased or 0) + share * span["gpu_seconds"]
    return [found[key] for key in sorted(found)]


def total(users: list[Row]) -> Row:
    """Of a report by user. In one by period, a job may be in several rows."""
    return Row(
        period=None,
        user=TOTAL,
        name=None,
        jobs=sum(row.jobs for row in users),
        gpu_seconds=sum(row.gpu_seconds for row in users),
        gpu_seconds_used=_sum_of_known(row.gpu_seconds_used for row in users),
        energy=_sum_of_known(row.energy for row in users),
        peak_gpu_memory=max((row.peak_gpu_memory for row in users if row.peak_gpu_memory), default=None),
        peak_ram=max((row.peak_ram for row in users if row.peak_ram), default=None),
        waits=[wait for row in users for wait in row.waits],
        gpu_seconds_idle=_sum_of_known(row.gpu_seconds_idle for row in users),
        gpu_seconds_unleased=_sum_of_known(row.gpu_seconds_unleased for row in users),
        seconds_suspended=sum(row.seconds_suspended for row in users),
    )


def _sum_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
