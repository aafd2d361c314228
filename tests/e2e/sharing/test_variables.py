"""What a sharer gets where the driver has no cap."""

import json
import signal
import sys

import pytest

from gpuctl.protocol.shares import share_variables
from gpuctl.protocol.units import GIB, MIB
from tests.support.harness import finish

SHARE = ("--share", "--gpu-mem", "5G")
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# 5G less 768M for the context, of the 81,079M that CUDA has on an H100.
FOR_5G = ON_DEMAND | {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.053676",
    "GPUD_MEMORY_FRACTION": "0.053676",
    "CUPY_GPU_MEMORY_LIMIT": str(4352 * MIB),
    "GPUD_MEMORY_LIMIT": str(4352 * MIB),
}


def of_shares(output):
    """The share's variables among the output of `env`."""
    variables = dict(line.partition("=")[::2] for line in output.splitlines())
    return {name: variables[name] for name in share_variables(1, 1) if name in variables}


def log_of(gpud, id):
    gpud.ok("wait", id)
    return gpud.ok("logs", id)


@pytest.fixture
def driver(gpud, make_driver):
    driver = make_driver(1)
    gpud.start(driver=driver, poll="50ms")
    return driver


def test_every_way_into_a_share_gets_them_and_no_other_job_does(gpud, driver):
    held = gpud.hold(*SHARE)
    assert of_shares(gpud.ok("exec", held.job, "env")) == FOR_5G
    assert json.loads(gpud.ok("show", held.job, "--json"))["share_limit"] == "variables"
    assert "variables only" in gpud.ok("show", held.job)
    finish(held)
    assert of_shares(gpud.ok("run", *SHARE, "env")) == FOR_5G
    assert of_shares(log_of(gpud, gpud.submit(*SHARE, "env"))) == FOR_5G
    script = "import gpuctl, os\nwith gpuctl.lease(share=True, gpu_mem='5G'): os.system('env')\nprint('=====')"
    within, after = gpud.run([sys.executable, "-uc", f"{script}\nos.system('env')"]).stdout.split("=====")
    assert (of_shares(within), of_shares(after)) == (FOR_5G, {})

    assert of_shares(gpud.ok("run", "--share", "env")) == ON_DEMAND
    assert of_shares(gpud.ok("run", "--gpu-mem", "5G", "env")) == {}
    assert "share" not in gpud.ok("show", 6).replace(str(gpud.folder), "")


def test_what_the_user_has_set_stays(gpud, driver):
    own = {"CUPY_GPU_MEMORY_LIMIT": "10%", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    assert of_shares(gpud.ok("run", *SHARE, "env", env=gpud.env | own)) == FOR_5G | own

    newer = "XLA_CLIENT_MEM_FRACTION=.1"
    (gpud.folder / "job.sh").write_text(f"#!/bin/sh\nexport {newer}\nenv\n")
    for output in (
        gpud.ok("run", *SHARE, "--env", newer, "env"),
        gpud.ok("run", *SHARE, "env", newer, "env"),
        log_of(gpud, gpud.submit(*SHARE, "--script", "job.sh")),
    ):
        assert FOR_5G.keys() - of_shares(output).keys() == {"XLA_PYTHON_CLIENT_MEM_FRACTION"}


def test_a_job_from_inside_a_share_inherits_only_what_the_user_changed(gpud, driver):
    inner = "gpuctl submit --share --gpu-mem 10G env; CUPY_GPU_MEMORY_LIMIT=7 gpuctl submit env"
    larger, whole = gpud.ok("run", *SHARE, "--cpus", 1, "sh", "-c", inner).split()
    assert of_shares(log_of(gpud, larger))["GPUD_MEMORY_LIMIT"] == str(10 * GIB - 768 * MIB)
    assert of_shares(log_of(gpud, whole)) == {"CUPY_GPU_MEMORY_LIMIT": "7"}


def test_a_greedy_sharer_is_ended_and_told_why(gpud, driver):
    honest = gpud.hold("--share", "--gpu-mem", "30G")
    greedy = gpud.ctl("run", *SHARE, "sh", "-c", f"{driver.touch(60 * GIB)}; exec sleep 600")
    assert greedy.returncode == -signal.SIGTERM
    assert "uses 60G of GPU 0, and its share is 5G, which leaves" in greedy.stderr
    finish(honest)


@pytest.mark.parametrize("share", [1, MIB, GIB, 80 * GIB])
def test_any_share_gives_limits_that_are_above_zero_and_within_it(share):
    variables = share_variables(share, 80 * GIB)
    assert 0 < int(variables["CUPY_GPU_MEMORY_LIMIT"]) <= share
    assert 0 < float(variables["XLA_PYTHON_CLIENT_MEM_FRACTION"]) < 1
