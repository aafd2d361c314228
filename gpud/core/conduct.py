"""Running jobs that waste a lease, or overrun a share. Each is warned before it is ended.

The clocks here start again with the daemon, which can only give a job more time.
"""

from gpuctl.units import MIB, format_size, format_time
from gpud.core import endings
from gpud.core.admission import suits
from gpud.core.conditions import memory_by_job
from gpud.core.model import Job, Now
from gpud.core.plan import Plan
from gpud.core.records import Noted, Record
from gpud.core.table import Table, Watch

IDLE_USE = 1  # percent; a display or a monitor causes this much
OVERRUN_SLACK = 256 * MIB
OVERRUN_PATIENCE = 10.0  # from the warning


def _note(job: Job, kind: str, text: str, now: Now) -> list[Record]:
    return [Noted(now.wall, kind, text, job.id, job.spec.user, tuple(job.indices), tell=(job.id,))]


def review(table: Table, now: Now) -> list[Record]:
    """After each reading."""
    records: list[Record] = []
    waiters: list[Job] | None = None
    for job in table.state.running.values():
        if job.state != "running" or not job.holds:
            continue
        watch = table.watches.setdefault(job.id, Watch(active=now.uptime))
        uses = [sample.utilization if (sample := table.samples.get(hold.uuid)) else None for hold in job.holds]
        if any(use is None or use > IDLE_USE for use in uses):
            watch.active, watch.told_idle, watch.reclaim_at = now.uptime, False, None
        if ends := _overrun(table, job, watch, now):
            records += ends
        elif now.uptime - watch.active >= table.policy.idle.warn:
            if waiters is None:
                waiters = _waiters(table, now)
            records += _idle(table, job, watch, waiters, now)
    return records


def _waiters(table: Table, now: Now) -> list[Job]:
    """Those that lack nothing but GPUs."""
    if table.policy.idle.reclaim is None or table.paused:
        return []
    plan = Plan(table, now)
    return [job for job in plan.line if plan.could_start(job) and not plan.pool.fits(job.spec.demand)]


def _idle(table: Table, job: Job, watch: Watch, waiters: list[Job], now: Now) -> list[Record]:
    idle, countdown = format_time(now.uptime - watch.active), table.policy.idle.reclaim
    gpus = [table.state.gpus[hold.uuid] for hold in job.holds]
    wanting = (other for other in waiters if other.spec.demand.gpus and job.id not in other.spec.inside)
    waiter = next((other for other in wanting if any(suits(gpu, other.spec.demand) for gpu in gpus)), None)
    told, watch.told_idle = watch.told_idle, True
    if countdown is None or waiter is None or now.wall < (job.keep_until or 0):
        watch.reclaim_at = None
        text = f"job {job.ref} has not used its GPUs for {idle}; `gpuctl cancel {job.ref}` gives them back"
        return [] if told else _note(job, "idle", text, now)
    if watch.reclaim_at is None:
        watch.reclaim_at = now.uptime + countdown
        text = f"job {job.ref} has not used its GPUs for {idle}, and {waiter.label} waits; it is ended in "
        return _note(
            job,
            "idle",
            f"{text}{format_time(countdown)} unless it does, or you run `gpuctl update {job.ref} --keep 1h`",
            now,
        )
    if now.uptime < watch.reclaim_at:
        return []
    return endings.cancel(table, job, f"it left its GPUs idle for {idle} while {waiter.label} waited", now)


def _overrun(table: Table, job: Job, watch: Watch, now: Now) -> list[Record]:
    promised = job.spec.demand.gpu_mem if job.spec.demand.share else None
    for hold in job.holds if promised else ():
        measured = memory_by_job(table, hold.uuid)
        if not promised or (used := measured.get(job.id, 0)) <= promised + OVERRUN_SLACK:
            continue
        facts = f"uses {format_size(used)} of GPU {hold.index}, and its share is {format_size(promised)}"
        if watch.overran is None:
            watch.overran = now.uptime
            return _note(job, "overrun", f"job {job.ref} {facts}; it is ended if a neighbour runs short", now)
        owed = {
            other.label: (other.spec.demand.gpu_mem or 0) - measured.get(other.id, 0)
            for other in table.state.holders(hold.uuid)
        }
        owed = {label: amount for label, amount in owed.items() if amount > 0}
        free = (table.state.gpus[hold.uuid].memory_total or 0) - (table.samples[hold.uuid].memory_used or 0)
        if owed and sum(owed.values()) > free and now.uptime >= watch.overran + OVERRUN_PATIENCE:
            return endings.cancel(table, job, f"it {facts}, which leaves {next(iter(owed))} short", now)
        return []
    watch.overran = None
    return []
