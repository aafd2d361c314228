"""The line between the supervisor and each of its two children. An event is a JSON object on a line of text."""

from __future__ import annotations

import json
import socket
from contextlib import suppress
from typing import Any

Event = dict[str, Any]


class Line:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._buffer = b""
        self.is_open = True

    @staticmethod
    def pair() -> tuple[Line, Line]:
        one, other = socket.socketpair()
        return Line(one), Line(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self.is_open = False
        self._socket.close()

    def send(self, event: str, **fields: object) -> None:
        with suppress(OSError):  # the other side has gone, which the next `receive` shows
            self._socket.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    def receive(self) -> list[Event]:
        """Those that have arrived. It never waits."""
        while self.is_open:
            try:
                data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._buffer += data
            if not data:
                self.close()
        *lines, self._buffer = self._buffer.split(b"\n")
        return [json.loads(line) for line in lines]
