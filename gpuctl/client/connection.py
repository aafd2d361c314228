"""A connection to the daemon. It uses `_socket`, because `socket` takes longer to import than a whole run."""

from __future__ import annotations

import _socket
import os
import time

from gpuctl.protocol import mentions, wire
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuctl.protocol.replies import Message

REPLY_SECONDS = 30.0
RESTART_SECONDS = 3.0
FIRST_CONTACT_SECONDS = 8.0  # for a daemon that is restarting just as a job is asked for
SELDOM_SECONDS = 5.0
EARLY_SECONDS = 1.0  # well within the five that a daemon waits for the rest of a frame
REBIND_SECONDS = 0.2  # systemd removes a socket, makes it anew, and only then gives it its group


class MarkedRefusal(Refusal):
    """A refusal that names jobs or commands. Its message and hint are plain, and an agent passes on the marked ones."""

    def __init__(self, message: str, hint: str, code: str = "refused", kind: str | None = None) -> None:
        super().__init__(mentions.plain(message), mentions.plain(hint), code, kind)
        self.marked_message = message
        self.marked_hint = hint


class Away(Refusal):
    """The daemon cannot be reached just now. Whether it acted on the last request is unknown."""

    def __init__(self, message: str, hint: str = "see whether it runs with `systemctl status gpud`") -> None:
        super().__init__(message, hint, "away")


class Missing(Away):
    """There is no socket at all, or the daemon cannot start. A first request need not wait for it."""


class Down(Missing):
    """The daemon fails as it starts, or a host cannot be reached. Retry only seldom: each try is costly."""


class Unanswered(Away):
    """A request was sent, and no answer came."""


class Silent(Away):
    """The socket takes connections, and nothing answers."""


def find_socket() -> str:
    if named := os.environ.get("GPUD_SOCKET"):
        return named
    private = wire.private_socket()
    if private and not os.path.exists(wire.SYSTEM_SOCKET) and os.path.exists(private):
        return private
    return wire.SYSTEM_SOCKET


def is_gone_for_good(path: str) -> bool:
    """Whether this was the socket of a `gpud try` that has ended. Any other daemon may come back."""
    folder = os.path.dirname(path)
    return os.path.basename(folder).startswith(wire.TRIAL_PREFIX) and not os.path.isdir(folder)


