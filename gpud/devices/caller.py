"""The daemon's side of checkpoint.py: starts a caller, and gives each of its calls a deadline."""

import asyncio
import json
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from gpuctl.protocol.units import format_time
from gpud.core.state.model import Process
from gpud.host.process import procfs
from gpud.host.process.identity import Identity
from gpud.host.spawn import as_user
from gpud.host.threads import in_thread

_CALLER = "from gpud.devices.checkpoint import main; main(sys.argv[1])"


class Unanswered(Exception):
    """There is no telling what came of a call."""


class NotMade(Unanswered):
    """The call did not reach the driver."""


class Caller:
    """It makes no call until it is asked to, and leaves when it is closed or the daemon has gone."""

    def __init__(self, target: Process, uid: int, shelter: Callable[[int], bool]) -> None:
        """It may block. `shelter` moves it to where a restart of the service would not kill it within a call."""
        gid = (procfs.status(target.pid, b"Gid") or [uid])[0]
        owner = Identity(uid, gid, tuple(procfs.status(target.pid, b"Groups") or ()), 0o077, (), nice=0, oom=0)
        order = {"identity": asdict(owner), "user": str(uid), "target": asdict(target)}
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            command, fd = as_user.python(_CALLER, json.dumps(order)), theirs.fileno()
            self._child = subprocess.Popen(command, stdin=fd, stdout=fd, cwd="/", start_new_session=True)
        shelter(self._child.pid)
        entry = procfs.stat(self._child.pid)
        assert entry  # even if it has died, since it has not been reaped
        self.process = entry.process
        self._is_in_a_call = False

    async def call(self, name: str, patience: float, lock_seconds: float = 0) -> tuple[int, int]:
        """The driver's result, and after GetState the state."""
        self._is_in_a_call = True
        request = {"name": name, "milliseconds": int(1000 * lock_seconds)}
        try:
            with suppress(BrokenPipeError):  # it may have said why it left
                self._socket.send(json.dumps(request).encode() + b"\n")
            if not await self._has_answered(patience):
                raise Unanswered(f"the driver did not answer {name} in {format_time(patience)}")
            answer = json.loads(self._socket.recv(1 << 12))
        except (OSError, ValueError):
            raise Unanswered(f"the process that called the driver's {name} died") from None
        self._is_in_a_call = False
        if "problem" in answer:
            raise NotMade(answer["problem"])
        return answer["code"], answer["state"]

    async def _has_answered(self, patience: float) -> bool:
        """`asyncio.wait_for` would lose a cancellation that comes together with the answer."""
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[None] = loop.create_future()

        def on_readable() -> None:
            loop.remove_reader(self._socket)
            ready.set_result(None)

        loop.add_reader(self._socket, on_readable)
        try:
            await asyncio.wait([ready], timeout=patience)
        finally:
            loop.remove_reader(self._socket)
        return ready.done()

    def close(self) -> None:
        """One that is still within a call is killed."""
        if self._is_in_a_call:
            self._child.kill()
        self._socket.close()
        in_thread(self._child.wait)
