"""A sweep is one job that stands for many tasks. It never runs itself.

A task becomes a job of its own only when it is nearly its turn, so a sweep costs little however long it is.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, takewhile

from gpuctl.protocol import grids, sweep_rules, templates
from gpuctl.protocol.units import count, readable
from gpuctl.protocol.wire import TIME_LIMIT_STATUS, Refusal
from gpud.core.state import lifecycle
from gpud.core.state.model import MAX_NAME, Batch, Job, Outcome, Param, Span, Sweep

_WORDS = {"done": "done", "failed": "failed", "timeout": "timed out", "lost": "lost", "cancelled": "cancelled"}


def check(sweep: Sweep) -> None:
    sweep_rules.check([(span.first, span.last, span.step) for span in sweep.spans], sweep.limit)
    if sweep.max_failures is not None and sweep.max_failures < 1:
        raise Refusal("cannot hold a sweep before anything has failed", "give --max-failures 1 or more", "usage")
    grids.check(sweep.axes)
    if sweep.axes and sweep.spans[-1].last >= grids.size(sweep.axes):
        why = f"the grid has {count(grids.size(sweep.axes), 'combination')}"
        raise Refusal(f"cannot run task {sweep.spans[-1].last}: {why}", "tasks are counted from 0", "usage")


def to_come(job: Job) -> Iterator[int]:
    """The tasks that are not jobs yet, in order."""
    assert job.sweep
    assert job.progress
    early = set(job.progress.early)
    return (task for task in _above(job.sweep, job.progress.last) if task not in early)


def become_jobs(job: Job, after: int) -> Iterator[int]:
    """The tasks above `after` that are jobs, live or ended, in order."""
    assert job.sweep
    assert job.progress
    last = job.progress.last
    in_turn = takewhile(lambda task: task <= last, _above(job.sweep, after))
    return chain(in_turn, sorted(task for task in job.progress.early if task > max(last, after)))


def _above(sweep: Sweep, after: int) -> Iterator[int]:
    return chain.from_iterable(span.tasks[max(0, (after - span.first) // span.step + 1) :] for span in sweep.spans)


def is_to_come(job: Job, task: int) -> bool:
    assert job.sweep
    assert job.progress
    later = task > job.progress.last and task not in job.progress.early
    return later and any(task in span.tasks for span in job.sweep.spans)


def spans_of(tasks: Iterable[int]) -> tuple[Span, ...]:
    spans: list[Span] = []
    for task in sorted(tasks):
        if spans and (spans[-1].first == spans[-1].last or task - spans[-1].last == spans[-1].step):
            spans[-1] = Span(spans[-1].first, task, task - spans[-1].last)
        else:
            spans.append(Span(task, task))
    return tuple(spans)


def task_key(job: Job, task: int) -> str:
    return f"{job.spec.key}.{task}"


def task_of(job: Job, task: int, id: int) -> Job:
    """A task as a job. Its sweep has done the waiting for other jobs, and keeps the --max-wait."""
    assert job.spec.batch
    assert job.sweep
    params = grids.values(job.sweep.axes, task)
    values = templates.of_task(task, params)
    batch = replace(
        job.spec.batch,
        sweep=None,
        task=task,
        params=tuple(Param(name, value) for name, value in params.items()),
        after=(),
        after_any=(),
        max_wait=None,
        hold=False,
        retry_of=None,
    )
    spec = replace(
        job.spec,
        key=task_key(job, task),
        command=tuple(templates.fill(word, values) for word in job.spec.command),
        name=_filled_name(job.spec.name, batch),
        batch=batch,
        stored=0,
    )
    return Job(id, spec, job.submitted, parent=job.id)


def name_of_task(name: str | None, task: Job) -> str | None:
    """What a sweep's new name is for one of its tasks."""
    assert task.spec.batch
    return _filled_name(name, task.spec.batch)


def _filled_name(name: str | None, batch: Batch) -> str | None:
    if name is None or not batch.fills_logs:
        return name
    values = templates.of_task(batch.task, {param.name: param.value[:MAX_NAME] for param in batch.params})
    return readable(templates.fill(name.encode(), values))[:MAX_NAME]


def count_in(job: Job, task: Job) -> None:
    """Add a task that has ended to its sweep's totals."""
    progress = job.progress
    assert progress
    assert task.task is not None
    progress.ended[task.state] = progress.ended.get(task.state, 0) + 1
    progress.gpu_seconds += sum(stint.gpu_seconds for stint in task.stints)
    job.usage = job.usage.plus(task.usage)
    if not lifecycle.has_succeeded(task):
        progress.unfinished.append(task.task)
    if task.state not in ("done", "cancelled") and progress.first_failure is None:
        progress.first_failure, job.exit_code, job.signal = task.id, task.exit_code, task.signal
        progress.first_reason = f"task {task.marked_ref}: {task.reason}"
        if task.state == "timeout":
            job.exit_code, job.signal = TIME_LIMIT_STATUS, None


def verdict(job: Job) -> tuple[Outcome, str]:
    """Of a sweep that has no task left to run."""
    assert job.sweep
    assert job.progress
    ended, total = Counter(job.progress.ended), job.sweep.size
    ended += Counter(cancelled=total - ended.total())
    tally = ", ".join(f"{ended[state]} {word}" for state, word in _WORDS.items() if ended[state])
    tally = "; ".join(filter(None, (f"of {count(total, 'task')}, {tally}", job.progress.first_reason)))
    if job.outcome:
        reason = f"{job.reason}; {tally}" if job.progress.ended else str(job.reason)
        return job.outcome, reason
    if job.progress.first_failure:
        return "failed", tally
    if ended["cancelled"]:
        return "cancelled", tally
    return "done", tally
