"""gpuctl as typer sees it: help, completion, words for mistakes, and the verbs that have no short path."""

import inspect
import signal
import time
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Annotated, Any

import typer

from gpuctl import terminal
from gpuctl.cli import booking, cancelling, draining, following, reporting, suspending
from gpuctl.cli import ids as job_ids
from gpuctl.cli.dispatch import dispatch
from gpuctl.client import history, linux, options, when
from gpuctl.client.backend import Backend, Change
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import commas, parse_time, valid_text
from gpuctl.protocol.wire import RELEASE, Refusal
from gpuctl.remote import backends
from gpuctl.remote.parallel import at_once
from gpuctl.runner import joining
from gpuctl.views import job as job_view
from gpuctl.views import limits as limits_view
from gpuctl.views import reports
from gpuctl.views.text import as_json, public, with_zone

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help=options.JSON.help)]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Id = Annotated[str, typer.Argument(metavar="ID")]
Since = Annotated[str | None, typer.Option(metavar="WHEN", help='Such as 2h (ago), yesterday, "mon 09:00" or a date.')]
User = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")]
On = Annotated[str | None, typer.Option("--on", metavar="TARGET", help=options.ON.help)]
# Those that describe a booking.
From = Annotated[
    str | None, typer.Option("--from", metavar="WHEN", help='The start: now, +2h, "thu 09:00" or "2027-01-07 09:00".')
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="The end. 17:00 or fri is the first after the start.")]
Length = Annotated[str | None, typer.Option(metavar="TIME", help="How long, in place of --until.")]
BookedGpus = Annotated[str | None, typer.Option("-n", "--gpus", metavar="N", help="How many GPUs to book.")]
BookedIds = Annotated[str | None, typer.Option(metavar="0,2", help="Book these GPUs, by index or UUID.")]
BookedType = Annotated[str | None, typer.Option(metavar="TEXT", help="Book only models that contain TEXT.")]
BookedReason = Annotated[str | None, typer.Option(metavar="TEXT", help="What the booking is for. Everyone sees it.")]

HISTORY_CUT = 50


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuctl {RELEASE}")
        raise typer.Exit


@app.callback()
def _gpuctl(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Use this machine's GPUs, taking turns with others.

    \b
    gpuctl run -n 1 -- python train.py    wait for a GPU, and run on it
    gpuctl submit -- python train.py      queue it, and walk away
    gpuctl ls                             see the GPUs and the queue
    """


def _add(verb: str, help: str, words: str | None = None) -> None:
    """Give typer a verb of the options table. It takes the options as text, as the short parser does."""

    def command(**given: Any) -> None:
        words = given.pop("words", None) or []
        dispatch(verb, given, words)

    def parameter(name: str, kind: Any, default: object) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    parameters = []
    for option in options.OPTIONS[verb]:
        if option.read is None:
            parameters.append(parameter(option.name, bool, typer.Option(False, *option.flags, help=option.help)))
        else:
            kind = list[str] | None if option.many else str | None
            default = typer.Option(None, *option.flags, metavar=option.metavar, help=option.help)
            parameters.append(parameter(option.name, kind, default))
    if words:
        parameters.append(parameter("words", list[str] | None, typer.Argument(None, metavar=words)))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    settings = {"allow_interspersed_args": verb not in options.TAKE_COMMAND}
    app.command(verb, help=help, context_settings=settings)(command)


_add(
    "run",
    """Wait for GPUs, run CMD on them here, and give them back.

    Options end at CMD's first word. The exit status is CMD's own, or else 2 for bad usage, 75 when --max-wait
    runs out, 124 at the time limit, 125 when gpud refuses or is missing, and 126 or 127 as in a shell.""",
    words="[--] CMD...",
)
_add(
    "shell",
    """Wait for GPUs, and start your shell on them.

    If the shell leaves background processes, the lease lasts until they end.""",
)
_add(
    "submit",
    """Queue CMD to run without a terminal, and print its id.

    It runs as if typed here: with this folder, environment, umask and limits. In a sweep, made by --array or
    --file, {task} in CMD and in -o becomes the task's number, and task 3 of sweep 12 has the id 12.3.""",
    words="[--] [CMD]...",
)
_add(
    "request",
    """Wait for GPUs, and print their numbers for a script.

    The calling script holds them until it ends or runs `gpuctl release`:

    \b
    GPUS=$(gpuctl request -n 2) || exit
    CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=$GPUS python train.py""",
)
_add(
    "release",
    """Give back GPUs that the calling script holds.

    With no GPU named, it gives back the script's one lease.""",
    words="[GPU[,GPU]...]",
)
_add("ls", "List the GPUs, who is on them, and the queue.")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(
    id: Id,
    words: Annotated[list[str] | None, typer.Argument(metavar="[--] [CMD]...", help="Default: your shell.")] = None,
    on: On = None,
) -> None:
    """Run CMD inside a running job of yours, with its GPUs. It is ended when the job is."""
    words, ref = words or [], job_ids.one_ref(id, on)
    if words[:1] == ["--"]:
        words = words[1:]
    if ref.target:
        from gpuctl.cli.remote import ssh_run

        ssh_run.visit("exec", ref, words)
    joining.run(ref, words, linux.original_environment())


