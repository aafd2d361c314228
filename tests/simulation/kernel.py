"""Processes, signals, pidfds and cgroups. A program is a generator that yields how long it sleeps, unless woken."""

import itertools
import math
import signal

from gpuctl.protocol.units import GIB
from gpud.core.state.model import Now, Process
from gpud.host.process.procfs import Stat

FIRST_PID = 1 << 23  # above any real one, so that a signal which got past the fakes would reach nobody
FOOTPRINT = 2 * GIB  # of most processes, on each of their GPUs
PIDS = 400  # few, so that they are used again


class Proc:
    def __init__(self, identity, role, uid, parent):
        self.identity, self.pid, self.role, self.uid, self.parent = identity, identity.pid, role, uid, parent
        self.cgroup = parent.cgroup if parent else "/user.slice"
        self.tenure = parent.tenure if parent else None
        self.key = parent.key if parent else None  # GPUD_JOB_KEY, in its environment
        self.children = []
        self.status = None  # once it is dead: the exit status, or minus the signal
        self.lingers = 0.0  # after a SIGTERM
        self.saves = False  # then it exits with 0, as a trainer does that has saved a checkpoint
        self.had_sigkill = False
        self.gpu_memory, self.saved_memory = FOOTPRINT, 0
        self.is_idle = False  # it has its GPU open, and computes nothing
        self.program, self.turn = None, 0

    @property
    def alive(self):
        return self.status is None

    def __repr__(self):
        return f"{self.role} {self.pid - FIRST_PID}"


class Kernel:
    def __init__(self, agenda, rng, trace):
        self._agenda, self._rng, self._trace = agenda, rng, trace
        self.procs, self.pidfds, self.cgroups = {}, {}, set()
        self.frozen = set()  # the names of cgroups
        self._held_signals = []  # the frozen processes whose handlers have yet to get a SIGTERM
        self._numbers = itertools.count(1 << 25)
        self.boots, self.clock_error = 0, 0.0
        self.on_death, self.on_signal = [], []
        self.boot()

    def boot(self):
        self.boots, self._booted, self._ticks = self.boots + 1, self._agenda.now, itertools.count(1)

    def halt(self):
        for proc in self.procs.values():
            proc.status = -signal.SIGKILL
        self.procs.clear()
        self.cgroups.clear()
        self.frozen.clear()

    def spawn(self, role, uid, parent=None):
        while (pid := FIRST_PID + self._rng.randrange(max(PIDS, 2 * len(self.procs)))) in self.procs:
            pass
        proc = self.procs[pid] = Proc(Process(pid, next(self._ticks)), role, uid, parent)
        if parent:
            parent.children.append(proc)
        return proc

    def run(self, proc, program):
        proc.program = program
        self.wake(proc)

    def wake(self, proc):
        slow = self._rng.random() < 0.02
        self._agenda.after(self._rng.uniform(0, 1 if slow else 0.003), self._resume, proc, proc.turn)

    def _resume(self, proc, turn):
        if not (proc.alive and proc.program and turn == proc.turn) or proc.cgroup in self.frozen:
            return
        proc.turn += 1
        try:
            if (seconds := next(proc.program)) < math.inf:
                self._agenda.after(seconds, self._resume, proc, proc.turn)
        except StopIteration as end:
            self.end(proc, end.value or 0)

    def end(self, proc, status=-signal.SIGKILL):
        if not proc.alive:
            return
        proc.status = status
        del self.procs[proc.pid]
        self._trace.event("exit", f"{proc} with {status}")
        reaper = proc.parent
        while reaper and reaper.role not in ("keeper", "gpuctl"):
            reaper = reaper.parent
        for child in proc.children:
            child.parent = reaper
            self.wake(child)
        if reaper:
            reaper.children += proc.children
        if proc.parent:
            proc.parent.children.remove(proc)
            self.wake(proc.parent)
        for listener in self.on_death:
            listener(proc)

    def signal(self, proc, number):
        """From the daemon. Inside the driver, a process may outlast even a SIGKILL for a while."""
        if number in (signal.SIGTERM, signal.SIGKILL):
            self._trace.event(signal.Signals(number).name, proc)
            proc.had_sigkill |= number == signal.SIGKILL
            for listener in self.on_signal:
                listener(proc)
            if number == signal.SIGKILL:
                self._agenda.after(self._rng.choice((0, 0, 0, 2)), self.end, proc)
            elif proc.cgroup in self.frozen and (proc.lingers or proc.saves):
                self._held_signals.append(proc)
            else:
                self._terminate(proc)

    def _terminate(self, proc):
        self._agenda.after(proc.lingers, self.end, proc, 0 if proc.saves else -signal.SIGTERM)

    def freeze(self, cgroup):
        self._trace.event("freeze", cgroup)
        self.frozen.add(cgroup)

    def thaw(self, cgroup):
        if cgroup not in self.frozen:
            return
        self._trace.event("thaw", cgroup)
        self.frozen.remove(cgroup)
        for proc in self.members(cgroup):
            self.wake(proc)
            if proc in self._held_signals:
                self._held_signals.remove(proc)
                self._terminate(proc)

    def members(self, cgroup):
        return [proc for proc in self.procs.values() if proc.cgroup == cgroup]

    def true_time(self):
        return 1.8e9 + self._agenda.now

    # What follows stands in for the functions of `procfs`, `os` and `signal` with the same names.

    def now(self):
        return Now(self.true_time() + self.clock_error, 10 + self._agenda.now - self._booted)

    def boot_id(self):
        return f"boot-{self.boots}"

    def stat(self, pid):
        proc = self.procs.get(pid)
        return proc and Stat(proc.identity, proc.role, proc.parent.pid if proc.parent else 0, False)

    def everything(self):
        return list(map(self.stat, self.procs))

    def children(self, process):
        proc = self.procs.get(process.pid)
        return [child.pid for child in proc.children] if proc and proc.identity == process else []

    def read(self, pid, name):
        if (proc := self.procs.get(pid)) is None:
            return None
        caught = "4000" if proc.lingers or proc.saves else "0"  # SIGTERM
        kib = 1024 + (proc.saved_memory >> 10)
        ram = f"VmRSS: {kib} kB\nRssAnon: {kib} kB"
        return {
            "status": f"\nUid: {proc.uid} {proc.uid} {proc.uid}\n{ram}\nSigCgt: {caught}\n",
            "wchan": "0",
            "cgroup": f"0::{proc.cgroup}\n",
            "environ": f"GPUD_JOB_KEY={proc.key}\0",
            "cmdline": f"{proc.role}\0",
        }[name].encode()

    def link(self, pid, name):
        return None

    def exit_status(self, process):
        return None  # keepers reap at once

    def pidfd_open(self, pid):
        if pid not in self.procs:
            raise ProcessLookupError
        self.pidfds[fd := next(self._numbers)] = self.procs[pid]
        return fd

    def pidfd_send_signal(self, fd, number):
        if not self.pidfds[fd].alive:
            raise ProcessLookupError
        self.signal(self.pidfds[fd], number)

    def close(self, fd):
        self.pidfds.pop(fd, None)
