"""Commands, the keepers that start them and report on them as docs/protocol.md has it, and couriers."""

import math
from contextlib import suppress
from dataclasses import dataclass

from gpuctl.protocol.wire import STEP, TURNED_AWAY, Refusal
from tests.simulation.sockets import Away, Link


def sleep(world, seconds):
    until = world.agenda.now + seconds
    while (left := until - world.agenda.now) > 1e-9:
        yield left


def open_gpus(world, proc):
    """False if it is kept off them. With no fence, whoever suspends a job by hand is warned to see to that."""
    tenure, group = proc.tenure, world.cgroups.named(proc.cgroup)
    is_kept_off = group.is_shut if group else tenure.is_away
    if is_kept_off:
        world.trace.event("GPU is denied", proc)
        return False
    world.gpus.enter(proc, [tenure.home] if tenure.is_away else sorted(tenure.gpus))
    return True


def compute(world, proc, *, forks=True):
    """A command, or one of its children. It may open its GPUs late, outlive its parent, and ignore SIGTERM."""
    rng, tenure = world.rng, proc.tenure
    proc.lingers = rng.choice((0, 0, 0, 1, 1000))
    proc.saves = proc.role == "command" and rng.random() < 0.5
    yield from sleep(world, rng.choice((0, 0, 0.3, 2)) * rng.random())
    if tenure.lasts and not tenure.order.idles and not open_gpus(world, proc):
        return 1
    if forks and tenure.is_contained and rng.random() < 0.3:
        tenure.procs.append(child := world.kernel.spawn("worker", proc.uid, proc))
        world.kernel.run(child, compute(world, child, forks=False))
    yield from sleep(world, tenure.order.runs_for or rng.choice((0.05, 2, 5, 15)) * rng.random())
    if rng.random() < 0.25:
        return 1
    if proc.role == "command":
        world.witness.exits_well(proc)
    return 0


def open_gate(world, order, key, id, grant, command, minders):
    command.key = key
    command.tenure = world.witness.granted(order, key, id, grant, [command], (command, *minders))
    program = order.program or compute
    world.kernel.run(command, program(world, command))


def keep(world, keeper, link, command, id, key, front=None, on_failure=lambda: None):
    """Reports at each change and each new connection, until the job has ended and that is on disk."""
    facts, heard, finished = {}, None, False
    while not (finished and not keeper.children):
        if not command.alive:
            facts |= {"exit_code" if command.status >= 0 else "signal": abs(command.status)}
            facts |= {"empty": not keeper.children}
        elif front and not front.alive:
            facts |= {"abandoned": True}
            command.tenure.in_doubt = True
        try:
            if finished or (heard == facts and not link.notice()):
                yield math.inf
                continue
            standing = yield from link.call("report", job=id, key=key, **facts)
        except Away:
            standing = None
        except Refusal as refusal:
            standing, finished = None, refusal.code == "unknown"
        if standing and standing["kept"]:
            heard, finished = dict(facts), standing["state"] not in ("running", "ending")
            world.witness.standing(standing)
            if "exit_code" in facts:
                world.witness.status_is_safe(command)
        elif not finished:
            heard = None
            on_failure()
            yield world.rng.uniform(0.02, 1)
    world.witness.status_is_safe(command)


@dataclass
class Launches:
    """What is wrong just now. The first two hit one user."""

    unlucky: int
    folder_is_away: bool = False
    mount_hangs: bool = False
    module_is_missing: bool = False


class ForkServer:
    def __init__(self, world):
        self._world = world

    def rest(self):
        pass

    async def start(self, brief, receipt, said, patience, spared):
        loop, disk, receipts = self._world.host.loop, self._world.disk, []
        self._world.witness.launches(brief["key"])
        await loop.in_thread(lambda: None)
        if self._world.launches.module_is_missing:
            raise ChildProcessError(0, "the process that forks it died")
        with suppress(OSError):
            receipts.append(disk.behind(receipt()))
        await Deputy(self._world, brief, receipts, said).closed


class Deputy:
    """The keeper of a submitted job."""

    def __init__(self, world, brief, receipts, said):
        self._world, self._brief, self._receipts, self._daemon = world, brief, receipts, world.host.daemon
        self._proc = world.kernel.spawn("keeper", brief["identity"]["uid"])
        self._command = None  # once it has begun
        self.asked = False
        self._said, self.closed = said, world.host.loop.create_future()
        said.data += b"1\n"
        self.order = world.witness.orders[brief["key"].partition(".")[0]]
        world.deputies[self._proc] = self
        world.kernel.run(self._proc, self._program())

    def close_stderr(self, last_word=""):
        if not self.closed.done():
            self._said.data += last_word.encode()
            self.closed.set_result(None)

    def _program(self):
        world, keeper, (id, key) = self._world, self._proc, (self._brief["job"], self._brief["key"])
        yield from sleep(world, world.rng.choice((0.03, 0.03, 2)) * world.rng.random())
        self._said.data += f"{STEP}folder\n".encode()
        while world.launches.mount_hangs and keeper.uid == world.launches.unlucky:
            yield 0.5
        if world.launches.folder_is_away and keeper.uid == world.launches.unlucky:
            self.close_stderr("cannot enter its folder")
            return
        self._said.data += f"{STEP}begin\n".encode()
        link, command = Link(world, keeper), world.kernel.spawn("command", keeper.uid, keeper)
        world.kernel.run(command, at_gate(command, keeper))
        grant = None
        if world.host.daemon is self._daemon or (world.host.daemon and world.rng.random() < 0.5):
            self.asked = True
            grant = yield from link.insist(
                "begin", job=id, key=key, attempt=self._brief["attempt"], command=command.pid
            )
        self.order.may_not_run |= self.asked and not command.alive
        if not (grant and grant["granted"]):
            world.trace.reached["keeper turned away"] += 1
            self.close_stderr(TURNED_AWAY if command.alive else "its command was killed")
            return
        self._command = command
        self.close_stderr()
        open_gate(world, self.order, key, id, grant, command, (keeper,))
        yield from keep(world, keeper, link, command, id, key, on_failure=self.leave_receipt)

    def leave_receipt(self, *, shutdown=False):
        if not self._command or (self._command.alive and not shutdown):
            return
        for path, file in self._receipts:
            file.change(0, b"shutdown" if self._command.alive else b"%-8d" % self._command.status)
            file.mtime = self._world.kernel.now().wall
            file.sync()
            self._world.disk.keep_name(path)
            self._world.disk.keep_name(path.parent)
            self._world.trace.reached["receipt"] += 1
            self._world.witness.status_is_safe(self._command)


def at_gate(command, keeper):
    while keeper.alive:
        yield math.inf
    return 125


class Courier:
    """The process that delivers a notification, to a server that is sometimes down."""

    def __init__(self, world, order):
        fails = world.stormy and world.rng.random() < 0.2
        self.complaint = "the server answered 503" if fails else ""
        world.trace.event("delivery fails" if fails else "delivery", f"{order['occasion']} of job {order['job']['id']}")
        world.witness.notified(order["job"], order["occasion"])

    def wait(self):
        return 1 if self.complaint else 0

    def kill(self):
        pass
