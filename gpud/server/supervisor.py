"""Watches the processes of live jobs, and carries out endings."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from gpud.core import endings, metering
from gpud.core.model import Job, Now, Usage
from gpud.core.records import Ended, Ending, Queued, Record, Requeued, Started, Updated, Warned
from gpud.core.table import Table
from gpud.host import pidfd, procfs
from gpud.host.tree import Tree
from gpud.server.ledger import Ledger

# How long a keeper gets to bring in the exit status. After a restart it has first to reconnect.
KEEPER_PATIENCE = 5.0
RESCAN_SECONDS = 1.0
WAKE_AFTER = 0.1  # by then a keeper that is not stopped has reported


class _Duty(Protocol):
    def cancel(self) -> object: ...


class Supervisor:
    def __init__(self, ledger: Ledger, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._ledger, self._table, self._spawn = ledger, ledger.table, spawn
        self._duties: dict[int, list[_Duty]] = {}
        self._stopping: set[int] = set()
        self._trees: dict[int, Tree] = {}
        ledger.listeners.append(self._on_record)

    def resume(self) -> None:
        """Pick up the jobs that an earlier daemon left. Those whose processes died meanwhile end now."""
        for job in list(self._table.state.jobs.values()):
            self._supervise(job)
            self._stop_if_ending(job)

    def _on_record(self, record: Record) -> None:
        if isinstance(record, Queued | Started | Ended | Requeued | Updated):
            self._supervise(self._table.state.jobs[record.job])
        elif isinstance(record, Ending):
            self._stop_if_ending(self._table.state.jobs[record.job])

    def _supervise(self, job: Job) -> None:
        for duty in self._duties.pop(job.id, ()):
            duty.cancel()
        if not job.live or not (job.lease or job.spec.client):
            self._stopping.discard(job.id)
            self._trees.pop(job.id, None)
            return
        # After the reply has gone out: a death is seen just as well by a watch that begins later.
        self._duties[job.id] = [asyncio.get_running_loop().call_soon(self._watch, job)]

    def _watch(self, job: Job) -> None:
        duties = self._duties[job.id]
        if job.lease is None:
            assert job.spec.client
            for group in filter(None, ((job.spec.client,), job.spec.script)):
                duties.append(pidfd.Watch(group, partial(self._decide, endings.waiter_gone, job)))
            return
        duties.append(pidfd.Watch(job.lease.holders, partial(self._decide, endings.holders_gone, job)))
        if job.lease.command:
            wake = partial(pidfd.send, job.lease.holders[0], signal.SIGCONT)
            duties.append(pidfd.Watch([job.lease.command], partial(self._later, job, WAKE_AFTER, wake)))
        if job.lease.deadline is not None:
            self._later(job, job.lease.deadline - procfs.now().uptime, partial(self._time_up, job))
            if job.spec.demand.signal and not job.warned:
                left = job.lease.deadline - procfs.now().uptime
                self._later(job, left - job.spec.demand.signal_before, partial(self._warn, job, job.spec.demand.signal))

    def _warn(self, job: Job, number: int) -> None:
        if job.state == "running":
            self._ledger.record([Warned(procfs.now().wall, job.id)])
            self._duties[job.id].append(self._spawn(self._tree(job).warn(number)))

    def _later(self, job: Job, seconds: float, action: Callable[[], None]) -> None:
        self._duties[job.id].append(asyncio.get_running_loop().call_later(seconds, action))

    def _time_up(self, job: Job) -> None:
        """A command that ended while no daemon ran has not been cut short, and its keeper is about to say so."""
        assert job.lease
        unreported = job.lease.command and not job.exited and not pidfd.alive(job.lease.command)
        self._later(job, KEEPER_PATIENCE if unreported else 0, partial(self._decide, endings.time_up, job))

    def _tree(self, job: Job) -> Tree:
        return self._trees.setdefault(job.id, Tree(job))

    async def keep_track(self, period: Callable[[], float]) -> None:
        """Meter each job's RAM. Without a cgroup, this look is also the only trace of some of its processes."""
        while True:
            for job in list(self._table.state.running.values()):
                if job.state == "running" and job.lease and job.lease.command:
                    metering.add(self._table, job, Usage(peak_ram=await self._tree(job).remember()))
            await asyncio.sleep(period())

    def _decide(self, decision: Callable[[Table, Job, Now], list[Record]], job: Job) -> None:
        self._ledger.record(decision(self._table, job, procfs.now()))

    def _stop_if_ending(self, job: Job) -> None:
        if job.state == "ending" and job.lease and job.lease.command and job.id not in self._stopping:
            self._stopping.add(job.id)
            self._duties[job.id].append(self._spawn(self._stop(job)))

    async def _stop(self, job: Job) -> None:
        """SIGTERM, the grace period, then SIGKILL, until no process is left."""
        assert job.lease
        keeper, processes = job.lease.holders[0], self._tree(job)
        pidfd.send(keeper if pidfd.alive(keeper) else job.spec.client or keeper, signal.SIGCONT)
        # Once only. What the handlers start, such as a copy of a checkpoint, may finish.
        await processes.terminate()
        while not await processes.is_empty():
            assert job.kill_at is not None
            if (left := job.kill_at - procfs.now().uptime) <= 0:
                processes.kill()
            await processes.changed(min(left, RESCAN_SECONDS) if left > 0 else RESCAN_SECONDS)
        # Usually the keeper's report ends the job, and with it this task, before the wait is over.
        if not job.exited:
            await pidfd.deaths([keeper], KEEPER_PATIENCE)
        self._decide(endings.emptied, job)
