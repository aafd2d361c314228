"""Moves a waiting job among its owner's others, by changing priorities."""

from contextlib import suppress

from gpuctl.client.backend import Change
from gpuctl.client.job_request import JobRef
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.wire import Refusal
from gpuctl.web import shapes
from gpuctl.web.hosts import Host

MOVES = ("first", "up", "down", "last")
MAX_SHIFTED = 100


def _lowest_priority(host: Host, user: str) -> int:
    """Of the user's waiting jobs."""
    own = host.backend.stats()["waiting"].get(user)
    return own["lowest"] if own else 0


def put_behind_own(host: Host, new: JobRef, user: str) -> None:
    """A new job would pass those that were moved to the end. This is an update, so that it binds no other user."""
    with suppress(Refusal):  # it is queued in any case, and may have ended already
        if (lowest := _lowest_priority(host, user)) < 0:
            host.backend.update(new, Change(priority=lowest, among_own=True))


def move(to: str, host: Host, ref: JobRef) -> Message:
    """Returns where it then stands."""
    job = host.backend.job(ref)
    if not shapes.is_own(job) or not job["place"] or job["sweep"]:
        why = "it is not in your line"
        raise Refusal(f"cannot move job {JobRef.of(job)}: {why}", "only your own waiting jobs can be moved")
    line = _own_line(host)
    priorities = {each["id"]: each["demand"]["priority"] for each in (*line, job)}
    order = [each["id"] for each in line]
    if to == "first":
        wanted = {job["id"]: max(priorities.values()) + 1}
    elif to == "last":
        wanted = {job["id"]: _lowest_priority(host, job["user"]) - 1}
    elif job["id"] in order[:MAX_SHIFTED]:
        at = order.index(job["id"])
        wanted = _swapped(order, priorities, at - 1 if to == "up" else at)
    else:
        raise Refusal(f"cannot move job {JobRef.of(job)} by one place so far back", "move it to the front or the end")
    for id, priority in reversed(wanted.items()):
        if priority != priorities[id]:
            host.backend.update(JobRef(id), Change(priority=priority, among_own=True))
    job = host.backend.job(ref)
    return {"place": job["place"], "started": bool(job["tasks"] and job["started"])}


def _own_line(host: Host) -> list[Job]:
    jobs = host.backend.ls(mine=True, skip=0, limit=MAX_SHIFTED + 2, fresh=False)["jobs"]
    return sorted((job for job in jobs if job["place"] and not job["sweep"]), key=lambda job: job["place"] or 0)


def _swapped(order: list[int], priorities: dict[int, int], at: int) -> dict[int, int]:
    """The priorities that let the job after place `at` pass the one at it. The jobs before them stay ahead of both."""
    if not 0 <= at < len(order) - 1:
        return {}
    wanted, floor = {}, priorities[order[at]]
    if at + 2 < len(order) and priorities[order[at + 2]] >= floor:
        floor += 1  # the job that falls back must not fall behind the next one too
        wanted[order[at]] = floor
    for id in (order[at + 1], *reversed(order[:at])):
        floor = max(floor + 1, priorities[id])
        wanted[id] = floor
    return wanted
