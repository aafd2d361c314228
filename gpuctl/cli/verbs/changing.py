"""`update` and `retry`."""

from typing import Annotated, Any

import typer

from gpuctl import terminal
from gpuctl.cli import booking, following
from gpuctl.cli import ids as job_ids
from gpuctl.cli.verbs.parameters import BookedReason, From, Id, Json, On, Until, with_options
from gpuctl.client import options
from gpuctl.client.backend import Change
from gpuctl.client.job_request import JobRef
from gpuctl.client.triage import changes, failures, retrying
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import commas, parse_time
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.remote.parallel import at_once

_OF_BOOKINGS = ("gpus", "gpu_ids", "type", "time")


@with_options(changes.OF_UPDATE)
def update(
    given: dict[str, Any],
    id: Id,
    hold: Annotated[bool, typer.Option("--hold", help="Keep it from starting. It keeps its place.")] = False,
    unhold: Annotated[bool, typer.Option("--unhold", help="Let it start.")] = False,
    keep: Annotated[str | None, typer.Option(metavar="TIME", help="Do not reclaim it as idle for this long.")] = None,
    begins: From = None,
    until: Until = None,
    reason: BookedReason = None,
    json: Json = False,
    on: On = None,
) -> None:
    """Change a job, every task of a sweep, or a booking such as R3.

    A submitted job that waits may ask for something else, and keeps its place. --time counts from the start, and may
    change while a job runs. A booking takes --from, --until, --time, -n, --gpu-ids, --type and --reason. --from alone
    moves one, and keeps its length.

    \b
    gpuctl update 12 --time 2d
    gpuctl update R3 --until "fri 17:00"
    """
    refs, bookings = job_ids.jobs_and_bookings([id], on)
    if bookings:
        if len(refs) + len(bookings) > 1:
            raise Refusal("cannot update a booking together with anything else", "give one id", "usage")
        for_jobs = {"hold": hold or None, "unhold": unhold or None, "keep": keep} | given
        if unfit := [name for name, value in for_jobs.items() if value is not None and name not in _OF_BOOKINGS]:
            hint = "a booking takes --from, --until, --time, -n, --gpu-ids, --type and --reason"
            raise Refusal(f"cannot use --{unfit[0].replace('_', '-')} with a booking: it is for jobs", hint, "usage")
        gpus, gpu_ids, type, length = map(given.get, _OF_BOOKINGS)
        booking.update(bookings[0], booking.Typed(begins, until, length, gpus, gpu_ids, type, reason))
        terminal.emit(booking.show(bookings[0], json=True) if json else "")
        return
    if unfit := booking.Typed(begins, until, reason=reason).flags():
        hint = "a job takes options such as --time, --hold and -n; a booking's id looks like R3"
        raise Refusal(f"cannot use {unfit[0]} with a job: it is for bookings", hint, "usage")
    if hold and unhold:
        raise Refusal("cannot both hold a job and let it go", "give --hold or --unhold", "usage")
    values = options.read_options(changes.OF_UPDATE, given)
    limit, priority = values.pop("time", None), values.pop("priority", None)
    held = hold if hold or unhold else None
    kept = None if keep is None else parse_time(keep)
    if len(refs) > 1:  # the parts of one sweep, of which some may have ended
        refs = [ref for ref in refs if not job_ids.job(ref)["ended"]] or refs[:1]

    def change(ref: JobRef) -> None:
        work = changes.of_work(job_ids.job(ref), values) if values else None
        job_ids.backend_of(ref).update(ref, Change(time=limit, held=held, priority=priority, keep=kept, work=work))

    job_ids.for_each(refs, change)
    if json:
        following.print_as_json(refs)


@with_options(changes.OF_RETRY)
def retry(
    given: dict[str, Any],
    id: Id,
    cause: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only tasks that failed so: cuda-oom, ram, time, or an error.")
    ] = None,
    with_dependants: Annotated[
        bool,
        typer.Option("--with-dependants", "--with-dependents", help="Also queue the jobs that were to follow it."),
    ] = False,
    after: Annotated[str | None, typer.Option(metavar="ID[,ID]", help="Start when these have succeeded.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Even if a job that it was to follow failed.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help=options.WAIT.help)] = False,
    json: Json = False,
    on: On = None,
) -> None:
    """Submit an ended job again, with any changes, and print the new id.

    Of a sweep, only the tasks that did not succeed run again, if there are any, less those that another retry has
    mended or is running. `gpuctl show` lists the causes.

    \b
    gpuctl retry 12 --cause cuda-oom --gpu-mem 40G --with-dependants
    """
    values = options.read_options(changes.OF_RETRY, given)
    jobs = list(map(job_ids.job, job_ids.refs([id], on)))
    earlier: list[JobRef] | None = [] if alone else None
    if after is not None:
        earlier = backends.resolved(options.job_refs(after), jobs[0].get("target"))
    queued: list[JobRef] = []
    dependants: list[JobRef] = []
    try:
        for job, tasks in _parts_to_retry(jobs, cause, with_dependants):
            backend = backends.find(job.get("target"))
            fields: dict[str, Any] = {"tasks": tasks} if tasks else {}
            if job["ended"] or tasks:  # otherwise the daemon refuses it, and no snapshot is to be made first
                fields |= changes.of_retry(backend, job, values, terminal.show_note)
            if with_dependants:
                fields["once"] = True
            queued.append(backend.retry(JobRef.of(job), earlier, terminal.show_note, fields))
        for job in jobs if with_dependants else ():
            backend = backends.find(job.get("target"))
            dependants += retrying.queue_dependants(backend, job, "snapshot" in values, terminal.show_note)
    finally:
        if (queued or dependants) and not json:
            terminal.emit(commas(queued or dependants) + "\n")
    if not (queued or dependants):
        why = "nothing of it is left to mend, and no job that was to follow it can be queued"
        raise Refusal(f"cannot retry job {JobRef.of(jobs[0])}: {why}", "leave out --with-dependants to run it again")
    raise typer.Exit(following.of_new(queued + dependants, wait=wait, json=json))


def _parts_to_retry(jobs: list[Job], cause: str | None, with_dependants: bool) -> list[tuple[Job, list[int]]]:
    """A sweep on several hosts has a part on each. With a cause, each part comes with the tasks that had it."""
    if cause is not None:
        outcome = at_once(range(len(jobs)), lambda part: _tasks_with_cause(jobs[part], cause))
        for refusal in outcome.refusals.values():
            if refusal.kind != "no-such-cause" or not outcome.answers:
                raise refusal
        return [(jobs[part], tasks) for part, tasks in outcome.answers.items()]
    if len(jobs) > 1 and (live := [job for job in jobs if not job["ended"]]):
        why = f"its part {JobRef.of(live[0])} has not ended"
        raise Refusal(f"cannot retry the sweep: {why}", "wait for it, or cancel it")
    chosen = [job for job in jobs if job["state"] != "done"] or jobs
    if with_dependants:
        chosen = [job for job in chosen if not _is_mended(job)]
    return [(job, []) for job in chosen]


def _tasks_with_cause(job: Job, cause: str) -> list[int]:
    runs = retrying.runs_with_cause(backends.find(job.get("target")), job, cause)
    return [run["task"] for run in runs if job["tasks"] and run["task"] is not None]


def _is_mended(job: Job) -> bool:
    """Then only the jobs that were to follow it are left to be queued."""
    return bool(job["ended"]) and not failures.of(backends.find(job.get("target")), job, most=0).left
