"""The GPU state of a suspended job goes into its own RAM, under the kernel's limits."""

import pytest

from tests.system.conftest import CUDA_COMMAND

pytestmark = [pytest.mark.vm, pytest.mark.timeout(1200)]

MIB = 1 << 20


def submit(vm, name, options=""):
    """A job with 120M of GPU state. It checks that and exits once ~/NAME.gate is there."""
    id = vm.submit(f"{options} -o {name}.log {CUDA_COMMAND} --memory 120M --gate {name}.gate")
    vm.until(f"test -s ~alice/{name}.log")
    return id


def finish(vm, id, name):
    vm.ok(f"touch ~alice/{name}.gate")
    job = vm.ended(id)
    assert (job["state"], job["attempt"]) == ("done", 1), job["reason"]


def test_gpu_state_that_is_larger_than_the_jobs_ram(vm):
    id = submit(vm, "large", "--ram 80M")
    cgroup = f"/sys/fs/cgroup/gpud.slice/gpud-jobs.scope/job-{id}"
    vm.ok(f"gpuctl suspend --wait {id}", "alice")
    assert int(vm.ok(f"grep '^anon ' {cgroup}/memory.stat").split()[1]) > 120 * MIB
    vm.ok(f"gpuctl resume --wait {id}", "alice")
    assert int(vm.ok(f"cat {cgroup}/memory.max")) == 80 * MIB
    finish(vm, id, "large")


def test_a_save_that_its_owners_slice_has_no_room_for(vm):
    vm.ok("systemctl set-property --runtime user-1000.slice MemoryMax=110M")
    try:
        id = submit(vm, "limited")
        refused = vm.run(f"gpuctl suspend {id}", "alice")
        finish(vm, id, "limited")
    finally:
        vm.ok("systemctl set-property --runtime user-1000.slice MemoryMax=infinity")
    assert refused.returncode == 1
    assert "that needs 120M of RAM, and its owner's limit leaves" in refused.stderr
