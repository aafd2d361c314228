"""`show`: all that is known of one job."""

from __future__ import annotations

from gpuctl.units import commas, count, format_size, format_time
from gpuctl.views.text import command_line, moment, table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client import Message


def _demand(demand: Message) -> str:
    parts = [count(demand["gpus"], "GPU")]
    if demand["gpu_ids"]:
        parts.append(f"--gpu-ids {commas(demand['gpu_ids'])}")
    if demand["type"]:
        parts.append(f"--type {demand['type']}")
    if demand["gpu_mem"]:
        parts.append(f"--gpu-mem {format_size(demand['gpu_mem'])}")
    parts += [f"--{key} {format_time(demand[key])}" for key in ("time", "grace") if demand[key] is not None]
    return ", ".join(parts)


def render(job: Message, now: float) -> str:
    started, until, limit = job["started"], job["ended"] or now, job["demand"]["time"]
    request = job["kind"] in ("request", "adopt")
    held = "its script holds the GPUs until it releases them or ends" if request and job["state"] == "ending" else ""
    facts = {
        "job": job["id"],
        "name": job["name"],
        "user": job["user"],
        "state": job["state"] + (f", place {job['place']}" if job["place"] else ""),
        "reason": "; ".join(filter(None, (job["reason"], held))) or None,
        "script" if request else "command": command_line(job["command"]),
        "pid": job["pid"],
        "folder": job["cwd"],
        "demand": _demand(job["demand"]),
        "GPUs": commas(job["gpus"]) or None,
        "cgroup": job["cgroup"] and job["cgroup"] + (", fenced" if job["fenced"] else ", not fenced"),
        "waited": format_time(int((started or until) - job["submitted"])),
        "ran": started and format_time(int(until - started)),
        "time left": format_time(int(started + limit - now)) if limit and job["state"] == "running" else None,
        "exit status": job["exit_code"],
        "signal": job["signal"],
        "peak GPU memory": job["peak_gpu_memory"] and format_size(job["peak_gpu_memory"]),
    }
    lines = table([[label, str(value)] for label, value in facts.items() if value is not None], None)
    if job["events"]:
        lines += ["", *table([[moment(event["time"]), event["text"]] for event in job["events"]], None)]
    return "\n".join(lines) + "\n"
