"""Reads a log of any size and content in bounded memory. Bytes are passed on as they are."""

from __future__ import annotations

import errno
import os
import stat

from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

    from gpuctl.client.backend import Backend
    from gpuctl.protocol.replies import LogBlock

BLOCK = 1 << 20


def opened(path: bytes) -> BinaryIO:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return open(fd, "rb", buffering=0)


def start_of_last(log: BinaryIO, lines: int) -> int:
    """The offset at which the last `lines` lines begin."""
    end = size = log.seek(0, os.SEEK_END)
    while end and lines:
        begin = log.seek(max(0, end - BLOCK))
        block = log.read(end - begin)
        at = len(block)
        if end == size:
            at -= 1  # a newline at the very end begins no line
        while lines and (at := block.rfind(b"\n", 0, max(at, 0))) >= 0:
            lines -= 1
        end = begin if lines else begin + at + 1
    return end


def read(path: bytes, inode: int | None, at: int, tail: int | None) -> LogBlock | None:
    """The next block of a file that may not exist yet, and may be cut short or replaced."""
    try:
        # It is opened anew each time, which also makes NFS look for news.
        with opened(path) as log:
            info = os.fstat(log.fileno())
            if info.st_ino != inode or info.st_size < at:
                at = 0 if tail is None else start_of_last(log, tail)
            log.seek(at)
            return {"inode": info.st_ino, "size": info.st_size, "at": at, "data": log.read(BLOCK)}
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error.strerror) from None


def unreadable(path: bytes, why: str | None) -> Refusal:
    return Refusal(f"cannot read {readable(path)}: {why}", "see the job with `gpuctl show`")


class Follower:
    """Keeps its place in a log, here or on a target."""

    def __init__(self, backend: Backend, path: bytes, tail: int | None) -> None:
        self._backend, self._path, self._tail = backend, path, tail
        self._inode: int | None = None
        self._at = 0
        self.found = False  # whether the file has been there at some time

    def new_data(self) -> Iterator[bytes]:
        """What has been added since the last call. It stops where the file ended then, however fast that grows."""
        end = 0
        while True:
            block = self._backend.read_log(self._path, self._inode, self._at, self._tail)
            self._tail = None
            if block is None:
                return
            self.found = True
            self._inode, self._at = block["inode"], block["at"] + len(block["data"])
            yield block["data"]
            end = end or block["size"]
            if self._at >= end or not block["data"]:
                return
