"""A kernel's job: an ordinary `run` in a child of the supervisor, whose wait is reported and not printed."""

from __future__ import annotations

import os
import signal
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from gpuctl import terminal
from gpuctl.cli.kernel.line import Line
from gpuctl.client import linux
from gpuctl.client.daemons import LocalBackend, if_too_old_for_demand
from gpuctl.client.job_request import JobRequest
from gpuctl.client.waiting import Ticket
from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from gpuctl.runner import front

if TYPE_CHECKING:
    from gpuctl.protocol.replies import Grant, Message

NO_SUSPEND = "--no-suspend"


def why_never_suspended(request: JobRequest) -> str | None:
    least, most = request.gpu_range
    if request.share:
        return "it shares its GPU"
    return None if (most or least) == 1 else "only a job for exactly one GPU can be"


def why_not_suspended_here(backend: LocalBackend) -> str | None:
    try:
        rules = backend.limits(None)["suspend"]
    except Refusal as refusal:
        if refusal.code != "protocol":
            raise
        rules = None
    return rules["problem"] if rules else "this machine's gpud is too old for that"


class _Waiter(front.Waiter):
    live = False

    def __init__(self, supervisor: Line) -> None:
        super().__init__()
        self._supervisor = supervisor

    def show(self, text: str, clock: str = "") -> None:
        if self.is_news(text):
            self._supervisor.send("waiting", text=mentions.plain(text))
        super().show(text, clock)  # for the server's log

    def warn(self, text: str) -> None:
        self._supervisor.send("note", text=f"warning: {mentions.plain(text)}")
        super().warn(text)

    def take(self, ticket: Ticket, fields: Message) -> Grant | None:
        grant = ticket.take(fields)
        if grant:
            self._supervisor.send("granted", job=ticket.job, gpus=grant["gpus"])
        return grant


def start(request: JobRequest, suspend_if_possible: bool, to_relay: Line) -> tuple[int, Line]:
    """The pid of the `run`, which leads a process group, and the line on which it reports."""
    ours, theirs = Line.pair()
    supervisor = os.getpid()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        ours.close()
        to_relay.close()
        _run(request, suspend_if_possible, supervisor, theirs)
    except Refusal as refusal:
        refusal = if_too_old_for_demand(refusal, None)
        terminal.complain(refusal)
        theirs.send("refused", text=refusal.message, hint=refusal.hint)
    except BaseException:
        traceback.print_exc()
    os._exit(125)


def _run(request: JobRequest, suspend_if_possible: bool, supervisor: int, line: Line) -> NoReturn:
    os.setsid()  # an interrupt that is sent to the supervisor's group must not give up the place in the queue
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)  # the daemon ends a job whose `run` is killed
    if os.getppid() != supervisor:
        os._exit(125)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if suspend_if_possible and not request.suspendable and not why_never_suspended(request):
        # No --idle goes with it: that would end a kernel which turns out not to be suspendable.
        with suppress(Refusal):  # the `run` meets the same trouble, and reports it
            request.suspendable = why_not_suspended_here(LocalBackend()) is None
    front.run("run", request, _Waiter(line))
