"""One client's connection: frames in, replies and notices out, with limits on all of them.

It works on the bare socket. Setting up asyncio's streams for each caller took a fifth of the daemon's time.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from gpuctl.protocol import mentions, wire
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import Refusal
from gpud.server.transport.peer import Peer
from gpud.server.transport.quota import SMALL_REQUEST, Quota

log = logging.getLogger(__name__)

Reply = Mapping[str, object]  # one of the types in replies.py

STALL_SECONDS = 5
MAX_UNREAD_NOTICES = 1 << 16  # bytes, beyond what the kernel holds


class Connection:
    def __init__(self, sock: socket.socket, peer: Peer, quota: Quota, on_announcement: Callable[[], None]) -> None:
        """`on_announcement` is called if the client sends its first byte alone, which says that an `ask` is coming."""
        self._on_announcement = on_announcement
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._inbox, self._outbox = bytearray(), bytearray()
        self._drained = asyncio.Event()
        self._has_spoken = False
        self._open = True
        self._in_hand = self._counted = 0  # bytes: of the request being answered, and as the quota has them
        self.peer, self.quota = peer, quota

    @property
    def request_size(self) -> int:
        """Of the request that is being answered."""
        return self._in_hand

    async def serve(self, answer: Callable[["Connection", Message], Awaitable[Reply]]) -> None:
        """Answer requests in order, until the client leaves or breaks the framing."""
        try:
            while (request := await self._receive()) is not None:
                try:
                    await self.quota.turn()
                    self._send({"ok": await answer(self, request)})
                except Refusal as refusal:
                    self.refuse(refusal)
                except Exception as error:
                    log.exception("cannot answer a request")
                    hint = "this is a fault in gpud; its log has the details"
                    self.refuse(Refusal(f"cannot answer: {type(error).__name__}", hint, "internal"))
                request, self._in_hand = None, 0
                self._count()
                # A client that does not read its replies is not read from.
                await (self._drained.wait() if self._outbox else asyncio.sleep(0))
        except Refusal as refusal:
            self.refuse(refusal)
        except OSError:
            pass

    async def _receive(self) -> Message | None:
        stall, arrived = None, len(self._inbox)
        try:
            while (request := wire.take(self._inbox, wire.MAX_REQUEST)) is None:
                if stall is None and (self._inbox or not self._has_spoken):
                    stall = self._loop.call_later(STALL_SECONDS, self._stalled)
                if not (data := await self._loop.sock_recv(self._socket, 1 << 16)):
                    return None
                self._inbox += data
                if self._inbox == wire.FIRST_BYTE and not self._has_spoken:
                    self._on_announcement()
                arrived += len(data)
                self._count()
                if len(self._inbox) > SMALL_REQUEST:
                    self.quota.check()
        finally:
            if stall:
                stall.cancel()
        self._has_spoken, self._in_hand = True, arrived - len(self._inbox)
        return request

    def _count(self) -> None:
        held = self._in_hand + len(self._inbox) + len(self._outbox)
        self.quota.buffered, self._counted = self.quota.buffered + held - self._counted, held

    def _stalled(self) -> None:
        why = f"cannot read the frame: it was not complete within {STALL_SECONDS}s"
        self.refuse(Refusal(why, "connect again, and send each request whole", "stalled"))
        self._hang_up()

    def refuse(self, refusal: Refusal) -> None:
        error = {"code": refusal.code, "message": refusal.message, "hint": refusal.hint}
        if refusal.kind:
            error["kind"] = refusal.kind
        self._send({"error": mentions.to_wire(error, "message", "hint")})

    def notify(self, kind: str, fields: Reply) -> None:
        """A client that has long stopped reading is dropped. It reconnects, and is told how things stand."""
        if len(self._outbox) > MAX_UNREAD_NOTICES:
            self._hang_up()
        self._send({"notice": kind, **fields})

    def _send(self, message: Message) -> None:
        if not self._open:
            return
        waiting = bool(self._outbox)
        self._outbox += wire.encode(message)
        if not waiting:
            self._write()
            if self._outbox:
                self._drained.clear()
                self._loop.add_writer(self._socket, self._write_more)

    def _write(self) -> None:
        try:
            del self._outbox[: self._socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # what it sent before it left is still carried out
        self._count()

    def _write_more(self) -> None:
        self._write()
        if not self._outbox:
            self._stop_writing()

    def _stop_writing(self) -> None:
        self._loop.remove_writer(self._socket)
        self._outbox.clear()
        self._drained.set()

    def _hang_up(self) -> None:
        """This also ends `serve`, which then finds the end of its input."""
        self._open = False
        if self._outbox:
            self._stop_writing()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._hang_up()
        self._socket.close()
        self._inbox.clear()
        self._in_hand = 0
        self._count()
