"""Gives each job a cgroup, and puts its device filter there. Every method may block: call it off the loop.

Under systemd the cgroups live in a delegated scope. In the daemon's own unit they would be killed at each
restart, and below user.slice they would be subject to the lock.
"""

import os
import subprocess
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpud.core.state.model import Process
from gpud.host.isolation import devfilter, userlimits
from gpud.host.process import cgroup, procfs
from gpud.host.process.cgroup import Cgroup

SLICE = "gpud.slice"
FENCE = "gpud_fence"  # the name of the filter
WAITING = "gpud_waiting"  # that of the filter which denies every GPU to a job that has yet to start
SCOPE_SECONDS = 10.0
CPU_PERIOD = 100_000  # microseconds
NOT_MOUNTED = "cgroup v2 is not mounted"


@dataclass(frozen=True)
class Placement:
    """Where a job was put. Each problem says why it has no cgroup, or no filter though one was wanted."""

    cgroup: Cgroup | None
    cgroup_problem: str | None = None
    filter_problem: str | None = None
    enforced: tuple[str, ...] = ()


def obstacle() -> str | None:
    """Why this process cannot make cgroups at all."""
    if os.geteuid() != 0:
        return "gpud is not running as root"
    return None if cgroup.is_available() else NOT_MOUNTED


