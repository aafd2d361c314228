"""`run` and `shell`: the process that the caller started, and sees end as the command did."""

from __future__ import annotations

import _signal
import os

from gpuctl import terminal
from gpuctl.client import asking, linux, programs
from gpuctl.client.variables import ENGINES, job_variables, share_defaults, with_stand_ins, without_job
from gpuctl.client.waiting import Ticket
from gpuctl.protocol import wire
from gpuctl.protocol.wire import Refusal
from gpuctl.runner import command
from gpuctl.runner.run_keeper import Keeper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from gpuctl.client.connection import Link
    from gpuctl.client.job_request import JobRequest
    from gpuctl.protocol.replies import Grant, Message

_STOPS = {_signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU}
# Loading cautions.py and inheritance.py takes over a millisecond, so `run` does it only for --env or one of these.
LAUNCHER_PREFIXES = (b"TORCHELASTIC_", b"LOCAL_RANK", b"ACCELERATE_", b"OMPI_", b"PMI", b"MV2_", b"SLURM_")
WATCHED_PROGRAMS = (
    b"docker docker-compose podman tmux screen at batch su systemd-run run0 sudo runuser doas pkexec machinectl ssh "
    b"accelerate accelerate-launch deepspeed ds colossalai"
).split() + linux.SHELLS


class Waiter(terminal.StatusLine):
    """Shows the wait, and takes an offer. An agent has its own, since the job may have started on another host."""

    def take(self, ticket: Ticket, fields: Message) -> Grant | None:
        return ticket.take(fields)


def _may_need_warning(argv: list[bytes]) -> bool:
    for word in argv:
        # The part before a dot, for `python -m deepspeed.launcher.runner`.
        if not word.isascii() or os.path.basename(word).partition(b".")[0] in WATCHED_PROGRAMS:
            return True
    return any(map(_is_doubtful_script, (word for word in argv[:8] if b"/" in word and os.access(word, os.X_OK))))


def _is_doubtful_script(path: bytes) -> bool:
    """#SBATCH lines may be among the comments at its top."""
    start = programs.head(path)
    return (start.startswith(b"#") and b"\n#" in start) or programs.has_windows_line_ends(path)


def _warn(request: JobRequest) -> None:
    from gpuctl.client.commands import cautions

    for note in cautions.of_commands(request, [request.command]) + cautions.of_scripts(request.command):
        terminal.show_note(note)


def run(kind: str, request: JobRequest, waiter: Waiter | None = None) -> NoReturn:
    """Carry out a `run` or a `shell` on this machine."""
    path = asking.prepare(kind, request, terminal.show_note)
    run_asked(asking.Ask(kind, request, []), path, waiter or Waiter())


def run_asked(ask: asking.Ask, path: bytes, waiter: Waiter) -> NoReturn:
    """The rest of `run`, once the request is sent. `path` is the file to execute."""
    request, ticket = ask.request, Ticket(ask, waiter)
    if request.env or _may_need_warning(request.command):
        _warn(request)
    if request.cpus or any(name.startswith(LAUNCHER_PREFIXES) for name in request.environment):
        from gpuctl.client.commands import inheritance

        environment = inheritance.for_run(request)
    else:
        environment = without_job(request.environment) | dict(request.env)
    environment = with_stand_ins(environment)
    link = ticket.link
    argv = request.command
    if argv[0] in ENGINES:
        path = programs.locate(argv[0], environment)
    if ask.kind == "shell":
        from gpuctl.runner import shell

        argv, environment = shell.with_marked_prompt(argv, environment)
    child = _fork_keeper(ask.kind, path, argv, environment, link)
    try:
        grant = ticket.wait(lambda: waiter.take(ticket, child.pids()), lambda: ticket.prepare(child.pids()))
    except Refusal:
        child.dismiss()
        raise
    assert ticket.job

    passed_on = _signal.valid_signals()
    _signal.pthread_sigmask(_signal.SIG_BLOCK, passed_on)
    variables = job_variables(ticket.job, ticket.key, grant, environment) | share_defaults(grant, environment, argv)
    same_link = ticket.link is link and link.is_idle()
    if ask.kind == "shell":
        shell.say_start(ticket.job, grant["gpus"], request.time)
    child.tell({"job": ticket.job, "key": ticket.key, "variables": variables, "same_link": same_link})
    ticket.link.close()
    status = _await_status(child, passed_on)
    if ask.kind == "shell":
        shell.say_end(ticket.job, grant["gpus"])
    end_as(status)


