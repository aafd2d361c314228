"""The verbs that look back: `history`, `report` and `events`."""

import time
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Annotated

import typer

from gpuctl import terminal
from gpuctl.cli import booking, following, reporting
from gpuctl.cli import ids as job_ids
from gpuctl.cli.verbs.parameters import Csv, Json, On, Since, User
from gpuctl.client import history, when
from gpuctl.client.backend import Backend
from gpuctl.client.following import has_failed
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.remote.parallel import at_once
from gpuctl.views import reports
from gpuctl.views.text import as_json, public, with_zone

HISTORY_CUT = 50


def _moment(text: str, option: str = "--since") -> float:
    with booking.reading(option):
        return when.past(text, time.time())


def _jobs_of_each_host(on: str | None, fetch: Callable[[Backend], Iterable[Job]]) -> list[Iterable[Job]]:
    """A sum that lacked a host would be wrong, so every host must answer."""
    members = backends.find(on).members()
    if len(members) == 1:
        return [fetch(members[0])]  # page by page, so a long history is never all in memory
    outcome = at_once(members, lambda member: list(fetch(member)))
    outcome.require_all()
    return list(outcome.answers.values())


def _one_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise Refusal("cannot print both JSON and CSV", "give --json or --csv", "usage")


def history_(
    id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    since: Since = None,
    user: User = None,
    mine: Annotated[bool, typer.Option("--mine", help="Only your own jobs.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed, timed out or were lost.")] = False,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those of this name; * matches all.")] = None,
    tasks: Annotated[bool, typer.Option("--tasks", help="List a sweep's tasks in its place.")] = False,
    json: Json = False,
    csv: Csv = False,
    on: On = None,
) -> None:
    """List ended jobs. With a sweep's ID, it lists that sweep's tasks. Without an ID or --since, it lists the last 50.

    \b
    gpuctl history --mine --failed --since 7d
    """
    _one_format(json, csv)
    if mine and user is not None:
        raise Refusal("cannot use --mine with --user", "leave out one of them", "usage")
    start = None if since is None else _moment(since)
    user, name = user and valid_text(user), name and valid_text(name)

    def is_wanted(job: Job) -> bool:
        return history.is_named(job, name) and (has_failed(job) or not failed)

    def whose(backend: Backend) -> str | None:
        return backend.limits(None)["user"] if mine else user

    def newest(backend: Backend, most: int | None) -> Iterable[Job]:
        is_filtered = failed or name is not None
        ended = history.ended(backend, whose(backend), start, tasks, None if is_filtered else most)
        return islice(filter(is_wanted, ended), most)

    is_cut = False
    if id is not None:
        jobs = []
        for ref in job_ids.refs([id], on):
            owner = whose(job_ids.backend_of(ref))
            jobs += [job for job in _ended_parts(ref, failed) if is_wanted(job) and owner in (None, job["user"])]
        jobs = [job for job in jobs if (job["ended"] or 0) >= (start or 0)]
    else:
        most = None if since or json or csv else HISTORY_CUT + 1
        found = _jobs_of_each_host(on, lambda backend: newest(backend, most))
        jobs = list(chain(*found))
        if len(found) > 1:
            jobs.sort(key=lambda job: job["ended"] or 0, reverse=True)
        if is_cut := most is not None and len(jobs) > HISTORY_CUT:
            del jobs[HISTORY_CUT:]
        jobs.reverse()
    if json:
        terminal.emit(as_json({"jobs": list(map(public, jobs))}))
    elif csv:
        terminal.emit(reports.history_csv(jobs))
    else:
        terminal.emit(reports.history_table(jobs, terminal.width(1) or 80))
    if is_cut:
        terminal.say(f"these are the last {HISTORY_CUT}; --since lists earlier ones too, as in --since 7d")


def _ended_parts(ref: JobRef, unsuccessful: bool) -> Iterable[Job]:
    """A sweep's tasks, or else the job itself."""
    job = job_ids.job(ref)
    if job["tasks"]:
        return history.ended_tasks(job_ids.backend_of(ref), job["id"], unsuccessful)
    return [job] if job["ended"] else []


def report(
    since: Since = "30d",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Default: now.")] = None,
    user: User = None,
    by: Annotated[str, typer.Option(metavar="WHAT", help="Also split by day, week, month or name.")] = "user",
    json: Json = False,
    csv: Csv = False,
    total: Annotated[bool, typer.Option("--total", help="End the CSV with a row of totals.")] = False,
    on: On = None,
) -> None:
    """Add up each user's GPU-hours held, used, idle and unleased, energy, peak memory and waits.

    \b
    gpuctl report --since 90d --by month
    """
    _one_format(json, csv)
    if (by := by.lower()) not in history.GROUPS:
        raise Refusal(f"cannot report by {by!r}", "write one of " + ", ".join(history.GROUPS), "usage")
    start = _moment(since or "")
    end = float("inf") if until is None else _moment(until, "--until")
    if end <= start:
        hint = "both look back, so fri is the latest Friday; give an earlier --since, or leave out --until"
        raise Refusal(
            f"cannot report from {with_zone(start)} until {with_zone(end)}, which is not later", hint, "usage"
        )
    user = user and valid_text(user)
    found = _jobs_of_each_host(on, lambda backend: history.jobs_since(backend, user, start))
    result = reporting.add_up(chain(*found), reporting.unleased_use(on, user, start), by, start, end)
    terminal.emit(reporting.text(result, json=json, csv=csv, total=total))


def events(
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing new events.")] = False,
    since: Since = None,
    user: User = None,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, max=1000, help="Only the last N.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    on: On = None,
) -> None:
    """Print what has happened to jobs and GPUs.

    \b
    gpuctl events --follow
    """
    start = None if since is None else _moment(since)
    following.events(
        backends.find(on), user=user and valid_text(user), since=start, tail=tail, follow=follow, json=json
    )
