"""From the ids on a command line to the jobs and bookings that they name."""

from __future__ import annotations

from gpuctl import terminal
from gpuctl.client import connection, options
from gpuctl.protocol.units import comma_list, is_whole
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import backends

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    from gpuctl.client.backend import Backend
    from gpuctl.client.job_request import JobRef
    from gpuctl.protocol.replies import Job

    T = TypeVar("T")


class BookingRef:
    """Booking R3, or that of a target: "gpu2:R3"."""

    def __init__(self, number: int, target: str | None) -> None:
        self.number, self.target = number, target

    def __str__(self) -> str:
        return f"{self.target}:R{self.number}" if self.target else f"R{self.number}"


def _own_target(on: str | None) -> str | None:
    if on is None:
        return None
    backend = backends.find(on)
    if backend not in backend.members():
        raise backend.unsupported("show")  # a pool has no ids of its own
    return backend.target


def jobs_and_bookings(ids: list[str], on: str | None) -> tuple[list[JobRef], list[BookingRef]]:
    """--on is for the ids that name no target."""
    jobs, bookings = [], []
    for word in [word for text in ids for item in comma_list(text) for word in item.split()]:
        target, colon, id = word.removeprefix("#").rpartition(":")
        if id.startswith(("R", "r")) and is_whole(id[1:]):
            bookings.append(BookingRef(int(id[1:]), options.target(target) if colon else _own_target(on)))
        else:
            jobs += options.job_refs(word)
    for ref in jobs:
        ref.target = ref.target or _own_target(on)
    return backends.resolved(jobs), bookings


def refs(ids: list[str], on: str | None) -> list[JobRef]:
    """For a verb that takes only jobs."""
    jobs, bookings = jobs_and_bookings(ids, on)
    if bookings:
        hint = f"give a job's id; `gpuctl show {bookings[0]}` lists the jobs on it"
        raise Refusal(f"cannot do that for {bookings[0]}: it is a booking", hint, "usage")
    return jobs


def one_ref(id: str, on: str | None) -> JobRef:
    found = refs([id], on)
    if len(found) > 1:
        raise Refusal("cannot do that for several jobs", "give one id", "usage")
    return found[0]


def backend_of(ref: JobRef) -> Backend:
    return backends.find(ref.target)


def job(ref: JobRef) -> Job:
    return backend_of(ref).job(ref)


def complain_or_raise(refusal: Refusal, target: str | None) -> None:
    """For one id of several. The rest are still tried, unless it is this machine's daemon that is away."""
    if isinstance(refusal, connection.Away) and target is None:
        raise refusal
    terminal.complain(refusal)


def for_each(items: Sequence[T], work: Callable[[T], object]) -> None:
    """One refusal does not stop the rest. All are printed, and the last decides the exit status."""
    from gpuctl.remote.parallel import at_once  # only now, because it imports threads

    refusals = list(at_once(items, work).refusals.values())
    for refusal in refusals[:-1]:
        terminal.complain(refusal)
    if refusals:
        raise refusals[-1]
