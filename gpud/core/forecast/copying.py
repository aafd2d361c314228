"""A copy of the table to run ahead on. It is quick to take, and is then built into an engine off the daemon's loop."""

from collections import deque
from dataclasses import fields, replace
from operator import attrgetter

from gpud.core.engine import Engine
from gpud.core.state.durable import Snapshot, State
from gpud.core.state.model import Job, Progress
from gpud.core.state.table import Table

MAX_STARTS = 500  # that one forecast reaches, so it needs no more of any lane
MAX_PARKED = 2000

# All of a job's fields but `progress` hold values that never change.
_fields_of = attrgetter(*(field.name for field in fields(Job)))


def _jobs_that_matter(state: State) -> list[Job]:
    jobs = dict(state.leased)
    for lane in state.queue.lanes():
        for job in lane[:MAX_STARTS]:
            jobs[job.id] = job
    for id, tasks in state.tasks.items():
        if tasks:
            jobs[id] = state.jobs[id]
            jobs |= tasks
    parked = [job for job in state.parked.values() if not (job.held or job.postponed)]
    for job in sorted(parked[:MAX_PARKED], key=attrgetter("id")):
        if all(id in jobs for id in job.awaits):
            jobs[job.id] = job
    return list(jobs.values())


def _with_own_progress(job: Job) -> Job:
    """The list of tasks that failed may be long, and has no bearing on who starts."""
    assert job.progress
    progress = job.progress
    return replace(job, progress=Progress(progress.last, [*progress.early], first_failure=progress.first_failure))


class Copy:
    def __init__(self, table: Table) -> None:
        state = table.state
        self._jobs = [_fields_of(_with_own_progress(job) if job.progress else job) for job in _jobs_that_matter(state)]
        self._snapshot = state.snapshot_without_jobs()
        self._table = _copy_of(table, State(Snapshot()))

    def engine(self) -> Engine:
        """A new one each time."""
        jobs = sorted((Job(*values) for values in self._jobs), key=attrgetter("id"))
        jobs = [_with_own_progress(job) if job.progress else job for job in jobs]
        state = State(replace(self._snapshot, jobs=tuple(jobs)))
        engine = Engine(state, self._table.policy)
        engine.table = _copy_of(self._table, state)
        return engine


def _copy_of(table: Table, state: State) -> Table:
    """With those of its fields that bear on who starts."""
    return Table(
        state,
        table.policy,
        ignores_idleness=True,  # every job uses its whole limit
        changes=table.changes,
        changes_planned=table.changes_planned,
        samples=dict(table.samples),
        problem=table.problem,
        driver=table.driver,
        read_after=table.read_after,
        seen=set(table.seen),
        recent_use={uuid: deque(use) for uuid, use in table.recent_use.items()},
        troubles=dict(table.troubles),
        bystanders=dict(table.bystanders),
        from_job=dict(table.from_job),
        offers=dict(table.offers),
        absent=set(table.absent),
        demoted_until=dict(table.demoted_until),
        exiting=set(table.exiting),
        unsignalled=set(table.unsignalled),
    )
