"""Tables and small pieces of text that the views share."""

from __future__ import annotations

import time

from gpuctl.client.job_request import JobRef
from gpuctl.protocol.units import format_moment, format_time, printable, shorten

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Event, Gpu, Job, Listing, Message, Reservation, Tasks

_SAFE = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789@%+=:,./_-")


def table(rows: list[list[str]], width: int | None, right: tuple[int, ...] = ()) -> list[str]:
    """Line up the columns. The last is cut to fit `width`, and those in `right` are aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    lines = []
    for *cells, last in rows:
        head = ""
        for column, cell in enumerate(cells):
            head += cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            head += "  "
        if width:
            last = shorten(last, max(12, width - len(head)))
        lines.append((head + last).rstrip())
    return lines


def wrap(text: str, width: int, indent: int) -> list[str]:
    lines = [""]
    for word in text.split(" "):
        if lines[-1] and indent + len(lines[-1]) + 1 + len(word) > width:
            lines.append("")
        lines[-1] += f" {word}" if lines[-1] else word
    return [" " * indent + line for line in lines]


def command_line(words: list[str]) -> str:
    """As it would be typed. `shlex` does the same, and imports `re`."""
    return " ".join(
        word if word and _SAFE.issuperset(word) else "'" + word.replace("'", "'\\''") + "'" for word in words
    )


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def with_zone(seconds: float, now: float | None = None) -> str:
    """Such as "Thu 7 Jan 09:00 CET". With `now`, it also says how far away that is."""
    words = format_moment(seconds)
    has_offset = "+" in words or "-" in words  # as a time that comes twice does
    if not has_offset:
        words += f" {time.localtime(seconds).tm_zone}"
    if now is None:
        return words
    away = round(seconds - now)
    if away > 0:
        return f"{words} (in {format_time(away)})"
    if away < -1:  # a start of `now` is a moment old when it is shown
        return f"{words} ({format_time(-away)} ago)"
    return f"{words} (now)"


def as_json(value: object) -> str:
    import json

    return json.dumps(value, check_circular=False) + "\n"


def public(job: Job) -> Message:
    """A job as JSON shows it."""
    shown: Message = dict(job)
    shown.pop("access", None)
    shown.pop("mentions", None)
    return shown


def ref(job: Job) -> str:
    """The id as people write it: 12.3 for task 3 of sweep 12, and gpu2:12 elsewhere."""
    return str(JobRef.of(job))


def id_beside(item: Job | Gpu | Event | Reservation, id: int) -> str:
    """The id of a job on the same machine as `item`."""
    return str(JobRef(id, target=item.get("target")))


def is_on_slurm(item: Job | Listing) -> bool:
    return "nodes" in item


def title(job: Job) -> str:
    """A job's name, or else its command. A task's values come first, since that is where a grid's tasks differ."""
    what, params = job["name"] or command_line(job["command"]), job.get("params")
    return f"[{params_text(params)}] {what}" if params else what


def params_text(params: dict[str, str]) -> str:
    return " ".join(f"{name}={command_line([value])}" for name, value in params.items())


def ref_with_params(job: Job) -> str:
    params = job.get("params")
    return f"{ref(job)} {params_text(params)}" if params else ref(job)


def state(job: Job, *, with_progress: bool = True) -> str:
    """As people are shown it. In JSON, a job that is suspended is still running."""
    suspension = job.get("suspension")
    if not suspension or job["state"] != "running":
        return job["state"]
    if not with_progress or suspension["progress"] is None or suspension["step"] == "suspended":
        return suspension["step"]
    return f"{suspension['step']} {suspension['progress']:.0%}"


def step(job: Job) -> str | None:
    """How far it is on its way to RAM and back. None for a job that is not."""
    suspension = job.get("suspension")
    return suspension["step"] if suspension else None


def time_suspended(job: Job) -> float:
    """In its latest attempt."""
    if not job["started"]:
        return 0
    return sum(each["ended"] - each["begun"] for each in job.get("suspensions", ()) if each["begun"] >= job["started"])


def ran(job: Job, now: float) -> float:
    """The seconds since it last started, less those for which it was suspended."""
    if not job["started"]:
        return 0
    return max(0.0, (job["ended"] or now) - job["started"] - time_suspended(job))


def waited(job: Job, now: float) -> float:
    """Its seconds in the queue. Earlier attempts do not count, nor does the time before its --begin."""
    since = max(job["submitted"], job.get("begin") or 0)
    until = job["started"] or job["ended"] or now
    spans = [*job["stints"], *job.get("suspensions", ())]
    earlier = sum(span["ended"] - span["begun"] for span in spans if span["ended"] <= until)
    return max(0.0, until - since - earlier)


def gpu_use(job: Job) -> float | None:
    """The part of its GPUs' time that the job really used, from 0 to 1."""
    if job["gpu_seconds_used"] is None:
        return None
    return job["gpu_seconds_used"] / (job["gpu_seconds"] or 1)


def progress(tasks: Tasks) -> str:
    if tasks["total"] is None:  # Slurm lists only the live ones
        return f"{tasks['running']} running, {tasks['waiting']} waiting"
    suspended = tasks.get("suspended", 0)
    counts = {
        "failed": tasks["failed"],
        "cancelled": tasks["cancelled"],
        "running": tasks["running"] - suspended,
        "suspended": suspended,
    }
    others = [f"{number} {state}" for state, number in counts.items() if number]
    return ", ".join([f"{tasks['done']}/{tasks['total']} done", *others])
