"""What clients get to know of suspending. docs/json.md lists the fields."""

from gpuctl.protocol import replies
from gpud.core.scheduler.turns.waiting import why_suspended
from gpud.core.state import lifecycle
from gpud.core.state.apply_suspension import open_gap
from gpud.core.state.model import Job
from gpud.core.state.table import Table
from gpud.core.suspension import budget, eligibility
from gpud.host.process import procfs


def add_to_job(view: replies.Job, table: Table, job: Job) -> None:
    suspension, gaps = job.suspension, job.suspensions
    view["suspended"] = suspension.since if suspension else None
    view["suspension"] = view["cannot_suspend"] = None
    if suspension:
        view["suspension"] = {
            "step": suspension.step,
            "cause": suspension.cause,
            "gpu": suspension.gpu.index,
            "memory": suspension.memory,
            "progress": table.moved.get(job.id, 0.0) if lifecycle.is_moving(job) else None,
            "wanted": suspension.wanted is not None,
        }
        if lifecycle.is_suspended(job):
            gaps += (open_gap(job, suspension, procfs.now().wall),)
        if lifecycle.is_running(job):
            why = why_suspended(table, job, procfs.now())
            view["reason"], view["reason_code"], view["blocked_by"] = why.text, why.code, list(why.blocked_by)
    elif lifecycle.is_running(job) and eligibility.has_consent(table.policy, job.spec):
        view["cannot_suspend"] = budget.Budget(table).why_not(job, procfs.now())
    view["suspensions"] = [{"begun": gap.begun, "ended": gap.ended, "gpus": list(gap.gpus)} for gap in gaps]


def suspended_on(table: Table, uuid: str) -> list[int]:
    jobs = filter(lifecycle.is_suspended, table.state.suspended.values())
    return [job.id for job in jobs if job.suspension and job.suspension.gpu.uuid == uuid]


def problem(table: Table, no_fence: str | None) -> str | None:
    """Why gpud suspends nothing by itself."""
    obstacle = eligibility.of_site(table)
    if obstacle is None and no_fence:
        return f"there is no fence: {no_fence}"
    obstacle = obstacle or eligibility.of_machine(table)
    return obstacle.why if obstacle else None


def rules(table: Table, no_fence: str | None) -> replies.SuspendRules:
    settings = table.policy.suspend
    return {
        "jobs": settings.jobs,
        "ram": settings.ram,
        "ram_used": budget.used(table),
        "slice": settings.slice,
        "max_wait": settings.max_wait,
        "driver": table.driver,
        "problem": problem(table, no_fence),
    }
