"""The daemon's side of the probe process: deadlines, and starting a new one without piling them up."""

import asyncio
import socket
import subprocess
import time
from contextlib import suppress

from gpuctl.protocol import wire
from gpuctl.protocol.units import format_time
from gpud.core.state import codec
from gpud.core.state.model import Reading
from gpud.devices import formats
from gpud.host.spawn import as_user

# Without persistence mode, the first reading wakes each GPU, which takes seconds apiece.
FIRST_READING_FACTOR = 6
MAX_UNKILLABLE = 2
FIRST_RETRY, LAST_RETRY = 0.5, 15.0

_PROBE = "from gpud.devices.probe import main; main(*sys.argv[1:])"


class Prober:
    def __init__(self, simulate: str | None) -> None:
        self._simulate = simulate
        self._probe: subprocess.Popen[bytes] | None = None
        self._last: Reading | None = None  # from this probe
        self._socket = socket.socket(socket.AF_UNIX)
        self._dying: list[subprocess.Popen[bytes]] = []
        self._problem, self._asked = "", False
        self._retry_at, self._backoff = 0.0, FIRST_RETRY

    def begin(self) -> bool:
        """Have a quick reading begun at once, if that is simple. No `read` may be under way."""
        if self._probe and self._last and not self._asked:
            with suppress(OSError):
                self._asked = bool(self._socket.send(formats.ASK_QUICKLY))
        return self._asked

    async def read(self, timeout: float, is_full: bool = True) -> Reading:
        """A reading begun now or at `begin`, or the reason why there is none. One call at a time."""
        self._dying = [probe for probe in self._dying if probe.poll() is None]
        if self._probe is None and (time.monotonic() < self._retry_at or len(self._dying) >= MAX_UNKILLABLE):
            return Reading(problem=self._problem)
        try:
            if self._probe is None:
                self._probe, self._last = self._spawn(), None
                timeout *= FIRST_READING_FACTOR
            reading = await self._ask(timeout, is_full)
        except TimeoutError:
            reading = Reading(problem=f"the NVIDIA driver hangs: NVML gave no answer in {format_time(timeout)}")
        except (OSError, EOFError, wire.Refusal, codec.Mismatch) as error:
            reading = Reading(problem=f"the process that reads the GPUs failed: {error}")
        else:
            if not reading.problem or self._simulate:
                self._backoff = FIRST_RETRY
                return reading
        # Only a new process can load a new driver library.
        self.let_go()
        self._problem = reading.problem or ""
        self._retry_at, self._backoff = time.monotonic() + self._backoff, min(2 * self._backoff, LAST_RETRY)
        return reading

    def _spawn(self) -> subprocess.Popen[bytes]:
        command = as_user.python(_PROBE, *filter(None, [self._simulate]))
        self._socket.close()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            return subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, cwd="/", start_new_session=True)

    async def _ask(self, timeout: float, is_full: bool) -> Reading:
        """An empty frame means that nothing has changed, which is usual and spares both sides the work."""
        loop, buffer = asyncio.get_running_loop(), bytearray()
        # Shutting the socket is what ends the wait for a probe that hangs.
        deadline = loop.time() + timeout
        timer = loop.call_at(deadline, self._socket.shutdown, socket.SHUT_RD)
        try:
            asked, self._asked = self._asked, False
            if not asked:
                self._socket.send(formats.ASK if is_full else formats.ASK_QUICKLY)
            while (message := wire.take(buffer, wire.MAX_REPLY)) is None:
                if not (data := await loop.sock_recv(self._socket, 1 << 16)):
                    if loop.time() >= deadline - 0.01:
                        raise TimeoutError
                    raise EOFError("it died")
                buffer += data
        finally:
            timer.cancel()
        if message or self._last is None:
            self._last = codec.load(Reading, message)
        return self._last

    @property
    def is_closed(self) -> bool:
        """Whether no probe has NVML open."""
        return self._probe is None and all(probe.poll() is not None for probe in self._dying)

    def let_go(self) -> None:
        """End the probe without waiting: inside a hung driver call it may never die."""
        if (probe := self._probe) is not None:
            probe.kill()
            self._dying.append(probe)
            self._probe, self._asked = None, False
