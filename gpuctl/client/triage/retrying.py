"""`retry --cause` and `retry --with-dependants`."""

from gpuctl.client.backend import Backend
from gpuctl.client.following import has_failed
from gpuctl.client.job_request import JobRef
from gpuctl.client.notes import Note, OnNote, warning
from gpuctl.client.triage import causes, changes, diagnosis, failures
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import commas, count
from gpuctl.protocol.wire import Refusal

NAMED_CAUSES = 5


def runs_with_cause(backend: Backend, job: Job, text: str) -> list[Job]:
    """Of those that are still to be mended."""
    runs = failures.of(backend, job).runs
    groups = causes.grouped(backend, runs, read_logs=not diagnosis.shares_one_log(job))
    chosen = causes.matching(list(groups), text)
    if chosen:
        return [run for cause in chosen for run in groups[cause]]
    what, hint = f"cannot retry job {JobRef.of(job)} for {text!r}", f"see `gpuctl show {JobRef.of(job)}`"
    if not groups:
        raise Refusal(f"{what}: it has no failure that is still to be mended", hint, kind="no-such-cause")
    names = [repr(causes.shortest_text(list(groups), cause)) for cause in list(groups)[:NAMED_CAUSES]]
    more = f" and {len(groups) - NAMED_CAUSES} more" if len(groups) > NAMED_CAUSES else ""
    why = "no failure that is left has that cause"
    raise Refusal(f"{what}: {why}", f"there is {', '.join(names)}{more}; {hint}", kind="no-such-cause")


def queue_dependants(backend: Backend, job: Job, new_snapshots: bool, on_note: OnNote) -> list[JobRef]:
    """Queue the caller's jobs that were cancelled for want of this one, and those that were to follow them.

    Each then follows the retries that stand for the jobs which it followed. One is left as it is while a task that it
    needs has neither been mended nor is being retried. With `new_snapshots`, those that had a snapshot get a new one.
    """
    if job["ended"] is None:
        _tell_of_waiting(backend, job, on_note)
        return []
    wanted = set(failures.of(backend, job, most=0).family)
    queued = []
    for dependant in failures.cancelled_dependants(backend, job["user"], min(wanted)):
        earlier = [backend.job(JobRef(id)) for id in dependant["after"]]
        if wanted.isdisjoint(each["sweep"] or each["id"] for each in earlier):
            continue
        after = _stand_ins(backend, dependant, earlier, on_note)
        if after is None:
            continue
        values = {"snapshot": new_snapshots and bool(dependant.get("snapshot"))}
        fields = changes.of_retry(backend, dependant, values, on_note) | {"once": True}
        fields["after_any"] = [JobRef(id).fields() for id in dependant["after_any"]]
        queued.append(backend.retry(JobRef.of(dependant), after, on_note, fields))
        wanted.update(failures.of(backend, dependant, most=0).family)
        when = f", after {commas(after)}" if after else ""
        on_note(Note(f"job {JobRef.of(dependant)} is queued again as {queued[-1]}{when}"))
    return queued


def _tell_of_waiting(backend: Backend, sweep: Job, on_note: OnNote) -> None:
    """A sweep with a failed task ends as failed, whatever a retry has mended."""
    waiting = [JobRef.of(job) for job in backend.listing(mine=True)["jobs"] if sweep["id"] in job["after"]]
    if waiting:
        text = f"job {commas(waiting)} waits for job {JobRef.of(sweep)}, and will be cancelled when that ends"
        on_note(warning(text, f"then queue it again with `gpuctl retry {JobRef.of(sweep)} --with-dependants`"))


def _stand_ins(backend: Backend, dependant: Job, earlier: list[Job], on_note: OnNote) -> list[JobRef] | None:
    """The live jobs that must succeed first. None if that would not be enough."""
    ids = []
    for job in earlier:
        if job["ended"] is None and not has_failed(job):
            ids.append(job["id"])
            continue
        found = failures.of(backend, job, most=0)
        if job["ended"] is None or found.left:
            why = f"job {JobRef.of(job)} has not ended" if job["ended"] is None else _what_is_left(job, found.left)
            on_note(Note(f"job {JobRef.of(dependant)} is not queued again yet: {why}"))
            return None
        ids += found.under_way
    return [JobRef(id, target=backend.target) for id in dict.fromkeys(ids)]


def _what_is_left(job: Job, left: int) -> str:
    if job["tasks"]:
        return f"job {JobRef.of(job)} has {count(left, 'more task')} to retry"
    return f"job {JobRef.of(job)} is still to be retried"
