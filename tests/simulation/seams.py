"""Every place where the simulation stands in for something. All the rest of gpud is real."""

import errno
import logging
import os
import re
import resource
import signal
import sqlite3
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from gpuctl.protocol import syscalls
from gpud.core.forecast import making, rehearsal
from gpud.host import threads
from gpud.host.accounts import Account
from gpud.host.isolation import containment, devfilter, oom, suspended
from gpud.host.isolation.lock import Lock
from gpud.host.process import cgroup, identity, pidfd, procfs, tree
from gpud.host.process.cgroup import Cgroup
from gpud.host.spawn import as_user
from gpud.server import daemon
from gpud.server.transport import peer
from gpud.server.workers import enforcer, notifier, suspender
from gpud.store import frames, store
from tests.simulation import gpus, keepers
from tests.simulation.suspending.callers import Caller

SNAPSHOT_AFTER = 4000
FORECASTS_MADE = 0.05  # of those that are asked for. All of them would cost more than the rest of a run
EFFORT_WITH_TURNS = 6000  # for a forecast. With a `slice` of seconds, jobs take turns until it is all spent


class Instead:
    """A module with some functions replaced. Its others are out of reach: they would act on the real machine."""

    def __init__(self, module, source=None, names="", **functions):
        constants = {name: value for name, value in vars(module).items() if isinstance(value, int | type)}
        vars(self).update(constants, **{name: getattr(source, name) for name in names.split()}, **functions)


async def _with_delay_noted(world, call):
    with world.witness.delays.waiting():
        return await world.host.loop.in_thread(call)


class Accounts:
    def __init__(self, world):
        self._world = world

    async def name(self, uid):
        """Now and then the directory is too slow."""
        if self._world.rng.random() < 0.3:
            await _with_delay_noted(self._world, lambda: None)
            return str(uid)
        return f"user{uid}"

    async def name_in_time(self, uid, patience):
        self._world.trace.reached["slow name is awaited"] += 1
        return await self._world.host.loop.in_thread(lambda: f"user{uid}")

    async def find(self, name, patience):
        account = Account(int(name[4:]), name) if re.fullmatch(r"user[0-9]{4}", name) else None
        return await self._world.host.loop.in_thread(lambda: account)

    async def group_id(self, group):
        return await self._world.host.loop.in_thread(lambda: None)


class TrendSaver:
    """No promise rests on the plots. tests/test_stored_trends.py spoils their file."""

    def __init__(self, trends, folder):
        pass

    async def run(self):
        pass

    async def save_before_exit(self):
        pass


class Containment:
    base = Cgroup("/jobs")

    def __init__(self, world):
        self._kernel, self._cgroups, self._trace = world.kernel, world.cgroups, world.trace
        self._ahead = {}  # by name, the process that waits in each cgroup

    def place(self, name, process, minors, needs=None, owner=None):
        group = self.base / name
        if self._ahead.pop(name, False) == process:
            self._trace.reached["start needs no move"] += 1
        else:
            group = self._new(group)
        self._kernel.cgroups.add(group.name)
        ram_limit = (needs or {}).get("--ram")
        self._cgroups.make(group, ram_limit)
        if process:
            group.add(process)
        return containment.Placement(group, enforced=("--ram",) if ram_limit else ())

    def place_ahead(self, name, process, owner):
        group = self.base / name
        if not self._kernel.members(group.name):
            self._kernel.cgroups.add(group.name)
            with suppress(OSError):
                group.add(process)
                self._ahead[name] = process
        return group

    def _new(self, group):
        while self._kernel.members(group.name):
            group = Cgroup(group.name + "+")
        return group

    def remove_empty(self, keep=()):
        own = {name for name in self._kernel.cgroups if self.base.contains(name)}
        left = own & ({proc.cgroup for proc in self._kernel.procs.values()} | set(keep))
        self._kernel.cgroups -= own - left
        return left


class Slices:
    def __init__(self, world):
        self._world, self._cgroups = world, world.kernel.cgroups

    def new_name(self, job):
        return f"/slices/{job}_{self._world.rng.randrange(1 << 32):x}.slice"

    def existing(self):
        return sorted(name for name in self._cgroups if name.startswith("/slices/"))

    def make(self, name, minors, needs):
        self._cgroups.add(name)
        self._world.cgroups.make(Cgroup(name), None)

    def shut(self, name):
        pass  # no container comes late here

    def remove(self, name):
        if not self._world.kernel.members(name):
            self._cgroups.discard(name)

    def share_ram(self, own, name, limit):
        pass


def _modules(package):
    return [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]


def _disk(patch, world):
    calls = "open close pwrite ftruncate posix_fallocate fsync fdatasync utime statvfs"
    for module in _modules("gpud.store"):
        patch.setattr(module, "os", Instead(os, world.disk, calls), raising=False)
        patch.setattr(module, "open", world.disk.stream, raising=False)
        patch.setattr(module, "sqlite3", Instead(sqlite3, world.disk, "connect"), raising=False)
        if hasattr(module, "fcntl"):
            patch.setattr(module, "fcntl", Instead(module.fcntl, flock=lambda *_: None))
    patch.setattr(frames, "new_marker", lambda: world.rng.randbytes(8))
    patch.setattr(store, "SNAPSHOT_AFTER", SNAPSHOT_AFTER)
    patch.setattr(daemon, "TrendSaver", TrendSaver)


