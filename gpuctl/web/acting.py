"""What the page's buttons do that is more than one request to the daemon."""

import os
import re
import shlex
import subprocess
import sys

from gpuctl import client, options
from gpuctl.following import Message
from gpuctl.runner import command
from gpuctl.terminal import shorten
from gpuctl.views.text import ref
from gpuctl.web import places
from gpuctl.wire import Refusal

MOVES = ("first", "up", "down", "last")
MAX_SHIFTED = 100
_NOT_OFFERED = ("file", "chdir", "tty", "on", "nodes", "slurm_arg", "dry_run")
# Words with nothing in them for a shell to expand.
_PLAIN = re.compile(r"""(?:[\w@%+=:,./ -]|\{task\}|'[^']*'|"[^"$`\\]*")+""", re.ASCII)


def _flags(given: Message) -> list[str]:
    known = {option.name: option for option in options.OPTIONS["submit"] if option.name not in _NOT_OFFERED}
    if unknown := given.keys() - known.keys():
        raise Refusal(f"cannot use the option {min(unknown)!r}", "see `gpuctl submit --help`", "usage")
    flags = {name: known[name].flags[-1] for name, value in given.items() if value not in ("", False, None)}
    return [f"{flag}={given[name]}" if known[name].read else flag for name, flag in flags.items()]


def _words(line: str, environment: dict[bytes, bytes], folder: str) -> list[str]:
    """A plain command is run as it is, so that `ls` shows it well and a misspelt one is refused at once."""
    if _PLAIN.fullmatch(line):
        words = shlex.split(line)
        try:
            command.locate(os.fsencode(words[0]), environment, os.fsencode(folder))
        except Refusal:
            if "=" not in words[0] and words[0] not in ("source", ".", "exec", "exit", "time", "cd", "ulimit"):
                return words
        else:
            return words
    return [os.fsdecode(command.shell(environment)), "-c", line]


def submit(text: str, folder: str, python: str, given: Message) -> Message:
    """Through `gpuctl submit` itself, whose warnings and refusals are then the page's too."""
    folder, environment = places.whole(folder), command.original_environment()
    if python.strip():
        environment = places.activated(environment, python.strip(), folder)
    environment.setdefault(b"PYTHONUNBUFFERED", b"1")  # or the live log would lag by 8 KiB
    lines = [line.strip() for line in re.sub(r"\\\r?\n", "", text).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if not lines:
        raise Refusal("cannot submit nothing", "type a command, or several with one on each line", "usage")
    if len(lines) > 1:
        given = given | {"name": given.get("name") or shorten(lines[0], 60) + f" and {len(lines) - 1} more"}
    work = ["--", *_words(lines[0], environment, folder)] if len(lines) == 1 else ["--file=-"]
    this_program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    argv = [*this_program, "submit", f"--chdir={folder}", *_flags(given), *work]
    try:
        result = subprocess.run(argv, input=text.encode(), env=environment, capture_output=True, check=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot submit it: {error}", "put a long command in a script", "usage") from None
    said = result.stderr.decode(errors="replace").replace("submit -, line", "submit line").splitlines()
    said = [line.removeprefix("gpuctl: ") for line in said]
    if result.returncode:
        message, _, hint = "\n".join(said).rpartition("\nhint: ")
        raise Refusal(message or hint or "cannot submit it", hint if message else "")
    return {"job": int(result.stdout), "said": said}


def _own_line() -> list[Message]:
    listing = client.call("ls", {"mine": True, "fold": True, "line": 0, "limit": MAX_SHIFTED + 2, "fresh": False})
    return sorted((job for job in listing["jobs"] if job["place"] and not job["sweep"]), key=lambda job: job["place"])


def move(where: Message, to: str) -> None:
    """Reorder the user's own waiting jobs, by their priorities."""
    job = client.call("show", {**where, "events": False})["job"]
    if job["uid"] != os.geteuid() or not job["place"] or job["sweep"]:
        raise Refusal(f"cannot move job {ref(job)}: it is not in your line", "only your own waiting jobs can be moved")
    line = _own_line()
    priorities = {each["id"]: each["demand"]["priority"] for each in (*line, job)}
    order = [each["id"] for each in line]
    if to == "first":
        wanted = {job["id"]: max(priorities.values()) + 1}
    elif to == "last":
        wanted = {job["id"]: client.call("stats", {})["waiting"].get(job["user"], {}).get("lowest", 0) - 1}
    elif job["id"] not in order[:MAX_SHIFTED]:
        raise Refusal(f"cannot move job {job['id']} by one place so far back", "move it to the front or the end")
    else:
        at = order.index(job["id"]) - (to == "up")
        if not 0 <= at < len(order) - 1:
            return
        # The one that gains passes its neighbour, and those before them must stay ahead of both.
        wanted, floor = {}, priorities[order[at]]
        if at + 2 < len(order) and priorities[order[at + 2]] >= floor:
            wanted[order[at]] = floor = floor + 1
        for id in (order[at + 1], *reversed(order[:at])):
            wanted[id] = floor = max(floor + 1, priorities[id])
    for id, priority in reversed(wanted.items()):
        if priority != priorities[id]:
            client.call("update", {"job": id, "priority": priority, "among_own": True})
