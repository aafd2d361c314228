"""Reads a log of any size and content in bounded memory. Bytes are passed on as they are."""

import errno
import os
import stat
from typing import BinaryIO

from gpuctl import terminal

BLOCK = 1 << 20


def opened(path: bytes) -> BinaryIO:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return open(fd, "rb", buffering=0)


def start_of_last(log: BinaryIO, lines: int) -> int:
    end = size = log.seek(0, os.SEEK_END)
    while end and lines:
        begin = log.seek(max(0, end - BLOCK))
        block = log.read(end - begin)
        at = len(block) - (end == size)  # a newline at the very end begins no line
        while lines and (at := block.rfind(b"\n", 0, max(at, 0))) >= 0:
            lines -= 1
        end = begin if lines else begin + at + 1
    return end


class Follower:
    """Prints what is new in a file that may not exist yet, and may be cut short or replaced."""

    def __init__(self, path: bytes, tail: int | None) -> None:
        self._path, self._tail = path, tail
        self._at = 0
        self._inode: int | None = None

    def catch_up(self) -> bool:
        """Whether the file exists."""
        tail, self._tail = self._tail, None
        try:
            log = opened(self._path)
        except FileNotFoundError:
            return False
        # It is opened anew each time, which also makes NFS look for news.
        with log:
            info = os.fstat(log.fileno())
            if info.st_ino != self._inode or info.st_size < self._at:
                self._inode, self._at = info.st_ino, 0 if tail is None else start_of_last(log, tail)
            log.seek(self._at)
            while self._at < info.st_size and (block := log.read(BLOCK)):
                self._at += len(block)
                terminal.emit(block)
        return True
