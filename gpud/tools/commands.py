"""The verbs of `gpud`, as typer sees them."""

import json
import logging
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gpuctl.protocol.wire import RELEASE, SYSTEM_SOCKET, Refusal
from gpud import settings
from gpud.devices.simulated import ready_made
from gpud.host.isolation.lock import Lock
from gpud.server import serve as server
from gpud.store import repair as journal_tools
from gpud.store.folder import Folder
from gpud.tools import check as checks
from gpud.tools import check_limits, check_suspend, shutdown, trial
from gpud.tools import replay as replays

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help=f"The settings. Default for root: {settings.SYSTEM_FILE}.")
]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help=f"Where jobs are kept. Default for root: {settings.SYSTEM_STATE}."),
]
Simulate = Annotated[
    str | None,
    typer.Option(metavar="N|FILE", help=f"Simulate GPUs: a number, a file, or one of {', '.join(ready_made())}."),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpud {RELEASE}")
        raise typer.Exit


@app.callback()
def _gpud(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The daemon that shares this machine's GPUs. People use it through gpuctl."""


@app.command()
def serve(
    config: Config = None,
    socket: Annotated[Path | None, typer.Option(metavar="PATH", help="Where to listen.")] = None,
    state_dir: StateDir = None,
    simulate: Simulate = None,
) -> None:
    """Run the daemon in the foreground.

    As root it serves everyone who may open its socket; otherwise only its own user. Stopping it harms no job.
    """
    server.serve_for_good(config, socket, state_dir, simulate)


@app.command("try", context_settings={"allow_interspersed_args": False})
def try_(
    command: Annotated[list[str] | None, typer.Argument(metavar="CMD", hidden=True)] = None,
    simulate: Simulate = None,
) -> None:
    """Run a private daemon for as long as CMD, or your shell, lasts.

    It needs no root, and leaves nothing behind.

    \b
    gpud try --simulate 4
    """
    _leave(trial.run(simulate, command or []))


@app.command()
def check(
    config: Config = None,
    only_settings: Annotated[bool, typer.Option("--settings", help="Check only the settings.")] = False,
    suspend: Annotated[
        bool, typer.Option("--suspend", help="Instead, suspend and resume a small job on each free GPU. For admins.")
    ] = False,
) -> None:
    """Check the settings, the socket, the driver and the fence.

    It says how to mend each fault, and exits with 1 if there is one. Until --suspend has passed for the driver and
    a GPU's model, gpud suspends no job there by itself.
    """
    socket = Path(os.environ.get("GPUD_SOCKET") or SYSTEM_SOCKET)
    if suspend and only_settings:
        raise Refusal("cannot use --suspend with --settings", "run one check after the other", "usage")
    if suspend:
        findings = check_suspend.findings(socket)
    else:
        findings = checks.findings(config or settings.SYSTEM_FILE, socket, only_settings)
    has_fault = False
    for finding in findings:
        print(finding, flush=True)
        has_fault = has_fault or finding.level == "FAULT"
    if not only_settings and not suspend:
        for finding in check_limits.findings(config or settings.SYSTEM_FILE):
            print(finding)
    raise typer.Exit(1 if has_fault else 0)


@app.command("stop-jobs")
def stop_jobs(state_dir: StateDir = None) -> None:
    """End the running jobs, each within its grace period, if the machine is shutting down.

    gpud-shutdown.service runs it. At any other time it does nothing.
    """
    server.log_to_stderr(logging.INFO)
    shutdown.stop_jobs(state_dir or server.default_state_dir())


@app.command()
def unlock() -> None:
    """Lift the lock that enforce = "lock" leaves on logins.

    It is for when gpud is stopped for good: a running daemon puts it back.
    """
    try:
        print("the lock was lifted" if Lock("").lift() else "there was no lock")
    except OSError as error:
        raise Refusal(f"cannot lift the lock: {error.strerror}", "run it as root; a reboot also lifts it") from None


@app.command()
def journal(
    state_dir: StateDir = None,
    repair: Annotated[bool, typer.Option("--repair", help="Salvage it, keeping the original.")] = False,
) -> None:
    """Print the journal as JSON lines, or salvage a damaged one."""
    folder = Folder(state_dir or server.default_state_dir())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        lines = journal_tools.repair(folder, time.time()) if repair else journal_tools.json_lines(folder)
        for line in lines:
            print(line)
    except OSError as error:
        hint = "run it as the daemon's user, and name the folder with --state-dir"
        raise Refusal(f"cannot use {error.filename or folder.path}: {error.strerror}", hint) from None


@app.command()
def replay(
    workload: Annotated[Path, typer.Argument(metavar="WORKLOAD.csv", help="submit,user,gpus,duration,limit")],
    gpus: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="How many the machine has.")],
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings to try. Default: none.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print when and where each job started.")] = False,
) -> None:
    """Run a workload through the real scheduler on a simulated clock, and print the waits."""
    results = replays.run(workload, gpus, settings.load(config).policy)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(json.dumps(replays.as_json(results)) if as_json else replays.as_table(results))


def _leave(status: int) -> NoReturn:
    """Exit at once, with no wait for open connections or hung look-ups. Below 0, die of that signal."""
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
