"""What the client needs to know of processes, and do to its own, where Python has no call for it."""

from __future__ import annotations

import os

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 1, 4, 36
SHELLS = b"sh bash dash zsh ksh ksh93 mksh ash busybox fish csh tcsh".split()


def prctl(option: int, value: int) -> None:
    import _ctypes  # `ctypes` itself takes a tenth of a whole run to import, and one call needs none of it

    _ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen(None), "prctl"), (option, value, 0, 0, 0))  # type: ignore[arg-type]


def user_name() -> str:
    """The number stands for a user who has no name."""
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def read(path: str) -> bytes:
    """A file under /proc, or nothing if its process has gone."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 1 << 13), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def stat(pid: int | str) -> tuple[bytes, list[bytes]]:
    """A process's name, and its fields numbered as in proc(5). Both are empty if it has gone."""
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b") ")
    if not tail:
        return b"", []
    name = head.partition(b" (")[2]
    return name, [b"", b"", b"", *tail.split()]  # the first field after the name is number 3


def shell_of(pid: int) -> bytes | None:
    """The program of a process that is a shell. A script with a #! line has the script's name, so that is no guide."""
    try:
        path = os.readlink(b"/proc/%d/exe" % pid).removesuffix(b" (deleted)")
    except OSError:
        return None
    return path if os.path.basename(path) in SHELLS else None


def environment_of(pid: int | str) -> dict[bytes, bytes]:
    """The variables that a process was started with."""
    environment: dict[bytes, bytes] = {}
    for entry in read(f"/proc/{pid}/environ").split(b"\0"):
        if (equals := entry.find(b"=", 1)) > 0:
            environment.setdefault(entry[:equals], entry[equals + 1 :])
    return environment


def original_environment() -> dict[bytes, bytes]:
    """The variables that gpuctl was started with. `os.environ` differs: Python adds LC_CTYPE in the C locale."""
    environment = environment_of("self")
    if environment or os.access("/proc/self/environ", os.R_OK):
        return environment
    return dict(os.environb)


def current_folder() -> bytes | None:
    """None if the folder has been removed."""
    try:
        return os.getcwdb()
    except OSError:
        return None


def is_foreground(fd: int = 2) -> bool:
    """False if `fd` is a terminal, and this process is in its background."""
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return True


def close_all_but(keep: set[int]) -> None:
    """Close all other descriptors. A pipe's reader sees its end only when every copy of it is closed."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in keep:
            try:
                os.close(fd)
            except OSError:
                pass  # the descriptor that the listing itself used


def rename(title: bytes) -> None:
    """Change what ps and pkill see of this process."""
    _, fields = stat("self")
    try:
        with open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(title.split()[0])
        start, end = int(fields[48]), int(fields[49])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(title[: end - start - 1].ljust(end - start, b"\0"))
    except (OSError, IndexError):
        pass  # some kernels forbid it, and nothing depends on it


def descendants() -> list[tuple[int, bytes]]:
    """The pid and name of each live process below this one."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        name, fields = stat(entry)
        if fields and fields[3] != b"Z":
            children.setdefault(int(fields[4]), []).append((int(entry), name))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return found
