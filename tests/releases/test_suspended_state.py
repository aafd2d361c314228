"""The state that a release left with a suspended job opens whole. record.py makes it."""

import shutil
from pathlib import Path

import pytest

from tests.support.cuda_site import Site

STATES = sorted(Path(__file__).parent.glob("[0-9]*/suspended-state"))


@pytest.mark.parametrize("state", STATES, ids=lambda path: path.parent.name)
def test_the_job_starts_again_and_its_past_and_the_proof_are_kept(gpud, make_driver, state):
    site = Site(gpud, make_driver(1))
    shutil.copytree(state, gpud.state)
    site.start(proved=False, keep_history="3650d")
    assert gpud.ctl("wait", 1).returncode == 7
    job = gpud.job(1)
    assert (job["attempt"], len(job["suspensions"]), len(job["stints"])) == (2, 2, 3)
    assert (job["demand"]["suspendable"], job["demand"]["idle"]) == (True, 3600)
    assert gpud.listing()["suspend"]["problem"] is None
