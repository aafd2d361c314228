"""One cgroup of the v2 hierarchy."""

import functools
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpud.core.state.model import Process
from gpud.host.process import procfs


@functools.cache
def _mount() -> tuple[Path, str] | None:
    """Where cgroup v2 is mounted, and which cgroup that folder is."""
    for line in (procfs.read("self", "mountinfo") or b"").decode(errors="replace").splitlines():
        fields, _, source = line.partition(" - ")
        if source.startswith("cgroup2 "):
            _, _, _, root, point, *_ = fields.split()
            return Path(point), root
    return None


def is_available() -> bool:
    return _mount() is not None and procfs.cgroup("self") is not None


@dataclass(frozen=True)
class Cgroup:
    name: str  # as /proc/PID/cgroup gives it

    @property
    def path(self) -> Path:
        point, root = _mount() or (Path("/sys/fs/cgroup"), "/")
        return point / self.name.removeprefix(root).lstrip("/")

    @property
    def parents(self) -> list["Cgroup"]:
        return [Cgroup(str(parent)) for parent in PurePosixPath(self.name).parents]

    def __truediv__(self, child: str) -> "Cgroup":
        return Cgroup(f"{self.name.rstrip('/')}/{child}")

    def contains(self, name: str | None) -> bool:
        """Whether the cgroup of that name is this one, or below it."""
        return name is not None and f"{name}/".startswith(f"{self.name}/")

    def add(self, process: Process) -> None:
        """Move a process in. It can take tens of milliseconds: call it off the loop."""
        # The kernel takes only a pid here, so it is checked as late as can be.
        if procfs.stat_of(process) is None:
            raise ProcessLookupError(process.pid)
        (self.path / "cgroup.procs").write_text(str(process.pid))

    def is_populated(self) -> bool:
        try:
            return "populated 1" in (self.path / "cgroup.events").read_text()
        except OSError:
            return False  # it has been removed, which only an empty one can be

    def members(self) -> set[Process]:
        pids: list[str] = []
        for folder, _, _ in os.walk(self.path):
            with suppress(OSError):
                pids += Path(folder, "cgroup.procs").read_text().split()
        entries = filter(None, (procfs.stat(int(pid)) for pid in pids))
        # Asked again after the start time is known, in case the pid has just been reused.
        return {
            entry.process for entry in entries if not entry.dead and self.contains(procfs.cgroup(entry.process.pid))
        }

    def ram_in_use(self) -> int:
        """Less what is only cached. It raises OSError where there is no memory controller."""
        figures = dict(line.split() for line in (self.path / "memory.stat").read_text().splitlines())
        cached = sum(int(figures[name]) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        return int((self.path / "memory.current").read_text()) - cached

    def kill(self) -> None:
        """Unlike signalling each member, this cannot be outrun by forking. Before Linux 5.14 it does nothing."""
        with suppress(OSError):
            (self.path / "cgroup.kill").write_text("1")

    def freeze(self) -> None:
        """Unlike SIGSTOP, this does not show to the processes or their parents. A fatal signal still ends them."""
        with suppress(OSError):
            (self.path / "cgroup.freeze").write_text("1")

    def thaw(self) -> None:
        with suppress(OSError):
            (self.path / "cgroup.freeze").write_text("0")

    def remove(self) -> bool:
        """Remove it, unless it holds a process. True if it is gone."""
        if not self.is_populated():
            for folder, _, _ in os.walk(self.path, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return not self.path.exists()
