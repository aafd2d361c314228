"""The page's forms that make and change a booking or a maintenance window."""

import time
from datetime import datetime

from gpuctl.client import options, when
from gpuctl.client.backend import Terms
from gpuctl.protocol.replies import Message, Reservation
from gpuctl.protocol.units import MAX_TIME, comma_list, format_moment, valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.views import bookings
from gpuctl.web import inputs
from gpuctl.web.hosts import Host


def _moment(text: str) -> float:
    """From the browser's field for a date and a time, in this process's zone.

    `when` could read it too, but its refusals are about forms of text that such a field does not take.
    """
    try:
        wall = datetime.fromisoformat(text)
        first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
    except (ValueError, OverflowError, OSError):
        raise Refusal("cannot read it", "choose a date and a time") from None
    if first != second:
        why = "comes twice, as the clocks go back" if first < second else "does not exist, as the clocks go forward"
        raise Refusal(f"{wall:%H:%M} on {wall.day} {wall:%b} {why}", "choose a time before or after that hour")
    if first > time.time() + MAX_TIME:
        raise Refusal("it is over ten years away", "check the year")
    return first


_CHANGEABLE = (
    options.Option("--from", "", read=_moment),
    options.Option("--until", "", read=_moment),
    options.Option("--gpus", "", read=options.whole),
    options.Option("--gpu-ids", "", read=options.gpu_ids),
    options.Option("--type", "", read=comma_list),
    options.Option("--reason", "", read=valid_text),
)
_FIELDS = (*_CHANGEABLE, options.Option("--user", "", read=valid_text), options.Option("--maintenance", ""))


def _times(values: Message, has_start: bool) -> Terms:
    """An empty start means now. The page puts each field's label in place of its option."""
    terms, now = Terms(), time.time()
    begins, ends = values.get("from", now), values.get("until")
    if begins < now - when.SLACK:
        hint = "choose a later time, or leave it empty to begin now"
        raise Refusal(f"--from is in the past: {format_moment(begins)}", hint, "usage")
    if ends is not None and ends <= now:
        raise Refusal(f"--until is in the past: {format_moment(ends)}", "choose a later time", "usage")
    if ends is not None and ends <= begins:
        why = f"--until ({format_moment(ends)}) is not after --from ({format_moment(begins)})"
        raise Refusal(why, "choose a later end, or an earlier start", "usage")
    terms.begins = max(begins, now) if has_start else None
    terms.ends = ends
    return terms


def _add_gpus(terms: Terms, values: Message) -> None:
    ids = values.get("gpu_ids")
    default_count = len(ids) if ids else 1
    terms.gpus = values.get("gpus", default_count)
    terms.gpu_ids = ids
    terms.types = values.get("type", [])
    if not terms.gpus:
        raise Refusal("cannot book 0 GPUs", "make --gpus 1 or more", "usage")
    if ids and terms.gpus != len(ids):
        raise Refusal("cannot use both --gpus and --gpu-ids", "leave one of them empty", "usage")


def _gpus_for_maintenance(values: Message) -> list[str]:
    for name in ("user", "type"):
        if name in values:
            raise Refusal(f"cannot plan maintenance with --{name}", "leave it empty", "usage")
    if "gpu_ids" not in values or "gpus" in values:
        hint = "name them under --gpu-ids, as in 0,1,2,3"
        raise Refusal("cannot plan maintenance for a number of GPUs", hint, "usage")
    return list(values["gpu_ids"])


def book(form: Message, host: Host) -> Message:
    values = inputs.option_values(_FIELDS, form)
    if "until" not in values:
        raise Refusal("cannot tell when the booking ends", "fill in --until", "usage")
    terms = _times(values, has_start=True)
    terms.reason = values.get("reason")
    if "maintenance" in values:
        booking = host.backend.plan_maintenance(_gpus_for_maintenance(values), terms, every=False)["reservation"]
    else:
        _add_gpus(terms, values)
        booking = host.backend.reserve(terms, values.get("user"))["reservation"]
    return {**booking, "ref": bookings.ref(booking)}


def _as_it_was_seen(number: int, seen: Message, host: Host) -> Reservation:
    """A dialog may stay open for long, and saving it must not undo a change that was made meanwhile."""
    (present,) = host.backend.reservations(number)["reservations"]
    if seen != {"begins": present["begins"], "ends": present["ends"], "demand": present["demand"]}:
        why = f"{bookings.ref(present)} has changed since this was opened"
        raise Refusal(f"nothing is saved: {why}", "close this, and press Change again", "usage")
    return present


def change(number: int, form: Message, seen: Message, host: Host) -> Message:
    """`form` has only the fields that are to change, and `seen` what the dialog showed."""
    values = inputs.option_values(_CHANGEABLE, form)
    present = _as_it_was_seen(number, seen, host)
    if "from" in form and present["ends"] is not None:
        values.setdefault("until", present["ends"])  # a start alone would move the end too
    terms = _times(values, has_start="from" in form)
    if "gpu_ids" in form:
        if "gpus" not in values and "gpu_ids" not in values:
            raise Refusal("cannot tell which GPUs it is to have", "fill in the GPUs again, or close this", "usage")
        _add_gpus(terms, values)
    if "reason" in form:
        terms.reason = values.get("reason", "")
    booking = host.backend.update_reservation(number, terms)["reservation"]
    return {**booking, "ref": bookings.ref(booking)}
