"""The three levels. `opens` prints the minors that it may open; GPUs 0 to 3 have the minors 2, 0, 3 and 1."""

import pytest

from tests.support.harness import assert_refused, finish, line_from, until

pytestmark = pytest.mark.system

BOTH = "sh -c 'opens; echo \" as $CUDA_VISIBLE_DEVICES\"'"


def test_fence(box):
    assert box.ok(f"gpuctl run --gpu-ids 0 {BOTH}", "alice") == "2 as 0\n"
    assert box.ok(f"gpuctl run --gpu-ids 2,3 {BOTH}", "alice") == "13 as 0,1\n"
    assert box.ok("gpuctl run --gpu-ids 2 env CUDA_VISIBLE_DEVICES=0,1,2,3 opens", "alice") == "3"
    assert box.ok("opens", "alice") == "0123"


def test_watch(box):
    box.configure('enforce = "watch"')
    assert box.ok(f"gpuctl run --gpu-ids 2 {BOTH}", "alice") == "0123 as 2\n"


@pytest.mark.parametrize("lift", ["settings", "settings while stopped", "remove", "unlock"])
def test_lock(box, lift):
    box.configure('enforce = "lock"')
    assert (box.ok("opens", "alice"), box.ok("opens", "root")) == ("", "0123")
    assert box.ok(f"gpuctl run --gpu-ids 3 {BOTH}", "alice") == "1 as 0\n"
    assert_refused(box.run("gpuctl request", "alice"), 1, "gpuctl run")
    for command in ("daemon-reload", "stop gpud", "start gpud"):
        box.ok(f"systemctl {command}")
        assert box.ok("opens", "alice") == ""

    if lift == "settings":
        box.configure('enforce = "fence"')
    elif lift == "settings while stopped":
        box.ok("systemctl stop gpud && rm /etc/gpud/gpud.toml && systemctl start gpud")
    else:
        box.ok("dpkg --remove gpud" if lift == "remove" else "systemctl stop gpud && gpud unlock")
    assert box.ok("opens", "alice") == "0123"


def test_the_lock_spares_gpus_that_gpud_does_not_manage(box):
    box.configure('enforce = "lock"\ngpus = [0, 1]')
    assert box.ok("opens", "alice") == "13"


def test_the_lock_comes_back_on_a_new_user_slice(box):
    box.configure('enforce = "lock"')
    held = box.hold(user=None)
    box.ok("systemctl stop user.slice && systemctl start user.slice systemd-logind")
    until(lambda: box.ok("opens", "alice") == "", "the lock")
    finish(held)


def test_where_no_filter_can_be_attached(box):
    box.override("SystemCallFilter=~bpf", "SystemCallErrorNumber=EPERM")
    assert box.ok(f"gpuctl run --gpu-ids 2,3 {BOTH}", "alice") == "0123 as 2,3\n"
    check = box.run("gpud check")
    assert check.returncode == 1
    for told in (box.ok("gpuctl ls", "alice"), check.stdout, box.service("StatusText")):
        assert "the fence is off: the kernel refuses a device filter" in told

    box.configure('enforce = "lock"')
    assert "the lock is off" in box.ok("gpuctl ls", "alice")


def test_the_lock_stays_when_a_cgroup_cannot_be_made_or_someone_lifts_it(box):
    box.configure('enforce = "lock"')
    box.write("/sys/fs/cgroup/gpud.slice/gpud-jobs.scope/cgroup.max.descendants", "1")
    assert_refused(box.run("gpuctl run true", "alice"), 125, "a cgroup cannot be made")
    box.ok("gpud unlock")
    until(lambda: box.ok("opens", "alice") == "", "the lock")
    box.write("/sys/fs/cgroup/gpud.slice/gpud-jobs.scope/cgroup.max.descendants", "max")
    assert box.ok("gpuctl run opens", "alice") == "2"


def test_a_scripts_lease_from_before_the_lock_keeps_its_gpu(box):
    script = box.start("G=$(gpuctl request); echo $G; read go; opens", "alice")
    assert line_from(script.stdout) == "0"
    waiter = box.start("G=$(gpuctl request --gpu-ids 0) || exit", "bob")
    assert " is waiting" in line_from(waiter.stderr)
    box.configure('enforce = "lock"')
    assert script.communicate("\n")[0] == "2"
    assert (waiter.wait(), "gpuctl run" in waiter.stderr.read()) == (1, True)
    until(lambda: box.ok("opens", "alice") == "", "the lock")
