"""Why a job or a sweep's tasks failed, as `gpuctl show` tells it, and the retry that should mend each cause."""

from gpuctl.client import options
from gpuctl.client.job_request import JobRef
from gpuctl.client.triage import changes, diagnosis, failures
from gpuctl.client.triage.diagnosis import Diagnosis, Group
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import printable
from gpuctl.protocol.wire import Refusal
from gpuctl.views.failures import shared_params, summary
from gpuctl.views.text import id_beside, ref
from gpuctl.web import shapes
from gpuctl.web.hosts import Host

MAX_GROUPS, MAX_ROWS, MAX_KEPT = 10, 10, 50
_FLAGS = {option.flags[-1] for option in changes.OF_RETRY if option.read is None} | {"--with-dependants"}


def _remedy(command: list[str]) -> Message:
    """A `gpuctl retry ID ...`, as the job and the fields of the page's form."""
    _, _, id, *rest = command
    fields: Message = {}
    words = iter(rest)
    for word in words:
        fields[options.Option(word, "").name] = word in _FLAGS or next(words)
    return {"job": id, "fields": fields}


def _group(group: Group) -> Message:
    return {
        "title": printable(group.cause.title),
        "count": len(group.runs),
        "alike": shared_params(group) if len(group.runs) > 1 else {},
        "advice": group.advice,
        "remedy": group.command and _remedy(group.command),
        "rows": list(map(shapes.row, group.runs[:MAX_ROWS])),
    }


def _has_task(job: Job, task: int) -> bool:
    spans = job["tasks"]["spans"] if job["tasks"] else []
    return job["task"] == task or any(task in range(first, last + 1, step) for first, last, step in spans)


def _retries_of_task(host: Host, job: Job, family: list[int]) -> list[str]:
    """The daemon lists a task's retries under its sweep, with those of the other tasks."""
    if job["sweep"] is None or job["task"] is None:
        return []
    later = [host.backend.job(JobRef(id)) for id in family if id > job["sweep"]]
    return [ref(retry) for retry in later if _has_task(retry, job["task"])]


def _view(host: Host, job: Job, found: Diagnosis) -> Message:
    return {
        "summary": summary(job, found),
        "groups": list(map(_group, found.groups[:MAX_GROUPS])),
        "other_causes": len(found.groups[MAX_GROUPS:]),
        "is_mended": found.failures.mended > 0 and not found.failures.left,
        "under_way": [id_beside(job, id) for id in found.failures.under_way],
        "retries_of_task": _retries_of_task(host, job, found.failures.family),
        "shares_one_log": found.shares_one_log,
    }


class Failures:
    """Logs are read again only when a failure or a retry has come or gone."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[object, Message]] = {}

    def of(self, host: Host, job: Job) -> Message | None:
        """None if nothing of it has failed, or if its daemon cannot tell why."""
        has_ended_badly = job["ended"] and job["state"] != "done"
        if job["kind"] != "submit" or not (has_ended_badly or (job["tasks"] and job["tasks"]["unsuccessful"])):
            return None
        try:
            return self._current(host, job)
        except Refusal:  # an old release or a damaged history; the job itself can still be shown
            return None

    def _current(self, host: Host, job: Job) -> Message:
        counts = failures.of(host.backend, job, most=0)
        basis = job["submitted"], job["ended"], counts
        known_basis, view = self._kept.get(ref(job), (None, {}))
        if basis != known_basis:
            view = _view(host, job, diagnosis.diagnose(host.backend, job))
            if len(self._kept) >= MAX_KEPT:
                self._kept.clear()
            self._kept[ref(job)] = basis, view
        return view
