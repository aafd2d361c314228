"""A busybox image, and Debian's dockerd with a stand-in for NVIDIA's hook. For a box or a virtual machine."""

import json
import shlex
from pathlib import Path

from tests.system.conftest import MINORS
from tests.system.image import DOCKER_SETTINGS

EVERY_DEVICE = " ".join(f"--device /dev/nvidia{minor}" for minor in range(4))
# `opens` prints the minors that open, and `sees` those that have a node.
PROGRAMS = {
    "opens": "for m in 0 1 2 3; do cat /dev/nvidia$m 2>&1 | grep -q 'such device' && printf $m; done; echo",
    "sees": "for m in 0 1 2 3; do [ -e /dev/nvidia$m ] && printf $m; done; echo",
    "train": "trap 'echo term >> /out/log; sleep 1; echo saved >> /out/log; exit 0' TERM; echo ready; "
    "while :; do sleep 0.1; done",
    "awaits": "echo ready; until [ -e /out/go ]; do sleep 0.1; done",
    "idles": "echo ready; exec sleep 3600",
}


def _write(path, text):
    return f"printf %s {shlex.quote(text)} > {path} && chmod 755 {path}"


def pack_image(machine):
    """Leaves /srv/image.tar, and the folder /srv/out for containers to mount."""
    scripts = [_write(f"bin/{name}", f"#!/bin/sh\n{text}\n") for name, text in PROGRAMS.items()]
    steps = [
        "mkdir -p /srv/image/bin /srv/image/out && install -d -m 777 /srv/out && cd /srv/image",
        "cp /bin/busybox bin && for name in sh cat grep sleep env dd true; do ln -sf busybox bin/$name; done",
        *scripts,
        "tar -cf ../image.tar .",
    ]
    machine.ok(" && ".join(steps))


def start_docker(machine, **settings):
    gpus = json.loads(machine.ok("gpuctl ls --json"))["gpus"]
    minors = {str(gpu[name]): MINORS[gpu["index"]] for gpu in gpus for name in ("index", "uuid")}
    machine.ok(_write("/etc/gpu-minors.json", json.dumps(minors)))
    hook = Path(__file__).with_name("nvidia_hook.py").read_text()
    machine.ok(_write("/usr/bin/nvidia-container-runtime-hook", hook))
    machine.ok("mkdir /opt/hook && cp -a /usr/lib/gpud/gpud /usr/lib/gpud/gpuctl /opt/hook")  # it outlasts the package
    pack_image(machine)
    machine.ok("usermod -aG docker alice && usermod -aG docker bob")
    restart_docker(machine, **settings)
    machine.ok("docker import /srv/image.tar box")


def restart_docker(machine, **settings):
    settings = DOCKER_SETTINGS | {name.replace("_", "-"): value for name, value in settings.items()}
    machine.ok(_write("/etc/docker/daemon.json", json.dumps(settings)))
    machine.ok("systemctl reset-failed && systemctl restart docker")


def running(machine):
    return sorted(machine.ok("docker ps --format '{{.Names}}'").split())


def pid_of(machine, container):
    return int(machine.ok(f"docker inspect --format '{{{{.State.Pid}}}}' {container}"))


def slices(machine):
    """Those of jobs, as systemd and as the kernel know them."""
    units = machine.ok("systemctl list-units --all --plain --no-legend 'gpud-job*.slice'").split("\n")
    folders = machine.ok("ls /sys/fs/cgroup/gpud.slice /run/systemd/transient").split()
    return {line.split()[0] for line in units if line} | {name for name in folders if name.endswith(".slice")}
