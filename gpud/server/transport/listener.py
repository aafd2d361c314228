"""Makes the daemon's socket, with its permissions in place before anyone can reach it."""

import fcntl
import logging
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from gpuctl.protocol.wire import MAX_SOCKET_PATH, Refusal
from gpud.host import accounts
from gpud.settings import DEFAULT_GROUP, Settings

log = logging.getLogger(__name__)

BACKLOG = 4096


class Listener:
    """Making one takes the path for this daemon. `open` then puts a listening socket there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock_path = path.with_name(path.name + ".lock")
        try:
            self._claim()
        except OSError as error:
            raise self._cannot(error) from None

    def _cannot(self, error: OSError) -> Refusal:
        return Refusal(
            f"cannot listen on {self.path}: {error.strerror or error}",
            "name a path in a folder that you may write with --socket",
        )

    def _claim(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._folder = os.open(self.path.parent, os.O_PATH | os.O_DIRECTORY)
        if os.path.lexists(self.path) and not stat.S_ISSOCK(self.path.lstat().st_mode):
            raise Refusal(f"cannot listen on {self.path}: something that is no socket is there", "name another path")
        taken = Refusal(
            f"cannot listen on {self.path}: another gpud is already running on it",
            "use that one, or give this one its own --socket",
        )
        # Without a lock, two daemons that start together could both find the old socket dead.
        self._lock = os.open(self._lock_path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise taken from None
        with socket.socket(socket.AF_UNIX) as visitor:
            visitor.setblocking(False)
            with suppress(FileNotFoundError, ConnectionRefusedError):
                visitor.connect(self._address(self.path))
                raise taken

    def _address(self, path: Path) -> str:
        return str(path) if len(bytes(path)) <= MAX_SOCKET_PATH else f"/proc/self/fd/{self._folder}/{path.name}"

    def open(self, settings: Settings, shared: bool) -> socket.socket:
        group = _socket_group(settings) if shared else None
        draft = self.path.with_name(self.path.name + ".new")
        listening = socket.socket(socket.AF_UNIX)
        try:
            draft.unlink(missing_ok=True)
            listening.bind(self._address(draft))
            if group is not None:
                os.chown(draft, -1, group, follow_symlinks=False)
            draft.chmod(settings.socket_mode if shared else 0o600)
            listening.listen(BACKLOG)
            draft.replace(self.path)
        except OSError as error:
            raise self._cannot(error) from None
        return listening

    def close(self) -> None:
        """The socket's file stays. It tells a new gpuctl that a daemon may be restarting, and is worth a wait."""
        with suppress(OSError):
            self._lock_path.unlink()


def _socket_group(settings: Settings) -> int | None:
    group, name = accounts.group_id(settings.socket_group), settings.socket_group
    if group is None and name != DEFAULT_GROUP:
        raise Refusal(
            f"cannot give the socket to the group {name!r}: there is no such group",
            f"make it with `groupadd --system {name}`, or change socket_group",
        )
    if group is None and not settings.socket_mode & 0o002:
        log.warning("only root can connect: there is no group %r (make it with `groupadd --system %s`)", name, name)
    return group
