"""The backends that speak gpud's protocol. Here each typed request becomes a frame, and each frame a typed reply."""

from __future__ import annotations

from gpuctl.client import connection, labels
from gpuctl.client.backend import Backend, Change, Terms
from gpuctl.client.job_request import JobRef, new_key, require_same_host
from gpuctl.client.notes import Note, warning
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from gpuctl.client.job_request import JobRequest
    from gpuctl.client.notes import OnNote
    from gpuctl.protocol import replies
    from gpuctl.protocol.replies import Message

_NOT_KNOWN = ("`verb` must be one of", "has the unknown field")  # as release 0.1.0 words it
# The fields of a job that earlier releases do not know, and the options that they stand for.
_NEW_OPTIONS = {
    "suspendable": "--suspendable",
    "idle": "--idle",
    "begin": "--begin",
    "axes": "--param or --params",
    "max_failures": "--max-failures",
    "hold": "--hold",
    "error_log": "--error",
    "overwrite": "--overwrite",
    "fills_logs": "a grid, a script or that placeholder",
    "snapshot": "--snapshot",
}


class DaemonBackend(Backend):
    def _call(self, verb: str, fields: Message) -> Any:
        """Send a request, and return the reply with its ids labelled."""
        raise NotImplementedError

    def _call_with_key(self, verb: str, fields: Message) -> Any:
        """As `_call`, for a request that makes a job or a booking. Its key makes it safe to repeat."""
        raise NotImplementedError

    def _queue(self, verb: str, fields: Message, on_note: OnNote) -> JobRef:
        try:
            standing = send_job(lambda: self._call_with_key(verb, fields), fields)
        except connection.Unanswered as away:
            raise maybe_queued(away, self.target) from None
        except Refusal as refusal:
            raise if_too_old_for_demand(refusal, self.target) from None
        return accepted(standing, self.target, on_note)

    def _call_new(self, what: str, verb: str, fields: Message) -> Any:
        """For a request that an earlier release cannot read. `what` says what it is for."""
        try:
            return self._call_with_key(verb, fields) if "key" in fields else self._call(verb, fields)
        except connection.Unanswered as away:
            if "key" not in fields:
                raise
            look = f"gpuctl reserve --list --on {self.target}" if self.target else "gpuctl reserve --list"
            hint = f"it may have been booked all the same; see `{look}` before you try again"
            raise connection.Unanswered(away.message, hint) from None
        except Refusal as refusal:
            raise if_too_old(refusal, what, self.target) from None

    def retry(
        self, ref: JobRef, after: Sequence[JobRef] | None, on_note: OnNote, changes: Message | None = None
    ) -> JobRef:
        fields = {**ref.fields(), "key": new_key(), "after": None, **(changes or {})}
        if after is not None:
            require_same_host(after, self.target)
            fields["after"] = [earlier.fields() for earlier in after]
        try:
            return self._queue("retry", fields, on_note)
        except Refusal as refusal:
            raise if_too_old(refusal, "retry a job with changes", self.target) from None

    def payload(self, ref: JobRef) -> replies.Payload:
        reply: replies.Payload = self._call_new(f"read what job {ref} was submitted with", "payload", ref.fields())
        return reply

    def tasks(self, sweep: int, *, after: int, unsuccessful: bool) -> replies.TaskPage:
        fields = {"job": sweep, "after": after, "unsuccessful": unsuccessful}
        reply: replies.TaskPage = self._call_new("list a sweep's tasks", "tasks", fields)
        return reply

    def failures(self, ref: JobRef, *, after: int | None = None, limit: int | None = None) -> replies.Failures:
        fields = {**ref.fields(), "limit": limit} | ({} if after is None else {"after": after})
        reply: replies.Failures = self._call_new("list a job's failures", "failures", fields)
        return reply

    def newest(self) -> int | None:
        reply: replies.Newest = self._call_new("look up your last job", "newest", {})
        return reply["job"]

    def cancel(self, ref: JobRef, *, force: bool = False) -> replies.Cancelled:
        reply: replies.Cancelled = self._call("cancel", {**ref.fields(), "force": force})
        return reply

    def cancel_mine(
        self, ids: list[int], *, queued: bool, force: bool, of_anyone: bool = False
    ) -> replies.CancelledMine:
        fields = {"jobs": ids, "queued": queued, "force": force} | ({"of_anyone": True} if of_anyone else {})
        reply: replies.CancelledMine = self._call_new("use --user", "cancel_mine", fields)
        return reply

    def update(self, ref: JobRef, change: Change) -> None:
        fields = {name: value for name, value in vars(change).items() if name != "work"}
        self._call_new("change what a job asks for", "update", ref.fields() | fields | change.work)

    def suspend(self, ref: JobRef) -> replies.Moved:
        reply: replies.Moved = self._call_new(f"suspend job {ref}", "suspend", ref.fields())
        return reply

    def resume(self, ref: JobRef) -> replies.Moved:
        reply: replies.Moved = self._call_new(f"resume job {ref}", "resume", ref.fields())
        return reply

    def drain(self, gpus: list[str], *, every: bool, off: bool, reason: str) -> replies.Drained:
        reply: replies.Drained = self._call("drain", {"gpus": gpus, "all": every, "off": off, "reason": reason})
        return reply

    def plan_maintenance(self, gpus: list[str], terms: Terms, *, every: bool) -> replies.Drained:
        fields = {"key": new_key(), **_with_end(terms), "gpus": gpus, "all": every}
        reply: replies.Drained = self._call_new("plan maintenance", "drain", fields)
        return reply

    def reserve(self, terms: Terms, user: str | None) -> replies.Reserved:
        fields = {"key": new_key(), **_with_end(terms), "user": user}
        reply: replies.Reserved = self._call_new("book GPUs", "reserve", fields)
        return reply

    def update_reservation(self, number: int, terms: Terms) -> replies.Reserved:
        fields = {"id": number, **terms.fields()}
        reply: replies.Reserved = self._call_new("change a booking", "update_reservation", fields)
        return reply

    def cancel_reservation(self, number: int) -> replies.Reserved:
        reply: replies.Reserved = self._call_new("cancel a booking", "cancel_reservation", {"id": number})
        return reply

    def reservations(self, number: int | None = None) -> replies.Calendar:
        reply: replies.Calendar = self._call_new("look up bookings", "reservations", {"id": number})
        return reply

    def past_reservations(self) -> replies.Calendar:
        reply: replies.Calendar = self._call_new("look up past bookings", "reservations", {"past": True})
        return reply

    def limits(self, user: str | None) -> replies.Limits:
        reply: replies.Limits = self._call_new("show the limits", "limits", {"user": user})
        reply.setdefault("suspend", None)
        return reply

    def show(self, ref: JobRef, *, events: bool = True, wait: float = 0) -> replies.Shown:
        reply: replies.Shown = self._call("show", {**ref.fields(), "events": events, "wait": wait})
        _add_new_fields([reply["job"]], reply["now"])
        return reply

    def ls(
        self,
        *,
        mine: bool = False,
        user: str | None = None,
        limit: int | None = None,
        after: int = 0,
        skip: int | None = None,
        begun: bool = False,
        fresh: bool = True,
    ) -> replies.Listing:
        fields: Message = {"mine": mine, "limit": limit, "after": after, "begun": begun, "fresh": fresh}
        if skip is not None:
            fields.update(line=skip, fold=True)
        if user is not None:
            fields["user"] = user
        reply: replies.Listing = self._call_new("use --user", "ls", fields)
        reply.setdefault("reservations", [])
        for gpu in reply["gpus"]:
            gpu.setdefault("suspended", [])
        _add_new_fields(reply["jobs"], reply["now"])
        return reply

    def history(
        self,
        *,
        user: str | None = None,
        since: float | None = None,
        tasks: bool = False,
        before: int | None = None,
        limit: int | None = None,
    ) -> replies.HistoryPage:
        fields = {"user": user, "since": since, "tasks": tasks, "before": before, "limit": limit}
        reply: replies.HistoryPage = self._call("history", fields)
        _add_new_fields(reply["jobs"], reply["now"])
        return reply

    def events(
        self, *, user: str | None, since: float | None, tail: int | None = None, after: int = 0, wait: bool = False
    ) -> replies.EventPage:
        fields = {"user": user, "since": since, "tail": tail, "after": after, "wait": wait}
        reply: replies.EventPage = self._call("events", fields)
        return reply

    def trends(self, *, since: float, until: float | None = None, points: int) -> replies.Trends:
        reply: replies.Trends = self._call("trends", {"since": since, "until": until, "points": points})
        return reply

    def unleased(self, *, user: str | None, since: float, after: str | None = None) -> replies.UnleasedPage | None:
        try:
            reply: replies.UnleasedPage = self._call("unleased", {"user": user, "since": since, "after": after})
        except Refusal as refusal:
            if refusal.code == "protocol":
                return None  # release 0.1.0 does not have the verb
            raise
        return reply

    def stats(self) -> replies.Stats:
        reply: replies.Stats = self._call("stats", {})
        return reply


