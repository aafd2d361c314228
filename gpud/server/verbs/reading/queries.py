"""The verbs about the present: `ls`, `show`, `trends` and `stats`."""

import asyncio
from collections.abc import Iterator
from itertools import islice

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core.bookings import phases
from gpud.core.forecast.waits import Waits
from gpud.core.state import lifecycle
from gpud.core.state.model import AuditEvent, AuditFilter, Job
from gpud.core.state.table import Table
from gpud.host.process import procfs
from gpud.server import booking_views, suspension_views, views
from gpud.server.verbs import requests
from gpud.server.verbs.context import Call
from gpud.server.verbs.reading.pages import (
    LONG_POLL,
    PAGE,
    add_retries,
    event_views,
    job_views,
    page_length,
    within_size,
)

LS_PATIENCE = 0.25  # for a fresh reading, before the last one has to do
FORECAST_PATIENCE = 1.0


async def ls(call: Call, request: requests.Ls) -> replies.Listing:
    """The first page has every running job. `after` or `line`, and `limit`, page through those that wait."""
    if request.fresh and not request.after:
        await call.after(call.parts.poller.fresh(LS_PATIENCE))
    if not request.after and request.limit != 0:
        await call.after(call.parts.forecaster.catch_up(FORECAST_PATIENCE))
    async with call.alone(call.connection.quota.listing):
        return await _listing(call, request)


async def _listing(call: Call, request: requests.Ls) -> replies.Listing:
    table, waits = call.parts.table, call.parts.forecaster.waits()
    on_first_page, waiting = _live_jobs(table, request, call.uid)
    skip = min(max(0, request.line or 0), len(waiting))
    in_order = waiting if request.line is None or request.limit == 0 else _in_likely_order(waits, waiting)
    page = within_size(islice(in_order, skip, skip + page_length(request.limit)))
    bookings = [] if request.after else phases.not_over(table, procfs.now())
    chosen = page if request.after else on_first_page + page
    return {
        "now": procfs.now().wall,
        "gpus": views.gpus(table),
        "reservations": booking_views.reservations(table, bookings),
        "jobs": await job_views(call, sorted(chosen, key=lambda job: job.id), waits),
        "more": len(waiting) - skip - len(page),
        "after": page[-1].id if page else request.after,
        "warnings": views.warnings(table) + list(filter(None, [call.parts.archiver.problem])),
        "history_problem": call.parts.archiver.problem,
        "causes": views.causes(table),
        "suspend": suspension_views.rules(table, call.parts.enforcer.no_fence),
        "enforce": call.parts.settings.enforce,
        "lapses": call.parts.enforcer.warnings(),
        "notes": call.parts.enforcer.notes(),
    }


def _live_jobs(table: Table, request: requests.Ls, uid: int) -> tuple[list[Job], list[Job]]:
    """Those that have started or are starting, and those that wait and are to be paged through."""
    started, waiting = [], []
    for job in table.state.jobs.values():
        if job.ended is not None or (request.mine and job.spec.uid != uid) or request.user not in (None, job.spec.user):
            continue
        is_starting_task = job.parent and job.id in table.offers
        if job.lease or job.started or is_starting_task or (request.begun and job.stints):
            started.append(job)
        elif job.id > request.after and not (request.fold and job.parent):
            waiting.append(job)
    return started, waiting


def _in_likely_order(waits: Waits, waiting: list[Job]) -> Iterator[Job]:
    """A sweep stands where its next task does. Jobs that are not in line come last."""
    left = {job.id: job for job in waiting}
    for job in waits.in_order():
        if listed := left.pop(job.parent or job.id, None):
            yield listed
    yield from left.values()


async def show(call: Call, request: requests.Show) -> replies.Shown:
    """With `wait`, the answer is held back for that long, or until the job has ended."""
    ledger, loop = call.parts.ledger, asyncio.get_running_loop()
    deadline = loop.time() + min(request.wait, LONG_POLL)
    while (job := ledger.job(request.job, request.task)).live and (left := deadline - loop.time()) > 0:
        await call.after(asyncio.wait_for(call.parts.changed.wait(), left))
    if lifecycle.is_waiting(job) and not request.wait:
        await call.after(call.parts.forecaster.catch_up(FORECAST_PATIENCE))
        job = ledger.job(request.job, request.task)
    (view,) = views.jobs(ledger.table, [job], call.uid, call.parts.forecaster.waits())
    add_retries(call, [view])
    if request.events:
        view["events"] = [] if job.is_made_up else await _events_of(call, job)
    return {"now": procfs.now().wall, "job": view}


async def _events_of(call: Call, job: Job) -> list[replies.Event]:
    past, wanted = call.parts.history, AuditFilter(job=job.id)
    async with call.alone(call.connection.quota.showing):
        try:
            found = await past.events(wanted, 0, PAGE, newest=True)
        except Refusal as refusal:  # the job itself can still be shown
            first = AuditEvent(0, job.submitted, "damaged", f"earlier events are missing: {refusal.message}", job.id)
            found = [first, *past.recent_events(wanted, 0)[-PAGE:]]
        return await event_views(call, found)


async def trends(call: Call, request: requests.Trends) -> replies.Trends:
    now = procfs.now().wall
    return call.parts.poller.trends.view(request.since, request.until or now, request.points, now)


async def stats(call: Call, request: requests.Stats) -> replies.Stats:
    return {**call.parts.counters.view(procfs.now().wall), "history_problem": call.parts.archiver.problem}
