"""`make test-gpu`: suspending, on one idle GPU. No setting of the GPU is changed, and no restore is made to fail."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from gpud.host.isolation import containment
from tests.support.harness import GPUD, PATIENCE, line_from, need, until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

TORCH_USER = str(Path(__file__).with_name("torch_user.py"))


@pytest.fixture
def uuid(gpud, gpu):
    """A free GPU that can suspend. The daemon manages only that one, behind the fence if cgroups can be had."""
    uuid = gpu()["uuid"]
    need(gpu()["memory_total"], "a GPU with memory of its own")
    query = ["nvidia-smi", "-i", uuid, "--query-gpu=driver_version,persistence_mode", "--format=csv,noheader"]
    version, persistence = subprocess.check_output(query, text=True).strip().split(", ")
    # These are skipped in CI too, since the tests may not change them.
    if int(version.partition(".")[0]) < 580:
        pytest.skip(f"needs driver 580 or later, and this is {version}")
    if persistence != "Enabled":
        pytest.skip("needs persistence mode, which is off")
    gpud.stop()
    gpud.start(cgroups=not containment.obstacle(), gpus=[uuid])
    until(lambda: any(each["uuid"] == uuid and each["state"] == "free" for each in gpud.listing()["gpus"]))
    return uuid


def has_fence(gpud):
    listing = gpud.listing()
    return not listing["lapses"] and not listing["notes"]


def computing(gpu):
    return [process["pid"] for process in gpu()["processes"] if process["kind"] == "compute"]


def step_of(gpud, id):
    """Where a job is in its suspension, or None if it runs."""
    job = gpud.job(id)
    assert job["state"] == "running", job["reason"]
    return job["suspension"]["step"] if job["suspension"] else None


def test_a_suspended_training_run_ends_with_the_same_weights(gpud, gpu, uuid, torch_python):
    job = ["--gpu-ids", uuid, "--", torch_python, TORCH_USER]
    training = gpud.spawn("run", *job, "train_repeatably", stdin=subprocess.PIPE)
    assert line_from(training.stdout) == "training"
    assert gpud.job(1)["fenced"] == has_fence(gpud)

    gpud.ok("suspend", 1)
    until(lambda: step_of(gpud, 1) != "suspending", "the job to be suspended")
    assert step_of(gpud, 1) == "suspended", gpud.ok("events")
    until(lambda: not computing(gpu), "the training run to leave the GPU")

    # A GPU with a suspended job is lent only to jobs with a time limit.
    filler = gpud.spawn("run", "--time", "5m", *job, "fill")
    pid = int(line_from(filler.stdout))
    until(lambda: gpu()["memory_used"] > gpu()["memory_total"] // 2, "the other job's memory to show")
    os.kill(pid, signal.SIGKILL)
    filler.wait(PATIENCE)
    # gpud would wait for this by itself. A test should not stake a real GPU on that.
    until(lambda: not computing(gpu) and gpu()["memory_used"] < gpu()["memory_total"] // 2, "its memory to be free")

    gpud.ok("resume", 1)
    until(lambda: step_of(gpud, 1) is None, "the job to resume")
    said, errors = training.communicate("finish\n", timeout=PATIENCE)
    assert training.returncode == 0, errors
    steps, digest = said.split()

    assert gpud.ok("run", *job, "train_repeatably", steps).split() == [steps, digest]


def test_the_check_passes(gpud, uuid):
    need(has_fence(gpud), "root, cgroup v2 and a kernel that takes device filters")
    result = gpud.run([GPUD, "check", "--suspend"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "with its memory intact" in result.stdout
    assert gpud.listing()["suspend"]["problem"] is None
