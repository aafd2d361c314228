"""What the program that submits tells its jobs, through a small folder inside submitit's.

submitit names a job's files by its id, which must therefore stay the same when the work goes on as another gpud job:
after a time limit, or by `gpuctl retry`. So the order has the first id, and such a job leaves a note of its own.
"""

import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit.core.utils import JobPaths

from gpuctl.client.job_request import JobRef


@dataclass(frozen=True)
class Order:
    job: int
    folder: Path  # submitit's, which may have %j in it
    python: list[str]
    tasks_per_node: int
    cpus_per_task: int | None
    setup: list[str]
    stderr_to_stdout: bool
    keywords: dict[str, Any]  # of `gpuctl.submit`

    def write(self, path: Path) -> None:
        _replace(path, pickle.dumps(vars(self)))

    @staticmethod
    def read(path: Path) -> "Order":
        return Order(**pickle.loads(path.read_bytes()))

    def paths(self, id: str, rank: int = 0) -> JobPaths:
        return JobPaths(self.folder, job_id=id, task_id=rank)

    def logs(self, id: str) -> dict[str, Any]:
        """As keywords. The job's logs are those of its first task, so `gpuctl logs` shows what `stdout()` does."""
        paths = self.paths(id)
        return {"output": paths.stdout} if self.stderr_to_stdout else {"output": paths.stdout, "error": paths.stderr}


def command(order: Path) -> list[str]:
    return [sys.executable, "-m", "gpuctl.plugins.submitit.launcher", str(order)]


def note_present_job(paths: JobPaths, ref: JobRef) -> None:
    _replace(_note(paths), str(ref).encode())


def forget_present_job(paths: JobPaths) -> None:
    _note(paths).unlink(missing_ok=True)


def present_job(paths: JobPaths) -> JobRef:
    """The gpud job that has, or last had, the work of this submitit job."""
    try:
        text = _note(paths).read_text()
    except FileNotFoundError:
        text = str(paths.job_id).replace("_", ".")
    job, _, task = text.partition(".")
    return JobRef(int(job), int(task) if task else None)


def _note(paths: JobPaths) -> Path:
    return Path(paths.submitted_pickle).with_name(f"{paths.job_id}_gpud_job.txt")


def _replace(path: Path, content: bytes) -> None:
    part = path.with_name(f"{path.name}.{os.getpid()}")
    part.write_bytes(content)
    part.replace(path)
