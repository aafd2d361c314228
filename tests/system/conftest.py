import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import images
from tests.support.driver import CUDA_JOB, Driver
from tests.support.harness import need_cgroups, need_program
from tests.system import image, packages
from tests.system.box import Box

MINORS = (2, 0, 3, 1)  # by index: GPU 0 is /dev/nvidia2
CUDA_COMMAND = "python3 -IS /usr/local/lib/cuda_job.py"
# Prints the minor of each GPU that it may open. With no driver, an allowed open fails with another error.
OPENS = """#!/bin/sh
cat /dev/nvidiactl 2>&1 | grep -q 'not permitted' && exit 1
for minor in 0 1 2 3; do
    cat /dev/nvidia$minor 2>&1 | grep -q 'not permitted' || printf $minor
done
"""


@pytest.fixture(scope="session", params=images.SUITES)
def release(request):
    need_cgroups()
    need_program("mmdebstrap")
    if "\n195 " in Path("/proc/devices").read_text():
        pytest.skip("needs a machine without the NVIDIA driver, or the box's device nodes would be real")
    return request.param


@pytest.fixture(scope="session")
def package(release):
    return packages.get(release)


def add_gpus(root, nvml_library):
    """Put the stand-in driver, its job and `opens` into a file system."""
    for folder in ("usr/lib", "usr/local/bin", "usr/local/lib"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for library in ("libnvidia-ml.so.1", "libcuda.so.1"):
        shutil.copy(nvml_library / library, root / "usr/lib")
    shutil.copy(CUDA_JOB[-1], root / "usr/local/lib")
    (root / "usr/local/bin/opens").write_text(OPENS)
    (root / "usr/local/bin/opens").chmod(0o755)
    driver = Driver(root / "var/lib/nvml", None, len(MINORS))
    for index, minor in enumerate(MINORS):
        driver.set(index, minor=minor, node=f"/dev/nvidia{minor}")
    return driver


@contextmanager
def booted(layers, folder, nvml_library):
    box = Box(layers, folder)
    box.driver = add_gpus(box.changes, nvml_library)
    try:
        box.boot()
        box.driver.folder = box.path("/var/lib/nvml")
        yield box
        log = box.run("journalctl --unit 'gpud*'").stdout
        print(log[-4000:])
        assert "Traceback" not in log
    finally:
        box.close()


@pytest.fixture(scope="session")
def installed(release, package, tmp_path_factory):
    """The layers of a server on which an admin has done all that the README asks. The tests share one install."""
    box = Box([image.get(release)], tmp_path_factory.mktemp(release))
    try:
        box.boot()
        result = box.dpkg_install(package)
        assert (result.returncode, result.stderr.count("rror")) == (0, 0), result.stdout + result.stderr
        box.ok("usermod -aG gpud alice && usermod -aG gpud bob")
        box.shut_down()
    finally:
        box.close()
    for traces in ("var/lib/gpud", "var/log/journal"):
        for path in list((box.changes / traces).glob("*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return [box.changes, image.get(release)]


@pytest.fixture
def bare(release, folder, nvml_library):
    """A server with a driver and two people, before gpud is installed."""
    with booted([image.get(release)], folder, nvml_library) as box:
        yield box


@pytest.fixture
def box(installed, folder, nvml_library):
    """That server with gpud, which both people may use."""
    with booted(installed, folder, nvml_library) as box:
        yield box
