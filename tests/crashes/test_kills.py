"""SIGKILL of the daemon, of the caller, of both, and of the job, at each of the driver's calls and while suspended.

Another user's job waits for the GPU throughout. It cannot fill its memory unless the first job is off the GPU.
"""

import os
import signal
from dataclasses import dataclass

import pytest

from tests.support.harness import PATIENCE, alive, parent_of, until

CALLS = {
    "suspend": ("GetState", "Lock", "GetState", "Checkpoint", "GetState"),
    "resume": ("GetState", "Restore", "GetState", "Unlock", "GetState"),
}


@dataclass
class Point:
    verb: str
    index: int  # in the verb's calls
    moment: str

    @property
    def name(self):
        return CALLS[self.verb][self.index]

    def __str__(self):
        return f"{self.verb}-{self.index}-{self.moment}-{self.name}"


def points():
    for verb, calls in CALLS.items():
        for index, name in enumerate(calls):
            moves_memory = name in ("Checkpoint", "Restore")
            for moment in ("before", "midway", "after") if moves_memory else ("before", "after"):
                yield Point(verb, index, moment)


class Held:
    """A job whose move is held at a point, and a job that waits for its GPU."""

    def __init__(self, site, point):
        self.site, self.point = site, point
        self.job = site.start().submit()
        if point.verb == "resume":
            self.job.suspend()
        self.gate = self._hold()
        self.caller = self.gate.wait()
        self.borrower = site.queue_borrower()

    def _hold(self):
        driver, point, calls = self.site.driver, self.point, CALLS[self.point.verb]
        if point.index == calls.index(point.name):
            gate = driver.hold(point.name, point.moment)
            self.job.request(point.verb)
            return gate
        # GetState comes several times, so a later one is reached from the call before it.
        with driver.hold(calls[point.index - 1], "after") as earlier:
            self.job.request(point.verb)
            earlier.wait()
            return driver.hold(point.name, point.moment)

    def kill_caller(self):
        os.kill(self.caller, signal.SIGKILL)
        until(lambda: not alive(self.caller), "the caller to die")

    def assert_keeps_gpu(self):
        self.site.await_rounds()
        assert self.job.step() in ("suspending", "resuming")
        assert "are being moved" in self.job.view()["reason"]
        assert self.borrower.step() == "queued"

    def assert_move_is_finished(self):
        job, borrower = self.job, self.borrower
        if self.point.verb == "suspend":
            job.await_step("suspended")
            borrower.await_start()
            job.request("resume")
            borrower.finish()
        job.await_step("running")
        self.assert_job_is_unharmed()
        assert [self.site.driver.results(name) for name in ("Checkpoint", "Restore")] == [[0], [0]]

    def assert_job_is_unharmed(self):
        self.job.await_work()
        self.job.finish()
        self.borrower.finish()
        self.site.await_empty()

    def assert_gpu_is_handed_on(self):
        view = self.job.await_end()
        assert (view["state"], view["reason"], view["suspension"]) == ("failed", "killed by SIGKILL", None)
        self.borrower.await_start().finish()
        self.site.await_empty()


@pytest.fixture(params=list(points()), ids=str)
def held(site, request):
    return Held(site, request.param)


def test_the_daemon_is_back_before_the_call_returns(site, held):
    site.gpud.kill()
    site.gpud.start()
    held.assert_keeps_gpu()
    assert {call.caller for call in site.driver.calls() if alive(call.caller)} == {held.caller}
    held.gate.open()
    held.assert_move_is_finished()


def test_the_call_returns_while_the_daemon_is_away(site, held):
    site.gpud.kill()
    held.gate.open()
    until(lambda: not alive(held.caller), "the caller to leave")
    if held.job.is_on_gpu():
        held.job.await_work()  # it is not left locked
    site.gpud.start()
    held.assert_move_is_finished()


def test_the_daemon_and_the_caller(site, held):
    site.gpud.kill()
    held.kill_caller()
    site.gpud.start()
    if held.point.moment != "after":  # the call is still at work within the job
        held.assert_keeps_gpu()
    held.gate.open()
    held.assert_move_is_finished()


def test_the_caller(held):
    held.kill_caller()
    if held.point.index > 0:
        until(lambda: held.job.events("stalled"), "gpud to notice")
        held.gate.open()
        held.assert_move_is_finished()
    elif held.point.verb == "suspend":
        (failure,) = until(lambda: held.job.events("suspend-failed"), "the suspend to fail")
        assert "died" in failure
        held.gate.open()
        held.assert_job_is_unharmed()
    else:
        until(lambda: "died" in held.job.events("suspended")[-1], "the resume to be put off")
        held.gate.open()
        (held.site.work / f"gate{held.borrower.id}").touch()  # it may have the GPU meanwhile
        held.job.await_step("running")
        held.assert_job_is_unharmed()


def test_the_job(held):
    os.kill(held.job.pid, signal.SIGKILL)
    held.assert_gpu_is_handed_on()
    until(lambda: not alive(held.caller), "the caller to be ended")


def test_the_job_while_the_daemon_is_away(site, held):
    site.gpud.kill()
    os.kill(held.job.pid, signal.SIGKILL)
    site.gpud.start()
    held.assert_gpu_is_handed_on()


def test_the_daemon_while_the_job_is_suspended(site):
    job = site.start().submit()
    job.suspend()
    borrower = site.queue_borrower().await_start()
    job.request("resume")
    site.gpud.kill()
    site.gpud.start()
    site.await_rounds()
    assert (job.step(), job.is_frozen(), job.view()["blocked_by"]) == ("suspended", True, [borrower.id])

    site.gpud.kill()
    (site.work / f"gate{borrower.id}").touch()
    until(lambda: not alive(borrower.pid), "the borrower to end")
    site.gpud.start()
    job.finish()


@pytest.mark.parametrize("daemon", ["there", "away"])
@pytest.mark.parametrize("victim", ["command", "keeper", "gpuctl"])
def test_a_process_of_a_suspended_run(site, victim, daemon):
    job = site.start().run("--grace", "1s")
    job.suspend()
    borrower, cgroup = site.queue_borrower().await_start(), job.cgroup()
    if daemon == "away":
        site.gpud.kill()
    os.kill({"command": job.pid, "keeper": parent_of(job.pid), "gpuctl": job.process.pid}[victim], signal.SIGKILL)
    if daemon == "away":
        site.gpud.start()
    until(lambda: job.view()["ended"], "the job to end")
    assert job.process.wait(PATIENCE) != 0
    assert not alive(job.pid)
    assert site.gpud.listing()["gpus"][0]["jobs"] == [borrower.id]
    borrower.finish()
    site.await_empty()
    until(lambda: not cgroup.exists(), "its cgroup to be removed")


def test_only_the_cuda_process_of_a_suspended_job(site):
    """The script around it goes on once it has the GPU again."""
    job = site.start().run(command=["sh", "-c", '"$@"; echo "status $?"; read line', "sh", *site.command()])
    job.suspend()
    borrower = site.queue_borrower().await_start()
    os.kill(job.pid, signal.SIGKILL)
    until(lambda: site.gpud.listing()["suspend"]["ram_used"] == 0, "its RAM to be given back")
    assert job.step() == "suspended"
    borrower.finish()
    assert job.answer() == "status 137"
    job.await_step("running")
    assert site.driver.calls("Restore") == []