class KeeperHandle:
    """gpuctl's side of the two pipes to its keeper."""

    def __init__(self, pid: int, orders: int, answers: int) -> None:
        self.pid, self.orders, self.answers = pid, orders, answers
        self._command = 0

    @property
    def command(self) -> int:
        """The pid of the process that waits to become the command."""
        if not self._command:
            self._command = int.from_bytes(os.read(self.answers, 4), "big")
            os.set_blocking(self.answers, False)
        if not self._command:
            raise Refusal("cannot start a process for the command", "see whether you are at `ulimit -u`")
        return self._command

    def pids(self) -> Message:
        return {"keeper": self.pid, "command": self.command}

    def tell(self, message: Message) -> None:
        try:
            os.write(self.orders, wire.encode(message))
        except BrokenPipeError:
            pass  # its death is seen through SIGCHLD

    def status(self) -> int | None:
        try:
            data = os.read(self.answers, 4)
        except BlockingIOError:
            return None
        return int.from_bytes(data, "big", signed=True) if data else None

    def dismiss(self) -> None:
        """Tell the keeper that the command will not run, and wait for it to exit."""
        os.close(self.orders)
        os.kill(self.pid, _signal.SIGCONT)
        os.waitpid(self.pid, 0)


def _fork_keeper(
    kind: str, path: bytes, argv: list[bytes], environment: dict[bytes, bytes], link: Link
) -> KeeperHandle:
    """Fork the keeper, which forks the command's process. Both then wait for the grant."""
    signals, sh = command.Signals(), programs.script_shell(environment)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    front = os.getpid()
    try:
        (orders_in, orders), (answers, answers_out) = os.pipe(), os.pipe()
        pid = os.fork()
    except OSError as error:
        raise Refusal(f"cannot start a process: {error.strerror}", "see `ulimit -u` and `ulimit -n`") from None
    if pid:
        os.close(orders_in)
        os.close(answers_out)
        return KeeperHandle(pid, orders, answers)

    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        os.close(orders)
        os.close(answers)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        # Should the whole group be stopped when gpuctl is killed, the keeper must still wake to say so.
        linux.prctl(linux.PR_SET_PDEATHSIG, _signal.SIGCONT)
        gate_in, gate = os.pipe()
        if (child := os.fork()) == 0:
            for fd in (gate, orders_in, answers_out, link.fileno()):
                os.close(fd)
            command.await_gate(gate_in, path, argv, environment, signals, sh)
        try:
            os.write(answers_out, child.to_bytes(4, "big"))
        except BrokenPipeError:
            pass  # gpuctl was interrupted just now, which the keeper is about to find out
        os.close(gate_in)
        Keeper(kind, front, child, orders_in, answers_out).keep(gate, link)
    except Exception as error:
        terminal.say(f"cannot look after the command: {error}")
    os._exit(125)


def _await_status(child: KeeperHandle, passed_on: set[int]) -> int:
    """Pass on signals until the command has ended. The result is its status, or minus its signal."""
    tidy = False
    while True:
        # Not sigtimedwait: when a stop outlasts its time-out, Python returns a signal that never came.
        info = _signal.sigwaitinfo(passed_on)
        if info.si_signo == _signal.SIGPIPE and info.si_pid == os.getpid():
            continue  # from writing to a keeper that has exited; passing it on would raise it again, for ever
        if info.si_signo != _signal.SIGCHLD:
            if info.si_pid != child.pid:
                child.tell({"signal": info.si_signo, "sender": info.si_pid})
            elif info.si_signo in _STOPS:
                _raise(info.si_signo)  # the command has stopped, and this is how the shell learns of it
        else:
            gone = os.waitpid(child.pid, os.WNOHANG)[0]
            if (status := child.status()) is not None:
                return status
            if gone:
                return _await_orphan(child.command, passed_on - _STOPS)
            if not tidy:
                linux.close_all_but({2, child.orders, child.answers})
                tidy = True


def _await_orphan(pid: int, passed_on: set[int]) -> int:
    """The keeper was killed. The daemon ends the job, whose processes are now children of this one."""
    terminal.say("the process that held this job's lease was killed, so the job is being ended")
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _STOPS)
    try:
        while (result := os.waitpid(pid, os.WNOHANG))[0] == 0:
            if (number := _signal.sigwaitinfo(passed_on).si_signo) != _signal.SIGCHLD:
                os.kill(pid, number)
    except OSError:
        return 125
    return os.waitstatus_to_exitcode(result[1])


def _raise(number: int) -> None:
    """Take the default action of a signal that is blocked."""
    if number != _signal.SIGKILL:
        _signal.signal(number, _signal.SIG_DFL)
    os.kill(os.getpid(), number)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {number}))


def end_as(status: int) -> NoReturn:
    """Exit with this status, or for a negative one, die of that signal."""
    if status < 0:
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # a core dump of gpuctl would overwrite the command's
        _raise(-status)
    os._exit(status if status >= 0 else 128 - status)
