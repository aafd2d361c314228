"""What a function sees as `submitit.JobEnvironment()`, and what gpud's signals do to it."""

import signal
import sys
from typing import Any, ClassVar

from submitit.core import job_environment

REQUEUE_STATUS = 144  # with which a task tells launcher.py that it has saved, and wants more time


class _Signals(job_environment.SignalHandler):
    def has_timed_out(self) -> bool:
        """gpud sends the warning only before a time limit, so there is no need to guess from the clock."""
        return True

    def warn(self, number: int, frame: Any) -> None:
        """A function that cannot save keeps the rest of its time, and its job ends as `timeout`."""
        if hasattr(self._delayed.function, "checkpoint"):
            self.checkpoint_and_try_requeue(number, frame)
        else:
            self._logger.warning("The time limit is near, and the function has no checkpoint method.")

    def _exit(self) -> None:
        sys.exit(128 + signal.SIGTERM)


class GpudJobEnvironment(job_environment.JobEnvironment):
    _env: ClassVar[dict[str, str]] = {
        "job_id": "SUBMITIT_GPUD_JOB_ID",
        "array_job_id": "SUBMITIT_GPUD_ARRAY_JOB_ID",
        "array_task_id": "SUBMITIT_GPUD_ARRAY_TASK_ID",
        "num_tasks": "SUBMITIT_GPUD_NTASKS",
        "num_nodes": "SUBMITIT_GPUD_NODES",
        "node": "SUBMITIT_GPUD_NODE",
        "global_rank": "SUBMITIT_GPUD_RANK",
        "local_rank": "SUBMITIT_GPUD_RANK",
    }

    def _handle_signals(self, paths: Any, submission: Any) -> None:
        """SIGTERM means a cancel, a preemption or a shutdown. After the last two, gpud runs the job again itself."""
        signals = _Signals(self, paths, submission)
        signal.signal(signal.SIGTERM, signals.checkpoint_and_exit)
        signal.signal(self._usr_sig(), signals.warn)

    def _requeue(self, countdown: int) -> None:
        sys.exit(REQUEUE_STATUS)
