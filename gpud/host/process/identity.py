"""What a caller's process is allowed, as the kernel tells it, so that its job can be allowed just the same."""

import os
from dataclasses import dataclass

from gpuctl.protocol.wire import Refusal
from gpud.core.state.model import Process
from gpud.host.process import pidfd, procfs

_CONFINEMENTS = {"root": "a chroot", "ns/mnt": "a mount namespace", "ns/net": "a network namespace"}
_NO_LOGIN = 2**32 - 1
_NAME_WIDTH = 26  # of the first column of /proc/PID/limits


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: tuple[int, ...]
    umask: int
    limits: tuple[tuple[int, ...], ...]  # soft and hard, by number; -1 for none
    nice: int
    oom: int
    loginuid: int | None = None  # who logged in, if that was not `uid`, as before a `sudo -u`


def of(process: Process, uid: int, gid: int, groups: tuple[int, ...]) -> Identity:
    """A confined caller, such as one in a chroot, is refused: what the daemon starts would not be confined."""
    pid = process.pid
    try:
        confinement = _confinement(pid)
        rows = (procfs.read(pid, "limits") or b"").splitlines()[1:]
        limits = tuple(map(_soft_and_hard, rows))
        umask, oom = int(_status(pid, b"Umask"), 8), int(procfs.read(pid, "oom_score_adj") or b"")
        nice = os.getpriority(os.PRIO_PROCESS, pid)
        identity = Identity(uid, gid, groups, umask, limits, nice, oom, _other_login(pid, uid))
    except (OSError, ValueError):
        identity = None
    if identity is None or not pidfd.alive(process):
        raise Refusal("cannot see what limits your process has", "use `gpuctl run`, which needs no copy", "denied")
    if confinement:
        raise Refusal(
            f"cannot start anything for a caller under {confinement}: it would be free of that",
            "submit from an ordinary login, or use `gpuctl run` without --notify",
            "denied",
        )
    return identity


def require_unconfined(process: Process, what: str) -> None:
    """For a caller that asks for its user's secrets: a sandbox may be there to keep it from them."""
    try:
        confinement = _confinement(process.pid)
    except (OSError, ValueError):
        confinement = "limits that gpud cannot see"
    if confinement or not pidfd.alive(process):
        raise Refusal(f"{what} for a caller under {confinement}", "ask from an ordinary login", "denied")


def _soft_and_hard(row: bytes) -> tuple[int, ...]:
    words = row[_NAME_WIDTH:].split()[:2]
    return tuple(int(word) if word.isdigit() else -1 for word in words)


def _other_login(pid: int, uid: int) -> int | None:
    """A job must not hide from the audit trail who is behind it. Root may act as anyone, so it does not count."""
    loginuid = int(procfs.read(pid, "loginuid") or _NO_LOGIN)
    return None if loginuid in (uid, 0, _NO_LOGIN) else loginuid


def _status(pid: int | str, key: bytes) -> bytes:
    return (procfs.status_words(pid, key) or [b"0"])[0]


def _confinement(pid: int) -> str | None:
    for key, words in ((b"NoNewPrivs", "no_new_privs"), (b"Seccomp", "seccomp"), (b"Seccomp_filters", "seccomp")):
        if int(_status(pid, key)) > int(_status("self", key)):
            return words
    if int(_status("self", b"CapBnd"), 16) & ~int(_status(pid, b"CapBnd"), 16):
        return "a reduced capability set"
    for link, words in _CONFINEMENTS.items():
        theirs = os.stat(f"/proc/{pid}/{link}")
        if os.path.samestat(theirs, os.stat(f"/proc/self/{link}")):
            continue
        free = (f"/proc/{process.pid}/{link}" for process in procfs.lineage(os.getppid()))
        if not any(os.path.exists(path) and os.path.samestat(theirs, os.stat(path)) for path in free):
            return words
    return None
