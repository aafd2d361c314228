"""Chooses which of a job's processes get a signal, so that each program hears it once and can save its work.

Signalling all of them would not do. A data loader's workers die of SIGTERM, and their trainer then fails while it
saves. A launcher that passes the signal on would make it arrive twice. So the signal goes from the top down:

- A program with a handler is in charge of its children, as it is after a plain `kill`.
- Any other process cannot pass the signal on, so its children get it too.
- Nor can a shell pass it to the command that it is waiting for: a trap runs only after that command.
- torchrun, accelerate and `timeout` would pass it on to the loader's workers too. So what they have started gets
  it in their place, and they end by themselves.
- A container gets it directly, and its engine's programs are left to end by themselves. They would pass the signal on
  a second time, or stop the container after ten seconds, or take its files away.
"""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gpud.core.state.model import Process
from gpud.host.process import engines, procfs

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ksh93", "mksh", "ash", "busybox")
_BLUNT_LAUNCHERS = ("pt_elastic", "torchrun", "accelerate", "accelerate-laun", "timeout")  # as /proc has them


@dataclass(frozen=True)
class Member:
    """One process of a job."""

    process: Process
    parent: int
    name: str
    is_shell: bool
    handled: frozenset[int]
    ignored: frozenset[int]
    input: str | None  # what its stdin is, as in "pipe:[123]"
    outputs: tuple[str | None, ...]
    in_docker: bool = False
    namespace: str | None = None  # of its pid, if that is not the daemon's
    is_init: bool = False  # it has pid 1 there


def inspect(process: Process, in_docker: bool = False) -> Member | None:
    """None if it has gone. It reads /proc: call it off the loop."""
    pid = process.pid
    if (entry := procfs.stat_of(process)) is None:
        return None
    # A script with a #! line takes the script's name, so the program behind it is asked too.
    is_shell = entry.name in _SHELLS or os.path.basename(procfs.link(pid, "exe") or "") in _SHELLS
    handled = procfs.signals(pid, b"SigCgt")
    if not is_shell:
        handled |= procfs.signals(pid, b"SigBlk")  # it takes them with sigwait; a shell blocks them only to fork
        if b"sigtimedwait" in (procfs.read(pid, "wchan") or b""):  # within sigwait, they do not show as blocked
            handled |= {signal.SIGTERM}
    outputs = (procfs.link(pid, "fd/1"), procfs.link(pid, "fd/2"))
    ignored = procfs.signals(pid, b"SigIgn")
    inner_pids = (procfs.status(pid, b"NSpid") or [])[1:]
    return Member(
        process,
        entry.parent,
        entry.name,
        is_shell,
        handled,
        ignored,
        procfs.link(pid, "fd/0"),
        outputs,
        in_docker,
        namespace=procfs.link(pid, "ns/pid") if inner_pids else None,
        is_init=inner_pids[-1:] == [1],
    )


def _is_engines(member: Member, names: tuple[str, ...]) -> bool:
    return member.name in names and not (member.in_docker or member.namespace)


class _Family:
    def __init__(self, members: Iterable[Member]) -> None:
        self.members = sorted(members, key=lambda member: (member.process.start, member.process.pid))
        pids = {member.process.pid for member in self.members}
        self.roots = [member for member in self.members if member.parent not in pids]
        self._children = defaultdict(list)
        self._writers = defaultdict(set)
        for member in self.members:
            self._children[member.parent].append(member)
            for output in member.outputs:
                self._writers[output].add(member.process)

        monitors = [member for member in self.members if _is_engines(member, (engines.MONITOR,))]
        self.has_containers = bool(monitors) or any(member.in_docker for member in self.members)
        self.has_clients = any(_is_engines(member, engines.CLIENTS) for member in self.members)

    def children(self, member: Member) -> list[Member]:
        return self._children[member.process.pid]

    def has_a_handler_within(self, top: Member) -> bool:
        waiting = [top]
        while waiting:
            member = waiting.pop()
            if signal.SIGTERM in member.handled:
                return True
            waiting += self.children(member)
        return False

    def reads_from_another(self, member: Member) -> bool:
        return (member.input or "").startswith("pipe:") and bool(self._writers[member.input] - {member.process})


def _is_in_background(child: Member, shell: Member) -> bool:
    """A script starts `command &` with SIGINT and SIGQUIT ignored, and with no input."""
    if signal.SIGINT in shell.ignored:  # then every child ignores it
        return child.input == os.devnull and shell.input != os.devnull
    if child.is_shell:  # bash always ignores SIGQUIT
        return signal.SIGINT in child.ignored
    return signal.SIGQUIT in child.ignored


