"""What goes wrong. Faults come in clusters, since recovery is when a second one does most harm."""

from tests.simulation.users import Errand


def crash(world):
    if world.host.loop:
        world.trace.event("daemon is killed")
        world.host.daemon_died()


def long_absence(world):
    """Jobs end meanwhile, and time limits, preemptions and reclaims fall due."""
    if world.host.loop:
        world.host.after_death(lambda: world.agenda.after(world.rng.uniform(4, 12), world.host.start))
        crash(world)


def die_in_a_write(world):
    """At one of its next changes to the disk. The power may fail then, or just after the next one's answers."""
    rng = world.rng
    name, most = rng.choice((("journal", 2), ("journal", 4), ("snapshot", 12), ("state", 1), ("launches", 1), ("", 8)))
    world.disk.fuse, world.disk.fuse_file = rng.randint(1, most), name

    def cut_soon():
        world.host.start()
        world.cut_after_replies = rng.randint(1, 3)

    def again():
        world.host.start()
        if world.stormy:
            die_in_a_write(world)

    world.host.after_death(rng.choice((None, world.host.cut_power, cut_soon, cut_soon, again)))


def power_cut(world):
    world.host.cut_power()


def restart(world):
    world.host.terminate()


def reboot(world):
    world.host.terminate(then=world.host.shut_down)


def kill(world):
    if procs := [proc for proc in world.kernel.procs.values() if proc.uid]:
        proc = world.rng.choice(procs)
        # `pkill -9` may get gpuctl and its keeper at once.
        for each in (proc, proc.parent) if proc.parent and world.rng.random() < 0.3 else (proc,):
            world.trace.event(f"{each.role} is killed", each)
            world.kernel.end(each)


def pile_on(world):
    """Several things happen to one running job, within its grace period."""
    if not world.witness.tenures:
        return
    rng, tenure = world.rng, world.rng.choice(world.witness.tenures)

    def kill_minder(world):
        if proc := next((proc for proc in rng.sample(tenure.minders, len(tenure.minders)) if proc.alive), None):
            world.trace.event(f"{proc.role} is killed", proc)
            world.kernel.end(proc)

    def strike(blow):
        if world.stormy and world.host.on:
            Errand(world, blow, tenure.order) if blow in errands else blow(world)

    errands = (Errand.cancel, Errand.cancel_mine, Errand.update, Errand.join)
    first = rng.sample((kill_minder, kill_minder, full_disk, *errands), 3)
    for turn, blow in enumerate((*first, rng.choice((crash, power_cut, reboot, kill_minder)))):
        world.agenda.after(0.2 * (turn + rng.random()), strike, blow)


def spell(world, kind, subject, name, seconds):
    world.trace.event(kind)
    setattr(subject, name, True)
    world.agenda.after(world.rng.uniform(0, seconds), setattr, subject, name, False)


def full_disk(world):
    if world.disk.find(world.state):
        spell(world, "disk is full", world.disk, "full", 6)


def failing_disk(world):
    if world.host.daemon:
        spell(world, "disk is failing", world.disk, "failing", 4)


def folder_is_away(world):
    spell(world, "folder is away", world.launches, "folder_is_away", 14)


def mount_hangs(world):
    spell(world, "mount hangs", world.launches, "mount_hangs", 14)


def module_is_missing(world):
    spell(world, "module is missing", world.launches, "module_is_missing", 3)


def _step(world, sizes):
    return world.rng.choice((-1, 1)) * world.rng.choice(sizes)


def clock_step(world):
    world.set_clock(_step(world, (2, 100, 7200, 400 * 86400)))


def clock_slips(world):
    """By about the length of a booking, or far, and is soon put right."""
    step = world.set_clock(_step(world, (1, 4, 10, 400 * 86400)))
    world.agenda.after(world.rng.uniform(0, 4), world.set_clock, -step)


def lose_gpu(world):
    """The driver lists it as lost, or not at all."""
    card = world.rng.choice(world.gpus.cards)
    card.vanishes_when_lost = world.rng.random() < 0.4
    spell(world, "GPU vanishes" if card.vanishes_when_lost else "GPU is lost", card, "lost", 6)


def hang_driver(world):
    spell(world, "driver hangs", world.gpus, "hangs", 4)


def xid(world):
    card, number = world.rng.choice(world.gpus.cards), world.rng.choice((13, 79))
    world.trace.event(f"Xid {number}", card.gpu.index)
    card.xids.append(number)