class Link:
    def __init__(self, path: str) -> None:
        self.path = path
        self._buffer = bytearray()
        self._notices: list[Message] = []
        self._announced_at: float | None = None
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            self._connect()
        except OSError as error:
            self.close()
            raise _explain(path, error) from None

    def _connect(self) -> None:
        self._socket.settimeout(REPLY_SECONDS)
        if len(os.fsencode(self.path)) <= wire.MAX_SOCKET_PATH:
            self._socket.connect(self.path)
            return
        fd = os.open(self.path, os.O_PATH)
        try:
            self._socket.connect(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_idle(self) -> bool:
        """Whether all that was read has been used, so that another process could read on from here."""
        return not (self._buffer or self._notices)

    def close(self) -> None:
        self._socket.close()

    def announce(self) -> None:
        """Send the first byte of the next request, which tells the daemon that an `ask` is coming."""
        self._write(wire.FIRST_BYTE)
        self._announced_at = time.monotonic()

    def is_overdue(self) -> bool:
        """Whether the daemon may soon give up on the request that was announced."""
        return self._announced_at is not None and time.monotonic() > self._announced_at + EARLY_SECONDS

    def send(self, verb: str, fields: Message) -> None:
        frame = wire.encode({"v": wire.VERSION, "verb": verb, **fields})
        if self._announced_at is not None:
            frame, self._announced_at = frame.removeprefix(wire.FIRST_BYTE), None
        self._write(frame)

    def _write(self, data: bytes) -> None:
        try:
            self._socket.settimeout(REPLY_SECONDS)
            self._socket.sendall(data, _socket.MSG_NOSIGNAL)
        except OSError:
            pass  # the next read gives the daemon's error, or shows that it is gone

    def receive(self, timeout: float | None) -> Message | None:
        """The next reply or notice, or None if none comes in time. An error reply is raised."""
        while (message := wire.take(self._buffer, wire.MAX_REPLY)) is None:
            try:
                self._socket.settimeout(None if timeout is None else max(0.0, timeout))
                data = self._socket.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                return None
            except OSError:
                data = b""
            if not data:
                raise Away(f"cannot reach gpud at {self.path}: it closed the connection")
            self._buffer += data
        if error := message.get("error"):
            if error["code"] == "stalled":  # as when this process was stopped just after it connected
                raise Away(error["message"])
            if error["code"] == "down":
                raise Down(error["message"], error["hint"])
            mentions.from_wire(error)
            raise MarkedRefusal(error["message"], error["hint"], error["code"], error.get("kind"))
        return message

    def reply(self, timeout: float = REPLY_SECONDS) -> Message:
        """The answer to the last request. Notices that come before it are kept for `notice`."""
        while (message := self.receive(timeout)) is not None:
            if "ok" in message:
                result: Message = message["ok"]
                return result
            self._notices.append(message)
        raise Silent(f"cannot reach gpud at {self.path}: it does not answer")

    def call(self, verb: str, fields: Message, timeout: float = REPLY_SECONDS) -> Message:
        self.send(verb, fields)
        return self.reply(timeout)

    def notice(self, timeout: float | None) -> Message | None:
        if self._notices:
            return self._notices.pop(0)
        return self.receive(timeout)


def connect(path: str, patience: float = RESTART_SECONDS) -> Link:
    """Connect, and keep trying for `patience` seconds if nobody listens: the daemon may be restarting."""
    begun = time.monotonic()
    while True:
        try:
            return Link(path)
        except Refusal as refusal:
            listening_soon = isinstance(refusal, Away) and not isinstance(refusal, Missing)
            if time.monotonic() >= begun + (patience if listening_soon else REBIND_SECONDS):
                raise
        time.sleep(0.05)


def connect_early() -> Link | None:
    """A connection for an `ask` that is not ready yet, so that the daemon can prepare meanwhile.

    None if that fails. The later, usual attempt then waits for the daemon, or says what is wrong.
    """
    path = find_socket()
    if not os.path.isabs(path):
        return None  # --chdir may yet change what it means
    try:
        link = Link(path)
    except Refusal:
        return None
    link.announce()
    return link


def call(verb: str, fields: Message, patience: float = RESTART_SECONDS, timeout: float = REPLY_SECONDS) -> Any:
    """Send one request on a connection of its own. If a restart cuts it off, repeat it for `patience` seconds."""
    path = find_socket()
    deadline = None  # set once a request has been cut off
    while True:
        link = None
        try:
            link = connect(path, patience)
            return link.call(verb, fields, timeout)
        except Down:
            raise
        except Refusal as refusal:
            daemon_refused = link is not None and not isinstance(refusal, Away)
            never_connected = link is None and deadline is None
            if daemon_refused or never_connected:
                raise
            if deadline is None:
                deadline = time.monotonic() + patience
            if isinstance(refusal, Silent) or time.monotonic() >= deadline:
                raise Unanswered(refusal.message) from None
            time.sleep(0.05)
        finally:
            if link:
                link.close()


def _explain(path: str, error: OSError) -> Refusal:
    if isinstance(error, PermissionError):
        return Refusal(f"cannot connect to gpud at {path}: permission denied", _access_hint(path), "denied")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        hint = "start it with `sudo systemctl start gpud`, or try a private one with `gpud try`"
        if os.environ.get("GPUD_SOCKET"):
            hint = "check GPUD_SOCKET, or start a daemon there with `gpud serve`"
        return Missing(f"cannot reach gpud: no daemon is running at {path}", hint)
    why = "it is not running" if isinstance(error, ConnectionRefusedError) else error.strerror
    return Away(f"cannot reach gpud at {path}: {why}")


def _access_hint(path: str) -> str:
    """What a user who may not open the socket should do."""
    import grp
    import pwd

    try:
        info = os.stat(path)
    except OSError:
        return f"ask an admin for access to {os.path.dirname(path)}"
    if not info.st_mode & 0o020:
        return "that daemon is private to its owner; start your own with `gpud try`"
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        user = "YOUR_NAME"
    try:
        entry = grp.getgrgid(info.st_gid)
        group, members = entry.gr_name, entry.gr_mem
    except KeyError:
        group, members = str(info.st_gid), []
    if info.st_gid == 0:
        return f"ask an admin to run `groupadd --system gpud; usermod -aG gpud {user}` and restart gpud"
    if user in members:
        return f"you joined the group {group} after this session began: log in again, or run `newgrp {group}`"
    return f"ask an admin to add you to the group {group} (`sudo usermod -aG {group} {user}`), then log in again"
