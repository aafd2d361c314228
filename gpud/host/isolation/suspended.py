"""The cgroup of a job that is suspended: its shut fence, its freezer, and RAM for its GPU state.

Each function may block, and does nothing if it is so already, or if the job has no cgroup.
"""

from contextlib import suppress
from pathlib import Path

from gpuctl.protocol.units import MIB, format_size
from gpud.core.state.model import Lease
from gpud.host.isolation import devfilter
from gpud.host.process.cgroup import Cgroup

_FILTER = "gpud_suspended"  # a second filter beside the fence; one denial wins
SPARE_RAM = 512 * MIB  # that must be left after a save


def shut(lease: Lease, *, freeze: bool) -> str | None:
    """Keep the job off every GPU. Returns why that cannot be done."""
    if lease.cgroup is None:
        return None
    group = Cgroup(lease.cgroup)
    try:
        if lease.fenced and not devfilter.is_attached(group.path, _FILTER):
            devfilter.attach(group.path, _FILTER, devfilter.only([]))
    except OSError as error:
        return f"its fence cannot be shut ({error.strerror})"
    if freeze:
        group.freeze()
    return None


def reopen(lease: Lease) -> str | None:
    """A frozen process could not answer the driver, and a restore opens the GPU anew. Returns why it cannot be done."""
    if lease.cgroup is None:
        return None
    group = Cgroup(lease.cgroup)
    try:
        if lease.fenced:
            devfilter.detach(group.path, _FILTER)
    except OSError as error:
        return f"its fence cannot be opened ({error.strerror})"
    group.thaw()
    return None


def raise_ram_limit(lease: Lease, limit: int) -> str | None:
    """The GPU state goes into the process's own memory. Returns why the limit cannot be raised."""
    try:
        if lease.cgroup and "--ram" in lease.enforced:
            (Cgroup(lease.cgroup).path / "memory.max").write_text(str(limit))
    except OSError as error:
        return f"its --ram limit cannot be raised ({error.strerror})"
    return None


def lower_ram_limit(lease: Lease, limit: int) -> None:
    """If the job has more than that, the limit stays as it is: the kernel would kill it."""
    if lease.cgroup and "--ram" in lease.enforced:
        group = Cgroup(lease.cgroup)
        with suppress(OSError):
            if group.ram_in_use() < limit:
                (group.path / "memory.max").write_text(str(limit))


def lack_of_ram(lease: Lease, needed: int) -> str | None:
    """Why so much more would not fit: in the machine, or under a limit above the job's own."""
    figures = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    rooms = {"the machine has": int(figures["MemAvailable:"]) << 10}
    for group in Cgroup(lease.cgroup).parents if lease.cgroup else ():
        path = group.path
        with suppress(OSError, ValueError):  # it has no limit
            whose = "its owner's limit leaves" if path.name.startswith("user-") else f"the limit on {path.name} leaves"
            rooms[whose] = int((path / "memory.max").read_text()) - group.ram_in_use()
    for whose, room in rooms.items():
        if room < needed + SPARE_RAM:
            return (
                f"that needs {format_size(needed)} of RAM, and {whose} {format_size(max(0, room - SPARE_RAM))} to spare"
            )
    return None
