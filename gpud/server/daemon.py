"""Joins the parts into a running daemon."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gpuctl.protocol.wire import Refusal
from gpud import settings as settings_file
from gpud.core import events
from gpud.core.effects import Effect
from gpud.core.engine import Engine
from gpud.core.state.records import Record
from gpud.devices.prober import Prober
from gpud.host.accounts import Accounts
from gpud.host.process import pidfd, procfs
from gpud.host.systemd import Systemd
from gpud.server import views
from gpud.server.counters import Counters
from gpud.server.history_pages import HistoryPages
from gpud.server.ledger import Ledger
from gpud.server.storage import Storage
from gpud.server.transport import peer
from gpud.server.transport.connection import Connection
from gpud.server.transport.pacing import Pacer
from gpud.server.transport.quota import Quota
from gpud.server.trend_saver import TrendSaver
from gpud.server.verbs import leasing, routes
from gpud.server.verbs.context import Parts
from gpud.server.workers.archiver import Archiver
from gpud.server.workers.booking_mail import BookingMail
from gpud.server.workers.capper import Capper
from gpud.server.workers.containers import Containers
from gpud.server.workers.dispatch import Dispatcher
from gpud.server.workers.enforcer import Enforcer
from gpud.server.workers.forecaster import Forecaster
from gpud.server.workers.launcher import Launcher
from gpud.server.workers.notices import Notices
from gpud.server.workers.notifier import Notifier
from gpud.server.workers.poller import Poller
from gpud.server.workers.supervisor import Supervisor
from gpud.server.workers.suspender import Suspender
from gpud.server.workers.tasks import Tasks
from gpud.settings import Settings
from gpud.store.store import Store

log = logging.getLogger(__name__)

FIRST_READING_PATIENCE = 3.0
TICK_SECONDS = 1.0
CHECKPOINT_SECONDS = 300.0
MAX_PER_USER = 4096


def _descriptors_per_user() -> int:
    """Raise the limit on descriptors. Returns how many connections and jobs one user may have, so others get some."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return min(MAX_PER_USER, hard // 12)


@dataclass(frozen=True)
class Options:
    config: Path | None
    socket: Path
    state_dir: Path
    simulate: str | None
    shared: bool  # whether it serves everyone, or only its own user
    log_prefix: bytes | None = None


