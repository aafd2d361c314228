"""Finds and signals the processes of a job: those in its cgroups, and those that descend from it.

Descent serves where there is no cgroup, and for a process that has left it. The job's keeper adopts every
orphan, so all of them are below it, `setsid` or not. If the keeper is killed, gpuctl adopts them. Only if
both are gone, or for what `exec` started, do the last look and the mark in their environment have to serve.
"""

import asyncio
import math
import signal
from collections import defaultdict
from collections.abc import Callable

from gpud.core.state.model import Job, Process
from gpud.host.process import engines, pidfd, procfs, signalling
from gpud.host.process.cgroup import Cgroup
from gpud.host.threads import in_thread

MAX_WATCHED = 16  # of a job's processes at a time
LOOK_AGAIN = 0.02
RESCAN_SECONDS = 1.0


class Tree:
    def __init__(self, job: Job) -> None:
        assert job.lease
        self._job, self._keeper = job, job.lease.holders[0]
        self._cgroup = Cgroup(job.lease.cgroup) if job.lease.cgroup else None
        self._attempt, self._lease = job.attempt, job.lease
        self._known: set[Process] = set()
        self._seen: set[Process] = set()  # while the job ran
        self._termination = signalling.Termination(sent_before=job.signalled)
        self._late_at: float | None = None  # uptime

    @property
    def _containers(self) -> Cgroup | None:
        """The job may get this cgroup at any time."""
        if self._job.lease and self._job.attempt == self._attempt:
            self._lease = self._job.lease
        return Cgroup(self._lease.containers) if self._lease.containers else None

    @property
    def _cgroups(self) -> list[Cgroup]:
        return [group for group in (self._cgroup, self._containers) if group]

    def _in_docker(self) -> set[Process]:
        return self._containers.members() if self._containers else set()

    async def await_containers(self) -> None:
        """Wait until none of them runs."""
        while True:
            running = await in_thread(lambda: self._in_docker() | set(engines.of_podman(self._lease)))
            if not (running or engines.has_containers(self._lease)):
                return
            await _any_death(running, RESCAN_SECONDS)

    async def remember(self) -> int:
        """Note the job's processes, and return their resident memory."""

        def look() -> int:
            self._seen = _below({self._keeper, *self._job.guests, *self._seen}) - {self._keeper}
            everyone = self._seen | self._in_docker()
            return sum(procfs.memory(process.pid, b"VmRSS") for process in everyone)

        return await in_thread(look)

    async def warn(self, number: int) -> None:
        """Signal those that are ready for it, or else the command."""
        ready = signalling.ready_for(number, await self._members())
        command = self._job.lease.command if self._job.lease else None
        if command and not ready:
            ready = [command]
        for process in ready:
            pidfd.send(process, number)

    async def _members(self) -> list[signalling.Member]:
        processes = await self._scan()

        def inspect() -> list[signalling.Member]:
            in_docker = self._in_docker()
            return list(filter(None, (signalling.inspect(each, each in in_docker) for each in processes)))

        return await in_thread(inspect)

    async def _scan(self) -> set[Process]:
        def find() -> set[Process]:
            members = {process for group in self._cgroups for process in group.members()}
            return _descendants(self._job, self._known | self._seen) | members

        self._known = await in_thread(find)
        return self._known

    def _adopted(self) -> list[int]:
        """The keeper's children, dead or alive. Unlike a scan, this is one quick look."""
        return procfs.children(self._keeper)

    async def terminate(self, before_sending: Callable[[], None] = lambda: None) -> None:
        """Send SIGTERM to those whose turn it is. Call it again after each change: nobody gets it twice."""
        assert self._job.lease
        members = await self._members()
        before_sending()
        now, is_first = procfs.now().uptime, self._late_at is None
        if self._late_at is None:
            kill_at = now + self._job.lease.grace if self._job.kill_at is None else self._job.kill_at
            self._late_at = (now + kill_at) / 2
        for process in self._termination.due(members, late=now >= self._late_at):
            pidfd.send(process, signal.SIGTERM)
        for process in self._termination.deaf_inits(members):
            pidfd.send(process, signal.SIGKILL)
        if is_first:
            if self._cgroup and self._job.suspension:
                self._cgroup.thaw()
            for member in members:
                pidfd.send(member.process, signal.SIGCONT)

    async def await_end(self, kill_at: Callable[[], float], patience: float) -> bool:
        """After `terminate`: go on with that, and use SIGKILL from `kill_at`. False if some outlast it so long."""
        give_up_at = math.inf
        while not await self.is_empty():
            now = procfs.now().uptime
            if now < kill_at():
                await self.terminate()
                await self.changed(min(kill_at() - now, RESCAN_SECONDS))
                continue
            give_up_at = min(give_up_at, now + patience)
            if now >= give_up_at:
                return False
            self.kill()
            await self.changed(RESCAN_SECONDS)
        return True

    @property
    def has_reached_a_handler(self) -> bool:
        return self._termination.is_handled

    def kill(self) -> None:
        for group in self._cgroups:
            group.kill()
        for pid in reversed(self._adopted()):
            if (entry := procfs.stat(pid)) and entry.parent == self._keeper.pid:
                pidfd.send(entry.process, signal.SIGKILL)
        for process in self._known:
            pidfd.send(process, signal.SIGKILL)

    async def is_empty(self) -> bool:
        """A scan misses a process that forks and exits during it. So two scans must both find nothing."""
        before = self._adopted()
        if await self._scan() or await self._scan() or any(group.is_populated() for group in self._cgroups):
            return False
        return self._adopted() == before and _all_dead(before)

    def survivors(self) -> list[procfs.Stat]:
        """Those of the last scan that are still there."""
        entries = (procfs.stat(process.pid) for process in sorted(self._known, key=lambda process: process.pid))
        return [entry for entry in entries if entry and entry.process in self._known and not entry.dead]

    async def changed(self, timeout: float) -> None:
        await _any_death(self._known, timeout)


