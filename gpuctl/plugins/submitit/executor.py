"""The executor that submitit knows as "gpud"."""

from pathlib import Path
from typing import Any

from submitit.core import core

_COMMON = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}
_AS_ON_SLURM = {"array_parallelism", "setup", "signal_delay_s", "stderr_to_stdout", "time"}
# These go to `gpuctl.submit` as they are.
KEYWORDS = {
    *("gpu_ids", "type", "gpu_mem", "share", "max_util", "window", "res", "priority", "preemptible", "suspendable"),
    *("idle", "grace", "max_wait", "notify", "mail", "webhook", "env", "begin"),
}


class _Parameters(set[str]):
    """It accepts the names that Slurm's executor has too, but does not list them.

    AutoExecutor gives a name with no prefix to the last executor that lists it. Listing `array_parallelism` would take
    it from Slurm, for everyone who has gpud installed.
    """

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in _AS_ON_SLURM


class GpudExecutor(core.Executor):
    """The arguments mean what they do for submitit's own executors."""

    def __init__(
        self, folder: str | Path, max_num_timeout: int = 3, max_pickle_size_gb: float = 1.0, python: str | None = None
    ) -> None:
        super().__init__(folder)
        self.max_num_timeout, self.max_pickle_size_gb, self.python = max_num_timeout, max_pickle_size_gb, python

    @classmethod
    def affinity(cls) -> int:
        """Never chosen unless it is asked for."""
        return 0

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return _Parameters({*KEYWORDS, "cancel_on_interrupt"})

    def _internal_update_parameters(self, **given: Any) -> None:
        from gpuctl.errors import UsageError

        known = _COMMON | _AS_ON_SLURM | self._valid_parameters()
        if unknown := sorted(given.keys() - known):
            raise UsageError(f"cannot use {', '.join(unknown)} on gpud", f"it takes {', '.join(sorted(known))}")
        if given.get("nodes", 1) != 1:
            raise UsageError(f"cannot use {given['nodes']} nodes: a gpud job has one machine", "use nodes=1")
        self.parameters.update(given)

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
        from gpuctl.plugins.submitit import submitting

        return submitting.submit(self, delayed_submissions)
