"""Readiness, status and the watchdog. Without systemd all of it does nothing."""

import logging
import os
import socket

import sdnotify

log = logging.getLogger(__name__)

_FIRST_PASSED_FD = 3


def _meant_for_us(variable: str) -> bool:
    return os.environ.pop(variable, str(os.getpid())) == str(os.getpid())


class Systemd:
    """Takes systemd's variables out of the environment, so that no child mistakes them for its own."""

    def __init__(self) -> None:
        self._notifier = None
        self._status = ""
        if os.environ.get("NOTIFY_SOCKET"):
            try:
                # Without debug, sdnotify swallows every error.
                self._notifier = sdnotify.SystemdNotifier(debug=True)
                self._notifier.socket.settimeout(1)
            except OSError as error:
                log.error("cannot reach systemd's notify socket: %s", error)
        os.environ.pop("NOTIFY_SOCKET", None)

        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = _meant_for_us("WATCHDOG_PID") and microseconds.isdecimal() and int(microseconds)
        self.watchdog_period = int(microseconds) / 1e6 / 3 if watched else None

        passed = os.environ.pop("LISTEN_FDS", "0") != "0"
        os.environ.pop("LISTEN_FDNAMES", None)
        self.listener = None
        if _meant_for_us("LISTEN_PID") and passed:
            self.listener = socket.socket(fileno=_FIRST_PASSED_FD)
            self.listener.set_inheritable(False)

    def notify(self, message: str) -> None:
        if self._notifier:
            try:
                self._notifier.notify(message)
            except OSError as error:
                log.error("cannot notify systemd: %s", error)

    def status(self, line: str) -> None:
        if line != self._status:
            self._status = line
            # sdnotify encodes as Latin-1, and systemd expects UTF-8. Only ASCII is both.
            self.notify("STATUS=" + line.encode("ascii", "replace").decode().replace("\n", " "))
