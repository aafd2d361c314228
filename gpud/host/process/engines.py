"""Tells a job's containers from the rest of its processes.

Docker's are in the job's second cgroup. Podman has no daemon, so its containers stay in the job's own cgroup. Each
is the child of a `conmon`, which the keeper adopts.
"""

from gpud.core.state.model import Lease, Process
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup

MONITOR = "conmon"
CLIENTS = ("docker", "docker-compose", "podman", MONITOR)
# These give podman's containers their files, their network and their namespace. The names are as /proc has them.
HELPERS = (
    "fuse-overlayfs",
    "slirp4netns",
    "pasta",
    "pasta.avx2",
    "rootlessport",
    "rootlessport-ch",
    "catatonit",
    "podman pause",
)
MAX_CHILDREN = 256  # that are looked at


def _children(process: Process) -> list[procfs.Stat]:
    entries = map(procfs.stat, procfs.children(process)[-MAX_CHILDREN:])
    return [entry for entry in entries if entry and not entry.dead]


def of_podman(lease: Lease) -> list[Process]:
    """The first process of each container. After it, conmon runs podman to clean up."""
    monitors = [entry for entry in _children(lease.holders[0]) if entry.name == MONITOR]
    return [child.process for monitor in monitors for child in _children(monitor.process) if child.name not in CLIENTS]


def has_containers(lease: Lease, *, below_keeper: bool = True) -> bool:
    """`below_keeper` is false if the keeper is known to have no child."""
    if lease.containers and Cgroup(lease.containers).is_populated():
        return True
    return below_keeper and bool(of_podman(lease))
