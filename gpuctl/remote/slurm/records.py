"""What is known of Slurm's jobs, from squeue, from sacct, and from the receipts that gpuctl's scripts leave."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gpuctl.remote.slurm.shell import Shell, join, quote
from gpuctl.units import readable

FIELD, END = "\x1f", "\x1e"
# Times as Unix seconds, task lists uncut, and none of the user's own filters.
_PLAINLY = 'unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SINFO_@}"; export SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0; '
_SQUEUE = [
    "ArrayJobID",
    "JobID",
    "ArrayTaskID",
    "UserName",
    "UserID",
    "Name",
    "State",
    "Reason",
    "exit_code",
    "SubmitTime",
    "StartTime",
    "EndTime",
    "TimeLimit",
    "tres-per-node",
    "NodeList",
    "WorkDir",
    "STDOUT",
    "BatchFlag",
    "RestartCnt",
    "Comment",
]
_SACCT = "JobID,JobIDRaw,User,UID,JobName,State,ExitCode,Submit,Start,End,Timelimit,NodeList"
_STATES = {
    word: state
    for state, words in {
        "queued": "PENDING REQUEUED REQUEUE_FED",
        "held": "REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
        "running": "RUNNING",
        "ending": "COMPLETING STAGE_OUT",
        "done": "COMPLETED",
        "failed": "FAILED OUT_OF_MEMORY BOOT_FAIL",
        "cancelled": "CANCELLED PREEMPTED REVOKED",
        "timeout": "TIMEOUT DEADLINE",
        "lost": "NODE_FAIL",
    }.items()
    for word in words.split()
}
WAITING = ("queued", "held")
LIVE = (*WAITING, "running", "ending")


@dataclass(frozen=True)
class Record:
    """A job, one task of an array, or all those of its tasks that still wait."""

    job: int
    id: int
    state: str
    tasks: tuple[range, ...] = ()
    reason: str | None = None
    user: str = ""
    uid: int | None = None
    name: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    submitted: float = 0
    started: float | None = None
    ended: float | None = None
    estimate: float | None = None
    time: int | None = None
    gpus: int = 0
    model: str | None = None
    nodes: str | None = None
    cwd: str | None = None
    log: str | None = None  # Slurm's pattern
    batch: bool = True
    attempt: int = 1
    comment: str = ""

    @property
    def size(self) -> int:
        return sum(map(len, self.tasks)) or 1


@dataclass(frozen=True)
class Story:
    """All records of one job. `note` is what gpuctl wrote down as it submitted it."""

    records: list[Record]
    note: dict[str, Any] = field(default_factory=dict)


def table(shell: Shell, program: list[str], columns: list[str], harmless: str = "\0") -> Iterator[list[str]]:
    """Rows of squeue or sinfo. Others choose their jobs' names, so a row that is not whole is passed over."""
    layout = f":{FIELD},".join(columns) + f":{END}"
    result = shell.run(_PLAINLY + join([*program, "--noheader", f"--Format={layout}"]))
    if result.status and harmless not in result.said:
        raise shell.failure(result.said)
    rows = (row.split(FIELD) for row in os.fsdecode(result.out).split(f"{END}\n"))
    return (row for row in rows if len(row) == len(columns))


