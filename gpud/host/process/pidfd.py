"""Processes by pidfd, so that a pid that was reused is never watched or signalled."""

import asyncio
import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from gpuctl.protocol import syscalls
from gpuctl.protocol.wire import Refusal
from gpud.core.state.model import Process
from gpud.host.process import procfs


def _open(pid: int) -> int | None:
    try:
        return syscalls.pidfd_open(pid)
    except (ProcessLookupError, FileNotFoundError):
        return None
    except OSError as error:
        if error.errno == errno.EINVAL:  # a thread's id, or not a pid at all
            return None
        raise


def open_process(process: Process) -> int | None:
    """A pidfd for exactly this process, or None if it is gone."""
    fd = _open(process.pid)
    # Checked after opening: if the pid still has this start time now, it had it at the open.
    if fd is not None and procfs.stat_of(process) is None:
        os.close(fd)
        return None
    return fd


def send(process: Process, *signals: int) -> None:
    if (fd := open_process(process)) is not None:
        try:
            # A private daemon may not signal what its user started through sudo. That job waits for it.
            with suppress(ProcessLookupError, PermissionError):
                for number in signals:
                    syscalls.pidfd_send_signal(fd, number)
        finally:
            os.close(fd)


def alive(process: Process) -> bool:
    entry = procfs.stat_of(process)
    return entry is not None and not entry.dead


def owned(pid: int, uid: int) -> procfs.Stat:
    """The process that a caller names, which must be wholly the caller's."""
    entry = procfs.stat(pid)
    uids = procfs.status(pid, b"Uid")
    # The second look shows that the uids were those of the same process, and that it is not just a thread.
    fd = open_process(entry.process) if entry and not entry.dead else None
    if entry is None or uids is None or fd is None:
        raise Refusal(f"cannot use pid {pid}: there is no such process", "name one of your own that is running")
    os.close(fd)
    if uids[:3] != [uid] * 3:
        raise Refusal(f"cannot use pid {pid}: it is not yours", "name a process of your own", "denied")
    return entry


class Watch:
    """Calls back once, from the loop, when all of `processes` have died."""

    def __init__(self, processes: Iterable[Process], callback: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._callback: Callable[[], object] | None = callback
        self._fds: set[int] = set()
        for process in processes:
            if (fd := open_process(process)) is not None:
                self._fds.add(fd)
                self._loop.add_reader(fd, self._died, fd)
        if not self._fds:
            self._loop.call_soon(self._fire)

    def _died(self, fd: int) -> None:
        self._drop(fd)
        if not self._fds:
            self._fire()

    def _fire(self) -> None:
        callback = self._callback
        self.cancel()
        if callback:
            callback()

    def _drop(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._fds.remove(fd)
        os.close(fd)

    def cancel(self) -> None:
        self._callback = None
        for fd in list(self._fds):
            self._drop(fd)


async def any_death(processes: Iterable[Process], timeout: float | None) -> None:
    """Wait until one of `processes` has died, or the time is up."""
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_death() -> None:
        if not done.done():
            done.set_result(None)

    watches = [Watch([process], on_death) for process in processes]
    try:
        await asyncio.wait([done], timeout=timeout)
    finally:
        for watch in watches:
            watch.cancel()
