"""`run` and `shell` on Slurm."""

import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from typing import NoReturn

from gpuctl import terminal
from gpuctl.cli.remote import ssh_run
from gpuctl.client import job_request
from gpuctl.client.job_request import JobRequest
from gpuctl.protocol import syscalls
from gpuctl.protocol.wire import TIME_LIMIT_STATUS, Refusal
from gpuctl.remote.slurm import records, resolving, script
from gpuctl.remote.slurm.cluster import Cluster
from gpuctl.remote.slurm.shell import Shell, for_slurm, join, one_line, quote
from gpuctl.remote.ssh import transport
from gpuctl.runner import front

SSH_FAILED = 255
# A job that runs is signalled through Slurm. Before that, srun is ended, or kept from starting. A waiting job is
# cancelled too, since its srun may be on another login node.
_SIGNAL = """unset "${{!SQUEUE_@}}" "${{!SCANCEL_@}}"
jobs=$({squeue} -ah -u "$UID" -o '%A %T %k'); listed=$?
read -r id state < <(sed -n 's/ {tag}$//p' <<<"$jobs")
if [ "$state" = RUNNING ]; then {scancel} {how} "$id"; exit; fi
if {ends}; then
    rm -f -- {file}; pid=$(cat {file}.pid) && grep -qF {tag} /proc/"$pid"/cmdline && kill "$pid"
    [ -z "$id" ] || {scancel} --quiet "$id"
fi 2>/dev/null
exit $listed"""
_AWAIT_START = "for _ in {{1..10}}; do [ -e {file} ] || exit 0; sleep 0.02; done; exit 1"


def run(entry: Cluster, verb: str, request: JobRequest) -> NoReturn:
    script.check(entry.target, verb, request)
    if "SLURM_JOB_ID" in os.environ and not entry.target.host:
        why = f"cannot ask for GPUs inside Slurm's job {os.environ['SLURM_JOB_ID']}: it could wait for itself"
        raise Refusal(why, "use `srun CMD` for this job's GPUs, or `gpuctl submit` for a new job")
    cluster = resolving.cluster(entry, verb, request)
    if cluster is not entry:
        entry.close()  # sshd allows only so many sessions
    shell, target, tag = cluster.shell, cluster.target, f"gpud-{job_request.new_key()}"
    tty = ssh_run.on_terminal() and (request.nodes or 1) == 1
    flags = script.flags(target, request, resolving.model(shell, request))
    if tty:
        flags.append("--pty")
    flags += ["--kill-on-bad-exit=1", *script.extra(target, request), f"--comment={tag}"]
    probe = None  # whether Slurm would ever take it, which tells a refusal from a wait that ran out
    if request.max_wait is not None:
        probe = join(["srun", "--test-only", *(flag for flag in flags if flag != "--pty"), "true"])
        flags.append(f"--immediate={max(1, math.ceil(request.max_wait))}")
    text = script.interactive(target, request, flags, resolving.folder(shell, request))
    if request.dry_run:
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
        how = f"--signal={number}" if number else ""
        ends = number not in (signal.SIGUSR1, signal.SIGUSR2)
        programs = {name: shell.slurm(name) for name in ("squeue", "scancel")}
        return _SIGNAL.format(tag=tag, how=how, ends=str(ends).lower(), file=quote(path), **programs)

    def pass_on(number: int) -> None:
        if (result := shell.run(signalling(number))).status:
            terminal.say(f"cannot pass {signal.Signals(number).name} on to the job: {one_line(result.said)}")

    shell.at_exit(f"({signalling(None)})\nrm -f -- {quote(path)}.pid")
    ssh_log = syscalls.memfd_create("ssh")
    argv = (
        transport.command(target, f"exec bash {quote(path)}", tty=tty, log=ssh_log) if target.host else ["bash", path]
    )
    with transport.turn_to_connect(target):
        wakeup = _catch_signals()
        child = subprocess.Popen(argv, env=for_slurm(request.environment), start_new_session=not tty)
        if target.host:
            _await_start(shell, path, child, wakeup)
    status, sent = _supervise(child, wakeup, tty, pass_on)
    if target.host and status == SSH_FAILED and not shell.run(f"[ -e {quote(path)} ]").status:
        raise transport.not_connected(target, ssh_log)
    front.end_as(_exit_status(shell, tag, status, sent, probe))


def _catch_signals() -> int:
    """A pipe that gives the number of each signal to pass on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    for number in ssh_run.PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    return wakeup


def _await_start(shell: Shell, path: str, child: "subprocess.Popen[bytes]", wakeup: int) -> None:
    """Wait until ssh has logged in, which shows in the script having removed itself. A signal ends the wait."""
    deadline = time.monotonic() + shell.target.timeout
    try:
        while child.poll() is None and time.monotonic() < deadline and not select.select([wakeup], [], [], 0)[0]:
            if not shell.run(_AWAIT_START.format(file=quote(path))).status:
                return
    except Refusal:
        child.kill()
        raise


def _supervise(
    child: "subprocess.Popen[bytes]", wakeup: int, tty: bool, pass_on: Callable[[int], None]
) -> tuple[int, list[int]]:
    """Pass on signals until the child exits. Returns its status, and those signals."""
    poll, sent = select.poll(), list[int]()
    if child.returncode is None:
        poll.register(syscalls.pidfd_open(child.pid), select.POLLIN)
    poll.register(wakeup, select.POLLIN)
    poll.register(1, 0)  # srun would discard the output, and run on, when its reader has left
    try:
        while child.poll() is None:
            ready = dict(poll.poll())
            numbers = list(os.read(wakeup, 64)) if wakeup in ready else []
            if 1 in ready:
                poll.unregister(1)
                if ready[1] & select.POLLERR and not tty:
                    numbers.append(signal.SIGPIPE)
            for each in numbers:
                sent.append(int(each))
                pass_on(sent[-1])
    finally:
        child.kill()
    return child.returncode, sent


def _exit_status(shell: Shell, tag: str, status: int, sent: list[int], probe: str | None) -> int:
    """The status to exit with. srun's own failures have the same numbers as a command's, so Slurm's record decides."""
    try:
        found = [r for r in records.queue(shell, "--states=all", f"--user={shell.uid}") if r.comment == tag]
    except Refusal as refusal:
        if status:
            raise
        terminal.say(f"the command ended with status 0, but Slurm has not confirmed it: {refusal.message}")
        return 0
    if found and (found[0].state == "timeout" or found[0].reason_code == "TimeLimit"):
        return TIME_LIMIT_STATUS
    if not status:
        return 0
    if status - 128 in sent:
        return 128 - status  # minus the signal
    if found and found[0].nodes:
        return status
    # The job never started.
    if sent:
        return -sent[-1]
    would_be_accepted = probe and not shell.run(probe).status
    return 75 if would_be_accepted else 125
