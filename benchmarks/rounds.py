"""The processor time of one round of scheduling, with thousands of different demands. It needs no daemon."""

import gc
import random
import statistics
import time

from gpuctl.protocol.units import GIB
from gpud.core.state.policy import Limits
from tests.core.suspending.story import Lab
from tests.support.story import Machine

USERS = [f"user{number}" for number in range(20)]
ROUNDS = 9


def _under_limits(demands):
    machine = Machine(8, limits=Limits(gpus_per_user=4, gpus_when_others_wait=2))
    return _filled(machine, demands, preemptible=False)


def _at_limits(demands):
    """The one user is at their limit, so GPUs stay free and every demand has to be looked at."""
    return _filled(
        Machine(8, limits=Limits(gpus_per_user=4, gpus_when_others_wait=2)), demands, preemptible=False, users=USERS[:1]
    )


def _under_preemption(demands):
    return _filled(Machine(64), demands, preemptible=True)


def _under_slicing(demands):
    """Every job has had its slice. The RAM allows for two suspensions, so most waiters are weighed in vain."""
    lab = Lab(8, jobs="all", ram="25G")
    for user in USERS[:8]:
        lab.starts(user, time=86400)
    lab.passes("1h")
    _add_waiters(lab, demands, USERS)
    lab.settles()
    return lab


def _filled(machine, demands, preemptible, users=USERS):
    """Jobs run as far as the limits allow."""
    for number in range(len(machine.samples)):
        machine.submit(users[number % len(users)], time=86400, preemptible=preemptible)
    machine.reads()
    _add_waiters(machine, demands, users)
    return machine


def _add_waiters(machine, demands, users):
    """Each has its own --time, and some a --gpu-mem or a --priority."""
    chance = random.Random(demands)
    for number in range(demands):
        machine.passes("1s")
        machine.submit(
            chance.choice(users),
            gpus=chance.choice([1, 1, 1, 2, 4]),
            time=3600 + number,
            gpu_mem=chance.choice([None, None, chance.randint(1, 80) * GIB]),
            priority=chance.choice([0, 0, 0, 1]),
        )


def _timed_round(machine):
    began = time.thread_time()
    offered = machine.offers()
    seconds = time.thread_time() - began
    for job in offered:
        machine.takes(job)
    return seconds


def _rounds(machine):
    """The times of rounds of each kind: after nothing, after one job's end, and after the end of all."""
    times = {"nothing has changed": [], "one job has ended": [], "all have ended": []}
    first = _timed_round(machine)
    for _ in range(ROUNDS):
        times["nothing has changed"].append(_timed_round(machine))
        machine.exits(next(iter(machine.table.state.leased.values())))
        times["one job has ended"].append(_timed_round(machine))
    for job in list(machine.table.state.leased.values()):
        machine.exits(job)
    for _ in range(ROUNDS):
        times["all have ended"].append(_timed_round(machine))
        if not machine.table.round_was_cut:
            break
    return {"the first": [first], **times}


def rounds(_rig=None):
    cases = (
        ("8 GPUs under limits", _under_limits, 4000),
        ("8 GPUs, some free, under limits", _at_limits, 4000),
        ("64 GPUs under preemption", _under_preemption, 1000),
        ("8 GPUs with time slicing for all", _under_slicing, 4000),
    )
    for title, make, demands in cases:
        found = []
        for size in (demands, 10 * demands):
            machine = make(size)
            gc.collect()
            gc.freeze()  # as the daemon does with what has lived long
            found.append(_rounds(machine))
            gc.unfreeze()
        print(f"\nA round on {title}, CPU: median (longest)")
        print(f"  {'':22}{demands:>12} demands{10 * demands:>14} demands")
        for kind in found[0]:
            few, many = (statistics.median(times[kind]) for times in found)
            cells = [f"{1000 * statistics.median(each[kind]):.1f} ({1000 * max(each[kind]):.1f}) ms" for each in found]
            print(f"  {kind:22}{cells[0]:>20}{cells[1]:>22}{many / few:8.1f} x")
