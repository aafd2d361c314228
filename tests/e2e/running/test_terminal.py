"""Under an interactive bash on a real pty."""

import os
import re
import signal
import sys

import pexpect
import pytest

from tests.support.harness import PATIENCE, alive, finish, need_program, pid_in, process_state, until

PROMPT = "prompt> "
OWN_GROUP = "import os, sys; os.setpgrp(); os.execvp(sys.argv[1], sys.argv[1:])"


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


@pytest.mark.parametrize("wrapper", ["timeout 1h", f"{sys.executable} -c '{OWN_GROUP}'"], ids=["timeout", "setpgrp"])
def test_a_command_in_a_group_of_its_own_has_the_terminal(gpud, bash, wrapper):
    bash.sendline(f"gpuctl run {wrapper} sh -c 'echo $$ > pid; read x; echo got$x; read x; exit $x'")
    pid = pid_in(gpud.folder / "pid")
    bash.sendline("41")
    bash.expect_exact("got41")
    bash.sendcontrol("z")
    bash.expect_exact("Stopped")
    assert status(bash) == 128 + signal.SIGTSTP
    until(lambda: process_state(pid) == "T")
    bash.sendline("fg")
    until(lambda: process_state(pid) != "T")
    bash.sendline("9")
    assert status(bash) == 9


def test_ctrl_z_and_ctrl_c_reach_a_command_in_a_group_of_its_own(gpud, bash):
    bash.sendline("gpuctl run timeout 1h sh -c 'echo $$ > pid; exec sleep 600' | cat")
    pid = pid_in(gpud.folder / "pid")
    bash.sendcontrol("z")
    bash.expect_exact("Stopped")
    until(lambda: process_state(pid) == "T")
    bash.sendline("fg")
    until(lambda: process_state(pid) != "T")
    bash.sendintr()
    gpud.await_state(1, "failed")


@pytest.mark.parametrize("name", ["STOP", "TSTP"])
def test_a_command_that_stops_itself_gives_the_prompt_back(bash, name):
    bash.sendline(f"gpuctl run sh -c 'kill -{name} $$; exit 4'")
    bash.expect_exact("Stopped")
    assert status(bash) == 128 + signal.Signals[f"SIG{name}"]
    bash.sendline("fg")
    assert status(bash) == 4


def test_a_command_that_ignores_ctrl_z_keeps_the_terminal(gpud, bash):
    bash.sendline("gpuctl run sh -c 'trap \"\" TSTP; echo $$ > pid; read x; exit $x'")
    pid_in(gpud.folder / "pid")
    bash.sendcontrol("z")
    bash.expect_exact("^Z")
    bash.sendline("9")
    assert status(bash) == 9


def test_gpuctl_goes_on_when_someone_else_continues_its_command(gpud):
    held = gpud.start(1).hold()
    for number, stopped in ((signal.SIGSTOP, True), (signal.SIGCONT, False), (signal.SIGSTOP, True)):
        os.kill(gpud.job(1)["pid"], number)
        until(lambda stopped=stopped: (process_state(held.pid) == "T") == stopped)
    os.kill(gpud.job(1)["pid"], signal.SIGKILL)
    assert held.wait() == -signal.SIGKILL


def test_a_suspended_shell_gets_the_terminal_back(bash):
    bash.sendline("PS1=in$((6*7))'> ' gpuctl run bash --norc")
    bash.expect_exact("in42> ")
    bash.sendline("suspend")
    bash.expect_exact("Stopped")
    bash.expect_exact(PROMPT)
    bash.sendline("fg")
    bash.expect_exact("in42> ")
    bash.sendline("exit 5")
    assert status(bash) == 5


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
    bash.expect(
        r"\rgpuctl: \[\ds\] job 3 is waiting, place 2 \(a guess\): needs 1 GPU, none is free; held by [^\n\x1b]+\x1b\[K"
    )
    ahead.terminate()
    bash.expect("next in line")
    drawn = bash.before
    finish(held)
    bash.expect_exact("\r\x1b[Kstarted42")
    assert not re.search("\n", drawn + bash.before)


def test_shell_keeps_its_lease_for_background_processes(gpud, bash):
    bash.sendline("PS1='inner> ' gpuctl shell")
    bash.expect_exact("\ninner> ")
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
