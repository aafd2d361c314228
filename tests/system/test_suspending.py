"""Suspended jobs, and those on the move, through restarts, upgrades and shutdowns."""

import json

import pytest

from tests.support.harness import PATIENCE, until
from tests.system.conftest import CUDA_COMMAND

pytestmark = pytest.mark.system


def submit(box, options=""):
    """A job of alice's on GPU 0. It checks its GPU memory and exits once ~/gate is there."""
    id = int(box.ok(f"gpuctl submit --gpu-ids 0 -o log {options} {CUDA_COMMAND} --gate gate --save", "alice"))
    log = box.path("/home/alice/log")
    until(lambda: log.exists() and log.read_text(), "the job to fill its memory")
    return id


def await_step(box, id, step):
    until(lambda: (box.job(id)["suspension"] or {}).get("step") == step, f"job {id} to be {step or 'running'}")


def suspend_problem(box):
    return json.loads(box.ok("gpuctl limits --json"))["suspend"]["problem"]


def finish(box, id):
    box.ok(f"touch gate && gpuctl wait {id}", "alice")
    assert (box.job(id)["attempt"], "ok" in box.ok("cat log", "alice").splitlines()) == (1, True)


@pytest.mark.parametrize(("event", "enforce"), [("restart", "fence"), ("restart", "lock"), ("reinstall", "lock")])
def test_a_new_daemon_at_each_step(box, package, event, enforce):
    def replace_daemon():
        before = box.service("MainPID")
        if event == "restart":
            box.ok("systemctl restart gpud")
        else:
            assert box.dpkg_install(package).returncode == 0
        assert box.service("MainPID") not in ("0", before)

    def within(verb, call):
        with box.driver.hold(call, "midway") as gate:
            box.ok(f"gpuctl {verb} {id}", "alice")
            caller = gate.wait()
            replace_daemon()
            assert box.ok(f"ps -o user= {caller}") == "alice\n"

    box.configure(f'enforce = "{enforce}"')
    id = submit(box)
    within("suspend", "Checkpoint")
    await_step(box, id, "suspended")
    replace_daemon()
    assert "frozen 1" in box.ok(f"cat /sys/fs/cgroup/gpud.slice/gpud-jobs.scope/job-{id}/cgroup.events")
    assert box.ok("gpuctl run --gpu-ids 0 --time 1m opens", "bob") == "2"
    within("resume", "Restore")
    await_step(box, id, None)
    assert box.ok(f"gpuctl exec {id} opens", "alice") == "2"
    finish(box, id)
    assert box.driver.results("Checkpoint") == box.driver.results("Restore") == [0]


def test_a_reload_of_systemd_neither_thaws_a_job_nor_opens_its_fence(box):
    id = submit(box)
    box.ok(f"gpuctl suspend --wait {id}", "alice")
    box.ok("systemctl daemon-reload && systemctl daemon-reexec")
    cgroup = f"/sys/fs/cgroup/gpud.slice/gpud-jobs.scope/job-{id}"
    assert "frozen 1" in box.ok(f"cat {cgroup}/cgroup.events")
    box.ok(f"echo 0 > {cgroup}/cgroup.freeze")
    assert box.ok(f"echo $$ > {cgroup}/cgroup.procs && /usr/local/bin/opens") == ""
    box.ok(f"gpuctl resume --wait {id}", "alice")
    finish(box, id)


def test_removing_the_package_warns_of_a_suspended_job_that_can_go_on_once_it_is_back(box, package):
    id = submit(box)
    box.ok(f"gpuctl suspend --wait {id}", "alice")
    assert "they stay suspended until gpud is installed again" in box.ok("dpkg --remove gpud 2>&1")
    assert box.dpkg_install(package).returncode == 0
    box.ok(f"gpuctl resume --wait {id}", "alice")
    finish(box, id)
    assert "suspended" not in box.ok("dpkg --remove gpud 2>&1")


@pytest.mark.parametrize("enforce", ["fence", "lock"])
def test_the_check_passes_under_sudo(box, enforce):
    box.configure(f'enforce = "{enforce}"')
    box.write("/etc/sudoers.d/alice", "alice ALL = NOPASSWD: /usr/bin/gpud\n")
    assert "has not passed" in suspend_problem(box)
    assert "is proved" in box.ssh("sudo gpud check --suspend")
    assert suspend_problem(box) is None
    assert box.driver.results("Restore") == [0] * 4
    assert {call.uid for call in box.driver.calls()} == {int(box.ok("id -u alice"))}


def test_a_shutdown_ends_frozen_jobs_and_the_submitted_one_starts_again(box):
    id = submit(box, "--grace 2s")  # its handler waits for the GPU in vain
    run = box.start(f"gpuctl run --grace 10m {CUDA_COMMAND}", "bob")
    until(lambda: box.listing()["gpus"][1]["processes"], "the run to fill its memory")
    box.ok(f"gpuctl suspend --wait {id} {id + 1}")
    box.shut_down()
    run.wait(PATIENCE)

    box.boot()
    assert f"ending job {id}, which is suspended" in box.ok("journalctl --unit gpud-shutdown")
    until(lambda: (box.job(id)["state"], box.job(id)["attempt"]) == ("running", 2), "the job to start again")
    assert (box.job(id)["suspension"], box.job(id + 1)["state"]) == (None, "lost")
