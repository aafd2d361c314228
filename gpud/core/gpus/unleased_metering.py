"""Adds up how long each user computes on GPUs on which they have no lease. It reaches the journal now and then.

The time between two readings counts if both show the user on that GPU, with however many processes.
"""

from gpud.core.gpus import unleased_spans
from gpud.core.gpus.metering import MAX_GAP
from gpud.core.gpus.status import computing
from gpud.core.state.model import GpuProcess, Now, UnleasedSpan
from gpud.core.state.records import Record
from gpud.core.state.table import Table

# A process may take this many seconds to leave the GPU after its job has ended.
TIME_TO_LEAVE = 30.0
MAX_USERS = 200
UNKNOWN_USER, OTHER_USERS = "(unknown)", "(others)"


def take_in(table: Table, now: Now) -> None:
    """`table.unleased_from` says from when each user who is on a GPU has yet to be charged for it."""
    before, table.unleased_from = table.unleased_from, {}
    for gpu in table.managed():
        if table.is_split(gpu.uuid):
            continue  # it lists its slices' processes too
        for user, delay in _users_without_lease(table, gpu.uuid).items():
            key = gpu.uuid, user
            since = now.uptime + delay
            if key in before:
                since = min(since, before[key])
            if 0 < now.uptime - since <= MAX_GAP:
                _charge(table, user, UnleasedSpan(since, now.uptime, now.uptime - since))
            table.unleased_from[key] = max(since, now.uptime)


def _users_without_lease(table: Table, uuid: str) -> dict[str, float]:
    """Each with the seconds for which they are not charged at first."""
    users: dict[str, float] = {}
    for process in computing(table, uuid):
        if _is_under_a_lease(table, uuid, process):
            continue
        # A process that is exiting can no longer be looked up, so it has no owner.
        may_be_leaving = process.uid is None or table.from_job.get((uuid, process.pid))
        delay = TIME_TO_LEAVE if may_be_leaving else 0
        user = _owner(process)
        users[user] = min(delay, users.get(user, delay))
    return users


def _is_under_a_lease(table: Table, uuid: str, process: GpuProcess) -> bool:
    holders = table.state.holders(uuid)
    if not holders:
        return False
    if process.uid is None:
        return True  # it may well be a holder's
    if any(job.spec.uid == process.uid for job in holders):
        return True
    own_job = table.job_of(process, uuid)  # a job's process may run as another user, as through sudo
    return any(own_job is job for job in holders)


def _owner(process: GpuProcess) -> str:
    if process.uid is None:
        return UNKNOWN_USER
    return process.user or str(process.uid)


def _charge(table: Table, user: str, span: UnleasedSpan) -> None:
    saved, unsaved = table.state.unleased, table.unsaved_unleased
    is_new = user not in saved and user not in unsaved
    if is_new and len(saved.keys() | unsaved.keys()) >= MAX_USERS:
        user = OTHER_USERS
    unsaved[user] = unleased_spans.joined(unsaved[user], span) if user in unsaved else span


def unsaved(table: Table, now: Now) -> dict[str, UnleasedSpan]:
    """Each user's use since the last checkpoint. The table has it in uptime, which no step of the clock stretches."""
    booted = now.wall - now.uptime
    return {
        user: UnleasedSpan(booted + span.begun, booted + span.ended, span.gpu_seconds)
        for user, span in table.unsaved_unleased.items()
    }


def checkpoint(table: Table, now: Now) -> list[Record]:
    """Hand what is unsaved over to the durable state."""
    records: list[Record] = []
    for user, span in unsaved(table, now).items():
        records += unleased_spans.add(table.state, user, span, now)
    table.unsaved_unleased = {}
    return records
