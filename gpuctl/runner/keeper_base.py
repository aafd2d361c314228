"""The keeper: the process that looks after one job, from its start until its last process has gone.

How it works:

1. It forks the command's process, which waits at a gate (a pipe) until the daemon has written the start to disk.
   The keeper then sends the job's variables through the gate, and the command is executed.
2. It is a subreaper, so every process that the command leaves behind becomes its child. When it has no child left,
   the job is *empty*, and the GPUs can be given to another job.
3. It reports the exit status, and the emptiness, through a `Reporter`. That repeats the report over new connections
   until a daemon says that it is on disk, so a restart or an upgrade of the daemon loses nothing.
4. It exits when the job is empty and the report is on disk. The daemon watches the keeper's process: if that dies
   sooner, the daemon ends the job.

Until the job has ended, it blocks only in one `poll`. It imports nothing once the job has begun, since an upgrade may
replace the files. This module has what all keepers share. run_keeper.py adds signals and the terminal for a `run`, and
detached.py adds the log and the receipt for a submitted job.
"""

from __future__ import annotations

import _signal
import os
import resource  # noqa: F401 (wait4 would import it later, when an upgrade may have removed it)
import select
import sys
import time

from gpuctl import terminal
from gpuctl.client import connection, linux
from gpuctl.client.connection import Away, Link
from gpuctl.protocol import mentions, smallpack
from gpuctl.protocol.units import count, readable
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from gpuctl.protocol.replies import Message

# Helpers such as the `tee` in `cmd > >(tee log)` finish just after the command, so they are given this long.
SETTLE_SECONDS = 0.25
FIRST_RETRY, LAST_RETRY = 0.02, 1.0
# While gpud cannot start, each attempt has systemd try it again, and fill its log.
DOWN_RETRY, DOWN_RETRY_WITH_NEWS = 60.0, 3.0
_PODMAN_PAUSE = (b"catatonit", b"podman pause")  # it keeps podman's user namespace, and never ends by itself
KEEP_STATUS_SECONDS = 7 * 86400  # after that, gpud has presumably been removed


