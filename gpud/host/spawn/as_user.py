"""Starts one of gpuctl's programs as a user: a courier by itself, and keepers through the fork server."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from gpuctl.protocol import syscalls, wire
from gpuctl.protocol.units import printable
from gpud.host.process import pidfd, procfs
from gpud.host.spawn import forkserver
from gpud.host.threads import in_thread

MAX_COMPLAINT = 300
REST_AFTER = 30.0  # an idle fork server is only memory
# All is imported before root is given up, and there is no exec after: the user may have no right to read this Python.
# An import may fail while the package is being replaced. That is tried again, and is worth only one line.
_AS_USER = """
sys.excepthook = lambda kind, error, trace: print("cannot load gpud's own code:", error, file=sys.stderr)
import _ctypes
from gpud.host.become import become, receive
from gpuctl.runner.linux import PR_SET_DUMPABLE, prctl, rename
from gpuctl.runner.{} import main
sys.excepthook = sys.__excepthook__
{}
order = receive()
rename(order["title"].encode())
if become(order):
    prctl(PR_SET_DUMPABLE, 0)  # what it has of root's, such as the environment, is not the user's to look at
main(order)
"""
_FORKING = "from gpud.host.spawn.forkserver import fork_on_request; rename(b'gpud-nursery'); fork_on_request()"


def python(code: str, *arguments: str) -> list[str]:
    """A command that imports what the daemon does, and nothing from the working folder, however that was started."""
    flags = "-ISB" if sys.dont_write_bytecode else "-IS"
    path = ":".join(entry for entry in sys.path if entry)
    return [
        sys.executable,
        flags,
        "-c",
        f"import sys; sys.path[:] = sys.argv.pop(1).split(':')\n{code}",
        path,
        *arguments,
    ]


def _spawn(code: str, stdin: int, stderr: int | None) -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen(python(code), stdin=stdin, stdout=quiet, stderr=stderr, cwd="/", start_new_session=True)


def last_line(said: bytes) -> str:
    return printable(said.decode(errors="replace").strip().rpartition("\n")[2])[:MAX_COMPLAINT]


def start(program: str, order: dict[str, Any]) -> subprocess.Popen[bytes]:
    """It may block, and so may `complaint`."""
    child = _spawn(_AS_USER.format(program, ""), subprocess.PIPE, subprocess.PIPE)
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(wire.encode(order))
    return child


def complaint(child: subprocess.Popen[bytes]) -> str:
    """The last line of its stderr, once it has closed that."""
    assert child.stderr
    with child.stderr:
        return last_line(child.stderr.read(1 << 16))


class Said:
    """What a new keeper has written to its stderr so far: its pid, and then lines of text."""

    def __init__(self) -> None:
        self.data = bytearray()

    @property
    def pid(self) -> int | None:
        first = self.data.partition(b"\n")[0]
        return int(first) if first.isdigit() else None

    @property
    def lines(self) -> list[str]:
        lines = self.data.decode(errors="replace").strip().split("\n")[1:]
        return [printable(line)[:MAX_COMPLAINT] for line in lines]


class ForkServer:
    """The daemon's side of forkserver.py. `shelter` moves a process out of reach of a restart of the service."""

    def __init__(self, shelter: Callable[[int], bool]) -> None:
        self._shelter, self._sheltered = shelter, False
        self._process: subprocess.Popen[bytes] | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._turn = asyncio.Lock()
        self._starting, self._used = 0, 0.0

    def _open(self) -> subprocess.Popen[bytes]:
        self._socket.close()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            process = _spawn(_AS_USER.format("detached", _FORKING), theirs.fileno(), None)
        self._sheltered = self._shelter(process.pid)
        self._socket.send(b"!")
        return process

    def rest(self) -> None:
        """Called from time to time."""
        if not self._starting and procfs.now().uptime > self._used + REST_AFTER:
            self._dismiss()

    def _dismiss(self) -> None:
        if self._process:
            self._socket.close()
            in_thread(self._process.wait)
            self._process = None

    async def start(
        self, order: dict[str, Any], receipt: Callable[[], int], said: Said, patience: float, spared: Callable[[], bool]
    ) -> None:
        """Listen to a new keeper until it closes its stderr. A slow one is killed, unless it is `spared`."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        ours.setblocking(False)

        async def listen() -> None:
            with theirs:
                await self._request(order, theirs, receipt)
            while len(said.data) < 1 << 16 and (data := await loop.sock_recv(ours, 1 << 12)):
                said.data += data

        self._starting += 1
        listening = asyncio.ensure_future(listen())
        try:
            while not (await asyncio.wait([listening], timeout=patience))[0]:
                if not spared():
                    # Its stderr is still open, so it lives, and the pid is its own.
                    if said.pid and (entry := procfs.stat(said.pid)):
                        pidfd.send(entry.process, signal.SIGKILL)
                    listening.cancel()
                    await asyncio.wait([listening])
                    raise TimeoutError
            listening.result()
        finally:
            self._starting, self._used = self._starting - 1, procfs.now().uptime
            ours.close()
        if not said.data:
            raise ChildProcessError(0, "the process that forks it died")

    async def _request(self, order: dict[str, Any], stderr: socket.socket, receipt: Callable[[], int]) -> None:
        async with self._turn:
            if not self._sheltered:
                self._dismiss()  # so that a failed move puts only one job at risk
            if self._process is None or self._process.poll() is not None:
                self._process = await in_thread(self._open)
            with ExitStack() as stack:
                file, fds = stack.enter_context(open(syscalls.memfd_create("order"), "wb")), [stderr.fileno()]
                with suppress(OSError):  # a full disk is no reason to fail the job
                    fds.append(receipt())
                    stack.callback(os.close, fds[1])
                receipts = [forkserver.RECEIPT] if len(fds) > 1 else []
                file.write(wire.encode({**order, "receipt": receipts}))
                file.seek(0)
                while True:
                    try:
                        socket.send_fds(self._socket, [b"?"], [file.fileno(), *fds])
                        return
                    except BlockingIOError:
                        await asyncio.sleep(0.01)
