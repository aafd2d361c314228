"""The page's form for a booking or a maintenance window."""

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


_FIELDS = (
    options.Option("--from", "", read=_moment),
    options.Option("--until", "", read=_moment),
    options.Option("--gpus", "", read=options.whole),
    options.Option("--gpu-ids", "", read=options.gpu_ids),
    options.Option("--reason", "", read=valid_text),
    options.Option("--user", "", read=valid_text),
    options.Option("--maintenance", ""),
)


def _terms(values: Message) -> Terms:
    """The page puts each field's label in place of its option."""
    if "until" not in values:
        raise Refusal("cannot tell when the booking ends", "fill in --until", "usage")
    now = time.time()
    begins, ends = values.get("from", now), values["until"]
    if begins < now - when.SLACK:
        hint = "choose a later time, or leave it empty to begin now"
        raise Refusal(f"--from is in the past: {format_moment(begins)}", hint, "usage")
    if ends <= now:
        raise Refusal(f"--until is in the past: {format_moment(ends)}", "choose a later time", "usage")
    if ends <= begins:
        why = f"--until ({format_moment(ends)}) is not after --from ({format_moment(begins)})"
        raise Refusal(why, "choose a later end, or an earlier start", "usage")
    terms = Terms()
    terms.begins, terms.ends, terms.reason = max(begins, now), ends, values.get("reason")
    return terms


def book(form: Message, host: Host) -> Message:
    values = inputs.option_values(_FIELDS, form)
    terms, ids = _terms(values), values.get("gpu_ids")
    if ids and values.get("gpus", len(ids)) != len(ids):
        raise Refusal("cannot use both --gpus and --gpu-ids", "leave one of them empty", "usage")
    if "maintenance" not in values:
        terms.gpus = len(ids) if ids else values.get("gpus")
        terms.gpu_ids = ids
        booking = host.backend.reserve(terms, values.get("user"))["reservation"]
    elif ids and "user" not in values:
        booking = host.backend.plan_maintenance(ids, terms, every=False)["reservation"]
    else:
        raise Refusal("cannot plan that maintenance", "give --gpu-ids and leave --user empty", "usage")
    return {**booking, "ref": bookings.ref(booking)}
