"""A gpud job, or a task of a sweep, as submitit's `Job`. Task 12.3 has the id "12_3" there."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from submitit.core import core
from submitit.core.utils import JobPaths

from gpuctl.client.daemons import LocalBackend
from gpuctl.errors import translated
from gpuctl.executor.patience import NO_FORECAST, is_away
from gpuctl.plugins.submitit import orders
from gpuctl.protocol.wire import Refusal

FRESH_SECONDS = 1.0  # for which an answer is used again
WAIT_SECONDS = 5.0
# In Slurm's words, which programs that use submitit test for.
_STATES = {
    "queued": "PENDING",
    "held": "PENDING",
    "running": "RUNNING",
    "ending": "COMPLETING",
    "done": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
    "timeout": "TIMEOUT",
    "lost": "NODE_FAIL",
}


class _Watcher(core.InfoWatcher):
    """Of one job. Asking gpud is cheap, so unlike Slurm's it need not ask about all jobs at once."""

    def __init__(self, paths: JobPaths) -> None:
        super().__init__()
        self._paths = paths
        self._info: dict[str, str] = {}
        self._asked_at = float("-inf")

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode).get("State", "UNKNOWN")

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        is_stale = abs(time.time() - self._asked_at) > FRESH_SECONDS
        if mode == "force" or (mode == "standard" and is_stale):
            self.ask(NO_FORECAST)
        return self._info

    def ask(self, wait: float) -> None:
        """It returns when the job has ended, or after `wait` seconds."""
        ref = orders.present_job(self._paths)
        try:
            job = LocalBackend().job(ref, wait=wait)
            state, reason = _STATES.get(job["state"], "UNKNOWN"), job["reason"] or ""
        except Refusal as refusal:
            state, reason = "UNKNOWN", refusal.message
            if refusal.code == "unknown":
                state = "NODE_FAIL"
            elif is_away(refusal) and not LocalBackend().is_gone_for_good():
                time.sleep(min(wait, FRESH_SECONDS))
            else:
                with translated():
                    raise
        if str(orders.present_job(self._paths)) != str(ref):
            state = "REQUEUED"
        self._info, self._asked_at = {"JobID": str(ref), "State": state, "Reason": reason}, time.time()


class GpudJob(core.Job[Any]):
    watcher: _Watcher
    _results_timeout_s = 0  # the job writes on this machine, so a result is there when it has ended, or never

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] = (0,)) -> None:
        super().__init__(folder, job_id, tasks)
        self.watcher = _Watcher(self.paths)

    def _register_in_watcher(self) -> None:
        """It has a watcher of its own."""

    def wait(self) -> None:
        while not self.done():
            self.watcher.ask(WAIT_SECONDS)

    def cancel(self, check: bool = True) -> None:
        """A job that is at its time limit may be handing over to the next just now, and then that one is ended too."""
        cancelled = None
        try:
            while str(ref := orders.present_job(self.paths)) != cancelled:
                LocalBackend().cancel(ref)
                cancelled = str(ref)
        except Refusal:
            if check:
                with translated():
                    raise
        else:
            self.watcher.ask(NO_FORECAST)
