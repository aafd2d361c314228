"""`hydra/launcher=gpud`. The wheel installs this file in `hydra_plugins`.

Every Hydra program loads it, whichever launcher it uses. So it only names the settings, and
gpuctl/plugins/hydra.py does the work.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

# The keywords of gpuctl.Executor. Null leaves one to its default.
_KEYWORDS = """gpus max_workers gpu_ids type gpu_mem share max_util window cpus ram res priority time preemptible
suspendable idle signal grace max_wait name notify mail webhook output error env begin retries"""

ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpud",
    node={"_target_": f"{__name__}.GpudLauncher", "_convert_": "all", **dict.fromkeys(_KEYWORDS.split())},
    provider="gpud",
)


class GpudLauncher(Launcher):
    def __init__(self, **keywords: Any) -> None:
        self._keywords = keywords

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from gpuctl.plugins.hydra import Multirun

        self._multirun = Multirun(self._keywords, hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        return self._multirun.launch(job_overrides, initial_job_idx)
