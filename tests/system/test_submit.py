"""Submitted jobs of real accounts, through restarts and reboots."""

import re

import pytest

from tests.support.harness import finish, until

pytestmark = pytest.mark.system

FACTS = """#!/bin/sh
id; pwd; umask; nice; cat /proc/self/limits /proc/self/oom_score_adj; ls /proc/self/fd
grep -E '^(Cap|Sig[BI]|NoNewPrivs|Seccomp)' /proc/self/status; python -c 'import sys; print(sys.prefix)'
env | grep -Ev '^(GPUD_|CUDA_|MASTER_|PET_|_=)' | sort
"""
FOREVER = "sh -c 'echo attempt $GPUD_ATTEMPT on $(opens); trap \"echo saved; exit {}\" TERM; sleep 600 & wait'"


def await_log(box, id, text):
    def own_output():
        """On a busy machine the keeper may add that it is ending what the command left behind."""
        lines = box.ok(f"gpuctl logs {id}", "alice").splitlines(keepends=True)
        return "".join(line for line in lines if "left behind" not in line)

    until(lambda: own_output() == text, f"the log of job {id} to be {text!r}")


def test_a_job_from_a_virtual_environment_runs_as_if_typed(box):
    box.write("/usr/local/bin/facts", FACTS)
    box.ok("chmod +x /usr/local/bin/facts; groupadd lab; usermod -aG lab alice")
    held = box.hold("-n 4")
    setting = "python3 -m venv --without-pip env; . env/bin/activate; cd env; umask 077; ulimit -Sn 555; ulimit -u 999"
    typed = box.ok(f"{setting}; gpuctl submit facts >/dev/null; facts; true", "alice")
    assert ("(lab)" in typed, "/home/alice/env\n" in typed) == (True, True)
    box.ok("systemctl restart gpud")
    finish(held)
    box.ok("gpuctl wait 2", "alice")
    logged = box.ok("cat ~/.local/state/gpud/logs/*-2.log", "alice").splitlines()
    # It differs in two ways: its output is not held back, and it is no part of the login.
    logged.remove("PYTHONUNBUFFERED=1")
    # The box has Docker, so the job's PATH begins with the stand-ins for that.
    logged = [re.sub(r"/usr/lib/gpud/gpuctl/runner/containers/bin/[\w-]+:", "", line) for line in logged]
    assert logged == [line for line in typed.splitlines() if not line.startswith("XDG_SESSION_")]


def test_a_submitted_job_outlives_its_session_and_the_service(box):
    box.ok(f"gpuctl submit {FOREVER.format(4)}", "alice")
    await_log(box, 1, "attempt 1 on 2\n")
    box.run("loginctl terminate-user alice")
    box.ok("systemctl stop gpud; systemctl start gpud; systemctl kill --signal KILL gpud")
    until(lambda: box.run("gpuctl cancel 1").returncode == 0)
    until(lambda: box.job(1)["ended"])
    assert (box.job(1)["exit_code"], box.job(1)["attempt"]) == (4, 1)
    until(lambda: not box.job_cgroups())
    box.ok("dpkg --purge gpud; test ! -e /var/lib/gpud")


def test_the_job_of_a_removed_account_does_not_run(box):
    held = box.hold("-n 4")
    box.ok("gpuctl submit touch /tmp/ran", "bob")
    box.ok("userdel --force bob")
    finish(held)
    until(lambda: "the account bob no longer exists" in (box.job(2)["reason"] or ""), "the job to say why")
    assert not box.path("/tmp/ran").exists()


@pytest.mark.parametrize("orderly", [True, False], ids=["shutdown", "power cut"])
def test_a_reboot(box, orderly):
    for options, status in (("", 0), ("", 1), ("-n 2 --no-restart", 0)):
        box.ok(f"gpuctl submit {options} {FOREVER.format(status)}", "alice")
    for id, minors in ((1, "2"), (2, "0"), (3, "13")):
        await_log(box, id, f"attempt 1 on {minors}\n")
    box.ok("for n in 4 5 6; do gpuctl submit -n 4 sh -c 'echo $GPUD_JOB_ID >> order'; done", "alice")
    box.shut_down() if orderly else box.close()
    box.boot()

    saved = "saved\n" * orderly
    for id, minors in ((1, "2"), (2, "0")):
        await_log(box, id, f"attempt 1 on {minors}\n{saved}attempt 2 on {minors}\n")
    assert (box.job(3)["state"], box.job(3)["reason"]) == ("lost", "the machine was restarted")
    box.ok("gpuctl cancel 1 2; gpuctl wait 4 5 6", "alice")
    assert box.ok("cat order", "alice").split() == ["4", "5", "6"]
