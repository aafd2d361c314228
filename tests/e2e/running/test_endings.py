"""However a job ends, the next starts only when all of its processes are gone."""

import os
import signal
import sys
import time

import pytest

from tests.support.chance import seeded
from tests.support.harness import (
    alive,
    assert_refused,
    finish,
    line_from,
    parent_of,
    pid_in,
    process_state,
    until,
)

pytestmark = pytest.mark.usefixtures("both_ways")

# A daemon of the job's: another session, no parent, and deaf to SIGTERM, which it only notes.
STUBBORN = (
    "(setsid {env} sh -c 'trap \"echo >> termed\" TERM; echo $$ > stray; while :; do sleep 0.05; done' >&- 2>&- &)"
)
IS_STRAY_GONE = "case $(cut -d' ' -f3 /proc/$(cat stray)/stat 2>/dev/null) in ''|Z) echo gone;; *) echo alive;; esac"


@pytest.mark.parametrize("victims", ["command", "gpuctl", "keeper", "group"])
def test_kill_9_starts_the_next_job_once_every_process_is_gone(gpud, victims):
    # No poll comes during the test, so only the deaths themselves can start the waiter.
    gpud.start(1, poll="1h")
    stubborn = STUBBORN.format(env="" if victims == "group" else "env -i PATH=$PATH")
    held = gpud.hold("--grace", "10m", script=f"echo $$ > command; {stubborn}")
    stray, command = pid_in(gpud.folder / "stray"), pid_in(gpud.folder / "command")
    waiter = gpud.queue("sh", "-c", IS_STRAY_GONE)
    try:
        target = {"command": command, "gpuctl": held.pid, "keeper": parent_of(command), "group": -held.pid}
        os.kill(target[victims], signal.SIGKILL)
        until((gpud.folder / "termed").exists, "SIGTERM")
        assert [gpud.job(id)["state"] for id in (1, 2)] == ["ending", "queued"]
    finally:
        os.kill(stray, signal.SIGKILL)
    assert waiter.communicate()[0] == "gone\n"
    assert not alive(command)
    assert gpud.job(1)["state"] == ("failed" if victims == "command" else "lost")
    assert held.wait() == (-signal.SIGTERM if victims == "keeper" else -signal.SIGKILL)


def test_leftovers_are_ended_with_a_message(gpud):
    result = gpud.start(1).ctl("run", "--grace", "0.2s", "sh", "-c", STUBBORN.format(env="") + "; exit 3")
    stray = pid_in(gpud.folder / "stray")
    assert result.returncode == 3
    assert "that the command left behind" in result.stderr
    assert f"sh (pid {stray})" in result.stderr
    assert not alive(stray)
    assert gpud.job(1)["exit_code"] == 3


def test_a_neighbour_of_gpuctl_is_not_the_jobs(gpud):
    script = "sleep 600 >&- 2>&- & echo $! > neighbour; exec gpuctl run sh -c 'echo $$ > command; exec sleep 600'"
    job = gpud.start(1).popen(["sh", "-c", script])
    os.kill(parent_of(pid_in(gpud.folder / "command")), signal.SIGKILL)
    gpud.await_state(1, "lost")
    job.wait()
    assert alive(pid_in(gpud.folder / "neighbour"))


def test_cancel_gives_the_job_its_grace_period(gpud):
    script = "trap 'echo saving; read go; sleep 0.1 && exit 7' TERM; echo ready; sleep 600 & wait"
    job = gpud.start(1).spawn("run", "--grace", "10m", "sh", "-c", script, stdin=-1)
    line_from(job.stdout)
    assert gpud.ok("cancel", 1) == ""
    assert line_from(job.stdout) == "saving"
    assert gpud.job(1)["state"] == "ending"
    assert "cancelled by" in finish(job, 7)
    assert (gpud.job(1)["state"], gpud.job(1)["exit_code"]) == ("cancelled", 7)
    assert "already ended" in gpud.ctl("cancel", 1).stderr


@pytest.mark.parametrize(("grace", "options"), [("0.2s", []), ("10m", ["--force"])])
def test_sigkill_follows(gpud, grace, options):
    held = gpud.start(1).hold("--grace", grace, script="trap '' TERM")
    gpud.ok("cancel", 1)
    gpud.ok("cancel", *options, 1)
    assert held.wait() == -signal.SIGKILL
    assert gpud.states() == ["free"]


def test_a_job_that_forks_without_end_is_still_ended(gpud):
    hopper = "import os, signal\nsignal.signal(15, signal.SIG_IGN)\nfor _ in range(200000): os.fork() and os._exit(0)"
    result = gpud.start(1).ctl("run", "--grace", "0", sys.executable, "-S", "-c", hopper)
    assert result.returncode == 0
    assert (gpud.job(1)["state"], gpud.states()) == ("done", ["free"])


def test_time_limit(gpud):
    result = gpud.start(1).ctl("run", "--time", "0.3s", "sleep", "600")
    assert (result.returncode, result.stderr) == (124, "gpuctl: ending job 1: it reached its time limit of 0.3s\n")
    assert (gpud.job(1)["state"], gpud.job(1)["signal"]) == ("timeout", signal.SIGTERM)


