"""Turns a job's options into Slurm's, and its command into a script."""

import math
import os
import re
from collections.abc import Callable

from gpuctl.client.commands import inheritance
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.client.variables import thread_counts
from gpuctl.protocol import templates
from gpuctl.protocol.units import MIB, commas
from gpuctl.protocol.wire import Refusal
from gpuctl.remote.slurm.shell import join, quote
from gpuctl.remote.targets import Target

_NO_SHARING = "Slurm gives out whole GPUs, unless the site has --slurm-arg=--gres=shard:N"
_NO_GRID = "write a command for each combination, and submit those with --file"
# What Slurm cannot honour, and what to do instead.
_REFUSED = {
    "gpu_ids": "Slurm chooses the GPUs; pick nodes with --slurm-arg=--nodelist=NAME",
    "gpu_mem": "name a model that has enough with --type",
    "share": _NO_SHARING,
    "max_util": _NO_SHARING,
    "window": _NO_SHARING,
    "res": "use --slurm-arg=--licenses=NAME:N",
    "priority": "use --slurm-arg=--nice=N",
    "preemptible": "name a partition or QOS that is, as in --slurm-arg=--qos=NAME",
    "suspendable": "Slurm cannot free a running job's GPU; leave it out",
    "idle": "Slurm reclaims no idle job; limit it with --time",
    "grace": "the site sets it, as KillWait; --signal gives an earlier warning",
    "webhook": "use --mail",
    "tty": "use `gpuctl shell`, inside tmux",
    "retries": "repeat the command in a shell loop",
    "params": _NO_GRID,
    "max_failures": "Slurm runs every task of an array; try a few first, as with --array 0-2",
    "snapshot": "files do not travel: make a copy there, and name it with --chdir",
    "error": "redirect it in the command, as in sh -c 'CMD 2>FILE'",
    "overwrite": "remove the file first",
    "all_or_nothing": "Slurm starts an array's tasks one by one; --nodes N starts N copies together",
}
# gpuctl would lose track of the job, or its log.
_OWN = ("--output", "-o", "--array", "-a", "--chdir", "-D", "--job-name", "-J", "--wrap", "--comment", "--test-only")
_BASH_OWN = re.compile(r"BASH.*|S?RANDOM|E?UID|PPID|(EPOCH)?SECONDS|EPOCHREALTIME|LINENO|SHELLOPTS|GROUPS|_|gpud_.*")
_MAIL = {"start": "BEGIN", "end": "END,FAIL", "fail": "FAIL"}

_VARIABLES = """\
    export GPUD_JOB_ID=$SLURM_JOB_ID GPUD_ATTEMPT=$((${SLURM_RESTART_COUNT:-0} + 1))
    export GPUD_GPUS=${SLURM_STEP_GPUS:-$SLURM_JOB_GPUS} CUDA_DEVICE_ORDER=PCI_BUS_ID
    export GPUD_PORT=$((20000 + SLURM_JOB_ID % 8000))
    export MASTER_PORT=${MASTER_PORT:-${PET_MASTER_PORT:-$GPUD_PORT}}
    export PET_MASTER_PORT=${PET_MASTER_PORT:-$MASTER_PORT}"""
_OF_SWEEP = "    export GPUD_SWEEP_ID=$SLURM_ARRAY_JOB_ID GPUD_TASK_ID=$SLURM_ARRAY_TASK_ID"
_OF_NODES = """\
    export GPUD_NODES=$SLURM_NNODES GPUD_NODE_RANK=$SLURM_NODEID
    export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
    export PET_NNODES=$GPUD_NODES PET_NODE_RANK=$GPUD_NODE_RANK PET_MASTER_ADDR=$MASTER_ADDR
    export NODE_RANK=$GPUD_NODE_RANK"""
# Lightning, JAX and others take these variables to mean that Slurm has started a process for each GPU. That is so only
# if the user asked for tasks with --slurm-arg. On several nodes they do count the command's copies, and so they stay:
# Lightning ignores them in a job that is called "interactive".
_OWN_WORKERS = """\
    if [ "${SLURM_NTASKS_PER_NODE:-1}" = 1 ] && [ "${SLURM_NTASKS:-1}" -le "$SLURM_JOB_NUM_NODES" ]; then
        if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
            unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_PROCID SLURM_LOCALID
        else
            export SLURM_JOB_NAME=interactive
        fi
    fi"""
_UNBUFFERED = "    export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}"
# Every library falls back on OMP_NUM_THREADS, so setting another beside the user's would overrule it.
# GPUD_DEFAULTS lists what was set here, so that a job submitted from this one can tell it from the user's.
_THREAD_COUNTS = """\
    if [ -z "${{OMP_NUM_THREADS+set}}" ]; then
        export GPUD_DEFAULTS=
        for gpud_name in {names}; do
            [ -n "${{!gpud_name+set}}" ] && continue
            export "$gpud_name={threads}" GPUD_DEFAULTS="$GPUD_DEFAULTS $gpud_name={threads}"
        done
    fi"""
