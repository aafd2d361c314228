"""Grids, retries and scripts that a release stored go on. `study_state` in record.py says what they are."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.harness import need_root


@pytest.mark.parametrize("state", sorted(Path(__file__).parent.glob("*/study-state")), ids=lambda p: p.parent.name)
def test_a_study_goes_on(gpud, state):
    need_root()  # the jobs are root's
    shutil.copytree(state, gpud.state)
    gpud.start(1, keep_history="3650d")
    first = json.loads(gpud.ok("show", 1, "--json"))
    assert (first["retried_as"], first["failures"]["mended"]) == ([5], 1)
    assert [group["jobs"] for group in first["failures"]["groups"]] == [["1.1"]]
    for id in (7, 8):
        gpud.ok("update", id, "--unhold")
    assert [gpud.ctl("wait", id).returncode for id in (7, 8)] == [3, 5]
    task = json.loads(gpud.ok("show", "7.1", "--json"))
    assert (task["name"], task["params"], task["demand"]["gpu_mem"]) == ("grid 3", {"a": "3"}, 1 << 30)
