"""A sweep's tasks, a page at a time. However long the sweep, only those of the page are looked at."""

from functools import lru_cache
from itertools import chain, islice

from gpuctl.client.batch import tasklines
from gpuctl.client.job_request import JobRef
from gpuctl.protocol import smallpack
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import printable, readable, shorten
from gpuctl.protocol.wire import Refusal
from gpuctl.web import shapes
from gpuctl.web.hosts import Host

PAGE, MAX_RUNNING, MAX_KEPT = 50, 100, 10_000


@lru_cache(4)
def _packed_lines(host: Host, sweep: int, submitted: float) -> bytes | None:
    """None once the daemon has dropped them. `submitted` tells the sweep from one of a daemon that began anew."""
    try:
        lines: bytes | None = smallpack.unpackb(host.backend.payload(JobRef(sweep))["payload"]).get("lines")
    except Refusal as refusal:
        if refusal.code == "away":
            raise
        return None
    return lines


def line_of(host: Host, task: Job) -> str | None:
    """The command of a task from a file that has not started. Only its owner can read that."""
    if not (task["sweep"] and shapes.is_from_file(task) and shapes.is_own(task)):
        return None
    packed = _packed_lines(host, task["sweep"], task["submitted"])
    if packed is None:
        return None
    (line,) = tasklines.unpack(packed, task["task"] or 0)
    return printable(shorten(readable(line), shapes.MAX_TEXT))


def _row(host: Host, task: Job) -> Message:
    row = shapes.row(task)
    return row | {"command": line_of(host, task) or row["command"]}


class Tasks:
    def __init__(self) -> None:
        # The rows of tasks that have ended, or are yet to become jobs.
        self._kept: dict[tuple[Host, int, float, int], Message] = {}

    def of(self, host: Host, sweep: Job, skip: int) -> Message:
        """Those that run, and a page of all in their order."""
        tasks = sweep["tasks"]
        assert tasks
        live = host.reader.ls(limit=0, fresh=False)["jobs"] if tasks["running"] else []
        running = {job["task"]: _row(host, job) for job in live if job["sweep"] == sweep["id"]}
        numbers = chain.from_iterable(range(first, last + 1, step) for first, last, step in tasks["spans"])
        cancelled_early = set(tasks["unsuccessful"] or ())
        is_complete = len(cancelled_early) >= (tasks["failed"] or 0) + (tasks["cancelled"] or 0)
        rows, are_made = [], True
        for number in islice(numbers, skip, skip + PAGE):
            # Tasks become jobs in order, so after the first that is none, only a cancel can have changed one.
            is_unchanged = not are_made and is_complete and number not in cancelled_early
            row = running.get(number) or self._task(host, sweep, number, is_unchanged)
            if row:
                rows.append(row)
                are_made = are_made and row["id"] != sweep["id"]
        return {"running": list(running.values())[:MAX_RUNNING], "rows": rows, "page": PAGE}

    def _task(self, host: Host, sweep: Job, number: int, is_unchanged: bool) -> Message | None:
        """None if the history has forgotten it."""
        key = host, sweep["id"], sweep["submitted"], number
        known = self._kept.get(key)
        if known and (known["ended"] or is_unchanged):
            return known
        try:
            task = host.reader.job(JobRef(sweep["id"], number))
        except Refusal as refusal:
            if refusal.code != "unknown":
                raise
            return None
        row = _row(host, task)
        if task["ended"] or shapes.is_yet_to_be_made(task):
            if len(self._kept) >= MAX_KEPT:
                self._kept.clear()
            self._kept[key] = row
        return row
