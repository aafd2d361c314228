"""The lock, the package and a shutdown, on a machine that runs containers."""

import pytest

from tests.support.harness import until
from tests.system.containers import support
from tests.system.containers.support import EVERY_DEVICE

pytestmark = pytest.mark.system


def said_of_docker(box):
    return box.run("gpud check").stdout.partition(" docker ")[2]


def test_check_says_how_to_lock_containers_out_and_that_works(docker):
    assert said_of_docker(docker) == ""
    docker.configure('enforce = "lock"')
    docker.ok("docker run -d --name earlier box idles", "bob")
    assert docker.ok("docker run --rm --gpus all box opens", "bob") == "0123\n"
    assert "containers outside any job can reach every GPU" in said_of_docker(docker)
    assert 'add "cgroup-parent": "gpudlock.slice" to /etc/docker/daemon.json' in said_of_docker(docker)

    support.restart_docker(docker, live_restore=True, cgroup_parent="gpudlock.slice")
    assert "1 container outside any job can still reach every GPU" in said_of_docker(docker)
    docker.ok("docker restart --time 0 earlier")
    assert "where they can open no GPU" in said_of_docker(docker)
    assert docker.ok("docker run --rm --gpus all box opens", "bob") == "\n"
    assert docker.ok(f"gpuctl run --gpu-ids 3 -- docker run --rm {EVERY_DEVICE} box opens", "alice") == "1\n"

    docker.configure('enforce = "lock"\ngpus = [0, 1]')
    assert docker.ok("docker run --rm --gpus all box opens", "bob") == "13\n"
    docker.write("/etc/docker/daemon.json", "{")
    assert "daemon.json cannot be read" in said_of_docker(docker)
    docker.ok("dpkg --remove gpud")
    assert docker.ok("docker run --rm --gpus all box opens", "bob") == "0123\n"
    assert support.running(docker) == ["earlier"]


def test_neither_gpud_nor_its_package_reloads_systemd_while_a_container_runs(docker, package):
    def reloads():
        return docker.ok("journalctl _PID=1 --output cat").count("Reloading")

    docker.ok("docker run -d --name training --gpus all box idles", "bob")
    before = reloads()
    docker.ok("gpuctl run --ram 1G --cpus 1 -- docker run --rm box true", "alice")
    until(lambda: not support.slices(docker), "the slice to go")
    upgrade = docker.dpkg_install(package)
    assert (upgrade.returncode, "systemd was not reloaded" in upgrade.stderr) == (0, True)
    docker.ok("gpuctl run true && dpkg --purge gpud")
    assert docker.dpkg_install(package).returncode == 0
    docker.ok("gpuctl run true && systemctl is-enabled gpud")
    assert (reloads(), docker.ok("docker exec training opens")) == (before, "0123\n")

    docker.ok("systemctl daemon-reload && systemctl restart gpud")  # as debhelper would
    until(lambda: docker.ok("docker exec training opens") == "\n", "the harm of a reload")
    docker.ok("docker kill training")
    before = reloads()
    docker.dpkg_install(package)
    assert reloads() > before


def test_a_container_saves_at_a_shutdown_and_its_job_starts_again(docker):
    docker.write("/etc/systemd/system/docker-.scope.d/test.conf", "[Scope]\nTimeoutStopSec=100ms\n")
    id = int(docker.ok("gpuctl submit docker run -d --name alice -v /srv/out:/out box train", "alice"))
    until(lambda: docker.job(id)["lingering"] and "ready" in docker.ok("docker logs alice"), "the container")
    docker.shut_down()
    assert (docker.changes / "srv/out/log").read_text() == "term\nsaved\n"
    docker.boot()
    assert docker.job(id)["attempt"] == 2
