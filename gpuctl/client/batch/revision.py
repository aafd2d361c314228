"""Which commit a job's folder is at, and whether tracked files differ from it.

`submit` asks, and the keeper asks again as the job starts. Neither waits long for git.
"""

from __future__ import annotations

import _signal
import os
import select
import time

from gpuctl.client import programs
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Message

DEADLINE = 0.5
_STATUS = b"--no-optional-locks status --porcelain=v2 --branch --no-ahead-behind --no-renames --untracked-files=no -z"
_FIELDS_BEFORE_PATH = {b"1": 8, b"u": 10}  # of a changed file, and of one with a conflict


def read(folder: bytes, environment: dict[bytes, bytes]) -> Message | None:
    """`commit`, `dirty`, and `edits`, a number that changes with them. None outside a repository, or if git is slow."""
    root = _root(folder)
    status = _status(root, environment) if root else None
    if not (root and status):
        return None
    commit, changed = b"", []
    for entry in status.split(b"\0"):
        if entry.startswith(b"# branch.oid "):
            commit = entry.split()[-1]
        elif entry[:1] in _FIELDS_BEFORE_PATH:
            changed.append(entry.split(b" ", _FIELDS_BEFORE_PATH[entry[:1]])[-1])
    if not commit.isalnum():
        return None  # nothing has been committed yet
    edits = sum(_stamp(os.path.join(root, path)) for path in changed) % (1 << 62)
    return {"commit": commit.decode(), "dirty": bool(changed), "edits": edits}


def change_since(then: Message, folder: bytes, environment: dict[bytes, bytes]) -> str | None:
    """In words. None if there is none, or none is known."""
    now = read(folder, environment)
    if now is None or now == then:
        return None
    if now["commit"] != then["commit"]:
        return f"the repository moved to {now['commit'][:10]} while it waited"
    return "tracked files were edited while it waited"


def _root(folder: bytes) -> bytes | None:
    while not os.path.exists(os.path.join(folder, b".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _stamp(path: bytes) -> int:
    try:
        info = os.lstat(path)
    except OSError:
        return len(path)  # it has been deleted
    return info.st_size + info.st_mtime_ns


def _status(root: bytes, environment: dict[bytes, bytes]) -> bytes | None:
    """`subprocess` would take longer to import than git does to answer."""
    reading, writing = os.pipe()
    try:
        streams = [
            (os.POSIX_SPAWN_DUP2, writing, 1),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        # A monitor would be a daemon that stays behind, within the job.
        argv = [b"git", b"-C", root, b"-c", b"core.fsmonitor=", *_STATUS.split()]
        pid = os.posix_spawn(programs.locate(b"git", environment), argv, environment, file_actions=streams, setpgroup=0)
    except (OSError, Refusal):
        os.close(reading)
        return None
    finally:
        os.close(writing)
    status = _read_in_time(reading)
    os.close(reading)
    try:
        if status is None:
            os.killpg(pid, _signal.SIGKILL)
        # One that hangs on a disk is not waited for.
        _, outcome = os.waitpid(pid, os.WNOHANG if status is None else 0)
    except (ChildProcessError, ProcessLookupError):
        return status  # the caller ignores SIGCHLD
    return status if outcome == 0 else None


def _read_in_time(fd: int) -> bytes | None:
    deadline, data, waiter = time.monotonic() + DEADLINE, b"", select.poll()
    waiter.register(fd, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0 and waiter.poll(1000 * left):
        block = os.read(fd, 1 << 16)
        if not block:
            return data
        data += block
    return None