def numbers(text: str) -> tuple[range, ...]:
    """Of "0-9:2,30%4"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0])
    return tuple(range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in spans)


def _moment(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def _limit(text: str) -> int | None:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def _record(job: str, id: str, word: str, why: str, status: tuple[int, int], times: list[str], **more: Any) -> Record:
    word = word.split()[0]  # "CANCELLED by 1000"
    state = "held" if word == "PENDING" and why.startswith("JobHeld") else _STATES.get(word, "running")
    submitted, started, ended = map(_moment, times)
    ran, over = bool(more["nodes"]) and state not in WAITING, state not in LIVE
    code, signal = status if ran and over else (None, 0)
    detail = f" ({why})" if why not in ("", "None") else ""
    reason = f"exit status {code}" if word in ("COMPLETED", "FAILED") and ran and not signal else None
    return Record(
        int(job),
        int(id),
        state,
        reason=reason or (None if word == "RUNNING" else f"Slurm says {word}{detail}"),
        exit_code=None if signal else code,
        signal=signal or None,
        submitted=submitted or 0,
        started=started if ran else None,
        ended=(ended or submitted) if over else None,
        estimate=started if state == "queued" else None,
        **more,
    )


def queue(shell: Shell, *filters: str) -> list[Record]:
    found = []
    for row in table(shell, ["squeue", *filters], _SQUEUE, harmless="Invalid job id"):
        job, id, tasks, user, uid, name, word, why, status, *times, limit, gres, nodes, cwd, log, batch, again, tag = (
            row
        )
        gpus = re.search(r"gpu(?::(?!\d+(?:,|$))([^:,=]+))?(?:[:=](\d+))?", gres)
        with suppress(ValueError, IndexError):
            found.append(
                _record(
                    *(job, id, word, why, (int(status) >> 8 & 255, int(status) & 127), times),
                    tasks=numbers(tasks),
                    user=user,
                    uid=int(uid),
                    name=readable(os.fsencode(name)),
                    time=_limit(limit),
                    gpus=int(gpus[2] or 1) if gpus else 0,
                    model=gpus[1] if gpus else None,
                    nodes=nodes or None,
                    cwd=cwd,
                    log=log if log.startswith("/") else None,
                    batch=batch != "0",
                    attempt=int(again) + 1,
                    comment=tag,
                )
            )
    return found


def _accounted(shell: Shell, job: int) -> Iterator[Record]:
    """Ended jobs. Without the database, sacct fails, and there are none."""
    out = shell.run(_PLAINLY + join(["sacct", "-XnP", f"--delimiter={FIELD}", f"--jobs={job}", "-o", _SACCT])).out
    for line in readable(out).splitlines():
        with suppress(ValueError, IndexError):
            ref, id, user, uid, name, word, status, submitted, started, ended, limit, nodes = line.split(FIELD)
            (array, _, tasks), (code, signal) = ref.partition("_"), map(int, status.split(":"))
            record = _record(
                *(array, id, word, "", (code, signal), [submitted, started, ended]),
                tasks=numbers(tasks),
                user=user,
                uid=int(uid),
                name=name,
                time=_limit(limit),
                nodes=None if nodes.startswith("None") else nodes,
            )
            if record.state not in LIVE:
                yield record


def _from_receipt(blank: Record, lines: list[list[str]]) -> Record:
    facts = {line[0]: line[1:] for line in lines if len(line) >= 3 and line[1].isdigit()}
    if "began" not in facts:
        return blank
    began, nodes = facts["began"][:2]
    record = replace(blank, started=float(began), ended=float(began), nodes=nodes)
    if "ended" not in facts:
        return replace(record, state="lost", reason="Slurm has forgotten it, and it left no exit status")
    ended, status, why, *_ = *facts["ended"], ""
    state, reason = {
        "TimeLimit": ("timeout", "it reached its time limit"),
        "Cancelled": ("cancelled", "cancelled"),
    }.get(why, ("failed" if int(status) else "done", f"exit status {status}"))
    return replace(record, state=state, reason=reason, ended=float(ended), exit_code=int(status))


def story(shell: Shell, job: int) -> Story:
    """Each task is taken from the first source that knows it."""
    records, folder = queue(shell, "--states=all", f"--jobs={job}"), quote(f"{shell.receipts}/{job}")
    note = {}
    with suppress(ValueError):
        note = json.loads(shell.run(f"cat {folder}/note").out)
    wanted: list[int | None] = [task for span in numbers(note.get("array") or "") for task in span] or [None]

    def missing() -> list[int | None]:
        known = {task for record in records for span in record.tasks for task in span}
        return [task for task in wanted if task not in known and (task is not None or not records)]

    if missing():
        known = {task for record in records for span in record.tasks for task in span}
        for record in _accounted(shell, job):
            rest = tuple(range(task, task + 1) for span in record.tasks for task in span if task not in known)
            records += [replace(record, tasks=rest)] * bool(rest or not record.tasks)
    if note and (lacking := missing()):
        receipts: dict[str, list[list[str]]] = {}
        for line in readable(shell.run(f"cd {folder} && grep -rH --include='task.*' ''").out).splitlines():
            name, _, text = line.partition(":")
            receipts.setdefault(name.removeprefix("task."), []).append(text.split())
        never = "Slurm no longer has it, and it left no sign of having started"
        blank = Record(job, job, "cancelled", (), never, note["user"], shell.uid, note["name"])
        blank = replace(blank, submitted=note["submitted"], ended=note["submitted"])
        for task in lacking:
            own = blank if task is None else replace(blank, tasks=(range(task, task + 1),))
            records.append(_from_receipt(own, receipts.get("" if task is None else str(task), [])))
    # Ids come round again, and the note may be of an older job with this one's.
    is_current = note and all(r.uid == shell.uid and r.submitted < note["submitted"] + 3600 for r in records[:1])
    return Story(records, note if is_current or any(r.attempt > 1 for r in records) else {})
