"""What /proc says about processes. Each reader gives None or nothing for one that has gone."""

import os
import re
import time
from dataclasses import dataclass

from gpud.core.state.model import Now, Process


@dataclass(frozen=True, slots=True)
class Stat:
    process: Process
    name: str
    parent: int
    dead: bool  # a zombie: it holds no GPU, and only waits for its parent


def now() -> Now:
    return Now(time.time(), time.clock_gettime(time.CLOCK_BOOTTIME))


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def read(pid: int | str, name: str) -> bytes | None:
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 1 << 13), b""))
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def stat(pid: int) -> Stat | None:
    data = read(pid, "stat")
    if not data:
        return None
    # The name is in brackets, and may itself hold brackets and spaces.
    head, _, tail = data.rpartition(b") ")
    fields = tail.split()
    # A process whose first thread has exited shows as a zombie while its other threads run on.
    dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    name = head.partition(b" (")[2].decode(errors="replace")
    return Stat(Process(pid, int(fields[19])), name, int(fields[1]), dead)


def stat_of(process: Process) -> Stat | None:
    """None also if its pid has gone to another process."""
    entry = stat(process.pid)
    return entry if entry and entry.process == process else None


def status_words(pid: int | str, key: bytes) -> list[bytes] | None:
    """One line of /proc/PID/status."""
    _, found, rest = (read(pid, "status") or b"").partition(b"\n" + key + b":")
    return rest.partition(b"\n")[0].split() if found else None


def status(pid: int | str, key: bytes) -> list[int] | None:
    words = status_words(pid, key)
    return None if words is None else [int(word) for word in words if word != b"kB"]


def real_uid(pid: int) -> int | None:
    uids = status(pid, b"Uid")
    return uids[0] if uids else None


def memory(pid: int, key: bytes) -> int:
    """One of its figures, such as VmRSS, in bytes."""
    kilobytes = status(pid, key)
    return kilobytes[0] << 10 if kilobytes else 0


def signals(pid: int, key: bytes) -> frozenset[int]:
    """The signals in one of its masks, such as SigCgt."""
    mask = int((status_words(pid, key) or [b"0"])[0], 16)
    return frozenset(number for number in range(1, 65) if mask >> (number - 1) & 1)


def link(pid: int, name: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return None


def exit_status(process: Process) -> int | None:
    """Of a zombie: its status, or minus its signal."""
    fields = (read(process.pid, "stat") or b"").rpartition(b") ")[2].split()
    # Without the right to trace it, the status reads as 0. That right is what `io` asks for.
    if not fields or fields[0] != b"Z" or int(fields[19]) != process.start or not read(process.pid, "io"):
        return None
    return os.waitstatus_to_exitcode(int(fields[49]))


def lineage(pid: int) -> tuple[Process, ...]:
    """The process, then its ancestors."""
    found: list[Process] = []
    while pid > 0 and (entry := stat(pid)) and entry.process not in found:
        found.append(entry.process)
        pid = entry.parent
    return tuple(found)


def children(process: Process) -> list[int]:
    """Those of its first thread, dead or alive."""
    pids = [int(word) for word in (read(process.pid, f"task/{process.pid}/children") or b"").split()]
    return pids if stat_of(process) else []


def everything() -> list[Stat]:
    return [entry for name in os.listdir("/proc") if name.isdigit() and (entry := stat(int(name)))]


def cgroup(pid: int | str) -> str | None:
    """The process's cgroup in the v2 hierarchy."""
    _, found, rest = (b"\n" + (read(pid, "cgroup") or b"")).partition(b"\n0::")
    return rest.partition(b"\n")[0].decode(errors="replace") if found else None


def container(pid: int) -> str | None:
    """The short id of its container. Docker, Podman and containerd all name the cgroup by the whole id."""
    found = re.search(rb"(?<![0-9a-f])([0-9a-f]{12})[0-9a-f]{52}(?![0-9a-f])", read(pid, "cgroup") or b"")
    return found[1].decode() if found else None
