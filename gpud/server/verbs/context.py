"""What a verb has to work with: the daemon's parts, and the call."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from gpud.core.gpus import caps
from gpud.core.state.model import Job, Process
from gpud.core.state.table import Table
from gpud.host.accounts import Accounts
from gpud.server.counters import Counters
from gpud.server.history_pages import HistoryPages
from gpud.server.ledger import Ledger
from gpud.server.storage import Storage
from gpud.server.transport.connection import Connection
from gpud.server.transport.pacing import Pacer
from gpud.server.workers.archiver import Archiver
from gpud.server.workers.capper import Capper
from gpud.server.workers.containers import Containers
from gpud.server.workers.enforcer import Enforcer
from gpud.server.workers.forecaster import Forecaster
from gpud.server.workers.notices import Notices
from gpud.server.workers.poller import Poller
from gpud.settings import Settings
from gpud.store.launches import Launches


@dataclass
class Parts:
    ledger: Ledger
    poller: Poller
    notices: Notices
    forecaster: Forecaster
    accounts: Accounts
    enforcer: Enforcer
    containers: Containers
    capper: Capper
    launches: Launches
    storage: Storage
    archiver: Archiver
    history: HistoryPages
    pacer: Pacer
    counters: Counters
    log_prefix: bytes | None  # where logs go by default, if not to their owner's home
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # pulsed at each record
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while a job is being contained
    _starting_by_job: WeakValueDictionary[int, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    @asynccontextmanager
    async def turn_to_start(self, job: Job) -> AsyncIterator[None]:
        """Jobs start one at a time. But one that may wait for the driver to set its cap holds up no other job."""
        async with self._starting_by_job.setdefault(job.id, asyncio.Lock()):
            if caps.may_get_one(self.table, job):
                yield
            else:
                async with self.starting:
                    yield

    @property
    def table(self) -> Table:
        return self.ledger.table

    @property
    def settings(self) -> Settings:
        return self.poller.settings


@dataclass(frozen=True)
class Call:
    parts: Parts
    connection: Connection

    @property
    def uid(self) -> int:
        return self.connection.peer.uid

    @property
    def process(self) -> Process:
        """The calling process. Every verb that changes state has one."""
        assert self.connection.peer.process
        return self.connection.peer.process

    async def after(self, wait: Awaitable[object]) -> None:
        """Many requests may wake from one wait together. They then take turns again."""
        with suppress(asyncio.TimeoutError):
            await wait
        await self.connection.quota.turn()
        self.connection.quota.check()

    @asynccontextmanager
    async def alone(self, lock: asyncio.Lock) -> AsyncIterator[None]:
        """Wait for one of the locks in the caller's quota."""
        async with lock:
            self.connection.quota.check()
            yield

    async def user(self) -> str:
        return await self.parts.accounts.name(self.uid)

    async def is_admin(self) -> bool:
        return self.uid in (0, os.geteuid()) or await self.is_in(self.parts.settings.admin_group)

    async def is_in(self, group: str) -> bool:
        return await self.parts.accounts.group_id(group) in self.connection.peer.gids

    async def require_admin(self, refused: str) -> None:
        if not await self.is_admin():
            group = self.parts.settings.admin_group
            raise Refusal(refused, f"ask an admin: root, or a member of the group {group}", "denied")

    async def require_owner_or_admin(self, job: Job, verb: str) -> None:
        if job.spec.uid != self.uid:
            await self.require_admin(f"cannot {verb} job {job.marked_ref}: it belongs to {job.spec.user}")

    def own_job(self, id: int, key: str) -> Job:
        """The job that this client made. With the key, it cannot mistake another daemon's job for it."""
        job = self.parts.ledger.job(id)
        if (job.spec.uid, job.spec.key) != (self.uid, key):
            raise Refusal(
                f"cannot find your job {mentions.job(id)} on this daemon", "start the command again", "unknown"
            )
        return job
