"""What has happened since the daemon started, and who waits now, for metrics."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from typing import get_args

from gpuctl.protocol import replies
from gpud.core.state.model import Job, SuspendCause
from gpud.core.state.records import Ended, Faulted, Noted, Record, Resuming, Started, Suspended, Unsuspended
from gpud.core.state.table import Table
from gpud.server import views

WAIT_BOUNDS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400)
_TROUBLES = ("busy", "faulty", "stuck", "trespass", "xid")


class Counters:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._waits = [0] * (len(WAIT_BOUNDS) + 1)
        self._waited = 0.0
        # A counter must be there at zero, or its first rise is not seen.
        self._ended = Counter(dict.fromkeys(("done", "failed", "cancelled", "timeout", "lost"), 0))
        self._troubles = Counter(dict.fromkeys(_TROUBLES, 0))
        self._suspensions = Counter(dict.fromkeys(get_args(SuspendCause), 0))
        self._suspend_failures = Counter(suspend=0, resume=0)

    def count(self, record: Record) -> None:
        jobs = self._table.state.jobs
        if isinstance(record, Started) and (job := jobs[record.job]).attempt == 1:
            wait = max(0, record.at - job.waits_since)
            self._waits[bisect_left(WAIT_BOUNDS, wait)] += 1
            self._waited += wait
        elif isinstance(record, Ended) and not (job := jobs[record.job]).sweep:
            self._ended[job.state] += 1
        elif isinstance(record, Noted) and record.kind in _TROUBLES:
            self._troubles[record.kind] += 1
        elif isinstance(record, Faulted):
            self._troubles["xid"] += 1
        elif isinstance(record, Suspended) and not record.put_off and (suspension := jobs[record.job].suspension):
            self._suspensions[suspension.cause] += 1
        elif isinstance(record, Resuming | Unsuspended) and record.failure:
            self._suspend_failures["resume" if record.failure.retry_at is None else "suspend"] += 1

    def view(self, now: float) -> replies.Stats:
        firsts: dict[str, list[Job]] = {}
        for lane in self._table.state.queue.lanes():
            firsts.setdefault(lane[0].spec.user, []).append(lane[0])
        waiting = {}
        for user, jobs in views.waiting_by_user(self._table).items():
            waiting[user] = replies.WaitingOfUser(
                jobs=jobs,
                longest=max((now - job.waits_since for job in firsts.get(user, ())), default=None),
                lowest=min((job.spec.demand.priority for job in firsts.get(user, ())), default=0),
            )
        return {
            "paused": self._table.paused,
            "waiting": waiting,
            "waits": {"bounds": list(WAIT_BOUNDS), "counts": list(accumulate(self._waits)), "sum": self._waited},
            "ended": self._ended,
            "troubles": self._troubles,
            "suspensions": self._suspensions,
            "suspend_failures": self._suspend_failures,
        }
