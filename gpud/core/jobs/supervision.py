"""What follows from the things that a job's processes do: its keeper reports, its command exits, its caller dies."""

from dataclasses import dataclass, replace

from gpud.core.jobs import cancellation, endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Exited, Lingering, Noted, Record, Signalled, Warned, note_to_owner
from gpud.core.state.table import Table


@dataclass(frozen=True)
class KeeperReport:
    """What a keeper says of its job. It repeats itself until it has been heard."""

    exit_code: int | None = None
    signal: int | None = None
    empty: bool = False  # the keeper has no child left
    abandoned: bool = False  # its gpuctl died before the command did, or while the job was lingering
    emptied_at: float | None = None
    out_of_ram: str | None = None  # which RAM ran out, if the kernel killed one of its processes for that
    interrupted: bool = False  # its gpuctl was told to stop while the job was lingering
    has_containers: bool = False  # one of its containers runs; the daemon sees this for itself

    @property
    def exited(self) -> bool:
        return self.exit_code is not None or self.signal is not None


def keeper_reported(table: Table, job: Job, report: KeeperReport, has_others: bool, now: Now) -> list[Record]:
    """`has_others`: the job may have processes that are not below the keeper."""
    if not job.live or not (report.exited or report.abandoned):
        return []
    records: list[Record] = []
    if report.exited and not job.exited:
        records.append(Exited(now.wall, job.id, report.exit_code, report.signal))

    if report.has_containers and report.exited:
        table.unsignalled.discard(job.id)  # its work is not done
        if _lingers(job, report):
            return records if job.lingering else [*records, Lingering(now.wall, job.id)]

    verdict = _verdict_of_report(job, report)
    if verdict.outcome == "failed" and report.out_of_ram and lifecycle.is_running(job):
        verdict = replace(verdict, reason=f"{report.out_of_ram} ({verdict.reason})")
        records.append(_note_out_of_ram(job, report.out_of_ram, now))
    if report.exited and _ended_before_its_signal(table, job, verdict):
        records.append(endings.ending_record(job, verdict, job.kill_at or now.uptime, now))
    else:
        verdict = endings.verdict_so_far(job) or verdict

    if report.empty and not has_others:
        return records + endings.finish_as(table, job, verdict, _when_emptied(table, job, report, now))
    if job.spec.kind == "shell" and not (report.abandoned or report.empty):
        return records  # its background processes keep the lease
    return records + endings.begin_ending(job, verdict, now)


def _verdict_of_report(job: Job, report: KeeperReport) -> Verdict:
    if report.interrupted:
        return cancellation.on_request("its caller was interrupted")
    return _caller_gone(job) if report.abandoned else endings.verdict_of_exit(report.exit_code, report.signal)


def _note_out_of_ram(job: Job, which: str, now: Now) -> Noted:
    return Noted(now.wall, "out-of-ram", which, job.id, job.spec.user, tell=(job.id,))


def _lingers(job: Job, report: KeeperReport) -> bool:
    """Whether a job goes on for its containers, now that its command has ended.

    A command that fails may only have lost touch with them, as `docker run` does when dockerd restarts. But one that
    a signal has killed was meant to stop.
    """
    if lifecycle.phase_of(job) != "running" or report.abandoned or report.interrupted:
        return False
    if job.spec.kind == "shell":
        return report.empty  # until then, its background processes keep the lease
    return report.signal is None


def news_of_lingering(job: Job) -> str:
    """For its terminal or its log."""
    how = "Ctrl-C" if job.spec.kind == "run" else f"`gpuctl cancel {job.marked_ref}`"
    return f"job {job.marked_ref} goes on while its containers run; {how} ends them"


def containers_gone(job: Job, out_of_ram: str | None, now: Now) -> list[Record]:
    """Only the engine knows how they ended, so the command's own status stands, unless the kernel killed one."""
    if not (job.lingering and lifecycle.is_running(job)):
        return []
    if out_of_ram:
        verdict = Verdict("failed", "exit", out_of_ram)
        return [_note_out_of_ram(job, out_of_ram, now), *endings.begin_ending(job, verdict, now)]
    return endings.begin_ending(job, endings.verdict_of_exit(job.exit_code, job.signal), now)


