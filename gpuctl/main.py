"""The `gpuctl` command. Importing typer takes several times as long as a whole run, so the common verbs avoid it."""

from __future__ import annotations

import _signal
import gc
import os
import sys

# Ctrl-C should end gpuctl as it ends any program, with no traceback. An ignored SIGINT stays ignored.
if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

# PYTHONPATH is meant for the command, and a select.py there must not stand in for Python's own.
if _theirs := os.environ.get("PYTHONPATH"):
    _their_folders = {os.path.abspath(entry) for entry in _theirs.split(":")}
    sys.path.sort(key=lambda folder: folder in _their_folders)  # they go last

gc.set_threshold(50_000)  # a short run is over before it has any garbage worth looking for

from gpuctl.client import connection
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client.job_request import JobRequest
    from gpuctl.client.notes import Note

_STATUS = {"usage": 2, "max-wait": 75, "not-executable": 126, "not-found": 127}
# These verbs pass on a command's status, so their own failure needs a number that commands do not use.
_WRAPPERS = ("run", "shell", "exec", "wait")


def _show_note(note: Note) -> None:
    from gpuctl import terminal

    terminal.show_note(note)


def _run(kind: str, request: JobRequest, link: connection.Link | None) -> NoReturn:
    """As `front.run`, which is loaded only after the request is sent, while the daemon reads the GPUs."""
    from gpuctl.client import asking

    path = asking.prepare(kind, request, _show_note)
    ask = asking.Ask(kind, request, [], link)
    from gpuctl.runner import front

    front.run_asked(ask, path, front.Waiter())


def _is_local_run(arguments: list[str]) -> bool:
    """A guess, made before the parser is loaded."""
    return arguments[:1] in (["run"], ["shell"]) and not any(word.startswith("--on") for word in arguments)


def _try_short_path(arguments: list[str]) -> None:
    """Returns only if typer has to read these arguments."""
    link = connection.connect_early() if _is_local_run(arguments) else None
    from gpuctl.client import options

    parsed = options.parse(arguments)
    if parsed is None:
        if link:
            link.close()
        return
    verb, given, words = parsed
    if verb in ("run", "shell") and "on" not in given:
        _run(verb, options.read_job(verb, given, words), link)
    from gpuctl.cli.dispatch import dispatch

    dispatch(verb, given, words)


def _try_verbs_of_programs(arguments: list[str]) -> None:
    """Those that ssh, Jupyter and a shell's Tab run. Returns only if typer has to read these arguments."""
    if arguments == ["agent"]:
        from gpuctl.cli.remote import agent

        agent.serve()
    elif arguments[:2] == ["kernel", "start"]:
        from gpuctl.cli.kernel import supervisor

        supervisor.main(arguments[2:])
    elif not arguments and "_GPUCTL_COMPLETE" in os.environ:
        from gpuctl.cli.words import completion

        completion.answer()


def _run_typer(arguments: list[str]) -> NoReturn:
    import typer

    from gpuctl.cli import mistakes
    from gpuctl.cli.words import scanning

    mistakes.refuse(arguments)
    try:
        status = scanning.typer_command("").main(arguments, prog_name="gpuctl", standalone_mode=False)
    except typer.TyperException as error:
        error.show()  # type: ignore[attr-defined]
        _also_as_json(arguments, Refusal(error.format_message(), mistakes.help_hint(arguments), "usage"))
        status = error.exit_code
    sys.exit(status or 0)


def _also_as_json(arguments: list[str], refusal: Refusal) -> None:
    if "--json" not in arguments:
        return  # nothing more is loaded, since an upgrade may have replaced the files during a wait
    from gpuctl import terminal
    from gpuctl.cli.words import scanning

    if scanning.asks_for_json(arguments):
        terminal.emit_error(refusal)


def main() -> None:
    arguments = sys.argv[1:]
    try:
        _try_short_path(arguments)
        _try_verbs_of_programs(arguments)
        _run_typer(arguments)
    except Refusal as refusal:
        from gpuctl import terminal

        terminal.complain(refusal)
        _also_as_json(arguments, refusal)
        is_wrapper = bool(arguments) and arguments[0] in _WRAPPERS
        sys.exit(_STATUS.get(refusal.code, 125 if is_wrapper else 1))
    except Exception as error:
        _also_as_json(arguments, Refusal(f"cannot go on: {error!r}", "this is a bug; stderr has more", "internal"))
        raise
