"""`submit`: packs up a command with all that it needs to run later as if typed here."""

from __future__ import annotations

import os

from gpuctl import asking, client, smallpack, terminal, wire
from gpuctl.runner import command
from gpuctl.runner.variables import without_job
from gpuctl.units import format_size, readable
from gpuctl.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client import Message
    from gpuctl.options import Values

MAX_PAYLOAD = wire.MAX_REQUEST - (1 << 19)
_OF_THIS_PROCESS = ("/dev/std", "/dev/tty", "/dev/fd/", "/proc/self/")


def submit(values: Values, argv: list[bytes], environment: dict[bytes, bytes]) -> int:
    """Returns the job's id."""
    if bool(argv) == (values["file"] is not None):
        hint = "name a command, as in `gpuctl submit -- python train.py`, or a --file of them"
        raise Refusal("cannot submit both a command and a file" if argv else "cannot submit nothing", hint, "usage")
    if values["output"] == "-" or (values["output"] or "").startswith(_OF_THIS_PROCESS):
        raise Refusal(f"cannot send the output to {values['output']}", "name a file, and use `gpuctl logs -f`", "usage")
    folder = _folder(values["chdir"])
    environment = without_job(environment) | ({b"PWD": folder} if values["chdir"] else {}) | dict(values["env"] or ())
    spans, limit = values["array"] or (None, None)
    work: Message = {}
    if values["file"] is not None:
        from gpuctl import taskfile

        work, spans = taskfile.pack(values["file"], command.shell(environment), spans)
        argv = [b"--file", os.fsencode(values["file"])]
    elif values["array"] and not spans:
        raise Refusal("--array: cannot tell which tasks to run", "give a range too, as in 0-99%4", "usage")
    if not (values["after"] or values["after_any"]):  # those may be what makes the folder or the program
        _check_now(folder, [] if work else argv, environment)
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
    if spans and limit is None and not request["demand"]["gpus"]:
        limit = len(cpus)  # nothing else would keep all of them from starting at once
    batch = {
        "log": os.path.join(folder, os.fsencode(values["output"])) if values["output"] else _log_prefix(environment),
        "own_log": not values["output"],
        "retries": values["retries"] or 0,
        "restart": not values["no_restart"],
        "tty": values["tty"],
        "max_wait": values["max_wait"],
        "sweep": spans
        and {"spans": [dict(zip(("first", "last", "step"), s, strict=True)) for s in spans], "limit": limit},
    }
    request.update(cwd=folder, batch=batch, payload=payload)
    for name in ("after", "after_any"):
        request[name] = [place for places in values[name] or () for place in places]
    return queue("submit", request)


def queue(verb: str, request: Message) -> int:
    try:
        job = client.call(verb, request, client.FIRST_CONTACT_SECONDS)
    except client.Unanswered as away:
        hint = "the job may have been queued all the same; see `gpuctl ls --mine` before you submit it again"
        raise client.Unanswered(away.message, hint) from None
    if job["state"] == "cancelled":
        terminal.say(f"job {job['job']} will not run: {job['reason']}")
    return int(job["job"])


def _folder(chdir: str | None) -> bytes:
    wanted = os.fsencode(chdir or "")
    if not os.path.isabs(wanted):
        if (here := asking.folder()) is None:
            raise Refusal("cannot submit from a folder that has been removed", "`cd` to another, or give --chdir")
        wanted = os.path.join(here, wanted) if wanted else here
    return os.path.realpath(wanted) if chdir else wanted


def _check_now(folder: bytes, argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    """A typing mistake is better found now than in the morning."""
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        raise Refusal(f"cannot enter the folder {readable(folder)}", "check --chdir, and that you may enter it")
    if argv and b"{task}" not in argv[0]:
        command.warn_if_work_escapes(argv)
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
