"""The keeper of a submitted job. The daemon has it forked, and it is the job's owner by the time that `main` runs.

So the folder and the log are opened with the owner's rights, and never with root's. Until the job has begun,
stderr goes to the daemon, and what is said there becomes the reason why the job could not start.
"""

from __future__ import annotations

import _signal
import errno
import os
import sys
import time

from gpuctl import terminal
from gpuctl.client import connection, linux
from gpuctl.client.batch import revision
from gpuctl.client.variables import job_variables, share_defaults, with_stand_ins
from gpuctl.protocol import smallpack
from gpuctl.protocol.units import shortened
from gpuctl.protocol.wire import LASTING, STEP, TURNED_AWAY, Refusal
from gpuctl.runner import command, work
from gpuctl.runner.keeper_base import DOWN_RETRY_WITH_NEWS, KeeperBase, Reporter
from gpuctl.runner.scripts.job import ScriptJob
from gpuctl.runner.tty import Tty

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from gpuctl.protocol.replies import Message

# At shutdown everything gets SIGTERM, in no set order. A command that ended this soon before ours came got it first.
SHUTDOWN_SPREAD = 1.0


def main(order: Message) -> NoReturn:
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGPIPE, _signal.SIGXFSZ}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    try:
        _run(order, smallpack.unpackb(order["payload"]))
    except Refusal as refusal:
        if refusal.code == "lasting" and order.get("steps"):
            sys.exit(LASTING + refusal.message)
        sys.exit(refusal.message)
    except OSError as error:
        sys.exit(f"cannot start a process: {error.strerror}")
    os._exit(0)


def _run(order: Message, payload: Message) -> None:
    forkserver, snapshot = os.getppid(), payload.get("snapshot")
    frozen = payload | snapshot["work"] if snapshot else payload
    argv = work.arguments(order, frozen)
    environment = with_stand_ins(work.environment(order, payload, argv))
    _announce(order, "folder")
    try:
        os.chdir(order["cwd"])
    except OSError as error:
        raise Refusal(f"cannot enter its folder: {error.strerror}") from None
    begin: Message = {"shown": shortened(work.arguments(order, payload)) if "lines" in payload else None}
    if snapshot:
        work.require_snapshot(snapshot["path"])
    elif payload.get("revision") and "demand" in order:  # a daemon before 0.4.0 would refuse the field
        begin["code_changed"] = revision.change_since(payload["revision"], order["cwd"], environment)
    _announce(order, "log")
    log = _open_log(order["log"], order["own_log"])
    errors = _open_log(order["error_log"], private=False) if order.get("error_log") else log
    try:
        os.sched_setaffinity(0, payload["cpus"])
    except OSError:
        pass  # those processors are gone, so any will do
    if order["terminal"]:
        _announce(order, "terminal")
    tty = Tty(f"{order['terminal']}{os.getpid()}", environment, log) if order["terminal"] else None
    script, sh = None, payload.get("script_shell", b"/bin/sh")
    try:
        if "script" in frozen:
            script = ScriptJob(order, frozen["script"], argv, environment)
            argv, environment = script.argv, script.environment
        _keep(order, argv, environment, (log, errors), tty, begin, forkserver, sh, script)
    finally:
        if script:
            script.copy.remove()
        if tty:
            tty.close()


def _announce(order: Message, step: str) -> None:
    """Name the next step, so that the daemon can say which one hangs. A daemon of 0.1.0 does not ask for this."""
    if order.get("steps"):
        terminal.write(f"{STEP}{step}\n")


def _keep(
    order: Message,
    argv: list[bytes],
    environment: dict[bytes, bytes],
    logs: tuple[int, int],
    tty: Tty | None,
    begin: Message,
    forkserver: int,
    sh: bytes,
    script: ScriptJob | None,
) -> None:
    signals = command.Signals()
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    gate_in, gate = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            stdin = script.input if script else os.open(os.devnull, os.O_RDONLY)
            streams = [tty.take()] * 3 if tty else [stdin, *logs]
            for target, fd in enumerate(streams):
                os.dup2(fd, target)
            linux.close_all_but({0, 1, 2, gate_in})
            command.await_gate(gate_in, None, argv, environment | (Tty.VARIABLES if tty else {}), signals, sh)
        finally:
            os._exit(125)
    os.close(gate_in)

    path = os.fsdecode(order["socket"])
    fields = {key: order[key] for key in ("job", "key", "attempt")}
    _announce(order, "begin")
    link, grant = _begin(path, {**fields, "command": child, **begin}, forkserver)
    if not grant["granted"]:
        os.kill(child, _signal.SIGKILL)
        os.waitpid(child, 0)
        raise Refusal(TURNED_AWAY)
    if order.get("overwrite"):  # only now, since another keeper may have got the job
        _empty(logs)
    os.dup2(logs[1], 2)
    os.chdir("/")
    variables = job_variables(order["job"], order["key"], grant, environment)
    variables |= share_defaults(grant, environment, [*argv, script.text] if script else argv)
    if script:
        variables |= script.variables(grant)
    _Keeper(child, order["receipt"], tty, script).keep(
        gate, variables, order["job"], Reporter(path, order["job"], order["key"], link)
    )


