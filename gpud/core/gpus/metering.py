"""Adds up what running jobs really use. It reaches the journal now and then, at each new peak, and when a job ends."""

from collections import deque

from gpuctl.protocol.units import MIB
from gpud.core.gpus.status import memory_by_job
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, Usage
from gpud.core.state.records import Measured, Record
from gpud.core.state.table import MAX_WINDOW, Table

# Over a longer silence of the driver, use is unknown. Energy is a counter, and is known regardless.
MAX_GAP = 300.0
IDLE_USE = 1  # percent; a display or a monitor causes this much
# A job has a peak only once it has had GPU memory for so many polls. A single reading may be of its start-up.
POLLS_FOR_A_PEAK = 2
# A peak is journalled when it has risen by this part, and this much.
RISE, LEAST_RISE = 0.02, 64 * MIB


def add(table: Table, job: Job, more: Usage) -> None:
    if lifecycle.has_lease(job):
        table.usage[job.id] = table.usage_of(job).plus(more)


def take_in(table: Table, now: Now) -> None:
    """Each job is charged for its GPUs since the reading before, or since its start."""
    memory: dict[int, int] = {}
    for uuid, sample in table.samples.items():
        then = table.metered.get(uuid, now.uptime)
        table.metered[uuid] = now.uptime
        if sample.energy is not None:
            _charge_energy(table, uuid, sample.energy, now)
        _add_to_trend(table, uuid, now)
        if not (holders := table.state.holders(uuid)):
            continue
        measured = memory_by_job(table, uuid)
        for job in holders:
            assert job.lease
            memory[job.id] = memory.get(job.id, 0) + measured.get(job.id, 0)
            if (seconds := now.uptime - max(then, job.lease.begun)) <= 0:
                continue
            # The driver does not say whose the use is, so sharers get equal parts.
            part = seconds / len(holders)
            if sample.utilization is not None and seconds <= MAX_GAP:
                idle = part if sample.utilization <= IDLE_USE else 0.0
                add(table, job, Usage(observed=seconds, busy=part * sample.utilization / 100, idle=idle))
    for id, used in memory.items():
        if used:
            _add_to_peak(table, table.state.jobs[id], used, now)


def _charge_energy(table: Table, uuid: str, counter: float, now: Now) -> None:
    """Not every reading has it, so this goes back to the last one that did."""
    then, before = table.energy_read.get(uuid, (now.uptime, counter))
    table.energy_read[uuid] = now.uptime, counter
    if counter < before:
        return  # it starts again when the driver is loaded
    holders = table.state.holders(uuid)
    for job in holders:
        assert job.lease
        if (seconds := now.uptime - max(then, job.lease.begun)) > 0:
            add(table, job, Usage(energy=(counter - before) * seconds / (now.uptime - then) / len(holders)))


def _add_to_peak(table: Table, job: Job, used: int, now: Now) -> None:
    since, most = table.early_peaks.get(job.id, (now.uptime, 0))
    table.early_peaks[job.id] = since, max(most, used)
    if table.usage_of(job).peak_gpu_memory or now.uptime - since >= POLLS_FOR_A_PEAK * table.policy.poll:
        add(table, job, Usage(peak_gpu_memory=max(most, used)))


def _add_to_trend(table: Table, uuid: str, now: Now) -> None:
    sample, trend = table.samples[uuid], table.recent_use.setdefault(uuid, deque())
    if not trend or trend[-1][1:] != (sample.utilization, sample.memory_used):
        trend.append((now.uptime, sample.utilization, sample.memory_used))
    while len(trend) > 1 and trend[1][0] <= now.uptime - MAX_WINDOW:
        trend.popleft()


def checkpoint(table: Table, now: Now) -> list[Record]:
    """The usage of every job with a lease. Its time also bounds how long the jobs ran, should the power be cut."""
    running = table.state.leased.values()
    return [Measured(now.wall, job.id, table.usage_of(job)) for job in running if job.id not in table.exiting]


def new_peaks(table: Table, now: Now) -> list[Record]:
    """The usage of the jobs whose peaks have risen, so that a crash of the daemon does not lose those."""
    records: list[Record] = []
    for id, usage in table.usage.items():
        job = table.state.jobs[id]
        rose = _rose(job.usage.peak_gpu_memory, usage.peak_gpu_memory) or _rose(job.usage.peak_ram, usage.peak_ram)
        if rose and id not in table.exiting:
            records.append(Measured(now.wall, id, usage))
    return records


def _rose(before: int | None, now: int | None) -> bool:
    return (now or 0) - (before or 0) >= max(LEAST_RISE, RISE * (before or 0))
