"""Real Apptainer in a job. Its image is a folder that borrows this machine's programs."""

import os
import stat

import pytest

from tests.programs.support import APPTAINER
from tests.support.harness import line_from, need, need_cgroups

pytestmark = pytest.mark.programs

MINORS = (2, 0, 1)  # by index
# With no driver, an open that the fence allows fails with another error.
OPENS = "for index in 0 1 2; do cat /dev/shm/gpu$index 2>&1 | grep -q 'such device' && printf $index; done"


@pytest.fixture
def in_container(gpud, make_driver):
    """Gives the words of a command that runs a shell script in a container."""
    need_cgroups()
    need(APPTAINER.exists(), "Apptainer, which tools/programs installs with micromamba")
    image, nodes = gpud.folder / "image", gpud.folder / "nodes"
    for name in ("dev", "etc", "proc", "sys", "tmp", "usr", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    nodes.mkdir()
    driver = make_driver(len(MINORS))
    for index, minor in enumerate(MINORS):
        driver.set(index, minor=minor)
        os.mknod(nodes / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(195, minor))
    gpud.env["PATH"] += f":{APPTAINER}/bin"
    gpud.start(driver=driver, cgroups=True)

    def words(script, program="apptainer"):
        # Apptainer allows devices only below /dev.
        with_nodes = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"', nodes]
        options = ["--userns", "--nv", "--cleanenv", "--bind", "/usr"]
        return [*with_nodes, program, "--silent", "exec", *options, image, "sh", "-c", script]

    return words


@pytest.mark.parametrize("program", ["apptainer", "singularity"])
def test_it_stays_behind_the_fence_and_keeps_the_jobs_variables(gpud, in_container, program):
    script = f"{OPENS}; echo '' $CUDA_VISIBLE_DEVICES $GPUD_JOB_ID $GPUD_GPUS"
    assert gpud.ok("run", "--gpu-ids", "1,2", "--", *in_container(script, program)) == "12 0,1 1 1,2\n"


def test_a_cancel_lets_it_save(gpud, in_container):
    script = "trap 'echo saved; exit 0' TERM; echo ready; sleep 600 & wait"
    process = gpud.spawn("run", "--", *in_container(script))
    assert line_from(process.stdout) == "ready"
    gpud.ok("cancel", 1)
    assert process.communicate()[0] == "saved\n"
    assert gpud.job(1)["state"] == "cancelled"
