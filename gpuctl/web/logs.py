"""A job's log, a window at a time."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from aiohttp import web

from gpuctl import logfile
from gpuctl.units import readable
from gpuctl.wire import Refusal

MAX_BYTES, MAX_LINES = 1 << 19, 1000


@contextmanager
def _explained(path: bytes) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Refusal(f"there is no log at {readable(path)}", "", "no-log") from None
    except OSError as error:
        raise Refusal(f"cannot read {readable(path)}: {error.strerror}", "check the file") from None


def _ending_at(log: BinaryIO, end: int) -> tuple[int, bytes]:
    begin = log.seek(max(0, end - MAX_BYTES))
    data = log.read(end - begin)
    lines = data.removesuffix(b"\n").rsplit(b"\n", MAX_LINES)
    if len(lines) > MAX_LINES or (begin and len(lines) > 1 and len(lines[0]) < MAX_BYTES // 2):
        cut = len(lines[0]) + 1
    else:
        cut = data.find(b"\r", 0, MAX_BYTES // 2) + 1 if begin else 0  # within one line of progress bars
    return begin + cut, data[cut:]


def _beginning_at(log: BinaryIO, begin: int) -> bytes:
    log.seek(begin)
    data = log.read(MAX_BYTES)
    lines = data.split(b"\n", MAX_LINES)
    whole = len(lines) <= MAX_LINES and (len(data) < MAX_BYTES or len(lines) == 1)
    return data if whole else data[: len(data) - len(lines[-1])]


def window(path: bytes, after: int | None, before: int | None, following: str | None) -> web.Response:
    """By default, the end. One who is `following` a file and has fallen behind, or lost it, gets the end too."""
    with _explained(path), logfile.opened(path) as log:
        info = os.fstat(log.fileno())
        begin, data = after, b"" if after is None else _beginning_at(log, min(after, info.st_size))
        behind = following and (following != str(info.st_ino) or (after or 0) + len(data) < info.st_size)
        if begin is None or begin > info.st_size or behind:
            begin, data = _ending_at(log, info.st_size if before is None else min(before, info.st_size))
    about = {"Log-Begin": begin, "Log-Size": max(info.st_size, begin + len(data)), "Log-File": info.st_ino}
    return web.Response(body=data, headers={name: str(value) for name, value in about.items()})


async def download(request: web.Request, path: bytes, name: str) -> web.StreamResponse:
    """As much as there is now. A block is read only when the browser has taken the one before."""
    with _explained(path):
        log = await asyncio.to_thread(logfile.opened, path)
    with log:
        response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="{name}"'})
        response.content_length = left = os.fstat(log.fileno()).st_size
        await response.prepare(request)
        while left and (block := await asyncio.to_thread(log.read, min(left, MAX_BYTES))):
            await response.write(block)
            left -= len(block)
    if left:
        response.force_close()  # it was cut short meanwhile
    return response
