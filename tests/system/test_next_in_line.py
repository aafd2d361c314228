"""The command of the next `run` waits in its job's cgroup, so that its start needs no move."""

import pytest

from gpud.host.isolation import containment, devfilter
from tests.support.harness import PATIENCE, finish, until

pytestmark = pytest.mark.system

CGROUP = "/sys/fs/cgroup/gpud.slice/gpud-jobs.scope/job-2"
TELL = "sh -c 'opens; echo \" in $(basename $(grep ^0:: /proc/self/cgroup))\"'"


def next_in_line(box):
    """Job 1 has every GPU, and job 2 waits for GPU 2, whose minor is 3."""
    held, waiter = box.hold("-n 4"), box.queue(f"--gpu-ids 2 {TELL}")
    procs = box.path(f"{CGROUP}/cgroup.procs")
    until(lambda: procs.exists() and procs.read_text(), "the waiter to be in its cgroup")
    return held, waiter


def said_in_its_turn(held, waiter):
    finish(held)
    return waiter.communicate(timeout=PATIENCE)[0]


@pytest.mark.parametrize("level", ["fence", "lock"])
def test_it_opens_no_gpu_while_it_waits_and_then_only_its_own(box, level):
    box.configure(f'enforce = "{level}"')
    held, waiter = next_in_line(box)
    assert box.ok(f"echo $$ >{CGROUP}/cgroup.procs && /usr/local/bin/opens") == ""
    assert box.job(2)["state"] == "queued"
    assert said_in_its_turn(held, waiter) == "3 in job-2\n"


@pytest.mark.parametrize(
    ("settings", "opened"), [("", "3"), ("cgroups = false", "3"), ('enforce = "watch"', "0123")], ids=str
)
def test_it_gets_its_gpu_after_a_restart_with_other_settings(box, settings, opened):
    held, waiter = next_in_line(box)
    box.write("/etc/gpud/gpud.toml", settings)
    box.ok("systemctl restart gpud")
    assert said_in_its_turn(held, waiter) == f"{opened} in job-2\n"
    assert "not in the journal" not in box.ok("journalctl -u gpud")


def test_a_fence_for_another_gpu_from_a_start_that_was_cut_short_is_left_behind(box):
    held, waiter = next_in_line(box)
    devfilter.attach(box.path(CGROUP), containment.FENCE, devfilter.only([0]))
    assert said_in_its_turn(held, waiter) == "3 in job-2.2\n"


def test_its_cgroup_goes_when_it_is_cancelled(box):
    held, waiter = next_in_line(box)
    box.ok("gpuctl cancel 2", "bob")
    assert waiter.wait(PATIENCE) == 125
    until(lambda: box.job_cgroups() == ["job-1"], "the cgroup to be removed")
    finish(held)
