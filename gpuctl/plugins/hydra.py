"""Hydra's `--multirun` through an Executor. packaging/hydra_plugins/gpud_launcher.py is what Hydra sees of it."""

import copy
import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict, read_write

from gpuctl.errors import Error, UsageError
from gpuctl.executor import calls
from gpuctl.executor.future import JobFuture
from gpuctl.executor.interface import Executor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Multirun:
    keywords: dict[str, Any]
    context: HydraContext
    function: TaskFunction
    config: DictConfig

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        try:
            return self._launch(batch, first_number)
        except Error as error:
            raise CompactHydraException(f"gpuctl: {error}") from None  # Hydra prints this one with no traceback

    def _launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Each trial's config is composed here and now, so a later edit to its files reaches no trial of the batch."""
        calls.require_cloudpickle("hydra/launcher=gpud", "hydra")
        setup_globals()
        configure_log(self.config.hydra.hydra_logging, self.config.hydra.verbose)
        Path(str(self.config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        singletons = Singleton.get_state()
        trials = []
        with self._executor() as executor:
            log.info("Launching %d jobs on gpud", len(batch))
            try:
                for number, overrides in enumerate(batch, first_number):
                    config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
                    with open_dict(config):
                        config.hydra.job.num = number
                    future = executor.submit(_run_trial, self.context, self.function, config, singletons)
                    job = f" (job {future.job})" if future.job else ""
                    log.info("\t#%d : %s%s", number, " ".join(filter_overrides(overrides)), job)
                    trials.append((number, config, future))
            except Exception:
                executor.shutdown(wait=False, cancel_futures=True)
                raise
            return [_outcome(*trial) for trial in trials]

    def _executor(self) -> Executor:
        given = {name: value for name, value in self.keywords.items() if value is not None}
        if isinstance(given.get("gpus"), list):
            given["gpus"] = tuple(given["gpus"])
        if unknown := given.keys() - inspect.signature(Executor).parameters.keys():
            hint = "list the settings with `--cfg hydra -p hydra.launcher`"
            raise UsageError(f"cannot use hydra.launcher.{min(unknown)}: there is no such setting", hint)
        return Executor(**{"name": self.config.hydra.job.name} | given)


def _run_trial(context: HydraContext, function: TaskFunction, config: DictConfig, singletons: Any) -> JobReturn:
    """In the job."""
    Singleton.set_state(singletons)
    setup_globals()
    with open_dict(config):
        config.hydra.job.id = os.environ["GPUD_JOB_ID"]
    returned = run_job(
        hydra_context=context,
        task_function=function,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    _ = returned.return_value  # this raises what the trial raised, so that the job fails too
    return returned


def _outcome(number: int, config: DictConfig, future: JobFuture[JobReturn]) -> JobReturn:
    error = future.exception()
    if error is None:
        return future.result()
    # Hydra goes on to report only the first failure.
    log.error("\t#%d failed%s: %r", number, f" as job {future.job}" if future.job else "", error)
    own_config = copy.deepcopy(config)
    with read_write(own_config), open_dict(own_config):
        del own_config["hydra"]
    failure = JobReturn(overrides=list(config.hydra.overrides.task), cfg=own_config, hydra_cfg=config)
    failure.task_name, failure.status, failure.return_value = config.hydra.job.name, JobStatus.FAILED, error
    return failure
