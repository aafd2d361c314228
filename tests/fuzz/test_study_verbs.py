"""Whatever is sent about grids, failures and changes, the daemon answers or refuses, goes on, and starts again."""

from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.live_daemon import FLOATS, INTEGERS, MEMBER, TEXTS, call, check_restart, let_pass, requests
from tests.fuzz.test_suspending_verbs import daemon_with_a_suspended_job_and_a_running_one
from tests.support.effort import examples

numbers = st.sampled_from([*INTEGERS, 1, 2, 3, 4])
texts = st.sampled_from([*TEXTS, "a", "{a}", "task"])
paths = st.sampled_from([b"", b"x", b"/{a}{a:99}{name}{params}", b"/" + b"{a}" * 9999, b"/\0"])
axes = st.fixed_dictionaries(
    {"names": st.lists(texts, max_size=3)},
    optional={
        "cells": st.sampled_from([b"", b"\0", b"\xff\0/\0..", b"x" * 40_000]),
        "numbers": st.lists(numbers, max_size=4),
        "width": numbers,
    },
)
_SPANS = [{"first": 0, "last": 1}]
sweeps = st.fixed_dictionaries(
    {"spans": st.just(_SPANS), "axes": st.lists(axes, max_size=3)}, optional={"max_failures": numbers}
)
batches = st.fixed_dictionaries(
    {"log": paths, "sweep": sweeps, "fills_logs": st.booleans()},
    optional={"error_log": paths, "snapshot": paths, "commit": texts, "hold": st.booleans()},
)
_CHANGES = {
    "demand": st.fixed_dictionaries({}, optional={"gpus": numbers, "ram": numbers, "idle": st.sampled_from(FLOATS)}),
    "changes": st.lists(st.sampled_from(["gpus", "ram", "idle", "time", "needs", "signal", ""]), max_size=3),
    "limit": numbers,
    "name": texts,
}
_REF = {"job": numbers, "task": numbers}
_GRID = {"log": b"/{a}", "fills_logs": True, "sweep": {"spans": _SPANS, "axes": [{"names": ["a"], "cells": b"1\x002"}]}}
_JOB = {"command": [b"train", b"{a}"], "cwd": b"/", "payload": b"", "batch": _GRID}
ENDED, WAITING = 3, 4  # the ids of two grids

VERBS = {
    "submit": ({"key": "new", **_JOB}, {"batch": batches, "name": texts}),
    "update": ({"job": WAITING, "changes": ["gpus"]}, _CHANGES | _REF),
    "retry": ({"key": "again", "job": ENDED}, _CHANGES | _REF | {"tasks": st.lists(numbers, max_size=3)}),
    "failures": ({"job": ENDED}, _REF | {"after": numbers, "limit": numbers}),
    "tasks": ({"job": ENDED}, {"job": numbers, "after": numbers, "unsuccessful": st.booleans()}),
    "payload": ({"job": ENDED}, _REF),
}


def add_grids(world):
    for key in ("ended", "waiting"):
        assert "ok" in call(world, MEMBER, "submit", {"key": key, **_JOB, "batch": _GRID | {"hold": True}})
    assert "ok" in call(world, MEMBER, "cancel", {"job": ENDED})


def test_each_request_is_accepted_before_it_is_spoilt():
    with daemon_with_a_suspended_job_and_a_running_one() as world:
        add_grids(world)
        for verb, (sound, _) in VERBS.items():
            assert "ok" in call(world, MEMBER, verb, sound), verb


@examples(40)
@given(st.lists(requests(VERBS), min_size=3, max_size=8))
def test_hostile_values_are_refused_or_do_no_harm(sent):
    with daemon_with_a_suspended_job_and_a_running_one() as world:
        add_grids(world)
        for request in sent:
            call(world, *request)
        let_pass(world, 4)
        for verb in ("ls", "history", "newest"):
            assert "ok" in call(world, MEMBER, verb, {})
        check_restart(world)
