"""What every place that runs jobs can be asked. The command line, the Python API and the page all go through this.

    Backend
      DaemonBackend     daemons.py                 speaks gpud's protocol
        LocalBackend    daemons.py                 this machine's daemon
        SshBackend      remote/ssh/backend.py      another host's daemon
      SlurmBackend      remote/slurm/backend.py    a Slurm cluster, whose answers are put in the daemon's shapes
      PoolBackend       remote/pool.py             several hosts

remote/backends.py finds the one that a name stands for. Any of them may be used from several threads at once.
docs/protocol.md says what the arguments mean.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuctl.client.job_request import JobRef, JobRequest
    from gpuctl.client.notes import OnNote
    from gpuctl.protocol import replies
    from gpuctl.protocol.wire import Refusal


class Backend:
    """A backend overrides what it can do. The rest is refused, in the words of its `unsupported`."""

    target: str | None = None  # its name in --on and in ids. None for this machine

    def unsupported(self, verb: str) -> Refusal:
        raise NotImplementedError

    def members(self) -> Sequence[Backend]:
        """The hosts of a pool. Any other backend is its own only member."""
        return [self]

    def is_gone_for_good(self) -> bool:
        """Whether there is no point in waiting for it to answer again."""
        return False

    def submit(self, request: JobRequest, on_note: OnNote) -> list[JobRef]:
        """Queue a job. Only a sweep that is spread over several hosts has more than one id."""
        raise self.unsupported("submit")

    def dry_run(self, request: JobRequest, on_note: OnNote) -> str:
        """What `submit` would do, as text."""
        raise self.unsupported("submit")

    def retry(
        self, ref: JobRef, after: Sequence[JobRef] | None, on_note: OnNote, changes: replies.Message | None = None
    ) -> JobRef:
        """Queue an ended job again. With `after` as None, that is refused if it was cancelled for want of another.

        `changes` are more fields of the request, which client/triage/retrying.py makes.
        """
        raise self.unsupported("retry")

    def payload(self, ref: JobRef) -> replies.Payload:
        raise self.unsupported("payload")

    def tasks(self, sweep: int, *, after: int, unsuccessful: bool) -> replies.TaskPage:
        raise self.unsupported("history")

    def failures(self, ref: JobRef, *, after: int | None = None, limit: int | None = None) -> replies.Failures:
        raise self.unsupported("history")

    def newest(self) -> int | None:
        """The id of the caller's newest job."""
        raise self.unsupported("last")

    def cancel(self, ref: JobRef, *, force: bool = False) -> replies.Cancelled:
        raise self.unsupported("cancel")

    def cancel_mine(
        self, ids: list[int], *, queued: bool, force: bool, of_anyone: bool = False
    ) -> replies.CancelledMine:
        raise self.unsupported("cancel")

    def update(self, ref: JobRef, change: Change) -> None:
        raise self.unsupported("update")

    def suspend(self, ref: JobRef) -> replies.Moved:
        """Begin to move the job's GPU state to RAM. It returns at once."""
        raise self.unsupported("suspend")

    def resume(self, ref: JobRef) -> replies.Moved:
        """Put a suspended job in line for its GPU. It returns at once."""
        raise self.unsupported("resume")

    def drain(self, gpus: list[str], *, every: bool, off: bool, reason: str) -> replies.Drained:
        raise self.unsupported("drain")

    def plan_maintenance(self, gpus: list[str], terms: Terms, *, every: bool) -> replies.Drained:
        """A `drain` between the times of `terms`."""
        raise self.unsupported("drain")

    def reserve(self, terms: Terms, user: str | None) -> replies.Reserved:
        """`terms` has a start, and an end or a length."""
        raise self.unsupported("reserve")

    def update_reservation(self, number: int, terms: Terms) -> replies.Reserved:
        raise self.unsupported("reserve")

    def cancel_reservation(self, number: int) -> replies.Reserved:
        raise self.unsupported("reserve")

    def reservations(self, number: int | None = None) -> replies.Calendar:
        """Those that are not over, or else the one of that number."""
        raise self.unsupported("reserve")

    def past_reservations(self) -> replies.Calendar:
        """Those that took place, and ended within the last week."""
        raise self.unsupported("reserve")

    def limits(self, user: str | None) -> replies.Limits:
        raise self.unsupported("limits")

    def show(self, ref: JobRef, *, events: bool = True, wait: float = 0) -> replies.Shown:
        """With `wait`, the answer may be held back for up to that many seconds, unless the job ends."""
        raise self.unsupported("show")

    def job(self, ref: JobRef, *, wait: float = 0) -> replies.Job:
        return self.show(ref, events=False, wait=wait)["job"]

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
        """The GPUs, the running jobs, and one page of the waiting ones.

        The page begins after the id `after`. With `skip`, it is in the order of the queue, leaves out that many, and
        has a sweep in place of its tasks. With `begun`, a waiting job that has run before is listed as if it ran.
        With `fresh`, the daemon first reads the GPUs anew. `listing` puts the pages together.
        """
        raise self.unsupported("ls")

    def listing(self, *, mine: bool = False, user: str | None = None, limit: int | None = None) -> replies.Listing:
        """The GPUs, the running jobs, and the first `limit` in the queue, or all of it."""
        if limit is not None:
            return self.ls(mine=mine, user=user, limit=limit, skip=0)
        listing = self.ls(mine=mine, user=user)
        jobs = {job["id"]: job for job in listing["jobs"]}
        while listing["more"]:
            page = self.ls(mine=mine, user=user, after=listing["after"])
            jobs.update((job["id"], job) for job in page["jobs"])
            listing["more"], listing["after"] = page["more"], page["after"]
        listing["jobs"] = list(jobs.values())
        return listing

    def history(
        self,
        *,
        user: str | None = None,
        since: float | None = None,
        tasks: bool = False,
        before: int | None = None,
        limit: int | None = None,
    ) -> replies.HistoryPage:
        raise self.unsupported("history")

    def events(
        self, *, user: str | None, since: float | None, tail: int | None = None, after: int = 0, wait: bool = False
    ) -> replies.EventPage:
        raise self.unsupported("events")

    def trends(self, *, since: float, until: float | None = None, points: int) -> replies.Trends:
        raise self.unsupported("trends")

    def unleased(self, *, user: str | None, since: float, after: str | None = None) -> replies.UnleasedPage | None:
        """One page of the use of GPUs with no lease. None if this backend does not measure that."""
        return None

    def stats(self) -> replies.Stats:
        raise self.unsupported("stats")

    def read_log(self, path: bytes, inode: int | None, at: int, tail: int | None) -> replies.LogBlock | None:
        """The next block of a log, as `logfile.read` gives it. None if there is no such file."""
        raise self.unsupported("logs")


class Change:
    """What `update` is to change. None leaves a thing as it is."""

    def __init__(
        self,
        *,
        time: float | None = None,
        held: bool | None = None,
        priority: int | None = None,
        keep: float | None = None,
        among_own: bool = False,
        work: replies.Message | None = None,
    ) -> None:
        self.time = time
        self.held = held
        self.priority = priority
        self.keep = keep
        self.among_own = among_own  # even an admin's priority then counts only among the owner's jobs
        self.work = work or {}  # the fields `demand`, `changes`, `limit` and `name`, as far as they are given


class Terms:
    """When a booking is, and of what. None leaves a thing as it is, or to its default."""

    def __init__(self) -> None:
        self.begins: float | None = None
        self.ends: float | None = None
        self.time: float | None = None  # its length, in place of `ends`
        self.gpus: int | None = None
        self.gpu_ids: list[str] | None = None
        self.types: list[str] | None = None
        self.reason: str | None = None

    def fields(self) -> replies.Message:
        return {name: value for name, value in vars(self).items() if value is not None}
