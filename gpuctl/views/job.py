"""`show`: all that is known of one job."""

from __future__ import annotations

from gpuctl.client.job_request import JobRef, start_times
from gpuctl.protocol.shares import advice_in_words
from gpuctl.protocol.units import commas, count, format_size, format_time
from gpuctl.views.text import (
    command_line,
    gpu_use,
    id_beside,
    moment,
    params_text,
    progress,
    ran,
    ref,
    state,
    table,
    waited,
    with_zone,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Demand, Job


def demand_in_words(demand: Demand) -> str:
    parts = [f"{demand['gpus']}-{demand['gpus_max']} GPUs" if demand["gpus_max"] else count(demand["gpus"], "GPU")]
    if demand["share"]:
        parts.append("--share")
    if demand["preemptible"]:
        parts.append("--preemptible")
    if demand.get("suspendable"):
        parts.append("--suspendable")
    parts += [f"--res {name}={number}" for name, number in demand["res"].items()]
    if demand["priority"]:
        parts.append(f"--priority {demand['priority']}")
    if demand["max_util"] is not None:
        parts.append(f"--max-util {demand['max_util']}")
    if demand["gpu_ids"]:
        parts.append(f"--gpu-ids {commas(demand['gpu_ids'])}")
    if demand["type"]:
        parts.append(f"--type {demand['type']}")
    if demand["gpu_mem"]:
        parts.append(f"--gpu-mem {format_size(demand['gpu_mem'])}")
    times = {"window": demand["window"], "idle": demand.get("idle"), "time": demand["time"], "grace": demand["grace"]}
    parts += [f"--{name} {format_time(seconds)}" for name, seconds in times.items() if seconds is not None]
    if demand["signal"]:
        parts.append(f"--signal {demand['signal']}@{format_time(demand['signal_before'] or 0)}")
    return ", ".join(parts)


def _with_enforcement(job: Job, resource: str, amount: str) -> str:
    if not job["pid"]:
        return amount
    return amount + (", enforced" if resource in (job["enforced"] or ()) else ", counted, not enforced")


def _share(job: Job) -> str | None:
    limit, problem = job.get("share_limit"), job.get("cap_problem")
    if limit == "cap":
        return f"a hard cap, which may be gone: {problem}" if problem else "a hard cap, in the driver"
    if problem:
        return f"{'variables only' if limit else 'watched only'}; no hard cap, since {problem}"
    return limit and "variables only"


def _advice(job: Job) -> str | None:
    advice, asked = job.get("gpu_mem_advice"), job["demand"]["gpu_mem"]
    return f"it {advice_in_words(advice['peak'], asked, advice['enough'])}" if advice and asked else None


def _state(job: Job) -> str:
    if not job["place"]:
        return state(job)
    return f"{job['state']}, place {job['place']}" + (" (a guess)" if job.get("place_is_guess") else "")


def _saved(job: Job) -> str | None:
    suspension = job.get("suspension")
    if not suspension:
        return None
    size, gpu = format_size(suspension["memory"]), suspension["gpu"]
    if suspension["step"] == "suspending":
        return f"{size}, moving from GPU {gpu} to RAM"
    if suspension["step"] == "resuming":
        return f"{size}, moving from RAM to GPU {gpu}"
    return f"{size} in RAM; it goes on with GPU {gpu}"


def _times_suspended(job: Job) -> str | None:
    spans = job.get("suspensions")
    if not spans:
        return None
    length = format_time(int(sum(span["ended"] - span["begun"] for span in spans)))
    return f"once, for {length}" if len(spans) == 1 else f"{len(spans)} times, for {length} in all"


def _limits_of_sweep(job: Job) -> str | None:
    tasks, parts = job["tasks"], []
    if tasks and tasks["limit"]:
        parts.append(f"{tasks['limit']} at a time")
    if tasks and (most := tasks.get("max_failures")):
        parts.append(f"held after {count(most, 'failure')}")
    return ", ".join(parts) or None


def retry_of(job: Job) -> str | None:
    """The id of the job, or of the task, that this one runs again."""
    earlier = job.get("retry_of")
    return str(JobRef(earlier, job["task"], job.get("target"))) if earlier else None


def _commit(job: Job) -> str | None:
    commit = job.get("commit")
    return commit and commit[:12] + (", with uncommitted changes" if job.get("dirty") else "")


def facts(job: Job, now: float) -> list[list[str]]:
    """A label and a value for each thing that is known."""
    cpus, ram, use = job["demand"]["cpus"], job["demand"]["ram"], gpu_use(job)
    at_least = "at least " if job.get("partial") else ""
    begin, left = job.get("begin"), job.get("time_left")
    is_of_script = job["kind"] in ("request", "adopt")
    reasons = [job["reason"]] if job["reason"] else []
    if is_of_script and job["state"] == "ending":
        reasons.append("its script holds the GPUs until it releases them or ends")
    if job.get("lingering") and job["state"] == "running":
        reasons.append("its command has ended, and it goes on while its containers run")
    has_own_id = job["sweep"] not in (None, job["id"])
    grid = job["tasks"].get("params", []) if job["tasks"] else []
    fence = "fenced" if job["fenced"] else "not fenced"
    known = {
        "job": ref(job) + (f" (id {id_beside(job, job['id'])})" if has_own_id else ""),
        "name": job["name"],
        "user": job["user"],
        "state": _state(job),
        "reason": "; ".join(reasons) or None,
        "tasks": job["tasks"] and progress(job["tasks"]),
        "params": params_text(job.get("params") or {}) or ", ".join(grid) or None,
        "limits": _limits_of_sweep(job),
        "attempt": job["attempt"] if job["attempt"] > 1 else None,
        "after": commas(id_beside(job, id) for id in job["after"]) or None,
        "after any": commas(id_beside(job, id) for id in job["after_any"]) or None,
        "script" if is_of_script else "command": command_line(job["command"]),
        "retry of": retry_of(job),
        "retried as": commas(id_beside(job, id) for id in job.get("retried_as", ())) or None,
        "pid": job["pid"],
        "folder": job["cwd"],
        "commit": _commit(job),
        "warning": job.get("code_changed"),
        "snapshot": job.get("snapshot"),
        "log": job["log"],
        "stderr": job.get("error_log"),
        "demand": demand_in_words(job["demand"]),
        "share": _share(job),
        "CPUs": _with_enforcement(job, "cpus", str(cpus)) if cpus else None,
        "RAM": _with_enforcement(job, "ram", format_size(ram)) if ram else None,
        "not before": begin and with_zone(begin, now if begin > now and not job["ended"] else None),
        "start": "; ".join(start_times(job)) or None,
        "idle for": job["idle"] and format_time(int(job["idle"])),
        "nodes": job.get("nodes"),
        "GPUs": commas(job["gpus"]) or None,
        "GPU state": _saved(job),
        "cannot suspend": job.get("cannot_suspend"),
        "cgroup": job["cgroup"] and f"{job['cgroup']}, {fence}",
        "containers in": job.get("containers_cgroup"),
        "waited": format_time(int(waited(job, now))),
        "why it waited": job.get("waited_for"),
        "ran": job["started"] and format_time(int(ran(job, now))),
        "suspended": _times_suspended(job),
        "time left": None if left is None else format_time(int(left)),
        "exit status": job["exit_code"],
        "signal": job["signal"],
        "peak GPU memory": job["peak_gpu_memory"] and at_least + format_size(job["peak_gpu_memory"]),
        "advice": _advice(job),
        "peak RAM": job["peak_ram"] and at_least + format_size(job["peak_ram"]),
        "GPU use": None if use is None else f"{use:.0%}",
        "energy": None if job["energy"] is None else f"{at_least}{job['energy'] / 3.6e6:.3f} kWh",
        "figures": "partial: gpud was away for some of its time" if at_least else None,
    }
    return [[label, str(value)] for label, value in known.items() if value is not None]


def render(job: Job, now: float, failures: list[str] | None = None) -> str:
    """The lines about its `failures` come last, where the eye is."""
    lines = table(facts(job, now), None)
    if job.get("events"):
        lines += ["", *table([[moment(event["time"]), event["text"]] for event in job["events"]], None)]
    if failures:
        lines += ["", *failures]
    return "\n".join(lines) + "\n"
