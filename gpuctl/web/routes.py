"""The requests that the page makes. They may change with any release, so they are no interface for other programs."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from gpuctl.client import following, options
from gpuctl.client.backend import Change
from gpuctl.client.job_request import JobRef
from gpuctl.client.linux import user_name
from gpuctl.protocol.replies import Message
from gpuctl.web import inputs, shapes
from gpuctl.web.acting import booking, folders, ordering, retrying, submit_form
from gpuctl.web.cache import Cache
from gpuctl.web.hosts import Host, Hosts
from gpuctl.web.reading import ended, failures, logs, overview, tasks, timeline, usage

POINTS, MAX_LOGS = 150, 50
FRESH_SECONDS, REPORT_SECONDS = 0.5, 2.0

# What each button does to a job.
_ACTIONS: dict[str, Callable[[Host, JobRef], Any]] = {
    "cancel": lambda host, ref: host.backend.cancel(ref),
    "hold": lambda host, ref: host.backend.update(ref, Change(held=True)),
    "unhold": lambda host, ref: host.backend.update(ref, Change(held=False)),
    "suspend": lambda host, ref: {"said": host.backend.suspend(ref)["warnings"]},
    "resume": lambda host, ref: {"said": host.backend.resume(ref)["warnings"]},
    **{to: partial(ordering.move, to) for to in ordering.MOVES},
}


class Routes:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._reports = Cache()
        self._ended, self._tasks, self._failures = ended.Ended(), tasks.Tasks(), failures.Failures()
        self._timelines = {host: timeline.Timeline(host) for host in hosts.all}
        self._logs: dict[str, bytes] = {}

    def table(self) -> list[web.RouteDef]:
        reads = (self.overview, self.recent, self.trends, self.timeline, self.report, self.places)
        return [
            *(web.get(f"/api/{handler.__name__}", handler) for handler in reads),
            web.post("/api/preview", self.preview),
            web.post("/api/jobs", self.submit),
            web.get("/api/jobs/{id}", self.job),
            web.get("/api/jobs/{id}/log", self.log),
            web.post("/api/jobs/{id}/download", self.download),
            web.get("/api/jobs/{id}/retry", self.plan_retry),
            web.post("/api/jobs/{id}/retry", self.retry),
            web.post("/api/jobs/{id}/{action:" + "|".join(_ACTIONS) + "}", self.act),
            web.post("/api/bookings", self.book),
            web.post("/api/bookings/{number}", self.change_booking),
            web.post("/api/bookings/{number}/cancel", self.cancel_booking),
        ]

    def _job_named(self, request: web.Request) -> tuple[Host, JobRef]:
        ref = inputs.job_ref(request)
        host = self._hosts.named(ref.target)
        return host, JobRef(ref.job, ref.task, host.target)

    def _host_named(self, fields: Message) -> Host:
        return self._hosts.named(inputs.field(fields, "host", str) or None)

    async def overview(self, request: web.Request) -> web.Response:
        limit = 0 if "brief" in request.query else overview.PAGE
        work = partial(overview.of_host, "mine" in request.query, inputs.number(request, "skip") or 0, limit)
        view = overview.together(self._hosts.all, await self._hosts.ask(request.path_qs, FRESH_SECONDS, work))
        return web.json_response(
            view | {"host": self._hosts.backend.target or os.uname().nodename, "user": user_name()}
        )

    async def recent(self, request: web.Request) -> web.Response:
        skip = min(inputs.number(request, "skip") or 0, ended.MAX_SKIP)
        work = partial(self._ended.latest, "mine" in request.query, skip)
        outcome = await self._hosts.ask(request.path_qs, FRESH_SECONDS, work)
        return web.json_response(ended.page_of(list(outcome.answers.values()), skip))

    async def trends(self, request: web.Request) -> web.Response:
        """By host: of the one that is named, or else of all."""
        since = inputs.number(request, "since") or time.time() - (inputs.number(request, "span") or 0)
        until = inputs.number(request, "until")

        def work(host: Host) -> Any:
            return host.reader.trends(since=since, until=until, points=POINTS)

        if "host" in request.query:
            host = self._host_named(dict(request.query))
            answers = {host: await host.cache.get(request.path_qs, FRESH_SECONDS, partial(work, host))}
        else:
            answers = (await self._hosts.ask(request.path_qs, FRESH_SECONDS, work)).answers
        return web.json_response({host.target or "": answer for host, answer in answers.items()})

    async def timeline(self, request: web.Request) -> web.Response:
        span, before = inputs.number(request, "span") or 86400, options.integer(request.query.get("before", "0"))
        outcome = await self._hosts.ask(
            request.path_qs, FRESH_SECONDS, lambda host: self._timelines[host].view(before, span)
        )
        views = list(outcome.answers.values())
        now, problems = max(view["now"] for view in views), [refusal.message for refusal in outcome.refusals.values()]
        return web.json_response(
            {"now": now, "since": now - before, "span": span, "hosts": views, "problems": problems}
        )

    async def report(self, request: web.Request) -> web.Response:
        period = inputs.field(dict(request.query), "since", str) or "30d"
        work = partial(usage.report, self._hosts.all, period)
        return web.json_response(await self._reports.get(period, REPORT_SECONDS, work, is_costly=True))

    async def places(self, request: web.Request) -> web.Response:
        folder = inputs.field(dict(request.query), "folder", str)
        return web.json_response(await asyncio.to_thread(folders.choices, folder))

    def _whole_job(self, host: Host, ref: JobRef, skip: int) -> Message:
        reply = host.reader.show(ref)
        job = reply["job"]
        listed = self._tasks.of(host, job, skip) if job["tasks"] else None
        found = self._failures.of(host, job, listed["rows"] if listed else [])
        return shapes.whole_job(reply, tasks.line_of(host, job)) | {"listed": listed, "failures": found}

    async def job(self, request: web.Request) -> web.Response:
        host, ref = self._job_named(request)
        work = partial(self._whole_job, host, ref, inputs.number(request, "skip") or 0)
        return web.json_response(await host.cache.get(request.path_qs, FRESH_SECONDS, work))

    async def _log_of(self, host: Host, ref: JobRef) -> bytes:
        """The path is remembered, so that a log goes on while the daemon is away."""
        if str(ref) not in self._logs:
            job = await host.cache.in_thread(partial(host.reader.job, ref))
            if len(self._logs) > MAX_LOGS:
                self._logs.clear()
            self._logs[str(ref)] = following.log_path(job)
        return self._logs[str(ref)]

    async def log(self, request: web.Request) -> web.Response:
        host, ref = self._job_named(request)
        after, before = inputs.number(request, "after"), inputs.number(request, "before")
        place = after, before, request.query.get("mark"), "following" in request.query
        response: web.Response = await host.cache.in_thread(
            partial(logs.window, host, await self._log_of(host, ref), *place)
        )
        return response

    async def download(self, request: web.Request) -> web.StreamResponse:
        host, ref = self._job_named(request)
        name = re.sub(r"[^\w.]", "-", f"job-{ref}.log")
        return await logs.download(request, host, await self._log_of(host, ref), name)

    async def plan_retry(self, request: web.Request) -> web.Response:
        host, ref = self._job_named(request)
        cause = inputs.field(dict(request.query), "cause", str)
        return web.json_response(await host.cache.in_thread(partial(retrying.plan, cause, host, ref)))

    async def preview(self, request: web.Request) -> web.Response:
        form = submit_form.Form.read(await inputs.body(request))
        return web.json_response(await asyncio.to_thread(submit_form.preview, form, self._hosts))

    async def _done(self, work: Callable[[], Any]) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(work))
        finally:
            for host in self._hosts.all:
                host.cache.changed()

    async def submit(self, request: web.Request) -> web.Response:
        form = submit_form.Form.read(await inputs.body(request))
        return await self._done(partial(submit_form.submit, form, self._hosts))

    async def retry(self, request: web.Request) -> web.Response:
        return await self._done(partial(retrying.retry, await inputs.body(request), *self._job_named(request)))

    async def act(self, request: web.Request) -> web.Response:
        return await self._done(partial(_ACTIONS[request.match_info["action"]], *self._job_named(request)))

    async def book(self, request: web.Request) -> web.Response:
        body = await inputs.body(request)
        return await self._done(partial(booking.book, inputs.field(body, "fields", dict), self._host_named(body)))

    async def change_booking(self, request: web.Request) -> web.Response:
        body, number = await inputs.body(request), options.whole(request.match_info["number"])
        fields, seen = inputs.field(body, "fields", dict), inputs.field(body, "seen", dict)
        return await self._done(partial(booking.change, number, fields, seen, self._host_named(body)))

    async def cancel_booking(self, request: web.Request) -> web.Response:
        host, number = self._host_named(await inputs.body(request)), options.whole(request.match_info["number"])
        return await self._done(partial(host.backend.cancel_reservation, number))