class Containment:
    def __init__(self, name: str, *, scope: bool) -> None:
        self.has_systemd = scope
        self._unit = f"{name}.scope" if scope else None
        self.base = Cgroup(f"/{SLICE}/{self._unit}") if scope else Cgroup(procfs.cgroup("self") or "/") / name
        self._anchor: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def place(
        self,
        name: str,
        process: Process | None,
        minors: list[int] | None,
        needs: dict[str, int] | None = None,
        owner: int | None = None,
    ) -> Placement:
        """Make a cgroup that may open only `minors`, if given, and move `process` in. Without one it is a trial."""
        with self._lock:
            try:
                self._make_base()
                parent = self._parent_for(owner)
                is_there = process is not None and _waits_alone_in(parent / name, process)
                group = parent / name if is_there else _make_new(parent, name)
                filter_problem = None if minors is None else fence(group, minors)
                if is_there:
                    devfilter.detach(group.path, WAITING)
                enforced = limit(group.path, needs or {})
                if process and not is_there:
                    group.add(process)
            except ProcessLookupError:
                raise
            except OSError as error:
                return Placement(None, f"a cgroup cannot be made in {self.base.path} ({error.strerror or error})")
            return Placement(group, filter_problem=filter_problem, enforced=enforced)

    def place_ahead(self, name: str, process: Process, owner: int) -> Cgroup | None:
        """Move a waiting job's process into a cgroup that may open no GPU, so that `place` need not move it.

        None if that fails, which only makes the start slower.
        """
        with self._lock, suppress(OSError):
            self._make_base()
            group = self._parent_for(owner) / name
            if not group.remove():
                return group  # it is there already
            group.path.mkdir()
            devfilter.attach(group.path, WAITING, devfilter.none(None))
            # Finding a filter needs more rights than attaching it, and `place` must be able to take this one off.
            if devfilter.is_attached(group.path, WAITING):
                group.add(process)
                return group
        return None

    def _parent_for(self, owner: int | None) -> Cgroup:
        """The jobs of a user whom the admin has limited share a cgroup with those limits."""
        # With the memory controller, even a job with no --ram has a count of its out-of-memory kills.
        _hand_down(self.base.path, "memory")
        if owner is None or self._unit is None:
            return self.base
        parent, limits = self.base / f"user-{owner}", userlimits.read(owner)
        if not limits and not parent.path.exists():
            return self.base
        parent.path.mkdir(exist_ok=True)
        if userlimits.logins_of(owner).path.exists():
            userlimits.apply(parent.path, limits)
        _hand_down(parent.path, "memory")
        return parent

    def prime(self) -> None:
        """The first move of a process in a while waits some 10 ms for the kernel's other processors to notice a lock.

        Moving the daemon to where it already is begins that wait early, while gpuctl loads and the GPUs are read.
        """
        with suppress(OSError):
            (Cgroup(procfs.cgroup("self") or "/").path / "cgroup.procs").write_bytes(b"0")

    @property
    def keepers(self) -> Cgroup:
        return self.base / "keepers"

    def shelter(self, pid: int) -> None:
        """Move a child of the daemon to where a restart of the service does not reach it."""
        if self._unit:
            with self._lock:
                self._make_base()
                self.keepers.path.mkdir(exist_ok=True)
                (self.keepers.path / "cgroup.procs").write_text(str(pid))

    def remove_empty(self, keep: Collection[str | None] = ()) -> set[str]:
        """Remove the cgroups that are empty, whichever daemon made them, but not `keep`. Returns those that remain."""
        with self._lock:
            users = [self.base / path.name for path in self.base.path.glob("user-*")]
            groups = [parent / path.name for parent in (self.base, *users) for path in parent.path.glob("job-*")]
            left = {group.name for group in groups if group.name in keep or not group.remove()}
            for parent in users:
                with suppress(OSError):  # it still has jobs
                    parent.path.rmdir()
            if not left and not self._unit:
                self.base.remove()
            return left

    def _make_base(self) -> None:
        """A scope lasts while it holds a process. The anchor is one that ends when the daemon does."""
        if self._unit is None:
            self.base.path.mkdir(exist_ok=True)
            return
        if self._anchor and self._anchor.poll() is None:
            return
        if self.base.is_populated():
            with suppress(OSError):
                self._start_anchor(["cat"])
                return
        options = ["--quiet", "--scope", "--collect", f"--unit={self._unit}", f"--slice={SLICE}"]
        properties = ["--property=Delegate=yes", "--property=TasksMax=infinity", "--description=GPU jobs"]
        properties.append("--property=RefuseManualStop=yes")  # as by `systemctl stop 'gpud*'`
        # gpud-shutdown.service ends the jobs at a shutdown. Without it systemd does, and then the daemon must stop
        # first, or it would take the jobs for failed. The file systems stop last, so that a job can save its work.
        properties.append("--property=After=remote-fs.target")
        if service := own_service():
            properties.append(f"--property=Before={service}")
        properties.append("--property=Before=gpud-shutdown.service")
        command = ["systemd-run", *options, *properties, "cat"]
        # The last scope of this name may still be on its way out.
        for _ in range(4):
            with suppress(ChildProcessError):
                self._start_anchor(command)
                return
            time.sleep(0.1)
        self._start_anchor(command)

    def _start_anchor(self, command: list[str]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        anchor = subprocess.Popen(command, bufsize=0, cwd="/", start_new_session=True, **pipes)  # type: ignore[call-overload]
        watchdog = threading.Timer(SCOPE_SECONDS, anchor.kill)
        watchdog.start()
        try:
            # Once cat echoes, systemd-run has made the scope and become cat.
            with suppress(BrokenPipeError):
                anchor.stdin.write(b"\n")
            if (answer := anchor.stdout.readline()) != b"\n":
                raise ChildProcessError(f"systemd-run: {answer.decode(errors='replace').strip() or 'no answer'}")
            # A cgroup that hands controllers to its children may hold no process itself.
            (self.base / "anchor").path.mkdir(exist_ok=True)
            (self.base.path / "anchor/cgroup.procs").write_text(str(anchor.pid))
        except OSError:
            anchor.kill()
            anchor.communicate()
            raise
        finally:
            watchdog.cancel()
        self._anchor = anchor


def _waits_alone_in(group: Cgroup, process: Process) -> bool:
    """Whether the cgroup is as `place_ahead` left it. A daemon that died within `place` may have fenced it."""
    if procfs.cgroup(process.pid) != group.name or group.members() != {process}:
        return False
    return devfilter.is_attached(group.path, WAITING) and not devfilter.is_attached(group.path, FENCE)


def _make_new(parent: Cgroup, name: str) -> Cgroup:
    """What an earlier attempt left under this name may have another filter, or other processes."""
    group, number = parent / name, 1
    while not group.remove():
        number += 1
        group = parent / f"{name}.{number}"
    group.path.mkdir()
    return group


def limit(group: Path, needs: dict[str, int]) -> tuple[str, ...]:
    """Hold a cgroup to its processors and RAM. Returns which of the two the kernel's controllers allowed."""
    enforced = []
    for name, controller, text in (
        ("--cpus", "cpu", f"{needs.get('--cpus', 0) * CPU_PERIOD} {CPU_PERIOD}"),
        ("--ram", "memory", str(needs.get("--ram"))),
    ):
        if name not in needs:
            continue
        if group.parent.name.startswith("user-"):
            _hand_down(group.parent.parent, controller)
        with suppress(OSError):
            if _hand_down(group.parent, controller):
                (group / f"{controller}.max").write_text(text)
                enforced.append(name)
    if "--ram" in enforced:
        # Otherwise a job at its limit would crawl on in swap. A kernel without swap has no such file.
        with suppress(OSError):
            (group / "memory.swap.max").write_text("0")
    return tuple(enforced)


def _hand_down(group: Path, controller: str) -> bool:
    """Turn a controller on for the children of a cgroup. False if the cgroup does not have it."""
    with suppress(OSError):
        if controller in (group / "cgroup.controllers").read_text().split():
            (group / "cgroup.subtree_control").write_text(f"+{controller}")
            return True
    return False


def own_service() -> str | None:
    """The systemd service that this process runs in."""
    name = (procfs.cgroup("self") or "").rpartition("/")[2]
    return name if name.endswith(".service") else None


def fence(group: Cgroup, minors: list[int]) -> str | None:
    try:
        devfilter.attach(group.path, FENCE, devfilter.only(minors))
    except OSError as error:
        return f"the kernel refuses a device filter ({error.strerror})"
    return None
