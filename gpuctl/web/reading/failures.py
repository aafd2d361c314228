"""Why a job or a sweep's tasks failed, as `gpuctl show` tells it, and the retry that should mend each cause."""

from dataclasses import dataclass

from gpuctl.client import options
from gpuctl.client.triage import changes, diagnosis, failures
from gpuctl.client.triage.diagnosis import Diagnosis, Group
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import printable
from gpuctl.protocol.wire import Refusal
from gpuctl.views.failures import shared_params, summary
from gpuctl.views.text import id_beside, ref
from gpuctl.web import shapes
from gpuctl.web.hosts import Host
from gpuctl.web.reading.retries import Retries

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


def _view(job: Job, found: Diagnosis, retries: Retries) -> Message:
    counts = found.failures
    retries_of_task = retries.of_task(job["task"]) if job["sweep"] and job["task"] is not None else []
    return {
        "summary": summary(job, found),
        "groups": list(map(_group, found.groups[:MAX_GROUPS])),
        "other_causes": len(found.groups[MAX_GROUPS:]),
        "is_mended": counts.mended > 0 and not (counts.left or counts.retrying),
        "under_way": [id_beside(job, id) for id in counts.under_way],
        "retries_of_task": list(map(ref, retries_of_task)),
        "shares_one_log": found.shares_one_log,
    }


@dataclass(frozen=True)
class _Known:
    basis: object  # the rest holds while this is the same
    view: Message
    retries: Retries


class Failures:
    """Logs are read again only when a failure or a retry has come or gone."""

    def __init__(self) -> None:
        self._kept: dict[str, _Known] = {}

    def of(self, host: Host, job: Job, rows: list[Message]) -> Message | None:
        """None if nothing of it has failed, or if its daemon cannot tell why. `rows` are the tasks that are shown."""
        has_ended_badly = job["ended"] and job["state"] != "done"
        if job["kind"] != "submit" or not (has_ended_badly or (job["tasks"] and job["tasks"]["unsuccessful"])):
            return None
        unsuccessful = [row["task"] for row in rows if row["ended"] and row["state"] != "done"]
        try:
            known = self._current(host, job)
            return known.view | {"retried": {task: known.retries.outcome(task) for task in unsuccessful}}
        except Refusal:  # an old release or a damaged history; the job itself can still be shown
            return None

    def _current(self, host: Host, job: Job) -> _Known:
        counts = failures.of(host.backend, job, most=0)
        basis = job["submitted"], job["ended"], counts
        known = self._kept.get(ref(job))
        if known is None or known.basis != basis:
            found = diagnosis.diagnose(host.backend, job)
            retries = Retries(host, job, found.failures.family)
            known = _Known(basis, _view(job, found, retries), retries)
            if len(self._kept) >= MAX_KEPT:
                self._kept.clear()
            self._kept[ref(job)] = known
        return known
