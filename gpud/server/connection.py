"""One client's connection: frames in, replies and notices out, with limits on all of them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from gpuctl import wire
from gpuctl.wire import Refusal
from gpud.server.peer import Peer

log = logging.getLogger(__name__)

Message = dict[str, Any]

STALL_SECONDS = 5
MAX_UNREAD_NOTICES = 1 << 18  # bytes


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: Peer) -> None:
        self._reader, self._writer = reader, writer
        self._buffer = bytearray()
        self._has_spoken = False
        self.peer = peer

    async def serve(self, answer: Callable[["Connection", Message], Awaitable[Message]]) -> None:
        """Answer requests in order, until the client leaves or breaks the framing."""
        try:
            while (request := await self._receive()) is not None:
                try:
                    self._send({"ok": await answer(self, request)})
                except Refusal as refusal:
                    self.refuse(refusal)
                except Exception as error:
                    log.exception("cannot answer a request")
                    hint = "this is a fault in gpud; its log has the details"
                    self.refuse(Refusal(f"cannot answer: {type(error).__name__}", hint, "internal"))
                await self._writer.drain()
                await asyncio.sleep(0)  # a client that sends many requests at once takes turns with others
        except Refusal as refusal:
            self.refuse(refusal)
        except OSError:
            pass

    async def _receive(self) -> Message | None:
        stall = None
        try:
            while (request := wire.take(self._buffer, wire.MAX_REQUEST)) is None:
                if stall is None and (self._buffer or not self._has_spoken):
                    stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self._stalled)
                if not (data := await self._reader.read(1 << 16)):
                    return None
                self._buffer += data
        finally:
            if stall:
                stall.cancel()
        self._has_spoken = True
        return request

    def _stalled(self) -> None:
        why = f"cannot read the frame: it was not complete within {STALL_SECONDS}s"
        self.refuse(Refusal(why, "connect again, and send each request whole", "stalled"))
        self._writer.close()

    def refuse(self, refusal: Refusal) -> None:
        self._send({"error": {"code": refusal.code, "message": refusal.message, "hint": refusal.hint}})

    def notify(self, kind: str, fields: Message) -> None:
        """A client that has long stopped reading is dropped. It reconnects, and is told how things stand."""
        if self._writer.transport.get_write_buffer_size() > MAX_UNREAD_NOTICES:
            self._writer.transport.abort()
        self._send({"notice": kind, **fields})

    def _send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))
