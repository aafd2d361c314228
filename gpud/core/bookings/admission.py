"""Making, changing and cancelling a booking or a maintenance window."""

import math
from dataclasses import dataclass, replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import MAX_TIME, count
from gpuctl.protocol.wire import Refusal
from gpud.core.bookings import member_limits, phases
from gpud.core.bookings.assignment import Assigner
from gpud.core.gpus import health
from gpud.core.jobs import feasibility, validation
from gpud.core.state.booking import Booking
from gpud.core.state.model import MAX_NAME, Demand, Now
from gpud.core.state.records import Booked, Record
from gpud.core.state.table import Table

MAX_BOOKINGS = 256  # that are not over
MAX_MOVES = 500  # that are tried in the search for another time
LATENESS = 60.0  # a start that is no further in the past means now


@dataclass(frozen=True)
class Booker:
    """Who asks."""

    uid: int
    user: str
    is_admin: bool
    groups: tuple[str, ...] = ()  # those that have limits of their own


@dataclass(frozen=True)
class Wish:
    key: str
    uid: int | None  # whom it is for; None for maintenance
    user: str | None
    demand: Demand
    begins: float
    ends: float | None
    reason: str = ""


@dataclass(frozen=True)
class Change:
    """None leaves a thing as it is. `begins` alone keeps the length."""

    begins: float | None = None
    ends: float | None = None
    time: float | None = None
    gpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    types: tuple[str, ...] | None = None
    reason: str | None = None


def find(table: Table, id: int) -> Booking:
    if id not in table.state.bookings:
        raise Refusal(f"cannot find booking R{id}", f"see them with `{mentions.CALENDAR}`", "unknown")
    return table.state.bookings[id]


def reserve(table: Table, wish: Wish, booker: Booker, now: Now) -> list[Record]:
    if len(phases.not_over(table, now)) >= MAX_BOOKINGS:
        raise Refusal(f"cannot keep over {MAX_BOOKINGS} bookings", f"cancel some; see `{mentions.CALENDAR}`")
    if wish.uid != booker.uid and not booker.is_admin:
        raise Refusal(f"cannot book for {wish.user}: only admins book for others", "leave out --user", "denied")
    booking = Booking(
        id=table.state.next_booking,
        key=wish.key,
        by=booker.user,
        by_uid=booker.uid,
        by_admin=booker.is_admin,
        uid=wish.uid,
        user=wish.user,
        demand=wish.demand if wish.uid is None else _checked_demand(table, wish.demand),
        begins=_checked_start(wish.begins, now),
        ends=wish.ends,
        reason=wish.reason,
    )
    return _place(table, booking, booker, "made", now, within_limits=booker.is_admin)


def window_demand(table: Table, names: tuple[str, ...], everything: bool) -> Demand:
    uuids = health.gpus_named(table, names, everything, "")
    return Demand(len(uuids), uuids)


def change(table: Table, id: int, wanted: Change, booker: Booker, now: Now) -> list[Record]:
    old = _own_booking(table, id, booker, "update")
    what = f"cannot update {old.name}"
    if wanted == Change():
        raise Refusal(f"{what}: no change was named", "give --from, --until, --time, -n or --reason", "usage")
    if old.is_over(now.wall):
        raise Refusal(f"{what}: it is over", "make a new one with `gpuctl reserve`")
    new = _with_times(old, wanted, now)
    new = replace(new, demand=_changed_demand(table, old, wanted))
    if wanted.reason is not None:
        new = replace(new, reason=wanted.reason)
    asks_no_more = _is_within(new, old)
    if old.by_admin and not (booker.is_admin or asks_no_more):
        raise Refusal(f"{what}: an admin made it, so you can only make it smaller", "ask an admin", "denied")
    if booker.is_admin and not asks_no_more:
        new = replace(new, by_admin=True)
    return _place(table, new, booker, "changed", now, within_limits=booker.is_admin or asks_no_more)


def cancel(table: Table, id: int, booker: Booker, now: Now) -> list[Record]:
    """Jobs that are on its GPUs go on."""
    booking = _own_booking(table, id, booker, "cancel")
    if booking.is_over(now.wall):
        return []
    return [_cancelled(booking, booker.user, now)]