@app.command()
def adopt(pid: Annotated[str, typer.Argument(metavar="PID")], on: On = None) -> None:
    """Put a process of yours that is already on a GPU under a lease, and print the job's id.

    The lease ends with the process. gpud never signals it.
    """
    options.refuse_elsewhere("adopt", on)
    terminal.emit(f"{LocalBackend().adopt(options.whole(pid))['job']}\n")


@app.command()
def show(id: Id, json: Json = False, on: On = None) -> None:
    """Show one job, live or ended, and why it waits or ended. An id such as R3 shows a booking."""
    jobs, bookings = job_ids.jobs_and_bookings([id], on)
    texts = []
    for ref in jobs:
        reply = job_ids.backend_of(ref).show(ref)
        texts.append(as_json(public(reply["job"])) if json else job_view.render(reply["job"], reply["now"]))
    texts += [booking.show(each, json) for each in bookings]
    terminal.emit(("" if json else "\n").join(texts))


@app.command()
def cancel(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    mine: Annotated[bool, typer.Option("--mine", help="All of your jobs, or those that the next two pick.")] = False,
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
    if bool(ids) == mine or (ids and (queued or dry_run or name is not None)):
        hint = "give ids, or else --mine, with any of --queued, --name and --dry-run"
        raise Refusal("cannot tell which jobs to cancel", hint, "usage")
    if mine:
        name = name and valid_text(name)
        job_ids.for_each(
            backends.find(on).members(),
            lambda backend: cancelling.mine(backend, queued=queued, name=name, dry_run=dry_run, force=force),
        )
        return
    jobs, bookings = job_ids.jobs_and_bookings(ids or [], on)
    if force and not jobs:
        hint = "leave it out; giving back a booking ends no job"
        raise Refusal("cannot use --force with a booking: it is for jobs", hint, "usage")
    outcomes = cancelling.by_id(jobs, force), cancelling.bookings(bookings)
    if not all(outcomes):
        raise typer.Exit(1)


@app.command()
def suspend(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    wait: Annotated[bool, typer.Option("--wait", help="Return when they are suspended.")] = False,
    on: On = None,
) -> None:
    """Move the GPU state of running jobs to RAM, and free their GPUs.

    A suspended job keeps its processes, terminal and log, and its time limit stops. `gpuctl resume` lets it go on.
    """
    raise typer.Exit(suspending.suspend(job_ids.refs(ids, on), wait))


@app.command()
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


@app.command()
def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the job has ended.")] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Begin with the last N lines.")] = None,
    on: On = None,
) -> None:
    """Print the output of a job that you submitted, or of each task of a sweep."""
    for ref in job_ids.refs([id], on):
        following.logs(job_ids.backend_of(ref), ref, follow, tail)


@app.command()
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


@app.command()
def wait(ids: Annotated[list[str], typer.Argument(metavar="ID...")], on: On = None) -> None:
    """Wait until these jobs have ended.

    The exit status is that of the first that did not succeed: 124 at its time limit, 125 if it has none.
    """
    raise typer.Exit(following.wait(job_ids.refs(ids, on)))


