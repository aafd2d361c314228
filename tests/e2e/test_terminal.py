"""Under an interactive bash on a real pty."""

import os
import re
import signal
import sys

import pexpect
import pytest

from tests.support.harness import PATIENCE, alive, finish, need_program, pid_in, process_state, until

PROMPT = "prompt> "


@pytest.fixture
def bash(gpud):
    need_program("bash")
    gpud.start(1)
    env = gpud.env | {"PS1": PROMPT, "TERM": "xterm", "SHELL": "/bin/sh", "HISTFILE": ""}
    shell = pexpect.spawn("bash", ["--norc"], env=env, cwd=gpud.folder, encoding="utf-8", timeout=PATIENCE)
    shell.delaybeforesend = None
    shell.expect_exact(PROMPT)
    yield shell
    shell.close(force=True)


def status(bash):
    bash.expect_exact(PROMPT)
    bash.sendline("echo status=$?")
    bash.expect(r"status=(\d+)")
    code = int(bash.match[1])
    bash.expect_exact(PROMPT)
    return code


def test_pdb(gpud, bash):
    (gpud.folder / "bug.py").write_text("x = 6\nbreakpoint()\nraise SystemExit(x)\n")
    bash.sendline(f"gpuctl run -- {sys.executable} bug.py")
    bash.expect_exact("(Pdb) ")
    bash.sendline("p x * 7")
    bash.expect_exact("42")
    bash.sendline("continue")
    assert status(bash) == 6


COUNT_INTERRUPTS = """
import signal
watched = {signal.SIGINT, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("ready", flush=True)
senders = []
while (info := signal.sigwaitinfo(watched)).si_signo == signal.SIGINT:
    senders.append(info.si_pid)
    print("got", len(senders), flush=True)
print("senders", senders)
"""


def test_ctrl_c_is_delivered_once(gpud, bash):
    (gpud.folder / "count.py").write_text(COUNT_INTERRUPTS)
    bash.sendline(f"gpuctl run -- {sys.executable} count.py")
    bash.expect_exact("ready")
    for number in range(1, 6):
        bash.sendintr()
        bash.expect_exact(f"got {number}")
    # This goes the same way as a passed-on interrupt would, and so comes after any.
    os.kill(os.tcgetpgrp(bash.child_fd), signal.SIGRTMIN)
    bash.expect_exact("senders [0, 0, 0, 0, 0]")
    assert status(bash) == 0


def test_ctrl_c_breaks_a_shell_loop(gpud, bash):
    bash.sendline("for i in 1 2; do gpuctl run sh -c 'echo run$((6*7)); exec sleep 600'; done")
    bash.expect_exact("run42")
    bash.sendintr()
    assert status(bash) == 130
    assert gpud.job(2) is None


def test_ctrl_z_and_fg(gpud, bash):
    bash.sendline("gpuctl run sh -c 'echo $$ > pid; read x; exit $x'")
    pid = pid_in(gpud.folder / "pid")
    bash.sendcontrol("z")
    bash.expect_exact("Stopped")
    until(lambda: process_state(pid) == "T")
    assert gpud.job(1)["state"] == "running"
    bash.sendline("fg")
    until(lambda: process_state(pid) != "T")
    bash.sendline("9")
    bash.expect_exact(PROMPT)
    assert status(bash) == 9


def test_a_stopped_job_can_be_cancelled(gpud, bash):
    bash.sendline("gpuctl run sh -c 'echo $$ > pid; exec sleep 600'")
    pid_in(gpud.folder / "pid")
    bash.sendcontrol("z")
    bash.expect_exact("Stopped")
    gpud.ok("cancel", 1)
    assert gpud.await_state(1, "cancelled")["signal"] == signal.SIGTERM


def test_nohup_survives_a_hang_up(gpud, bash):
    os.mkfifo(gpud.folder / "go")
    bash.sendline("nohup gpuctl run sh -c 'echo $$ > pid; read x < go; exit $x' &")
    pid = pid_in(gpud.folder / "pid")
    bash.sendline("nohup gpuctl run touch second &")
    gpud.await_state(2, "queued")
    bash.ptyproc.fileobj.close()
    until(lambda: not alive(bash.pid))
    os.killpg(os.getpgid(pid), signal.SIGHUP)
    (gpud.folder / "go").write_text("3\n")
    assert gpud.await_state(1, "failed")["exit_code"] == 3
    gpud.await_state(2, "done")


@pytest.mark.parametrize("how", ["", "exec "])
def test_a_hang_up_ends_a_job_without_nohup(gpud, bash, how):
    bash.sendline(how + "gpuctl run sh -c 'echo $$ > pid; exec sleep 600'")
    pid_in(gpud.folder / "pid")
    bash.ptyproc.fileobj.close()
    assert gpud.await_state(1, "failed")["signal"] == signal.SIGHUP


def test_waiting_is_one_live_line(gpud, bash):
    held = gpud.hold()
    ahead = gpud.queue("true")
    bash.sendline("gpuctl run echo started$((6*7))")
    bash.expect(r"\rgpuctl: \[\ds\] job 3 is waiting, place 2: 0 of 1 free; held by \S+ #1\x1b\[K")
    ahead.terminate()
    bash.expect("next in line")
    drawn = bash.before
    finish(held)
    bash.expect_exact("\r\x1b[Kstarted42")
    assert not re.search("\n", drawn + bash.before)


def test_shell_keeps_its_lease_for_background_processes(gpud, bash):
    bash.sendline("PS1='inner> ' gpuctl shell")
    bash.expect_exact("\rinner> ")
    bash.sendline("echo gpus=$GPUD_GPUS; sleep 600 > /dev/null 2>&1 & echo $! > pid")
    bash.expect_exact("gpus=0")
    pid = pid_in(gpud.folder / "pid")
    bash.sendline("exit 5")
    bash.expect_exact(f"keeps its GPUs until its background processes end: sleep (pid {pid})")
    assert status(bash) == 5

    gpud.kill()
    waiter = gpud.start().queue("true")
    assert alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert waiter.wait() == 0
    assert gpud.job(1)["exit_code"] == 5
