"""`make test-gpu`. It uses one idle GPU for a few seconds, and changes none of its settings."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuctl.units import GIB, MIB
from tests.support.harness import line_from, need, need_cgroups, need_program, until

pytestmark = pytest.mark.gpu

CUDA_USER = [sys.executable, str(Path(__file__).with_name("cuda_user.py"))]


def smi(query):
    output = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    return [line.split(", ") for line in output.splitlines()]


@pytest.fixture
def gpu(gpud):
    """Gives the current view of one free GPU."""
    need_program("nvidia-smi")
    need(not Path("/run/gpud/gpud.sock").exists(), "a machine whose GPUs no installed gpud manages")
    gpud.start(poll="200ms")
    listed = until(lambda: gpud.listing()["gpus"], "the first reading")
    free = [entry["uuid"] for entry in listed if entry["state"] == "free"]
    need(free, "a free GPU")
    return lambda: next(entry for entry in gpud.listing()["gpus"] if entry["uuid"] == free[0])


def test_readings_match_nvidia_smi(gpud, gpu):
    listed, rows = gpud.listing()["gpus"], smi("--query-gpu=index,uuid,name,memory.total,memory.used")
    assert [[str(entry["index"]), entry["uuid"], entry["name"]] for entry in listed] == [row[:3] for row in rows]
    idle = gpu()
    total, used = (int(text) * MIB if text.isdigit() else None for text in rows[idle["index"]][3:])
    assert idle["memory_total"] == (total and pytest.approx(total, abs=MIB))
    assert idle["memory_used"] == (None if used is None else pytest.approx(used, abs=64 * MIB))


def test_an_unleased_cuda_process_makes_the_gpu_busy(gpud, gpu):
    uuid = gpu()["uuid"]
    stranger = gpud.popen(CUDA_USER, env=gpud.env | {"CUDA_VISIBLE_DEVICES": uuid}, stdin=subprocess.PIPE)
    line_from(stranger.stdout)
    until(lambda: gpu()["state"] == "busy")
    (process,) = (entry for entry in gpu()["processes"] if entry["kind"] == "compute")
    # Inside a container, a driver may give the host's pid. nvidia-smi then gives the same.
    assert [str(process["pid"]), uuid] in smi("--query-compute-apps=pid,gpu_uuid")
    assert process["memory"] is None or process["memory"] >= GIB
    assert gpud.ctl("run", "--gpu-ids", uuid, "--max-wait", "0", "true").returncode == 75
    stranger.kill()
    until(lambda: gpu()["state"] == "free")


def test_a_killed_jobs_gpu_is_granted_again_once_it_is_clean(gpud, gpu):
    uuid = gpu()["uuid"]
    first = gpud.spawn("run", "--gpu-ids", uuid, *CUDA_USER, stdin=subprocess.PIPE)
    pid, seen = line_from(first.stdout).split()
    assert (seen, gpu()["state"]) == (uuid, "leased")
    until(lambda: any(entry["kind"] == "compute" for entry in gpu()["processes"]))

    second = gpud.queue("--gpu-ids", uuid, *CUDA_USER, stdin=subprocess.PIPE)
    os.kill(int(pid), signal.SIGKILL)
    assert line_from(second.stdout).split()[1] == uuid
    assert sum(row == [uuid] for row in smi("--query-compute-apps=gpu_uuid")) == 1
    second.communicate("")
    until(lambda: gpu()["state"] == "free")


def test_a_fenced_job_finds_its_own_gpu_and_no_other(gpud, gpu):
    need_cgroups()
    gpud.stop()
    listing = gpud.start(cgroups=True).listing()
    need(not listing["lapses"] and not listing["notes"], "a kernel that takes device filters")
    uuid = gpu()["uuid"]
    assert gpud.ok("run", "--gpu-ids", uuid, *CUDA_USER).split()[1] == uuid
    assert gpud.job(1)["fenced"]
    assert gpud.ctl("run", "-n", 0, "env", f"CUDA_VISIBLE_DEVICES={uuid}", *CUDA_USER).returncode != 0
