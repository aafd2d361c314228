"""`submit`, `run` and `shell` on Slurm."""

import json
import math
import os
import select
import signal
import subprocess
import zlib
from collections.abc import Callable
from typing import NoReturn

from gpuctl import asking, client, options, submitting, terminal
from gpuctl.remote import hosts, placing, reach, running, ssh
from gpuctl.remote.slurm import records, script, shapes
from gpuctl.remote.slurm.cluster import Cluster
from gpuctl.remote.slurm.shell import Shell, environment, join, one_line, quote
from gpuctl.runner import command, front
from gpuctl.units import readable, shortened
from gpuctl.wire import TIME_LIMIT_STATUS, Refusal

KEEP_DAYS = 90
# Whoever makes the job's folder calls sbatch. A request that is repeated after a lost connection gets the answer.
_SUBMIT = """trap '' HUP PIPE
cd -- {folder} && (umask 077; mkdir -p -- {receipts} {logs}) && mkdir -p -- {output} || exit
[ -w {output} ] || [ -w {log} ] || {{ echo "you may not write its log in" {output} >&2; exit 1; }}
own={receipts}/{key}
if mkdir -m 700 -- "$own" 2>/dev/null; then
    printf %s {note} >"$own/note" || exit
    printf %s {script} | sbatch --parsable {flags} >"$own/id" 2>"$own/said" &&
        ln -sfn {key} {receipts}/"$(cut -d ';' -f 1 "$own/id")"
    echo $? >"$own/status"
    find {receipts} -mindepth 1 -maxdepth 1 -mtime +{days} -exec rm -rf -- {{}} + 2>/dev/null
fi
[ -d "$own" ] || mkdir -- "$own" || exit
for _ in {{1..200}}; do [ -s "$own/status" ] && break; sleep 0.1; done
cat "$own/id"; cat "$own/said" >&2
[ -s "$own/status" ] || exit 75
[ -s "$own/id" ]"""
# A job that runs is signalled through Slurm. Before that, srun is ended, or kept from starting.
_SIGNAL = """id=$(squeue -ah -u "$UID" -t R -o '%A %k' | sed -n 's/ {tag}$//p')
if [ -n "$id" ]; then scancel {how} "$id"; elif {ends}; then
    rm -f -- {file}; pid=$(cat {file}.pid) && grep -qF {tag} /proc/"$pid"/cmdline && kill "$pid"
fi"""


def _folder(shell: Shell, values: options.Values) -> str:
    wanted = hosts.folders(shell.target, values["chdir"])
    paths = [shell.home + path[1:] if path.startswith("~") else path for path in map(os.fsdecode, wanted)]
    found = shell.run("".join(f'cd -- {quote(path)} && printf %s "$PWD" && exit; ' for path in paths))
    if found.status:
        refusal = hosts.no_folder(wanted[0])
        raise Refusal(f"on {shell.target.name}: {refusal.message}", refusal.hint)
    return os.fsdecode(found.out)


def _model(shell: Shell, values: options.Values) -> str | None:
    """--type takes part of a name in any case, and Slurm only the whole."""
    if not values["type"]:
        return None
    text, models = values["type"][0], sorted({row[1] for row in shapes.nodes(shell)[1]})
    fitting = [model for model in models if text.lower() in model.lower()]
    fitting = [model for model in fitting if model.lower() == text.lower()] or fitting
    if len(fitting) > 1:
        raise script.cannot(f"--type {text}", "name one of " + ", ".join(fitting), ": it fits several models")
    if not (fitting or text.isprintable()):
        raise script.cannot("that --type", "name one of " + ", ".join(models))
    return fitting[0] if fitting else text


