"""`history` and `report`, as a table, as JSON and as CSV."""

import csv
import io
import re
from datetime import datetime
from typing import Any

from gpuctl.client.history import Row
from gpuctl.protocol.replies import Job
from gpuctl.protocol.units import commas, count, format_size, format_time, printable
from gpuctl.views.text import command_line, gpu_use, moment, params_text, public, ran, ref, table, title

_JOULES_PER_KWH = 3.6e6
_NUMBER = re.compile(r"-[0-9]*\.?[0-9]+(?:e-?[0-9]+)?")  # a parameter's value, which is no formula
_HISTORY_COLUMNS = ["id", "user", "name", "command", "state", "exit_code", "reason", "submitted", "started", "ended"]
_USAGE_COLUMNS = ["gpu_hours", "gpu_hours_used", "energy_kwh", "peak_gpu_memory", "peak_ram"]
# The key in JSON, and the column in CSV.
_LAST_COLUMNS = {
    "gpu_seconds_idle": "gpu_hours_idle",
    "gpu_seconds_unleased": "gpu_hours_unleased",
    "seconds_suspended": "hours_suspended",
}


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


def _usage(source: dict[str, Any]) -> dict[str, Any]:
    hours = [_scaled(source[key], 3600) for key in ("gpu_seconds", "gpu_seconds_used")]
    figures = [*hours, _scaled(source["energy"], _JOULES_PER_KWH), source["peak_gpu_memory"], source["peak_ram"]]
    return dict(zip(_USAGE_COLUMNS, figures, strict=True))


def _cell(value: object) -> object:
    """A spreadsheet would take text that begins with one of these signs for a formula."""
    if isinstance(value, str):
        looks_like_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value)
        return "'" + printable(value) if looks_like_formula else printable(value)
    return f"{value:.6f}" if isinstance(value, float) else value


def _csv(columns: list[str], rows: list[dict[str, Any]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([columns, *([_cell(row[key]) for key in columns] for row in rows)])
    return out.getvalue()


def _last_gpus(job: Job) -> list[int]:
    """A job that ended while it was suspended had none at its end."""
    suspensions = job.get("suspensions")
    return job["gpus"] or (suspensions[-1]["gpus"] if suspensions else [])


def _shown(value: float | None, show: Any) -> str:
    return "-" if value is None else str(show(value))


def history_table(jobs: list[Job], width: int) -> str:
    """A grid's tasks have their values in place of the command, which they share. Those are never cut."""
    is_grid = bool(jobs) and all(job.get("params") and job["sweep"] == jobs[0]["sweep"] for job in jobs)
    rows = [["JOB", "USER", "STATE", "ENDED", "RAN", "GPUS", "USE", "PARAMS" if is_grid else "COMMAND"]]
    for job in jobs:
        state = job["state"]
        if state == "failed" and job["exit_code"]:
            state = f"failed, exit {job['exit_code']}"
        ended = job["ended"] or 0
        time = format_time(int(ran(job, ended))) if job["started"] else "-"
        what = f"[{count(job['tasks']['total'] or 0, 'task')}] {title(job)}" if job["tasks"] else title(job)
        what = params_text(job.get("params") or {}) if is_grid else what[: 2 * width]
        when, gpus, use = moment(ended)[5:16], commas(_last_gpus(job)) or "-", gpu_use(job)
        rows.append([ref(job), job["user"], state, when, time, gpus, _shown(use, "{:.0%}".format), what])
    return "\n".join(table(rows, None if is_grid else width, right=(4, 6))) + "\n"


def history_csv(jobs: list[Job]) -> str:
    def iso(seconds: float) -> str:
        return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")

    rows = list(map(public, jobs))
    for row in rows:
        row |= {key: iso(row[key]) for key in ("submitted", "started", "ended") if row[key]}
        row |= {"command": command_line(row["command"]), **_usage(row)}
    names = list(dict.fromkeys(name for job in jobs for name in job.get("params") or ()))
    for row in rows:
        row |= {f"param_{name}": (row.get("params") or {}).get(name) for name in names}
    params = [f"param_{name}" for name in names]
    return _csv([*_HISTORY_COLUMNS, "sweep", "task", *_USAGE_COLUMNS, *params], rows)


def report_row(row: Row) -> dict[str, Any]:
    """As --json gives it. Its keys keep their order from release to release."""
    shown = {key: value for key, value in vars(row).items() if key not in ("waits", *_LAST_COLUMNS)}
    shown["mean_wait"] = sum(row.waits) / len(row.waits) if row.waits else None
    shown["max_wait"] = max(row.waits, default=None)
    return shown | {key: getattr(row, key) for key in _LAST_COLUMNS}


def report_rows(rows: list[Row]) -> list[dict[str, Any]]:
    return list(map(report_row, rows))


def _last_hours(row: dict[str, Any]) -> dict[str, float | None]:
    return {column: _scaled(row[key], 3600) for key, column in _LAST_COLUMNS.items()}


def _labels(by: str) -> list[str]:
    if by == "user":
        return ["user"]
    if by == "name":
        return ["user", "name"]
    return ["period", "user"]


def report_csv(rows: list[Row], by: str) -> str:
    columns = [*_labels(by), "jobs", *_USAGE_COLUMNS, "mean_wait", "max_wait", *_LAST_COLUMNS.values()]
    return _csv(columns, [row | _usage(row) | _last_hours(row) for row in report_rows(rows)])


def report_table(rows: list[Row], by: str, width: int | None) -> str:
    """If it is wider than `width`, the first of two labels leaves the rows and heads their groups."""
    labels = _labels(by)
    heads = ["JOBS", "GPU-H", "USED", "KWH", "GPU MEM", "RAM", "WAIT", "LONGEST", "IDLE", "UNLEASED", "SUSPENDED"]
    lines = [[*map(str.upper, labels), *heads, ""]]
    for row in report_rows(rows):
        held, used, energy, *peaks = _usage(row).values()
        figures = [_shown(value, "{:.2f}".format) for value in (held, used, energy)]
        figures += [_shown(value, format_size) for value in peaks]
        figures += [_shown(row[key], lambda seconds: format_time(int(seconds))) for key in ("mean_wait", "max_wait")]
        figures += [_shown(value, "{:.2f}".format) for value in _last_hours(row).values()]
        lines.append([*(row[label] or "-" for label in labels), str(row["jobs"]), *figures, ""])
    if not any(row.seconds_suspended for row in rows):
        for line in lines:
            del line[-2]  # SUSPENDED, which is before the empty last cell
    whole = table(lines, None, right=tuple(range(len(labels), len(lines[0]) - 1)))
    if width and len(labels) == 2 and max(map(len, whole)) > width:
        return "\n".join(_in_groups(lines)) + "\n"
    return "\n".join(whole) + "\n"


def _in_groups(rows: list[list[str]]) -> list[str]:
    heading, *lines = table([row[1:] for row in rows], None, right=tuple(range(1, len(rows[0]))))
    result, last_group = [heading], None
    for line, (group, *_) in zip(lines, rows[1:], strict=True):
        if group != last_group:
            result.append("")
            if group != "-":  # the total is of no period
                result.append(f"{printable(group)}:")
        result.append(line)
        last_group = group
    return result