class LocalBackend(DaemonBackend):
    """This machine's daemon. Each request has a connection of its own.

    `patience` is how long to wait for a daemon that is restarting, and `timeout` how long for its answer.
    """

    def __init__(self, patience: float = connection.RESTART_SECONDS, timeout: float = connection.REPLY_SECONDS) -> None:
        self._patience = patience
        self._timeout = timeout

    def _call(self, verb: str, fields: Message) -> Any:
        return labels.label(connection.call(verb, fields, self._patience, self._timeout), self.target)

    def _call_with_key(self, verb: str, fields: Message) -> Any:
        return labels.label(connection.call(verb, fields, connection.FIRST_CONTACT_SECONDS), self.target)

    def is_gone_for_good(self) -> bool:
        return connection.is_gone_for_good(connection.find_socket())

    def submit(self, request: JobRequest, on_note: OnNote) -> list[JobRef]:
        from gpuctl.client.batch import submitting  # `ls` should not have to load it

        request.refuse_remote_options()
        require_same_host([*request.after, *request.after_any], None)
        lines, spans = submitting.tasks(request, on_note)
        fields = submitting.prepare(request, lines, spans, on_note)
        ref = self._queue("submit", fields, on_note)
        for note in submitting.warnings_of_files(request, fields):
            on_note(note)
        return [ref]

    def read_log(self, path: bytes, inode: int | None, at: int, tail: int | None) -> replies.LogBlock | None:
        from gpuctl.client import logfile  # `ls` should not have to load it

        return logfile.read(path, inode, at, tail)

    # The rest concern processes on this machine, so no other backend has them.

    def adopt(self, pid: int) -> replies.Adopted:
        reply: replies.Adopted = self._call("adopt", {"pid": pid})
        return reply

    def join(self, ref: JobRef) -> replies.Joined:
        reply: replies.Joined = self._call("join", ref.fields())
        return reply

    def held(self, job: int | None, gpus: list[int], script: list[int]) -> list[replies.HeldLease]:
        """The leases that a `gpuctl release` by these processes means."""
        reply: replies.Held = self._call("held", {"job": job, "gpus": gpus, "script": script})
        return reply["leases"]

    def release(self, job: int, gpus: Sequence[int] = ()) -> replies.Released:
        reply: replies.Released = self._call("release", {"job": job, "gpus": gpus})
        return reply


