"""What containers need a kernel for: rootless podman, limits on RAM, and --privileged."""

import json

import pytest

from tests.system.conftest import MINORS
from tests.system.containers import support
from tests.system.containers.support import EVERY_DEVICE
from tests.vm.machine import until

pytestmark = [pytest.mark.vm, pytest.mark.timeout(1200)]

PODMAN_SETTINGS = {
    "storage.conf": '[storage]\ndriver = "vfs"\n',
    "containers.conf": '[containers]\nnetns = "none"\n[engine]\nevents_logger = "none"\n',
}


def printed(vm, options, command):
    """What a submitted job writes. Its keeper is forked, which is much quicker here than a `run`."""
    job = vm.ended(vm.submit(f"{options} --overwrite -o printed -- {command}"))
    return job, vm.ok("cat ~alice/printed")


@pytest.fixture(scope="module", autouse=True)
def _device_nodes(vm):
    vm.ok("for minor in 0 1 2 3; do mknod -m 666 /dev/nvidia$minor c 195 $minor; done")
    yield
    vm.ok("rm /dev/nvidia[0-3]")


@pytest.fixture(scope="module")
def docker(vm):
    vm.ok("echo 1 > /proc/sys/net/ipv4/ip_forward")
    support.start_docker(vm)
    yield vm
    vm.ok("systemctl stop docker.socket docker containerd")


@pytest.fixture(scope="module")
def podman(vm):
    """Alice has a manager of her own, as on a real server. That is where podman would move to."""
    support.pack_image(vm)
    vm.ok("mkdir -p .config/containers", "alice")
    for name, text in PODMAN_SETTINGS.items():
        vm.ok(f"printf '{text}' > .config/containers/{name}", "alice")
    gpus = json.loads(vm.ok("gpuctl ls --json"))["gpus"]
    nodes = {gpu["uuid"]: [{"path": f"/dev/nvidia{MINORS[gpu['index']]}"}] for gpu in gpus}
    devices = [{"name": uuid, "containerEdits": {"deviceNodes": node}} for uuid, node in nodes.items()]
    names = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    vm.ok(f"mkdir -p /etc/cdi && echo '{json.dumps(names)}' > /etc/cdi/nvidia.json")
    unit = f"user@{vm.ok('id -u alice').strip()}.service"
    vm.ok(f"cp /lib/systemd/system/user@.service /run/systemd/system/{unit} && systemctl daemon-reload")
    vm.ok(f"loginctl enable-linger alice && systemctl start {unit}")
    vm.ok("podman import /srv/image.tar box && podman system migrate", "alice")  # the second ends the pause process
    yield vm
    vm.ok(f"loginctl disable-linger alice && systemctl stop {unit} && rm /run/systemd/system/{unit}")


def test_podman_stays_behind_the_fence(podman):
    job, text = printed(podman, "--gpu-ids 0", f"podman run --rm {EVERY_DEVICE} box opens")
    assert (job["state"], text) == ("done", "2\n")
    assert "user.slice" in podman.ok("cat /proc/$(cat $XDG_RUNTIME_DIR/libpod/tmp/pause.pid)/cgroup", "alice")
    job, text = printed(podman, "--gpu-ids 2,3", "podman run --rm --gpus all box sh -c 'sees; opens'")
    assert (job["state"], text) == ("done", "13\n13\n")

    job, text = printed(podman, "--gpu-ids 1", f"podman --runtime runc run --rm {EVERY_DEVICE} box opens")
    assert (job["state"], text) == ("done", "0\n")

    job, text = printed(podman, "--gpu-ids 0", f"/usr/bin/podman run --rm {EVERY_DEVICE} box opens")
    assert text == "0123\n"  # without the stand-in, it does leave


def test_podman_in_the_background_lasts_through_a_restart_and_is_cancelled(podman):
    podman.ok("rm -f /srv/out/log")
    id = podman.submit("--gpu-ids 3 -o detached podman run -d --rm --name mine -v /srv/out:/out box train")
    until(lambda: podman.job(id)["lingering"], "the command to end")
    podman.ok("systemctl restart gpud")
    assert podman.ok(f"gpuctl exec {id} podman exec mine opens", "alice") == "1\n"
    assert podman.job(id)["state"] == "running"
    podman.ok(f"gpuctl cancel {id}")
    assert podman.ended(id)["state"] == "cancelled"
    assert podman.ok("cat /srv/out/log") == "term\nsaved\n"
    assert podman.ok("podman ps --all --quiet", "alice") == ""
    assert "left behind" not in podman.ok("cat ~alice/detached")


def test_podman_ends_with_a_gpuctl_that_is_killed_or_out_of_time(podman):
    """With no manager to ask, podman's pause process is in the job too."""
    podman.ok("podman system migrate && mv $XDG_RUNTIME_DIR/bus $XDG_RUNTIME_DIR/away", "alice")
    job, text = printed(podman, "", "podman run --rm box opens")
    assert (job["state"], "left behind" in text) == ("done", False)
    podman.ok("mv $XDG_RUNTIME_DIR/away $XDG_RUNTIME_DIR/bus", "alice")

    podman.ok("gpuctl run podman run -d --rm box idles > said 2>&1 < /dev/null & echo $! > pid", "alice")
    podman.until("grep 'goes on while its containers run' ~alice/said")
    podman.ok("kill -9 $(cat pid)", "alice")
    assert podman.ended(job["id"] + 1)["state"] == "lost"
    assert podman.run("pgrep --uid alice --full 'sleep 3600'").returncode == 1

    id = podman.submit("--time 1h podman run --rm box idles")
    podman.until("pgrep --uid alice --exact sleep --parent $(pgrep --uid alice --exact conmon)")
    ran_for = float(podman.ok("date +%s")) - podman.job(id)["started"]
    podman.ok(f"gpuctl update {id} --time {ran_for + 20:.0f}s", "alice")
    assert podman.ended(id)["state"] == "timeout"
    assert podman.ok("podman ps --all --quiet", "alice") == ""


def test_docker_is_fenced_even_when_privileged(docker):
    job, text = printed(docker, "--gpu-ids 0", f"docker run --rm --privileged {EVERY_DEVICE} box opens")
    assert (job["state"], text) == ("done", "2\n")


def test_docker_counts_towards_the_jobs_ram(docker):
    def fills(size):
        return f"dd if=/dev/zero of=/dev/null bs={size} count=100000 iflag=fullblock status=none"

    at_its_limit = "it ran out of RAM at its --ram limit of 300M"
    job, _ = printed(docker, "--ram 300M", f"docker run -d box sh -c 'sleep 2; {fills('400M')}'")
    assert (job["state"], job["reason"].startswith(at_its_limit)) == ("failed", True)

    # Each alone is within the limit.
    job, _ = printed(docker, "--ram 300M", f"sh -c '{fills('150M')} & docker run --rm box {fills('200M')}'")
    assert job["reason"] == f"{at_its_limit} (exit status 137)"
