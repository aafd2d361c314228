"""The keeper: the command's parent, and the process by which the daemon knows that the job is alive."""

from __future__ import annotations

import _signal
import os
import select
import sys
import time

from gpuctl import smallpack, terminal, wire
from gpuctl.runner import linux
from gpuctl.runner.jobcontrol import JobControl
from gpuctl.runner.reporter import Reporter
from gpuctl.units import count, readable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client import Link

# Helpers such as the `tee` in `cmd > >(tee log)` finish just after the command, and should be left to.
SETTLE_SECONDS = 0.25
SILENCE_SECONDS = 1.0  # how long gpuctl's return waits for a daemon that does not answer
TIME_LIMIT_STATUS = 124
HEAD_START = 0.02  # housekeeping waits this long, so that it does not slow the command's start
_FROM_TERMINAL = (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU)


class Keeper:
    def __init__(self, kind: str, front: int, child: int, orders: int, answers: int) -> None:
        self._kind, self._front, self._child = kind, front, child
        self._orders, self._answers = orders, answers
        self._buffer = bytearray()
        self._control = JobControl(front, child)
        self._unsaid: list[str] = []
        self._front_waits = True
        self._status: int | None = None
        self._exited_at = 0.0
        self._empty = False
        self._settled = False
        self._said_why = False
        self._impatient = False
        self._tidy_at: float | None = None

    def keep(self, gate: int, link: Link) -> NoReturn:
        wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        # Every other signal stays blocked. One that is pending shows that the whole group was sent it.
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGCHLD})

        while (start := wire.take(self._buffer, wire.MAX_REQUEST)) is None:
            if not self._read_orders():
                os.kill(self._child, _signal.SIGKILL)
                os.waitpid(self._child, 0)
                os._exit(0)
        while _signal.sigtimedwait(_signal.valid_signals() - {_signal.SIGCHLD}, 0):
            pass  # what came during the wait says nothing about later signals
        try:
            os.write(gate, smallpack.packb(start["variables"]))
        except BrokenPipeError:
            pass  # it was killed at the gate, which its status will show
        os.close(gate)
        if not start["same_link"]:
            link.close()
        self._job = start["job"]
        self._reporter = Reporter(link.path, self._job, start["key"], link if start["same_link"] else None)

        self._own_fds = {self._orders, self._answers, wakeup, waker}
        self._tidy_at = time.monotonic() + HEAD_START
        while True:
            self._step()
            if self._empty and self._reporter.finished:
                self._release_front(wake=False)
                os._exit(0)
            if self._tidy_at is not None and self._tidy_at <= time.monotonic():
                self._tidy()
            self._sleep(wakeup)

    def _tidy(self) -> None:
        self._tidy_at = None
        link = self._reporter.link
        linux.close_all_but(self._own_fds | ({link.fileno()} if link else set()) | ({2} if sys.stderr else set()))
        # `pkill gpuctl` must not reach the keeper too, or it would look like a signal to the whole group.
        linux.rename(b"gpu-keeper job %d" % self._job)
        self._wake_front()  # to tidy too

    def _wake_front(self) -> None:
        try:
            if os.getppid() == self._front:
                os.kill(self._front, _signal.SIGCHLD)
        except ProcessLookupError:
            pass

    def _step(self) -> None:
        reporter = self._reporter
        while (order := wire.take(self._buffer, wire.MAX_REQUEST)) is not None:
            self._pass_on(order["signal"], order["sender"])
        self._reap()
        self._control.look()
        status = self._status
        if status is not None and not self._settled:
            self._settled = self._empty or status < 0 or time.monotonic() >= self._exited_at + SETTLE_SECONDS
            if self._settled and not self._empty and not reporter.standing.get("outcome"):
                self._name_leftovers()
        if status is not None and self._settled:
            reporter.update(**{"exit_code" if status >= 0 else "signal": abs(status)}, empty=self._empty)
        reporter.work()
        self._relay()
        if self._settled and not (self._empty and reporter.finished) and self._front_may_go():
            self._release_front(wake=True)

    def _front_may_go(self) -> bool:
        """Whether gpuctl should return although the job has not quite ended."""
        reporter = self._reporter
        if reporter.failing or reporter.finished or self._impatient:
            return True
        if reporter.heard:
            return self._kind == "shell" and reporter.standing.get("state") == "running"
        return time.monotonic() >= self._exited_at + SETTLE_SECONDS + SILENCE_SECONDS

    def _sleep(self, wakeup: int) -> None:
        reporter, now = self._reporter, time.monotonic()
        poll = select.poll()
        for fd in (wakeup, self._orders if self._front_waits else None, reporter.link):
            if fd is not None:
                poll.register(fd, select.POLLIN)
        if self._unsaid:
            poll.register(2, select.POLLOUT)
        dues = (self._tidy_at, self._control.due, None if reporter.finished else reporter.due)
        times = [due for due in dues if due is not None]
        if self._status is not None and not self._settled:
            times.append(self._exited_at + SETTLE_SECONDS)
        elif self._status is not None and self._front_waits and not reporter.heard:
            times.append(self._exited_at + SETTLE_SECONDS + SILENCE_SECONDS)
        for fd, _ in poll.poll(max(0, min(times) - now) * 1000 if times else None):
            if fd == wakeup:
                os.read(wakeup, 4096)
            elif fd == self._orders and not self._read_orders():
                self._front_waits = False
                if self._status is None:
                    reporter.update(abandoned=True)

    def _read_orders(self) -> bool:
        data = os.read(self._orders, 1 << 16)
        self._buffer += data
        return bool(data)

    def _pass_on(self, number: int, sender: int) -> None:
        """Give the command a signal that gpuctl got, unless the command got it too."""
        witnessed = _signal.sigtimedwait({number}, 0)
        if self._status is not None:
            self._impatient |= number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT)
            return
        self._control.front_got(number)
        from_keyboard = not sender and number in _FROM_TERMINAL
        to_group = from_keyboard or (witnessed is not None and witnessed.si_pid == sender)
        try:
            group = os.getpgid(self._child)
            if not to_group:
                os.kill(self._child, number)
            elif group != os.getpgrp():
                os.killpg(group, number)  # it has moved to a group of its own, as `timeout` and shells do
        except (ProcessLookupError, PermissionError):
            pass

    def _reap(self) -> None:
        try:
            while (result := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = result
                if pid != self._child or self._status is not None:
                    continue
                if os.WIFSTOPPED(status):
                    self._control.stopped(os.WSTOPSIG(status))
                elif os.WIFCONTINUED(status):
                    self._control.continued()
                else:
                    self._status, self._exited_at = os.waitstatus_to_exitcode(status), time.monotonic()
                    self._control.exited()
        except ChildProcessError:
            self._empty = True

    def _name_leftovers(self) -> None:
        if not (left := linux.descendants()):
            return
        names = ", ".join(f"{readable(name)} (pid {pid})" for pid, name in left[:8]) + ", ..." * (len(left) > 8)
        if self._kind == "shell":
            self._unsaid.append(f"job {self._job} keeps its GPUs until its background processes end: {names}")
            self._unsaid.append(f"to end them now, run `gpuctl cancel {self._job}`")
        else:
            self._unsaid.append(f"ending {count(len(left), 'process')} that the command left behind: {names}")

    def _relay(self) -> None:
        reporter = self._reporter
        self._unsaid += reporter.messages
        reporter.messages.clear()
        if reporter.standing.get("outcome") in ("cancelled", "timeout") and not self._said_why:
            self._said_why = True
            self._unsaid.append(f"ending job {self._job}: {reporter.standing['reason']}")
        # A full pipe, or Ctrl-S, must not keep the daemon from hearing that the job has ended.
        while self._unsaid and (reporter.finished or not sys.stderr or select.select([], [2], [], 0)[1]):
            terminal.say(self._unsaid.pop(0))

    def _release_front(self, *, wake: bool) -> None:
        """Tell gpuctl how to end. If the keeper stays, it lets go of the caller's stderr and folder."""
        if self._front_waits:
            self._front_waits = False
            assert self._status is not None
            status = TIME_LIMIT_STATUS if self._reporter.standing.get("outcome") == "timeout" else self._status
            try:
                os.write(self._answers, status.to_bytes(4, "big", signed=True))
                if wake:
                    self._wake_front()
            except OSError:
                pass
        if wake and sys.stderr:
            os.close(2)
            sys.stderr = None
            self._unsaid.clear()