async def _any_death(processes: set[Process], timeout: float) -> None:
    if processes:
        oldest = sorted(processes, key=lambda process: (process.start, process.pid))
        await pidfd.any_death(oldest[:MAX_WATCHED], timeout)
    else:
        await asyncio.sleep(LOOK_AGAIN)


def _below(roots: set[Process]) -> set[Process]:
    """Those of `roots` that live, and their descendants. It is cheaper than a scan, and may miss a new one."""
    found, waiting = set(), list(filter(pidfd.alive, roots))
    while waiting:
        process = waiting.pop()
        if process not in found:
            found.add(process)
            entries = filter(None, map(procfs.stat, procfs.children(process)))
            waiting += [entry.process for entry in entries if entry.parent == process.pid]
    return found


def _all_dead(pids: list[int]) -> bool:
    return all((entry := procfs.stat(pid)) is not None and entry.dead for pid in pids)


def _descendants(job: Job, known: set[Process]) -> set[Process]:
    """The job's live processes. `known` are ones found before, which may since have lost their parents.

    It reads all of /proc, and an environment can block on a hung file system: call it off the loop.
    """
    assert job.lease
    assert job.lease.command
    keeper = job.lease.holders[0]
    entries = procfs.everything()
    living = {entry.process for entry in entries if not entry.dead}
    children = defaultdict(list)
    for entry in entries:
        children[entry.parent].append(entry.process)

    roots = [process for process in (job.lease.command, *job.guests, *known) if process in living]
    if keeper in living:
        roots += children[keeper.pid]
    elif job.spec.client and job.spec.client in living:
        roots += [child for child in children[job.spec.client.pid] if _is_later(child, keeper)]
    if not job.lease.cgroup and (job.guests or not living & {keeper, job.spec.client}):
        roots += [process for process in living if _is_later(process, keeper) and _is_marked(process, job)]

    found = set()
    while roots:
        process = roots.pop()
        if process not in found:
            found.add(process)
            roots += children[process.pid]
    return found & living


def _is_later(process: Process, keeper: Process) -> bool:
    """gpuctl may have older children that are not the job's, such as the `tee` of `2> >(tee log)`."""
    return (process.start, process.pid) > (keeper.start, keeper.pid)


def _is_marked(process: Process, job: Job) -> bool:
    if procfs.real_uid(process.pid) != job.spec.uid:
        return False
    return f"GPUD_JOB_KEY={job.spec.key}".encode() in (procfs.read(process.pid, "environ") or b"").split(b"\0")
