"""For `show`: a job's failures in groups, each with the command that reruns it."""

import math
from dataclasses import dataclass

from gpuctl.client.backend import Backend
from gpuctl.client.job_request import JobRef
from gpuctl.client.triage import causes, failures
from gpuctl.client.triage.causes import Cause
from gpuctl.protocol import templates
from gpuctl.protocol.replies import Demand, Job
from gpuctl.protocol.units import GIB, MIB, format_time

MAX_READ = 1000  # logs, and later jobs, for one `show`


@dataclass(frozen=True)
class Group:
    cause: Cause
    runs: list[Job]
    command: list[str] | None  # None for another user's job
    advice: str | None


@dataclass(frozen=True)
class Diagnosis:
    failures: failures.Failures
    groups: list[Group]
    shares_one_log: bool
    dependants: list[Job]  # those that were cancelled for want of it


def shares_one_log(job: Job) -> bool:
    """Then there is no telling which task wrote an error."""
    access = job["access"]
    path = access and (access.get("error_log") or access["log"])
    return bool(job["tasks"] and path and not templates.names_in(path))


def diagnose(backend: Backend, job: Job) -> Diagnosis:
    found, one_log = failures.of(backend, job, MAX_READ), shares_one_log(job)
    by_cause = causes.grouped(backend, found.runs, read_logs=not one_log)
    dependants, groups = _dependants(backend, job, found), []
    for cause, runs in by_cause.items():
        # A task that has failed again is retried from there, so that it keeps the changes made so far.
        for holder in dict.fromkeys(run["sweep"] or run["id"] for run in runs):
            some = [run for run in runs if (run["sweep"] or run["id"]) == holder]
            changes, advice = _remedy(backend, cause, max(some, key=_size_of_demand))
            if dependants:
                changes.append("--with-dependants")
            if job["tasks"] and some[0]["sweep"]:
                sweep = JobRef(holder, target=backend.target)
                which = [str(sweep), "--cause", causes.shortest_text(list(by_cause), cause)]
            else:
                which = [str(JobRef.of(some[0]))]
            groups.append(Group(cause, some, ["gpuctl", "retry", *which, *changes] if job["access"] else None, advice))
    return Diagnosis(found, groups, one_log, dependants)


def _dependants(backend: Backend, job: Job, found: failures.Failures) -> list[Job]:
    if not (job["access"] and job["ended"]):
        return []
    cancelled = failures.cancelled_dependants(backend, job["user"], found.family[0], MAX_READ)
    return [each for each in cancelled if not set(found.family).isdisjoint(each["after"])]


def _size_of_demand(run: Job) -> tuple[int, int, float]:
    """The tasks of one sweep differ if `update` has changed it."""
    demand = run["demand"]
    return demand["gpu_mem"] or 0, demand["ram"] or 0, demand["time"] or 0


def _remedy(backend: Backend, cause: Cause, run: Job) -> tuple[list[str], str | None]:
    """The options for `retry`, and what to do first."""
    demand, fresh_code = run["demand"], ["--snapshot"] if run.get("snapshot") else []
    if cause == causes.CUDA_OOM:
        if size := _more_gpu_memory(backend, run):
            return ["--gpu-mem", _size(size)], None
        return fresh_code, "no GPU here has more memory: first make the job use less"
    if cause == causes.RAM and demand["ram"]:
        return ["--ram", _size(2 * demand["ram"])], None
    if cause == causes.TIME:
        return _more_time(backend, demand)
    if cause == causes.DISK:
        return [], "first free some space"
    if cause in causes.KNOWN or run.get("cause") != "exit":
        return [], None
    return fresh_code, None


def _size(size: int) -> str:
    return f"{size // GIB}G" if size % GIB == 0 else f"{math.ceil(size / MIB)}M"


def _more_gpu_memory(backend: Backend, run: Job) -> int | None:
    """Twice its share, or else the size of the next larger GPU."""
    gpus, demand = backend.ls(limit=0, fresh=False)["gpus"], run["demand"]
    # What is asked for must fit beside the part that the driver keeps.
    sizes = {gpu["uuid"]: int(0.98 * (gpu["memory_total"] or 0)) // GIB * GIB for gpu in gpus if not gpu["sliced"]}
    largest = max(sizes.values(), default=0)
    if demand["share"] and (demand["gpu_mem"] or 0) < largest:
        return min(2 * (demand["gpu_mem"] or largest), largest)
    had = max([demand["gpu_mem"] or 0, *(sizes.get(uuid, 0) for uuid in run["uuids"])])
    return min((size for size in sizes.values() if size > had), default=None)


def _more_time(backend: Backend, demand: Demand) -> tuple[list[str], str | None]:
    had = demand["time"] or 0
    most = backend.limits(None)["limits"]["max_time"]["value"] or math.inf
    if had >= most:
        return [], "that is the longest that you may run here: first have it go on from a checkpoint"
    return ["--time", format_time(min(max(2 * had, 1), most))], None
