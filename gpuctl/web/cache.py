"""Shares a host's answers among browser tabs, so that many tabs cost it no more than one."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuctl.client import connection

MAX_KEPT, THREADS = 32, 8
REST_AFTER_COSTLY = 10  # times as long as it took
OUTDATED_SECONDS = 8.0


@dataclass
class _Entry:
    newest: asyncio.Future[Any]  # it may be under way
    finished: asyncio.Future[Any] | None = None  # the last that finished
    finished_at: float = 0
    took: float = 0


class Cache:
    """Each has its own threads, so a host that hangs holds up no other."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Entry] = {}
        self._down: tuple[float, connection.Down] | None = None
        self._threads = ThreadPoolExecutor(THREADS)

    def in_thread(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def get(self, key: Hashable, seconds: float, work: Callable[[], Any], *, is_costly: bool = False) -> Any:
        """The result of `work`, which is run unless it is under way or has finished within `seconds`."""
        now = time.monotonic()
        if self._down and now < self._down[0]:
            raise self._down[1].with_traceback(None)
        entry = self._kept.pop(key, None)
        if entry is None:
            entry = _Entry(self.in_thread(work))
            entry.newest.add_done_callback(partial(self._finish, entry, now))
        elif entry.newest is entry.finished:
            rest = max(seconds, REST_AFTER_COSTLY * entry.took if is_costly else 0)
            if now >= entry.finished_at + rest or entry.newest.exception():
                entry.newest = self.in_thread(work)
                entry.newest.add_done_callback(partial(self._finish, entry, now))
        self._kept[key] = entry
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]
        return await asyncio.shield(entry.newest)

    def earlier(self, key: Hashable) -> asyncio.Future[Any] | None:
        """The last answer or refusal, for a caller who cannot wait for the next. None if it is too old."""
        entry = self._kept.get(key)
        if entry and time.monotonic() < entry.finished_at + OUTDATED_SECONDS:
            return entry.finished
        return None

    def _finish(self, entry: _Entry, begun: float, answer: asyncio.Future[Any]) -> None:
        now = time.monotonic()
        entry.finished, entry.finished_at, entry.took = answer, now, now - begun
        if isinstance(error := answer.exception(), connection.Down):
            self._down = now + connection.SELDOM_SECONDS, error

    def changed(self) -> None:
        """The user has acted, and should see the effect at once."""
        self._kept.clear()
