"""Moves the GPU state of jobs to RAM and back. core/suspension/steps.py says what each answer leads to."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial

from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Lease, Suspension
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.steps import Answer
from gpud.devices import cycle
from gpud.devices.caller import Caller
from gpud.host.isolation import suspended
from gpud.host.process import pidfd, procfs
from gpud.host.threads import in_thread
from gpud.server.ledger import Ledger
from gpud.server.workers.poller import Poller
from gpud.server.workers.tasks import Spawn

FRESH_SECONDS = 3.0  # a reading that takes longer is too old to restore on
FIRST_PAUSE, LAST_PAUSE = 0.25, 30.0  # between the calls for a move that is stuck
DISK_SECONDS = 1.0
PROGRESS_SECONDS = 0.5


async def lack_of_ram(table: Table, job: Job, memory: int) -> str | None:
    """Other saves that are under way have yet to take some of theirs."""
    assert job.lease
    for other in table.state.suspended.values():
        if other is not job and other.suspension and other.suspension.step == "suspending":
            memory += int(other.suspension.memory * (1 - table.moved.get(other.id, 0)))
    return await in_thread(partial(suspended.lack_of_ram, job.lease, memory))


def _anonymous_ram(suspension: Suspension) -> int:
    return procfs.memory(suspension.process.pid, b"RssAnon")


class Suspender:
    def __init__(self, ledger: Ledger, poller: Poller, shelter: Callable[[int], bool], spawn: Spawn) -> None:
        self._ledger, self._table = ledger, ledger.table
        self._poller, self._shelter, self._spawn = poller, shelter, spawn
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def move(self, job: Job) -> None:
        if job.id not in self._tasks or self._tasks[job.id].done():
            self._tasks[job.id] = self._spawn(self._move(job))

    def clean_up(self, job: Job) -> None:
        """The job, or its attempt, is over."""
        if task := self._tasks.pop(job.id, None):
            task.cancel()

    async def _move(self, job: Job) -> None:
        pause = FIRST_PAUSE
        while job.suspension and job.lease and lifecycle.is_moving(job):
            lease, suspension = job.lease, job.suspension
            await self._await_earlier_caller(suspension)
            answer = await self._prepare(job, lease, suspension) or await self._call(job, suspension)
            await self._conclude(job, lease, answer)
            if lifecycle.is_moving(job) and job.suspension.trouble:
                await asyncio.sleep(pause)
                pause = min(2 * pause, LAST_PAUSE)

    async def _await_earlier_caller(self, suspension: Suspension) -> None:
        """That of an earlier daemon finishes its call, and then leaves."""
        if suspension.caller:
            await pidfd.any_death([suspension.caller], max(0, suspension.caller_deadline - procfs.now().uptime))
            pidfd.send(suspension.caller, signal.SIGKILL)

    async def _prepare(self, job: Job, lease: Lease, suspension: Suspension) -> Answer | None:
        """An answer means that the driver is not to be called."""
        while not self._ledger.catch_up():
            await asyncio.sleep(DISK_SECONDS)
        problem = await in_thread(partial(suspended.reopen, lease))
        if not (problem or suspension.memory):
            return Answer("saved" if steps.should_save(job) else "running")  # there is nothing to move
        if not (problem or pidfd.alive(suspension.process)):
            return Answer("gone")
        if suspension.step == "suspending" and not suspension.calls:
            # The process may have grown since the reading, so the limit allows for all of the GPU.
            most = (job.spec.demand.ram or 0) + (self._table.state.gpus[suspension.gpu.uuid].memory_total or 0)
            problem = problem or await lack_of_ram(self._table, job, suspension.memory)
            problem = problem or await in_thread(partial(suspended.raise_ram_limit, lease, most + suspended.SPARE_RAM))
        return Answer(None, problem) if problem else None

    async def _call(self, job: Job, suspension: Suspension) -> Answer:
        try:
            caller = await in_thread(partial(Caller, suspension.process, job.spec.uid, self._shelter))
        except OSError as error:
            return Answer(None, f"no process could be started to call the driver ({error.strerror})")
        timeout = self._poller.settings.driver_timeout
        progress = self._spawn(self._follow_progress(job, suspension))
        try:
            deadline = procfs.now().uptime + 2 * cycle.longest(suspension, timeout)
            self._ledger.handle(events.CallDriver(job, caller.process, deadline))
            calls = cycle.Cycle(caller, suspension, timeout)
            return await (calls.save() if steps.should_save(job) else calls.go_on(partial(self._lack_of_room, job)))
        except Refusal as refusal:
            return Answer(None, refusal.message)
        finally:
            progress.cancel()
            caller.close()

    async def _lack_of_room(self, job: Job) -> str | None:
        if job.suspension is None or job.suspension.step != "resuming":
            return "the save was called off"
        if not await self._poller.fresh(FRESH_SECONDS):
            return "the NVIDIA driver is slow to answer"
        return steps.lack_of_room(self._table, job)

    async def _conclude(self, job: Job, lease: Lease, answer: Answer) -> None:
        problem = None
        if steps.gives_up_gpu(job, answer):
            problem = await in_thread(partial(suspended.shut, lease, freeze=steps.is_frozen(job)))
        elif steps.runs_after(job, answer):
            await in_thread(partial(suspended.lower_ram_limit, lease, job.spec.demand.ram or 0))
        self._ledger.handle(events.DriverAnswered(job, answer, problem))

    async def _follow_progress(self, job: Job, suspension: Suspension) -> None:
        """A save shows in the process's RAM. A restore shows there too, or else on the GPU."""
        before, earlier = _anonymous_ram(suspension), self._table.moved.get(job.id, 0)
        while suspension.memory:
            moved = _anonymous_ram(suspension) - before
            if suspension.step == "resuming":
                moved = max(-moved, eligibility.memory_of(self._table, job))
            self._ledger.handle(events.StateMoved(job, min(1, earlier + max(0, moved) / suspension.memory)))
            await asyncio.sleep(PROGRESS_SECONDS)
