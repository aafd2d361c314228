"""Sends requests to the simulation's daemon (tests/simulation), with no faults and no other clients."""

import math

from hypothesis import strategies as st

from gpuctl.protocol import wire
from tests.simulation.clock import Crash
from tests.simulation.users import ADMIN, USERS

MEMBER = USERS[1]
FLOATS = [math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 1e18, -1.0, 0.0, 5e-324]
INTEGERS = [0, -1, 1 << 31, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1]
TEXTS = ["", " ", "\0", "-1", "9" * 5000, "²", "\ufdd0@" + "9" * 5000 + "\ufdd1", "\ufdd0", "\n\x1b[2J"]


@st.composite
def requests(draw, verbs):
    """`verbs` has, for each verb, a request that is accepted and the values that may replace some of its own.

    Only a field or two is hostile, or the first check would refuse them all.
    """
    verb = draw(st.sampled_from(list(verbs)))
    sound, hostile = verbs[verb]
    chosen = draw(st.lists(st.sampled_from(list(hostile)), min_size=1, max_size=2))
    return draw(st.sampled_from([ADMIN, ADMIN, MEMBER])), verb, sound | {name: draw(hostile[name]) for name in chosen}


def let_pass(world, seconds):
    until = world.agenda.now + seconds
    while world.agenda.now < until:
        try:
            world.agenda.step()
        except Crash:
            world.host.daemon_died()
    assert world.witness.broken is None


def call(world, uid, verb, fields):
    end = world.host.listener.connect(world.kernel, world.kernel.spawn("gpuctl", uid))
    end.deliver(wire.encode({"v": wire.VERSION, "verb": verb, **fields}))
    deadline = world.agenda.now + 10
    while (reply := wire.take(end.answers, wire.MAX_REPLY)) is None:
        assert world.agenda.now < deadline
        let_pass(world, 1e-6)
    end.close()
    assert "ok" in reply or reply["error"]["code"] != "internal"
    return reply


def check_restart(world):
    stopped = world.host.daemon
    world.host.terminate(then=world.host.start)  # the host checks that the state is the same afterwards
    let_pass(world, 5)
    assert world.host.daemon not in (None, stopped)
