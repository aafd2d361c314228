"""Whether the kernel killed a process of a job for lack of RAM, as the job's cgroups tell it."""

from pathlib import Path

from gpuctl.protocol.units import format_size
from gpud.host.process.cgroup import Cgroup


def cause(*cgroups: str) -> str | None:
    """Which RAM ran out, in words. None if nothing was killed, or if there is no memory controller to say."""
    for name in cgroups:
        if _count(Cgroup(name).path / "memory.events", "oom_kill"):
            return _which(Cgroup(name).path)
    return None


def _which(job: Path) -> str:
    if _reached_its_limit(job):
        return f"it ran out of RAM at its --ram limit of {_limit(job)}"
    for group in job.parents:
        if _reached_its_limit(group):
            whose = "its owner's jobs" if group.name.startswith("user-") else "all jobs together"
            return f"it ran out of RAM at this machine's limit of {_limit(group)} for {whose}"
    if limit := _limit(job):
        return f"the machine ran out of RAM, though the job was within its --ram limit of {limit}"
    return "the machine ran out of RAM"


def _reached_its_limit(group: Path) -> bool:
    return _count(group / "memory.events.local", "oom") > 0 and _limit(group) is not None


def _limit(group: Path) -> str | None:
    text = _read(group / "memory.max").strip()
    return format_size(int(text)) if text.isdecimal() else None


def _count(file: Path, event: str) -> int:
    counts = dict(line.split() for line in _read(file).splitlines())
    return int(counts.get(event, 0))


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
