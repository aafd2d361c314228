"""One host's timeline: who held which GPU, who holds it, who waits, and what is booked."""

import threading
from dataclasses import replace

from gpuctl.client import history
from gpuctl.protocol.replies import Job, Listing, Message, Reservation
from gpuctl.protocol.units import printable, shorten
from gpuctl.views import bookings
from gpuctl.views.text import gpu_use, ref, step
from gpuctl.web import shapes
from gpuctl.web.hosts import Host, unless_too_old
from gpuctl.web.reading.bars import Bar, Cluster, sort_out

MAX_JOBS, MAX_WAITING = 20_000, 12
MAX_PAST = 31 * 86400
BACKDATED_SECONDS = 60  # a job's end may be dated a little before it was noticed
COLUMNS = 300


def _what(job: Job) -> str:
    return shorten(shapes.name_of(job) or shapes.command_of(job, 60), 60)


def _bars(job: Job) -> list[Bar]:
    bars, what = [], _what(job)
    holds_gpus = job["state"] in ("running", "ending") and step(job) != "suspended"
    for stint in job["stints"]:
        for gpu in set(stint["gpus"]):
            bar = Bar(stint["begun"], stint["ended"], gpu, job["user"], ref(job), what, gpu_use(job))
            if holds_gpus and stint is job["stints"][-1]:
                bar = replace(bar, is_running=True, time_left=job.get("time_left"))
            bars.append(bar)
    return bars


def _cluster(cluster: Cluster, column: float) -> Message:
    first = cluster.bars[0]
    return {
        "gpu": cluster.gpu,
        "begun": first.begun,
        "ended": cluster.ended,
        "only": vars(first) if len(cluster.bars) == 1 else None,
        "jobs": cluster.jobs_by_user(),
        "seconds": sum(bar.ended - bar.begun for bar in cluster.bars),
        "slivers": list(map(vars, cluster.slivers(column))),
    }


def _foreseen(job: Job) -> Message | None:
    """The forecast gives a waiting job a start, and no particular GPU."""
    start = job["estimate"] or job.get("guess")
    if not start or not job["demand"]["gpus"]:
        return None
    return {
        "job": ref(job),
        "user": job["user"],
        "what": _what(job),
        "begun": start,
        "is_guess": not job["estimate"],
        "time": job["demand"]["time"],
        "gpus": job["demand"]["gpus"],
    }


def _booking(booking: Reservation, host: Host) -> Message:
    return {
        **booking,
        "ref": bookings.ref(booking),
        "reason": printable(booking["reason"]),
        "may_change": host.is_admin or booking["user"] == host.user,
    }


def _past_bookings(host: Host, live: Listing, since: float) -> list[Message]:
    """One that has ended since `live` was listed is left to that."""
    calendar = unless_too_old(host.reader.past_reservations)
    if calendar is None:
        return []
    listed = {booking["id"] for booking in live["reservations"]}
    in_view = [booking for booking in calendar["reservations"] if (booking["ends"] or 0) > since]
    return [_booking(booking, host) for booking in in_view if booking["id"] not in listed]


def _troubles(live: Listing) -> list[Message]:
    """The GPUs that are out of use for a reason which no bar or booking shows."""
    booked = {gpu for each in live["reservations"] if each["state"] == "active" for gpu in each["gpus"]}
    return [
        {"gpu": gpu["index"], "state": gpu["state"], "reason": gpu["reason"]}
        for gpu in live["gpus"]
        if gpu["state"] in ("busy", "stuck", "faulty", "drained") and not (gpu["jobs"] or gpu["index"] in booked)
    ]


class Timeline:
    """Ended jobs are fetched once."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._ended: dict[int, list[Bar]] = {}
        self._fetched: tuple[float, float] | None = None  # from when until when
        self._is_cut = False
        self._lock = threading.Lock()

    def view(self, before: float, span: float) -> Message:
        """For `span` seconds, from `before` seconds ago."""
        host = self._host
        with self._lock:
            live = host.reader.ls(limit=MAX_WAITING, skip=0, fresh=False, begun=True)
            now, since = live["now"], live["now"] - before
            self._fetch(min(now, max(since, now - MAX_PAST)), now)
            by_job = {job["id"]: _bars(job) for job in live["jobs"]} | self._ended
            is_cut = self._is_cut and not any(bar.ended < since for bars in self._ended.values() for bar in bars)
        every = [bar for own in by_job.values() for bar in own]
        shown = [bar for bar in every if bar.begun < since + span and (bar.is_running or bar.ended > since)]
        wide, clusters = sort_out(shown, span / COLUMNS)
        foreseen = [_foreseen(job) for job in live["jobs"] if not job["sweep"]]
        return {
            "target": host.target,
            "is_admin": host.is_admin,
            "now": now,
            "gpus": sorted({gpu["index"] for gpu in live["gpus"]} | {bar.gpu for bar in shown}),
            "bars": list(map(vars, wide)),
            "clusters": [_cluster(cluster, span / COLUMNS) for cluster in clusters],
            "troubles": _troubles(live),
            "foreseen": list(filter(None, foreseen)),
            "waiting": sum(own["jobs"] for own in host.reader.stats()["waiting"].values()),
            "bookings": [_booking(booking, host) for booking in live["reservations"]],
            "past_bookings": _past_bookings(host, live, since),
            "is_cut": is_cut or before > MAX_PAST,
        }

    def _fetch(self, since: float, now: float) -> None:
        first, last = self._fetched or (now, now)
        first_missing = since if since < first else min(last, now) - BACKDATED_SECONDS
        found = history.ended(self._host.backend, None, first_missing, tasks=True, most=MAX_JOBS)
        self._ended |= {job["id"]: _bars(job) for job in found}
        self._fetched = min(first, since), now
        if len(self._ended) >= MAX_JOBS:
            self._ended, self._is_cut = dict(sorted(self._ended.items())[-MAX_JOBS:]), True
