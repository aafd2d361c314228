"""The keeper of a `run` or a `shell`. keeper_base.py describes how every keeper works.

This one also serves the gpuctl process that forked it, the *front*, over two pipes. On `orders` the front sends the
grant, and then each signal that it gets, which the keeper passes on to the command. On `answers` the keeper sends the
status with which the front is to exit. If `orders` closes early, gpuctl has been killed, and the daemon ends the job.
"""

from __future__ import annotations

import _signal
import os
import sys
import time

from gpuctl.client import linux
from gpuctl.protocol import wire
from gpuctl.runner.keeper_base import SETTLE_SECONDS, KeeperBase, Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client.connection import Link

SILENCE_SECONDS = 1.0  # how long gpuctl's return waits for a daemon that does not answer
HEAD_START = 0.02  # housekeeping waits this long, so that it does not slow the command's start
LOOK_SECONDS = 0.25  # between looks for a child that waits for the terminal
_FOR_TERMINAL = (_signal.SIGTTIN, _signal.SIGTTOU)
_FROM_TERMINAL = (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU)


class Keeper(KeeperBase):
    def __init__(self, kind: str, front: int, child: int, orders: int, answers: int) -> None:
        # All signals but SIGCHLD stay blocked. One that is pending shows that the whole group was sent it.
        super().__init__(kind, child)
        self._front, self._orders, self._answers = front, orders, answers
        self._buffer = bytearray()
        self._control = JobControl(front, child)
        self._front_waits = True
        self._impatient = False  # the user has interrupted gpuctl after the command ended
        self._interrupted_by: int | None = None  # the signal with which they did so while its containers ran
        self._tidy_at: float | None = None

    def keep(self, gate: int, link: Link) -> NoReturn:
        while (start := wire.take(self._buffer, wire.MAX_REQUEST)) is None:
            if not self._read_orders():
                os.kill(self._child, _signal.SIGKILL)
                os.waitpid(self._child, 0)
                os._exit(0)
        while _signal.sigtimedwait(_signal.valid_signals() - {_signal.SIGCHLD}, 0):
            pass  # what came during the wait says nothing about later signals
        reporter = Reporter(link.path, start["job"], start["key"], link if start["same_link"] else None)
        self._open_gate(gate, start["variables"], start["job"], reporter)
        if not start["same_link"]:
            link.close()

        self._own_fds = {self._orders, self._answers, self._wakeup, self._waker}
        self._tidy_at = time.monotonic() + HEAD_START
        while True:
            self._step()
            if self._empty and self._reporter.finished:
                self._release_front(wake=False)
                os._exit(0)
            if self._tidy_at is not None and self._tidy_at <= time.monotonic():
                self._tidy()
            self._rest()

    def _tidy(self) -> None:
        """Close the caller's descriptors, and take a name of its own."""
        self._tidy_at = None
        needed = set(self._own_fds)
        if self._reporter.link:
            needed.add(self._reporter.link.fileno())
        if sys.stderr:
            needed.add(2)
        linux.close_all_but(needed)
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
        self._report()
        if self._settled and not (self._empty and reporter.finished) and self._front_may_go():
            self._release_front(wake=True)

    @property
    def _lingers(self) -> bool:
        """Whether gpuctl is waiting for containers that have outlived the command."""
        standing = self._reporter.standing
        return self._kind == "run" and standing.get("lingering", False) and standing["state"] == "running"

    def _front_may_go(self) -> bool:
        """Whether gpuctl should return although the job has not quite ended."""
        reporter = self._reporter
        if reporter.finished or self._impatient:
            return True
        if self._lingers:
            return False
        if reporter.failing:
            return True
        if reporter.heard:
            return self._kind == "shell" and reporter.standing.get("state") == "running"
        return time.monotonic() >= self._exited_at + SETTLE_SECONDS + SILENCE_SECONDS

    def _rest(self) -> None:
        dues = [self._tidy_at, self._control.due]
        if self._settled and self._front_waits and not (self._reporter.heard or self._lingers):
            dues.append(self._exited_at + SETTLE_SECONDS + SILENCE_SECONDS)
        ready = self._sleep([self._orders] if self._front_waits else [], dues)
        if self._orders in ready and not self._read_orders():
            self._front_waits = False
            if self._status is None or self._lingers:
                self._reporter.update(abandoned=True)

    def _read_orders(self) -> bool:
        """False if gpuctl has closed the pipe."""
        data = os.read(self._orders, 1 << 16)
        self._buffer += data
        return bool(data)

    def _pass_on(self, number: int, sender: int) -> None:
        """Give the command a signal that gpuctl got, unless the command got it too."""
        witnessed = _signal.sigtimedwait({number}, 0)
        if self._status is not None:
            self._on_signal_after_exit(number)
            return
        self._control.front_got(number)
        from_keyboard = not sender and number in _FROM_TERMINAL
        to_group = from_keyboard or (witnessed is not None and witnessed.si_pid == sender)
        try:
            group = os.getpgid(self._child)
            if not to_group or (sender and self._was_missed_by(sender)):
                os.kill(self._child, number)
            elif group != os.getpgrp():
                os.killpg(group, number)  # it has moved to a group of its own, as `timeout` and shells do
        except (ProcessLookupError, PermissionError):
            pass

    def _on_signal_after_exit(self, number: int) -> None:
        if number not in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT):
            return
        # Containers in the background outlast a terminal that is closed, as they do without gpuctl.
        if not self._lingers or number == _signal.SIGHUP:
            self._impatient = True
        elif _signal.getsignal(number) != _signal.SIG_IGN:
            self._impatient = self._interrupted_by is not None or self._reporter.failing
            self._interrupted_by = number
            self._reporter.update(interrupted=True)

    def _was_missed_by(self, sender: int) -> bool:
        """Whether systemd sent the signal to the keeper's cgroup, which the command is not in."""
        apart = linux.read(f"/proc/{self._child}/cgroup") != linux.read("/proc/self/cgroup")
        return apart and linux.stat(sender)[0] == b"systemd"

    def _on_change(self, status: int) -> None:
        if os.WIFSTOPPED(status):
            self._control.stopped(os.WSTOPSIG(status))
        elif os.WIFCONTINUED(status):
            self._control.continued()
        else:
            self._control.exited()

    def _status_of_front(self) -> int:
        assert self._status is not None
        standing = self._reporter.standing
        if standing.get("outcome") == "timeout":
            return wire.TIME_LIMIT_STATUS
        if self._interrupted_by:
            return -self._interrupted_by
        if standing.get("lingering") and not self._status and standing["outcome"] not in (None, "done"):
            return 128 + _signal.SIGTERM if standing["outcome"] == "cancelled" else 1
        return self._status

    def _release_front(self, *, wake: bool) -> None:
        """Tell gpuctl how to end. If the keeper stays, it lets go of the caller's stderr."""
        if self._front_waits:
            self._front_waits = False
            try:
                os.write(self._answers, self._status_of_front().to_bytes(4, "big", signed=True))
                if wake:
                    self._wake_front()
            except OSError:
                pass
        if wake and sys.stderr:
            os.close(2)
            sys.stderr = None
            self._unsaid.clear()