class Daemon:
    def __init__(self, options: Options, store: Store, settings: Settings, systemd: Systemd) -> None:
        self._config, self._systemd = options.config, systemd
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._quotas: defaultdict[int, Quota] = defaultdict(Quota)
        self._spawn = spawn = Tasks().spawn
        self._prober = Prober(options.simulate)

        self.ledger = ledger = Ledger(store, Engine(store.state, settings.policy, _descriptors_per_user()))
        self.table = table = ledger.table
        forecaster = Forecaster(table, spawn)
        accounts, notices, pacer = Accounts(), Notices(table, forecaster, spawn), Pacer()
        poller = Poller(ledger, notices, self._prober, accounts, settings)
        self._trend_saver = TrendSaver(poller.trends, store.folder)
        self._enforcer = Enforcer(table, settings, options.state_dir, options.shared, spawn)
        self._containers = Containers(ledger, self._enforcer.slices, spawn)
        self._launcher = Launcher(ledger, self._enforcer, store.folder, options.socket, spawn)
        launches = self._launcher.launches
        self._supervisor = Supervisor(ledger, self._launcher.receipts, spawn)
        self._notifier = Notifier(ledger, launches, lambda: poller.settings, spawn)
        self._archiver = Archiver(ledger, store, launches, lambda: poller.settings.keep_history)
        mail = BookingMail(lambda: poller.settings, spawn)
        suspender = Suspender(ledger, poller, self._enforcer.shelter, spawn)
        capper = Capper(ledger, self._enforcer)
        self._dispatcher = Dispatcher(
            ledger,
            poller,
            self._launcher,
            self._supervisor,
            suspender,
            self._enforcer,
            notices,
            self._notifier,
            mail,
            capper,
        )
        self._parts = Parts(
            ledger=ledger,
            poller=poller,
            notices=notices,
            forecaster=forecaster,
            accounts=accounts,
            enforcer=self._enforcer,
            containers=self._containers,
            capper=capper,
            launches=launches,
            storage=Storage(store, launches),
            archiver=self._archiver,
            history=HistoryPages(store.state, store.history, pacer),
            pacer=pacer,
            counters=Counters(table),
            log_prefix=options.log_prefix,
        )
        ledger.before_sync = poller.read_ahead
        ledger.after_step = self._after_step

    def _after_step(self, records: list[Record], effects: list[Effect]) -> None:
        for effect in effects:
            self._dispatcher.carry_out(effect)
        for record in records:
            self._parts.counters.count(record)
        if records:
            self._containers.retire_unused()
            self._parts.changed.set()
            self._parts.changed.clear()

    def _what_the_last_daemon_left(self) -> events.DaemonStarted:
        receipts, dead_commands = {}, set()
        for job in self.table.state.leased.values():
            if job.spec.batch and (receipt := self._launcher.receipts.read(job)):
                receipts[job.id] = receipt
            if job.lease and job.lease.command and not pidfd.alive(job.lease.command):
                dead_commands.add(job.id)
        return events.DaemonStarted(procfs.boot_id(), receipts, frozenset(dead_commands))

    async def start(self, listening: socket.socket) -> None:
        """Settle what the last daemon left, read the GPUs, and begin to answer."""
        # A daemon that limps on with a broken part could double-book. A restart harms no job.
        self._loop.set_exception_handler(self._on_error)
        self._loop.add_signal_handler(signal.SIGTERM, self.stop)
        self._loop.add_signal_handler(signal.SIGINT, self.stop)
        self._loop.add_signal_handler(signal.SIGHUP, lambda: self._spawn(self._reload()))
        self.ledger.handle(self._what_the_last_daemon_left())
        self._spawn(self._notifier.run())
        self._spawn(self._trend_saver.run())
        self._spawn(self._parts.poller.run())
        await self._parts.poller.fresh(FIRST_READING_PATIENCE)
        await self._enforcer.configure(self._parts.settings)
        self._listen(listening)
        self._spawn(self._tick())
        self._spawn(self._enforcer.keep_trying())
        self._spawn(self._containers.run())
        self._spawn(self._parts.capper.keep_caps())
        self._spawn(self._checkpoint())
        self._spawn(self._archiver.run())
        self._spawn(self._supervisor.keep_track(lambda: self._parts.settings.poll))
        self._show_status()
        self._systemd.notify("READY=1")

    def _show_status(self) -> None:
        parts = [views.status_line(self.table), *self._enforcer.warnings(), self._archiver.problem]
        self._systemd.status("; ".join(filter(None, parts)))

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def until_stopped(self) -> None:
        try:
            await self._stopped
        finally:
            self._systemd.notify("STOPPING=1")
            self._prober.let_go()
        await self._enforcer.remove_empty_cgroups()
        await self._trend_saver.save_before_exit()
        self._archiver.age()
        self.ledger.handle(events.SaveUsage())
        # As the journal's last frame, this also keeps damage to the one before from passing for a torn write.
        self.ledger.handle(events.Note("stopped", "gpud stopped; running jobs go on"))

    def _on_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(context.get("exception") or RuntimeError(context["message"]))

    def _listen(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        try:
            self._spawn(self._serve(listening.accept()[0]))
        except BlockingIOError:
            pass
        except OSError as error:
            log.error("cannot accept a connection: %s", error)
            self._loop.remove_reader(listening)
            self._loop.call_later(1, self._listen, listening)

    async def _serve(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        try:
            caller = peer.identify(sock.fileno())
        except OSError as error:
            log.error("cannot identify a caller: %s", error)
            sock.close()
            return
        uid, most = caller.uid, self.table.max_watched
        quota = self._quotas[uid]
        connection = Connection(sock, caller, quota, partial(leasing.expect_ask, self._parts))
        quota.connections += 1
        try:
            if os.geteuid() != 0 and uid not in (0, os.geteuid()):
                connection.refuse(Refusal("cannot use this daemon: it is private", "use `gpud try`", "denied"))
            elif quota.connections > most:
                why = f"cannot accept a connection: you have {most} open already"
                connection.refuse(Refusal(why, "wait until some of your jobs have ended", "limit"))
            else:
                await connection.serve(partial(routes.answer, self._parts))
        finally:
            quota.connections -= 1
            connection.close()

    async def _tick(self) -> None:
        period = self._systemd.watchdog_period
        while True:
            if period:
                self._systemd.notify("WATCHDOG=1")
            self.ledger.catch_up()
            self._archiver.tick()
            self._enforcer.tick()
            self._containers.tick()
            self._launcher.tick()
            self._show_status()
            await asyncio.sleep(min(TICK_SECONDS, period or TICK_SECONDS))

    async def _checkpoint(self) -> None:
        while True:
            await asyncio.sleep(CHECKPOINT_SECONDS)
            if not self.table.unwritable:
                self.ledger.handle(events.SaveUsage())

    async def _reload(self) -> None:
        self._systemd.notify("RELOADING=1")
        try:
            settings = settings_file.load(self._config)
        except Refusal as refusal:
            text = f"the old settings stay: {refusal.message}; {refusal.hint}"
        else:
            self._parts.poller.settings = settings
            self.ledger.handle(events.SettingsChanged(settings.policy))
            await self._enforcer.configure(settings)
            text = "the settings were reloaded"
        self.ledger.handle(events.Note("settings", text))
        self._systemd.notify("READY=1")
