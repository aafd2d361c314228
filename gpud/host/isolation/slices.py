"""The second cgroup of a job, for Docker's containers. Every method may block: call it off the loop.

dockerd starts a container wherever it is told to, but under systemd only in a slice, which cannot be below the job's
own cgroup. So the job gets a slice with the same filter and the same limits. Without systemd it is a plain cgroup.

Nothing here reloads systemd, since that cuts running containers off from their GPUs.
"""

import secrets
from contextlib import suppress

from gpud.host.isolation import containment, devfilter
from gpud.host.isolation.containment import SLICE, Containment
from gpud.host.process.cgroup import Cgroup
from gpud.host.systemctl import SystemctlError, run_tool, systemctl

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


def unit_of(name: str) -> str | None:
    last = name.rpartition("/")[2]
    return last if last.endswith(".slice") else None


class Slices:
    def __init__(self, jobs: Containment, suffix: str) -> None:
        """`suffix` tells a second daemon's from the first one's."""
        if jobs.has_systemd:
            # systemd nests a slice by the dashes in its name.
            self._parent, self._pattern = Cgroup(f"/{SLICE}"), f"gpud-{suffix}job{{}}.slice"
        else:
            self._parent, self._pattern = jobs.base, "containers-{}"

    def new_name(self, job: int) -> str:
        """A container remembers its cgroup. It must never find a later job's, or a later attempt's, under that name."""
        return (self._parent / self._pattern.format(f"{job}_{secrets.token_hex(4)}")).name

    def existing(self) -> list[str]:
        return [(self._parent / path.name).name for path in self._parent.path.glob(self._pattern.format("*"))]

    def make(self, name: str, minors: list[int] | None, needs: dict[str, int]) -> str | None:
        """Returns why it cannot be made, with a filter that allows only `minors`. It is cheap to repeat."""
        group = Cgroup(name)
        try:
            if not group.path.exists():
                if unit := unit_of(name):
                    _start_slice(unit, needs)
                else:
                    group.path.mkdir()
                    containment.limit(group.path, needs)
            if minors is None or devfilter.is_attached(group.path, containment.FENCE):
                return None
        except SystemctlError as error:
            return f"systemd makes no slice for it ({error})"
        except OSError as error:
            return f"a cgroup cannot be made for it ({error.strerror})"
        return containment.fence(group, minors)

    def shut(self, name: str) -> None:
        """Keep whatever comes there later off every GPU."""
        containment.fence(Cgroup(name), [])

    def remove(self, name: str) -> None:
        """One that is not empty stays: stopping a slice would end what is in it."""
        group, unit = Cgroup(name), unit_of(name)
        if unit is None:
            group.remove()
        elif group.path.exists() and not group.is_populated():
            # The slice refuses `systemctl stop`, but must give way to a unit that conflicts with it.
            with suppress(SystemctlError):  # the next look for strays tries again
                run_tool("systemd-run", "--quiet", "--collect", "--wait", f"--property=Conflicts={unit}", "true")

    def share_ram(self, own: str, name: str, limit: int) -> None:
        """Each of a job's two cgroups has the whole limit. If together they are over it, the containers give way."""
        group = Cgroup(name)
        with suppress(OSError):
            left = limit - Cgroup(own).ram_in_use()
            if group.ram_in_use() > left:
                # The first write returns once the kernel has freed memory, or killed a process for it.
                (group.path / "memory.max").write_text(str(max(0, left)))
                (group.path / "memory.max").write_text(str(limit))


def _start_slice(unit: str, needs: dict[str, int]) -> None:
    """systemd is given the limits, since it would overwrite any that were written to the cgroup."""
    properties = [
        ("Description", "s", "Containers of a GPU job"),
        ("RefuseManualStop", "b", "true"),  # as by `systemctl stop 'gpud*'`
        ("MemoryAccounting", "b", "true"),
    ]
    if "--ram" in needs:
        properties += [("MemoryMax", "t", str(needs["--ram"])), ("MemorySwapMax", "t", "0")]
    if "--cpus" in needs:
        properties.append(("CPUQuotaPerSecUSec", "t", str(needs["--cpus"] * 1_000_000)))
    words = [word for each in properties for word in each]
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties)), *words, "0"]
    run_tool("busctl", "call", *_MANAGER, *call)
    systemctl("start", unit)  # this waits for it