def end_windows(table: Table, uuids: tuple[str, ...], everything: bool, user: str, now: Now) -> list[Record]:
    """`drain --off` takes GPUs out of the windows that are under way."""
    records: list[Record] = []
    for window in phases.not_over(table, now):
        if not (window.is_maintenance and window.is_under_way(now.wall)):
            continue
        before = window.uuids or tuple(gpu.uuid for gpu in table.known() if not gpu.parent)
        left = () if everything else tuple(uuid for uuid in before if uuid not in uuids)
        if not left:
            records.append(_cancelled(window, user, now))
        elif left != before:
            smaller = replace(window, demand=Demand(len(left), left), uuids=left)
            records.append(Booked(now.wall, smaller, _news(smaller, "changed", user)))
    return records


def _cancelled(booking: Booking, user: str, now: Now) -> Booked:
    has_begun = booking.is_under_way(now.wall)
    cancelled = replace(booking, cancelled=True, ends=now.wall if has_begun else booking.ends)
    news = f"{booking.label} was {'ended early' if has_begun else 'cancelled'} by {user}"
    return Booked(now.wall, cancelled, news, tell=booking.user not in (None, user))


def _own_booking(table: Table, id: int, booker: Booker, verb: str) -> Booking:
    booking = find(table, id)
    if booking.uid != booker.uid and not booker.is_admin:
        whose = "it is a maintenance window" if booking.is_maintenance else f"it belongs to {booking.user}"
        raise Refusal(f"cannot {verb} {booking.name}: {whose}", "ask an admin", "denied")
    return booking


def _checked_start(begins: float, now: Now) -> float:
    if begins < now.wall - LATENESS:
        why = f"{mentions.time(begins)} is in the past; it is now {mentions.time(now.wall)}"
        raise Refusal(f"cannot book from then: {why}", "give a later time, or `now`", "usage")
    return max(begins, now.wall)


def _checked_demand(table: Table, demand: Demand) -> Demand:
    if demand.gpus < 1:
        raise Refusal("cannot book no GPU", "give -n 1 or more", "usage")
    if max(len(demand.gpu_ids), len(demand.types)) > validation.MAX_CHOICES or sum(map(len, demand.types)) > MAX_NAME:
        raise Refusal("cannot choose among so many", "name fewer GPUs or types", "usage")
    demand = replace(demand, gpu_ids=feasibility.resolve_gpu_ids(table, demand))
    feasibility.check_gpus(table, demand)
    return demand


def _changed_demand(table: Table, old: Booking, wanted: Change) -> Demand:
    if (wanted.gpus, wanted.gpu_ids, wanted.types) == (None, None, None):
        return old.demand
    if old.is_maintenance:
        if not wanted.gpu_ids or wanted.types:
            raise Refusal(f"cannot update {old.name}: maintenance is for GPUs by name", "give --gpu-ids", "usage")
        return window_demand(table, wanted.gpu_ids, everything=False)
    gpus = len(wanted.gpu_ids or ()) or old.demand.gpus
    types = old.demand.types if wanted.types is None and not wanted.gpu_ids else wanted.types
    demand = Demand(gpus if wanted.gpus is None else wanted.gpus, wanted.gpu_ids or (), types or ())
    return _checked_demand(table, demand)


def _with_times(old: Booking, wanted: Change, now: Now) -> Booking:
    if wanted.ends is not None and wanted.time is not None:
        raise Refusal("cannot use both --until and --time", "give one of them", "usage")
    new = old
    if wanted.begins is not None and wanted.begins != old.begins:
        if old.is_under_way(now.wall):
            raise Refusal(f"cannot move {old.name}: it has begun", "change its --until, or cancel it and book again")
        begins = _checked_start(wanted.begins, now)
        ends = None if old.ends is None else begins + (old.ends - old.begins)
        new = replace(old, begins=begins, ends=ends, told=())
    if wanted.time is not None:
        return replace(new, ends=new.begins + wanted.time)
    return new if wanted.ends is None else replace(new, ends=wanted.ends)


