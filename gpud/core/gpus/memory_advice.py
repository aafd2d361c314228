"""Tells a job, at its end, that it used far less GPU memory than its --gpu-mem.

Advice that is too low costs the next run its life. So there is none unless the job was measured from its start to its
end, for long enough, and with every process on its GPUs accounted for.
"""

import math
from dataclasses import replace

from gpuctl.protocol.shares import advice_in_words
from gpuctl.protocol.units import GIB, MIB
from gpud.core.gpus.status import computing, memory_by_job
from gpud.core.state.model import Job, Now, Outcome, Usage
from gpud.core.state.records import Record, note_to_owner
from gpud.core.state.table import MemoryWatch, Table

# For how many polls a job must have had GPU memory. One that was stopped may not have reached its peak yet.
POLLS_NEEDED: dict[Outcome, int] = {"done": 10, "timeout": 300, "cancelled": 300}
LONGEST_GAP = 30.0  # beyond one poll
# A process that is just exiting is in no job any more, so a few readings with such a process mean nothing.
MOST_UNCLEAR_READINGS = 2
# Readings miss short peaks, and a smaller share leaves a framework less room.
MARGIN, LEAST_MARGIN = 1.2, 512 * MIB
LEAST_SAVING = 2 * GIB


def take_in(table: Table, now: Now) -> None:
    """After each reading that worked."""
    used_on: dict[str, dict[int, int] | None] = {}
    for job in table.state.leased.values():
        if not (job.lease and job.spec.demand.gpu_mem):
            continue
        watch = table.memory_watches.setdefault(job.id, MemoryWatch(read_at=job.lease.begun))
        watch.has_gap |= _is_gap(table, watch, now) or job.suspension is not None
        watch.read_at = now.uptime
        for gpu in job.gpus:
            if gpu.uuid not in used_on:
                used_on[gpu.uuid] = _memory_if_all_is_known(table, gpu.uuid)
            _add(watch, used_on[gpu.uuid], job, now)


def _memory_if_all_is_known(table: Table, uuid: str) -> dict[int, int] | None:
    """A process in no job may be a job's all the same, as in a container."""
    sample = table.samples.get(uuid)
    if sample is None or sample.processes is None:
        return None
    for process in computing(table, uuid):
        if process.memory is None or not table.job_of(process, uuid):
            return None
    return memory_by_job(table, uuid)


def _add(watch: MemoryWatch, used: dict[int, int] | None, job: Job, now: Now) -> None:
    if used is None:
        watch.unclear_readings += 1
    elif job.id in used:
        watch.peak = max(watch.peak, used[job.id])
        watch.first_used = now.uptime if watch.first_used is None else watch.first_used
        watch.last_used = now.uptime


def _is_gap(table: Table, watch: MemoryWatch, now: Now) -> bool:
    return now.uptime - watch.read_at > table.policy.poll + LONGEST_GAP


def with_sure_peak(table: Table, job: Job, outcome: Outcome, now: Now) -> Usage:
    """The usage of a job that is ending for good. An earlier attempt may have needed more than this one."""
    usage, watch = table.usage_of(job), table.memory_watches.get(job.id)
    if watch is None or watch.first_used is None or outcome not in POLLS_NEEDED or job.attempt > 1:
        return usage
    is_unclear = watch.unclear_readings > MOST_UNCLEAR_READINGS
    if usage.partial or is_unclear or watch.has_gap or _is_gap(table, watch, now):
        return usage
    if watch.last_used - watch.first_used < POLLS_NEEDED[outcome] * table.policy.poll:
        return usage
    return replace(usage, peak_on_one_gpu=watch.peak)


def enough(job: Job, usage: Usage) -> int | None:
    """A --gpu-mem that would have done, if that is at most half of what the job asked for."""
    asked = job.spec.demand.gpu_mem
    if not (asked and usage.peak_on_one_gpu):
        return None
    size = GIB * math.ceil((MARGIN * usage.peak_on_one_gpu + LEAST_MARGIN) / GIB)
    return size if size <= min(asked // 2, asked - LEAST_SAVING) else None


def notes(job: Job, usage: Usage, now: Now) -> list[Record]:
    size, peak, asked = enough(job, usage), usage.peak_on_one_gpu, job.spec.demand.gpu_mem
    if not (size and peak and asked):
        return []
    return [note_to_owner(job, "memory-advice", f"job {job.marked_ref} {advice_in_words(peak, asked, size)}", now)]
