"""Submitted jobs through crashes and reboots. tests/system has the orderly shutdown."""

import os
import shutil
import signal
import sys
import time

import pytest

from tests.support.harness import GPUD, alive, command_line, finish, need_root, parent_of, until
from tests.support.relay import Relay

COUNT = ("sh", "-c", "echo $GPUD_JOB_ID >> ran")


def ran(gpud):
    return list(map(int, (gpud.folder / "ran").read_text().split()))


@pytest.mark.usefixtures("both_ways")
def test_the_daemon_is_killed_with_two_running_and_one_queued(gpud):
    a, b, c = gpud.start(2).gated(), gpud.gated(), gpud.submit(*COUNT)
    pids = [gpud.await_state(id, "running")["pid"] for id in (a, b)]
    gpud.await_log(b, "attempt 1")
    waiting = gpud.spawn("wait", b, c)
    assert os.read(waiting.stderr.fileno(), 1)
    gpud.kill()
    gpud.open_gate(b, 3)
    until(lambda: not alive(pids[1]))
    gpud.start()
    assert (waiting.wait(), gpud.job(b)["exit_code"], ran(gpud)) == (3, 3, [c])
    gpud.ok("cancel", a)
    gpud.await_state(a, "cancelled")
    assert not alive(pids[0])


# The real daemon, which kills itself just before or after its first call of one function.
CRASHING = """
import functools, inspect, os, pkgutil, sys
from gpud import cli
when, name, attribute, mark = sys.argv.pop(1).split()
owner = pkgutil.resolve_name(name)
real = getattr(owner, attribute)
def crashing(*arguments, **options):
    meant = mark in repr(arguments)
    result = None if meant and when == "before" else real(*arguments, **options)
    if meant:
        os.kill(os.getpid(), 9)
    return result
setattr(owner, attribute, crashing)
del sys.argv[1]
cli.main()
"""
STEPS = [
    "after gpud.store.launches:Launches put (",
    "before gpud.store.store:Store append Queued",
    "after gpud.store.store:Store append Queued",
    "before socket send_fds (",
    "before gpud.server.workers.enforcer:Enforcer shelter (",
    "after socket send_fds (",
    "before gpud.core.scheduler.offers lease_for (",
    "before gpud.store.store:Store append Started",
    "after gpud.store.store:Store append Started",
    "after gpud.server.transport.connection:Connection _send granted",
    "before gpud.store.store:Store append Exited",
    "after gpud.store.store:Store append Ended",
]


@pytest.mark.parametrize("step", STEPS)
def test_a_crash_at_any_step_runs_the_job_exactly_once(gpud, step):
    gpud.settings["cgroups"] = True  # where they can be had
    tty = ["--tty"] if shutil.which("tmux") and "send_fds" in step else []
    gpud.prefix = [sys.executable, "-c", CRASHING, step]
    submitting = gpud.start(1).spawn("submit", *tty, *COUNT)
    assert gpud.daemon.wait() == -signal.SIGKILL
    gpud.prefix = []
    gpud.start()
    assert submitting.communicate()[0] == "1\n"
    gpud.ok("wait", 1)
    until(lambda: not any(b"gpu-keeper" in command_line(pid) for pid in gpud.processes()), "every keeper to have gone")
    assert (ran(gpud), gpud.job(1)["attempt"], gpud.job(2)) == ([1], 1, None)


def test_the_nursery_may_be_killed_and_leaves_when_idle(gpud):
    def nursery():
        return [pid for pid in gpud.processes() if command_line(pid).startswith(b"gpud-nursery")]

    resting = "from gpud import cli; from gpud.host.spawn import as_user; as_user.REST_AFTER = 3"
    gpud.prefix = [sys.executable, "-c", f"import sys; {resting}; del sys.argv[1]; cli.main()"]
    first = gpud.start(2).gated()
    gpud.await_log(first, "attempt 1")
    for pid in nursery():
        os.kill(pid, signal.SIGKILL)
    second = gpud.gated()
    gpud.await_log(second, "attempt 1")
    until(lambda: not nursery(), "it to leave")
    gpud.open_gate(first, 3)
    gpud.open_gate(second, 4)
    assert [gpud.ctl("wait", id).returncode for id in (first, second, gpud.submit("true"))] == [3, 4, 0]


SLOW_SHELTER = """
import sys, time
from gpud import cli
from gpud.server.workers.enforcer import Enforcer
def shelter(self, pid):
    while "(gpud-nursery) S" not in open(f"/proc/{pid}/stat").read():
        time.sleep(0.01)
    with open("moves", "a") as moves:
        print("children:", *open(f"/proc/{pid}/task/{pid}/children").read().split(), file=moves)
        return moves.tell() > len("children:\\n")  # the first fails
Enforcer.shelter = shelter
del sys.argv[1]
cli.main()
"""


def test_no_keeper_is_forked_before_the_nursery_is_moved_and_a_failed_move_is_tried_again(gpud):
    gpud.prefix = [sys.executable, "-c", SLOW_SHELTER]
    gpud.ok("wait", gpud.start(3).submit("--array", "1-6", "true"))
    assert (gpud.folder / "moves").read_text() == "children:\n" * 2


