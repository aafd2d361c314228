"""Tells which jobs have started or ended. One held request for the daemon's events serves any number of jobs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuctl.client.daemons import LocalBackend
from gpuctl.executor.patience import is_away
from gpuctl.protocol.wire import Refusal

POLL_SECONDS = 1.0  # between listings, while the daemon refuses to give events
_LAST_STATES = ("done", "failed", "cancelled", "timeout", "lost")


@dataclass(frozen=True)
class News:
    """Ids, of other people's jobs too."""

    started: list[int]
    ended: list[int]


class NewsReader:
    def __init__(self, backend: LocalBackend) -> None:
        self._backend = backend
        self._after: int | None = None

    def begin(self) -> None:
        """Read on from now. While the history is damaged there may be no events, and listings have to do."""
        try:
            self._after = self._backend.events(user=None, since=None, tail=1)["after"]
        except Refusal as refusal:
            if is_away(refusal):
                raise
            self._after = None

    def wait(self, watched: Callable[[], list[int]]) -> News:
        """It may return with no news."""
        news = self._from_events()
        if news is None:
            self.begin()
            news = self._from_listing(watched())
        return news

    def _from_events(self) -> News | None:
        """None if some may have been missed: they were too old to keep, or the daemon has restarted."""
        if self._after is None:
            time.sleep(POLL_SECONDS)
            return None
        try:
            page = LocalBackend(patience=0).events(user=None, since=None, after=self._after, wait=True)
        except Refusal as refusal:
            if not is_away(refusal):
                time.sleep(POLL_SECONDS)
            return None
        if page["after"] - self._after != len(page["events"]):
            return None
        self._after = page["after"]
        return News(
            started=[event["job"] for event in page["events"] if event["job"] and event["kind"] == "started"],
            ended=[event["job"] for event in page["events"] if event["job"] and event["kind"] in _LAST_STATES],
        )

    def _from_listing(self, watched: list[int]) -> News:
        live = {job["id"]: job for job in self._backend.listing(mine=True)["jobs"]}
        return News(
            started=[id for id in watched if id in live and live[id]["started"]],
            ended=[id for id in watched if id not in live],
        )
