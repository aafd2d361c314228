"""What people do. Each errand is the program of a new process, and tells the witness what it sends and hears."""

import math

from gpuctl.protocol.units import GIB
from gpuctl.protocol.wire import Refusal
from tests.simulation.keepers import at_gate, compute, keep, open_gate, sleep
from tests.simulation.sockets import Away, Link
from tests.simulation.suspending import programs
from tests.simulation.witness import Order

USERS, ADMIN = (1001, 1002, 1003), 0


class Errand:
    def __init__(self, world, program, aim=None):
        """`aim` is the order that it is about, if that is not left to chance."""
        self.world, self.rng, self.witness, self.kernel = world, world.rng, world.witness, world.kernel
        self._aim = aim
        role = {Errand.request: "script", Errand.adopt: "outsider", Errand.join: "guest"}.get(program, "gpuctl")
        self.proc = self.kernel.spawn(role, self.rng.choice(USERS))
        self.link = Link(self.world, self.proc)
        self.kernel.run(self.proc, program(self))

    def maybe(self, chance):
        return self.rng.random() < chance

    def new_order(self, kind, demand=None):
        program = None
        if demand is None and self.world.theme.suspends and kind != "request" and self.maybe(0.75):
            demand, program = programs.choose_demand(self.rng)
        elif demand is None:
            demand = {"gpus": self.rng.choice((0, 1, 1, 1, 1, 1, 2, len(self.world.gpus.cards)))}
            for chance, more in (
                (0.2, {"share": True}),
                (0.1, {"share": True, "gpu_mem": 30 * GIB}),
                (0.15, {"time": self.rng.uniform(1, 8)}),
                (0.25 * (kind != "request"), {"preemptible": True}),
                (0.1, {"cpus": 3}),
                (0.1 * (demand["gpus"] == 1), {"gpus_max": 2}),
            ):
                demand |= more if self.maybe(chance) else {}
        key = f"key{len(self.witness.orders)}"
        limits = {demand.get("time", math.inf)}
        order = self.witness.orders[key] = Order(key, self.proc.uid, kind, demand, limits, self.world.agenda.now)
        order.program = program
        order.idles = program is None and self.maybe(0.15)
        order.pauses = program is programs.notebook or "idle" in demand
        return order

    def _recent(self, kind=None, among=8):
        """One of the last jobs that anyone was told of. The errand becomes its owner's."""
        orders = list(self.witness.orders.values())[-among:]
        if self.witness.tenures and self.maybe(0.4):
            orders = [tenure.order for tenure in self.witness.tenures]
        orders = [self._aim] if self._aim else orders
        if not (orders := [order for order in orders if order.id and kind in (None, order.kind)]):
            return None
        order = self.rng.choice(orders)
        self.proc.uid = order.uid
        return order

    def _wait(self, order, link, take, script=()):
        """The grant, or None if the job was refused, ended or given up."""
        asked, prepared, dawdles = False, False, self.maybe(0.1)
        give_up = self.world.agenda.now + (self.rng.uniform(0, 3) if self.maybe(0.15) else math.inf)
        while not (order.id and self.world.agenda.now >= give_up):
            try:
                if asked:
                    notice = link.notice()
                else:
                    fields = {"key": order.key, "kind": order.kind, "demand": order.demand, "script": script}
                    notice = {"notice": "standing", **(yield from link.call("ask", job=order.id, **fields))}
                    self.witness.accepted(order, notice["job"])
                    asked = True
                if notice is None:
                    yield give_up - self.world.agenda.now + 1e-6
                elif notice["notice"] == "standing" and notice["outcome"]:
                    return self.witness.standing(notice)
                elif notice["notice"] == "waiting" and notice["place"] == 1 and take and not prepared:
                    prepared = True
                    yield from link.call("prepare", job=order.id, key=order.key, **take)
                elif notice["notice"] == "offer":
                    yield from sleep(self.world, 7 * dawdles)
                    grant, dawdles = (yield from link.call("take", job=order.id, key=order.key, **take)), False
                    if grant["granted"]:
                        return grant
                    self.world.trace.reached["offer lapses"] += 1
            except Away:
                asked = prepared = False
                yield self.rng.uniform(0.02, 0.5)
            except Refusal:
                return None
        order.called_off = True
        yield from link.insist("withdraw", job=order.id, key=order.key, timed_out=True)
        return None

    def run(self):
        world, front, order = self.world, self.proc, self.new_order(self.rng.choice(("run", "run", "shell")))
        keeper = self.kernel.spawn("keeper", front.uid, front)
        command = self.kernel.spawn("command", front.uid, keeper)
        grant = None

        def as_keeper():
            while front.alive and not grant:
                yield math.inf
            if grant:
                open_gate(world, order, order.key, order.id, grant, command, (front, keeper))
                yield from keep(world, keeper, Link(world, keeper), command, order.id, order.key, front)

        self.kernel.run(keeper, as_keeper())
        self.kernel.run(command, at_gate(command, keeper))
        grant = yield from self._wait(order, self.link, {"keeper": keeper.pid, "command": command.pid})
        self.kernel.wake(keeper)
        while grant and (command.alive or keeper.alive):
            yield math.inf

    def request(self):
        """A script. What it starts may still be on a GPU that it gives back."""
        order = self.new_order("request")
        if not (grant := (yield from self._wait(order, self.link, {}, [self.proc.pid]))):
            return
        tenure = self.witness.granted(order, order.key, order.id, grant, [self.proc])
        yield from sleep(self.world, self.rng.uniform(0, 3))
        worker = self.kernel.spawn("child", order.uid, self.proc)
        worker.tenure = tenure
        self.kernel.run(worker, compute(self.world, worker))
        while tenure.gpus and self.maybe(0.8):
            yield from sleep(self.world, self.rng.choice((0.05, 3)) * self.rng.random())
            given = sorted(tenure.gpus)[: self.rng.choice((1, None))]
            tenure.gpus -= set(given)
            reply = yield from self.link.insist("release", job=order.id, gpus=given)
            if reply and reply["kept"]:
                self.witness.told(order.id, f"{given} are released", _lacks(given))
        yield from sleep(self.world, self.rng.uniform(0, 3))

    def adopt(self):
        """Somebody uses a GPU without asking, and may then make up for it."""
        index = self.rng.randrange(len(self.world.gpus.cards))
        self.world.gpus.enter(self.proc, [index])
        if self.maybe(0.8):
            with self.world.gpus.vouched_for():
                reply = yield from self.link.insist("adopt", pid=self.proc.pid)
            if reply:
                order = self.new_order("adopt", {})
                self.witness.accepted(order, reply["job"])
                self.proc.tenure = self.witness.granted(order, order.key, order.id, reply, [self.proc])
        yield from sleep(self.world, self.rng.uniform(0, 3))

    def join(self):
        if not (tenures := [tenure for tenure in self.witness.tenures if tenure.is_contained]):
            return
        chosen = next((tenure for tenure in tenures if tenure.order is self._aim), self.rng.choice(tenures))
        guest, id = self.proc, chosen.job
        guest.uid = chosen.order.uid
        if not (reply := (yield from self.link.insist("join", job=id))) or reply["attempt"] != chosen.attempt:
            return
        guest.tenure, guest.key = chosen, reply["key"]
        chosen.procs.append(guest)
        self.witness.tenures += [chosen] * (chosen not in self.witness.tenures)
        self.witness.told(id, f"{guest} has joined", lambda job: not guest.alive or guest.identity in job.guests)
        yield from compute(self.world, guest, forks=False)

    def start_container(self):
        """A job's docker asks where to put it. This process then becomes the container, with no parent in the job."""
        if not (tenures := [tenure for tenure in self.witness.tenures if tenure.is_contained]):
            return
        chosen, container = self.rng.choice(tenures), self.proc
        command, container.uid = chosen.procs[0], chosen.order.uid
        reply = yield from self.link.insist("containers", job=chosen.job, key=command.key)
        if not (reply and reply["cgroup"] in self.kernel.cgroups and command.alive):
            return
        container.role, container.cgroup, container.tenure = "container", reply["cgroup"], chosen
        chosen.procs.append(container)
        chosen.in_doubt = True  # its command may succeed, and the job still be cut short
        yield from compute(self.world, container, forks=False)
        self.world.trace.reached["container outlives its command"] += not command.alive

    def submit(self):
        rng, before = self.rng, self._recent("submit") if self.maybe(0.3) else None
        order = self.new_order("submit")
        batch = {"log": b"/log", "retries": rng.choice((0, 0, 2)), "restart": self.maybe(0.8)}
        fields = {"key": order.key, "command": [b"train"], "cwd": b"/", "demand": order.demand, "batch": batch}
        if self.maybe(0.3):
            order.notify = ("start", "end")
            fields |= {"notify": order.notify, "channels": ["webhook"]}
        if self.world.theme.has_calendar and self.maybe(0.4):
            order.begin = batch["begin"] = self.kernel.now().wall + rng.uniform(-1, 25)
        if self.maybe(self.world.theme.sweeps):
            order.tasks = rng.randint(2, 4)
            batch["sweep"] = {"spans": [{"first": 0, "last": order.tasks - 1}], "limit": rng.choice((None, None, 1))}
        if before and self.maybe(0.7):
            fields["after"], order.after = [{"job": before.id}], (before,)
        elif before:
            fields["after_any"] = [{"job": before.id}]
        elif self.maybe(0.4):
            way = rng.choice(({"whole": True}, {"provisional": True}, {"whole": True, "provisional": True}))
            batch |= way if self.maybe(0.7) else {"max_wait": rng.choice((0, 3))}
            order.may_not_run = True
        if not (standing := (yield from self.link.insist("submit", payload=b"%d" % rng.randrange(30), **fields))):
            return
        self.witness.accepted(order, standing["job"])
        self.witness.standing(standing)
        if batch.get("provisional"):
            yield from sleep(self.world, rng.uniform(0, 2))
            if self.maybe(0.05) or not (yield from self.link.insist("confirm", job=order.id, key=order.key)):
                return
        self.witness.told(order.id, "it may start", lambda job: not job.provisional)

    def retry(self):
        if old := self._recent("submit", among=25):
            order = self.new_order("submit", old.demand)
            order.limits, order.may_not_run, order.notify = old.limits, old.may_not_run, old.notify
            fields = {"key": order.key, "job": old.id, "after": []}
            if self.maybe(0.4) and (stored := (yield from self.link.insist("payload", job=old.id))):
                fields["payload"] = stored["payload"] + b"changed"  # as by `retry --env`
            if standing := (yield from self.link.insist("retry", **fields)):
                self.witness.accepted(order, standing["job"])

    def cancel(self):
        if not (order := self._recent()):
            return
        task = self.rng.randrange(order.tasks) if order.tasks and self.maybe(0.5) else None
        force, order.called_off = self.maybe(0.3), True
        if force and order.kind in ("request", "adopt"):
            self.proc.uid, order.taken_away = ADMIN, True
        reply = yield from self.link.insist("cancel", job=order.id, task=task, force=force)
        if reply and reply["kept"] and reply["was_live"]:
            self.witness.cancelled(reply["job"])
            self.witness.standing(reply)

    def cancel_mine(self):
        if not (first := self._recent()):
            return
        others = list(self.witness.orders.values())[-6:]
        mine = [first, *(order for order in others if order.id and order.uid == first.uid)]
        for order in mine:
            order.called_off = True
        fields = {"jobs": [order.id for order in mine], "queued": self.maybe(0.6), "force": self.maybe(0.2)}
        reply = yield from self.link.insist("cancel_mine", **fields)
        for id in reply["jobs"] if reply and reply["kept"] else ():
            self.witness.cancelled(id, running_too=not fields["queued"])

    def update(self):
        if not (order := self._recent()) or order.updating:
            return
        order.updating, order.is_plain = True, False
        what = self.rng.choice(("time", "priority", "held", "held"))
        if what == "held":
            order.held = True
            yield from self._set(order, what, True, lambda job: job.held)
            yield from sleep(self.world, self.rng.uniform(0, 8))
            self._aim = order
            yield from self.let_go()
        else:
            value = self.rng.randint(1, 9)
            if what == "time":
                order.limits.add(value)
            yield from self._set(order, what, value, lambda job: getattr(job.spec.demand, what) == value)
        order.updating = False

    def let_go(self):
        order = self._recent()
        order.held = not (yield from self._set(order, "held", False, _is_not_held_by_its_owner))

    def let_go_of_all(self):
        """What gpud has held, since its launches kept failing."""
        self.proc.uid = ADMIN
        listing = yield from self.link.insist("ls", fresh=False)
        for job in listing["jobs"]:
            if job["state"] == "held":
                self.world.trace.reached["held for failing launches"] += "no launch worked" in job["reason"]
                self.witness.doubt(job["id"], "its held is set")
                yield from self.link.insist("update", job=job["id"], held=False)

    def _set(self, order, what, value, test):
        self.witness.doubt(order.id, f"its {what} is set")
        if reply := (yield from self.link.insist("update", job=order.id, **{what: value})):
            self.witness.told(order.id, f"its {what} is set", test)
        return reply

    def drain(self):
        """One admin works at a time."""
        if any(proc.role == "admin" for proc in self.kernel.procs.values()):
            return
        self.proc.uid, self.proc.role = ADMIN, "admin"
        if self.maybe(0.7):
            uuid = self.rng.choice(self.world.gpus.cards).gpu.uuid if self.maybe(0.8) else None
            self.witness.drains.pop(uuid, None)
            self.witness.access.gpus_go_wrong(range(len(self.world.gpus.cards)))
            if (yield from self.link.insist("drain", gpus=[uuid] * bool(uuid), all=not uuid)) and uuid:
                self.witness.drains[uuid] = True
            yield from sleep(self.world, self.rng.uniform(0, 5))
        yield from self.restore()

    def restore(self):
        """The first ends a drain of the machine, and the second those of single GPUs."""
        self.proc.uid = ADMIN
        self.witness.drains.clear()
        with self.world.gpus.vouched_for(), self.witness.calendar.restoring():
            first = yield from self.link.insist("drain", all=True, off=True)
            second = yield from self.link.insist("drain", all=True, off=True)
        if first and second:
            self.witness.drains |= dict.fromkeys(second["uuids"], False)


def _is_not_held_by_its_owner(job):
    return not job.held or job.postponed or not job.live


def _lacks(indices):
    return lambda job: not (job.live and set(indices) & set(job.indices))
