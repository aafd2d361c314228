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


def main() -> None:
    arguments = sys.argv[1:]
    try:
        _try_short_path(arguments)
        if arguments == ["agent"]:
            from gpuctl.cli.remote import agent

            agent.serve()
        from gpuctl.cli import app, mistakes

        mistakes.refuse(arguments)
        app.app(arguments, prog_name="gpuctl")
    except Refusal as refusal:
        from gpuctl import terminal

        terminal.complain(refusal)
        is_wrapper = bool(arguments) and arguments[0] in _WRAPPERS
        sys.exit(_STATUS.get(refusal.code, 125 if is_wrapper else 1))
