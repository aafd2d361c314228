"""What clients have asked for and been told of bookings, and the promises that none is lost and none overlaps.

A booking's GPUs change with no reply to anyone. So after each step the calendar takes the answer that `reservations`
would give at that moment. A real request would not do: it wakes the daemon, and would hide a timer that is missing.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass

from gpud.server import booking_views

KEPT_FOR = 7 * 86400  # after its end


@dataclass(eq=False)
class Entry:
    """A request for a booking. Its key is sent as its reason too, so that it is known before any reply is heard."""

    key: str
    uid: int | None  # None for a maintenance window
    by_admin: bool
    admin_tried_a_change: bool = False  # if that made it larger, it counts as an admin's
    id: int | None = None
    told: dict | None = None  # the last reply about it, unless it may have changed since
    changing: bool = False
    seemed_over: bool = False  # by a clock that has then been set back, if it is shown again
    may_be_ended: bool = False  # by `drain --off`


class Calendar:
    def __init__(self, world):
        self._world = world
        self.entries = {}  # by key
        self.shown = {}  # for each entry that is not over, what a client would be told now
        self._granted_at = {}  # by uid and GPU: when an admin's booking last had it
        self._ends = {}  # by entry, as last shown
        self._restoring = 0
        self._movable_since = {}  # by each entry that shares a GPU with another, though there is room elsewhere

    def _require(self, holds, promise, text):
        self._world.witness.require(holds, promise, text)

    def new_entry(self, uid, by_admin):
        key = f"booking{len(self.entries)}"
        self.entries[key] = Entry(key, uid, by_admin, may_be_ended=uid is None and self._restoring > 0)
        return self.entries[key]

    def told(self, entry, reservation):
        self._is_named(entry, int(reservation["id"].removeprefix("R")))
        entry.told = reservation

    def _is_named(self, entry, id):
        self._require(entry.id in (None, id), "booking kept", f"{entry.key} made both R{entry.id} and R{id}")
        entry.id = id

    @contextmanager
    def restoring(self):
        """`drain --off` ends the maintenance windows that are under way."""
        for entry in self.entries.values():
            entry.may_be_ended |= entry.uid is None
        self._restoring += 1
        try:
            yield
        finally:
            self._restoring -= 1

    def granted_gpus(self, uid, since):
        """Those that an admin had booked for the user at some time since then. No limit counts them."""
        return {index for (owner, index), at in self._granted_at.items() if owner == uid and at >= since}

    def look(self, daemon):
        bookings, wall = daemon.table.state.bookings, self._world.kernel.now().wall
        true_time = self._world.kernel.true_time()
        for booking in bookings.values():
            self._is_named(self.entries[booking.reason], booking.id)
        for entry in self.entries.values():
            if entry.told:
                self._check_kept(entry, bookings.get(entry.id))
            elif entry.id not in bookings and self._ends.get(entry, math.inf) < true_time - KEPT_FOR:
                entry.id = None  # it is history, and its key is forgotten with it
        to_come = [booking for booking in bookings.values() if not booking.cancelled and wall < booking.until]
        self.shown = {self.entries[view["reason"]]: view for view in booking_views.reservations(daemon.table, to_come)}
        for entry, view in self.shown.items():
            self._check_size(view, bookings[entry.id])
            self._ends[entry] = end_of(view)
            if (entry.by_admin or entry.admin_tried_a_change) and view["begins"] <= wall:
                self._granted_at |= {(entry.uid, index): self._world.agenda.now for index in view["gpus"]}
        self._check_overlaps(daemon.table.paused)

    def clock_steps(self):
        for entry in self.entries.values():
            entry.seemed_over |= self._ends.get(entry, math.inf) <= self._world.kernel.now().wall

    def _check_kept(self, entry, booking):
        told = entry.told
        if booking is None:
            # One that was made while the clock was months behind is history once the clock is right.
            is_history = told["begins"] < self._world.kernel.true_time() - KEPT_FOR
            self._require(is_history, "booking kept", f"{told} is lost")
            return
        kept = booking.uid == entry.uid and booking.reason == entry.key and booking.begins == told["begins"]
        if not entry.may_be_ended:
            kept &= booking.ends == told["ends"] and booking.cancelled == (told["state"] == "cancelled")
            kept &= entry.uid is None or booking.demand.gpus == told["demand"]["gpus"]
        if not kept:
            self._require(False, "booking kept", f"a client was told {told}, but it is {booking}")

    def _forgotten(self):
        """How many GPUs the daemon does not know of, since they vanished before it started."""
        known = self._world.host.daemon.table.state.gpus
        return sum(card.gpu.uuid not in known for card in self._world.gpus.cards)

    def _check_size(self, view, booking):
        demand, gpus = view["demand"], view["gpus"]
        is_explained = view["at_risk"] or view["state"] == "lent" or view["kind"] == "maintenance"
        # A GPU that was lost before the daemon ever read it has a made-up name, until it answers.
        unnamed = sum(uuid.startswith("unknown-") for uuid in booking.uuids)
        if 0 < demand["gpus"] - len(gpus) <= self._forgotten() + unnamed and is_explained:
            return
        if len(gpus) != demand["gpus"] or sorted(demand["gpu_ids"] or gpus) != gpus:
            self._require(False, "no overbooking", f"{view} has other GPUs than were booked")

    def _check_overlaps(self, is_paused):
        """Each has as many GPUs as were booked. If no two have the same one, they have no more than the machine.

        A booking that returns when the clock is set back may find its GPU given away. Both must then be shown at risk,
        and one that can move must do so.
        """
        world, movable_since = self._world, {}
        for entry, view in self.shown.items():
            rivals = {other: theirs for other, theirs in self.shown.items() if _are_rivals(view, theirs)}
            world.trace.reached["bookings overlap"] += bool(rivals)
            sharers = [other for other, theirs in rivals.items() if set(view["gpus"]) & set(theirs["gpus"])]
            if not sharers:
                continue
            text = f"{view} has the same GPU as R{sharers[0].id}"
            self._require(entry.seemed_over or all(other.seemed_over for other in sharers), "no overbooking", text)
            if view["state"] == "lent":
                continue
            world.trace.reached["booking returns to a GPU that was given away"] += 1
            self._require(view["at_risk"], "no overbooking", text)
            taken = {index for theirs in rivals.values() for index in theirs["gpus"]}
            room = len(world.gpus.cards) - self._forgotten() - len(taken)
            if entry.uid and not view["demand"]["gpu_ids"] and room >= len(view["gpus"]) and not is_paused:
                movable_since[entry] = self._movable_since.get(entry, world.agenda.now)
                could_act = max(movable_since[entry], world.witness.delays.last())
                self._require(world.agenda.now < could_act + 2 * world.settings.poll, "no overbooking", text)
        self._movable_since = movable_since


def _are_rivals(first, second):
    """Two maintenance windows may have the same GPU."""
    if first is second or first["kind"] == second["kind"] == "maintenance":
        return False
    return first["begins"] < end_of(second) and second["begins"] < end_of(first)


def end_of(view):
    return math.inf if view["ends"] is None else view["ends"]
