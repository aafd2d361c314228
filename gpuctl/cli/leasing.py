"""`request` and `release`: GPUs for a script that starts its own commands."""

from __future__ import annotations

import _signal
import os
import sys
import time

from gpuctl import terminal
from gpuctl.cli import ancestry
from gpuctl.client import connection, linux, options
from gpuctl.client.asking import Ask
from gpuctl.client.waiting import Ticket
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.backend import Backend
    from gpuctl.client.job_request import JobRequest
    from gpuctl.protocol.replies import Grant

MAX_HOLDERS = 8
RETRY_SECONDS = 0.2


def request(wanted: JobRequest) -> None:
    options.refuse_elsewhere("request", wanted.on)
    if sys.stdout is None:
        raise Refusal("cannot print the GPUs: stdout is closed", "read them, as in `GPUS=$(gpuctl request)`")
    holders = ancestry.holders() if wanted.pid is None else [ancestry.Ancestor(wanted.pid)]
    if not holders:
        raise Refusal(
            "cannot tell which process should hold the GPUs: the script has exited, or is not yours",
            "name a process of your own with --pid, or use `gpuctl run`",
        )
    pids = [holder.pid for holder in holders[-MAX_HOLDERS:]]
    wanted.command = holders[-1].argv
    ticket = Ticket(Ask("request", wanted, pids), terminal.StatusLine())
    guard = 0

    def take() -> Grant | None:
        nonlocal guard
        guard = guard or _guard(ticket, pids)
        return ticket.take({})

    grant = ticket.wait(take)
    # End the guard before printing. The other way round, it could give back GPUs that the script has begun to use.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    os.kill(guard, _signal.SIGKILL)
    try:
        os.write(1, commas(grant["visible"]).encode() + b"\n")
    except OSError as error:
        if not ticket.withdraw():
            _guard(ticket, pids)
        raise Refusal(f"cannot print the GPUs, so they were given back: {error.strerror}", "check the pipe") from None
    try:
        os.waitpid(guard, 0)
    except ChildProcessError:
        pass  # the caller ignores SIGCHLD


def _guard(ticket: Ticket, holders: list[int]) -> int:
    """Start a process that gives the job up once this one has gone, however long the daemon is away.

    The lease outlives gpuctl. Without this, an interrupt could leave the script with GPUs it never heard of.
    """
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        lifeline, _ = os.pipe()
        guard = os.fork()
    except OSError as error:
        raise Refusal(f"cannot start a process: {error.strerror}", "see `ulimit -u` and `ulimit -n`") from None
    if guard:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)
        return guard
    try:
        os.setsid()
        ticket.link.close()
        linux.close_all_but({lifeline})
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)
        os.read(lifeline, 1)
        while any(linux.stat(pid)[1] for pid in holders) and not connection.is_gone_for_good(ticket.path):
            try:
                ticket.link = connection.Link(ticket.path)
                if ticket.withdraw():
                    break
                ticket.link.close()
            except Refusal:
                pass
            time.sleep(RETRY_SECONDS)
    finally:
        os._exit(0)


def _index_of(backend: Backend, name: str) -> int:
    """`request` prints UUIDs for MIG slices, and beside a GPU that CUDA does not number."""
    if not name.startswith(("GPU-", "MIG-")):
        return options.whole(name)
    for gpu in backend.ls(limit=0)["gpus"]:
        if gpu["uuid"] == name:
            return gpu["index"]
    raise Refusal(f"cannot release {name[:80]}: there is no such GPU", "give what `gpuctl request` printed")


def release(words: list[str], *, job: int | None = None, on: str | None = None) -> None:
    from gpuctl.client.daemons import LocalBackend  # `request` should not have to load it

    options.refuse_elsewhere("release", on)
    backend = LocalBackend()
    gpus = [_index_of(backend, name) for word in words for name in word.replace(",", " ").split()]
    if words and not gpus:
        raise Refusal("cannot release: the list of GPUs is empty", "check the variable that should hold it", "usage")
    above = ancestry.ancestors()
    # A bare `release` in a helper or a background function must not give away its caller's lease.
    callers = above if gpus else ancestry.direct_caller(above)
    # A shell may exec its last command, and this process is then the holder itself.
    pids = [os.getpid(), *(process.pid for process in callers)]
    # In two steps, so that a `release` which is sent again after a restart cannot mean another lease.
    for lease in backend.held(job, gpus, pids):
        if not backend.release(lease["job"], lease["gpus"])["kept"]:
            terminal.say("released, but gpud cannot write its journal, and forgets this if it restarts")
