"""gpuctl as typer sees it: help, completion, words for mistakes, and the verbs that have no short path."""

import inspect
import time
from typing import Annotated, Any

import typer

from gpuctl import __version__, client, options, terminal
from gpuctl.main import dispatch
from gpuctl.runner import joining
from gpuctl.units import commas
from gpuctl.views import events as events_view
from gpuctl.views import job as job_view
from gpuctl.views.text import as_json
from gpuctl.wire import Refusal

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help=options.JSON.help)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuctl {__version__}")
        raise typer.Exit


@app.callback()
def _gpuctl(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Use this machine's GPUs, taking turns with others.

    \b
    gpuctl run -n 1 -- python train.py    wait for a GPU, and run on it
    gpuctl ls                             see the GPUs and the queue
    """


def _add(verb: str, help: str, words: str | None = None) -> None:
    """Give typer a verb of the options table. It takes the options as text, as the short parser does."""

    def command(**given: Any) -> None:
        words = given.pop("words", None) or []
        dispatch(verb, given, words)

    def parameter(name: str, kind: Any, default: object) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    parameters = [
        parameter(o.name, str | None, typer.Option(None, *o.flags, metavar=o.metavar, help=o.help))
        if o.read
        else parameter(o.name, bool, typer.Option(False, *o.flags, help=o.help))
        for o in options.OPTIONS[verb]
    ]
    if words:
        parameters.append(parameter("words", list[str] | None, typer.Argument(None, metavar=words)))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    app.command(verb, help=help, context_settings={"allow_interspersed_args": verb != "run"})(command)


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


def _job_id(text: str) -> int:
    try:
        return options.whole(text.removeprefix("#"))
    except Refusal:
        raise Refusal(f"cannot read {text!r} as a job id", "see the ids with `gpuctl ls`", "usage") from None


@app.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(
    id: Annotated[str, typer.Argument(metavar="ID")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[--] [CMD]...", help="Default: your shell.")] = None,
) -> None:
    """Run CMD inside a running job of yours, with its GPUs. It is ended when the job is."""
    words = words or []
    joining.run(_job_id(id), words[1:] if words[:1] == ["--"] else words)


@app.command()
def adopt(pid: Annotated[str, typer.Argument(metavar="PID")]) -> None:
    """Put a process of yours that is already on a GPU under a lease, and print the job's id.

    The lease ends with the process. gpud never signals it.
    """
    terminal.emit(f"{client.call('adopt', {'pid': options.whole(pid)})['job']}\n")


@app.command()
def show(id: Annotated[str, typer.Argument(metavar="ID")], json: Json = False) -> None:
    """Show one job, live or ended, and why it waits or ended."""
    reply = client.call("show", {"job": _job_id(id)})
    terminal.emit(as_json(reply["job"]) if json else job_view.render(reply["job"], reply["now"]))


@app.command()
def cancel(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    force: Annotated[
        bool, typer.Option("--force", help="Skip the grace period. An admin's also ends a script's lease.")
    ] = False,
) -> None:
    """End jobs, queued or running.

    A running job gets SIGTERM, then SIGKILL after its grace period.
    """
    failed = False
    for id in [_job_id(text) for text in ids]:
        try:
            job = client.call("cancel", {"job": id, "force": force})
        except client.Away:
            raise
        except Refusal as refusal:
            terminal.complain(refusal)
            failed = True
            continue
        if not job["was_live"]:
            terminal.say(f"job {id} had already ended ({job['state']})")
        elif job["kind"] in ("request", "adopt") and job["state"] == "ending":
            terminal.say(f"job {id} is a script's lease, and lasts until the script ends or releases it")
            terminal.say(f"its owner can run `gpuctl release --job {id}`, an admin `gpuctl cancel --force {id}`")
        elif not job["kept"]:
            terminal.say(f"job {id} is being ended, but gpud cannot write its journal")
    raise typer.Exit(failed)


@app.command()
def events(
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing new events.")] = False,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="A time ago, such as 2h, or a date.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")] = None,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, max=1000, help="Only the last N.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print what has happened to jobs and GPUs."""
    start = None if since is None else events_view.parse_since(since)
    events_view.show({"since": start, "user": user and options.valid_text(user), "tail": tail}, follow, json)


@app.command()
def drain(
    gpus: Annotated[list[str] | None, typer.Argument(metavar="[GPU]...", help="Indices or UUIDs.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every GPU. gpud also lets go of the driver.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to those who wait.")] = "",
    wait: Annotated[bool, typer.Option("--wait", help="Return when the jobs on them have ended.")] = False,
    off: Annotated[bool, typer.Option("--off", help="Put them back in service, and clear a fault.")] = False,
) -> None:
    """For admins: grant nothing new on these GPUs. Running jobs go on."""
    names = [name for text in gpus or () for name in options.gpu_ids(text)]
    reply = client.call("drain", {"gpus": names, "all": every, "off": off, "reason": options.valid_text(reason)})
    line = terminal.StatusLine()
    while not off:
        listing = client.call("ls", {"limit": 0})
        jobs = sorted({job for gpu in listing["gpus"] if gpu["uuid"] in reply["uuids"] for job in gpu["jobs"]})
        if not jobs:
            break
        if not wait:
            terminal.say(f"still running there: job {commas(jobs)}; --wait waits for the end")
            break
        line.show(f"waiting for job {commas(jobs)} to end")
        time.sleep(0.5)
    line.clear()
    if reply["closed"] is False:
        raise Refusal("cannot let go of the driver: it hangs", "the GPUs are drained; the machine may need a reboot")
