"""Keeps the trends through a restart. They are only for plots, so no trouble with their file may stop the daemon."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from gpud.host.process import procfs
from gpud.host.threads import in_thread
from gpud.server.trends import Trends
from gpud.store import trends as stored
from gpud.store.folder import Folder

log = logging.getLogger(__name__)

SAVE_SECONDS = 60.0
EXIT_PATIENCE = 2.0


class TrendSaver:
    def __init__(self, trends: Trends, folder: Folder) -> None:
        self._trends, self._folder = trends, folder
        self._using_file = asyncio.Lock()
        self._has_complained = False

    async def run(self) -> None:
        async with self._using_file:
            try:
                self._trends.restore(await in_thread(partial(stored.read, self._folder)), procfs.now().wall)
            except stored.Unreadable as error:
                log.warning("cannot read %s: %s; the plots begin anew", self._folder.trends, error)
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self._save()

    async def save_before_exit(self) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._save(), EXIT_PATIENCE)

    async def _save(self) -> None:
        async with self._using_file:
            try:
                await in_thread(partial(stored.write, self._folder, self._trends.copy_as_series()))
            except OSError as error:
                if not self._has_complained:
                    log.warning("cannot write %s: %s; a restart will clear the plots", self._folder.trends, error)
                self._has_complained = True
            else:
                self._has_complained = False
