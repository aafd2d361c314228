"""The page's forms that make and change a booking or a maintenance window."""

import time
from datetime import datetime

from gpuctl.client import options, when
from gpuctl.client.backend import Terms
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import MAX_TIME, format_moment, valid_text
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


def _gpus(values: Message) -> tuple[int, list[str] | None]:
    """How many, and which if they are named."""
    ids = values.get("gpu_ids")
    if not ids:
        return values.get("gpus", 1), None
    if values.get("gpus", len(ids)) != len(ids):
        raise Refusal("cannot use both --gpus and --gpu-ids", "leave one of them empty", "usage")
    return len(ids), ids


def book(form: Message, host: Host) -> Message:
    values = inputs.option_values(_FIELDS, form)
    if "until" not in values:
        raise Refusal("cannot tell when the booking ends", "fill in --until", "usage")
    terms = _times(values, has_start=True)
    terms.reason = values.get("reason")
    gpus, ids = _gpus(values)
    if "maintenance" not in values:
        terms.gpus, terms.gpu_ids = gpus, ids
        booking = host.backend.reserve(terms, values.get("user"))["reservation"]
    elif ids and "user" not in values:
        booking = host.backend.plan_maintenance(ids, terms, every=False)["reservation"]
    else:
        raise Refusal("cannot plan that maintenance", "give --gpu-ids and leave --user empty", "usage")
    return {**booking, "ref": bookings.ref(booking)}


def change(number: int, form: Message, host: Host) -> Message:
    """`form` has only the fields that are to change. An empty one means what it does in a new booking."""
    values = inputs.option_values(_CHANGEABLE, form)
    terms = _times(values, has_start="from" in form)
    if "gpus" in form or "gpu_ids" in form:
        terms.gpus, terms.gpu_ids = _gpus(values)
    if "reason" in form:
        terms.reason = values.get("reason", "")
    booking = host.backend.update_reservation(number, terms)["reservation"]
    return {**booking, "ref": bookings.ref(booking)}
