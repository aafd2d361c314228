"""Starts the keeper of each submitted job whose turn has come.

Nothing is journalled for that. The keeper asks to begin as gpuctl does, and only one is ever granted, so a crash
at any step leaves the job either still queued or started once.
"""

import asyncio
import os
import subprocess
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgpack

from gpuctl.units import format_time
from gpud.core import endings
from gpud.core.model import Job
from gpud.core.records import Ended, Record, Requeued
from gpud.host import deputy, pidfd, procfs
from gpud.host.threads import in_thread
from gpud.server import views
from gpud.server.connection import Message
from gpud.server.enforcer import Enforcer
from gpud.server.ledger import Ledger
from gpud.store.folder import Folder
from gpud.store.launches import Launches
from gpud.store.receipts import Receipts

START_SECONDS = 120.0  # an automounter may take a good part of this


def stored_order(launches: Launches, job: Job) -> Message:
    """The owner's `identity`, and the `payload` that their gpuctl packed. Call it off the loop."""
    data = launches.get(job.spec.launch or "")
    if data is None:
        raise FileNotFoundError(0, "its stored environment is missing or damaged")
    return {**msgpack.unpackb(data), "user": job.spec.user}


class Launcher:
    def __init__(
        self,
        ledger: Ledger,
        enforcer: Enforcer,
        state: Folder,
        socket: Path,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._ledger, self._table, self._enforcer = ledger, ledger.table, enforcer
        self._socket, self._spawn = socket, spawn
        self.launches, self._receipts = Launches(state), Receipts(state)
        self._starting: set[tuple[int, int]] = set()  # ids and attempts
        self._stale_receipts = True
        ledger.listeners.append(self._on_record)

    def _on_record(self, record: Record) -> None:
        if isinstance(record, Ended | Requeued) and (launch := self._table.state.jobs[record.job].spec.launch):
            self.launches.touch(launch)
            self._stale_receipts = True

    def read_receipts(self, *, of_shutdowns: bool) -> None:
        """Exit statuses come before anything is made of a reboot. Shutdowns come after: they signal processes."""
        for job in list(self._table.state.running.values()):
            if job.spec.batch and not job.exited and (receipt := self._receipts.read(job)):
                status, at = receipt
                if (status is None) == of_shutdowns:
                    self._ledger.record(endings.receipt(job, status, replace(procfs.now(), wall=at)))

    def tick(self) -> None:
        if self._stale_receipts and not self._table.unwritable:
            self._stale_receipts = False
            self._receipts.collect(self._table.state.jobs)

    def launch(self, job: Job) -> None:
        if (job.id, job.attempt) not in self._starting:
            self._starting.add((job.id, job.attempt))
            self._spawn(self._launch(job, job.attempt))

    async def _launch(self, job: Job, attempt: int) -> None:
        keeper = None
        try:
            keeper = await in_thread(partial(self._start, job, self._order(job)))
            problem = await self._await_start(job, attempt, keeper)
        except OSError as error:
            problem = f"cannot start its keeper: {error.strerror}"
        self._starting.discard((job.id, attempt))
        if (job.state, job.attempt) == ("queued", attempt):
            if problem:
                self._ledger.record(endings.cannot_start(self._table, job, problem, procfs.now()))
            elif job.id in self._table.offers:
                self.launch(job)  # the first offer went bad, and this one came while its keeper was leaving
        if keeper:
            await _exit_of(keeper)

    def _order(self, job: Job) -> Message:
        assert job.spec.batch
        return {
            "title": f"gpu-keeper job {job.id}",
            "socket": bytes(self._socket),
            "job": job.id,
            "key": job.spec.key,
            "attempt": job.attempt,
            "task": job.task,
            "command": job.spec.command,
            "cwd": job.spec.cwd,
            "log": views.log_path(job),
            "own_log": job.spec.batch.own_log,
            "terminal": views.terminal_name(job),
        }

    def _start(self, job: Job, order: Message) -> subprocess.Popen[bytes]:
        order |= stored_order(self.launches, job)
        fds: tuple[int, ...] = ()
        with suppress(OSError):  # a full disk is no reason to fail the job
            fds = (self._receipts.open(job),)
        try:
            return deputy.start("detached", {**order, "receipt": fds}, self._enforcer.shelter, fds)
        finally:
            for fd in fds:
                os.close(fd)

    async def _await_start(self, job: Job, attempt: int, keeper: subprocess.Popen[bytes]) -> str | None:
        """Why it could not start the job. None if it did, or if it was only turned away."""
        said = in_thread(partial(deputy.complaint, keeper))
        if not (await asyncio.wait([said], timeout=START_SECONDS))[0] and not (job.lease or job.attempt > attempt):
            keeper.kill()
            return f"its account, folder or log could not be reached in {format_time(START_SECONDS)}"
        if job.lease or job.attempt > attempt:
            return None
        await _exit_of(keeper)
        return await said or (f"its keeper died with status {keeper.returncode}" if keeper.returncode else None)


async def _exit_of(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None and (entry := procfs.stat(child.pid)):
        await pidfd.deaths([entry.process], None)
    child.poll()
