"""A reply has one page of jobs or events at most, which is made in slices."""

from collections.abc import Iterable

from gpuctl.protocol import grids, replies
from gpud.core.forecast.waits import Waits
from gpud.core.state.model import AuditEvent, Job
from gpud.server import views
from gpud.server.verbs.context import Call

PAGE, PAGE_BYTES = 1000, 2 << 20
LONG_POLL = 20.0


def page_length(limit: int | None) -> int:
    return PAGE if limit is None else max(0, min(limit, PAGE))


def within_size(jobs: Iterable[Job]) -> list[Job]:
    page, room = [], PAGE_BYTES
    for job in jobs:
        page.append(job)
        if (room := room - _size(job)) < 0:
            break
    return page


def _size(job: Job) -> int:
    """Of the parts of its view that can be large."""
    spec, batch = job.spec, job.spec.batch
    items = len(spec.command) + 4 * (len(job.stints) + len(job.suspensions))
    texts = sum(map(len, spec.command)) + len(spec.cwd or b"") + sum(map(len, spec.demand.types))
    if batch:
        items += len(batch.after) + len(batch.after_any) + (4 * len(batch.sweep.spans) if batch.sweep else 0)
        texts += 2 * len(batch.log) + 2 * len(batch.error_log or b"") + len(batch.snapshot or b"")
        texts += sum(len(param.name) + len(param.value) for param in batch.params)
        texts += sum(map(len, grids.names(batch.sweep.axes))) if batch.sweep else 0
    return texts + 16 * items


async def job_views(call: Call, jobs: list[Job], waits: Waits | None = None) -> list[replies.Job]:
    found = [view async for view in call.parts.pacer.each(views.jobs(call.parts.table, jobs, call.uid, waits))]
    add_retries(call, found)
    return found


def add_retries(call: Call, jobs: list[replies.Job]) -> None:
    """A task's retries are listed under its sweep."""
    may_have_some = [job for job in jobs if not job["sweep"] and (job["ended"] or job["tasks"])]
    retries = call.parts.ledger.retries_of([job["id"] for job in may_have_some])
    for job in may_have_some:
        job["retried_as"] = retries.get(job["id"], [])


async def event_views(call: Call, events: list[AuditEvent]) -> list[replies.Event]:
    return [views.event(event) async for event in call.parts.pacer.each(events)]
