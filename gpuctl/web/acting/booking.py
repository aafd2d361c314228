"""The page's form for a booking or a maintenance window."""

import time

from gpuctl.client import options, when
from gpuctl.client.backend import Terms
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.views import bookings
from gpuctl.web import inputs
from gpuctl.web.hosts import Host

_FIELDS = (
    options.Option("--from", "", read=lambda text: when.start(text, time.time())),
    options.Option("--until", "", read=str),
    options.Option("--gpus", "", read=options.whole),
    options.Option("--gpu-ids", "", read=options.gpu_ids),
    options.Option("--reason", "", read=valid_text),
    options.Option("--user", "", read=valid_text),
    options.Option("--maintenance", ""),
)


def _terms(values: Message) -> Terms:
    terms, now = Terms(), time.time()
    terms.begins = begins = values.get("from", now)
    if "until" not in values:
        raise Refusal("cannot tell when the booking ends", "give --until", "usage")
    terms.ends = when.end(values["until"], now, begins)
    terms.reason = values.get("reason")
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
