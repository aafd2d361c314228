"""What a new record calls for beyond the change of state: effects, and upkeep of what a restart may forget.

Replaying a journal does none of this.
"""

from gpud.core import effects
from gpud.core.bookings import phases
from gpud.core.effects import Effect
from gpud.core.jobs import launch_failures, supervision
from gpud.core.scheduler import idle_reclaim, offers
from gpud.core.scheduler.turns.waiting import how_it_goes_on
from gpud.core.state import lifecycle, records
from gpud.core.state.model import Job, Now
from gpud.core.state.records import JobRecord, Record
from gpud.core.state.table import Table
from gpud.core.suspension import steps

_NO_BEARING_ON_STARTS = (
    records.Measured,
    records.Clocked,
    records.Notified,
    records.Warned,
    records.Joined,
    records.Enclosed,
    records.Tallied,
    records.Calling,
)


def before_record(table: Table, record: Record, now: Now) -> None:
    if isinstance(record, records.Unsuspended):
        idle_reclaim.note_resumed(table, table.state.jobs[record.job], now)
    if not isinstance(record, records.Ending):
        return
    # A command that is to be ended may yet exit by itself first. supervision.py then lets its own outcome stand.
    job = table.state.jobs[record.job]
    if record.outcome in ("cancelled", "timeout") and lifecycle.is_running(job) and not job.lingering:
        table.unsignalled.add(record.job)


def after_record(table: Table, record: Record, now: Now) -> list[Effect]:
    if isinstance(record, records.Noted):
        messages: list[Effect] = [effects.SendMessage(id, record.text) for id in record.tell]
        if record.kind == "in-the-way" and record.user:
            messages.append(effects.TellUser(record.user, record.text, through_jobs=False))
        return messages
    if not isinstance(record, _NO_BEARING_ON_STARTS):
        table.changes += 1
    if isinstance(record, records.Booked) and record.news:
        booking = record.booking
        told: list[Effect] = [effects.TellUser(booking.user or booking.by, record.news)] if record.tell else []
        return [*told, effects.ReadGpus()]
    if isinstance(record, records.Queued | records.Split):
        job = table.state.jobs[record.job]
        return ready_for_offer(table, job, now) if job.spec.batch else [effects.Watch(job)]
    if isinstance(record, records.SuspensionRecord):
        return _after_suspension_record(table, table.state.jobs[record.job], record)
    if isinstance(record, JobRecord):
        return _after_job_record(table, table.state.jobs[record.job], record, now)
    return []


def _after_job_record(table: Table, job: Job, record: JobRecord, now: Now) -> list[Effect]:
    match record:
        case records.Confirmed():
            return [effect for member in table.state.members(job) for effect in ready_for_offer(table, member, now)]
        case records.Due():
            return ready_for_offer(table, job, now)
        case records.Updated():
            _withdraw_offer_if_parked(table, job)
            if record.demand:
                table.offers.pop(job.id, None)
            return [effects.ReadGpus(), effects.Watch(job)]
        case records.Postponed() | records.Resumed() | records.Throttled():
            _withdraw_offer_if_parked(table, job)
            return [effects.ReadGpus()]
        case records.Started():
            table.forget(job.id)
            launch_failures.succeeded(table, job)
            # A booking may move to its GPU, or be about to preempt it.
            again: list[Effect] = [effects.ReadGpus()] if phases.not_over(table, now) else []
            return [effects.ExplainWaits(), effects.Watch(job), *again]
        case records.Lingering():
            table.exiting.discard(job.id)
            message = effects.SendMessage(job.id, supervision.news_of_lingering(job))
            return [effects.SendStanding(job), message, effects.Watch(job), effects.ExplainWaits()]
        case records.Warned():
            return [effects.SendWarning(job)]
        case records.Released():
            return [effects.WatchGpusEmpty()]
        case records.Ending():
            return [effects.SendStanding(job), effects.StopProcesses(job)]
        case records.Ended() | records.Requeued():
            table.forget(job.id)
            if not job.live:
                table.failed_launches.pop(job.id, None)
            return [
                effects.SendStanding(job),
                effects.CleanUp(job),
                effects.Watch(job),
                effects.WatchGpusEmpty(),
                effects.ExplainWaits(),
            ]
    return []


def _after_suspension_record(table: Table, job: Job, record: records.SuspensionRecord) -> list[Effect]:
    if isinstance(record, records.Calling):
        return []
    found: list[Effect] = [effects.ReadGpus(), effects.ExplainWaits()]
    if lifecycle.is_running(job):
        found.append(effects.Watch(job))  # its deadline has moved
    if isinstance(record, records.Suspending | records.Resuming):
        table.moved.pop(job.id, None)
        found.append(effects.MoveGpuState(job))
    if isinstance(record, records.Suspended):
        found.append(effects.WatchGpusEmpty())
    if news := _news_of_suspension(job, record):
        found.append(effects.SendMessage(job.id, f"job {job.marked_ref} {news}"))
    return found


def _news_of_suspension(job: Job, record: records.SuspensionRecord) -> str | None:
    """For its terminal or its log."""
    if isinstance(record, records.Suspended) and job.suspension and not record.put_off:
        news = f"is suspended: {job.suspension.reason}; {how_it_goes_on(job)}"
        if job.spec.kind in ("run", "shell") and steps.is_frozen(job):
            news += f"; Ctrl-C has no effect until then, but `gpuctl cancel {job.marked_ref}` ends it"
        return news
    if isinstance(record, records.Unsuspended | records.Resuming) and record.failure:
        if record.failure.retry_at is None:
            return f"has lost its GPU state: {record.failure.why}"
        return f"could not be suspended, and goes on: {record.failure.why}" if lifecycle.is_running(job) else None
    if isinstance(record, records.Unsuspended):
        return "goes on"
    return None


def _withdraw_offer_if_parked(table: Table, job: Job) -> None:
    if job.id not in table.state.queue:
        table.offers.pop(job.id, None)


def ready_for_offer(table: Table, job: Job, now: Now) -> list[Effect]:
    """The job has just been submitted or confirmed, or its gpuctl has come back."""
    table.absent.discard(job.id)
    offers.offer_if_it_needs_nothing(table, job, now)
    if job.id in table.offers:
        return deliver_offer(job)
    if job.spec.batch and offers.is_behind_its_like(table, job):
        return []
    return [effects.ReadGpus(), effects.ExplainWaits()]


def deliver_offer(job: Job) -> list[Effect]:
    if not job.spec.batch:
        return [effects.SendOffer(job)]
    return [] if job.provisional else [effects.Launch(job)]