FALSE_ALARM = """
import sys
from gpud import cli
from gpud.store.store import Store
real, failed = Store.append, []
def append(self, batch):
    if not failed:
        real(self, batch)
    if failed or "Started" in repr(batch):
        failed.append(batch)
        raise OSError(5, "Input/output error")
Store.append = append
del sys.argv[1]
cli.main()
"""


def test_a_start_that_reached_the_disk_despite_an_error_still_runs_after_a_crash(gpud):
    gpud.prefix = [sys.executable, "-c", FALSE_ALARM]
    gpud.start(1).submit(*COUNT)
    until(lambda: "cannot be written" in gpud.ok("ls"), "the start to fail")
    gpud.kill()
    gpud.prefix = []
    gpud.start().ok("wait", 1)
    assert ran(gpud) == [1]


def test_a_submit_whose_reply_is_lost_makes_one_job(gpud):
    with Relay(gpud.start(1), loses="submit", hang_up=True) as relay:
        assert (gpud.submit("true", env=relay.env), relay.lost) == (1, True)
    assert gpud.job(2) is None


@pytest.mark.usefixtures("both_ways")
def test_after_a_power_cut_running_jobs_start_again_in_their_order(gpud):
    need_root()
    first, once, sweep = gpud.start(3).gated(), gpud.gated("--no-restart"), gpud.gated("--array", "0-1%1")
    for id in (first, once, f"{sweep}.0"):
        gpud.await_log(id, "attempt 1")
    later = [gpud.submit("-n", 3, *COUNT) for _ in range(3)]
    gpud.power_cut()
    gpud.start()
    for id in (first, f"{sweep}.0"):
        gpud.await_log(id, "attempt 1\nattempt 2\n")
    places = [gpud.job(id)["place"] for id in later]  # the sweep's second task takes one too
    assert (gpud.job(once)["state"], places) == ("lost", sorted(set(places)))
    for id in range(1, 10):
        gpud.open_gate(id)
    gpud.ok("wait", first, sweep, *later)
    assert ran(gpud) == later


def test_a_site_can_turn_restarts_off(gpud):
    need_root()
    id = gpud.start(1, restart_after_reboot=False).gated()
    gpud.await_log(id, "attempt 1")
    gpud.power_cut()
    assert gpud.start().job(id)["reason"] == "the machine was restarted"


def test_a_job_that_finished_while_the_daemon_was_away_is_not_run_again_after_a_reboot(gpud):
    need_root()
    id = gpud.start(1).gated()
    gpud.await_log(id, "attempt 1")
    gpud.kill()
    gpud.open_gate(id, 3)
    until(lambda: (gpud.state / f"receipts/{id}.1").read_text().strip("\0"))
    gpud.power_cut()
    job = gpud.start().job(id)
    assert (job["state"], job["exit_code"], job["attempt"]) == ("failed", 3, 1)


@pytest.mark.parametrize("new_boot_id", [True, False])
def test_a_job_that_exits_cleanly_at_shutdown_starts_again(gpud, new_boot_id):
    need_root()
    id = gpud.start(1).gated(script="trap 'exit 0' TERM")
    gpud.await_log(id, "attempt 1")
    command = gpud.job(id)["pid"]
    keeper = parent_of(command)
    gpud.stop()
    for pid in (command, keeper):
        os.kill(pid, signal.SIGTERM)
    until(lambda: not alive(keeper), "the keeper to let the machine go down")
    if new_boot_id:
        gpud.new_boot_id()
    gpud.start().await_log(id, "attempt 2")


def test_the_journal_holds_no_environment_and_one_is_stored_once(gpud):
    held = gpud.start(1).hold()
    ids = [gpud.submit("echo", n, env=gpud.env | {"TOKEN": "hunter2"}) for n in range(3)]
    (stored,) = (gpud.state / "launches").iterdir()
    assert (b"hunter2" in stored.read_bytes(), stored.stat().st_mode & 0o777) == (True, 0o600)
    assert "hunter2" not in gpud.run([GPUD, "journal", "--state-dir", gpud.state]).stdout

    def restart_a_week_later():
        gpud.stop()
        os.utime(stored, (0, stored.stat().st_mtime - 8 * 86400))
        (stale := stored.with_name("stale")).touch()
        os.utime(stale, (0, 0))
        gpud.start()
        until(lambda: not stale.exists())

    restart_a_week_later()
    finish(held)
    gpud.ok("wait", *ids)
    restart_a_week_later()
    until(lambda: not stored.exists())
    assert "only a week" in gpud.ctl("retry", ids[0]).stderr


def test_a_job_that_finishes_on_a_full_disk_is_not_run_again_after_a_power_cut(gpud, fill_disk):
    id = gpud.start(1).gated()
    gpud.await_log(id, "attempt 1")
    filler, _ = fill_disk()
    gpud.open_gate(id, 3)
    assert gpud.ctl("wait", id).returncode == 3
    gpud.power_cut()
    filler.unlink()
    assert (gpud.start().job(id)["exit_code"], gpud.job(id)["attempt"]) == (3, 1)


def test_the_daemons_absence_is_not_charged_to_a_job(gpud):
    id = gpud.start(1).gated()
    gpud.await_log(id, "attempt 1")
    pid = gpud.job(id)["pid"]
    gpud.kill()
    gpud.open_gate(id)
    until(lambda: not alive(pid))
    later = time.time() + 1.5
    until(lambda: time.time() > later)
    assert gpud.start().await_state(id, "done")["ended"] < later
