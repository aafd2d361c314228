"""What suspending uses of a job's cgroup: the second filter, the freezer and the RAM limit. And the machine's RAM."""

import errno
from dataclasses import dataclass

from gpud.host.process.cgroup import Cgroup


@dataclass
class Group:
    name: str
    ram_limit: int | None = None
    is_shut: bool = False


class Cgroups:
    def __init__(self, world):
        self._world = world
        self._groups = {}  # by path
        self.ram_is_short = False
        self.filters_fail = False

    def make(self, cgroup, ram_limit):
        self._groups[cgroup.path] = Group(cgroup.name, ram_limit)
        self._world.kernel.frozen.discard(cgroup.name)

    def named(self, name):
        """None outside every job's cgroup."""
        return self._groups.get(Cgroup(name).path)

    def _change_filter(self, path, is_shut):
        group = self._groups[path]
        if group.is_shut == is_shut:
            return
        if self.filters_fail:
            self._world.trace.event("filter fails", group.name)
            self._world.witness.suspensions.fence_fails(group)
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        group.is_shut = is_shut
        self._world.trace.event("fence is shut" if is_shut else "fence is opened", group.name)
        self._world.witness.suspensions.fence_changes(group)
        if not is_shut:
            self._world.strangers.on_opening(group)

    # What follows stands in for the functions of `devfilter` and `suspended` with the same names.

    def only(self, minors):
        return minors

    def is_attached(self, path, name):
        return self._groups[path].is_shut

    def attach(self, path, name, allowed):
        self._change_filter(path, is_shut=not allowed)

    def detach(self, path, name):
        self._change_filter(path, is_shut=False)

    def lack_of_ram(self, lease, needed):
        if not self.ram_is_short:
            return None
        self._world.trace.event("no RAM for a save")
        self._world.witness.suspensions.hindered(self._world.kernel.procs.get(lease.command.pid))
        return "the machine has no RAM to spare"

    def raise_ram_limit(self, lease, limit):
        if lease.cgroup and "--ram" in lease.enforced:
            self.named(lease.cgroup).ram_limit = limit

    lower_ram_limit = raise_ram_limit
