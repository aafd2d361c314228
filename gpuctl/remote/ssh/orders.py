"""An order is a job as an agent gets it: the options as text, which that host's gpuctl reads for itself.

So hosts need not run the same release, and one that lacks an option refuses it by name.
"""

import os
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

from gpuctl.client import linux, options
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import KIB, commas
from gpuctl.remote import folders
from gpuctl.remote.targets import Target

_NOT_SENT = ("on", "dry_run", "wait", "json")


def order(target: Target, verb: str, request: JobRequest) -> Message:
    fields: Message = {
        "verb": verb,
        "given": given(verb, request),
        "words": request.command,
        "folders": folders.candidates(target, request.chdir),
        "preamble": target.preamble,
        "zone": zone_rule(),
    }
    if request.script:
        fields |= {"script": request.script_content, "submit_folders": folders.candidates(target, None)}
    return fields


def zone_rule() -> bytes:
    """The caller's time zone as a POSIX rule, such as CET-1CEST,M3.5.0,M10.5.0/3, for which a host needs no file."""
    name = os.environb.get(b"TZ", b"/etc/localtime").removeprefix(b":")
    data = linux.read(os.fsdecode(os.path.join(os.environb.get(b"TZDIR", b"/usr/share/zoneinfo"), name)))
    if data.startswith(b"TZif") and data.endswith(b"\n"):
        return data[:-1].rpartition(b"\n")[2]  # a zone file ends with its present rule
    return name or b"UTC0"


def given(verb: str, request: JobRequest) -> dict[str, bytes | list[bytes] | bool]:
    """The options that differ from their defaults. Texts are bytes, since an argument need not be UTF-8."""
    request = request.copy()
    request.mail, request.webhook = request.addresses()  # GPUD_MAIL and GPUD_WEBHOOK are not set there
    if request.is_grid:
        # The grid itself is a field of the order. This makes a host that would ignore that field refuse the job.
        request.param, request.params = [], "-"
    texts: dict[str, bytes | list[bytes] | bool] = {}
    for option in options.OPTIONS.get(verb, ()):
        value = getattr(request, option.name)
        if option.name in _NOT_SENT or value in (getattr(JobRequest, option.name), []):
            continue
        write = _WRITERS.get(option.name, str)
        if option.read is None:
            texts[option.name] = True
        elif option.many:
            texts[option.name] = [os.fsencode(write(each)) for each in value]
        else:
            texts[option.name] = os.fsencode(write(value))
    return texts


def _gpus(gpus: tuple[int, int | None]) -> str:
    least, most = gpus
    return str(least) if most is None else f"{least}-{most}"


def _size(size: int) -> str:
    """No unit is smaller than K, and a fraction of a byte is cut off in reading. Half a byte more makes it exact."""
    if size % KIB == 0:
        return f"{size // KIB}K"
    return f"{(size + 0.5) / KIB:.4f}K"


def _time(seconds: float) -> str:
    return f"{seconds:f}s"


def _moment(seconds: float) -> str:
    """With an offset, since the host may be in another zone."""
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def _array(array: tuple[Sequence[tuple[int, int, int]], int | None]) -> str:
    spans, limit = array
    text = commas(f"{first}-{last}:{step}" for first, last, step in spans)
    return text if limit is None else f"{text}%{limit}"


def _earlier_job(ref: JobRef) -> str:
    return str(JobRef(ref.job, ref.task))


# The inverse of each option's `read`, where that is not `str`. For a repeated option it writes one item.
_WRITERS: dict[str, Callable[[Any], str]] = {
    "gpus": _gpus,
    "gpu_ids": commas,
    "type": commas,
    "gpu_mem": _size,
    "window": _time,
    "ram": _size,
    "res": lambda need: f"{need[0]}={need[1]}",
    "idle": _time,
    "time": _time,
    "signal": lambda signal: f"{signal[0]}@{_time(signal[1])}",
    "grace": _time,
    "max_wait": _time,
    "notify": commas,
    "mail": commas,
    "after": _earlier_job,
    "after_any": _earlier_job,
    "begin": _moment,
    "array": _array,
    "env": lambda variable: os.fsdecode(b"=".join(variable)),
}