def _is_within(new: Booking, old: Booking) -> bool:
    if new.begins < old.begins or new.until > old.until or new.demand.gpus > old.demand.gpus:
        return False
    if new.demand.gpu_ids:
        return set(new.demand.gpu_ids) <= set(old.uuids)
    return new.demand.types == old.demand.types


def _check(booking: Booking, now: Now) -> None:
    if len(booking.reason) > MAX_NAME:
        raise Refusal("cannot use so long a reason", f"keep --reason to {MAX_NAME} characters", "usage")
    if max(booking.begins, booking.ends or 0) > now.wall + MAX_TIME:
        raise Refusal("cannot book over ten years ahead", "check the year", "usage")
    if booking.until <= max(booking.begins, now.wall):
        when = "before it begins" if booking.until <= booking.begins else "in the past"
        raise Refusal(f"cannot book until {mentions.time(booking.until)}: that is {when}", "give a later end", "usage")


def _place(table: Table, booking: Booking, booker: Booker, how: str, now: Now, *, within_limits: bool) -> list[Record]:
    """The booking's own record comes first, then those of the bookings that move to other GPUs for it."""
    _check(booking, now)
    others = [other for other in phases.not_over(table, now) if other.id != booking.id]
    if not within_limits:
        member_limits.check(booking, others, table.policy.limits_of(booker.user, booker.groups), now)
    assigner = Assigner(table, now)
    old = table.state.bookings.get(booking.id)
    is_extension = old is not None and (old.begins, old.demand) == (booking.begins, booking.demand)
    placed = assigner.make_room(booking, others, is_extension)
    if placed is None:
        raise _no_room(assigner, booking, others, is_extension, now)
    own = Booked(now.wall, placed[0], _news(booking, how, booker.user), tell=booking.user not in (None, booker.user))
    return [own, *(Booked(now.wall, moved) for moved in placed[1:])]


def _news(booking: Booking, how: str, user: str) -> str:
    gpus = count(booking.demand.gpus, "GPU") if booking.demand.gpus else "every GPU"
    reason = f" ({booking.reason})" if booking.reason else ""
    return f"{booking.label} was {how} by {user}: {gpus} {phases.period(booking)}{reason}"


def _no_room(assigner: Assigner, booking: Booking, others: list[Booking], is_extension: bool, now: Now) -> Refusal:
    rivals = assigner.rivals(booking, others)
    in_the_way = [rival for rival in rivals if assigner.assign(booking, [rival]) is None] or rivals
    if not in_the_way:
        return Refusal("cannot book those GPUs: too few of them are in use by gpud", f"see `{mentions.LS}`")
    names = [f"{rival.label}, {phases.period(rival)}" for rival in in_the_way[:2]]
    if len(in_the_way) > 2:
        names.append(f"{len(in_the_way) - 2} more")
    hint = f"see the calendar with `{mentions.CALENDAR}`"
    if is_extension:
        hint = f"give an earlier end; {hint}"
    elif (begins := _nearest_start(assigner, booking, others, now)) is not None:
        hint = f"the nearest start that fits is {mentions.time(begins)}; {hint}"
    what = "plan maintenance then" if booking.is_maintenance else "book that time"
    return Refusal(f"cannot {what}: it clashes with {'; and '.join(names)}", hint)


def _nearest_start(assigner: Assigner, booking: Booking, others: list[Booking], now: Now) -> float | None:
    """A whole minute, so that it can be typed. It is just after another booking, or leaves just room before one."""
    if booking.begins < now.wall:
        return None  # it is under way, and cannot move
    length = booking.until - booking.begins
    starts = {math.ceil(other.ends / 60) * 60.0 for other in others if other.ends is not None}
    if booking.ends is not None:
        starts |= {(other.begins - length) // 60 * 60 for other in others}
    to_come = [begins for begins in starts if begins >= now.wall]
    nearest_first = sorted(to_come, key=lambda begins: (abs(begins - booking.begins), -begins))
    for tries, begins in enumerate(nearest_first):
        moved = replace(booking, begins=begins, ends=None if booking.ends is None else begins + length)
        # Moving other bookings is slow, so that is tried only for the nearest times.
        if assigner.assign(moved, others) or (tries * len(others) < MAX_MOVES and assigner.make_room(moved, others)):
            return begins
    return None
