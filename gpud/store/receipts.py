"""A file for each running submitted job, in which its keeper leaves the exit status.

Without it, a job that finished while the daemon was away would be run again after a reboot.
"""

import os
from contextlib import suppress
from pathlib import Path

from gpud.core.jobs.recovery import Receipt
from gpud.core.state.model import Job
from gpud.store.folder import Folder

_SIZE = 8


class Receipts:
    def __init__(self, state: Folder) -> None:
        self._folder = Folder(state.path / "receipts")

    def _file_of(self, job: Job) -> Path:
        return self._folder.path / f"{job.id}.{job.attempt}"

    def open(self, job: Job) -> int:
        self._folder.create()
        fd = os.open(self._file_of(job), os.O_WRONLY | os.O_CREAT, 0o600)
        with suppress(OSError):
            os.posix_fallocate(fd, 0, _SIZE)  # the disk may be full by the time that the job ends
        return fd

    def read(self, job: Job) -> Receipt | None:
        file = self._file_of(job)
        with suppress(OSError, ValueError):
            text = file.read_bytes()
            status = None if text == b"shutdown" else int(text)
            return Receipt(status, file.stat().st_mtime)
        return None

    def collect(self, live: dict[int, Job]) -> None:
        for file in self._folder.path.glob("*.*"):
            with suppress(OSError, ValueError):
                job = live.get(int(file.stem))
                if job is None or not job.live or file.suffix != f".{job.attempt}":
                    file.unlink()
