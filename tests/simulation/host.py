"""Starts the real daemon, and ends it in every way: by SIGTERM, a crash, a shutdown or a power cut."""

import signal
import traceback
from pathlib import Path
from types import SimpleNamespace

from gpud.server.daemon import Daemon, Options
from gpud.store.store import Store
from tests.simulation.clock import Crash, Loop
from tests.simulation.disk import ROOT
from tests.simulation.sockets import Listener

_NO_SYSTEMD = SimpleNamespace(watchdog_period=None, notify=lambda _: None, status=lambda _: None)


class Host:
    def __init__(self, world, settings):
        self._world, self._settings = world, settings
        self.loop = self.daemon = self.listener = None
        self.on = True
        self._left = None  # the state, after an orderly stop
        self._then = None  # what follows the daemon's end, if not a new daemon

    def on_death(self, proc):
        if self.loop:
            for fd in [fd for fd, watched in self._world.kernel.pidfds.items() if watched is proc]:
                self.loop.readable(fd)
        if self.listener:
            self.listener.hang_up(proc)

    def start(self):
        if self.on and not self.loop:
            self.loop = Loop(self._world.agenda, self._world.rng)
            self.loop.create_task(self._serve())

    async def _serve(self):
        world, listener = self._world, Listener(self.loop)
        folder = world.disk.Path(ROOT, "state")
        world.trace.event("daemon starts")
        try:
            store = Store(folder)
            left, self._left = self._left, None
            world.witness.require(left in (None, store.state.snapshot()), "kept", "a restart has changed the state")
            daemon = Daemon(Options(None, Path(ROOT, "socket"), folder, None, True), store, self._settings, _NO_SYSTEMD)
            world.witness.delays.note()
            self.daemon, self.listener = daemon, listener
            world.witness.audit_all = True
            await daemon.start(listener)
            for _ in listener.backlog:
                self.loop.readable(listener)
            await daemon.until_stopped()
            self._left = None if daemon.table.unwritable else store.state.snapshot()
        except Exception:
            world.witness.require(False, "no fault" if self.daemon else "kept", traceback.format_exc(-4))
        raise Crash

    def terminate(self, then=None):
        if self.loop and signal.SIGTERM in self.loop.signals:
            self._world.trace.event("daemon is stopped")
            self._then = then
            self.loop.call_soon(self.loop.signals[signal.SIGTERM])

    def daemon_died(self):
        world, then, self._then = self._world, self._then, None
        world.trace.event("daemon is gone")
        if self.daemon:
            world.witness.daemon_dies(self.daemon)
        if self.listener:
            self.listener.hang_up()
        self.loop.die()
        for caller in world.callers.values():
            caller.hang_up()
        self.loop = self.daemon = self.listener = None
        world.kernel.pidfds.clear()
        world.disk.daemon_died()
        world.disk.failing = False
        if then:
            then()
        else:
            world.agenda.after(world.rng.choice((0.01, 0.01, 0.5, 6)), self.start)

    def after_death(self, then):
        self._then = then

    def cut_power(self):
        if self.on:
            self._world.trace.event("power cut")
            self._halt()
            self._world.disk.cut()
            self._world.kernel.boot()

    def shut_down(self):
        """The daemon has stopped first. A container keeps its boot id."""
        world = self._world
        world.trace.event("shutdown")
        for deputy in world.deputies.values():
            deputy.leave_receipt(shutdown=True)
        self._halt()
        world.disk.write_back()
        if world.rng.random() < 0.7:
            world.kernel.boot()

    def _halt(self):
        self.switch_off()
        self._world.agenda.after(self._world.rng.uniform(0.1, 2), self._switch_on)

    def switch_off(self):
        world, self.on, self._then = self._world, False, None
        if self.loop:
            self.daemon_died()
        programs = [proc.program for proc in world.kernel.procs.values() if proc.program]
        world.kernel.halt()
        for program in programs:
            program.close()
        for deputy in world.deputies.values():
            deputy.order.may_not_run |= deputy.asked  # its start may be on disk, with --no-restart
        world.deputies.clear()
        world.callers.clear()
        world.gpus.reset()
        world.witness.halted()

    def _switch_on(self):
        self.on = True
        self.start()
