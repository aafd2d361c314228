"""The verbs that look at, follow or end a job."""

from typing import Annotated, Any

import typer

from gpuctl.cli import following, suspending
from gpuctl.cli import ids as job_ids
from gpuctl.cli.dispatch import dispatch
from gpuctl.cli.verbs.parameters import Id, On, with_options
from gpuctl.client import options


@with_options(options.OPTIONS["show"])
def show(given: dict[str, Any], id: Id) -> None:
    """Show one job, live or ended, and why it waits or ended. An id such as R3 shows a booking.

    A sweep's failures are grouped by cause, each with the command that runs those tasks again.

    \b
    gpuctl show last
    """
    dispatch("show", given, [id])


@with_options(options.OPTIONS["cancel"])
def cancel(given: dict[str, Any], ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None) -> None:
    """End jobs, queued or running, or give back bookings such as R3.

    A running job gets SIGTERM, then SIGKILL after its grace period. A sweep's id stands for all its tasks.

    \b
    gpuctl cancel 12 13
    gpuctl cancel --mine --queued
    """
    dispatch("cancel", given, ids or [])


def suspend(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    wait: Annotated[bool, typer.Option("--wait", help="Return when they are suspended.")] = False,
    on: On = None,
) -> None:
    """Move the GPU state of running jobs to RAM, and free their GPUs.

    A suspended job keeps its processes, terminal and log, and its time limit stops. `gpuctl resume` lets it go on.

    \b
    gpuctl suspend --wait 12
    """
    raise typer.Exit(suspending.suspend(job_ids.refs(ids, on), wait))


def resume(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when they run again.")] = False,
    on: On = None,
) -> None:
    """Put suspended jobs in line to go on, each with the GPU that it had.

    Inside a job, the default is that job.

    \b
    gpuctl resume 12
    """
    refs = job_ids.refs(ids, on) if ids else [suspending.this_job(on)]
    raise typer.Exit(suspending.resume(refs, wait))


@with_options(options.OPTIONS["logs"])
def logs(given: dict[str, Any], id: Id) -> None:
    """Print the output of a job that you submitted, or of each task of a sweep.

    \b
    gpuctl logs --follow last
    """
    dispatch("logs", given, [id])


def attach(id: Id, on: On = None) -> None:
    """Show the terminal of a job submitted with --tty, or else follow its log.

    Ctrl-B then D detaches. Ctrl-C goes to the job.

    \b
    gpuctl attach 12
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


@with_options(options.OPTIONS["wait"])
def wait(given: dict[str, Any], ids: Annotated[list[str], typer.Argument(metavar="ID...")]) -> None:
    """Wait until these jobs have ended.

    The exit status is that of the first that did not succeed: 124 at its time limit, 125 if it has none.

    \b
    gpuctl wait --timeout 2h 12 13
    """
    dispatch("wait", given, ids)
