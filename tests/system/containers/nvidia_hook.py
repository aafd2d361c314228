#!/usr/bin/python3 -I
"""Stands in for nvidia-container-runtime-hook, which dockerd runs before a container that has --gpus.

As the real one does, it makes a node for each GPU in NVIDIA_VISIBLE_DEVICES, and lifts the container's own device
filter without telling systemd. That is why a `daemon-reload` cuts such a container off.
"""

import json
import os
import stat
import sys
from pathlib import Path

sys.path.append("/opt/hook")
from gpud.host.isolation import devfilter
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup

state = json.load(sys.stdin)
config = json.loads(Path(state["bundle"], "config.json").read_text())
wanted = dict(entry.split("=", 1) for entry in config["process"]["env"])["NVIDIA_VISIBLE_DEVICES"]
known = json.loads(Path("/etc/gpu-minors.json").read_text())  # by index and by UUID
names = known if wanted == "all" else [name for name in wanted.split(",") if name not in ("none", "void")]
for minor in {known[name] for name in names}:
    node = Path(f"/proc/{state['pid']}/root{config['root']['path']}/dev/nvidia{minor}")
    if not node.exists():
        os.mknod(node, stat.S_IFCHR | 0o666, os.makedev(devfilter.NVIDIA_MAJOR, minor))
for name in ("", "sd_devices"):
    devfilter.detach(Cgroup(procfs.cgroup(state["pid"])).path, name)