@app.command()
def update(
    id: Id,
    time: Annotated[
        str | None, typer.Option(metavar="TIME", help="A job's limit or a booking's length, from its start.")
    ] = None,
    hold: Annotated[bool, typer.Option("--hold", help="Keep it from starting. It keeps its place.")] = False,
    unhold: Annotated[bool, typer.Option("--unhold", help="Let it start.")] = False,
    priority: Annotated[str | None, typer.Option(metavar="N", help="Higher goes first.")] = None,
    keep: Annotated[str | None, typer.Option(metavar="TIME", help="Do not reclaim it as idle for this long.")] = None,
    begins: From = None,
    until: Until = None,
    gpus: BookedGpus = None,
    gpu_ids: BookedIds = None,
    type: BookedType = None,
    reason: BookedReason = None,
    on: On = None,
) -> None:
    """Change a job, every task of a sweep, or a booking such as R3.

    --hold, --unhold, --priority and --keep are for jobs, and --time is for both. The rest are for bookings, where
    --from alone moves one, and keeps its length.
    """
    refs, bookings = job_ids.jobs_and_bookings([id], on)
    typed = booking.Typed(begins, until, time, gpus, gpu_ids, type, reason)
    if bookings:
        if len(refs) + len(bookings) > 1:
            raise Refusal("cannot update a booking together with anything else", "give one id", "usage")
        for_jobs = {"--hold": hold or None, "--unhold": unhold or None, "--priority": priority, "--keep": keep}
        if unfit := [flag for flag, value in for_jobs.items() if value is not None]:
            hint = "a booking takes --from, --until, --time, -n, --gpu-ids, --type and --reason"
            raise Refusal(f"cannot use {unfit[0]} with a booking: it is for jobs", hint, "usage")
        booking.update(bookings[0], typed)
        return
    if unfit := [flag for flag in typed.flags() if flag != "--time"]:
        hint = "a job takes --time, --hold, --unhold, --priority and --keep; a booking's id looks like R3"
        raise Refusal(f"cannot use {unfit[0]} with a job: it is for bookings", hint, "usage")
    if hold and unhold:
        raise Refusal("cannot both hold a job and let it go", "give --hold or --unhold", "usage")
    change = Change(
        time=None if time is None else parse_time(time),
        held=hold if hold or unhold else None,
        priority=None if priority is None else options.integer(priority),
        keep=None if keep is None else parse_time(keep),
    )
    if len(refs) > 1:  # the parts of one sweep, of which some may have ended
        refs = [ref for ref in refs if not job_ids.job(ref)["ended"]] or refs[:1]
    job_ids.for_each(refs, lambda ref: job_ids.backend_of(ref).update(ref, change))


@app.command()
def retry(
    id: Id,
    after: Annotated[str | None, typer.Option(metavar="ID[,ID]", help="Start when these have succeeded.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Even if a job that it was to follow failed.")] = False,
    on: On = None,
) -> None:
    """Submit an ended job again, and print the new id.

    Of a sweep, only the tasks that did not succeed run again, if there are any.
    """
    refs = job_ids.refs([id], on)
    if len(refs) > 1:
        refs = _parts_to_retry(refs)
    earlier: list[JobRef] | None = None
    if after is not None:
        earlier = options.job_refs(after)
    elif alone:
        earlier = []
    queued = []
    try:
        for ref in refs:
            queued.append(job_ids.backend_of(ref).retry(ref, earlier, terminal.show_note))
    finally:
        if queued:
            terminal.emit(commas(queued) + "\n")


def _parts_to_retry(refs: list[JobRef]) -> list[JobRef]:
    """Of a sweep on several hosts: the parts that did not succeed, or else all."""
    jobs = list(map(job_ids.job, refs))
    if live := [job for job in jobs if not job["ended"]]:
        why = f"its part {JobRef.of(live[0])} has not ended"
        raise Refusal(f"cannot retry the sweep: {why}", "wait for it, or cancel it")
    return [ref for ref, job in zip(refs, jobs, strict=True) if job["state"] != "done"] or refs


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


