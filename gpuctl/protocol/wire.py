"""The frames that gpuctl and gpud exchange. docs/protocol.md describes what they carry.

A frame is a four-byte big-endian length, then one msgpack map. Every `gpuctl run` loads this module, so
it imports as little as it can.
"""

from __future__ import annotations

import os
import sys

from gpuctl.protocol import smallpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RELEASE = "0.4.2"  # the version of gpud and gpuctl
VERSION = 1  # of the protocol
MAX_REQUEST = 1 << 22
FIRST_BYTE = b"\0"  # of every request, since its length is at most MAX_REQUEST
MAX_CANCELLED = 1000  # jobs in one `cancel_mine`
TIME_LIMIT_STATUS = 124
# What the keeper of a submitted job writes to the daemon, a line each: the step that it is at, and why it gave up.
STEP, LASTING = "step: ", "lasting: "  # the second is before a fault that no wait would mend
TURNED_AWAY = "turned away"  # a keeper's last word on stderr, when the offer that it came for has gone
MAX_REPLY = 1 << 30
SYSTEM_SOCKET = "/run/gpud/gpud.sock"
TRIAL_PREFIX = "gpud-try-"  # of the folder that holds the socket of a `gpud try`
# sockaddr_un holds 108 bytes. Longer paths are reached through /proc/self/fd.
MAX_SOCKET_PATH = 107
_SMALL = 1 << 14  # above this, importing the library pays for itself


class Refusal(Exception):
    """Something that cannot be done, in words for a person: what and why, then what to do next.

    `code` is its broad class, which decides the exit status. `kind` says more, where a client has a choice to make.
    """

    def __init__(self, message: str, hint: str = "", code: str = "refused", kind: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.code = code
        self.kind = kind

    def explain(self, program: str) -> str:
        return f"{program}: {self.message}" + (f"\nhint: {self.hint}" if self.hint else "")


def private_socket() -> str | None:
    """Where the daemon of an ordinary user listens by default."""
    folder = os.environ.get("XDG_RUNTIME_DIR")
    return os.path.join(folder, "gpud.sock") if folder else None


def _codec(size: int) -> Any:
    if size <= _SMALL and "msgpack" not in sys.modules:
        return smallpack
    import msgpack

    return msgpack


def encode(message: dict[str, Any]) -> bytes:
    body: bytes = _codec(0).packb(message)
    return len(body).to_bytes(4, "big") + body


def take(buffer: bytearray, limit: int) -> dict[str, Any] | None:
    """Remove the first whole frame from `buffer` and return its message, or None if more must arrive."""
    if len(buffer) < 4:
        return None
    size = int.from_bytes(buffer[:4], "big")
    if size > limit:
        raise _bad_frame(f"it is {size} bytes long, and the limit is {limit}")
    if len(buffer) < 4 + size:
        return None
    body = bytes(buffer[4 : 4 + size])
    del buffer[: 4 + size]
    try:
        message = _codec(size).unpackb(body)
    except (ValueError, TypeError, OverflowError):
        raise _bad_frame("it is not valid msgpack") from None
    if not isinstance(message, dict):
        raise _bad_frame("it is not a map")
    return message


def _bad_frame(why: str) -> Refusal:
    return Refusal(
        f"cannot read the frame: {why}",
        "a frame is a 4-byte big-endian length, then one msgpack map",
        "protocol",
    )
