"""What became of the jobs while no daemon ran: commands that exited, a shutdown, a reboot."""

from dataclasses import dataclass, replace

from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle
from gpud.core.state.model import Now
from gpud.core.state.records import Booted, Exited, Record
from gpud.core.state.table import Table

_REBOOT = Verdict("lost", "reboot", "the machine was restarted")


@dataclass(frozen=True)
class Receipt:
    """What the keeper of a submitted job left on disk."""

    status: int | None  # minus a signal's number; None if a shutdown ended the job
    at: float


def exits(table: Table, receipts: dict[int, Receipt]) -> list[Record]:
    """These come before anything is made of a reboot, so that a job which finished is not run again."""
    records: list[Record] = []
    for job in table.state.leased.values():
        receipt = receipts.get(job.id)
        if receipt is None or receipt.status is None or job.exited:
            continue
        if receipt.status >= 0:
            records.append(Exited(receipt.at, job.id, exit_code=receipt.status, signal=None))
        else:
            records.append(Exited(receipt.at, job.id, exit_code=None, signal=-receipt.status))
    return records


def reboot(table: Table, boot_id: str, now: Now) -> list[Record]:
    """A submitted job that was running starts again, and one that waited goes on waiting. All others end."""
    state = table.state
    if boot_id == state.boot_id:
        return []
    # The last sign of life, so that nobody is charged for the time that the machine was off.
    then = replace(now, wall=min(now.wall, state.last_at))
    records: list[Record] = []
    for job in state.jobs.values():
        if not job.live or (job.spec.batch and lifecycle.is_waiting(job)):
            continue
        if (job.exited and not job.lingering) or job.outcome not in (None, "lost"):
            records += endings.finish(table, job, endings.verdict_of_exit(job.exit_code, job.signal), then)
        else:
            records += endings.finish_as(table, job, _REBOOT, then)
    return [*records, Booted(now.wall, boot_id)]


def shutdowns(table: Table, receipts: dict[int, Receipt], now: Now) -> list[Record]:
    """A shutdown need not change the boot id, as in a container. Some of the job's processes may then be left."""
    records: list[Record] = []
    for job in table.state.leased.values():
        receipt = receipts.get(job.id)
        if receipt and receipt.status is None and not job.exited:
            records += endings.begin_ending(job, _REBOOT, replace(now, wall=receipt.at))
    return records
