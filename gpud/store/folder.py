"""The state folder: its files, its lock, and writes that survive a power cut."""

import fcntl
import itertools
import os
import shlex
from contextlib import suppress
from pathlib import Path

from gpuctl.protocol.wire import Refusal


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal"
        self.snapshot = path / "snapshot"
        self.history = path / "history.db"
        self.trends = path / "trends"
        self._lock: int | None = None

    def create(self) -> None:
        if not self.path.is_dir():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            _sync(self.path.parent)

    def sync(self) -> None:
        """Put its names, and its own name, on disk. Whoever made them may not have come as far."""
        _sync(self.path)
        with suppress(PermissionError):  # gpud did not make it there
            _sync(self.path.parent)

    def lock(self) -> None:
        """Become the only writer. The lock is on the folder itself, so taking it needs no free space."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise Refusal(
                f"cannot use {self.path}: another gpud is already running on it",
                "stop that one first, or give this one its own --state-dir",
            ) from None
        self._lock = fd

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def disk_size(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_blocks * disk.f_frsize

    def read(self, file: Path) -> bytes | None:
        try:
            return file.read_bytes()
        except FileNotFoundError:
            return None

    def replace(self, file: Path, data: bytes) -> None:
        """After a crash, `file` is either as it was or holds all of `data`."""
        draft = file.with_name(file.name + ".new")
        try:
            draft.unlink(missing_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as out:
                out.write(data)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(file)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        _sync(self.path)

    def set_aside(self, name: str, data: bytes) -> Path:
        """Keep `data` under a numbered name that is not in use."""
        names = (self.path / f"{name}.{number}" for number in itertools.count(1))
        file = next(file for file in names if not file.exists())
        self.replace(file, data)
        return file

    def damaged(self, file: Path, what: str) -> Refusal:
        return Refusal(
            f"cannot load {file}: {what}",
            f"`gpud journal --state-dir {shlex.quote(str(self.path))} --repair` salvages what can be read, "
            "and keeps the original",
            "damaged",
        )


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