def _empty(logs: tuple[int, int]) -> None:
    for log in logs:
        try:
            os.ftruncate(log, 0)
        except OSError:
            pass  # it is a device or a pipe


def _open_log(path: bytes, private: bool) -> int:
    try:
        if not os.path.lexists(folder := os.path.dirname(path)):
            os.makedirs(folder, 0o700 if private else 0o777, exist_ok=True)
        # Without O_NONBLOCK, a named pipe that nobody reads would keep the GPUs waiting.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK
        log = os.open(path, flags, 0o600 if private else 0o666)
    except OSError as error:
        code = "lasting" if not private and _is_badly_chosen(path, error) else "refused"
        raise Refusal(f"cannot write its log: {error.strerror}", code=code) from None
    os.set_blocking(log, True)
    return log


def _is_badly_chosen(log: bytes, error: OSError) -> bool:
    """Whether the fault is in the -o that was given, and not in a disk that is full or away."""
    if error.errno != errno.EACCES:
        return error.errno in (errno.EISDIR, errno.ENOTDIR, errno.ENXIO, errno.ELOOP, errno.ENAMETOOLONG)
    folder = os.path.dirname(log)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    try:
        return bool(os.listdir(folder))  # an empty one may be where a disk should be mounted
    except OSError:
        return False  # as when a Kerberos ticket has run out


def _begin(path: str, fields: Message, forkserver: int) -> tuple[connection.Link | None, Any]:
    """Ask the daemon for the grant.

    Once a request has been sent, the start may be on disk, so this goes on until it has an answer. Before that, it
    gives up if the daemon that forked it has gone: the next daemon starts a keeper of its own.
    """
    asked, pause = False, 0.02
    while not connection.is_gone_for_good(path):
        link = None
        try:
            link = connection.Link(path)
            asked = True
            return link, link.call("begin", fields)
        except Refusal as refusal:
            if link:
                link.close()
            if link and not isinstance(refusal, connection.Away):
                raise
        if _signal.sigtimedwait({_signal.SIGTERM}, 0) or not (asked or os.getppid() == forkserver):
            break
        pause = min(2 * pause, DOWN_RETRY_WITH_NEWS)
        time.sleep(pause)
    return None, {"granted": False}


class _Keeper(KeeperBase):
    def __init__(self, child: int, receipt: list[int], tty: Tty | None, script: ScriptJob | None) -> None:
        self._receipt, self._tty, self._script = receipt, tty, script
        self._terminated_at: float | None = None
        self._noted: tuple[bytes, bool] = (b"", False)
        super().__init__("submit", child, _signal.SIGTERM)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == _signal.SIGTERM and self._terminated_at is None:
            self._terminated_at = time.monotonic()

    def _on_change(self, status: int) -> None:
        if self._status == 0 and self._script and self._script.copy.has_failed():
            self._status = 125

    def keep(self, gate: int, variables: dict[bytes, bytes], job: int, reporter: Reporter) -> None:
        self._open_gate(gate, variables, job, reporter)
        tty = self._tty
        while True:
            self._reap()
            if tty:
                tty.pump()
            self._leave_receipt()
            self._report()
            self._leave_receipt()
            # A machine that is shutting down should not have to wait for a daemon that has stopped already.
            if self._empty and (reporter.finished or (reporter.failing and self._terminated_at is not None)):
                return
            self._sleep(tty.fds if tty else (), [tty.due] if tty else ())

    def _leave_receipt(self) -> None:
        """Write the exit status to the receipt files, in case no daemon hears the report.

        A command that was ended by a shutdown has no status of its own: it is to start again.
        """
        if self._status is None:
            return
        shut_down = self._terminated_at is not None and self._terminated_at < self._exited_at + SHUTDOWN_SPREAD
        text = b"shutdown" if shut_down else b"%d" % self._status
        durable = self._reporter.failing
        if (text, durable) == self._noted:
            return
        for fd in self._receipt:
            try:
                os.pwrite(fd, text.ljust(8), 0)
                if durable:
                    os.fsync(fd)
            except OSError:
                pass  # the report remains
        self._noted = text, durable