class KeeperBase:
    """The caller must have blocked every signal. SIGCHLD and `signals` are unblocked, and wake the keeper."""

    def __init__(self, kind: str, child: int, *signals: int) -> None:
        self._kind, self._child = kind, child
        self._unsaid: list[str] = []  # messages that wait for stderr to have room
        self._status: int | None = None  # the exit status, or minus the signal
        self._exited_at = 0.0
        self._peak_ram = 0
        self._empty = False
        self._emptied_at: float | None = None
        self._settled = False  # the command has ended, and its helpers have had their time
        self._said_why = False
        self._leftovers: list[str] = []  # messages that hold only if the job does not go on for its containers
        self._wakeup, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (_signal.SIGCHLD, *signals):
            _signal.signal(number, self._on_signal)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGCHLD, *signals})

    def _on_signal(self, number: int, frame: object) -> None:
        """Waking up is all that is needed."""

    def _on_change(self, status: int) -> None:
        """The command has stopped, gone on or ended."""

    def _open_gate(self, gate: int, variables: dict[bytes, bytes], job: int, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        try:
            os.write(gate, smallpack.packb(variables))
        except BrokenPipeError:
            pass  # it was killed at the gate, which its status will show
        os.close(gate)

    def _reap(self) -> None:
        try:
            while (result := os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status, usage = result
                self._peak_ram = max(self._peak_ram, usage.ru_maxrss << 10)
                if pid == self._child and self._status is None:
                    if not (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                        self._status, self._exited_at = os.waitstatus_to_exitcode(status), time.monotonic()
                    self._on_change(status)
            if self._status is not None:
                _end_lone_pause_process()
        except ChildProcessError:
            self._empty, self._emptied_at = True, self._emptied_at or time.time()

    def _report(self) -> None:
        reporter, status = self._reporter, self._status
        if status is not None and not self._settled:
            self._settled = self._empty or status < 0 or time.monotonic() >= self._exited_at + SETTLE_SECONDS
            if self._settled and not self._empty and not reporter.standing.get("outcome"):
                self._name_leftovers()
        if status is not None and self._settled:
            facts = {"exit_code" if status >= 0 else "signal": abs(status), "peak_ram": self._peak_ram}
            reporter.update(**facts, empty=self._empty, emptied_at=self._emptied_at)
        reporter.work()
        self._say_messages()

    def _sleep(self, fds: Iterable[int], dues: Iterable[float | None]) -> list[int]:
        """Sleep until something happens, or one of the times has come. Returns the descriptors that are ready."""
        reporter, poll = self._reporter, select.poll()
        for fd in (self._wakeup, *fds):
            poll.register(fd, select.POLLIN)
        if reporter.link:
            poll.register(reporter.link.fileno(), select.POLLIN)
        if self._unsaid:
            poll.register(2, select.POLLOUT)
        times = [due for due in dues if due is not None]
        if self._status is not None and not self._settled:
            times.append(self._exited_at + SETTLE_SECONDS)
        if reporter.due is not None and not reporter.finished:
            times.append(reporter.due)
        milliseconds = max(0, min(times) - time.monotonic()) * 1000 if times else None
        ready = [fd for fd, _ in poll.poll(milliseconds)]
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        return ready

    def _name_leftovers(self) -> None:
        left = [(pid, name) for pid, name in linux.descendants() if name not in _PODMAN_PAUSE]
        if not left or (self._kind != "shell" and any(name == b"conmon" for _, name in left)):
            return  # podman's containers still run, or are being removed
        names = ", ".join(f"{readable(name)} (pid {pid})" for pid, name in left[:8])
        if len(left) > 8:
            names += ", ..."
        if self._kind == "shell":
            job = mentions.job(self._job)
            self._unsaid.append(f"job {job} keeps its GPUs until its background processes end: {names}")
            self._unsaid.append(f"to end them now, run `gpuctl cancel {job}`")
        else:
            self._leftovers.append(f"ending {count(len(left), 'process')} that the command left behind: {names}")

    def _say_messages(self) -> None:
        reporter = self._reporter
        if reporter.standing.get("outcome") or (reporter.failing and not reporter.standing.get("lingering")):
            self._unsaid += self._leftovers
            self._leftovers.clear()
        self._unsaid += reporter.messages
        reporter.messages.clear()
        if reporter.standing.get("outcome") in ("cancelled", "timeout") and not self._said_why:
            self._said_why = True
            self._unsaid.append(f"ending job {mentions.job(self._job)}: {reporter.standing['reason']}")
        # A full pipe, or Ctrl-S, must not keep the daemon from hearing that the job has ended.
        while self._unsaid and (reporter.finished or not sys.stderr or select.select([], [2], [], 0)[1]):
            terminal.say(self._unsaid.pop(0))


def _end_lone_pause_process() -> None:
    """It would keep the job from ever being empty. The next podman starts another."""
    children = linux.read(f"/proc/self/task/{os.getpid()}/children").split()
    if len(children) == 1 and linux.stat(int(children[0]))[0] in _PODMAN_PAUSE:
        try:
            os.kill(int(children[0]), _signal.SIGKILL)
        except OSError:
            pass  # it is another user's, and the daemon ends it


class Reporter:
    """The keeper's connection to the daemon. It never blocks, and repeats a report until the daemon has answered it."""

    def __init__(self, path: str, job: int, key: str, link: Link | None) -> None:
        """`link` is the connection on which the job was granted, if the daemon's notices still come on it."""
        self._path = path
        self._report: Message = {"job": job, "key": key}
        self._changed_at = time.monotonic()
        self._unanswered = 0
        self._backoff = FIRST_RETRY
        self.link = link
        self.due = None if link else time.monotonic()  # when to send the report next
        self.standing: Message = {}  # the latest from the daemon, with the marks of mentions.py
        self.messages: list[str] = []  # from the daemon, for the user
        self.failing = False  # the last attempt found no daemon, or one that cannot write
        self.finished = False  # there is nothing more to tell, or nobody to tell it to

    @property
    def heard(self) -> bool:
        """Whether the daemon has answered the latest report."""
        return self.due is None and not self._unanswered

    def update(self, **facts: object) -> None:
        if not facts.items() <= self._report.items():
            self._report.update(facts)
            self.due = self._changed_at = time.monotonic()
            self.failing = False

    def work(self) -> None:
        """Send the report if it is due, and take in what has arrived."""
        try:
            if self.due is not None and self.due <= time.monotonic() and not self.finished:
                self.link = self.link or Link(self._path)
                self.link.send("report", self._report)
                self.due, self._unanswered = None, self._unanswered + 1
            while self.link and (message := self.link.receive(0)):
                self._take(message)
        except Refusal as refusal:
            self._on_failure(refusal)

    def _on_failure(self, refusal: Refusal) -> None:
        if self.link:
            self.link.close()
        self.link, self._unanswered = None, 0
        job_is_unknown = not isinstance(refusal, Away) and refusal.code == "unknown"
        is_stale = self._report.get("empty") and time.monotonic() > self._changed_at + KEEP_STATUS_SECONDS
        if job_is_unknown or is_stale or connection.is_gone_for_good(self._path):
            self.finished = True
        if isinstance(refusal, connection.Down):
            has_news = self._report.keys() - {"job", "key"}
            self._retry(at_least=DOWN_RETRY_WITH_NEWS if has_news else DOWN_RETRY)
        else:
            self._retry()

    def _take(self, message: Message) -> None:
        if message.get("notice") == "message":
            self.messages.append(mentions.from_wire(message)["text"])
        elif "ok" in message or message.get("notice") == "standing":
            if "ok" in message:
                self._unanswered -= 1
            self.standing = mentions.from_wire(message.get("ok", message))
            if self.standing["kept"]:
                self.failing, self._backoff = False, FIRST_RETRY
                self.finished = self.standing["state"] not in ("running", "ending")
            else:
                self._retry()

    def _retry(self, at_least: float = 0) -> None:
        self.failing = True
        self.due = None if self.finished else time.monotonic() + max(at_least, self._backoff)
        self._backoff = min(2 * self._backoff, LAST_RETRY)
