"""What people do with the calendar. Each function is the program of an errand (users.py)."""

from functools import partial

from tests.simulation.bookings.calendar import end_of
from tests.simulation.keepers import sleep
from tests.simulation.users import ADMIN, USERS, Errand

CROWDED = 3  # bookings that are about to begin or under way, at which people stop adding more
SOON = 12


def _wall(errand):
    return errand.kernel.now().wall


def _is_crowded(errand):
    shown = errand.witness.calendar.shown.values()
    return sum(view["begins"] < _wall(errand) + SOON for view in shown) >= CROWDED


def _period(errand):
    begins = _wall(errand) + errand.rng.choice((0, 4, SOON, SOON)) * errand.rng.random()
    return {"begins": begins, "ends": begins + errand.rng.uniform(2, 8)}


def _gpus(errand):
    cards = len(errand.world.gpus.cards)
    count = errand.rng.choice((1, 1, 1, 2, cards))
    if errand.maybe(0.3):
        return {"gpus": count, "gpu_ids": [str(index) for index in errand.rng.sample(range(cards), count)]}
    return {"gpus": count, "types": ["H100"]} if errand.maybe(0.2) else {"gpus": count}


def _heard(errand, entry, reply, asked):
    """The reply must have the terms that were asked for. A start that has just passed means now."""
    view = reply["reservation"]
    errand.witness.calendar.told(entry, view)
    if entry.may_be_ended:
        return
    as_asked = view["ends"] == asked.get("ends", view["ends"]) and view["begins"] >= asked.get("begins", 0)
    if entry.uid is not None:
        as_asked &= view["demand"]["gpus"] == asked.get("gpus", view["demand"]["gpus"])
    errand.witness.require(as_asked, "booking kept", f"{asked} gave {view}")


def reserve(errand):
    """By a member, or by an admin for one. Mostly its owner then has a job for it, sooner or later."""
    if _is_crowded(errand):
        return
    owner, fields = errand.proc.uid, _period(errand) | _gpus(errand)
    if errand.maybe(0.6):
        errand.proc.uid, fields["user"] = ADMIN, f"user{owner}"
    entry = errand.witness.calendar.new_entry(owner, by_admin=errand.proc.uid == ADMIN)
    fields |= {"key": entry.key, "reason": entry.key}
    if errand.maybe(0.15):
        yield from errand.link.insist("reserve", **fields)  # as if this reply were lost
    if not (reply := (yield from errand.link.insist("reserve", **fields))):
        return
    _heard(errand, entry, reply, fields)
    if errand.maybe(0.8):
        delay = min(SOON, fields["begins"] - _wall(errand)) + errand.rng.choice((-2, -0.5, 1, 4))
        yield from sleep(errand.world, delay)
        Errand(errand.world, partial(_use, owner=owner, gpus=errand.rng.randint(1, fields["gpus"])))


def _use(errand, owner, gpus):
    errand.proc.uid = owner
    demand = {"gpus": gpus, "time": errand.rng.uniform(1, 4)} if errand.maybe(0.5) else {"gpus": gpus}
    order = errand.new_order("submit", demand)
    yield from _submit(errand, order)
    order.is_plain = order.id is not None


def submit_long_job(errand):
    """It is likely to be there still when the next booking begins, unless gpud sees to that."""
    demand = errand.rng.choice(({"preemptible": True}, {"preemptible": True}, {"time": errand.rng.uniform(2, 8)}))
    order = errand.new_order("submit", {"gpus": 1, **demand})
    order.runs_for, order.idles = SOON, False
    yield from _submit(errand, order)


def _submit(errand, order):
    fields = {"key": order.key, "command": [b"train"], "cwd": b"/", "demand": order.demand, "batch": {"log": b"/log"}}
    if standing := (yield from errand.link.insist("submit", payload=b"0", **fields)):
        errand.witness.accepted(order, standing["job"])


def plan_maintenance(errand):
    if _is_crowded(errand):
        return
    errand.proc.uid, fields = ADMIN, _period(errand)
    if errand.maybe(0.1):
        fields["ends"] = None
    if errand.maybe(0.3):
        fields["all"] = True
    else:
        fields["gpus"] = [errand.rng.choice(errand.world.gpus.cards).gpu.uuid]
    entry = errand.witness.calendar.new_entry(None, by_admin=True)
    if reply := (yield from errand.link.insist("drain", key=entry.key, reason=entry.key, **fields)):
        errand.world.trace.reached["maintenance is planned"] += 1
        _heard(errand, entry, reply, fields)


def _change(errand, verb, fields, entry=None):
    """By its owner or an admin. Until the reply, and after a refusal, its terms are in doubt."""
    entries = [entry] if entry else [each for each in errand.witness.calendar.shown if each.told and not each.changing]
    if not entries:
        return
    entry = errand.rng.choice(entries)
    errand.proc.uid = entry.uid if entry.uid and errand.maybe(0.6) else ADMIN
    entry.changing, entry.told = True, None
    entry.admin_tried_a_change |= verb == "update_reservation" and errand.proc.uid == ADMIN
    if reply := (yield from errand.link.insist(verb, id=entry.id, **fields)):
        _heard(errand, entry, reply, fields)
    entry.changing = False


def update_reservation(errand):
    period = _period(errand)
    choices = (
        {"begins": period["begins"]},
        {"ends": period["ends"]},
        {"time": errand.rng.uniform(1, 8)},
        _gpus(errand),
    )
    yield from _change(errand, "update_reservation", errand.rng.choice(choices))


def cancel_reservation(errand):
    yield from _change(errand, "cancel_reservation", {})


def look(errand):
    """Some of these make the daemon work out a forecast."""
    recent = [order.id for order in errand.witness.orders.values() if order.id][-4:]
    verb, fields = errand.rng.choice(
        (
            ("ls", {}),
            ("ls", {"line": 0, "fresh": False}),
            ("show", {"job": errand.rng.choice(recent or [1])}),
            ("reservations", {}),
            ("limits", {}),
            ("limits", {"user": f"user{errand.rng.choice(USERS)}"}),
            ("unleased", {}),
        )
    )
    yield from errand.link.insist(verb, **fields)


def cancel_long_windows(errand):
    """Maintenance with no end, or one that a clock step has drawn out, would keep the queue from draining."""
    for entry, view in list(errand.witness.calendar.shown.items()):
        if entry.uid is None and end_of(view) - view["begins"] > 10 * SOON:
            yield from _change(errand, "cancel_reservation", {}, entry)


def give_up_over_the_limit(errand):
    """Such a job that has missed its booking is told that it cannot start."""
    errand.proc.uid = ADMIN
    for order in errand.witness.orders_over_the_limit():
        order.called_off = True
        yield from errand.link.insist("cancel", job=order.id)
