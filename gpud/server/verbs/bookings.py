"""The verbs of the calendar: `reserve`, and listing, changing and cancelling what it makes."""

from gpuctl.protocol import mentions, replies
from gpud.core import events
from gpud.core.bookings import admission, phases
from gpud.core.bookings.admission import Booker, Change, Wish
from gpud.core.state.model import Demand
from gpud.host.process import procfs
from gpud.server import booking_views
from gpud.server.verbs import caller_limits, intake, requests
from gpud.server.verbs.context import Call

READING_PATIENCE = 1.0


async def _booker(call: Call) -> Booker:
    """Its GPUs are chosen, and its risks told, by a fresh reading."""
    user, is_admin = await call.user(), await call.is_admin()
    groups: tuple[str, ...] = ()
    if not is_admin:
        user, groups = await caller_limits.names_for_limits(call, user)
    await call.parts.poller.fresh(READING_PATIENCE)
    return Booker(call.uid, user, is_admin, groups)


def _reply(call: Call, id: int) -> replies.Reserved:
    table = call.parts.table
    (view,) = booking_views.reservations(table, [admission.find(table, id)])
    return {"now": procfs.now().wall, "reservation": view}


def _book(call: Call, wish: Wish, booker: Booker) -> replies.Reserved:
    """Unless a request with the same key got there first."""
    state = call.parts.table.state
    for booking in state.bookings.values():
        if wish.key and (booking.by_uid, booking.key) == (call.uid, wish.key):
            return _reply(call, booking.id)
    id = state.next_booking
    call.parts.ledger.handle(events.Book(wish, booker))
    return _reply(call, id)


async def reserve(call: Call, request: requests.Reserve) -> replies.Reserved:
    intake.check_key(request.key)
    account = None if request.user is None else await caller_limits.find_account(call, request.user)
    booker = await _booker(call)
    uid, user = (account.uid, account.name) if account else (booker.uid, booker.user)
    demand = Demand(request.gpus, request.gpu_ids, request.types)
    reason = mentions.plain(request.reason)
    return _book(call, Wish(request.key, uid, user, demand, request.begins, request.ends, reason), booker)


async def window(call: Call, request: requests.Drain, begins: float) -> replies.Reservation:
    if request.key:
        intake.check_key(request.key)
    booker = await _booker(call)
    demand = admission.window_demand(call.parts.table, request.gpus, request.all)
    wish = Wish(request.key, None, None, demand, begins, request.ends, mentions.plain(request.reason))
    return _book(call, wish, booker)["reservation"]


async def update(call: Call, request: requests.UpdateReservation) -> replies.Reserved:
    reason = None if request.reason is None else mentions.plain(request.reason)
    change = Change(request.begins, request.ends, request.time, request.gpus, request.gpu_ids, request.types, reason)
    call.parts.ledger.handle(events.ChangeBooking(request.id, change, await _booker(call)))
    return _reply(call, request.id)


async def cancel(call: Call, request: requests.CancelReservation) -> replies.Reserved:
    booker = Booker(call.uid, await call.user(), await call.is_admin())
    call.parts.ledger.handle(events.CancelBooking(request.id, booker))
    return _reply(call, request.id)


async def calendar(call: Call, request: requests.Reservations) -> replies.Calendar:
    if not request.past:
        await call.after(call.parts.poller.fresh(READING_PATIENCE))
    table, now = call.parts.table, procfs.now()
    if request.id is not None:
        bookings = [admission.find(table, request.id)]
    elif request.past:
        bookings = phases.past(table, now)
    else:
        bookings = phases.not_over(table, now)
    return {"now": now.wall, "reservations": booking_views.reservations(table, bookings)}
