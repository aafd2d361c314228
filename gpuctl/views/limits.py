"""`limits`: the rules that apply to a user, and their standing in fair share."""

from gpuctl.protocol.replies import Limits, SiteRules, SuspendRules
from gpuctl.protocol.units import count, format_size, format_time
from gpuctl.views.text import table, wrap


def _gpu_hours(seconds: float) -> str:
    return f"{seconds / 3600:.1f}".removesuffix(".0") + " GPU-hours"


def _value(name: str, value: float | None) -> str:
    if name == "reserve":
        return "not set" if value is None else _gpu_hours(value)  # "none" would read as no limit
    if value is None:
        return "none"
    if name.endswith("_time"):
        return format_time(value)
    return count(int(value), "GPU")


def _meaning(name: str, limits: Limits) -> str:
    if name == "reserve" and limits["is_admin"]:
        return "admins may book any amount"
    if name == "reserve" and not limits["limits"][name]["value"]:
        return "only admins may book"
    meanings = {
        "gpus_per_user": "held at one time",
        "gpus_when_others_wait": "held while others wait",
        "default_time": "for a job with no --time",
        "max_time": "the longest --time",
        "reserve": "booked at one time",
    }
    return meanings.get(name, "")


def _standing(limits: Limits) -> list[list[str]]:
    share = limits["fair_share"]
    return [
        ["user", limits["user"] + (", an admin" if limits["is_admin"] else "")],
        ["holds", count(limits["gpus_held"], "GPU")],
        ["has booked", f"{_gpu_hours(limits['gpu_seconds_booked'])}, not counting what an admin booked"],
        ["recent use", f"{_gpu_hours(share['gpu_seconds'])}, {share['part']:.0%} of everyone's"],
        ["fair share", f"rank {share['rank']} of {share['users']}; rank 1 has used least"],
    ]


def _site(site: SiteRules) -> list[list[str]]:
    idle = f"are warned after {format_time(site['idle_warn'])}"
    if site["idle_reclaim"] is not None:
        idle += f", and may be ended after {format_time(site['idle_reclaim'])}"
    rows = [
        ["grace", f"{format_time(site['grace'])} from SIGTERM to SIGKILL; at most {format_time(site['max_grace'])}"],
        ["overtaking", f"smaller jobs may pass a large one for {format_time(site['overtake'])}"],
        ["idle jobs", idle],
        ["bookings", f"hold back jobs with no --time from {format_time(site['horizon'])} before"],
    ]
    if site["no_show"] is not None:
        rows.append(["no-shows", f"a booking is lent to others after {format_time(site['no_show'])} unused"])
    if site["short_gpus"] and site["short_time"] is not None:
        kept = f"{count(site['short_gpus'], 'GPU')} kept for jobs with a --time of up to"
        rows.append(["short jobs", f"{kept} {format_time(site['short_time'])}"])
    return rows


def _suspending(rules: SuspendRules | None) -> list[list[str]]:
    if not rules:
        return []
    if rules["jobs"] == "none":
        return [["suspending", "is turned off"]]
    which = "any job that it can" if rules["jobs"] == "all" else "jobs with --suspendable"
    rows = [["suspending", f"gpud may suspend {which}"]]
    if rules["problem"]:
        rows += [["", line] for line in wrap(f"but not now: {rules['problem']}", 64, 0)]
    return [
        *rows,
        ["time slices", f"a job runs for at least {format_time(rules['slice'])} before it makes way"],
        ["", f"its GPU is then lent to no job for over {format_time(rules['max_wait'])}"],
        ["idle jobs", "lend their GPU for a borrower's whole --time"],
        ["saved state", f"may take {format_size(rules['ram'])} of RAM, and takes {format_size(rules['ram_used'])} now"],
    ]


def render(limits: Limits) -> str:
    rows = [["LIMIT", "VALUE", "SET FOR", "MEANING"]]
    for name, limit in limits["limits"].items():
        rows.append([name, _value(name, limit["value"]), limit["source"] or "-", _meaning(name, limits)])
    tables = (_standing(limits), rows, _site(limits["site"]) + _suspending(limits.get("suspend")))
    return "\n\n".join("\n".join(table(each, None)) for each in tables) + "\n"
