"""The options and the verbs of suspending, on other hosts."""

import pytest

from tests.support.harness import assert_refused, until

pytestmark = pytest.mark.cluster


def test_they_reach_a_host_of_a_pool(pool):
    id = pool.out("submit", "--on", "lab", "--suspendable", "--idle", "90s", "sleep", "600")
    demand = until(lambda: (job := pool.job(id))["started"] and job, "the job to start")["demand"]
    assert (demand["suspendable"], demand["idle"]) == (True, 90)
    assert pool.ctl("resume", "--wait", id).stderr == f"gpuctl: job {id} is not suspended\n"
    assert_refused(pool.ctl("suspend", "b:99"), 1, "on b:", "b:99")
    assert_refused(pool.ctl("suspend", "--on", "lab", "1"), 2, "a, b, c")