def _ended_before_its_signal(table: Table, job: Job, own: Verdict) -> bool:
    """Whether the command's `own` verdict replaces the one that the job was given."""
    if job.id not in table.unsignalled or job.spec.kind == "shell" or job.outcome == own.outcome:
        return False
    # A job that failed just as it was cancelled stays cancelled, or --retries would run it again.
    by_gpud = job.outcome == "timeout" or job.cause == "preemption"
    return own.outcome == "done" or (own.outcome == "failed" and by_gpud)


def _when_emptied(table: Table, job: Job, report: KeeperReport, now: Now) -> Now:
    """The time for which the daemon was away is not charged to the job. But the keeper is its owner's, and may lie."""
    last_seen = max(job.open_since, job.last_seen, table.seen_running.get(job.id, 0))
    then = max(last_seen, report.emptied_at or now.wall)
    return replace(now, wall=then) if then < now.wall - 1 else now


def _caller_gone(job: Job) -> Verdict:
    client = job.spec.client
    return Verdict(
        "lost", "caller-gone", f"its gpuctl (pid {client.pid}) was killed" if client else "its keeper was killed"
    )


def command_exited(table: Table, job: Job) -> None:
    """From now on no time limit, preemption or reclaim applies to it."""
    if job.spec.kind != "shell" and not job.lingering:  # a shell's background processes keep its lease
        table.exiting.add(job.id)


def exit_status_lost(table: Table, job: Job, now: Now) -> list[Record]:
    """There is no telling how the command ended, so the job's limits apply again."""
    if not (job.lease and lifecycle.is_running(job)):
        return []
    table.exiting.discard(job.id)
    is_overdue = job.lease.deadline is not None and job.lease.deadline <= now.uptime
    return endings.time_up(table, job, now) if is_overdue else []


def waiter_gone(table: Table, job: Job, now: Now) -> list[Record]:
    return endings.finish(table, job, Verdict("cancelled", "caller-gone", "its caller went away while it waited"), now)


def holders_gone(table: Table, job: Job, now: Now) -> list[Record]:
    if not job.spec.is_contained:
        holder = "script" if job.spec.kind == "request" else "process"
        return endings.finish(table, job, Verdict("done", "exit", f"its {holder} ended"), now)
    has_finished = job.exited and not job.lingering
    verdict = endings.verdict_of_exit(job.exit_code, job.signal) if has_finished else _caller_gone(job)
    return endings.begin_ending(job, verdict, now)


def processes_gone(table: Table, job: Job, now: Now) -> list[Record]:
    """None of an ending job's processes is left."""
    return endings.finish(table, job, _caller_gone(job), now) if job.live else []


def warning_due(table: Table, job: Job, now: Now) -> list[Record]:
    """It is time for the job's --signal."""
    if lifecycle.phase_of(job) == "running" and job.id not in table.exiting:
        return [Warned(now.wall, job.id)]
    return []


def signal_handled(job: Job, now: Now) -> list[Record]:
    return [] if job.signalled else [Signalled(now.wall, job.id)]


def must_wait_for_disk(table: Table, job: Job) -> bool:
    """A preempted trainer saves and exits with 0. A daemon that had lost the preemption would call that done."""
    return table.unwritable is not None and job.cause == "preemption" and not job.signalled


def may_wait_for_gpu_state(job: Job, now: Now) -> bool:
    """Whether an ending job's whole grace period would still be left. `endings.begin_ending` allows for a move."""
    assert job.lease
    return not (job.exited or job.signalled) and now.uptime + job.lease.grace < (job.kill_at or 0)


def restart_grace(job: Job, now: Now) -> list[Record]:
    """For an ending job whose signal had to wait for the disk, or for its GPU state."""
    verdict = endings.verdict_so_far(job)
    assert job.lease
    assert verdict
    return [endings.ending_record(job, verdict, now.uptime + job.lease.grace, now)]


def will_not_die(table: Table, job: Job, processes: str, now: Now) -> list[Record]:
    """These processes have outlasted SIGKILL. The job's owner is told once."""
    text = f"{processes} will not die: it waits in the kernel, as on a hung mount or driver, which an admin must mend"
    is_news = job.id not in table.undying
    table.undying[job.id] = text
    return [note_to_owner(job, "undying", text, now)] if is_news else []
