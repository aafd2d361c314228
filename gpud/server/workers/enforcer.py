"""Applies the `enforce` setting as far as this machine allows, and knows how far that is."""

import asyncio
import logging
import os
import threading
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuctl.protocol.wire import Refusal
from gpud.core.state import lifecycle
from gpud.core.state.model import Gpu, Job, Lease, Process
from gpud.core.state.table import Table
from gpud.host.isolation import containment
from gpud.host.isolation.containment import Containment, Placement
from gpud.host.isolation.lock import Lock
from gpud.host.isolation.slices import Slices
from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup
from gpud.host.systemctl import has_systemd
from gpud.host.threads import in_thread
from gpud.server.workers.sessions import Sessions
from gpud.server.workers.tasks import Spawn
from gpud.settings import SYSTEM_STATE, Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
CLEAN_UP_AFTER = 0.1  # an ended job's cgroup can wait until the next job has started


def _suffix(state_dir: Path) -> str:
    """A second daemon, as in a test, has names of its own, and so leaves the first one's things alone."""
    return "" if state_dir == SYSTEM_STATE else f"{zlib.crc32(bytes(state_dir)):08x}"


def _cgroup_name(job: Job) -> str:
    return f"job-{job.id}"


def containment_for(state_dir: Path) -> Containment:
    return Containment(f"gpud-jobs-{_suffix(state_dir)}".rstrip("-"), scope=has_systemd())


def _is_system_service(state_dir: Path) -> bool:
    is_ours = state_dir == SYSTEM_STATE or containment.own_service() == "gpud.service"
    return is_ours and os.geteuid() == 0 and has_systemd()