def _processes(patch, world):
    kernel, real = world.kernel, threads.in_thread
    for name in ("now", "boot_id", "read", "stat", "children", "everything", "link", "exit_status"):
        patch.setattr(procfs, name, getattr(kernel, name))
    patch.setattr(pidfd, "os", Instead(os, kernel, "close"))
    patch.setattr(pidfd, "syscalls", Instead(syscalls, kernel, "pidfd_open pidfd_send_signal"))
    for module in _modules("gpud"):
        if getattr(module, "in_thread", None) is real:
            patch.setattr(module, "in_thread", lambda call: world.host.loop.in_thread(call))
    patch.setattr(tree, "in_thread", partial(_with_delay_noted, world))
    patch.setattr(as_user, "ForkServer", lambda _: keepers.ForkServer(world))
    patch.setattr(as_user, "start", lambda _, order: keepers.Courier(world, order))
    patch.setattr(as_user, "complaint", lambda courier: courier.complaint)
    patch.setattr(identity, "of", lambda _, uid, gid, groups: identity.Identity(uid, gid, groups, 0o22, (), 0, 0))
    patch.setattr(identity, "require_unconfined", lambda *_: None)
    patch.setattr(notifier, "PAUSES", (1, 3))
    patch.setattr(peer, "identify", lambda end: end.identify())
    patch.setattr(os, "geteuid", lambda: 0)
    patch.setattr(resource, "setrlimit", lambda *_: None)
    patch.setattr(resource, "getrlimit", lambda _: (1 << 16, 1 << 16))
    patch.setattr(daemon, "Accounts", lambda: Accounts(world))
    patch.setattr(daemon, "Prober", lambda _: gpus.Prober(world))


def _cgroups(patch, world):
    kernel = world.kernel

    def add(group, process):
        if not pidfd.alive(process):
            raise ProcessLookupError(errno.ESRCH, "No such process")
        if group.name not in kernel.cgroups:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        kernel.procs[process.pid].cgroup = group.name

    def kill(group):
        for proc in kernel.members(group.name):
            kernel.signal(proc, signal.SIGKILL)

    patch.setattr(Cgroup, "add", add)
    patch.setattr(Cgroup, "kill", kill)
    patch.setattr(Cgroup, "is_populated", lambda group: bool(kernel.members(group.name)))
    patch.setattr(Cgroup, "members", lambda group: {proc.identity for proc in kernel.members(group.name)})
    patch.setattr(containment, "obstacle", lambda: None)
    # What is read from the simulated /proc must not be cached for the real tests that follow in this process.
    patch.setattr(cgroup, "_mount", cgroup._mount.__wrapped__)
    patch.setattr(enforcer.Enforcer, "expect_start", lambda _: None)
    patch.setattr(enforcer, "containment_for", lambda _: Containment(world))
    patch.setattr(enforcer, "Slices", lambda *_: Slices(world))
    patch.setattr(enforcer, "_is_system_service", lambda _: False)
    patch.setattr(oom, "cause", lambda *_: None)
    patch.setattr(Lock, "lift", lambda _: False)


def _suspending(patch, world):
    patch.setattr(suspender, "Caller", partial(Caller, world))
    patch.setattr(suspender, "in_thread", partial(_with_delay_noted, world))
    patch.setattr(Cgroup, "freeze", lambda group: world.kernel.freeze(group.name))
    patch.setattr(Cgroup, "thaw", lambda group: world.kernel.thaw(group.name))
    patch.setattr(suspended, "devfilter", Instead(devfilter, world.cgroups, "only is_attached attach detach"))
    for name in ("lack_of_ram", "raise_ram_limit", "lower_ram_limit"):
        patch.setattr(suspended, name, getattr(world.cgroups, name))


def _forecasts(patch, world, part):
    make = making.make

    def now_and_then(*arguments):
        if world.rng.random() >= part:
            return None
        world.trace.reached["forecast is made"] += 1
        return make(*arguments)

    patch.setattr(making, "make", now_and_then)
    if world.theme.suspends:
        patch.setattr(rehearsal, "MAX_EFFORT", EFFORT_WITH_TURNS)


class _Log(logging.Handler):
    def __init__(self, witness):
        super().__init__()
        self._witness = witness

    def emit(self, record):
        if record.exc_info:
            self._witness.require(False, "no fault", self.format(record))


@contextmanager
def standing_in(world, forecasts_made=FORECASTS_MADE):
    with pytest.MonkeyPatch.context() as patch:
        _disk(patch, world)
        _processes(patch, world)
        _cgroups(patch, world)
        _suspending(patch, world)
        _forecasts(patch, world, forecasts_made)
        patch.setattr(logging.getLogger("gpud"), "handlers", [_Log(world.witness)])
        patch.setattr(logging.getLogger("gpud"), "propagate", False)
        yield