def _may_pass_on(number: int, parent: Member, child: Member) -> bool:
    return number in parent.handled and (not parent.is_shell or _is_in_background(child, parent))


def ready_for(number: int, members: Iterable[Member]) -> list[Process]:
    """Who gets a warning. It would kill a process with no handler, such as the shell of a run.sh."""
    family = _Family(members)
    ready, reached = [], list(family.roots)
    while reached:
        member = reached.pop(0)
        if family.has_containers and _is_engines(member, engines.CLIENTS + engines.HELPERS):
            reached += family.children(member)
            continue
        # With a trap on EXIT, bash catches every deadly signal, even this one, and then dies of it all the same.
        only_cleans_up = member.is_shell and signal.SIGVTALRM in member.handled
        if number in member.handled and not only_cleans_up:
            ready.append(member.process)
        for child in family.children(member):
            if only_cleans_up or not _may_pass_on(number, member, child):
                reached.append(child)
    return ready


class Termination:
    """SIGTERM for one job. Ask `due` again whenever a process has ended, since it may have left orphans."""

    def __init__(self, *, sent_before: bool = False) -> None:
        """`sent_before`: an earlier daemon has begun, so whoever has a handler may be saving just now."""
        self._sent_before = sent_before
        self._first: set[Process] | None = None
        self._signalled: set[Process] = set()
        self._entrusted: set[Process] = set()  # their parents may have passed it on
        self._passed_by: set[Process] = set()  # launchers whose ranks got it in their place
        self._had_containers = False
        self.is_handled = sent_before  # whether it has reached a handler

    def due(self, members: Iterable[Member], *, late: bool) -> list[Process]:
        """Those to signal now, parents first: a script that saw its child die would run its next line.

        A launcher that had a handler and has exited may or may not have passed the signal on. Its orphans get it
        only once it is `late`.
        """
        family = _Family(members)
        if self._first is None:
            self._first = {member.process for member in family.members}
            if self._sent_before:
                self._signalled = {member.process for member in family.members if signal.SIGTERM in member.handled}
        self._had_containers |= family.has_containers
        # What a handler starts, such as a copy of a checkpoint, may finish.
        spares_newcomers = self.is_handled
        chosen, reached = [], list(family.roots)
        while reached:
            member = reached.pop(0)
            if spares_newcomers and member.process not in self._first:
                continue
            if self._serves_containers(member, family, late) or self._is_passed_by(member, family, late):
                reached += family.children(member)
                continue
            if member.process not in self._signalled:
                if self._can_wait(member, family, late):
                    continue
                chosen.append(member.process)
                self._signalled.add(member.process)
                self.is_handled |= signal.SIGTERM in member.handled
            for child in family.children(member):
                if _may_pass_on(signal.SIGTERM, member, child):
                    self._entrust(child, family)
                else:
                    reached.append(child)
        return chosen

    def deaf_inits(self, members: list[Member]) -> list[Process]:
        """Those that need SIGKILL after their SIGTERM: the kernel drops any signal for which a pid 1 has no handler.

        Its death kills its whole container, so it waits while anything in there has a handler.
        """
        saving = {member.namespace for member in members if signal.SIGTERM in member.handled}
        inits = [member for member in members if member.is_init and member.process in self._signalled]
        return [init.process for init in inits if init.namespace not in saving and signal.SIGTERM not in init.ignored]

    def _serves_containers(self, member: Member, family: _Family, late: bool) -> bool:
        """After the last container, a client still has its output to write, and the container to remove."""
        if not _is_engines(member, engines.CLIENTS + engines.HELPERS):
            return False
        return family.has_containers or (self._had_containers and family.has_clients and not late)

    def _is_passed_by(self, member: Member, family: _Family, late: bool) -> bool:
        has_heard = member.process in self._signalled or member.process in self._entrusted
        if member.name not in _BLUNT_LAUNCHERS or has_heard:
            return False
        ranks = [child for child in family.children(member) if child.process in (self._first or ())]
        if any(map(family.has_a_handler_within, ranks)):
            self._passed_by.add(member.process)
            return True
        return member.process in self._passed_by and not late

    def _can_wait(self, member: Member, family: _Family, late: bool) -> bool:
        if signal.SIGTERM in member.handled:
            return member.process in self._entrusted and not late
        # In `python train.py | tee log`, the trainer would fail at its next print.
        return family.reads_from_another(member)

    def _entrust(self, top: Member, family: _Family) -> None:
        waiting = [top]
        while waiting:
            member = waiting.pop()
            self._entrusted.add(member.process)
            waiting += [child for child in family.children(member) if _may_pass_on(signal.SIGTERM, member, child)]
