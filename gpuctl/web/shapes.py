"""The daemon's answers as the page wants them: short, and in the words of the terminal."""

from gpuctl.client.job_request import JobRef, start_times
from gpuctl.client.notes import Note
from gpuctl.protocol.replies import Gpu, Job, Listing, Message, Shown
from gpuctl.protocol.units import printable, shorten
from gpuctl.views import job as job_view
from gpuctl.views import listing as plain
from gpuctl.views.text import command_line, gpu_use, id_beside, progress, public, ref, state, step, time_suspended

MAX_TEXT = 300
SOON = 86400  # seconds. A GPU's card names a booking that is so near
_AS_THEY_ARE = "id user kind state reason place estimate idle gpus submitted started ended exit_code signal tasks task"


def is_from_file(job: Job) -> bool:
    """Whether its command is a line of a `submit --file`. The daemon learns such a line only when its task starts."""
    return bool(job["tasks"] or job["sweep"]) and len(job["command"]) == 2 and job["command"][0] == "--file"


def is_own(job: Job) -> bool:
    """Only its owner is told how to reach a job. A uid would not do, since it may differ on another host."""
    return job["access"] is not None


def is_yet_to_be_made(job: Job) -> bool:
    """A task becomes a job of its own only when it is nearly its turn."""
    return job["id"] == job["sweep"]


def name_of(job: Job) -> str | None:
    """A task has its sweep's name, and only its command tells it from the others."""
    return None if job["sweep"] or not job["name"] else printable(job["name"])


def command_of(job: Job, most: int) -> str:
    if is_from_file(job):
        source = "submitted" if job["command"][1] == "-" else f"in {job['command'][1]}"
        text = f"one of the lines {source}, " + ("shown once it starts" if job["sweep"] else "for each task")
    else:
        text = command_line(job["command"][:most])
    return printable(shorten(text, most))


def _picked(job: Job, keys: str) -> Message:
    fields = public(job)
    return {key: fields[key] for key in keys.split()}


def _actions(job: Job) -> list[str]:
    """What its owner can do with it now, so that the page offers nothing that is sure to be refused."""
    if not is_own(job) or job["state"] == "ending":
        return []
    if job["ended"]:
        return ["retry"] if job["kind"] == "submit" else []
    if is_yet_to_be_made(job):
        return ["cancel"]
    found = ["move"] if job["place"] and not job["sweep"] else []
    if job["state"] == "held" or (job["tasks"] and job.get("reason_code") == "held"):
        found.append("unhold")
    elif job["state"] == "queued" or (job["tasks"] and job["tasks"]["waiting"]):
        found.append("hold")
    elif suspension := job.get("suspension"):
        found += ["resume"] if step(job) == "suspended" and not suspension["wanted"] else []
    elif len(job["gpus"]) == 1 and not (job["tasks"] or job["demand"]["share"] or job.get("lingering")):
        found.append("suspend")
    return [*found, "cancel"]


def row(job: Job) -> Message:
    return {
        **_picked(job, _AS_THEY_ARE),
        "place_is_guess": job.get("place_is_guess", False),
        "ref": ref(job),
        "target": job.get("target"),
        "shown_state": state(job),
        "lingering": bool(job.get("lingering") and job["state"] == "running"),
        "time_suspended": time_suspended(job),
        "time_left": job.get("time_left"),
        "mine": is_own(job),
        "actions": _actions(job),
        "name": name_of(job),
        "command": command_of(job, MAX_TEXT),
        "params": {name: printable(shorten(value, MAX_TEXT)) for name, value in (job.get("params") or {}).items()},
        "wanted": job["demand"]["gpus"],
        "progress": job["tasks"] and progress(job["tasks"]),
        "use": gpu_use(job),
        "retry_of": job_view.retry_of(job),
        "retried_as": [id_beside(job, id) for id in job.get("retried_as", ())],
    }


def _next_booking(gpu: Gpu, listing: Listing) -> Message | None:
    upcoming = [
        each for each in listing["reservations"] if each["state"] == "upcoming" and gpu["index"] in each["gpus"]
    ]
    first = min(upcoming, key=lambda booking: booking["begins"], default=None)
    if first is None or first["begins"] > listing["now"] + SOON:
        return None
    return {"user": first["user"], "begins": first["begins"]}


def overview(listing: Listing) -> Message:
    jobs = {job["id"]: job for job in listing["jobs"]}
    gpus = []
    for gpu, cells in zip(listing["gpus"], plain.gpu_rows(listing), strict=True):
        holders = [row(jobs[id]) for id in gpu["jobs"] if id in jobs]
        suspended = [row(jobs[id]) for id in plain.suspended_from(gpu) if id in jobs]
        card = {"label": cells[0], "model": cells[1], "holders": holders, "suspended_jobs": suspended}
        gpus.append({**gpu, **card, "next_booking": _next_booking(gpu, listing)})
    rows = list(map(row, plain.in_order(listing["jobs"])))
    notes = plain.warnings(listing) + plain.notes(listing)
    return {"now": listing["now"], "gpus": gpus, "jobs": rows, "more": listing["more"], "notes": notes}


def whole_job(reply: Shown, line: str | None) -> Message:
    """`line` is the command of a task from a file, where the daemon does not know it yet."""
    job, shown = reply["job"], row(reply["job"])
    facts = {label: printable(text) for label, text in job_view.facts(job, reply["now"])}
    if is_from_file(job):
        facts["command"] = shown["command"] = line or shown["command"]
    return {
        **shown,
        **_picked(job, "events stints uuids log"),
        "sweep": job["sweep"] and id_beside(job, job["sweep"]),
        "reason": facts.get("reason"),
        "start": "; ".join(start_times(job)),
        "facts": list(facts.items()),
        "now": reply["now"],
    }


def doubted(notes: list[Note]) -> Message:
    """The answer for a form that is not queued until the user has seen these."""
    doubts = {printable(note.text.removeprefix("warning: ")): printable(note.hint) for note in notes}
    return {"doubts": [{"message": text, "hint": hint} for text, hint in doubts.items()]}


def queued(refs: list[JobRef], notes: list[Note]) -> Message:
    """The answer for new jobs: their ids, and the lines to show with them."""
    lines = []
    for note in notes:
        lines.append(printable(note.text))
        if note.hint:
            lines.append(printable(f"hint: {note.hint}"))
    return {"jobs": list(map(str, refs)), "said": list(dict.fromkeys(lines))}
