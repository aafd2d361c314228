"""`gpuctl kernel start`, the process that Jupyter takes for the kernel. It does all the talking to the daemon.

It sends the relay these events, and passes on the first two from the job's `run`:

    waiting    why no cell can run now
    note       something to say once, below a cell
    granted    the job has started, so the real kernel is on its way
    running    the job has its GPU, so the cell that asked with `number` may run
    ended      there is no job, and will be none
    interrupt  SIGINT has come

The relay sends these:

    cell       the cell with this `number` begins, and if it `waits`, only after a `running`
    no-cell    that is over
    interrupt  the real kernel is to get SIGINT
    shutdown   the front end has asked for that, and there is no real kernel to do it
"""

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuctl.cli.kernel import job as kernel_job
from gpuctl.cli.kernel.line import Event, Line
from gpuctl.client import connection, options
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.protocol import syscalls
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import commas, shorten, valid_text
from gpuctl.protocol.wire import Refusal

REPLY_SECONDS = 2.0  # the longest that a daemon which hangs delays a cell
LOOK_WHILE_SUSPENDED, LOOK_WHILE_RUNNING = 0.2, 2.0  # seconds
_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_STOPS = (signal.SIGTERM, signal.SIGHUP)
_REINSTALL = "Jupyter runs this command; `gpuctl kernel install` writes it"


def main(arguments: list[str]) -> NoReturn:
    """The arguments are `[--no-suspend] [DEMAND] -- PYTHON -m ipykernel_launcher -f CONNECTION_FILE`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is something to interrupt; the relay keeps it so
    no_suspend = arguments[:1] == [kernel_job.NO_SUSPEND]
    parsed = options.parse(["run", *(arguments[1:] if no_suspend else arguments)])
    if parsed is None:
        raise Refusal("cannot start a kernel with these options", _REINSTALL, "usage")
    verb, given, command = parsed
    options.refuse_elsewhere("a kernel", given.get("on"))
    at, connection_file = _find_connection_file(command)
    request = options.read_job(verb, given, command)
    request.name = request.name or _job_name()

    # Not $TMPDIR, which may be too long for a socket's address.
    folder = tempfile.mkdtemp(prefix="gpud-kernel-", dir="/tmp")
    try:
        inner_file = _write_inner_file(connection_file, folder)
        request.command[at] = os.fsencode(command[at].removesuffix(connection_file) + inner_file)
        status = Supervisor(request, not no_suspend, connection_file, inner_file).run()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


def _find_connection_file(command: list[str]) -> tuple[int, str]:
    """Its place in the command, and its path. Some front ends rewrite `-f FILE` as `--f=FILE`."""
    for at, word in enumerate(command):
        if word.startswith(("--f=", "-f=")):
            return at, word.partition("=")[2]
        if at and command[at - 1] == "-f":
            return at, word
    raise Refusal("cannot start a kernel with no connection file", _REINSTALL, "usage")


def _job_name() -> str:
    notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    return shorten(valid_text(f"kernel of {notebook}"), 60) if notebook else "Jupyter kernel"


def _write_inner_file(connection_file: str, folder: str) -> str:
    """The real kernel's connection file. It keeps the name, from which libraries read the kernel's id."""
    try:
        outer = json.loads(Path(connection_file).read_bytes())
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not JSON"
        raise Refusal(f"cannot read the connection file {connection_file}: {why}", _REINSTALL) from None
    inner = {name: value for name, value in outer.items() if not name.startswith("curve_")}
    inner.update(transport="ipc", ip=os.path.join(folder, "socket"))
    inner.update({f"{channel}_port": number for number, channel in enumerate(_CHANNELS, 1)})
    path = Path(folder, os.path.basename(connection_file))
    path.write_text(json.dumps(inner))
    return str(path)


def _start_relay(python: bytes, connection_file: str, inner_file: str) -> tuple["subprocess.Popen[bytes]", Line]:
    """In a session of its own, so that it can tidy up after a SIGKILL of the supervisor's group."""
    ours, theirs = Line.pair()
    script, fd = str(Path(__file__).with_name("relay.py")), theirs.fileno()
    argv = [os.fsdecode(python), script, connection_file, inner_file, str(fd)]
    try:
        relay = subprocess.Popen(argv, pass_fds=[fd], start_new_session=True)
    except OSError as error:
        hint = "if its environment has moved, run `gpuctl kernel install` there again"
        raise Refusal(f"cannot run the kernel's Python, {argv[0]}: {error.strerror}", hint) from None
    theirs.close()
    return relay, ours


