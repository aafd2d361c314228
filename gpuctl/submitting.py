"""`submit`: packs up a command with all that it needs to run later as if typed here."""

from __future__ import annotations

import os

from gpuctl import asking, client, smallpack, terminal, wire
from gpuctl.runner import command
from gpuctl.runner.variables import without_job
from gpuctl.units import format_size
from gpuctl.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client import Message
    from gpuctl.options import Values
    from gpuctl.taskfile import Spans

MAX_PAYLOAD = wire.MAX_REQUEST - (1 << 19)
_OF_THIS_PROCESS = ("/dev/std", "/dev/tty", "/dev/fd/", "/proc/self/")


def submit(values: Values, argv: list[bytes], environment: dict[bytes, bytes]) -> int:
    """Returns the job's id."""
    for where in (where for name in ("after", "after_any") for where in before(values, name) if "on" in where):
        hint = f"submit it to the same host, with --on {where['on']}"
        raise Refusal(f"cannot wait here for a job on {where['on']}", hint, "usage")
    lines, spans = tasks(values, argv, environment)
    return queue("submit", prepare(values, argv, environment, lines, spans))


def before(values: Values, name: str) -> list[Message]:
    return [place for places in values[name] or () for place in places]


def tasks(values: Values, argv: list[bytes], environment: dict[bytes, bytes]) -> tuple[bytes | None, Spans | None]:
    """The packed commands of a --file, and a sweep's task numbers. It all rests on what was typed, and where."""
    if bool(argv) == (values["file"] is not None):
        hint = "name a command, as in `gpuctl submit -- python train.py`, or a --file of them"
        raise Refusal("cannot submit both a command and a file" if argv else "cannot submit nothing", hint, "usage")
    if values["output"] == "-" or (values["output"] or "").startswith(_OF_THIS_PROCESS):
        raise Refusal(f"cannot send the output to {values['output']}", "name a file, and use `gpuctl logs -f`", "usage")
    command.warn_if_work_escapes(argv)
    spans, _ = values["array"] or (None, None)
    if values["file"] is not None:
        from gpuctl import taskfile

        return taskfile.pack(values["file"], command.shell(environment | dict(values["env"] or ())), spans)
    if values["array"] and not spans:
        raise Refusal("--array: cannot tell which tasks to run", "give a range too, as in 0-99%4", "usage")
    return None, spans


def prepare(
    values: Values, argv: list[bytes], environment: dict[bytes, bytes], lines: bytes | None, spans: Spans | None
) -> Message:
    """The request, made on the machine that is to run the job."""
    folder = _folder(values["chdir"])
    environment = without_job(environment) | ({b"PWD": folder} if values["chdir"] else {}) | dict(values["env"] or ())
    _, limit = values["array"] or (None, None)
    work: Message = {}
    if lines is not None:
        work, argv = {"shell": command.shell(environment), "lines": lines}, [b"--file", os.fsencode(values["file"])]
    check_now(values, folder, [] if work else argv, environment)
    if values["tty"]:
        _require_tmux(environment)

    request, contact = asking.fields(values, argv)
    if request["command"] != argv:
        work["command"] = argv
    cpus = sorted(os.sched_getaffinity(0))
    payload = smallpack.packb({"environment": environment, "cpus": cpus, **work, **contact})
    if len(payload) > MAX_PAYLOAD:
        why = f"its commands and environment come to {format_size(len(payload))}"
        raise Refusal(f"cannot submit the job: {why}", f"the limit is {format_size(MAX_PAYLOAD)}; split it up", "usage")
    if spans and limit is None and not (request["demand"]["gpus"] or values["all_or_nothing"]):
        limit = len(cpus)  # nothing else would keep all of them from starting at once
    batch = {
        "log": os.path.join(folder, os.fsencode(values["output"])) if values["output"] else _log_prefix(environment),
        "own_log": not values["output"],
        "retries": values["retries"] or 0,
        "restart": not values["no_restart"],
        "tty": values["tty"],
        "max_wait": values["max_wait"],
        "whole": values["all_or_nothing"],
        "sweep": spans
        and {"spans": [dict(zip(("first", "last", "step"), s, strict=True)) for s in spans], "limit": limit},
    }
    request.update(cwd=folder, batch=batch, payload=payload)
    return request | {name: before(values, name) for name in ("after", "after_any")}


def queue(verb: str, request: Message) -> int:
    try:
        job = client.call(verb, request, client.FIRST_CONTACT_SECONDS)
    except client.Unanswered as away:
        raise in_doubt(away, request.get("on")) from None
    return accepted(job, request.get("on"))


def in_doubt(away: Refusal, on: str | None) -> Refusal:
    look = "gpuctl ls --mine" + (f" --on {on}" if on else "")
    hint = f"the job may have been queued all the same; see `{look}` before you submit it again"
    return client.Unanswered(away.message, hint)


def accepted(standing: Message, on: str | None) -> int:
    if standing["state"] == "cancelled":
        terminal.say(f"job {on + ':' if on else ''}{standing['job']} will not run: {standing['reason']}")
    return int(standing["job"])


def _folder(chdir: str | None) -> bytes:
    wanted = os.fsencode(chdir or "")
    if not os.path.isabs(wanted):
        if (here := asking.folder()) is None:
            raise Refusal("cannot submit from a folder that has been removed", "`cd` to another, or give --chdir")
        wanted = os.path.join(here, wanted) if wanted else here
    return os.path.realpath(wanted) if chdir else wanted


def check_now(values: Values, folder: bytes, argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    """A typing mistake is better found now than in the morning."""
    if values.get("after") or values.get("after_any"):
        return  # those may be what makes the folder or the program
    command.require_folder(folder)
    if argv and b"{task}" not in argv[0]:
        command.locate(argv[0], environment, folder)


def _require_tmux(environment: dict[bytes, bytes]) -> None:
    try:
        command.locate(b"tmux", environment)
    except Refusal:
        raise Refusal("cannot use --tty: tmux is not installed", "ask an admin for it, or leave out --tty") from None


def _log_prefix(environment: dict[bytes, bytes]) -> bytes:
    state = environment.get(b"XDG_STATE_HOME", b"")
    if not os.path.isabs(state):
        state = os.path.join(environment.get(b"HOME") or os.path.expanduser(b"~"), b".local/state")
    if not os.path.isabs(state):
        raise Refusal("cannot choose a log: you have no home folder", "set HOME, or name a file with -o")
    return b"%s/gpud/logs/%s-" % (state, os.fsencode(os.uname().nodename))
