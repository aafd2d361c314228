"""The daemon's side of the probe process: deadlines, and starting a new one without piling them up."""

import asyncio
import os
import subprocess
import sys
import time

from gpuctl import wire
from gpuctl.units import format_time
from gpud.core import plain
from gpud.core.model import Reading

# Without persistence mode, the first reading wakes each GPU, which takes seconds apiece.
FIRST_READING_FACTOR = 6
MAX_UNKILLABLE = 2
FIRST_RETRY, LAST_RETRY = 0.5, 15.0

# It imports what the daemon does and nothing from the working folder, however the daemon was started.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':'); from gpud.devices.probe import main; main(*sys.argv[1:])"
)


class Prober:
    def __init__(self, simulate: str | None) -> None:
        self._simulate = simulate
        self._probe: subprocess.Popen[bytes] | None = None
        self._warm = False
        self._dying: list[subprocess.Popen[bytes]] = []
        self._problem = ""
        self._retry_at, self._backoff = 0.0, FIRST_RETRY

    async def read(self, timeout: float) -> Reading:
        """A reading begun now, or the reason why there is none. One call at a time."""
        self._dying = [probe for probe in self._dying if probe.poll() is None]
        if self._probe is None and (time.monotonic() < self._retry_at or len(self._dying) >= MAX_UNKILLABLE):
            return Reading(problem=self._problem)
        try:
            if self._probe is None:
                self._probe, self._warm = self._spawn(), False
            deadline = timeout if self._warm else timeout * FIRST_READING_FACTOR
            reading = await asyncio.wait_for(self._ask(self._probe), deadline)
        except asyncio.TimeoutError:
            reading = Reading(problem=f"the NVIDIA driver hangs: NVML gave no answer in {format_time(timeout)}")
        except (OSError, EOFError, wire.Refusal, plain.Mismatch) as error:
            reading = Reading(problem=f"the process that reads the GPUs failed: {error}")
        else:
            self._warm = True
            if not reading.problem or self._simulate:
                self._backoff = FIRST_RETRY
                return reading
        # Only a new process can load a new driver library.
        self.let_go()
        self._problem = reading.problem or ""
        self._retry_at, self._backoff = time.monotonic() + self._backoff, min(2 * self._backoff, LAST_RETRY)
        return reading

    def _spawn(self) -> subprocess.Popen[bytes]:
        path = ":".join(entry for entry in sys.path if entry)
        command = [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, path, *filter(None, [self._simulate])]
        if sys.dont_write_bytecode:
            command.insert(1, "-B")
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, cwd="/", start_new_session=True
        )

    async def _ask(self, probe: subprocess.Popen[bytes]) -> Reading:
        assert probe.stdin
        assert probe.stdout
        loop, fd = asyncio.get_running_loop(), probe.stdout.fileno()
        readable, buffer = asyncio.Event(), bytearray()
        probe.stdin.write(b"\n")
        os.set_blocking(fd, False)
        loop.add_reader(fd, readable.set)
        try:
            while (message := wire.take(buffer, wire.MAX_REPLY)) is None:
                await readable.wait()
                readable.clear()
                if (data := probe.stdout.read(1 << 16)) == b"":
                    raise EOFError("it died")
                buffer += data or b""
        finally:
            loop.remove_reader(fd)
        return plain.load(Reading, message)

    def let_go(self) -> None:
        """End the probe without waiting: inside a hung driver call it may never die."""
        if (probe := self._probe) is not None:
            assert probe.stdin
            assert probe.stdout
            probe.kill()
            probe.stdin.close()
            probe.stdout.close()
            self._dying.append(probe)
            self._probe = None
