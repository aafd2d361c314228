"""What `retry` and `update` change about a job: from their options to the fields of a request."""

import os
from typing import Any

from gpuctl.client import options
from gpuctl.client.backend import Backend
from gpuctl.client.batch import payloads
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.notes import OnNote, warning
from gpuctl.protocol import smallpack
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

_GPUS = ("gpus", "gpus_max", "gpu_ids")
# The fields of a demand that an option sets, where that is not the field of its name.
_FIELDS = {"gpus": _GPUS, "gpu_ids": _GPUS, "type": ("types",), "signal": ("signal", "signal_before")}
_NOT_DEMAND = ("max_wait", "name", "notify", "mail", "webhook")


def _limit(text: str) -> int | None:
    spans, limit = options.array(text)
    if spans or limit is None:
        raise Refusal(f"cannot use {text!r} here", "give only the number of tasks at a time, as in %4", "usage")
    return limit


LIMIT = options.Option("--array", "Run at most N of a sweep's tasks at a time.", "%N", _limit)
OF_UPDATE = (
    *(option for option in options.DEMAND if option.name == "name" or option.name not in _NOT_DEMAND),
    LIMIT,
)
OF_RETRY = (
    *options.DEMAND,
    LIMIT,
    *(option for option in options.PLACE if option.name == "env"),
    options.Option("--snapshot", "Run the code as it is now, and not that of its old snapshot."),
)


def of_work(job: Job, values: dict[str, Any]) -> Message:
    """`values` are those of the options that were given. This is the part that `update` shares with `retry`."""
    given = [option.name for option in options.DEMAND if option.name in values and option.name not in _NOT_DEMAND]
    fields: Message = {"limit": values.get("array"), "name": values.get("name")}
    if given:
        demand = JobRequest([], {}, values).demand()
        fields |= {"demand": demand, "changes": [field for name in given for field in _FIELDS.get(name, (name,))]}
        if job["tasks"] and not (demand["gpus"] or job["tasks"]["limit"] or fields["limit"]):
            fields["limit"] = len(os.sched_getaffinity(0))  # as for a new sweep with no GPU
    return {name: value for name, value in fields.items() if value is not None}


def of_retry(backend: Backend, job: Job, values: dict[str, Any], on_note: OnNote) -> Message:
    request, fields = JobRequest([], {}, values), of_work(job, values)
    if request.max_wait is not None:
        fields["max_wait"] = request.max_wait
    notifying, contact = request.fields([])
    if contact:
        fields |= {"notify": notifying["notify"], "channels": notifying["channels"]}
    _check_snapshot(backend, job, request)
    # With no snapshot, it runs the code of today, and so has today's commit.
    has_new_code = request.snapshot or bool(job.get("commit") and not job.get("snapshot") and not backend.target)
    if not (request.env or contact or has_new_code) or not job["access"]:
        return fields
    stored = backend.payload(JobRef.of(job))
    payload = smallpack.unpackb(stored["payload"]) | contact
    payload["environment"] |= dict(request.env)
    if "script" in payload and not backend.target:
        _warn_of_edited_script(job, os.path.join(payload["script"]["submit_folder"], stored["command"][0]), on_note)
    if has_new_code:
        fields["code"] = payloads.record_code(payload, stored["command"], stored["cwd"], request.snapshot, on_note)
    elif both := dict(request.env).keys() & payload.get("snapshot", {}).get("environment", {}).keys():
        why = "its snapshot sets that variable"
        raise Refusal(f"cannot change {os.fsdecode(min(both))}: {why}", "add --snapshot, for a new one", "usage")
    return fields | {"payload": payloads.packed(payload)}


def _warn_of_edited_script(job: Job, path: bytes, on_note: OnNote) -> None:
    if os.path.isfile(path) and os.path.getmtime(path) > job["submitted"]:
        text = f"{readable(os.path.basename(path))} has been edited, but the retry runs it as it was submitted"
        on_note(warning(text, "for the new one, cancel the retry and submit the script anew; --array picks tasks"))


def _check_snapshot(backend: Backend, job: Job, request: JobRequest) -> None:
    what, old = f"cannot retry job {JobRef.of(job)}", job.get("snapshot")
    if backend.target and request.snapshot:
        raise Refusal(f"{what} with a new snapshot from here", f"log in to {backend.target}, and retry it there")
    if old and not (backend.target or request.snapshot or os.path.isdir(old)):
        raise Refusal(f"{what}: its snapshot has been removed", "add --snapshot, to run the code as it is now")
