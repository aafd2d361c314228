"""Slurm's jobs in the shapes that a daemon gives. What Slurm does not report is None."""

import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.protocol.replies import Demand, Job, Tasks
from gpuctl.protocol.units import commas, count, readable
from gpuctl.protocol.wire import TIME_LIMIT_STATUS
from gpuctl.remote.slurm import tables
from gpuctl.remote.slurm.records import LIVE, WAITING, Record
from gpuctl.remote.slurm.shell import Shell


def demand(request: JobRequest) -> Demand:
    """Of a job that `script.check` has accepted."""
    gpus, gpus_max = request.gpu_range
    signal, signal_before = request.signal or (None, 0)
    return {
        "gpus": gpus,
        "gpus_max": gpus_max,
        "gpu_ids": None,
        "type": commas(request.type) or None,
        "gpu_mem": request.gpu_mem,
        "share": request.share,
        "max_util": request.max_util,
        "window": request.window,
        "cpus": request.cpus,
        "ram": request.ram,
        "res": {},
        "priority": request.priority,
        "preemptible": request.preemptible,
        "time": request.time,
        "grace": request.grace,
        "signal": signal,
        "signal_before": signal_before,
        "suspendable": False,
        "idle": None,
    }


def _demand_of(record: Record, note: dict[str, Any]) -> Demand:
    found = demand(JobRequest([], {}, {}))
    if note.get("demand"):
        found.update(note["demand"])  # a note of an earlier release lacks some fields
    else:
        found["gpus"], found["type"] = record.gpus, record.model
    if record.time:
        found["time"] = record.time  # it may have been changed since the note was written
    return found


def _log(record: Record, pattern: str | None, task: str | None) -> bytes | None:
    """Fill in the %j and the like of Slurm's pattern."""
    if pattern is None:
        return None
    known = {"%": "%", "A": record.job, "a": task, "j": record.id, "u": record.user, "x": record.name}
    return os.fsencode(re.sub(r"%(.)", lambda found: str(known.get(found[1]) or found[0]), pattern))


def _time_left(shell: Shell, record: Record) -> float | None:
    if record.state == "running" and record.time and record.started:
        return max(0.0, record.started + record.time - shell.now())
    return None


def job(shell: Shell, record: Record, note: dict[str, Any], task: int | None = None) -> Job:
    """A job or one task. `note` is what gpuctl wrote down as it submitted it, if it did."""
    return _job(shell, record, note, task, task_in_log=None if task is None else str(task))


def _job(shell: Shell, record: Record, note: dict[str, Any], task: int | None, task_in_log: str | None) -> Job:
    log = _log(record, note.get("log") or record.log, task_in_log) if record.uid == shell.uid else None
    cwd = note.get("cwd") or record.cwd
    return {
        "host": shell.target.name,
        "target": shell.target.name,
        "id": record.id,
        "sweep": None if task is None else record.job,
        "task": task,
        "tasks": None,
        "attempt": record.attempt,
        "after": note.get("after", []),
        "after_any": note.get("after_any", []),
        "user": record.user,
        "uid": record.uid,
        "kind": "submit" if record.batch else "run",
        "name": record.name,
        "command": note.get("command", []),
        "demand": _demand_of(record, note),
        "state": record.state,
        "reason": record.reason,
        "place": None,
        "estimate": record.estimate,
        "reason_code": None,
        "blocked_by": [],
        "place_is_guess": False,
        "guess": None,
        "passable_until": None,
        "begin": note.get("begin"),
        "waited_for": None,
        "time_left": _time_left(shell, record),
        "idle": None,
        "enforced": None,
        "share_limit": None,
        "cap_problem": None,
        "gpu_mem_advice": None,
        "nodes": record.nodes,
        "gpus": [],
        "uuids": [],
        "pid": None,
        "cgroup": None,
        "fenced": False,
        "submitted": record.submitted,
        "started": record.started,
        "ended": record.ended,
        "exit_code": record.exit_code,
        "signal": record.signal,
        "cwd": readable(os.fsencode(cwd)) if cwd else None,
        "log": readable(log) if log else None,
        "access": {"log": log, "terminal": None} if log else None,
        "stints": [],
        "gpu_seconds": None,
        "gpu_seconds_used": None,
        "energy": None,
        "peak_gpu_memory": None,
        "peak_ram": None,
        "partial": None,
        "gpu_seconds_idle": None,
        "suspended": None,
        "suspension": None,
        "suspensions": [],
        "cannot_suspend": None,
        "params": None,
        "error_log": None,
        "snapshot": None,
        "commit": None,
        "dirty": None,
        "code_changed": None,
        "retry_of": None,
        "retried_as": [],
        "containers_cgroup": None,
        "lingering": False,
        "cause": None,
    }


def sweep(shell: Shell, parts: list[Record], note: dict[str, Any], whole: bool) -> Job:
    """An array, from the records of its tasks. Unless `parts` is `whole`, the ended tasks are not among them."""
    sizes = Counter[str]()
    for part in parts:
        sizes[part.state] += part.size
    live = [part for part in parts if part.state in LIVE]
    failed = [part for part in parts if part.state in ("failed", "timeout", "lost")]
    started = min((part.started for part in parts if part.started), default=None)
    head = replace((live or parts)[0], id=parts[0].job, started=started, nodes=None, exit_code=None, signal=None)
    if live:
        is_running = started and head.state not in ("held", "unknown")
        head = replace(head, state="running" if is_running else head.state, ended=None)
    else:
        tally = ", ".join(f"{size} {state}" for state, size in sizes.items() if size)
        reason, ended = f"of {count(sizes.total(), 'task')}, {tally}", max(part.ended or 0 for part in parts)
        head = replace(head, state="cancelled" if sizes["cancelled"] else "done", reason=reason, ended=ended)
        if failed:
            head = _failed_as(head, min(failed, key=lambda part: part.ended or 0), shell.target.name)

    array = note.get("array", "")
    spans = tables.numbers(array) or sorted((span for part in parts for span in part.tasks), key=min)
    limit = array.partition("%")[2]
    tasks: Tasks = {
        "total": sizes.total() if whole else None,
        "done": sizes["done"] if whole else None,
        "cancelled": sizes["cancelled"] if whole else None,
        "failed": sum(part.size for part in failed) if whole else None,
        "unsuccessful": None,
        "waiting": sum(sizes[state] for state in WAITING),
        "running": sizes["running"] + sizes["ending"],
        "limit": int(limit) if limit else None,
        "spans": [[span[0], span[-1], span.step] for span in spans],
    }
    return {**_job(shell, head, note, None, task_in_log="{task}"), "tasks": tasks, "time_left": None}


def _failed_as(head: Record, first: Record, target: str) -> Record:
    """An ended sweep has the status of its first task to fail."""
    reason = f"{head.reason}; task {JobRef(first.job, first.tasks[0][0], target)}: {first.reason}"
    if first.state == "timeout":
        return replace(head, state="failed", reason=reason, exit_code=TIME_LIMIT_STATUS)
    return replace(head, state="failed", reason=reason, exit_code=first.exit_code, signal=first.signal)
