"""The verbs about the machine as a whole: its calendar, its limits, its page and its figures."""

import signal
from typing import Annotated

import typer

from gpuctl import terminal
from gpuctl.cli import booking, draining
from gpuctl.cli.verbs.parameters import (
    BookedGpus,
    BookedIds,
    BookedReason,
    BookedType,
    From,
    Json,
    Length,
    On,
    Until,
)
from gpuctl.client import options
from gpuctl.protocol.units import valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends
from gpuctl.views import limits as limits_view
from gpuctl.views.text import as_json


def reserve(
    gpus: BookedGpus = None,
    gpu_ids: BookedIds = None,
    type: BookedType = None,
    begins: From = None,
    until: Until = None,
    time: Length = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="For admins: book for this user. With --list: only theirs.")
    ] = None,
    reason: BookedReason = None,
    list_: Annotated[bool, typer.Option("--list", help="List the bookings and maintenance windows.")] = False,
    json: Json = False,
    on: On = None,
) -> None:
    """Book GPUs for a time, and print an id such as R3. The default is one GPU.

    Your jobs use the booking without being told to. `show`, `update` and `cancel` take its id.

    \b
    gpuctl reserve -n 4 --from "thu 09:00" --until 17:00
    """
    typed = booking.Typed(begins, until, time, gpus, gpu_ids, type, reason)
    if not list_:
        booking.reserve(backends.find(on), typed, user, json)
    elif typed.flags():
        raise Refusal(f"cannot use {typed.flags()[0]} with --list", "--list takes --user, --json and --on", "usage")
    else:
        booking.list_all(backends.find(on), user and valid_text(user), json)


def limits(
    user: Annotated[str | None, typer.Option(metavar="NAME", help="This user's. Default: your own.")] = None,
    json: Json = False,
    on: On = None,
) -> None:
    """Show the limits that apply to you, and your standing in fair share.

    \b
    gpuctl limits --user bob
    """
    reply = backends.find(on).limits(user and valid_text(user))
    terminal.emit(as_json(reply) if json else limits_view.render(reply))


def drain(
    gpus: Annotated[list[str] | None, typer.Argument(metavar="[GPU]...")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every GPU. gpud also lets go of the driver.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to those who wait.")] = "",
    wait: Annotated[bool, typer.Option("--wait", help="Return when the jobs on them have ended.")] = False,
    off: Annotated[bool, typer.Option("--off", help="Put them back in service, and clear a fault.")] = False,
    begins: From = None,
    until: Until = None,
    time: Length = None,
    on: On = None,
) -> None:
    """For admins: grant nothing new on these GPUs. Running jobs go on.

    A GPU is an index or a UUID. With --from, it plans a maintenance window, and prints an id such as R3,
    which `update` and `cancel` take.

    \b
    gpuctl drain 2 --reason "new fan"
    gpuctl drain 2 --off
    """
    names = [name for text in gpus or () for name in options.gpu_ids(text)]
    if begins is not None or until is not None or time is not None:
        typed = booking.Typed(begins, until, time, reason=reason)
        draining.plan(backends.find(on), names, typed, every=every, off=off, wait=wait)
        return
    draining.drain(backends.find(on), names, every=every, off=off, reason=valid_text(reason), wait=wait)


def web(
    port: Annotated[str | None, typer.Option(metavar="N", help="On loopback. Default: one of your own.")] = None,
    socket: Annotated[str | None, typer.Option(metavar="PATH", help="Listen on a Unix socket instead.")] = None,
    on: On = None,
) -> None:
    """Serve a page on which to watch the GPUs and run your jobs.

    It acts as you, so keep the address that it prints to yourself. Reach it from elsewhere with `ssh -L`.
    With --on, the page shows that host, or all the hosts of a pool.

    \b
    gpuctl web --port 8601
    gpuctl web --on lab
    """
    if port is not None and socket is not None:
        raise Refusal("cannot listen on both a port and a socket", "give --port or --socket", "usage")
    from gpuctl.web import server

    number = None if port is None else options.port_number(port, "--port")
    stopped_by = server.serve(on, number, socket, terminal.show_note, lambda address: terminal.emit(f"{address}\n"))
    # No orderly shutdown: a thread may be waiting for a hung disk or daemon.
    signal.signal(stopped_by, signal.SIG_DFL)
    signal.raise_signal(stopped_by)


def metrics(
    listen: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Serve them: PORT on loopback, :PORT everywhere, or HOST:PORT.")
    ] = None,
    on: On = None,
) -> None:
    """Print figures of the GPUs and the queue for Prometheus.

    \b
    gpuctl metrics --listen 18935
    """
    options.refuse_elsewhere("metrics", on)
    from gpuctl.cli import metrics

    metrics.show(listen)
