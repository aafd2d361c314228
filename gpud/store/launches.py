"""What is needed to start a job as its owner, environment included. It is stored once, by hash, and not kept in memory.

Every method may block: call it off the loop.
"""

import hashlib
import os
import threading
from contextlib import suppress

from gpud.store.folder import Folder

KEEP_SECONDS = 7 * 86400  # after the last job that used it has ended, for `retry`


class Launches:
    def __init__(self, state: Folder) -> None:
        self._folder = Folder(state.path / "launches")
        self._lock = threading.Lock()
        self._synced = False  # whether the last `put` was this daemon's, and ran to its end

    def put(self, data: bytes) -> str:
        name = hashlib.sha256(data).hexdigest()
        with self._lock:
            synced, self._synced = self._synced, False
            if self.get(name) is None:
                self._folder.create()
                self._folder.replace(self._folder.path / name, data)
            if not synced:
                self._folder.sync()
            self._synced = True
            self.touch(name)
        return name

    def get(self, name: str) -> bytes | None:
        data = self._folder.read(self._folder.path / name)
        return data if data and hashlib.sha256(data).hexdigest() == name else None

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._folder.path / name)

    def collect(self, in_use: set[str | None], now: float) -> None:
        for file in self._folder.path.glob("*"):
            with self._lock, suppress(OSError):
                if file.name not in in_use and file.stat().st_mtime < now - KEEP_SECONDS:
                    file.unlink()