def _watch_front_end() -> list[int]:
    """A descriptor that is ready once the program that started the kernel has gone, if the kernel is to go with it."""
    pid = os.environ.get("JPY_PARENT_PID", "")
    if not pid.isdecimal() or int(pid) <= 1:
        return []
    try:
        return [syscalls.pidfd_open(int(pid))]
    except ProcessLookupError:
        raise Refusal(f"cannot start a kernel: its front end (pid {pid}) has gone", "start it again") from None


class Supervisor:
    def __init__(self, request: JobRequest, suspend_if_possible: bool, connection_file: str, inner_file: str) -> None:
        self._front_end = _watch_front_end()
        self._relay_process, self._relay = _start_relay(request.command[0], connection_file, inner_file)
        self._run_pid, self._run = kernel_job.start(request, suspend_if_possible, self._relay)
        self._run_exit = [syscalls.pidfd_open(self._run_pid)]  # empty once it has exited
        self._backend = LocalBackend(patience=0, timeout=REPLY_SECONDS)
        self._ref: JobRef | None = None  # once the job has started
        self._is_refused = False
        self._cell: int | None = None  # the number of the one that waits or runs
        self._cell_waits = False
        self._must_ask = False  # for the GPU, at the next look
        self._is_suspended = False
        self._trouble = ""  # the last that was told, so that not every cell repeats it
        self._next_look = 0.0
        self._status: int | None = None  # set when it is time to exit

        self._signals, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGINT, *_STOPS):
            signal.signal(number, lambda *_: None)

    def run(self) -> int:
        while self._status is None:
            self._step()
        self._end_job()
        self._relay.close()
        with suppress(subprocess.TimeoutExpired):
            self._relay_process.wait(REPLY_SECONDS)  # for its last replies, and to free the ports for a restart
        return self._status

    def _step(self) -> None:
        is_looking = self._cell is not None and bool(self._run_exit)
        timeout = max(0.0, self._next_look - time.monotonic()) if is_looking else None
        lines = [line.fileno() for line in (self._relay, self._run) if line.is_open]
        ready = select.select([self._signals, *lines, *self._run_exit, *self._front_end], [], [], timeout)[0]

        if self._signals in ready:
            for number in os.read(self._signals, 64):
                if number == signal.SIGINT:
                    self._relay.send("interrupt")
                else:
                    self._status = 0
        for event in self._run.receive():
            self._on_run(event)
        for event in self._relay.receive():
            self._on_relay(event)
        if self._run_exit and self._run_exit[0] in ready:
            self._on_run_exit()
        if not self._relay.is_open or any(fd in ready for fd in self._front_end):
            self._status = 1
        if self._cell is not None and self._run_exit and time.monotonic() >= self._next_look:
            self._look()

    def _on_run(self, event: Event) -> None:
        if event["event"] == "granted":
            self._ref = JobRef(event["job"])
            where = f" on GPU {commas(event['gpus'])}" if event["gpus"] else ""
            self._relay.send("granted", text=f"job {self._ref} has started{where}")
        elif event["event"] == "refused":
            self._is_refused = True
            self._relay.send("ended", text=event["text"], hint=f"{event['hint']}; then restart the kernel")
        else:
            self._relay.send(event["event"], text=event["text"])

    def _on_relay(self, event: Event) -> None:
        if event["event"] == "cell":
            self._cell = event["number"]
            self._must_ask = self._cell_waits = event["waits"]
            self._next_look = 0.0 if self._cell_waits else time.monotonic() + LOOK_WHILE_RUNNING
        elif event["event"] == "no-cell":
            self._cell = None
        elif event["event"] == "shutdown":
            self._status = 0
        elif event["event"] == "interrupt" and self._run_exit:
            os.killpg(self._run_pid, signal.SIGINT)  # as Jupyter does, so that a `!command` gets it too

    def _look(self) -> None:
        """A cell asks for the GPU as it begins. After that it only looks, so that a cell which idles can make way."""
        assert self._ref
        try:
            job = self._ask() if self._must_ask else self._backend.job(self._ref)
        except Refusal as refusal:
            self._on_trouble(refusal)
        else:
            self._on_job(job)
        self._next_look = time.monotonic() + (LOOK_WHILE_SUSPENDED if self._is_suspended else LOOK_WHILE_RUNNING)

    def _ask(self) -> Job:
        assert self._ref
        try:
            job = self._backend.resume(self._ref)["job"]
            self._trouble = ""
        except connection.Away:
            raise
        except Refusal as refusal:  # an admin has suspended it, or the daemon is too old to suspend anything
            job = self._backend.job(self._ref)
            if job["suspension"]:
                self._tell_once(f"{refusal.message}; {refusal.hint}")
        return job

    def _on_job(self, job: Job) -> None:
        suspension = job["suspension"]
        self._is_suspended = suspension is not None
        if suspension is None:
            self._let_cell_run(f"job {self._ref} runs again")
            return
        # Between two looks, it may have been resumed and suspended again. A person's `suspend` stands.
        self._must_ask = self._cell_waits and not suspension["wanted"] and suspension["cause"] != "request"
        why = f": {job['reason']}" if job["reason"] else ""
        self._relay.send("waiting", text=f"job {self._ref} is {suspension['step']}{why}")

    def _on_trouble(self, refusal: Refusal) -> None:
        """With the daemon away a cell runs, unless the job was last seen suspended."""
        if self._is_suspended:
            self._relay.send("waiting", text=f"job {self._ref} is suspended, and gpud is away")
            return
        if self._cell_waits:
            self._tell_once(f"{refusal.message}; if job {self._ref} is suspended, its CUDA calls block")
        self._let_cell_run("")

    def _let_cell_run(self, text: str) -> None:
        self._cell_waits = self._must_ask = False
        self._relay.send("running", number=self._cell, text=text)

    def _tell_once(self, text: str) -> None:
        if text != self._trouble:
            self._relay.send("note", text=text)
        self._trouble = text

    def _on_run_exit(self) -> None:
        """A kernel that ends by itself takes this process with it, and Jupyter starts another, as it always does.

        One that gpud ended or refused stays to say why. A new job would lose the reason, and undo a `cancel`.
        """
        status = os.waitstatus_to_exitcode(os.waitpid(self._run_pid, 0)[1])
        os.close(self._run_exit.pop())
        if why := self._why_gpud_ended_it():
            self._relay.send("ended", text=why, hint="its variables are gone; restart the kernel for a new job")
        elif not self._is_refused:
            self._status = status if status >= 0 else 128 - status

    def _why_gpud_ended_it(self) -> str | None:
        if self._ref is None:
            return None
        try:
            job = self._backend.show(self._ref, wait=REPLY_SECONDS / 2)["job"]
        except Refusal:
            return None
        ran_out_of_ram = job["state"] == "failed" and any(event["kind"] == "out-of-ram" for event in job["events"])
        if job["state"] in ("cancelled", "timeout", "lost") or ran_out_of_ram:
            return f"job {self._ref} has ended: {job['reason']}"
        return None

    def _end_job(self) -> None:
        """The `run` dies with this process, which ends its job too. A `cancel` first says why."""
        if self._ref and self._run_exit:
            with suppress(Refusal):
                self._backend.cancel(self._ref)
