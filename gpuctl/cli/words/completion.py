"""Tab on a job's id or a GPU type. All else is left to typer.

The shell runs typer's script, which runs gpuctl with the line in some variables. These two are answered here because
loading typer takes ten times as long, and fish asks twice. Whatever goes wrong, nothing is said.
"""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuctl import terminal
from gpuctl.cli.words import scanning
from gpuctl.client import linux
from gpuctl.client.daemons import LocalBackend
from gpuctl.protocol.units import printable, shorten
from gpuctl.protocol.wire import Refusal
from gpuctl.views import text

if TYPE_CHECKING:
    from gpuctl.protocol.replies import Job

REPLY_SECONDS, MOST_SECONDS = 1.5, 3.0  # for a daemon that hangs; a listing may wait one second for a forecast
MOST_WAITING, MOST_ENDED = 100, 20

Choices = dict[str, str]  # each word, and what it stands for


def _is_live(job: Job) -> bool:
    return job["ended"] is None


def _has_log(job: Job) -> bool:
    return job["kind"] == "submit"


def _runs(job: Job) -> bool:
    return job["state"] == "running" and not job["tasks"]


_SUITS: dict[str, Callable[[Job], bool]] = {
    "show": lambda job: True,
    "wait": _is_live,
    "logs": _has_log,
    "attach": lambda job: _has_log(job) and _is_live(job),
    "exec": _runs,
    "cancel": _is_live,
    "update": _is_live,
    "suspend": lambda job: _runs(job) and not job["suspension"],
    "resume": lambda job: _runs(job) and bool(job["suspension"]),
    "retry": lambda job: _has_log(job) and not _is_live(job),
    "history": lambda job: bool(job["tasks"]),
}
_TAKE_ENDED = ("show", "logs", "retry", "history")
_TAKE_SEVERAL = ("wait", "cancel", "suspend", "resume")
_FOR_ANYONES, _FOR_ADMINS = ("show", "wait", "history"), ("cancel", "update", "suspend", "resume")


def answer() -> None:
    """Returns if typer has to answer."""
    shell = os.environ["_GPUCTL_COMPLETE"].removeprefix("complete_")
    if shell not in ("bash", "zsh", "fish"):
        return
    words, kept, typed = _read_line(shell)
    earlier_items, comma, begun = typed.rpartition(",")
    find = _what_goes_there(words, begun)
    if find is None:
        return
    signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, MOST_SECONDS)
    choices = {}
    with suppress(Refusal):
        given = [*earlier_items.split(","), *scanning.scan(*scanning.split_verb(words)).operands]
        found = find(LocalBackend(patience=0, timeout=REPLY_SECONDS))
        before = kept + earlier_items + comma
        choices = {
            before + word: about for word, about in found.items() if word.startswith(begun) and word not in given
        }
    with suppress(Refusal):
        terminal.emit(_for_shell(shell, choices))
    os._exit(0)


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:  # a quote is still open
        return line.split()


def _read_line(shell: str) -> tuple[list[str], str, str]:
    """The words before the cursor's, the `--type=` of that one if the shell will replace it too, and the rest of it."""
    if shell == "bash":
        words = os.environ.get("COMP_WORDS", "").split("\n")
        at = os.environ.get("COMP_CWORD", "")
        *before, typed = [*words, ""][: int(at) + 1] if at.isdecimal() else [""]
        # bash makes a word of the sign in --type=a100.
        return [word for word in before[1:] if word != "="], "", "" if typed == "=" else typed
    line = os.environ.get("_TYPER_COMPLETE_ARGS", "")
    *before, typed = _split(line) + ([""] if line.endswith(" ") or not line else [])
    if typed.startswith("--") and "=" in typed:
        flag, _, value = typed.partition("=")
        return [*before[1:], flag], flag + "=", value
    return before[1:], "", typed


def _what_goes_there(words: list[str], begun: str) -> Callable[[LocalBackend], Choices] | None:
    if not words or begun.startswith("-"):
        return None
    verb, rest = scanning.split_verb(words)
    line = scanning.scan(verb, rest)
    if line.has_command:
        return None
    if any(flag == "--on" for flag, _ in line.options) or ":" in rest[-1:]:
        return None  # this machine's would be wrong, and Tab must not wait for ssh
    if line.awaits_value == "--type":
        return lambda backend: _types(backend, begun)
    if line.awaits_value in ("--after", "--after-any"):
        return lambda backend: _jobs(backend, "wait")
    if line.awaits_value is None and verb in _SUITS and (verb in _TAKE_SEVERAL or not line.operands):
        return lambda backend: _jobs(backend, verb)
    return None


def _jobs(backend: LocalBackend, verb: str) -> Choices:
    """The caller's own, newest first, then `last`, then other people's if the verb can act on those."""
    own = backend.ls(mine=True, limit=MOST_WAITING, skip=0, fresh=False)["jobs"]
    if verb in _TAKE_ENDED:
        own += backend.history(user=linux.user_name(), limit=MOST_ENDED)["jobs"]
    choices = _suitable(own, verb)
    if choices:
        choices["last"] = "your newest job"
    if verb in _FOR_ANYONES or (verb in _FOR_ADMINS and _is_admin(backend)):
        everyones = backend.ls(limit=MOST_WAITING, skip=0, fresh=False)["jobs"]
        choices |= _suitable([job for job in everyones if job["uid"] != os.geteuid()], verb)
    return choices


def _is_admin(backend: LocalBackend) -> bool:
    try:
        return backend.limits(None)["is_admin"]
    except Refusal:
        return False  # a daemon that is too old to say


def _suitable(jobs: list[Job], verb: str) -> Choices:
    choices = {}
    for job in sorted(filter(_SUITS[verb], jobs), key=lambda job: job["id"], reverse=True):
        owner = "" if job["uid"] == os.geteuid() else f"{job['user']}, "
        choices[text.ref(job)] = f"{owner}{text.state(job, with_progress=False)}: {text.title(job)}"
    return choices


def _types(backend: LocalBackend, begun: str) -> Choices:
    """A word for each model or MIG profile, such as a100 or 1g.10gb. --type takes any case, so the typed one stays."""
    names: dict[str, dict[str, None]] = {}
    for gpu in backend.ls(limit=0, fresh=False)["gpus"]:
        parts = re.findall(r"[\w.+]+", gpu["name"].rpartition("MIG ")[2].lower(), re.ASCII)
        word = next((part for part in parts if re.search(r"\d", part)), parts[-1] if parts else "")
        if word and word.startswith(begun.lower()):
            word = word.upper() if begun.isupper() else word
            names.setdefault(begun + word[len(begun) :], {})[gpu["name"]] = None
    return {word: ", ".join(models) for word, models in names.items()}


def _for_shell(shell: str, choices: Choices) -> str:
    """In the form that typer's script for that shell reads."""
    if shell == "bash":
        return "".join(f"{word}\n" for word in choices)
    described = {word: shorten(printable(" ".join(about.split())), 60) for word, about in choices.items()}
    if shell == "fish":
        return "".join(f"{word}\t{about}\n" for word, about in described.items())
    # zsh evaluates this, and a job's name is anyone's text. -V keeps the order.
    entries = shlex.join(f"{word}:{about}" for word, about in described.items())
    return f"local -a choices; choices=({entries}); _describe -V choice choices\n"
