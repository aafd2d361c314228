"""What a release stored of a GPU that answered late still holds. record.py makes the state."""

import shutil
from pathlib import Path

import pytest

from tests.support.harness import need_root

STATES = sorted(Path(__file__).parent.glob("[0-9]*/repaired-gpu-state"))


@pytest.mark.parametrize("state", STATES, ids=lambda path: path.parent.name)
def test_the_gpu_is_still_drained_and_its_job_still_waits_for_it(gpud, make_driver, state):
    need_root()  # the job is root's
    shutil.copytree(state, gpud.state)
    gpud.start(driver=make_driver(2), keep_history="3650d")
    assert "a fan" in gpud.listing()["gpus"][1]["reason"]
    gpud.ok("drain", 1, "--off")
    gpud.ok("wait", 1)
    assert gpud.job(1)["gpus"] == [1]