@app.command("history")
def history_(
    since: Since = None,
    user: User = None,
    tasks: Annotated[bool, typer.Option("--tasks", help="List a sweep's tasks in its place.")] = False,
    json: Json = False,
    csv: Csv = False,
    on: On = None,
) -> None:
    """List ended jobs. Without --since, the table has the last 50."""
    _one_format(json, csv)
    start = None if since is None else _moment(since)
    most = None if since or json or csv else HISTORY_CUT
    user = user and valid_text(user)
    found = _jobs_of_each_host(on, lambda backend: history.ended(backend, user, start, tasks, most))
    jobs = list(chain(*found))
    if len(found) > 1:
        jobs = sorted(jobs, key=lambda job: job["ended"] or 0, reverse=True)[:most]
    jobs.reverse()
    if json:
        terminal.emit(as_json({"jobs": list(map(public, jobs))}))
    elif csv:
        terminal.emit(reports.history_csv(jobs))
    else:
        terminal.emit(reports.history_table(jobs, terminal.width(1) or 80))


@app.command()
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
    """Add up each user's GPU-hours held, used, idle and unleased, energy, peak memory and waits."""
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


@app.command()
def events(
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing new events.")] = False,
    since: Since = None,
    user: User = None,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, max=1000, help="Only the last N.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    on: On = None,
) -> None:
    """Print what has happened to jobs and GPUs."""
    start = None if since is None else _moment(since)
    following.events(
        backends.find(on), user=user and valid_text(user), since=start, tail=tail, follow=follow, json=json
    )


@app.command()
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


@app.command()
def limits(
    user: Annotated[str | None, typer.Option(metavar="NAME", help="This user's. Default: your own.")] = None,
    json: Json = False,
    on: On = None,
) -> None:
    """Show the limits that apply to you, and your standing in fair share."""
    reply = backends.find(on).limits(user and valid_text(user))
    terminal.emit(as_json(reply) if json else limits_view.render(reply))


@app.command()
def drain(
    gpus: Annotated[list[str] | None, typer.Argument(metavar="[GPU]...", help="Indices or UUIDs.")] = None,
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

    With --from, it plans a maintenance window, and prints an id such as R3, which `update` and `cancel` take.
    """
    names = [name for text in gpus or () for name in options.gpu_ids(text)]
    if begins is not None or until is not None or time is not None:
        typed = booking.Typed(begins, until, time, reason=reason)
        draining.plan(backends.find(on), names, typed, every=every, off=off, wait=wait)
        return
    draining.drain(backends.find(on), names, every=every, off=off, reason=valid_text(reason), wait=wait)


@app.command()
def web(
    port: Annotated[str | None, typer.Option(metavar="N", help="On loopback. Default: one of your own.")] = None,
    socket: Annotated[str | None, typer.Option(metavar="PATH", help="Listen on a Unix socket instead.")] = None,
    on: On = None,
) -> None:
    """Serve a page on which to watch the GPUs and run your jobs.

    It acts as you, so keep the address that it prints to yourself. Reach it from elsewhere with `ssh -L`.
    """
    options.refuse_elsewhere("web", on)
    if port is not None and socket is not None:
        raise Refusal("cannot listen on both a port and a socket", "give --port or --socket", "usage")
    from gpuctl.web import server

    number = None if port is None else options.port_number(port, "--port")
    stopped_by = server.serve(number, socket, terminal.show_note, lambda address: terminal.emit(f"{address}\n"))
    # No orderly shutdown: a thread may be waiting for a hung disk or daemon.
    signal.signal(stopped_by, signal.SIG_DFL)
    signal.raise_signal(stopped_by)


@app.command()
def metrics(
    listen: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Serve them: PORT on loopback, :PORT everywhere, or HOST:PORT.")
    ] = None,
    on: On = None,
) -> None:
    """Print figures of the GPUs and the queue for Prometheus."""
    options.refuse_elsewhere("metrics", on)
    from gpuctl.cli import metrics

    metrics.show(listen)
