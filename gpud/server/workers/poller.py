"""Reads the GPUs, now and then and whenever a job may be able to start. Each reading is a round of scheduling."""

import asyncio
from dataclasses import replace

from gpud.core import events
from gpud.core.gpus import readings
from gpud.core.state.model import GpuProcess, Reading
from gpud.core.state.records import Ended, Queued, Record, Requeued
from gpud.devices.prober import Prober
from gpud.host.accounts import Accounts
from gpud.host.process import procfs
from gpud.server.ledger import Ledger
from gpud.server.trends import Trends
from gpud.server.workers.notices import Notices
from gpud.settings import Settings

SLOW_SECONDS = 3.0
STALE_SECONDS = 0.25
BETWEEN_ROUNDS = 0.002  # where one was cut short, for others to have a turn
# Seconds from one to the next, while no job has a GPU. It only gives the next job's energy a starting point.
FULL_READING_WHEN_IDLE = 120.0
# While jobs are being started, rounds are this far apart. In a sweep of short tasks, one then serves several.
BETWEEN_BUSY_ROUNDS = 0.03
FIRST_RECHECK = 0.02  # of a GPU whose last job has not quite left it; it doubles up to `poll`


class Poller:
    def __init__(
        self, ledger: Ledger, notices: Notices, prober: Prober, accounts: Accounts, settings: Settings
    ) -> None:
        self._ledger, self._table = ledger, ledger.table
        self._notices, self._prober, self._accounts = notices, prober, accounts
        self.settings = settings
        self.trends = Trends()
        self._loop = asyncio.get_running_loop()
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[None] = self._loop.create_future()  # done after the next reading to begin
        self._begun: float | None = None  # when the round that is under way began
        self._recheck = FIRST_RECHECK
        self._early: int | None = None  # what `next_event` was when the next round's reading was begun
        self._early_at = 0.0
        self._last_full = float("-inf")  # when the last full reading began
        self._last_round = float("-inf")  # when the last round ended
        self._is_awaited = False  # whether anything but the clock has called for the next reading

    def read_ahead(self, records: list[Record]) -> None:
        """If these records will call for a reading, the probe takes it while the disk syncs them."""
        if self._begun is not None or self._early is not None or self._is_full_due(is_awaited=True):
            return
        if self._rest() > 0:
            return
        state = self._table.state
        has_new_waiter = any(isinstance(record, Queued) and record.spec.client for record in records)
        has_hand_off = state.queue and any(isinstance(record, Ended | Requeued) for record in records)
        if (has_new_waiter or has_hand_off) and self._prober.begin():
            self._early, self._early_at = state.next_event, self._loop.time()
            self.wake()

    def wake(self) -> None:
        self._is_awaited = True
        self._wanted.set()

    def _is_full_due(self, is_awaited: bool) -> bool:
        """A full reading adds the energy, and takes ten times as long. A job waits for one only if it is overdue."""
        pace = self.settings.poll if self._table.state.leased else FULL_READING_WHEN_IDLE
        if is_awaited:
            pace += self.settings.poll
        return self._loop.time() - self._last_full >= pace

    def read_until_empty(self) -> None:
        self._recheck = FIRST_RECHECK
        is_being_read = self._early is not None and self._early >= self._table.state.next_event
        if not is_being_read:
            self._loop.call_later(
                0 if self._table.state.queue or self._table.state.suspended else FIRST_RECHECK, self.wake
            )

    async def fresh(self, patience: float) -> bool:
        """Wait for a new reading. False if that takes longer than `patience`."""
        self.wake()
        reading = self._next
        spent = 0 if self._begun is None else self._loop.time() - self._begun
        if spent < patience:
            await asyncio.wait([reading], timeout=patience - spent)
        return reading.done()

    async def let_go(self, patience: float) -> bool:
        """Whether NVML was closed in time. Inside a hung driver, the probe cannot die."""
        deadline = self._loop.time() + patience
        await self.fresh(1)
        if self._table.state.out_of_service.let_go:
            self._prober.let_go()
        while not self._prober.is_closed and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        return self._prober.is_closed

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            done, self._next = self._next, self._loop.create_future()
            await self._round()
            while self._table.round_was_cut:
                await asyncio.sleep(BETWEEN_ROUNDS)
                await self._round()
            done.set_result(None)
            timer = self._loop.call_later(self._pause(), self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
            if self._early is None and (rest := self._rest()) > 0:
                await asyncio.sleep(rest)

    def _rest(self) -> float:
        return self._last_round + BETWEEN_BUSY_ROUNDS - self._loop.time() if self._table.offers else 0

    async def _round(self) -> None:
        state, newcomers = self._table.state, set(self._notices.unjudged)
        self._begun = self._loop.time()
        # A reading that was begun early is too old to grant on if the sync was slow.
        is_stale = self._early is not None and self._begun > self._early_at + STALE_SECONDS
        before_event, before_job = self._early or state.next_event, state.next_job
        is_full = self._early is None and self._is_full_due(self._is_awaited)
        if is_full:
            self._last_full = self._begun
        self._early, self._is_awaited = None, False
        reading = await self._read(is_full)
        self._ledger.handle(events.GpusRead(reading, before_event, before_job, is_stale))
        self.trends.take_in(self._table.samples, procfs.now().wall)
        if is_stale:
            await self._round()
            return
        self._begun, self._last_round = None, self._loop.time()
        self._notices.unjudged -= newcomers

    async def _read(self, is_full: bool) -> Reading:
        if self._table.state.out_of_service.let_go:
            self._prober.let_go()
            return Reading(problem=readings.LET_GO)
        slow = self._loop.call_later(SLOW_SECONDS, self._ledger.handle, events.ReadingIsSlow())
        reading = await self._prober.read(self.settings.driver_timeout, is_full)
        samples = []
        for sample in reading.samples:
            named = [await self._with_user(process) for process in sample.processes or ()]
            samples.append(replace(sample, processes=tuple(named)) if named else sample)
        slow.cancel()
        return replace(reading, samples=tuple(samples))

    async def _with_user(self, process: GpuProcess) -> GpuProcess:
        if process.uid is None:
            return process
        return replace(process, user=await self._accounts.name(process.uid))

    def _pause(self) -> float:
        now = procfs.now()
        pauses = [self.settings.poll, *(offer.expires - now.uptime for offer in self._table.offers.values())]
        pauses.append(max(BETWEEN_ROUNDS, self._table.next_round - now.wall))
        if self._table.state.vacancies:
            pauses.append(self._recheck)
            self._recheck = min(2 * self._recheck, self.settings.poll)
        return min(pauses)
