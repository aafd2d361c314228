"""One user's share of the daemon, however many connections they have."""

import asyncio

from gpuctl.protocol.units import MIB, format_size
from gpuctl.protocol.wire import Refusal

MAX_BUFFERED = 256 * MIB
SMALL_REQUEST = 80 << 10  # a keeper's `begin` is at most this


class Quota:
    def __init__(self) -> None:
        self.connections = 0
        self.buffered = 0  # bytes of requests not yet answered, and of replies not yet read
        self._turn = asyncio.Lock()
        # A user's long answers are made one at a time. Each kind has a lock, so that `ls` never waits for the disk.
        self.listing, self.showing, self.searching = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self.retrying = asyncio.Lock()  # so that each retry sees what the one before it has taken on

    def check(self) -> None:
        """For large requests, and those with large replies. Starting and ending jobs must go on regardless."""
        if self.buffered > MAX_BUFFERED:
            why = f"cannot take the request: over {format_size(MAX_BUFFERED)} of yours is under way already"
            raise Refusal(why, "send fewer at a time, and read the replies", "limit")

    async def turn(self) -> None:
        """One piece of work for each round of the loop, so that a flood delays only its sender."""
        await self._turn.acquire()
        asyncio.get_running_loop().call_soon(self._turn.release)
