"""Whatever is sent about suspending, the daemon answers or refuses, goes on, and starts again."""

import math
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.live_daemon import FLOATS, INTEGERS, MEMBER, TEXTS, call, check_restart, let_pass, requests
from tests.simulation import seams
from tests.simulation.gpus import DRIVER
from tests.simulation.keepers import open_gpus
from tests.simulation.themes import THEMES
from tests.simulation.users import ADMIN
from tests.simulation.witness import Order
from tests.simulation.world import World
from tests.support.effort import examples

SUSPENDED, RUNNING = 1, 2  # job ids
lengths = st.sampled_from([*FLOATS, *INTEGERS, 0.5, 3e8])
numbers = st.sampled_from([*INTEGERS, SUSPENDED, RUNNING, 3])
texts = st.sampled_from([*TEXTS, DRIVER, "580", "GPU-0", "GPU-1", "0"])
uuids = st.lists(texts, max_size=3) | st.just(["GPU-0"] * 5000)
demands = st.fixed_dictionaries(
    {"suspendable": st.booleans(), "idle": st.none() | lengths},
    optional={"gpus": numbers, "gpus_max": numbers, "share": st.booleans(), "time": lengths, "ram": numbers},
)
_JOB = {"command": [b"train"], "cwd": b"/", "payload": b"", "batch": {"log": b"/log"}}
_DEMAND = {"suspendable": True, "idle": 1.0}
_REF = {"job": numbers, "task": numbers}

VERBS = {
    "containers": ({"job": RUNNING, "key": "second"}, {"job": numbers, "key": texts | st.just("first")}),
    "suspend": ({"job": RUNNING}, _REF),
    "resume": ({"job": SUSPENDED}, _REF),
    "prove_suspend": ({"driver": DRIVER, "passed": ["GPU-0"]}, {"driver": texts, "passed": uuids, "failed": uuids}),
    "submit": ({"key": "new", "demand": _DEMAND, **_JOB}, {"demand": demands}),
    "fit": ({"demand": _DEMAND}, {"demand": demands}),
    "update": ({"job": SUSPENDED, "time": 60}, {"time": lengths, "keep": lengths, **_REF}),
    "cancel": ({"job": SUSPENDED}, {"force": st.booleans(), **_REF}),
}


def compute_for_ever(world, command):
    open_gpus(world, command)
    while True:
        yield math.inf


def a_world_with_fences():
    seeds = range(list(THEMES).index("suspending"), 1000, len(THEMES))
    return next(world for world in map(World, seeds) if world.settings.cgroups)


def start_job(world, key):
    demand = {"gpus": 1, "suspendable": True}
    order = Order(key, MEMBER, "submit", demand, {math.inf}, world.agenda.now, program=compute_for_ever)
    order.called_off = True  # any request may end it
    world.witness.orders[key] = order
    reply = call(world, MEMBER, "submit", {"key": key, "demand": demand, **_JOB})
    world.witness.suspensions.asked_for.add(reply["ok"]["job"])


@contextmanager
def daemon_with_a_suspended_job_and_a_running_one():
    """No more keepers can be forked, so that every later job goes on waiting."""
    world = a_world_with_fences()
    world.stormy = False
    with seams.standing_in(world, forecasts_made=1):
        try:
            world.host.start()
            let_pass(world, 1)
            assert "ok" in call(world, ADMIN, "prove_suspend", VERBS["prove_suspend"][0])
            start_job(world, "first")
            start_job(world, "second")
            let_pass(world, 4)
            assert "ok" in call(world, MEMBER, "suspend", {"job": SUSPENDED})
            let_pass(world, 4)
            world.launches.module_is_missing = True
            yield world
        finally:
            world.host.switch_off()


@pytest.mark.parametrize("verb", VERBS)
def test_each_request_is_accepted_before_it_is_spoilt(verb):
    with daemon_with_a_suspended_job_and_a_running_one() as world:
        assert [job["state"] for job in call(world, MEMBER, "ls", {})["ok"]["jobs"] if job["suspended"]] == ["running"]
        assert "ok" in call(world, ADMIN, verb, VERBS[verb][0])


@examples(25)
@given(st.lists(requests(VERBS), min_size=3, max_size=8))
def test_hostile_values_are_refused_or_do_no_harm(sent):
    with daemon_with_a_suspended_job_and_a_running_one() as world:
        for request in sent:
            call(world, *request)
        let_pass(world, 4)
        for verb in ("ls", "limits"):
            assert "ok" in call(world, MEMBER, verb, {})
        check_restart(world)
