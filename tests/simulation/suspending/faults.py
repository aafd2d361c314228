"""What goes wrong with suspending in particular."""

from tests.simulation import faults
from tests.simulation.users import Errand

LOOK_SECONDS = 0.1
MOST_LOOKS = 80


def calls_fail(world):
    faults.spell(world, "calls fail", world.driver, "fails", 10)


def calls_hang(world):
    faults.spell(world, "calls hang", world.driver, "hangs", 6)


def ram_is_short(world):
    faults.spell(world, "RAM is short", world.cgroups, "ram_is_short", 6)


def filters_fail(world):
    faults.spell(world, "filters fail", world.cgroups, "filters_fail", 8)


def _kill(world, proc):
    if proc and proc.alive:
        world.trace.event(f"{proc.role} is killed", proc)
        world.kernel.end(proc)


def strike_within_a_move(world, looks=MOST_LOOKS):
    """Moves are short, so this waits for one."""
    if not (world.stormy and looks):
        return
    callers = [caller for caller in world.callers.values() if caller.target and caller.target.alive]
    if not callers:
        world.agenda.after(LOOK_SECONDS, strike_within_a_move, world, looks - 1)
        return
    caller = world.rng.choice(callers)
    blow = world.rng.choice(("daemon", "daemon", "absence", "caller", "caller", "process", "cancel", "disk"))
    if blow == "daemon":
        faults.crash(world)
    elif blow == "absence":
        faults.long_absence(world)
    elif blow == "caller":
        _kill(world, caller.proc)
    elif blow == "process":
        _kill(world, caller.target)
    elif blow == "disk":
        faults.full_disk(world)
    elif caller.target.tenure:
        Errand(world, Errand.cancel, caller.target.tenure.order)


def strike_while_suspended(world):
    if away := [tenure for tenure in world.witness.tenures if tenure.is_away]:
        tenure = world.rng.choice(away)
        blow = world.rng.choice(("process", "stranger", Errand.cancel, Errand.update))
        if blow == "process":
            _kill(world, world.rng.choice(tenure.procs))
        elif blow == "stranger":
            world.strangers.come_to(tenure.home)
        else:
            Errand(world, blow, tenure.order)
