"""How `gpuctl shell` shows that it holds GPUs: a line at its start and its end, and a mark in the prompt.

Most rc files set the prompt, so a variable would not last. Each shell is given a file from prompts/ instead, which
lets the user's own files run as they always do, and adds the mark afterwards.
"""

from __future__ import annotations

import os

from gpuctl import terminal
from gpuctl.client import connection
from gpuctl.protocol import mentions
from gpuctl.protocol.units import commas, format_time
from gpuctl.protocol.wire import Refusal

REPLY_SECONDS = 1.0
_PROMPTS = os.path.join(os.path.dirname(os.path.abspath(os.fsencode(__file__))), b"prompts")


def with_marked_prompt(argv: list[bytes], environment: dict[bytes, bytes]) -> tuple[list[bytes], dict[bytes, bytes]]:
    """Any other shell is left as it is, and so is one that will show no prompt."""
    if environment.get(b"GPUD_NO_PROMPT") or not (os.isatty(0) and os.isatty(2)):
        return argv, environment
    name = os.path.basename(argv[0])
    if name == b"bash":
        return [*argv, b"--rcfile", _PROMPTS + b"/bashrc"], environment
    if name == b"zsh":
        own = {b"GPUD_OWN_ZDOTDIR": environment[b"ZDOTDIR"]} if b"ZDOTDIR" in environment else {}
        return argv, environment | own | {b"ZDOTDIR": _PROMPTS + b"/zsh"}
    if name == b"fish":
        quoted = _PROMPTS.replace(b"\\", b"\\\\").replace(b"'", b"\\'")
        return [*argv, b"--init-command", b"source '%s/mark.fish'" % quoted], environment
    return argv, environment


def _named(gpus: list[int]) -> str:
    if not gpus:
        return "no GPU"
    return f"GPU {gpus[0]}" if len(gpus) == 1 else f"GPUs {commas(gpus)}"


def say_start(job: int, gpus: list[int], limit: float | None) -> None:
    how_long = f", for at most {format_time(limit)}" if limit else ""
    terminal.say(f"this shell is job {mentions.job(job)}, and holds {_named(gpus)} until you exit{how_long}")


def say_end(job: int, gpus: list[int]) -> None:
    """Background processes may keep the job going, and only the daemon knows."""
    try:
        has_ended = connection.call("show", {"job": job, "events": False}, 0, REPLY_SECONDS)["job"]["ended"]
    except Refusal:
        has_ended = False
    if has_ended:
        terminal.say(f"job {mentions.job(job)} has ended" + (f", and has given back {_named(gpus)}" if gpus else ""))
    else:
        terminal.say(f"the shell of job {mentions.job(job)} has ended")
