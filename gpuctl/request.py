"""`request` and `release`: GPUs for a script that starts its own commands."""

from __future__ import annotations

import _signal
import os

from gpuctl import client, script, terminal
from gpuctl.options import whole
from gpuctl.units import commas
from gpuctl.waiting import Ticket
from gpuctl.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client import Message
    from gpuctl.options import Values

MAX_HOLDERS = 8
_INTERRUPTS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT)


def request(values: Values) -> None:
    holders = script.holders() if values["pid"] is None else [script.Ancestor(values["pid"])]
    if not holders:
        raise Refusal(
            "cannot tell which process should hold the GPUs: gpuctl's parent is not yours",
            "name a process of your own with --pid, or use `gpuctl run`",
        )
    pids = [holder.pid for holder in holders[-MAX_HOLDERS:]]
    ticket = Ticket("request", values, holders[-1].argv, pids)
    interrupts = {number for number in _INTERRUPTS if _signal.getsignal(number) != _signal.SIG_IGN}

    def take() -> Message:
        """The lease outlives this process, so an interrupt now must give it back before taking effect."""
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, interrupts)
        granted = False
        try:
            grant = ticket.take({})
            granted = grant["granted"]
            return grant
        finally:
            interrupted = _signal.sigpending() & (interrupts - before)
            if interrupted:
                ticket.withdraw()
            if interrupted or not granted:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    grant = ticket.wait(take)
    try:
        os.write(1, commas(grant["gpus"]).encode() + b"\n")
    except OSError as error:
        ticket.withdraw()
        raise Refusal(f"cannot print the GPUs, so they were given back: {error.strerror}", "check the pipe") from None


def release(values: Values, words: list[str]) -> None:
    gpus = [whole(number) for word in words for number in word.replace(",", " ").split()]
    if words and not gpus:
        raise Refusal("cannot release: the list of GPUs is empty", "check the variable that should hold it", "usage")
    above = script.ancestors()
    # A bare `release` in a helper script must not give away the lease of the shell that ran it.
    pids = [process.pid for process in (above if gpus else script.script(above))]
    if not client.call("release", {"job": values["job"], "gpus": gpus, "script": pids})["kept"]:
        terminal.say("released, but gpud cannot write its journal, and forgets this if it restarts")