_AS_STEP = """/bin/bash -c "$(declare -f gpud_job); "'gpud_job "$@"' gpud "$@\""""
_WITH_RECEIPT = """\
# Slurm soon forgets an ended job. This receipt is how gpuctl knows its end after that.
gpud_receipt={folder}/task.$SLURM_ARRAY_TASK_ID
{{ echo "began $(date +%s) $SLURM_JOB_NODELIST" >"$gpud_receipt"; }} 2>/dev/null
trap gpud_stopped=yes TERM
{start}
gpud_status=$?
trap '' TERM # Slurm may end a step before it signals this script, which must not kill squeue
if [ "$gpud_status$gpud_stopped" != 0 ]; then
    case $(unset "${{!SQUEUE_@}}"; squeue -h -t all -j "{id}" -o '%T %r') in
    *TimeLimit*) gpud_why=TimeLimit ;;
    COMPLETING* | CANCELLED*) gpud_why=Cancelled ;;
    esac
fi
{{ echo "ended $(date +%s) $gpud_status $gpud_why" >>"$gpud_receipt"; }} 2>/dev/null
exit $gpud_status
"""


def cannot(option: str, hint: str, why: str = "") -> Refusal:
    return Refusal(f"cannot use {option} on Slurm{why}", hint, "usage")


def slurm_id(ref: JobRef) -> str:
    return str(ref.job) if ref.task is None else f"{ref.job}_{ref.task}"


def check(target: Target, verb: str, request: JobRequest) -> None:
    """Refuse, by name, any option that Slurm cannot honour."""
    for name, hint in _REFUSED.items():
        value = getattr(request, name)
        if value or (value == 0 and name in ("grace", "max_util", "idle")):
            raise cannot("--" + name.replace("_", "-"), hint)
    if request.is_grid:
        raise cannot("--param", _NO_GRID)
    gpus, most = request.gpu_range
    if most not in (None, gpus):
        raise cannot(f"-n {gpus}-{most}", "give one number")
    if len(request.type) > 1:
        raise cannot("--type with alternatives", "name one, or use --slurm-arg=--constraint='A|B'")
    if verb == "submit" and request.max_wait is not None:
        raise cannot("--max-wait with submit", "use `gpuctl run`, or --slurm-arg=--deadline=TIME")
    for name in ("nodes", "time", "cpus", "ram"):
        if getattr(request, name) == 0:  # to Slurm, that is no limit, or all of the node
            raise cannot(f"--{name} 0", "give more than 0, or leave it out")
    if not (request.name or "").isprintable():
        raise cannot("that --name", "leave out the newline, or whatever else cannot be printed")
    for variable, _ in request.env:
        if not (variable.isascii() and variable.decode().isidentifier()):
            raise cannot(f"--env {os.fsdecode(variable)}", "keep a name to letters, digits and _")
        if _BASH_OWN.fullmatch(variable.decode()):
            raise cannot(f"--env {variable.decode()}", "bash keeps that name to itself; begin the command with `env`")
    own = list(_OWN)
    if request.after or request.after_any:
        own += ["--dependency", "-d"]
    if request.begin is not None:
        own += ["--begin", "-b"]
    for argument in extra(target, request):
        # Slurm takes any start of a long option that is not ambiguous.
        flag = argument.partition("=")[0] if argument.startswith("--") else argument[:2]
        if any(option.startswith(flag) for option in own):
            hint = "gpuctl sets that itself; see -o, --array, --after, --begin, --chdir, --name"
            raise cannot(f"--slurm-arg={argument}", hint)


def job_name(request: JobRequest) -> str:
    program = os.path.basename(os.fsdecode(request.command[0]) if request.command else request.file or "shell")
    if request.name:
        return request.name
    return program if program and program.isprintable() else "gpuctl"


def flags(target: Target, request: JobRequest, model: str | None) -> list[str]:
    """The options that srun and sbatch share."""
    gpus, _ = request.gpu_range
    mail_types = commas(_MAIL[occasion] for occasion in request.occasions()).split(",")
    mail, _ = request.addresses()
    settings = {
        "job-name": job_name(request),
        "partition": target.partition,
        "account": target.account,
        "nodes": request.nodes or 1,
        "ntasks-per-node": 1,
        "gres": gpus and ":".join(filter(None, ("gpu", model, str(gpus)))),
        "cpus-per-task": request.cpus,
        "mem": request.ram and f"{math.ceil(request.ram / MIB)}M",
        "time": request.time and math.ceil(request.time / 60),
        "signal": _signal(request),
        "mail-type": commas(dict.fromkeys(mail_types)),
        "mail-user": commas(mail),
    }
    return [f"--{name}={value}" for name, value in settings.items() if value]


