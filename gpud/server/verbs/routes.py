"""Every verb of the wire, and who may use it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from gpuctl.protocol import wire
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import Refusal
from gpud.core.state import codec
from gpud.host.threads import in_thread
from gpud.server.transport.connection import Connection, Reply
from gpud.server.verbs import (
    admin,
    batch,
    bookings,
    cancel_and_update,
    joining,
    leasing,
    requests,
    retrying,
    suspending,
)
from gpud.server.verbs.context import Call, Parts
from gpud.server.verbs.reading import limits, past, queries, unleased


class Access(Enum):
    READ = auto()  # anyone who can connect
    ACT = auto()  # callers whose pids and uids mean what the daemon's do; the verb checks whose job it is
    ADMIN = auto()  # those of them who are root, or in the admin group


@dataclass(frozen=True)
class Verb:
    access: Access
    request: type
    handle: Callable[[Call, Any], Awaitable[Reply]]


VERBS = {
    "ls": Verb(Access.READ, requests.Ls, queries.ls),
    "show": Verb(Access.READ, requests.Show, queries.show),
    "events": Verb(Access.READ, requests.Events, past.events),
    "history": Verb(Access.READ, requests.History, past.history),
    "tasks": Verb(Access.READ, requests.Tasks, past.tasks),
    "failures": Verb(Access.READ, requests.Failures, retrying.failures),
    "newest": Verb(Access.READ, requests.Newest, past.newest),
    "trends": Verb(Access.READ, requests.Trends, queries.trends),
    "unleased": Verb(Access.READ, requests.Unleased, unleased.page),
    "stats": Verb(Access.READ, requests.Stats, queries.stats),
    "reservations": Verb(Access.READ, requests.Reservations, bookings.calendar),
    "limits": Verb(Access.READ, requests.Limits, limits.limits),
    "ask": Verb(Access.ACT, requests.Ask, leasing.ask),
    "prepare": Verb(Access.ACT, requests.Take, leasing.prepare),
    "take": Verb(Access.ACT, requests.Take, leasing.take),
    "withdraw": Verb(Access.ACT, requests.Withdraw, leasing.withdraw),
    "report": Verb(Access.ACT, requests.Report, leasing.report),
    "held": Verb(Access.ACT, requests.Held, leasing.held),
    "release": Verb(Access.ACT, requests.Release, leasing.release),
    "cancel": Verb(Access.ACT, requests.Cancel, cancel_and_update.cancel),
    "cancel_mine": Verb(Access.ACT, requests.CancelMine, cancel_and_update.cancel_mine),
    "update": Verb(Access.ACT, requests.Update, cancel_and_update.update),
    "suspend": Verb(Access.ACT, requests.Ref, suspending.suspend),
    "resume": Verb(Access.ACT, requests.Ref, suspending.resume),
    "submit": Verb(Access.ACT, requests.Submit, batch.submit),
    "fit": Verb(Access.ACT, requests.Fit, batch.fit),
    "confirm": Verb(Access.ACT, requests.Confirm, batch.confirm),
    "retry": Verb(Access.ACT, requests.Retry, retrying.retry),
    "payload": Verb(Access.ACT, requests.Ref, retrying.payload),
    "begin": Verb(Access.ACT, requests.Begin, batch.begin),
    "join": Verb(Access.ACT, requests.Join, joining.join),
    "containers": Verb(Access.ACT, requests.Containers, joining.containers),
    "adopt": Verb(Access.ACT, requests.Adopt, joining.adopt),
    "reserve": Verb(Access.ACT, requests.Reserve, bookings.reserve),
    "update_reservation": Verb(Access.ACT, requests.UpdateReservation, bookings.update),
    "cancel_reservation": Verb(Access.ACT, requests.CancelReservation, bookings.cancel),
    "drain": Verb(Access.ADMIN, requests.Drain, admin.drain),
    "prove_suspend": Verb(Access.ADMIN, requests.ProveSuspend, suspending.prove),
}

LARGE_REQUEST = 32 << 10  # bytes; checking a larger one could hold up the loop
_OLDER = "if gpuctl is newer than the daemon, upgrade and restart gpud"


async def answer(parts: Parts, connection: Connection, message: Message) -> Reply:
    version, name = message.pop("v", None), message.pop("verb", None)
    if type(version) is not int or not 1 <= version <= wire.VERSION:
        raise Refusal(f"cannot read the request: `v` must be a version up to {wire.VERSION}", _OLDER, "protocol")
    if not isinstance(name, str) or name not in VERBS:
        raise Refusal(f"cannot read the request: `verb` must be one of {', '.join(VERBS)}", _OLDER, "protocol")
    verb = VERBS[name]
    try:
        load = partial(codec.load, verb.request, message)
        request: Any = await in_thread(load) if connection.request_size > LARGE_REQUEST else load()
    except codec.Mismatch as error:
        raise Refusal(f"cannot read the request: {error}", _OLDER, "protocol") from None
    if verb.access is not Access.READ and connection.peer.process is None:
        raise Refusal(
            "cannot act for a caller in another pid or user namespace: it may only read",
            "run gpuctl on the host, outside the container or sandbox",
            "denied",
        )
    if verb.access is Access.READ:
        connection.quota.check()
    call = Call(parts, connection)
    if verb.access is Access.ADMIN:
        await call.require_admin(f"cannot {name}: only admins may")
    return await verb.handle(call, request)
