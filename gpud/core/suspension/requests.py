"""`gpuctl suspend` and `gpuctl resume`, and the result of `gpud check --suspend`."""

from gpuctl.protocol.wire import Refusal
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Proved, Record, Wanted
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget


def _require_running(table: Table, job: Job, verb: str) -> None:
    what, show = f"cannot {verb} job {job.marked_ref}", f"see `gpuctl show {job.marked_ref}`"
    if job.sweep:
        tasks = filter(lifecycle.is_running, table.state.members(job))
        fitting = [task.marked_ref for task in tasks if bool(task.suspension) == (verb == "resume")]
        example = fitting[0] if fitting else f"{job.marked_id}.0"
        raise Refusal(f"{what}: it is a sweep", f"name one of its tasks, as in {example}")
    if lifecycle.is_waiting(job):
        option = "--hold" if verb == "suspend" else "--unhold"
        raise Refusal(
            f"{what}: it has not started", f"for a waiting job, use `gpuctl update {job.marked_ref} {option}`"
        )
    if not lifecycle.is_running(job):
        raise Refusal(f"{what}: it {'is ending' if job.live else 'has ended'}", show)


def suspend(table: Table, job: Job, user: str, by_admin: bool, now: Now) -> list[Record]:
    """`by_admin`: the caller is not the job's owner. The job then stays suspended until an admin resumes it."""
    _require_running(table, job, "suspend")
    what = f"cannot suspend job {job.marked_ref}"
    if job.suspension and job.suspension.step != "resuming":
        if job.suspension.cause == "request" and job.suspension.wanted is None:
            return []
        raise Refusal(
            f"{what}: it is {job.suspension.step} already, and will go on by itself", "try again once it runs"
        )
    if obstacle := eligibility.of_job(table, job):
        raise Refusal(f"{what}: {obstacle.why}", obstacle.hint)
    if lack := Budget(table).lack(eligibility.memory_of(table, job)):
        raise Refusal(
            f"{what}: {lack}", "try again when others have resumed, or ask an admin about `ram` under [suspend]"
        )
    return [steps.begin(table, job, "request", f"{user} asked for that", now, by_admin=by_admin)]


def resume(table: Table, job: Job, user: str, is_admin: bool, now: Now) -> list[Record]:
    """For a job that runs, it is a sign of life: a notebook asks before each cell."""
    _require_running(table, job, "resume")
    suspension = job.suspension
    if suspension is None:
        table.idleness.pop(job.id, None)
        return []
    if suspension.by_admin and not is_admin:
        raise Refusal(f"cannot resume job {job.marked_ref}: an admin has suspended it", "ask an admin", "denied")
    if suspension.wanted is not None and not suspension.retry_at:
        return []
    return [Wanted(now.wall, job.id, now.uptime, user)]


def prove(
    table: Table, driver: str, passed: tuple[str, ...], failed: tuple[str, ...], user: str, now: Now
) -> list[Record]:
    """A model is proved by one GPU that passes, unless another fails. One that was not tried stays as it was."""
    gpus = table.state.gpus
    if not (passed or failed):
        return []
    if driver != table.driver or not gpus.keys() >= {*passed, *failed}:
        raise Refusal(
            "cannot take that result: the driver or the GPUs have changed", "run `gpud check --suspend` again"
        )
    models = {*table.state.proofs.get(driver, ()), *(gpus[uuid].name for uuid in passed)}
    models -= {gpus[uuid].name for uuid in failed}
    return [Proved(now.wall, driver, tuple(sorted(models)), user)]
