"""A job's log, a window at a time, here or on another host."""

import time
import zlib
from functools import partial

from aiohttp import web

from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal
from gpuctl.web.hosts import Host
from gpuctl.web.reading import redraws

MAX_BYTES, MAX_LINES = 1 << 19, 1000  # of one piece
# Progress bars draw few lines from many bytes, so a window takes pieces until it is full or has cost too much.
FULL_LINES, MAX_PIECES, MAX_REMOTE_PIECES, MAX_CPU_SECONDS = 200, 128, 8, 1.0
MARKED_BYTES = 1 << 13


class _Log:
    """A log as far as it went when this was made."""

    def __init__(self, host: Host, path: bytes) -> None:
        self._read_block = partial(host.reader.read_log, path)
        self.max_pieces = MAX_REMOTE_PIECES if host.target else MAX_PIECES
        end = self._read_block(None, 0, 0)
        if end is None:
            raise Refusal(f"there is no log at {readable(path)}", "", "no-log")
        self._inode, self.size = end["inode"], end["size"]

    def read(self, begin: int, most: int) -> bytes:
        """Empty if the file has been replaced or cut short meanwhile."""
        most = min(most, self.size - begin)
        block = self._read_block(self._inode, begin, 0) if most > 0 else None
        if block is None or (block["inode"], block["at"]) != (self._inode, begin):
            return b""
        return block["data"][:most]

    def mark(self, end: int) -> str:
        """It changes if the file is replaced, or if what comes just before `end` is written anew."""
        begin = max(0, end - MARKED_BYTES)
        return f"{self._inode}-{zlib.crc32(self.read(begin, end - begin))}"


def _ending_at(log: _Log, end: int) -> tuple[int, bytes]:
    begin = max(0, end - MAX_BYTES)
    data = log.read(begin, end - begin)
    lines = data.removesuffix(b"\n").rsplit(b"\n", MAX_LINES)
    if len(lines) > MAX_LINES or (begin and len(lines) > 1 and len(lines[0]) < MAX_BYTES // 2):
        cut = len(lines[0]) + 1
    else:
        cut = data.find(b"\r", 0, MAX_BYTES // 2) + 1 if begin else 0  # within one line of progress bars
    return begin + cut, data[cut:]


def _beginning_at(log: _Log, begin: int) -> bytes:
    data = log.read(begin, MAX_BYTES)
    lines = data.split(b"\n", MAX_LINES)
    whole = len(lines) <= MAX_LINES and (len(data) < MAX_BYTES or len(lines) == 1)
    return data if whole else data[: len(data) - len(lines[-1])]


def _filled(log: _Log, edge: int, backwards: bool) -> tuple[int, int, bytes]:
    """Where a window from `edge` begins and ends in the file, and what draws it."""
    at, lines, shown = edge, 0, b""
    deadline = time.thread_time() + MAX_CPU_SECONDS
    for _ in range(log.max_pieces):
        if backwards:
            at, data = _ending_at(log, at)
        else:
            data = _beginning_at(log, at)
            at += len(data)
        piece, rows = redraws.thinned(data)
        lines += rows
        shown = piece + shown if backwards else shown + piece
        full = lines >= FULL_LINES or len(shown) >= MAX_BYTES // 2
        if full or not data or not 0 < at < log.size or time.thread_time() > deadline:
            break
    return min(at, edge), max(at, edge), shown


def window(
    host: Host, path: bytes, after: int | None, before: int | None, mark: str | None, is_following: bool
) -> web.Response:
    """By default, the end of the log. So too if it no longer has that `mark`, or has run away from a follower."""
    log, found = _Log(host, path), None
    if after is not None and after <= log.size and mark in (None, log.mark(after)):
        found = _filled(log, after, backwards=False)
    goes_on = found is not None and not (is_following and found[1] < log.size)
    if found is None or not goes_on:
        found = _filled(log, log.size if before is None else min(before, log.size), backwards=True)
    begin, end, data = found
    about = {"Begin": begin, "End": end, "Size": log.size, "Mark": log.mark(end), "Goes-On": int(goes_on)}
    return web.Response(body=data, headers={f"Log-{name}": str(value) for name, value in about.items()})


async def download(request: web.Request, host: Host, path: bytes, name: str) -> web.StreamResponse:
    """Send the log as far as it goes now. A block is read only when the browser has taken the one before."""
    log = await host.cache.in_thread(partial(_Log, host, path))
    response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="{name}"'})
    response.content_length, sent = log.size, 0
    await response.prepare(request)
    try:
        while block := await host.cache.in_thread(partial(log.read, sent, log.size)):
            await response.write(block)
            sent += len(block)
    except Refusal:
        pass  # the answer has begun, so the browser can be told only that it is cut short
    if sent < log.size:
        response.force_close()
    return response
