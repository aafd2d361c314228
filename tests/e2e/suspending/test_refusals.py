"""What cannot be suspended is refused with its reason, before any call to the driver."""

import os
import shlex

from tests.support.cuda_site import ALICE, BOB, Site
from tests.support.driver import GIB, MIB
from tests.support.harness import as_user, assert_refused, finish, line_from, until


def refusal(site, id, uid=ALICE):
    reply = site.call(uid, "suspend", job=id)
    assert "ok" not in reply, reply
    return str(reply)


def test_a_job_of_the_wrong_shape(gpud, make_driver):
    site = Site(gpud, make_driver(2), gpus=2)
    for index in (0, 1):
        site.driver.set(index, total=80 * GIB)
    site.start()
    for demand, why in (
        ((), "it has no CUDA process"),
        (("-n", 2), "only a job for exactly one GPU"),
        (("--share", "--gpu-mem", "1G"), "it shares its GPU"),
    ):
        held = gpud.hold(*demand, user=as_user(ALICE))
        assert why in refusal(site, held.job)
        finish(held)

    one = shlex.join(site.gated_command())
    job = site.run(command=["sh", "-c", f"{one} & {one}"])
    line_from(job.process.stdout)
    assert_refused(site.ctl(ALICE, "suspend", job.id), 1, "it has 2 processes on the GPU")
    assert site.driver.calls() == []


def test_a_machine_or_a_user_that_does_not_allow_it(site):
    gpud, driver = site.gpud, site.driver
    job = site.start().submit()
    assert "it belongs to" in refusal(site, job.id, uid=BOB)

    driver.set(0, persistent=0)
    assert "persistence mode is off" in refusal(site, job.id)
    driver.set(0, persistent=1)

    driver.use(0, job.pid, MIB, kind="mps")
    assert "MPS runs on GPU 0" in refusal(site, job.id)
    driver.set("0/mps", **{str(job.pid): None})

    driver.set(0, mig=1)
    assert "MIG" in refusal(site, job.id)
    driver.set(0, mig=None)

    for setting, value, why in (("jobs", "none", "suspending is turned off"), ("ram", "4M", "is left of the 4M")):
        before = gpud.listing()["suspend"]
        gpud.tables = f'[suspend]\n{setting} = "{value}"'
        gpud.reload()
        until(lambda before=before: gpud.listing()["suspend"] != before, "the reload")
        assert why in refusal(site, job.id)

    gpud.stop()
    driver.set(".", driver="570.172.08")
    site.start(proved=False)
    assert "driver 580 or later, and this machine has 570.172.08" in refusal(site, job.id)
    assert driver.calls() == []
    job.finish()


def test_too_little_ram(site):
    """The job takes more of its GPU than this machine has RAM, and never touches it."""
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // GIB + 1
    command = site.gated_command("--untouched", f"{gigabytes}G")
    site.driver.set(0, total=(gigabytes + 1) * GIB)
    site.start(tables=f'[suspend]\nram = "{2 * gigabytes}G"\nslice = "10ms"')
    job = site.submit(command=command)
    assert "of RAM, and the machine has" in refusal(site, job.id)
    job.finish()

    job = site.submit("--suspendable", command=command)
    borrower = site.queue_borrower()
    (failure,) = until(lambda: job.events("suspend-failed"), "gpud to try")
    assert "of RAM, and the machine has" in failure
    assert (site.driver.calls(), borrower.step()) == ([], "queued")
    job.finish()
