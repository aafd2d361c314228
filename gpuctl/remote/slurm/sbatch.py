"""`submit` on Slurm."""

import json
import math
import os
import time
import zlib
from dataclasses import dataclass

from gpuctl.client import connection, daemons
from gpuctl.client.batch import submitting
from gpuctl.client.commands import inheritance
from gpuctl.client.job_request import JobRef, JobRequest, new_key, require_same_host
from gpuctl.client.notes import Note, OnNote
from gpuctl.protocol.units import readable, shortened
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import arrays
from gpuctl.remote.slurm import resolving, script, shapes
from gpuctl.remote.slurm.cluster import Cluster
from gpuctl.remote.slurm.shell import Result, join, one_line, quote

KEEP_DAYS = 90
# Whoever makes the job's folder calls sbatch. A request that is repeated after a lost connection gets the answer.
_SUBMIT = """trap '' HUP PIPE
cd -- {folder} && (umask 077; mkdir -p -- {receipts} {logs}) && mkdir -p -- {output} || exit
[ -w {output} ] || [ -w {log} ] || {{ echo "you may not write its log in" {output} >&2; exit 1; }}
own={receipts}/{key}
if mkdir -m 700 -- "$own" 2>/dev/null; then
    printf %s {note} >"$own/note" || exit
    printf %s {script} | sbatch --parsable {flags} >"$own/id" 2>"$own/said" && {{
        IFS=';' read -r id cluster < <(tail -n 1 "$own/id")
        links={receipts}/../${{cluster:-{cluster}}}
        (umask 077; mkdir -p -- "$links") && ln -sfn ../{cluster}/{key} "$links/$id"
    }}
    echo $? >"$own/status"
    find {receipts} -mindepth 1 -maxdepth 1 -mtime +{days} -exec rm -rf -- {{}} + 2>/dev/null
fi
[ -d "$own" ] || mkdir -- "$own" || exit
for _ in {{1..200}}; do [ -s "$own/status" ] && break; sleep 0.1; done
cat "$own/id"; cat "$own/said" >&2
[ -s "$own/status" ] || exit 75
[ -s "$own/id" ]"""


@dataclass(frozen=True)
class Submission:
    cluster: Cluster
    script: str  # the job's, for sbatch
    command: str  # for the shell: it writes gpuctl's note of the job, and calls sbatch


def prepare(entry: Cluster, request: JobRequest, on_note: OnNote) -> Submission:
    """Check the job, and write its script. Nothing is submitted yet."""
    script.check(entry.target, "submit", request)
    lines, spans = submitting.tasks(request, on_note)
    tasks = arrays.ranges(spans, request.task_limit)
    array = arrays.as_text(tasks, request.task_limit)
    cluster = resolving.cluster(entry, "submit", request)
    shell, target, key = cluster.shell, cluster.target, new_key()
    folder, logs = resolving.folder(shell, request), f"{shell.state}/logs"
    if output := request.output:
        output = shell.home + output[1:] if output.startswith("~/") else os.path.join(folder, output)
        log = script.log_pattern(output, bool(tasks))
    else:
        prefix = f"{logs}/{target.name}-"
        if resolving.clusters(cluster, "submit", request) not in ([], [shell.cluster]):
            prefix += f"{key[:8]}-"  # Slurm chooses the cluster, and two clusters may give the same id
        log = script.log_pattern(prefix, False) + ("%A.%a.log" if tasks else "%j.log")

    flags = [*script.flags(target, request, resolving.model(shell, request)), f"--output={log}", "--open-mode=append"]
    if tasks:
        flags.append(f"--array={array}")
    if request.begin is not None:
        # Slurm would read a date in the cluster's zone. Its "now" is rounded down, which the extra second makes up for.
        flags.append(f"--begin=now+{max(0, math.ceil(request.begin - time.time())) + 1}")
    if request.hold:
        flags.append("--hold")
    if request.no_restart:
        flags.append("--no-requeue")
    flags += _dependency(cluster, request) + script.extra(target, request)
    picked = _lines_by_task(lines, tasks) if lines else None
    text = script.batch(target, request, flags, folder, f"{shell.receipts}/{key}", picked)

    note = {
        "log": log,
        "cwd": folder,
        "array": array,
        "name": script.job_name(request),
        "submitted": shell.now(),
        "command": list(map(readable, shortened(submitting.shown_command(request)))),
        "user": shell.user,
        "demand": shapes.demand(request),
        "begin": request.begin,
        "after": [ref.job for ref in request.after],
        "after_any": [ref.job for ref in request.after_any],
    }
    command = _SUBMIT.format(
        key=key,
        days=KEEP_DAYS,
        flags=join(flags),  # on the command line too, or a variable such as SBATCH_PARTITION would overrule them
        folder=quote(folder),
        receipts=quote(shell.receipts),
        logs=quote(logs),
        log=quote(output or logs),
        output=quote(os.path.dirname(output) if output else logs),
        note=quote(json.dumps(note)),
        script=quote(text),
        cluster=quote(shell.cluster),
    )
    return Submission(cluster, text, _leave_login(cluster, request) + command)


