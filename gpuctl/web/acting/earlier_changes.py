"""A retry has the settings of the job that is retried. This finds what later retries had changed, which it drops."""

from gpuctl.client.job_request import JobRef
from gpuctl.protocol import smallpack
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import format_size, printable, readable, shorten
from gpuctl.protocol.wire import Refusal
from gpuctl.views.job import demand_in_words
from gpuctl.views.text import id_beside
from gpuctl.web.hosts import Host

MAX_COMPARED = 10  # the newest retries


def dropped(host: Host, job: Job, runs: list[Job]) -> list[Message]:
    """`runs` are the last runs of what is to be retried. Returns each retry among them that had changes, with those."""
    by_retry = {run["sweep"] or run["id"]: run for run in runs}
    by_retry.pop(job["sweep"] or job["id"], None)
    found = []
    for id in sorted(by_retry)[-MAX_COMPARED:]:
        if changes := _changes(host, job, by_retry[id]):
            found.append({"job": id_beside(job, id), "changes": printable("; ".join(changes))})
    return found


def _changes(host: Host, job: Job, run: Job) -> list[str]:
    changes = []
    if _needs(run) != _needs(job):
        changes.append(f"a demand of {_needs(run)}")
    if names := _changed_variables(host, job, run):
        changes.append("a new value of " + shorten(", ".join(names), 100))
    if run.get("snapshot") != job.get("snapshot"):
        changes.append("a new snapshot")
    return changes


def _needs(job: Job) -> str:
    """Without the priority, which the page sets by itself."""
    demand = job["demand"].copy()
    demand["priority"] = 0
    text = demand_in_words(demand)
    if demand["cpus"]:
        text += f", --cpus {demand['cpus']}"
    if demand["ram"]:
        text += f", --ram {format_size(demand['ram'])}"
    return text


def _changed_variables(host: Host, job: Job, run: Job) -> list[str]:
    try:
        old, new = (_environment(host, each) for each in (job, run))
    except Refusal:  # the daemon keeps them for only a week
        return []
    return [readable(name) for name, value in new.items() if old.get(name) != value]


def _environment(host: Host, job: Job) -> dict[bytes, bytes]:
    stored = host.backend.payload(JobRef.of(job))
    environment: dict[bytes, bytes] = smallpack.unpackb(stored["payload"])["environment"]
    return environment
