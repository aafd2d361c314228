"""This machine's daemon, for a program that would rather wait out its restart than fail."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from gpuctl.client import connection, following
from gpuctl.client.daemons import LocalBackend
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import MAX_CANCELLED, Refusal

NO_FORECAST = 0.001  # as the `wait` of a `show`: the daemon then does not work out when the job will start
_WARN_AFTER_SECONDS = 10.0


class PatientBackend(LocalBackend):
    """It repeats a request until the daemon answers. A `submit` keeps its key, and so makes one job."""

    def __init__(self, on_long_wait: Callable[[str], None] | None = None) -> None:
        super().__init__()
        self.is_patient = True  # any thread may clear it, to end the waiting
        self._on_long_wait = on_long_wait

    def _call(self, verb: str, fields: Message) -> Any:
        return self._repeat(super()._call, verb, fields)

    def _call_with_key(self, verb: str, fields: Message) -> Any:
        return self._repeat(super()._call_with_key, verb, fields)

    def _repeat(self, call: Callable[[str, Message], Any], verb: str, fields: Message) -> Any:
        warn_at = time.monotonic() + _WARN_AFTER_SECONDS
        while True:
            try:
                return call(verb, fields)
            except Refusal as refusal:
                if not (self.is_patient and is_away(refusal)) or self.is_gone_for_good():
                    raise
                if self._on_long_wait and time.monotonic() > warn_at:
                    self._on_long_wait(f"{refusal.message}; waiting for it")
                is_down = isinstance(refusal, connection.Down)
                time.sleep(connection.SELDOM_SECONDS if is_down else following.RETRY_SECONDS)


def is_away(refusal: Refusal) -> bool:
    """A socket that systemd has just made has yet to get its group, so a denial of the connection counts too."""
    is_from_daemon = isinstance(refusal, connection.MarkedRefusal)
    return isinstance(refusal, connection.Away) or (refusal.code == "denied" and not is_from_daemon)


def cancel_all(backend: LocalBackend, ids: Sequence[int], *, only_queued: bool = False) -> set[int]:
    """Returns those that it cancelled. The newest go first, so that none starts on the GPUs that another leaves."""
    newest_first = sorted(ids, reverse=True)
    cancelled: set[int] = set()
    for at in range(0, len(ids), MAX_CANCELLED):
        reply = backend.cancel_mine(newest_first[at : at + MAX_CANCELLED], queued=only_queued, force=False)
        cancelled.update(reply["jobs"])
    return cancelled