class JobControl:
    """Makes gpuctl stop and go on when its command does, and lets the command have the terminal.

    A shell makes each job the leader of a process group, so a command that asks for a group of its own, as
    `timeout` does, stays where it is. Below gpuctl it really moves, away from the terminal. It is given the
    terminal only when it reaches for it, since a pager in the same pipeline may want it too.
    """

    def __init__(self, front: int, command: int) -> None:
        self._front, self._command, self._group = front, command, os.getpgrp()
        self._mirrored = False
        self._stopped_by = 0
        self._had_terminal = False  # the command, when it stopped
        self._lent = False
        # When to look next. It is only for a job that a shell started by itself.
        self.due = time.monotonic() + LOOK_SECONDS if self._group == front else None

    def look(self) -> None:
        """Lend the terminal if a child of the command has stopped to wait for it. No signal tells of that."""
        if self.due is None or time.monotonic() < self.due:
            return
        foreground = _foreground()
        self.due = None if foreground is None else time.monotonic() + LOOK_SECONDS
        if foreground == self._group and self._has_moved():
            for child in linux.read(f"/proc/{self._command}/task/{self._command}/children").split():
                _, fields = linux.stat(int(child))
                if fields and fields[3] == b"T" and int(fields[52]) in (0, *_FOR_TERMINAL):
                    self._lend()

    def stopped(self, number: int) -> None:
        foreground = _foreground()
        if number in _FOR_TERMINAL and foreground == self._group == self._front and self._has_moved():
            self._lend()
        elif os.getppid() == self._front:
            self._mirrored, self._stopped_by, self._had_terminal = True, number, foreground == self._command
            # With the terminal lent, Ctrl-Z has missed the rest of the pipeline.
            _send(-self._group if self._lent and number == _signal.SIGTSTP else self._front, number)

    def front_got(self, number: int) -> None:
        """gpuctl has been sent this signal, and the command is about to be."""
        if number == self._stopped_by and os.getppid() == self._front:
            _send(self._front, number)  # the keeper's may have merged with it, as two pending signals do
        elif number == _signal.SIGCONT:
            if self._had_terminal and _foreground() == self._group:
                _foreground(self._command)
            self._stopped_by, self._had_terminal = 0, False

    def continued(self) -> None:
        self._stopped_by = 0
        if self._mirrored and os.getppid() == self._front:
            _send(self._front, _signal.SIGCONT)

    def exited(self) -> None:
        self.due = None
        self.continued()
        if self._lent and _foreground() == self._command:
            _foreground(self._group)

    def _has_moved(self) -> bool:
        return os.getpgid(self._command) == self._command and os.getsid(self._command) == os.getsid(0)

    def _lend(self) -> None:
        self._lent = True
        _foreground(self._command)
        _send(-self._command, _signal.SIGCONT)


def _send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:
        pass


def _foreground(new: int | None = None) -> int | None:
    """The process group that has the terminal, after giving it to `new`. None if there is no terminal."""
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
        try:
            if new is not None:
                os.tcsetpgrp(terminal, new)
            return os.tcgetpgrp(terminal)
        finally:
            os.close(terminal)
    except OSError:
        return None
