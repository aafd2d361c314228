"""`ls`: can I run, and who is in my way?"""

from __future__ import annotations

from gpuctl.client.job_request import start_times
from gpuctl.protocol.units import GIB, commas, count, format_size, format_time, printable, shorten
from gpuctl.views.text import id_beside, progress, ran, ref, state, table, title, waited, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Gpu, GpuProcess, Job, Listing, Reservation

GPU_COLUMNS = ["GPU", "MODEL", "MEMORY", "USE", "STATE", "WHO"]
MAX_PROCESSES = 3  # that are named for one GPU
_NOISE = ("NVIDIA", "GeForce", "Tesla", "Generation", "HBM3", "HBM3e", "(simulated)")


def free(gpus: list[Gpu]) -> str:
    """Scripts use these with no lease, which would keep a suspended job from its GPU."""
    unclaimed = [gpu for gpu in gpus if gpu["state"] == "free" and not gpu.get("suspended")]
    return commas(gpu["index"] for gpu in unclaimed if gpu["slice"] is None)


def render(listing: Listing, width: int) -> str:
    rows = [GPU_COLUMNS, *gpu_rows(listing)]
    top = with_overflow(rows, width, right=(2, 3)) if listing["gpus"] else []
    remarks = warnings(listing) + notes(listing)
    return page(top, listing["jobs"], listing["more"], listing["reservations"], listing["now"], remarks, width)


def page(
    top: list[str], jobs: list[Job], more: int, bookings: list[Reservation], now: float, remarks: list[str], width: int
) -> str:
    """The table of GPUs in `top`, then the jobs, the bookings and the remarks. `more` jobs wait, and are not listed."""
    middle, calendar = [], []
    if jobs := in_order(jobs):
        middle = job_table(jobs, now, width)
        if more:
            middle.append(f"and {more} more waiting; --all lists them")
    if bookings:
        from gpuctl.views import bookings as bookings_view  # most listings have none

        calendar = bookings_view.calendar(bookings, width)
    bottom = [line for remark in remarks for line in wrap(printable(remark), width, 0)]
    return "\n\n".join("\n".join(lines) for lines in (top, middle, calendar, bottom) if lines) + "\n"


def idle_text(job: Job) -> str:
    return f"idle {format_time(int(job['idle']))}" if job["idle"] else ""


def gpu_rows(listing: Listing) -> list[list[str]]:
    holders = {job["id"]: f"{ref(job)}, {idle_text(job)}" if job["idle"] else ref(job) for job in listing["jobs"]}
    suspended = {job["id"]: f"{job['user']} #{ref(job)}" for job in listing["jobs"] if job.get("suspension")}
    return [_gpu_row(gpu, _who(gpu, holders, suspended)) for gpu in listing["gpus"]]


def suspended_from(gpu: Gpu) -> list[int]:
    """The jobs that wait to go on with this GPU. One whose memory is moving holds it instead."""
    return [id for id in gpu.get("suspended", ()) if id not in gpu["jobs"]]


def warnings(listing: Listing) -> list[str]:
    return [f"warning: {text}" for text in listing["warnings"] + listing["lapses"]]


def notes(listing: Listing) -> list[str]:
    if not listing["gpus"]:
        return []
    simulated = ["these GPUs are simulated"] if any(gpu["simulated"] for gpu in listing["gpus"]) else []
    return [f"note: {text}" for text in simulated + listing["notes"] + _why_not_suspending(listing)]


def _why_not_suspending(listing: Listing) -> list[str]:
    """Only where someone counts on it."""
    rules = listing.get("suspend")
    if not rules or not rules["problem"]:
        return []
    if rules["jobs"] == "all" or any(job["demand"].get("suspendable") for job in listing["jobs"]):
        return [f"gpud suspends nothing by itself here: {rules['problem']}"]
    return []


def by_hosts(remarks: dict[str, list[str]]) -> list[str]:
    """From each host's remarks, one line for each remark, with the hosts that make it."""
    hosts: dict[str, list[str]] = {}
    for name, own in remarks.items():
        for remark in own:
            hosts.setdefault(remark, []).append(name)
    return [f"{remark} ({', '.join(names)})" for remark, names in hosts.items()]


def in_order(jobs: list[Job]) -> list[Job]:
    """Those that run, then those that wait in their likely order, then the rest.

    A sweep stands for its tasks, except for those that are suspended, and have a reason of their own, and those of a
    grid that run, and have values of their own.
    """
    jobs = [job for job in jobs if not job["sweep"] or job.get("suspension") or (job.get("params") and job["started"])]
    foreseen = [(start, job["place"]) for job in jobs if job["place"] and (start := _likely_start(job)) is not None]
    return sorted(
        jobs, key=lambda job: (*_rank(job, foreseen), job.get("target", ""), job["sweep"] or job["id"], job["id"])
    )


def _likely_start(job: Job) -> float | None:
    if job.get("reason_code") == "starting":
        return 0
    return min(filter(None, (job.get("guess"), job["estimate"])), default=None)


def _rank(job: Job, foreseen: list[tuple[float, int]]) -> tuple[int, int, float]:
    """`foreseen` has the start and the place of those jobs in line whose start is known."""
    if job["started"]:
        return 0, 0, 0
    if job["place"]:
        return 1, job["place"], 0
    start = _likely_start(job)
    if start is None:
        return 2, 0, 0
    # A job that waits for --begin or --after has no place. It follows the last job that starts before it.
    places_before = [place for other_start, place in foreseen if other_start <= start]
    return 1, max(places_before, default=0), start