def _lines_by_task(lines: bytes, tasks: list[range]) -> dict[int, str]:
    every = zlib.decompress(lines).split(b"\0")
    return {task: os.fsdecode(every[task]) for span in tasks for task in span}


def _dependency(cluster: Cluster, request: JobRequest) -> list[str]:
    """The options for --after and --after-any. Slurm may have forgotten an ended job, so those are settled here."""
    terms = []
    for earlier, kind in ((request.after, "afterok"), (request.after_any, "afterany")):
        require_same_host(earlier, cluster.name)
        for ref in earlier:
            job = cluster.job(ref)
            if job["ended"] is None:
                terms.append(f"{kind}:{script.slurm_id(ref)}")
            elif kind == "afterok" and job["state"] != "done":
                why = f"cannot run it after job {cluster.name}:{ref.job}, which has ended ({job['state']})"
                raise Refusal(why, "nothing was submitted; --after-any follows a job however it ends")
    return ["--dependency=" + ",".join(terms), "--kill-on-invalid-dep=yes"] if terms else []


def _leave_login(cluster: Cluster, request: JobRequest) -> str:
    """A line that unsets the variables of the login in which sbatch runs, which it would hand on to the job."""
    if cluster.target.host:
        return 'unset SSH_CLIENT SSH_CONNECTION SSH_TTY SSH_AUTH_SOCK "${!XDG_SESSION_@}"\n'
    names = sorted(request.environment.keys() - inheritance.without_login(request.environment).keys())
    return join(["unset", *map(os.fsdecode, names)]) + "\n"


def submit(submission: Submission, on_note: OnNote) -> JobRef:
    cluster = submission.cluster
    result = _run_insistently(cluster, submission.command)
    said = one_line(result.said)
    id, _, chosen = readable(result.out).strip().rpartition("\n")[2].partition(";")
    if result.status == 75 or (result.status and "timed out" in said):
        raise daemons.maybe_queued(Refusal(f"cannot tell what Slurm did: {said or 'sbatch hangs'}"), cluster.name)
    if result.status:
        why = said or "sbatch gave no id"
        raise Refusal(f"cannot submit to {cluster.name}: {why}", "--dry-run prints what Slurm was asked")
    if not id.isdecimal():
        unread = Refusal(f"cannot read a job's id in what sbatch printed: {one_line(readable(result.out))}")
        raise daemons.maybe_queued(unread, cluster.name)
    if said:
        on_note(Note(said))
    return JobRef(int(id), target=resolving.target_name(cluster, chosen))


def _run_insistently(cluster: Cluster, command: str) -> Result:
    """If the connection is lost, try once more. The command submits at most one job, however often it runs."""
    try:
        return cluster.shell.run(command)
    except connection.Unanswered as first:
        try:
            return cluster.shell.run(command)
        except Refusal:
            raise daemons.maybe_queued(first, cluster.name) from None
