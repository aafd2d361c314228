"""Whatever values the verbs of the calendar are sent, the daemon answers or refuses, goes on, and starts again."""

from contextlib import contextmanager

from hypothesis import example, given
from hypothesis import strategies as st

from tests.fuzz.live_daemon import FLOATS, INTEGERS, MEMBER, TEXTS, call, check_restart, let_pass, requests
from tests.simulation import seams
from tests.simulation.users import ADMIN
from tests.simulation.world import World
from tests.support.effort import examples

NOW = 1.8e9
times = st.sampled_from([*FLOATS, *INTEGERS, NOW - 30, NOW + 1, NOW + 5, NOW + 9, NOW + 3e8, NOW + 1e11])
lengths = st.sampled_from([*FLOATS, *INTEGERS, 1, 3e8])
numbers = st.sampled_from([*INTEGERS, 1, 2])
texts = st.sampled_from([*TEXTS, "0", "1", "GPU-", "H100", f"user{MEMBER}"])
names = st.lists(texts, max_size=2) | st.just(["0"] * 5000)
_GPUS = {"gpus": numbers, "gpu_ids": names, "types": names}
_PERIOD = {"begins": times, "ends": times}
_SOUND_PERIOD = {"begins": NOW + 4, "ends": NOW + 6}
_JOB = {"command": [b"train"], "cwd": b"/", "payload": b""}
_BATCHES = st.fixed_dictionaries({"log": st.just(b"/log"), "begin": times}, optional={"max_wait": lengths})

# For each verb: a request that is accepted, and the values that may replace some of its own.
VERBS = {
    "reserve": ({"key": "new", **_SOUND_PERIOD}, {"key": texts, "user": texts, "reason": texts, **_PERIOD, **_GPUS}),
    "update_reservation": (
        {"id": 1, "reason": "x"},
        {"id": numbers, "time": lengths, "reason": texts, **_PERIOD, **_GPUS},
    ),
    "cancel_reservation": ({"id": 1}, {"id": numbers}),
    "drain": (
        {"gpus": ["1"], **_SOUND_PERIOD},
        {"key": texts, "gpus": names, "all": st.booleans(), "off": st.booleans(), "reason": texts, **_PERIOD},
    ),
    "submit": ({"key": "new", "batch": {"log": b"/log", "begin": NOW + 5}, **_JOB}, {"batch": _BATCHES}),
    "update": ({"job": 1, "time": 2}, {"time": lengths}),
    "reservations": ({}, {"id": numbers}),
    "limits": ({}, {"user": texts}),
    "unleased": ({}, {"user": texts, "since": times, "after": texts}),
}


@contextmanager
def daemon_with_a_booking_and_a_job():
    """No keeper can be forked, so that every job goes on waiting."""
    world = World(0)
    world.stormy, world.launches.module_is_missing = False, True
    with seams.standing_in(world, forecasts_made=1):
        try:
            world.host.start()
            let_pass(world, 1)
            booking = {"key": "first", "begins": NOW + 7, "ends": NOW + 12, "gpu_ids": ["0"]}
            job = {"key": "first", "batch": {"log": b"/log", "begin": NOW + 60}, **_JOB}
            assert "ok" in call(world, MEMBER, "reserve", booking)
            assert "ok" in call(world, MEMBER, "submit", job)
            yield world
        finally:
            world.host.switch_off()


def test_each_request_is_accepted_before_it_is_spoilt():
    with daemon_with_a_booking_and_a_job() as world:
        for verb, (sound, _) in VERBS.items():
            assert "ok" in call(world, ADMIN, verb, sound), verb


@examples(40)
@given(st.lists(requests(VERBS), min_size=3, max_size=8))
@example([(ADMIN, "reserve", {"key": "new", "begins": NOW + 4, "ends": -1.7e308})])
@example([(ADMIN, "update_reservation", {"id": 1, "begins": 1.7e308, "time": 1.7e308})])
def test_hostile_values_are_refused_or_do_no_harm(sent):
    with daemon_with_a_booking_and_a_job() as world:
        for request in sent:
            call(world, *request)
        let_pass(world, 8)
        for verb in ("ls", "reservations", "limits"):
            assert "ok" in call(world, MEMBER, verb, {})
        check_restart(world)
