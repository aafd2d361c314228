"""The daemon's answers as the page wants them: short, and in the words of the terminal."""

import os

from gpuctl.protocol.replies import Job, Listing, Message, Shown
from gpuctl.protocol.units import printable, shorten
from gpuctl.views import job as job_view
from gpuctl.views import listing as plain
from gpuctl.views.text import command_line, gpu_use, progress, public, ref, state, time_suspended

MAX_TEXT = 300
_AS_THEY_ARE = "id user kind state reason place estimate idle gpus submitted started ended exit_code signal tasks"


def _is_from_file(job: Job) -> bool:
    """Whether its command is a line of a `submit --file`. The daemon learns such a line only when its task starts."""
    return bool(job["tasks"] or job["sweep"]) and len(job["command"]) == 2 and job["command"][0] == "--file"


def name_of(job: Job) -> str | None:
    """A task has its sweep's name, and only its command tells it from the others."""
    return None if job["sweep"] or not job["name"] else printable(job["name"])


def command_of(job: Job, most: int) -> str:
    if _is_from_file(job):
        source = "submitted" if job["command"][1] == "-" else f"in {job['command'][1]}"
        text = f"one of the lines {source}, " + ("shown once it starts" if job["sweep"] else "for each task")
    else:
        text = command_line(job["command"][:most])
    return printable(shorten(text, most))


def _picked(job: Job, keys: str) -> Message:
    fields = public(job)
    return {key: fields[key] for key in keys.split()}


def row(job: Job) -> Message:
    return {
        **_picked(job, _AS_THEY_ARE),
        "place_is_guess": job.get("place_is_guess", False),
        "ref": ref(job),
        "shown_state": state(job),
        "time_suspended": time_suspended(job),
        "mine": job["uid"] == os.geteuid(),
        "name": name_of(job),
        "command": command_of(job, MAX_TEXT),
        "wanted": job["demand"]["gpus"],
        "progress": job["tasks"] and progress(job["tasks"]),
        "use": gpu_use(job),
    }


def overview(listing: Listing) -> Message:
    jobs = {job["id"]: job for job in listing["jobs"]}
    gpus = []
    for gpu, cells in zip(listing["gpus"], plain.gpu_rows(listing), strict=True):
        holders = [row(jobs[id]) for id in gpu["jobs"] if id in jobs]
        suspended = [row(jobs[id]) for id in plain.suspended_from(gpu) if id in jobs]
        gpus.append({**gpu, "label": cells[0], "model": cells[1], "holders": holders, "suspended_jobs": suspended})
    rows = list(map(row, plain.in_order(listing["jobs"])))
    notes = plain.warnings(listing) + plain.notes(listing)
    return {"now": listing["now"], "gpus": gpus, "jobs": rows, "more": listing["more"], "notes": notes}


def whole_job(reply: Shown) -> Message:
    job = reply["job"]
    facts = {label: printable(text) for label, text in job_view.facts(job, reply["now"])}
    if _is_from_file(job):
        facts["command"] = command_of(job, MAX_TEXT)
    more = _picked(job, "events stints uuids sweep task log")
    return {**row(job), **more, "facts": list(facts.items()), "now": reply["now"]}