class Enforcer:
    def __init__(self, table: Table, settings: Settings, state_dir: Path, shared: bool, spawn: Spawn) -> None:
        self._table, self.settings, self._spawn = table, settings, spawn
        self._clean_up_timer: asyncio.TimerHandle | None = None
        self._obstacle = containment.obstacle() if shared or os.geteuid() else "this is a private daemon"
        self._containment, self._lock = containment_for(state_dir), Lock(_suffix(state_dir))
        self.slices = None if self._obstacle else Slices(self._containment, _suffix(state_dir))
        self._last = Placement(None)  # how the last attempt went
        self._lock_problem: str | None = None
        self._priming = threading.Thread()
        self._cgroups: set[str] = set()  # that exist, as far as is known
        self._sessions = Sessions(table, spawn, enabled=shared and _is_system_service(state_dir))

    @property
    def _no_cgroups(self) -> str | None:
        if self._obstacle:
            return self._obstacle
        return None if self.settings.cgroups else "the `cgroups` setting is false"

    @property
    def base_cgroup(self) -> Cgroup:
        return self._containment.base

    @property
    def is_locked(self) -> bool:
        return self.settings.enforce == "lock"

    async def configure(self, settings: Settings) -> None:
        """Try it all out, so that `ls` can say what works before any job depends on it."""
        self.settings = settings
        await self._try_out()
        self._sessions.tick()
        self._keep_lock()
        if strays := sorted(self._cgroups - self._cgroups_in_use()):
            log.warning(
                "processes of jobs that are not in the journal still run, with no lease, in %s", " ".join(strays)
            )
        for warning in self.warnings():
            log.warning("%s", warning)

    async def _try_out(self) -> None:
        if not self._no_cgroups:
            self._last = await in_thread(partial(self._containment.place, "job-trial", None, []))
        await self.remove_empty_cgroups()

    async def keep_trying(self) -> None:
        """What failed once may work again, and the warning should not wait for the next job to find that out."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if self._last.cgroup_problem:
                await self._try_out()
            if self._sessions.is_blocked:
                await self._sessions.look_for_obstacle()

    async def prepare_launch(self, job: Job) -> None:
        """Wait until a submitted job would find its owner's XDG_RUNTIME_DIR and, after a boot, their home."""
        await self._sessions.wait_for(job.spec.uid)

    async def place_ahead(self, job: Job, command: Process) -> None:
        """Moving a process is the slowest step of a start, so the next job's command is moved while it waits."""
        if self._no_cgroups or job.spec.inside:
            return
        group = await in_thread(partial(self._containment.place_ahead, _cgroup_name(job), command, job.spec.uid))
        self._cgroups.add(group.name if group else "")

    def _is_placed_ahead(self, job: Job, command: Process) -> bool:
        """Then it gets its cgroup even if `cgroups` has been turned off since: it could open no GPU otherwise."""
        cgroup = None if self._obstacle else procfs.cgroup(command.pid)
        return self._containment.base.contains(cgroup) and str(cgroup).endswith(f"/{_cgroup_name(job)}")

    async def contain(self, job: Job, lease: Lease) -> Lease:
        """Put the command where it belongs. Where that fails, the lease says so, and the job gets host indices."""
        assert lease.command
        self._sessions.touch(job.spec.uid)
        placement = Placement(None)
        if not self._no_cgroups or self._is_placed_ahead(job, lease.command):
            self._cgroups.add("")  # however this goes, there may be something to remove
            minors = [self._table.state.gpus[hold.uuid].minor for hold in lease.holds]
            known = [minor for minor in minors if minor is not None]
            wanted = known if self.settings.enforce != "watch" and known == minors else None
            name, needs = _cgroup_name(job), job.spec.demand.needs
            try:
                placement = await in_thread(
                    partial(self._containment.place, name, lease.command, wanted, needs, job.spec.uid)
                )
            except ProcessLookupError:
                raise Refusal(f"cannot start job {job.marked_id}: its process has gone", "start it again") from None
            if wanted is None:  # no filter was tried, so what is known of filters stands
                self._last = replace(self._last, cgroup_problem=placement.cgroup_problem)
            else:
                self._last = placement
            if placement.cgroup:
                self._cgroups.add(placement.cgroup.name)
                fenced = wanted is not None and not placement.filter_problem
                return replace(lease, cgroup=placement.cgroup.name, fenced=fenced, enforced=placement.enforced)
        # Left where it is, the command would be behind a filter that was not made for it.
        if not job.spec.batch and (
            self._containment.base.contains(procfs.cgroup(lease.command.pid)) or self.lock_holds
        ):
            why = placement.cgroup_problem or self._no_cgroups
            raise Refusal(
                f"cannot give job {job.marked_id} access to its GPUs: {why}", "ask an admin to run `gpud check`"
            )
        return lease

    def expect_start(self) -> None:
        if not self._no_cgroups and not self._priming.is_alive():
            # Unlike `in_thread`, this returns only once the thread has had a processor.
            self._priming = threading.Thread(target=self._containment.prime, daemon=True)
            self._priming.start()

    def expect_hand_off(self) -> None:
        """A job that was placed ahead needs no move, and the wait for one would hold up the attaching of its filter."""
        if not self._cgroups_of_waiters():
            self.expect_start()

    def shelter(self, pid: int) -> bool:
        """It may block. If it fails, the job still runs, but a restart of the service ends it."""
        try:
            if not self._obstacle:
                self._containment.shelter(pid)
        except OSError as error:
            log.error("cannot move a keeper out of the daemon's cgroup: %s", error)
            return False
        return True

    async def admit(self, job: Job, process: Process) -> None:
        """Move a process that joins a job into that job's cgroup."""
        if job.lease and job.lease.cgroup:
            try:
                await in_thread(partial(Cgroup(job.lease.cgroup).add, process))
            except OSError as error:
                hint = f"see whether it still runs with `gpuctl show {job.marked_id}`"
                raise Refusal(f"cannot join job {job.marked_id}: {error.strerror}", hint) from None

    @property
    def lock_holds(self) -> bool:
        return self.is_locked and not self._lock_problem

    def clean_up_soon(self) -> None:
        if self._clean_up_timer is None:
            self._clean_up_timer = asyncio.get_running_loop().call_later(CLEAN_UP_AFTER, self._clean_up)

    def _clean_up(self) -> None:
        self._clean_up_timer = None
        if self._cgroups - self._cgroups_in_use():
            self._spawn(self.remove_empty_cgroups())

    async def remove_empty_cgroups(self) -> None:
        if not self._obstacle:
            before = set(self._cgroups)
            # Until a job's end has been reported, its empty cgroup still says whether it ran out of RAM.
            left = await in_thread(partial(self._containment.remove_empty, self._cgroups_in_use()))
            self._cgroups = left | (self._cgroups - before)

    def _cgroups_in_use(self) -> set[str | None]:
        leased = {job.lease.cgroup for job in self._table.state.leased.values() if job.lease}
        return leased | self._cgroups_of_waiters()

    def _cgroups_of_waiters(self) -> set[str]:
        """It goes by their names, since an earlier daemon may have made them."""
        found = set()
        for cgroup in self._cgroups:
            id = cgroup.rpartition("/job-")[2]
            job = self._table.state.jobs.get(int(id)) if id.isdecimal() else None
            if job and lifecycle.is_waiting(job) and not job.spec.batch:
                found.add(cgroup)
        return found

    def tick(self) -> None:
        self._sessions.tick()
        self._keep_lock()
        if self._clean_up_timer is None:
            self._clean_up()

    def _keep_lock(self) -> None:
        """Keep the lock as the settings want it."""
        # Without cgroups of their own, jobs would be locked out along with the logins.
        self._lock_problem = self._no_cgroups
        if self._obstacle:
            return
        if self.lock_holds:
            self._lock_problem = self._lock.apply(self._locked_minors())
            return
        try:
            if self._lock.lift():
                log.info("the lock on logins was lifted")
        except OSError as error:
            log.info("cannot look for an earlier lock on logins: %s", error.strerror)

    def _locked_minors(self) -> list[int] | None:
        """None for every GPU, even unknown ones. A lease from before the lock may have no cgroup to escape it by."""
        state = self._table.state
        spared = {
            hold.uuid
            for job in state.leased.values()
            for hold in job.gpus
            if job.lease and not job.lease.cgroup and not job.spec.batch
        }
        if not spared and (self.settings.gpus is None or not state.gpus):
            return None
        return [gpu.minor for gpu in self._table.managed() if gpu.minor is not None and gpu.uuid not in spared]

    def _fence_problem(self, gpus: list[Gpu]) -> str | None:
        problem = self._last.cgroup_problem or self._last.filter_problem
        if not problem and (unknown := [gpu for gpu in gpus if gpu.minor is None and not gpu.simulated]):
            return f"the driver does not say which device node GPU {unknown[0].index} has"
        return problem

    @property
    def no_fence(self) -> str | None:
        """Why a job that started now would have none."""
        if self.settings.enforce == "watch":
            return '`enforce` is "watch"'
        return self._no_cgroups or self._fence_problem(self._table.managed())

    def warnings(self) -> list[str]:
        """Where the machine falls short of the settings."""
        if self.settings.enforce == "watch":
            return []
        fence = None
        if self._obstacle == containment.NOT_MOUNTED:
            fence = self._obstacle
        elif not self._no_cgroups:
            fence = self._fence_problem(self._table.managed())
        lock = self._lock_problem if self.is_locked else None
        return [f"the {what} is off: {why}" for what, why in (("fence", fence), ("lock", lock)) if why]

    def notes(self) -> list[str]:
        return self._fence_notes() + self._sessions.notes()

    def _fence_notes(self) -> list[str]:
        """What is off by choice, or by nature."""
        if why := self._no_cgroups or self._last.cgroup_problem:
            return [f"the fence is off, and jobs are followed by process tree: {why}"]
        if self.settings.enforce == "watch":
            return ['the fence is off: `enforce` is "watch"']
        if any(gpu.simulated and gpu.minor is None for gpu in self._table.managed()):
            return ["the fence is off: these GPUs have no device nodes"]
        return []