def _signal(request: JobRequest) -> str | None:
    number, before = request.signal or (0, 0)
    return f"{number}@{math.ceil(before)}" if number else None


def extra(target: Target, request: JobRequest) -> list[str]:
    """The user's own options for Slurm. They come last, and so win."""
    return [*target.slurm_args, *request.slurm_arg]


def log_pattern(path: str, sweep: bool) -> str:
    if "\\" in path or not path.isprintable():
        why = ": Slurm cannot take a backslash or a newline in it"
        raise cannot(f"the log {path!r}", "name another with -o", why)
    patterns = {b"id": b"%j", b"job": b"%j", b"sweep": b"%j", b"name": b"%x"}
    if sweep:
        patterns |= {b"id": b"%A.%a", b"sweep": b"%A", b"task": b"%a"}
    for name in templates.names_in(os.fsencode(path)):
        what = f"-o with {{{os.fsdecode(name)}}}"
        if name not in patterns and name.partition(b":")[0] in (*patterns, *templates.OF_LOGS):
            raise cannot(what, "use {id}, {task} or {name}")
        if name in patterns and name in templates.names_in(os.fsencode(os.path.dirname(path))):
            raise cannot(f"{what} in a folder's name", "put it in the file's name", ": it makes no folders")
    return os.fsdecode(templates.fill(os.fsencode(path.replace("%", "%%")), patterns))


def _around_task(text: str, task: str, write: Callable[[str], str]) -> str:
    """Put `task` for each {task}, and `write` the text around them. Only Slurm will know the task's number."""
    return task.join(part and write(part) for part in re.split(r"(?<!\$)\{task\}", text)) or write("")


def _thread_counts(threads: int) -> str:
    names = [name.decode() for name in thread_counts(threads, {}) if name.endswith(b"_THREADS")]
    return _THREAD_COUNTS.format(names=" ".join(names), threads=threads)


def _function(target: Target, request: JobRequest, folder: str, *, submitted: bool, sweep: bool) -> str:
    """The bash function gpud_job, which sets up the job's folder and variables, and executes its arguments."""
    lines = ["gpud_job() {", '    local gpud_command=("$@")', "    set --", f"    cd -- {quote(folder)} || exit 125"]
    lines.append(_OWN_WORKERS)
    if target.preamble:
        lines += [f"    eval {quote(target.preamble)} || exit 125", "    set +eu"]
    for name, value in request.env:
        lines.append(f"    export {name.decode()}={quote(os.fsdecode(value))} || exit 125")
    lines.append(_VARIABLES)
    if sweep:
        lines.append(_OF_SWEEP)
    if request.nodes:
        lines.append(_OF_NODES)
    if submitted:
        lines.append(_UNBUFFERED)
    if request.cpus:
        lines.append(_thread_counts(inheritance.threads_of_each(request, request.command)))
    return "\n".join([*lines, '    exec -- "${gpud_command[@]}"', "}"])


def _directive(flag: str) -> str:
    name, equals, value = flag.partition("=")
    if equals and not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def batch(
    target: Target, request: JobRequest, flags: list[str], folder: str, receipts: str, lines: dict[int, str] | None
) -> str:
    """The script for sbatch. `lines` has each task's line of a --file."""
    sweep = bool(request.array or request.file)

    def word(text: str) -> str:
        return _around_task(text, '"$SLURM_ARRAY_TASK_ID"', quote) if sweep else quote(text)

    if lines:
        cases = (f'{task}) set -- "${{SHELL:-/bin/sh}}" -c {word(line)} ;;' for task, line in lines.items())
        command = "\n".join(["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"])
    else:
        command = " ".join(["set --", *(word(os.fsdecode(each)) for each in request.command)])
    start = '(gpud_job "$@")'
    if request.nodes or request.signal:  # Slurm warns only steps
        cpus = f" --cpus-per-task={request.cpus}" if request.cpus else ""
        start = f"srun --kill-on-bad-exit=1 --export=ALL{cpus} {_AS_STEP}"
    head = "\n".join(["#!/bin/bash", *map(_directive, flags)])
    id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if sweep else "$SLURM_JOB_ID"
    end = _WITH_RECEIPT.format(folder=quote(receipts), start=start, id=id)
    function = _function(target, request, folder, submitted=True, sweep=sweep)
    return "\n\n".join([head, function, command, end])


def interactive(target: Target, request: JobRequest, flags: list[str], folder: str) -> str:
    """The script that starts srun, for a `run` or a `shell`."""
    command = join(list(map(os.fsdecode, request.command))) if request.command else '"${SHELL:-/bin/sh}"'
    start = f"cd -- {quote(folder)} &&\n    exec srun {join(flags)} \\\n        {_AS_STEP}\n"
    function = _function(target, request, folder, submitted=False, sweep=False)
    return "\n\n".join(["#!/bin/bash", function, f"set -- {command}", start])