def _with_end(terms: Terms) -> Message:
    """The fields of a new booking or window. Only a change of one may name a length."""
    fields = terms.fields()
    if "time" in fields:
        fields["ends"] = fields["begins"] + fields.pop("time")
    return fields


def _add_new_fields(jobs: list[replies.Job], now: float) -> None:
    """Give each job the fields that an earlier release does not send."""
    for job in jobs:
        if "lingering" in job:  # the newest field, so it has them all
            continue
        job.setdefault("partial", None)
        job.setdefault("gpu_seconds_idle", None)
        job.setdefault("reason_code", None)
        job.setdefault("blocked_by", [])
        job.setdefault("place_is_guess", False)
        job.setdefault("guess", None)
        job.setdefault("passable_until", None)
        job.setdefault("begin", None)
        job.setdefault("waited_for", None)
        job.setdefault("suspended", None)
        job.setdefault("suspension", None)
        job.setdefault("suspensions", [])
        job.setdefault("cannot_suspend", None)
        for name in ("params", "error_log", "snapshot", "commit", "dirty", "code_changed", "retry_of", "cause"):
            job.setdefault(name, None)  # type: ignore[misc]
        job.setdefault("share_limit", None)
        job.setdefault("cap_problem", None)
        job.setdefault("gpu_mem_advice", None)
        job.setdefault("retried_as", [])
        job.setdefault("containers_cgroup", None)
        job.setdefault("lingering", False)
        job["demand"].setdefault("suspendable", False)
        job["demand"].setdefault("idle", None)
        if "time_left" not in job:
            job["time_left"] = None
            limit = job["demand"]["time"]
            if limit and job["started"] and job["pid"] and job["state"] == "running":
                job["time_left"] = max(0.0, job["started"] + limit - now)


def if_too_old(refusal: Refusal, what: str, target: str | None) -> Refusal:
    """Plainer words, if the daemon did not know a verb or a field. Any other refusal stays as it is."""
    if refusal.code != "protocol" or not any(words in refusal.message for words in _NOT_KNOWN):
        return refusal
    daemon = f"gpud on {target}" if target else "this machine's gpud"
    return Refusal(f"cannot {what}: {daemon} is too old for that", "ask an admin to upgrade and restart it", "protocol")


def _unknown_option(refusal: Refusal) -> str | None:
    for name, option in _NEW_OPTIONS.items():
        if f"has the unknown field {name!r}" in refusal.message:
            return option
    return None


def send_job(send: Callable[[], Any], fields: Message) -> Any:
    """`send` sends `fields`. A daemon before 0.4.0 cannot record a commit, which is no reason to refuse the job."""
    try:
        return send()
    except Refusal as refusal:
        if "has the unknown field 'commit'" not in refusal.message:
            raise
    del fields["batch"]["commit"], fields["batch"]["dirty"]
    return send()


def if_too_old_for_demand(refusal: Refusal, target: str | None) -> Refusal:
    """As `if_too_old`, if the daemon did not know an option of a job."""
    option = _unknown_option(refusal)
    return if_too_old(refusal, f"use {option}", target) if option else refusal


def maybe_queued(away: Refusal, target: str | None) -> Refusal:
    """For a request that makes a job, and got no answer."""
    look = f"gpuctl ls --mine --on {target}" if target else "gpuctl ls --mine"
    hint = f"the job may have been queued all the same; see `{look}` before you submit it again"
    return connection.Unanswered(away.message, hint)


def accepted(standing: replies.Standing, target: str | None, on_note: OnNote) -> JobRef:
    """The id of a job that a daemon has queued. What the daemon had to say of it goes to `on_note`."""
    ref = JobRef(standing["job"], target=target)
    for text in dict.fromkeys(standing.get("warnings") or ()):
        on_note(warning(f"on {target}: {text}" if target else text))
    if standing["state"] == "cancelled":
        on_note(Note(f"job {ref} will not run: {standing['reason']}"))
    return ref
