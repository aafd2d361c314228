"""What people do about suspending. Each function is the program of an errand (users.py)."""

from tests.simulation.gpus import DRIVER
from tests.simulation.keepers import sleep
from tests.simulation.users import ADMIN, USERS


def suspend(errand):
    """By its owner or an admin. Mostly the same person resumes it later."""
    if not errand.witness.tenures:
        return
    tenure = errand.rng.choice(errand.witness.tenures)
    errand.proc.uid = ADMIN if errand.maybe(0.2) else tenure.order.uid
    errand.witness.suspensions.asked_for.add(tenure.job)
    if (yield from errand.link.insist("suspend", job=tenure.job)) and errand.maybe(0.8):
        yield from sleep(errand.world, errand.rng.choice((0.5, 8)) * errand.rng.random())
        yield from errand.link.insist("resume", job=tenure.job)


def resume(errand):
    """Of any job that is off its GPU, by anyone."""
    if away := [tenure for tenure in errand.witness.tenures if tenure.is_away]:
        tenure = errand.rng.choice(away)
        errand.proc.uid = errand.rng.choice((ADMIN, tenure.order.uid, tenure.order.uid, errand.rng.choice(USERS)))
        yield from errand.link.insist("resume", job=tenure.job)


def _report_check(errand, has_passed):
    errand.proc.uid = ADMIN
    uuids = [errand.rng.choice(errand.world.gpus.cards).gpu.uuid]
    result = {"passed": uuids} if has_passed else {"failed": uuids}
    proofs = errand.witness.suspensions.proofs
    report = proofs.is_sent(has_passed)
    reply = yield from errand.link.insist("prove_suspend", driver=DRIVER, **result)
    if reply is not None:
        proofs.is_confirmed(report)
    return reply is not None


def prove(errand):
    """`gpud check --suspend` passes. It is run again if the daemon is not ready for the result."""
    while not (yield from _report_check(errand, has_passed=True)) and errand.world.stormy:
        yield from sleep(errand.world, 0.5)


def disprove(errand):
    """The check fails, and passes some time later."""
    yield from _report_check(errand, has_passed=False)
    yield from sleep(errand.world, errand.rng.uniform(0, 10))
    yield from prove(errand)


def resume_what_was_suspended_by_hand(errand):
    """All others must go on by themselves."""
    errand.proc.uid = ADMIN
    listing = yield from errand.link.insist("ls", fresh=False)
    for job in listing["jobs"]:
        if job["suspension"] and job["suspension"]["cause"] == "request":
            yield from errand.link.insist("resume", job=job["id"])
