"""The verbs that look at, follow or end a job."""

from typing import Annotated

import typer

from gpuctl import terminal
from gpuctl.cli import booking, cancelling, following, showing, suspending
from gpuctl.cli import ids as job_ids
from gpuctl.cli.verbs.parameters import Id, Json, On
from gpuctl.protocol.units import parse_time, valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends


def show(
    id: Id,
    json: Json = False,
    env: Annotated[bool, typer.Option("--env", help="Print only the variables that it was submitted with.")] = False,
    command: Annotated[bool, typer.Option("--command", help="Print only its command, ready to paste.")] = False,
    on: On = None,
) -> None:
    """Show one job, live or ended, and why it waits or ended. An id such as R3 shows a booking.

    A sweep's failures are grouped by cause, each with the command that runs those tasks again.
    """
    if env and command:
        raise Refusal("cannot print both its variables and its command", "give --env or --command", "usage")
    if env or command:
        ref = job_ids.one_ref(id, on)
        terminal.emit(showing.environment(ref, json) if env else showing.command(ref, json))
        return
    jobs, bookings = job_ids.jobs_and_bookings([id], on)
    texts = [showing.job(ref, json) for ref in jobs] + [booking.show(each, json) for each in bookings]
    terminal.emit(("" if json else "\n").join(texts))


def cancel(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    mine: Annotated[
        bool, typer.Option("--mine", help="All of your jobs, or those that --queued and --name pick.")
    ] = False,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="For admins: as --mine, of this user.")] = None,
    queued: Annotated[bool, typer.Option("--queued", help="Only those that have not started.")] = False,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those of this name; * matches all.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Skip the grace period. An admin's also ends a script's lease.")
    ] = False,
    on: On = None,
) -> None:
    """End jobs, queued or running, or give back bookings such as R3.

    A running job gets SIGTERM, then SIGKILL after its grace period. A sweep's id stands for all its tasks.
    """
    if [bool(ids), mine, user is not None].count(True) != 1 or (ids and (queued or dry_run or name is not None)):
        hint = "give ids, or else --mine or --user, with any of --queued, --name and --dry-run"
        raise Refusal("cannot tell which jobs to cancel", hint, "usage")
    if not ids:
        name, user = name and valid_text(name), user and valid_text(user)
        job_ids.for_each(
            backends.find(on).members(),
            lambda backend: cancelling.all_of(backend, user, queued=queued, name=name, dry_run=dry_run, force=force),
        )
        return
    jobs, bookings = job_ids.jobs_and_bookings(ids or [], on)
    if force and not jobs:
        hint = "leave it out; giving back a booking ends no job"
        raise Refusal("cannot use --force with a booking: it is for jobs", hint, "usage")
    outcomes = cancelling.by_id(jobs, force), cancelling.bookings(bookings)
    if not all(outcomes):
        raise typer.Exit(1)


def suspend(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    wait: Annotated[bool, typer.Option("--wait", help="Return when they are suspended.")] = False,
    on: On = None,
) -> None:
    """Move the GPU state of running jobs to RAM, and free their GPUs.

    A suspended job keeps its processes, terminal and log, and its time limit stops. `gpuctl resume` lets it go on.
    """
    raise typer.Exit(suspending.suspend(job_ids.refs(ids, on), wait))


def resume(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Default: the job that this runs in.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when they run again.")] = False,
    on: On = None,
) -> None:
    """Put suspended jobs in line to go on, each with the GPU that it had."""
    refs = job_ids.refs(ids, on) if ids else [suspending.this_job(on)]
    raise typer.Exit(suspending.resume(refs, wait))


def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the job has ended.")] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Begin with the last N lines.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only the tasks that failed, and are not mended.")] = False,
    on: On = None,
) -> None:
    """Print the output of a job that you submitted, or of each task of a sweep."""
    if failed and follow:
        raise Refusal("cannot follow what has failed already", "leave out --follow or --failed", "usage")
    for ref in job_ids.refs([id], on):
        if failed:
            following.logs_of_failures(job_ids.backend_of(ref), ref, tail)
        else:
            following.logs(job_ids.backend_of(ref), ref, follow, tail)


def attach(id: Id, on: On = None) -> None:
    """Show the terminal of a job submitted with --tty, or else follow its log.

    Ctrl-B then D detaches. Ctrl-C goes to the job.
    """
    ref = job_ids.one_ref(id, on)
    backend, job = job_ids.backend_of(ref), job_ids.job(ref)
    if not following.has_terminal(job):
        following.logs(backend, ref, follow=True, tail=None)
    elif ref.target:
        from gpuctl.cli.remote import ssh_run

        ssh_run.visit("attach", ref, [])
    else:
        following.attach(backend, ref, job)


def wait(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop waiting then, with status 75. The jobs go on.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print each job as JSON, on a line of its own.")] = False,
    on: On = None,
) -> None:
    """Wait until these jobs have ended.

    The exit status is that of the first that did not succeed: 124 at its time limit, 125 if it has none.
    """
    with booking.reading("--timeout"):
        seconds = None if timeout is None else parse_time(timeout)
    raise typer.Exit(following.wait_for(job_ids.refs(ids, on), timeout=seconds, json=json))
