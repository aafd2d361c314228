"""What follows by itself from other records: a sweep's next tasks, hold and end, and the end of a doomed dependant.

It is worked out from the state alone, so whatever a crash cut short is done at the next start.
"""

from itertools import islice

from gpuctl.protocol.units import count
from gpud.core.jobs import launch_failures
from gpud.core.state import lifecycle, sweeps
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Ended, Record, Split, Throttled
from gpud.core.state.table import Table


def next_step(table: Table, now: Now) -> list[Record]:
    """Apply these, and ask again until there are none."""
    state = table.state
    while state.to_follow_up:
        job = state.jobs.get(state.to_follow_up.pop())
        if job is None or not job.live:
            continue
        if job.doomed:
            return [Ended(now.wall, job.id, "cancelled", job.doomed, cause="dependency")]
        if job.sweep and (records := _advance_sweep(table, job, now)):
            return records
    return []


def _advance_sweep(table: Table, sweep: Job, now: Now) -> list[Record]:
    is_called_off = lifecycle.phase_of(sweep) == "called-off"
    if not table.state.tasks[sweep.id] and (is_called_off or next(sweeps.to_come(sweep), None) is None):
        outcome, reason = sweeps.verdict(sweep)
        return [Ended(now.wall, sweep.id, outcome, reason, cause=sweep.cause if is_called_off else "tasks")]
    if is_called_off or sweep.held or sweep.awaits or sweep.deferred:
        return []
    if records := _hold_if_failing(table, sweep, now) or _keep_to_limit(table, sweep, now):
        return records
    chosen = islice(sweeps.to_come(sweep), max(0, _tasks_to_queue(table, sweep)))
    return [Split(now.wall, id, sweep.id, task) for id, task in enumerate(chosen, start=table.state.next_job)]


def _hold_if_failing(table: Table, job: Job, now: Now) -> list[Record]:
    """For --max-failures. Tasks that run go on, and a sweep that has nothing left to start is left to end."""
    assert job.sweep
    assert job.progress
    most, failures = job.sweep.max_failures, job.progress.failures
    if most is None or failures - job.progress.forgiven < most:
        return []
    if next(sweeps.to_come(job), None) is None and not any(map(lifecycle.is_waiting, table.state.members(job))):
        return []
    why = f"{count(failures, 'task')} failed, and --max-failures is {most}"
    return launch_failures.hold(table, job, why, now)


def _keep_to_limit(table: Table, job: Job, now: Now) -> list[Record]:
    """A limit that has been lowered may leave too many tasks in the queue. The last of them stand aside."""
    assert job.sweep
    if job.sweep.limit is None:
        return []
    tasks = table.state.members(job)
    aside = [task for task in tasks if task.throttled]
    room = job.sweep.limit - (len(tasks) - len(aside))
    if room >= 0:
        return [Throttled(now.wall, task.id, on=False) for task in aside[:room]]
    in_line = [task for task in tasks if lifecycle.is_waiting(task) and not task.throttled]
    return [Throttled(now.wall, task.id, on=True) for task in in_line[room:]]


def _tasks_to_queue(table: Table, job: Job) -> int:
    """Keep as many tasks queued as could start at one moment, so that no later job slips in between them."""
    assert job.sweep
    assert job.spec.batch
    tasks = table.state.tasks[job.id].values()
    fit_at_once = max(1, len(table.state.gpus) // max(1, job.spec.demand.gpus))
    wanted = job.sweep.size if job.spec.batch.whole else fit_at_once
    missing = wanted - sum(lifecycle.is_waiting(task) and not task.held for task in tasks)
    if job.sweep.limit:
        return min(missing, job.sweep.limit - len(tasks))
    return missing
