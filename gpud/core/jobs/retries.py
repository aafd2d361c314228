"""`gpuctl retry`: a new job for the same work. endings.py has the attempts that --retries gives one job.

A job's family is the job that was first submitted, its retries, and theirs. Failures of different kinds are often
retried apart, so only the whole family tells which tasks are still to be mended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuctl.protocol.wire import Refusal
from gpud.core.state import lifecycle, sweeps
from gpud.core.state.model import Batch, Job, Spec

NO_TASK = -1  # stands for the work of a job that is neither a sweep nor a task


@dataclass
class Standing:
    """What has become of a job's tasks that did not succeed."""

    left: dict[int, Job]  # by task: the job or sweep in which it last went without success
    mended: int = 0
    retrying: int = 0
    under_way: list[Job] = field(default_factory=list)  # the live retries that have those


def _own_task(job: Job) -> int:
    return NO_TASK if job.task is None else job.task


def _tasks(job: Job) -> set[int]:
    if job.sweep:
        return {task for span in job.sweep.spans for task in span.tasks}
    return {_own_task(job)}


def _unsuccessful(job: Job) -> list[int]:
    if job.progress:
        return [*job.progress.unfinished, *([] if job.live else sweeps.to_come(job))]
    return [] if job.live or lifecycle.has_succeeded(job) else [_own_task(job)]


def standing(job: Job, family: Sequence[Job]) -> Standing:
    """`family` is in the order of its ids. A task that has succeeded once stays mended."""
    found = Standing(dict.fromkeys(_unsuccessful(job), job))
    for retry in family:
        if retry.id <= (job.parent or job.id) or not (taken := found.left.keys() & _tasks(retry)):
            continue
        failed_again = set() if retry.live else taken.intersection(_unsuccessful(retry))
        found.left |= dict.fromkeys(failed_again, retry)
        for task in taken - failed_again:
            del found.left[task]
        if retry.live:
            found.retrying += len(taken)
            found.under_way.append(retry)
        else:
            found.mended += len(taken - failed_again)
    return found


def tasks_to_repeat(job: Job, found: Standing, chosen: Sequence[int] | None) -> list[int]:
    """Of a sweep: the `chosen`, or those still to be mended, or else those that did not succeed. Empty for all."""
    if chosen is None:
        return list(found.left) or _unsuccessful(job)
    if not chosen or not found.left.keys() >= set(chosen):
        why = "not all of those tasks are still to be mended"
        raise Refusal(f"cannot retry job {job.marked_ref}: {why}", f"see `gpuctl show {job.marked_id}`")
    return list(set(chosen))


def warnings(job: Job, found: Standing, tasks: Sequence[int]) -> list[str]:
    """About other retries of the same work. `tasks` are those that are to run again, if it is a sweep."""
    if not found.left and (found.retrying or found.mended):
        how = "is being retried" if found.retrying else "has been retried with success"
        return [f"what had failed {how} already, and now runs once more"]
    last_runs = {found.left[task].id: found.left[task] for task in tasks or found.left if task in found.left}
    changed = [run.id for run in last_runs.values() if _settings(run) != _settings(job)]
    if not changed:
        return []
    newer = max(changed)
    what = f"this retry has the demand, variables and snapshot of job {job.ref}, and not the changes of job {newer}"
    return [f"{what}, which ran it last; `gpuctl retry {newer}` would keep those"]


def _settings(job: Job) -> object:
    return job.spec.demand, job.spec.launch


def check(job: Job, has_after: bool, has_chosen_tasks: bool) -> None:
    what = f"cannot retry job {job.marked_ref}"
    if job.spec.batch is None:
        raise Refusal(f"{what}: only a submitted job is kept whole", "type its command again")
    if job.live and not (job.sweep and has_chosen_tasks):
        hint = f"wait for it, or end it with `gpuctl cancel {job.marked_id}`"
        if job.sweep:
            hint += "; --cause retries tasks that have failed while the rest go on"
        raise Refusal(f"{what}: it has not ended", hint)
    if job.doomed and not has_after:
        hint = "retry that job --with-dependants, name a new one to follow with --after ID, or give --alone"
        raise Refusal(f"{what} as it is: {job.doomed}", hint)


def spec_for_retry(job: Job, tasks: Sequence[int], demand: Mapping[str, Any], limit: int | None) -> Spec:
    """The same work, with these fields of its demand changed. It follows no other job."""
    batch = job.spec.batch
    assert batch
    batch = replace(batch, after=(), after_any=(), whole=False, provisional=False, begin=None, hold=False)
    batch = replace(_with_tasks(batch, tasks, limit), retry_of=job.parent or job.id)
    return replace(job.spec, batch=batch, demand=replace(job.spec.demand, **demand))


def _with_tasks(batch: Batch, tasks: Sequence[int], limit: int | None) -> Batch:
    if batch.sweep is None:
        if limit is not None:
            raise Refusal("cannot use --array: only a sweep has a limit on its tasks", "leave it out", "usage")
        return batch
    spans = sweeps.spans_of(tasks) or batch.sweep.spans
    return replace(batch, sweep=replace(batch.sweep, spans=spans, limit=batch.sweep.limit if limit is None else limit))
