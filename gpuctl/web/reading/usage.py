"""GPU-hours by user and by day, over the same period as `gpuctl report --since`."""

import time
from datetime import date, timedelta
from itertools import chain

from gpuctl.client import history, when
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import Refusal
from gpuctl.remote.parallel import at_once
from gpuctl.views import reports
from gpuctl.web.hosts import Host

MAX_DAYS = 400


def report(hosts: list[Host], period: str) -> Message:
    """A sum that lacked a host would be wrong, so every host must answer."""
    now = time.time()
    since, until = when.past(period, now), float("inf")
    if not 0 <= now - since <= MAX_DAYS * 86400:
        raise Refusal(f"cannot show the time since {period!r}", "use `gpuctl report --since`", "usage")
    unleased = at_once(hosts, lambda host: history.unleased_since(host.backend, None, since))
    unleased.require_all()
    jobs = chain.from_iterable(history.jobs_since(host.backend, None, since) for host in hosts)
    tables = history.reports(jobs, ("user", "day"), since, until)
    users = tables["user"]
    if None not in unleased.answers.values():
        spans = [span for own in unleased.answers.values() for span in own or ()]
        users = history.with_unleased(users, spans, "user", since, until)
    first, last = date.fromtimestamp(since), date.fromtimestamp(now)
    return {
        "since": since,
        "now": now,
        "dates": [(first + timedelta(days=number)).isoformat() for number in range((last - first).days + 1)],
        "users": reports.report_rows(users),
        "total": reports.report_row(history.total(users)),
        "days": reports.report_rows(tables["day"]),
    }
