"""Waits in the queue until GPUs are granted, through any number of daemon restarts."""

from __future__ import annotations

import time

from gpuctl.client import connection
from gpuctl.client.connection import Away, Link, MarkedRefusal
from gpuctl.client.job_request import start_times
from gpuctl.protocol import mentions
from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    from gpuctl.client.asking import Ask
    from gpuctl.protocol.replies import Grant, Message, Standing, Waiting

    class Display(Protocol):
        """Shows the wait to the user. The texts have the marks of mentions.py."""

        @property
        def live(self) -> bool:
            """Whether it should be refreshed each second."""

        def show(self, text: str, clock: str) -> None: ...
        def warn(self, text: str) -> None: ...
        def clear(self) -> None: ...


SILENCE_SECONDS = 5.0  # before a daemon that does not answer is said to be away


class Ticket:
    """A place in the queue."""

    def __init__(self, ask: Ask, display: Display) -> None:
        self.link, self.path = ask.link, ask.link.path
        self.job: int | None = None
        self.key: str = ask.fields["key"]
        self._request = ask.fields
        self._begun = ask.begun
        self._max_wait = ask.request.max_wait
        self._display = display
        self._reason = ""
        self._warned: set[str] = set()

    def wait(self, take: Callable[[], Grant | None], when_next: Callable[[], None] | None = None) -> Grant:
        """Wait for the grant. `take` answers each offer, usually through `self.take`.

        `when_next` is called once the job is next in line, and again after each restart of the daemon.
        """
        try:
            while True:
                try:
                    return self._follow(take, when_next)
                except Away as away:
                    if self.job is None and isinstance(away, connection.Missing):
                        raise
                    self._reconnect(away)
        finally:
            self._display.clear()

    def prepare(self, fields: Message) -> None:
        """Let the daemon do ahead what it can of a `take` with these fields."""
        try:
            self.link.call("prepare", {"job": self.job, "key": self.key, **fields}, SILENCE_SECONDS)
        except Away:
            raise
        except Refusal:
            pass  # a daemon before 0.4.0 lacks the verb, and `take` tells of any other fault

    def take(self, fields: Message) -> Grant | None:
        """None if the offer is no longer open."""
        reply: Any = self.link.call("take", {"job": self.job, "key": self.key, **fields})
        return reply if reply["granted"] else None

    def withdraw(self, *, timed_out: bool = False) -> bool:
        """Leave the queue. False if no daemon answered; a queued job then still ends when this process does."""
        try:
            self.link.call("withdraw", {"job": self.job, "key": self.key, "timed_out": timed_out}, SILENCE_SECONDS)
        except Refusal as refusal:
            return not isinstance(refusal, Away)
        return True

    def abandon(self) -> None:
        """Give up the job after an interruption. If its id is not known yet, asking again with the key tells it."""
        try:
            job = self.job or connection.call("ask", self._request)["job"]
            connection.call("withdraw", {"job": job, "key": self.key})
        except Refusal:
            pass  # it was refused, or ends with this process

    def _follow(self, take: Callable[[], Grant | None], when_next: Callable[[], None] | None) -> Grant:
        """Act on the notices of one connection."""
        message: Any = {"notice": "standing", **self.link.reply(SILENCE_SECONDS)}
        waiting = ""  # empty until the daemon has said that the job must wait
        while True:
            kind = mentions.from_wire(message).get("notice") if message else None
            if kind == "standing":
                self._on_standing(message)
            elif kind == "offer":
                if grant := take():
                    return grant
                waiting = ""
            elif kind == "waiting":
                waiting = self._on_waiting(message)
                if when_next and message["place"] == 1:
                    when_next()
                    when_next = None
            # What has already arrived comes first: it may be the offer.
            message = self.link.notice(0 if waiting else 2 * SILENCE_SECONDS)
            if message is None:
                if not waiting:
                    raise connection.Silent(f"cannot reach gpud at {self.path}: it does not answer")
                self._give_up_if_due()
                self._show(f"{waiting}: {self._reason}")
                message = self.link.notice(self._seconds_to_sleep())

    def _on_standing(self, standing: Standing) -> None:
        self.job = standing["job"]
        # A daemon that has restarted sends its warnings again.
        for warning in standing.get("warnings") or []:
            if warning not in self._warned:
                self._warned.add(warning)
                self._display.warn(warning)
        if standing["outcome"]:
            job = mentions.job(self.job)
            why = f"job {job} did not start: {standing['reason']}"
            raise MarkedRefusal(why, f"see its events with `gpuctl show {job}`", kind="cancelled")

    def _on_waiting(self, notice: Waiting) -> str:
        """Note the reason, and return the words that go before it."""
        self._reason = "; ".join([notice["reason"], *start_times(notice)])
        text = f"job {mentions.job(notice['job'])} is waiting"
        if notice["place"] == 1:
            text += ", next in line"
        elif notice["place"]:
            text += f", place {notice['place']}"
        if notice["place"] and notice.get("place_is_guess"):
            text += " (a guess)"
        return text

    def _seconds_left(self) -> float | None:
        return None if self._max_wait is None else self._begun + self._max_wait - time.monotonic()

    def _seconds_to_sleep(self) -> float | None:
        left = self._seconds_left()
        if not self._display.live:
            return left
        return 1.0 if left is None else min(left, 1.0)

    def _show(self, text: str) -> None:
        self._display.show(text, clock=f"[{format_time(int(time.monotonic() - self._begun))}]")

    def _give_up_if_due(self) -> None:
        if (left := self._seconds_left()) is not None and left <= 0:
            self.withdraw(timed_out=True)
            when = f"within {format_time(self._max_wait)}" if self._max_wait else "now"
            hint = f"see who is in the way with `{mentions.LS}`, or allow a longer --max-wait"
            raise MarkedRefusal(f"cannot start {when}: {self._reason}", hint, "max-wait")

    def _reconnect(self, away: Away) -> None:
        """Wait for a daemon, and ask again. The request's key keeps that from making a second job."""
        self.link.close()
        since = time.monotonic()
        pause = connection.SELDOM_SECONDS if isinstance(away, connection.Missing) else 0.02
        while True:
            self._reason = "gpud is away"
            self._give_up_if_due()
            if connection.is_gone_for_good(self.path):
                raise away
            if time.monotonic() > since + 1 or isinstance(away, connection.Silent):
                self._show("gpud is away; waiting for it to come back, with no loss of place")
            time.sleep(pause)
            pause = min(1.5 * pause, 0.5)
            try:
                self.link = Link(self.path)
            except Refusal:
                continue  # even a denial: a socket that systemd has just made has yet to get its group
            self.link.send("ask", {**self._request, "job": self.job})
            return