def _dependency(cluster: Cluster, values: options.Values) -> list[str]:
    """Slurm may have forgotten a job that has ended, so those are settled here."""
    terms = []
    for name, kind in (("after", "afterok"), ("after_any", "afterany")):
        for where in reach.beside(submitting.before(values, name), cluster.name):
            job, task = cluster.call("show", where)["job"], where["task"]
            if job["ended"] is None:
                terms.append(f"{kind}:{where['job']}" + ("" if task is None else f"_{task}"))
            elif name == "after" and job["state"] != "done":
                why = f"cannot run it after job {cluster.name}:{where['job']}, which has ended ({job['state']})"
                raise Refusal(why, "nothing was submitted; --after-any follows a job however it ends")
    return ["--dependency=" + ",".join(terms), "--kill-on-invalid-dep=yes"] if terms else []


def submit(cluster: Cluster, values: options.Values, words: list[str]) -> None:
    script.check(cluster.target, "submit", values)
    argv = list(map(os.fsencode, words))
    lines, spans = submitting.tasks(values, argv, command.original_environment())
    _, limit = values["array"] or (None, None)
    array = placing.array_text(tasks := placing.ranges(spans or [], limit), limit)
    shell, target, key = cluster.shell, cluster.target, asking.new_key()
    folder, logs = _folder(shell, values), f"{shell.state}/logs"
    if output := values["output"]:
        output = shell.home + output[1:] if output.startswith("~/") else os.path.join(folder, output)
        log = script.log_pattern(output, bool(tasks))
    else:
        log = script.log_pattern(f"{logs}/{target.name}-", False) + ("%A.%a.log" if tasks else "%j.log")
    flags = script.flags(target, values, words, _model(shell, values))
    flags += [f"--output={log}", "--open-mode=append", *[f"--array={array}"] * bool(tasks)]
    flags += [*["--no-requeue"] * values["no_restart"], *_dependency(cluster, values), *script.extra(target, values)]
    every = list(map(os.fsdecode, zlib.decompress(lines).split(b"\0"))) if lines else []
    picked = {task: every[task] for span in tasks for task in span} if lines else None
    text = script.batch(target, values, flags, folder, f"{shell.receipts}/{key}", picked or words)
    if values["dry_run"]:
        terminal.emit(os.fsencode(text))
        return

    note = {"log": log, "cwd": folder, "array": array, "name": flags[0].partition("=")[2], "submitted": shell.now}
    note["command"] = list(map(readable, shortened(argv or [b"--file", os.fsencode(values["file"])])))
    note |= {"user": shell.user, "demand": shapes.demand(values)}
    note |= {name: [where["job"] for where in submitting.before(values, name)] for name in ("after", "after_any")}
    parts = {"folder": folder, "receipts": shell.receipts, "logs": logs, "log": output or logs}
    parts["output"] = os.path.dirname(output) if output else logs
    parts |= {"note": json.dumps(note), "script": text}
    # The options are on the command line too, or a variable such as SBATCH_PARTITION would overrule them.
    request = _SUBMIT.format(key=key, days=KEEP_DAYS, flags=join(flags), **{k: quote(v) for k, v in parts.items()})
    terminal.emit(f"{target.name}:{_sbatch(cluster, request)}\n")


def _sbatch(cluster: Cluster, request: str) -> int:
    try:
        result = cluster.shell.run(request)
    except client.Unanswered as first:
        try:
            result = cluster.shell.run(request)
        except Refusal:
            raise submitting.in_doubt(first, cluster.name) from None
    said, id = one_line(result.said), result.out.strip().rpartition(b"\n")[2].partition(b";")[0]
    if result.status == 75 or (result.status and "timed out" in said):
        raise submitting.in_doubt(Refusal(f"cannot tell what Slurm did: {said or 'sbatch hangs'}"), cluster.name)
    if result.status or not id.isdigit():
        why = said or f"sbatch gave no id: {readable(result.out).strip()}"
        raise Refusal(f"cannot submit to {cluster.name}: {why}", "--dry-run prints what Slurm was asked")
    if said:
        terminal.say(said)
    return int(id)


