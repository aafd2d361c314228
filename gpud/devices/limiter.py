"""The daemon's side of limits.py: starts a limiter, and gives it a deadline."""

import asyncio
import json
import subprocess
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuctl.protocol.units import format_time
from gpud.host.spawn import as_user
from gpud.host.threads import in_thread

MAX_AT_ONCE = 8  # one that will not die keeps its place, so they do not pile up
TURN_SECONDS = 5.0  # to wait for a place
CALL_SECONDS = 3.0

_LIMITER = "from gpud.devices.limits import main; main(sys.argv[1])"


@dataclass(frozen=True)
class Answer:
    problem: str | None  # None if every GPU has the limit
    may_be_set: bool = False  # on some GPU, now or when a call that hangs goes on
    is_late: bool = False


_LATE = Answer(f"the driver did not answer in {format_time(CALL_SECONDS)}", may_be_set=True, is_late=True)


class Limiter:
    def __init__(self) -> None:
        self._places = threading.Semaphore(MAX_AT_ONCE)

    async def set_limit(self, folder: Path, uuids: list[str], size: int) -> Answer:
        """Hold the cgroup in this folder to `size` bytes on each of these GPUs."""
        order = json.dumps({"folder": str(folder), "uuids": uuids, "size": size})
        answer = in_thread(partial(self._run, order))
        # The thread waits for the limiter to die, which within a hung driver it may never do.
        await asyncio.wait([answer], timeout=TURN_SECONDS + CALL_SECONDS)
        return answer.result() if answer.done() else _LATE

    def _run(self, order: str) -> Answer:
        if not self._places.acquire(timeout=TURN_SECONDS):
            return Answer("the driver has yet to answer for other jobs", is_late=True)
        try:
            finished = subprocess.run(
                as_user.python(_LIMITER, order),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                start_new_session=True,
                timeout=CALL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return _LATE
        except OSError as error:
            return Answer(f"no process could be started to set it ({error.strerror})")
        finally:
            self._places.release()
        try:
            said = json.loads(finished.stdout.splitlines()[-1])
            return Answer(said["problem"], said["is_set"])
        except (IndexError, KeyError, TypeError, ValueError):
            why = as_user.last_line(finished.stderr) or f"status {finished.returncode}"
            return Answer(f"the process that sets it failed ({why})", may_be_set=True)
