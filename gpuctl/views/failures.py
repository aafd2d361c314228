"""The part of `show` that says why a job or the tasks of a sweep failed."""

from gpuctl.client.triage import causes
from gpuctl.client.triage.diagnosis import Diagnosis, Group
from gpuctl.protocol.replies import Job, Message
from gpuctl.protocol.units import commas, count, printable
from gpuctl.views.text import command_line, id_beside, params_text, ref, wrap

MAX_GROUPS = 10
MAX_NAMED = 12  # tasks of one group


def as_json(diagnosis: Diagnosis) -> Message:
    found = diagnosis.failures
    groups = [
        {
            "cause": group.cause.key,
            "title": group.cause.title,
            "jobs": list(map(ref, group.runs)),
            "retry": group.command,
            "advice": group.advice,
        }
        for group in diagnosis.groups
    ]
    counts = {"left": found.left, "mended": found.mended, "retrying": found.retrying}
    return {
        **counts,
        "dependants": list(map(ref, diagnosis.dependants)),
        "complete": not found.is_cut,
        "groups": groups,
    }


def render(job: Job, diagnosis: Diagnosis, width: int) -> list[str]:
    if not job["tasks"]:
        return _of_one_job(job, diagnosis)
    lines = wrap(summary(job, diagnosis), width, 0)
    for group in diagnosis.groups[:MAX_GROUPS]:
        lines += ["", f"{len(group.runs):>4}  {group.cause.title}", *wrap(_members(job, group), width, 6)]
        if alike := params_text(shared_params(group)):
            lines += wrap(f"all with {alike}" if len(group.runs) > 1 else f"with {alike}", width, 6)
        if group.advice:
            lines += wrap(group.advice, width, 6)
        if group.command:
            lines.append("      " + command_line(group.command))
    remarks = []
    if rest := diagnosis.groups[MAX_GROUPS:]:
        tasks = count(sum(len(group.runs) for group in rest), "more task")
        remarks.append(f"and {tasks}, with {count(len(rest), 'other cause')}; --json lists them")
    if diagnosis.failures.is_cut:
        remarks.append(f"these are the first {len(diagnosis.failures.runs)}; `retry --cause` looks at all")
    if diagnosis.shares_one_log and diagnosis.groups:
        remarks.append("the tasks share one log, so their errors cannot be told apart; put {task} in -o")
    remarks += _of_dependants(job, diagnosis)
    for remark in remarks:
        lines += ["", *wrap(remark, width, 0)]
    return list(map(printable, lines))


def _of_one_job(job: Job, diagnosis: Diagnosis) -> list[str]:
    lines = ["a retry of it has succeeded"] if diagnosis.failures.mended else []
    lines += [f"job {id_beside(job, id)} is retrying it" for id in diagnosis.failures.under_way]
    for group in diagnosis.groups:
        if group.cause != causes.CANCELLED and group.command:
            lines.append(f"job {ref(group.runs[0])} failed: {group.cause.title}")
            lines += [f"  {text}" for text in (group.advice, command_line(group.command)) if text]
    return list(map(printable, lines + _of_dependants(job, diagnosis)))


def _of_dependants(job: Job, diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.dependants:
        return []
    what = f"job {commas(map(ref, diagnosis.dependants))} was to follow it, and was cancelled"
    if diagnosis.groups:
        return [f"{what}; --with-dependants queues it again once every failure is being retried"]
    return [f"{what}; `gpuctl retry {ref(job)} --with-dependants` queues it again"]


def summary(job: Job, diagnosis: Diagnosis) -> str:
    found = diagnosis.failures
    never_ran = 0 if found.is_cut else found.left - len(found.runs)
    under_way = commas(id_beside(job, id) for id in found.under_way)
    parts = {
        "mended by a retry": found.mended,
        f"being retried by job {under_way}": found.retrying,
        "cancelled before their turn": never_ran,
    }
    total = count(found.left + found.mended + found.retrying, "task")
    details = ", ".join(f"{number} {what}" for what, number in parts.items() if number)
    return f"{total} did not succeed" + (f": {details}" if details else "")


def _members(job: Job, group: Group) -> str:
    names = " ".join(map(ref, group.runs[:MAX_NAMED]))
    if len(group.runs) <= MAX_NAMED:
        return names
    return f"{names} and {len(group.runs) - MAX_NAMED} more; `gpuctl history {ref(job)} --failed` lists all"


def shared_params(group: Group) -> dict[str, str]:
    """They often show the cause, as when only the largest batch size runs out of memory."""
    first, *others = [run.get("params") or {} for run in group.runs]
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