def run(cluster: Cluster, verb: str, values: options.Values, words: list[str]) -> NoReturn:
    script.check(cluster.target, verb, values)
    if "SLURM_JOB_ID" in os.environ and not cluster.target.host:
        why = f"cannot ask for GPUs inside Slurm's job {os.environ['SLURM_JOB_ID']}: it could wait for itself"
        raise Refusal(why, "use `srun CMD` for this job's GPUs, or `gpuctl submit` for a new job")
    shell, target, tag = cluster.shell, cluster.target, f"gpud-{asking.new_key()}"
    tty = running.on_terminal() and (values["nodes"] or 1) == 1
    flags = [*script.flags(target, values, words or ["shell"], _model(shell, values)), *["--pty"] * tty]
    flags += ["--kill-on-bad-exit=1", *script.extra(target, values), f"--comment={tag}"]
    probe = None  # whether Slurm would ever take it, which tells a refusal from a wait that ran out
    if values["max_wait"] is not None:
        probe = join(["srun", "--test-only", *(flag for flag in flags if flag != "--pty"), "true"])
        flags.append(f"--immediate={max(1, math.ceil(values['max_wait']))}")
    text = script.interactive(target, values, flags, _folder(shell, values), words)
    if values["dry_run"]:
        terminal.emit(os.fsencode(text))
        os._exit(0)

    # srun needs the user's streams to itself, so it gets a session of its own, and its script from a file. That
    # carries the login shell's environment: a second login would print its banner among the job's output.
    path = f"{shell.receipts}/{tag}"
    body = quote(f'rm -- "$0" && echo $$ >"$0.pid" || exit\n{text}')
    own = "{ export -p; declare -fx; }" if target.host else ":"
    store = f"umask 077; mkdir -p -- {quote(shell.receipts)} && {{ {own}; printf %s {body}; }} >{quote(path)}"
    shell.must(store, "write the job's script")

    def signalling(number: int | None) -> str:
        how, ends = f"--signal={number}" if number else "", number not in (signal.SIGUSR1, signal.SIGUSR2)
        return _SIGNAL.format(tag=tag, how=how, ends=str(ends).lower(), file=quote(path))

    shell.at_exit(f"{signalling(None)}\nrm -f -- {quote(path)}.pid")
    argv = ssh.command(target, f"exec bash {quote(path)}", tty=tty) if target.host else ["bash", path]
    status, sent = _supervise(argv, tty, lambda number: shell.run(signalling(number)))
    front.end_as(_verdict(shell, tag, status, sent, probe))


def _supervise(argv: list[str], tty: bool, pass_on: Callable[[int], object]) -> tuple[int, list[int]]:
    """Its status, and the signals that were passed on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (wakeup, waker), poll, sent = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), select.poll(), list[int]()
    signal.set_wakeup_fd(waker)
    for number in running.PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    child = subprocess.Popen(argv, env=environment(), start_new_session=not tty)
    poll.register(os.pidfd_open(child.pid), select.POLLIN)
    poll.register(wakeup, select.POLLIN)
    poll.register(1, 0)  # srun would discard the output, and run on, when its reader has left
    try:
        while child.poll() is None:
            ready = dict(poll.poll())
            numbers = list(os.read(wakeup, 64)) if wakeup in ready else []
            if 1 in ready:
                poll.unregister(1)
                numbers += [signal.SIGPIPE] * bool(ready[1] & select.POLLERR and not tty)
            for each in numbers:
                sent.append(int(each))
                pass_on(sent[-1])
    finally:
        child.kill()
    return child.returncode, sent


def _verdict(shell: Shell, tag: str, status: int, sent: list[int], probe: str | None) -> int:
    """srun's own failures and the command's share their numbers. Slurm's record tells them apart."""
    try:
        found = [r for r in records.queue(shell, "--all", "--states=all", f"--user={shell.uid}") if r.comment == tag]
    except client.Away:
        if status:
            raise
        return 0  # ssh and srun both saw it through
    if found and (found[0].state == "timeout" or "TimeLimit" in (found[0].reason or "")):
        return TIME_LIMIT_STATUS
    if not status:
        return 0
    if status - 128 in sent or (sent and not (found and found[0].nodes)):
        return -(status - 128 if status - 128 in sent else sent[-1])
    if not (found and found[0].nodes):
        return 75 if probe and not shell.run(probe).status else 125
    return status
