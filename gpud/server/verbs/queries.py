"""The verbs that only read. Each answers with one page at most, which is made in slices."""

import asyncio
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import islice

from gpuctl.protocol import grids, replies
from gpuctl.protocol.wire import Refusal
from gpud.core.bookings import phases
from gpud.core.forecast.waits import Waits
from gpud.core.state import lifecycle, sweeps
from gpud.core.state.model import AuditEvent, AuditFilter, Job, JobFilter
from gpud.core.state.table import Table
from gpud.host.process import procfs
from gpud.server import booking_views, suspension_views, views
from gpud.server.verbs import requests
from gpud.server.verbs.context import Call

PAGE, PAGE_BYTES = 1000, 2 << 20
LS_PATIENCE = 0.25  # for a fresh reading, before the last one has to do
FORECAST_PATIENCE = 1.0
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
    _add_retries(call, found)
    return found


def _add_retries(call: Call, jobs: list[replies.Job]) -> None:
    """A task's retries are listed under its sweep."""
    may_have_some = [job for job in jobs if not job["sweep"] and (job["ended"] or job["tasks"])]
    retries = call.parts.ledger.retries_of([job["id"] for job in may_have_some])
    for job in may_have_some:
        job["retried_as"] = retries.get(job["id"], [])


async def _event_views(call: Call, events: list[AuditEvent]) -> list[replies.Event]:
    return [views.event(event) async for event in call.parts.pacer.each(events)]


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
    _add_retries(call, [view])
    if request.events:
        view["events"] = [] if job.id == job.parent else await _events_of(call, job)
    return {"now": procfs.now().wall, "job": view}


async def _events_of(call: Call, job: Job) -> list[replies.Event]:
    past, wanted = call.parts.history, AuditFilter(job=job.id)
    async with call.alone(call.connection.quota.showing):
        try:
            found = await past.events(wanted, 0, PAGE, newest=True)
        except Refusal as refusal:  # the job itself can still be shown
            first = AuditEvent(0, job.submitted, "damaged", f"earlier events are missing: {refusal.message}", job.id)
            found = [first, *past.recent_events(wanted, 0)[-PAGE:]]
        return await _event_views(call, found)


async def history(call: Call, request: requests.History) -> replies.HistoryPage:
    """Ended jobs, the highest id first. `before` pages through them."""
    wanted = JobFilter(request.user, request.since, request.tasks)
    async with call.alone(call.connection.quota.searching):
        before = request.before or call.parts.table.state.next_job
        found, is_cut = await call.parts.history.jobs(wanted, before, page_length(request.limit), PAGE_BYTES)
        page = within_size(found)
        more = is_cut or len(page) < len(found) or len(page) == PAGE
        return {"now": procfs.now().wall, "jobs": await job_views(call, page), "more": more}


async def tasks(call: Call, request: requests.Tasks) -> replies.TaskPage:
    """A sweep's tasks that have ended, in order. Those that were cancelled before they became jobs are left out."""
    ledger = call.parts.ledger
    sweep = ledger.job(request.job)
    if not sweep.progress:
        raise Refusal(f"cannot list the tasks of job {sweep.marked_id}: it is no sweep", "use `show`", "usage")
    async with call.alone(call.connection.quota.searching):
        if request.unsuccessful:
            numbers = nsmallest(PAGE, (task for task in sweep.progress.unfinished if task > request.after))
        else:
            numbers = list(islice(sweeps.become_jobs(sweep, request.after), PAGE))
        found = [ledger.find_task(sweep, number) async for number in call.parts.pacer.each(numbers)]
        ended = [task for task in found if task and not task.live]
        page = within_size(ended)
        is_cut = len(page) < len(ended)
        after = (page[-1].task or 0) if is_cut else max(numbers, default=request.after)
        jobs = await job_views(call, page)
        return {"now": procfs.now().wall, "jobs": jobs, "after": after, "more": is_cut or len(numbers) == PAGE}


async def newest(call: Call, request: requests.Newest) -> replies.Newest:
    """The caller's newest job, live or ended. A sweep stands for its tasks."""
    state = call.parts.table.state
    async with call.alone(call.connection.quota.searching):
        known = max((job.id for job in state.jobs.values() if job.spec.uid == call.uid and not job.parent), default=0)
        past, _ = await call.parts.history.jobs(JobFilter(await call.user()), state.next_job, 1, PAGE_BYTES)
    return {"job": max([known, *(job.id for job in past)]) or None}


async def events(call: Call, request: requests.Events) -> replies.EventPage:
    """With `wait`, an answer that would be empty is held back until something happens."""
    state = call.parts.table.state
    if request.wait and request.after + 1 >= state.next_event:
        await call.after(asyncio.wait_for(call.parts.changed.wait(), LONG_POLL))
    wanted = AuditFilter(request.job, request.user, request.since)
    async with call.alone(call.connection.quota.searching):
        last, newest = state.next_event - 1, request.tail is not None
        found = await call.parts.history.events(wanted, max(0, request.after), page_length(request.tail), newest=newest)
        more = not newest and len(found) == PAGE
        return {"events": await _event_views(call, found), "more": more, "after": found[-1].seq if more else last}


async def trends(call: Call, request: requests.Trends) -> replies.Trends:
    now = procfs.now().wall
    return call.parts.poller.trends.view(request.since, request.until or now, request.points, now)


async def stats(call: Call, request: requests.Stats) -> replies.Stats:
    return {**call.parts.counters.view(procfs.now().wall), "history_problem": call.parts.archiver.problem}
