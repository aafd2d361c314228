"""Watches the processes and deadlines of live jobs, and ends the processes of those that are ending."""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from gpuctl.protocol.units import printable
from gpud.core import events
from gpud.core.jobs import supervision, time_limits
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.state import lifecycle
from gpud.core.state.model import Job
from gpud.host.isolation import oom
from gpud.host.process import engines, pidfd, procfs
from gpud.host.process.tree import Tree
from gpud.server.ledger import Ledger
from gpud.server.workers.tasks import Spawn
from gpud.store.receipts import Receipts

# How long a keeper gets to bring in the exit status. After a restart it has first to reconnect.
KEEPER_PATIENCE = 5.0
DISK_SECONDS = 1.0  # between looks at a journal that cannot be written
MOVE_SECONDS = 0.05  # between looks at GPU state that is on the move
WAKE_AFTER = 0.1  # by then a keeper that is not stopped has reported
UNDYING_AFTER = 5.0  # from the first SIGKILL
MAX_NAMED = 4
HEAD_START = 0.02  # watching a new job waits this long, so that it does not slow the start


class _Cancellable(Protocol):
    def cancel(self) -> object: ...


class Supervisor:
    def __init__(self, ledger: Ledger, receipts: Receipts, spawn: Spawn) -> None:
        self._ledger, self._table, self._receipts, self._spawn = ledger, ledger.table, receipts, spawn
        self._pending: dict[int, list[_Cancellable]] = {}  # each job's watches, timers and tasks
        self._stopping: set[int] = set()
        self._trees: dict[int, Tree] = {}

    def watch(self, job: Job) -> None:
        for pending in self._pending.pop(job.id, ()):
            pending.cancel()
        if lifecycle.has_lease(job) or (job.live and job.spec.client):
            # After the reply has gone out: a death is seen just as well by a watch that begins later.
            age = procfs.now().wall - (job.started or job.submitted)
            delay = HEAD_START - age if 0 <= age < HEAD_START else 0
            self._pending[job.id] = [asyncio.get_running_loop().call_later(delay, self._begin_watching, job)]
        else:
            self._stopping.discard(job.id)
            self._trees.pop(job.id, None)

    def _begin_watching(self, job: Job) -> None:
        pending, lease, demand = self._pending[job.id], job.lease, job.spec.demand
        if lease is None:
            assert job.spec.client
            on_death = partial(self._send, events.WaiterGone(job))
            pending.append(pidfd.Watch([job.spec.client], on_death))
            if job.spec.script:
                pending.append(pidfd.Watch(job.spec.script, on_death))
            return
        pending.append(pidfd.Watch(lease.holders, partial(self._on_holders_gone, job)))
        if lease.command and not job.lingering:
            was_alive = pidfd.alive(lease.command)
            pending.append(pidfd.Watch([lease.command], partial(self._on_exit, job, was_alive)))
        if job.lingering and lifecycle.is_running(job):
            pending.append(self._spawn(self._await_containers(job)))
        if job.suspension and lifecycle.is_suspended(job):
            on_death = partial(self._send, events.SuspendedProcessGone(job))
            pending.append(pidfd.Watch([job.suspension.process], on_death))
        if lease.deadline is not None and not time_limits.clock_is_stopped(job):
            left = lease.deadline - procfs.now().uptime
            self._later(job, left, partial(self._send, events.TimeUp(job)))
            if demand.signal and not job.warned:
                self._later(job, left - demand.signal_before, partial(self._send, events.WarningDue(job)))

    async def _await_containers(self, job: Job) -> None:
        assert job.lease
        await self._tree(job).await_containers()
        self._send(events.ContainersGone(job, oom.cause(*job.lease.cgroups)))

    def _send(self, event: events.Event) -> None:
        self._ledger.handle(event)

    def _later(self, job: Job, seconds: float, action: Callable[[], None]) -> None:
        self._pending[job.id].append(asyncio.get_running_loop().call_later(seconds, action))

    def _tree(self, job: Job) -> Tree:
        return self._trees.setdefault(job.id, Tree(job))

    def warn(self, job: Job) -> None:
        assert job.spec.demand.signal
        self._pending[job.id].append(self._spawn(self._tree(job).warn(job.spec.demand.signal)))

    def _on_holders_gone(self, job: Job) -> None:
        receipt = self._receipts.read(job) if job.spec.batch and not job.exited else None
        if receipt and receipt.status is not None:
            self._report_for_keeper(job, receipt.status)
        self._send(events.HoldersGone(job))

    def _on_exit(self, job: Job, was_alive: bool) -> None:
        """The command has ended, and its keeper is about to say how."""
        assert job.lease
        if was_alive:
            self._send(events.SeenRunning(job))
        self._send(events.CommandExited(job))
        self._later(job, WAKE_AFTER, partial(pidfd.send, job.lease.holders[0], signal.SIGCONT))
        self._later(job, KEEPER_PATIENCE, partial(self._stand_in_for_keeper, job))

    def _stand_in_for_keeper(self, job: Job) -> None:
        """The keeper is stuck, as on a log that hangs. The kernel has the status, or else the receipt."""
        assert job.lease
        assert job.lease.command
        status = procfs.exit_status(job.lease.command)
        if status is None and (receipt := self._receipts.read(job)):
            status = receipt.status
        if status is None:
            self._send(events.ExitStatusLost(job))
        else:
            self._report_for_keeper(job, status)

    def _report_for_keeper(self, job: Job, status: int) -> None:
        report = KeeperReport(exit_code=status) if status >= 0 else KeeperReport(signal=-status)
        if status and job.lease:
            report = replace(report, out_of_ram=oom.cause(*job.lease.cgroups))
        if job.lease:
            report = replace(report, has_containers=engines.has_containers(job.lease))
        self._send(events.KeeperReported(job, report, has_others=True))

    async def keep_track(self, period: Callable[[], float]) -> None:
        """Meter each job's RAM. Without a cgroup, this look is also the only trace of some of its processes."""
        while True:
            for job in list(self._table.state.leased.values()):
                if lifecycle.is_running(job) and lifecycle.has_processes(job):
                    await self._look_at(job)
            if not self._table.unwritable:
                self._send(events.SaveUsage(only_new_peaks=True))
            await asyncio.sleep(period())

    async def _look_at(self, job: Job) -> None:
        attempt, suspension = job.attempt, job.suspension
        resident = await self._tree(job).remember()
        if resident and job.live and job.attempt == attempt:
            self._send(events.SeenRunning(job))
            if not (suspension or job.suspension):  # or its GPU state would count
                self._send(events.RamMeasured(job, resident))

    def stop(self, job: Job) -> None:
        if lifecycle.is_ending(job) and lifecycle.has_processes(job) and job.id not in self._stopping:
            self._stopping.add(job.id)
            self._pending[job.id].append(self._spawn(self._stop(job)))

    async def _stop(self, job: Job) -> None:
        """SIGTERM, the grace period, then SIGKILL, until no process is left."""
        assert job.lease
        keeper, processes = job.lease.holders[0], self._tree(job)
        # The keeper may be stopped with its command. If it has died, its gpuctl reaps in its place.
        reaper = keeper if pidfd.alive(keeper) else job.spec.client
        pidfd.send(reaper or keeper, signal.SIGCONT)
        await self._wait_for_disk(job)
        await self._wait_for_gpu_state(job)
        await processes.terminate(partial(self._before_first_signal, job))
        if processes.has_reached_a_handler:
            self._send(events.SignalHandled(job))
        while not await processes.await_end(lambda: job.kill_at or 0, UNDYING_AFTER):
            if survivors := processes.survivors():
                self._send(events.WillNotDie(job, _names(survivors)))
        # Usually the keeper's report ends the job, and with it this task, before the wait is over.
        if not job.exited:
            await pidfd.any_death([keeper], KEEPER_PATIENCE)
        self._send(events.ProcessesGone(job))

    async def _wait_for_disk(self, job: Job) -> None:
        if not supervision.must_wait_for_disk(self._table, job):
            return
        while supervision.must_wait_for_disk(self._table, job):
            await asyncio.sleep(DISK_SECONDS)
        self._send(events.SignalWasDelayed(job))

    async def _wait_for_gpu_state(self, job: Job) -> None:
        """A job cannot save its work while its GPU state is on the move."""
        if not lifecycle.is_moving(job):
            return
        while lifecycle.is_moving(job) and supervision.may_wait_for_gpu_state(job, procfs.now()):
            await asyncio.sleep(MOVE_SECONDS)
        if supervision.may_wait_for_gpu_state(job, procfs.now()):
            self._send(events.SignalWasDelayed(job))

    def _before_first_signal(self, job: Job) -> None:
        if job.lease and job.lease.command and pidfd.alive(job.lease.command):
            self._send(events.SignalReachesCommand(job))


def _names(processes: list[procfs.Stat]) -> str:
    return ", ".join(f"{printable(each.name)} (pid {each.process.pid})" for each in processes[:MAX_NAMED])