def test_cancelling_a_waiter(gpud):
    gpud.start(1).hold()
    waiter = gpud.queue("touch", "ran")
    result = gpud.ctl("cancel", 99, waiter.job)
    assert_refused(result, 1, "cannot find job 99")
    assert "job 2 did not start: cancelled by" in waiter.communicate()[1]
    assert waiter.returncode == 125
    assert not (gpud.folder / "ran").exists()


def test_ctrl_c_while_waiting(gpud):
    held = gpud.start(1).hold()
    waiter = gpud.queue("touch", "ran")
    os.killpg(waiter.pid, signal.SIGINT)
    assert (waiter.communicate(), waiter.returncode) == (("", ""), -signal.SIGINT)
    gpud.await_state(2, "cancelled")
    finish(held)
    assert gpud.states() == ["free"]
    assert not (gpud.folder / "ran").exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_with_the_offer_already_made(gpud, send):
    held = gpud.start(1).hold()
    waiter = gpud.queue("touch", "ran")
    os.kill(waiter.pid, signal.SIGSTOP)
    finish(held)
    until(lambda: gpud.listing()["gpus"][0]["jobs"] == [2], "the offer")
    send(waiter.pid, signal.SIGINT)
    os.kill(waiter.pid, signal.SIGCONT)
    waiter.communicate()
    gpud.await_state(2, "cancelled")
    gpud.await_gpus("free")
    assert not (gpud.folder / "ran").exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_around_the_instant_of_the_grant(gpud, send):
    gpud.start(1)
    chance, longest_delay, early, late = seeded(), 0.012, 0, 0
    while early + late < 20 or min(early, late) < 3:
        assert early + late < 60, f"the race was missed: {early} signals came before the grant, and {late} after it"
        held = gpud.hold()
        waiter = gpud.queue("sleep", "600")
        held.stdin.write("0\n")
        held.stdin.flush()
        time.sleep(chance.uniform(0, longest_delay))
        send(waiter.pid, signal.SIGINT)
        # The pipes close only when no process of the job is left to run anything.
        assert (waiter.communicate(), waiter.returncode) == (("", ""), -signal.SIGINT)
        until(lambda: not gpud.listing()["jobs"])
        gpud.await_gpus("free")
        # The delays close in on the instant of the grant, however fast the machine is.
        if gpud.job(waiter.job)["started"]:
            late += 1
            longest_delay /= 1.5
        else:
            early += 1
            longest_delay = min(1.5 * longest_delay, 1)


def test_a_stopped_waiter_is_passed_over_and_keeps_its_place(gpud):
    held = gpud.start(1).hold()
    stopped = gpud.queue("sh", "-c", "echo stopped >> order")
    os.killpg(stopped.pid, signal.SIGSTOP)
    until(lambda: process_state(stopped.pid) == "T")
    passing = gpud.queue("sh", "-c", "echo; read status; exit $status", stdin=-1)
    last = gpud.queue("sh", "-c", "echo last >> order")
    finish(held)
    line_from(passing.stdout)
    assert "stopped" in gpud.job(stopped.job)["reason"]

    os.killpg(stopped.pid, signal.SIGCONT)
    until(lambda: "stopped" not in gpud.job(stopped.job)["reason"])
    finish(passing)
    assert (stopped.wait(), last.wait()) == (0, 0)
    assert (gpud.folder / "order").read_text() == "stopped\nlast\n"


def test_a_stray_with_no_environment_is_found_after_its_whole_group_is_killed(gpud):
    held = gpud.start(1, poll="20ms").hold("--grace", "0", script=STUBBORN.format(env="env -i PATH=$PATH"))
    stray = pid_in(gpud.folder / "stray")
    try:
        # Many polls pass during this.
        assert gpud.ctl("run", "--max-wait", "0.5s", "true").returncode == 75
        waiter = gpud.queue("sh", "-c", IS_STRAY_GONE)
        os.killpg(held.pid, signal.SIGKILL)
        assert waiter.communicate()[0] == "gone\n"
    finally:
        if alive(stray):
            os.kill(stray, signal.SIGKILL)


def test_killing_the_command_of_a_stopped_job_frees_its_gpu(gpud):
    held = gpud.start(1).hold()
    os.killpg(held.pid, signal.SIGSTOP)
    os.kill(gpud.job(1)["pid"], signal.SIGKILL)
    assert gpud.await_state(1, "failed")["signal"] == signal.SIGKILL


def test_a_full_stderr_does_not_keep_the_gpu(gpud):
    script = "cat /dev/zero >&2 & until grep -q ') S' /proc/$!/stat; do :; done; exit 3"
    job = gpud.start(1).spawn("run", "sh", "-c", script)
    assert gpud.await_state(1, "failed")["exit_code"] == 3
    assert "that the command left behind: cat" in job.communicate()[1]


def test_a_cancelled_script_does_not_go_on_to_its_next_line(gpud):
    gpud.start(1)
    steps = "for n in $(seq 60); do (sh -c 'echo >>begun; exec sleep 600'; echo >>went-on) & done; wait"
    job = gpud.submit("sh", "-c", steps)
    until(lambda: (begun := gpud.folder / "begun").exists() and len(begun.read_text()) == 60)
    gpud.ok("cancel", job)
    gpud.await_state(job, "cancelled")
    assert not (gpud.folder / "went-on").exists()
