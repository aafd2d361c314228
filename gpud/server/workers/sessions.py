"""Keeps a logind session open for each user who has jobs, so that logging out takes nothing from those jobs.

systemd holds the sessions, so they outlast the daemon. Each daemon begins by asking which ones are open.
"""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from functools import partial

from gpud.core.state.model import Process
from gpud.core.state.table import Table
from gpud.host.isolation import session
from gpud.host.process import pidfd, procfs
from gpud.host.systemctl import SystemctlError
from gpud.host.threads import in_thread
from gpud.server.workers.tasks import Spawn

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
IDLE_SECONDS = 5.0  # a session stays this long after the last job, so that a burst of short jobs shares one
RETRY_SECONDS = 30.0
_LOSS = "lose their files in /dev/shm and XDG_RUNTIME_DIR at logout"


@dataclass
class _Session:
    needed_at: float  # uptime
    holder: Process | None = None
    problem: str | None = None
    retry_at: float = -math.inf
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it is open, or opening it has failed


class Sessions:
    def __init__(self, table: Table, spawn: Spawn, *, enabled: bool) -> None:
        self._table, self._spawn, self._enabled = table, spawn, enabled
        self._sessions: dict[int, _Session] = {}
        self._obstacle: str | None = None
        if enabled:
            spawn(self._resume())

    async def _resume(self) -> None:
        await self.look_for_obstacle()
        try:
            for uid in await in_thread(session.users):
                self._session_of(uid)
        except SystemctlError as error:
            log.error("cannot list the sessions that an earlier daemon opened: %s", error)

    async def look_for_obstacle(self) -> None:
        obstacle = await in_thread(session.obstacle)
        if obstacle and obstacle != self._obstacle:
            log.warning("jobs %s: %s", _LOSS, obstacle)
        self._obstacle = obstacle

    @property
    def is_blocked(self) -> bool:
        return self._obstacle is not None

    def tick(self) -> None:
        """Most short jobs have ended before a tick sees them, and cost no session."""
        if self._enabled:
            for uid in filter(self._has_jobs, self._table.state.loads):
                self._session_of(uid)

    def touch(self, uid: int) -> None:
        """The user has started a job, which may be too short for a tick to see."""
        if current := self._sessions.get(uid):
            current.needed_at = procfs.now().uptime

    async def wait_for(self, uid: int) -> None:
        """Return when the user's session is open, or cannot be opened."""
        if self._enabled:
            await self._session_of(uid).settled.wait()

    def notes(self) -> list[str]:
        if self._obstacle:
            return [f"jobs {_LOSS}: {self._obstacle}"]
        return [
            f"the jobs of uid {uid} {_LOSS}: {current.problem}; see `journalctl -u {session.unit(uid)}`"
            for uid, current in self._sessions.items()
            if current.problem and self._has_jobs(uid)
        ]

    def _has_jobs(self, uid: int) -> bool:
        return self._table.state.load_of_user(uid)["jobs"] > 0

    def _session_of(self, uid: int) -> _Session:
        if uid not in self._sessions:
            self._sessions[uid] = _Session(procfs.now().uptime)
            self._spawn(self._keep(uid, self._sessions[uid]))
        return self._sessions[uid]

    async def _keep(self, uid: int, current: _Session) -> None:
        while True:
            now = procfs.now().uptime
            if self._has_jobs(uid):
                current.needed_at = now
                is_open = current.holder is not None and pidfd.alive(current.holder)
                if not is_open and now >= current.retry_at:
                    await self._open(uid, current)
            elif now >= current.needed_at + IDLE_SECONDS:
                await self._close(uid, current)
                if not current.settled.is_set() and self._has_jobs(uid):
                    continue  # a job came while it was being closed
                if uid not in self._sessions:
                    return
            await asyncio.sleep(CHECK_SECONDS)

    async def _open(self, uid: int, current: _Session) -> None:
        if not current.problem:
            current.settled.clear()  # after a failure, jobs do not wait for each new attempt
        await self.look_for_obstacle()
        problem = self._obstacle
        if not problem:
            try:
                current.holder = await in_thread(partial(session.open_for, uid))
            except SystemctlError as error:
                problem = str(error)
                if problem != current.problem:
                    log.warning("the jobs of uid %d %s: %s", uid, _LOSS, problem)
        current.problem = problem
        if problem:
            current.retry_at = procfs.now().uptime + RETRY_SECONDS
        current.settled.set()

    async def _close(self, uid: int, current: _Session) -> None:
        """Close it and forget it, unless it turns out to be needed still."""
        if await in_thread(partial(session.closing_would_harm, uid)) or self._has_jobs(uid):
            current.needed_at = procfs.now().uptime
            return
        current.settled.clear()
        try:
            await in_thread(partial(session.close_for, uid))
        except SystemctlError as error:
            if not current.problem:
                log.error("cannot close the session of uid %d: %s", uid, error)
        current.holder, current.problem, current.retry_at = None, None, -math.inf
        if not self._has_jobs(uid):
            del self._sessions[uid]
            current.settled.set()  # for the launch of a job that was cancelled meanwhile
