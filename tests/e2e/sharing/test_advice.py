"""Where a job's owner reads that it asked for far too much."""

from gpuctl.protocol.units import GIB
from tests.support.harness import finish, until

ADVICE = "used up to 2G of a GPU's memory, and asked for 40G; --gpu-mem 3G should do"


def test_it_is_on_stderr_in_the_log_and_in_show(gpud, make_driver):
    driver = make_driver(2)
    gpud.start(driver=driver, poll="20ms")
    held = gpud.hold("--gpu-mem", "40G", script=driver.touch(2 * GIB))
    submitted = gpud.gated("--gpu-mem", "40G", script=driver.touch(2 * GIB))
    for id in (held.job, submitted):
        until(lambda id=id: gpud.job(id)["peak_gpu_memory"], "a peak")
        seen = gpud.job(id)["gpu_seconds_idle"]
        until(lambda id=id, seen=seen: gpud.job(id)["gpu_seconds_idle"] > seen + 0.25, "ten more polls")

    assert f"gpuctl: job {held.job} {ADVICE}" in finish(held)
    gpud.open_gate(submitted)
    gpud.await_log(submitted, f"gpuctl: job {submitted} {ADVICE}")
    gpud.stop()
    assert gpud.start().job(submitted)["gpu_mem_advice"] == {"peak": 2 * GIB, "enough": 3 * GIB}
    assert f"it {ADVICE}" in gpud.ok("show", submitted)
