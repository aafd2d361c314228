"""The page's Retry: it says first what would run again, and then queues that once."""

from functools import partial

from gpuctl.client import options
from gpuctl.client.job_request import JobRef
from gpuctl.client.notes import Note
from gpuctl.client.triage import changes, failures, retrying
from gpuctl.client.triage.diagnosis import MAX_READ
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import commas, format_size, format_time
from gpuctl.remote import backends
from gpuctl.views.text import id_beside
from gpuctl.web import inputs, shapes
from gpuctl.web.acting import earlier_changes, ordering
from gpuctl.web.hosts import Host, unless_too_old

_OFFERED = (
    *(option for option in changes.OF_RETRY if option.name != "priority"),
    options.Option("--after", "", read=options.job_refs),
    options.Option("--cause", "", read=str),
    options.Option("--with-dependants", ""),
    options.Option("--again", "Even if nothing of it is left to mend."),
)


def _failures(host: Host, job: Job) -> failures.Failures | None:
    return unless_too_old(partial(failures.of, host.backend, job, 0))


def _asked_for(job: Job) -> Message:
    """By option, to be shown in the fields that are left empty."""
    demand = job["demand"]
    return {
        "gpus": demand["gpus"],
        "type": demand["type"],
        "gpu_mem": demand["gpu_mem"] and format_size(demand["gpu_mem"]),
        "time": demand["time"] and format_time(demand["time"]),
        "cpus": demand["cpus"],
        "ram": demand["ram"] and format_size(demand["ram"]),
    }


def _to_follow(host: Host, job: Job) -> list[int]:
    """The live jobs that stand for those which it was to follow."""
    ids = []
    for earlier in (host.backend.job(JobRef(id)) for id in job["after"]):
        if earlier["ended"] is None:
            ids.append(earlier["id"])
        elif found := _failures(host, earlier):
            ids += found.under_way
    return ids


def _has_dependants(host: Host, job: Job, family: list[int]) -> bool:
    cancelled = failures.cancelled_dependants(host.backend, job["user"], family[0], MAX_READ)
    return any(not set(family).isdisjoint(each["after"]) for each in cancelled)


def plan(cause: str | None, host: Host, ref: JobRef) -> Message:
    """`left` counts the job, or its tasks, that no other retry has mended or is running."""
    job = host.backend.job(ref)
    found, tasks = _failures(host, job), job["tasks"]
    unsuccessful = (tasks["failed"] or 0) + (tasks["cancelled"] or 0) if tasks else int(job["state"] != "done")
    left = found.left if found else unsuccessful
    runs: list[Job] = []
    if cause and tasks and left:
        runs = retrying.runs_with_cause(host.backend, job, cause)
        left = len(runs)
    elif found and len(found.family) > 1:
        runs = failures.of(host.backend, job, MAX_READ).runs
    never_ran = job.get("cause") == "dependency"
    return {
        "job": shapes.row(job),
        "left": left,
        "unsuccessful": unsuccessful,
        "under_way": [id_beside(job, id) for id in found.under_way] if found else [],
        "dropped": earlier_changes.dropped(host, job, runs),
        "asked_for": _asked_for(job),
        "has_snapshot": bool(job.get("snapshot")),
        "has_dependants": bool(found and job["ended"] and _has_dependants(host, job, found.family)),
        "was_to_follow": [id_beside(job, id) for id in job["after"]] if never_ran else [],
        "after": commas(id_beside(job, id) for id in _to_follow(host, job)) if never_ran else "",
    }


def retry(form: Message, host: Host, ref: JobRef) -> Message:
    values, backend = inputs.option_values(_OFFERED, form), host.backend
    cause, after = values.pop("cause", None), backends.resolved(values.pop("after", []), host.target)
    with_dependants, is_again = values.pop("with_dependants", False), values.pop("again", False)
    job = backend.job(ref)
    fields: Message = {}
    if cause and job["tasks"]:
        fields["tasks"] = [run["task"] for run in retrying.runs_with_cause(backend, job, cause)]
    if _failures(host, job):  # an older daemon can do neither of these
        fields["once"] = not is_again  # so the daemon refuses it if another tab has got there first
        values["priority"] = 0  # a job that was moved would keep the priority that moved it
    notes: list[Note] = []
    if job["ended"] or "tasks" in fields:  # otherwise the daemon refuses it, and no snapshot is to be made first
        fields |= changes.of_retry(backend, job, values, notes.append)
    queued = [backend.retry(ref, after, notes.append, fields)]
    ordering.put_behind_own(host, queued[0], job["user"])
    if with_dependants:
        queued += retrying.queue_dependants(backend, job, "snapshot" in values, notes.append)
    return shapes.queued(queued, notes)