def with_overflow(rows: list[list[str]], width: int, right: tuple[int, ...]) -> list[str]:
    """A table whose last column is never cut: a cell that does not fit moves to the lines below its row."""
    lines = []
    for line, row in zip(table(rows, None, right), rows, strict=True):
        if len(line) <= width:
            lines.append(line)
        else:
            last = printable(row[-1])
            lines += [line[: len(line) - len(last)].rstrip(), *wrap(last, width, 5)]
    return lines


def gpu_label(gpu: Gpu) -> str:
    return str(gpu["index"]) if gpu["slice"] is None else f"{gpu['index']}:{gpu['slice']}"


def _gpu_row(gpu: Gpu, who: str) -> list[str]:
    words = [word for word in gpu["name"].split() if word not in _NOISE]
    used = "?" if gpu["memory_used"] is None else f"{gpu['memory_used'] / GIB:.1f}"
    return [
        gpu_label(gpu),
        shorten(" ".join(words if gpu["slice"] is None else words[-2:]) or "GPU", 16),
        "?" if gpu["memory_total"] is None else f"{used}/{gpu['memory_total'] / GIB:.1f}G",
        "?" if gpu["utilization"] is None else f"{gpu['utilization']}%",
        gpu["state"],
        who,
    ]


def _who(gpu: Gpu, holders: dict[int, str], suspended: dict[int, str]) -> str:
    parts = []
    for user, job in zip(gpu["users"], gpu["jobs"], strict=True):
        parts.append(f"{user} #{holders.get(job) or id_beside(gpu, job)}")
    others = [each for each in gpu["processes"] if each["kind"] == "compute" and each["job"] not in gpu["jobs"]]
    if gpu["state"] in ("busy", "leased", "shared"):
        for process in others[:MAX_PROCESSES]:
            parts.append(f"also {_process(gpu, process)}" if parts else _process(gpu, process))
        if len(others) > MAX_PROCESSES:
            parts.append(f"{len(others) - MAX_PROCESSES} more")
    if gpu["reason"] and not (gpu["state"] == "busy" and others):
        parts.append(gpu["reason"])
    if names := [suspended.get(id) or f"#{id_beside(gpu, id)}" for id in suspended_from(gpu)]:
        parts.append(f"suspended: {', '.join(names)}")
    return "; ".join(parts)


def _process(gpu: Gpu, process: GpuProcess) -> str:
    program = " by ".join(filter(None, (process["name"], process["user"])))
    container = process["container"] and f"container {process['container']}"
    memory = None if process["memory"] is None else format_size(process["memory"])
    lease = f"job {id_beside(gpu, process['job'])}" if process["job"] else "no lease"
    return ", ".join(filter(None, (program, f"pid {process['pid']}", container, memory, lease)))


def _gpus_of(job: Job) -> str:
    if job.get("nodes"):
        return shorten(f"{job['demand']['gpus']} on {job['nodes']}", 20)
    if job["started"] is None:
        return f"need {job['demand']['gpus']}"
    return commas(job["gpus"]) or "-"


def _job_row(job: Job, now: float, width: int, with_left: bool, with_progress: bool) -> list[str]:
    what = f"[{progress(job['tasks'])}] {title(job)}" if job["tasks"] else title(job)
    age = ran(job, now) if job["started"] else waited(job, now)
    shown_state = state(job, with_progress=with_progress)
    row = [ref(job), shorten(job["user"], 12), shown_state, _gpus_of(job), format_time(int(age))]
    if with_left:
        left = job.get("time_left")
        row.append("-" if left is None else format_time(int(left)))
    return [*row, what[: 2 * width]]


def _place(job: Job) -> str:
    words = "next" if job["place"] == 1 else f"place {job['place']}"
    return f"{words} (a guess)" if job.get("place_is_guess") else words


def _waits_as(job: Job, above: Job) -> bool:
    """Whether both are in line for the same reason, as most of a long queue is."""
    are_in_line = all(each["place"] and not each["started"] for each in (job, above))
    return are_in_line and job["reason"] == above["reason"]


def _remark(job: Job, above: Job | None, brief: bool) -> str:
    """What goes below a job's row. That of a sweep is about its next task."""
    parts = []
    if job["tasks"] and job["gpus"]:
        if not (job["tasks"]["waiting"] and job["reason"]):
            return ""
        parts.append(f"{count(job['tasks']['waiting'], 'task')} waiting")
    if job["place"]:
        parts.append(_place(job))
    if above and _waits_as(job, above):
        if brief and job.get("place_is_guess") == above.get("place_is_guess"):
            return ""
    elif job["reason"]:
        parts.append(job["reason"])
    return "; ".join(parts + start_times(job))


def job_table(jobs: list[Job], now: float, width: int, brief: bool = False) -> list[str]:
    """A `brief` table, for a screen with few rows, has no remark for a job that waits as the one above it does."""
    with_left = any(job.get("time_left") is not None for job in jobs)
    headings = ["JOB", "USER", "STATE", "GPUS", "TIME", *(["LEFT"] if with_left else []), "COMMAND"]

    def laid_out(with_progress: bool) -> list[str]:
        return table([headings, *(_job_row(job, now, width, with_left, with_progress) for job in jobs)], width)

    lines = laid_out(with_progress=True)
    if max(map(len, lines)) > width and any(job.get("suspension") for job in jobs):
        lines = laid_out(with_progress=False)
    result, above = lines[:1], None
    for line, job in zip(lines[1:], jobs, strict=True):
        result.append(line)
        if remark := _remark(job, above, brief):
            result += wrap(printable(remark), width, 5)
        above = job
    return result
