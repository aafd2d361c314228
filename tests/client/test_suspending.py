"""`suspend`, `resume`, `cancel` and `gpuctl.resume()`, against a daemon whose answers are scripted."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import gpuctl
from gpuctl import notebooks
from gpuctl.cli import cancelling, suspending
from gpuctl.client import connection, following
from gpuctl.client.job_request import JobRef, JobRequest
from gpuctl.protocol.wire import Refusal
from gpuctl.remote.slurm import script
from tests.client.test_suspended_views import WHY, span, suspended
from tests.client.test_views import NOW, job

AWAY = connection.Away("cannot reach gpud: it is not running")


def running(**fields):
    return job(1, **{"state": "running", "started": NOW, "gpus": [0]} | fields)


def saving(progress):
    return suspended(step="suspending", progress=progress, suspensions=[], reason="alice asked")


def in_line(reason):
    waiter = suspended(reason=reason)
    waiter["suspension"]["wanted"] = True
    return waiter


@pytest.fixture
def daemon(monkeypatch):
    """Each request gets the next of its `answers`: a job, a whole reply, or an exception."""
    daemon = SimpleNamespace(answers=[], verbs=[])

    def call(verb, fields, *_):
        daemon.verbs.append(verb)
        answer = daemon.answers.pop(0)
        if isinstance(answer, BaseException):
            raise answer
        return {"now": NOW, "job": answer, "changed": True, "warnings": []} if "demand" in answer else answer

    monkeypatch.setattr(connection, "call", call)
    monkeypatch.setattr(following, "RETRY_SECONDS", 0)
    monkeypatch.setattr(suspending, "POLL_SECONDS", 0)
    monkeypatch.setattr(notebooks, "POLL_SECONDS", 0)
    monkeypatch.setattr(notebooks, "_troubles_told", set())
    monkeypatch.setenv("GPUD_JOB_ID", "1")
    yield daemon
    assert not daemon.answers


def said(capfd):
    out, err = capfd.readouterr()
    assert not out
    return [line.removeprefix("gpuctl: ") for line in err.splitlines()]


def test_a_demand_has_the_new_fields_only_if_they_are_set():
    assert not JobRequest([], {}, {}).demand().keys() & {"suspendable", "idle"}
    demand = JobRequest([], {}, {"suspendable": True, "idle": 0.0}).demand()
    assert (demand["suspendable"], demand["idle"]) == (True, 0)


@pytest.mark.parametrize(("name", "value"), [("suspendable", True), ("idle", 60.0), ("idle", 0.0)])
def test_slurm_refuses_the_options_by_name(name, value):
    with pytest.raises(Refusal, match=f"cannot use --{name} on Slurm"):
        script.check(None, "submit", JobRequest([], {}, {name: value}))


def test_one_refusal_does_not_stop_the_rest(daemon, capfd):
    accepted = {"now": NOW, "job": saving(0), "changed": True, "warnings": ["it has no fence"]}
    daemon.answers += [Refusal("cannot suspend job 2: it has 2 GPUs", "cancel it"), accepted]
    assert suspending.suspend([JobRef(2), JobRef(1)], wait=False) == 1
    assert said(capfd)[1:] == [
        "hint: cancel it",
        "warning: it has no fence",
        "job 1 is being suspended; `gpuctl resume 1` lets it go on",
    ]


def test_a_wait_outlasts_a_restart_and_gives_a_log_no_line_for_each_percent(daemon, capfd):
    daemon.answers += [saving(0), saving(0.4), AWAY, saving(0.9), suspended()]
    assert suspending.suspend([JobRef(1)], wait=True) == 0
    assert said(capfd) == ["job 1 is suspending: alice asked", "job 1 is suspended; `gpuctl resume 1` lets it go on"]


@pytest.mark.parametrize(("age", "why"), [(-1, "the driver said no"), (60, "it was called off")])
def test_a_suspend_that_fails_gives_its_own_reason_and_not_an_earlier_ones(daemon, capfd, age, why):
    events = [{"kind": "suspend-failed", "time": NOW - age, "text": "the driver said no"}]
    daemon.answers += [saving(0), running(), running(events=events)]
    assert suspending.suspend([JobRef(1)], wait=True) == 1
    assert said(capfd)[1] == f"cannot suspend job 1: {why}"


@pytest.mark.parametrize("afterwards", [{"attempt": 2}, {"state": "queued"}])
def test_a_job_that_lost_its_state_and_runs_anew_was_not_resumed(daemon, capfd, afterwards):
    daemon.answers += [in_line("it is next"), running(**afterwards)]
    assert suspending.resume([JobRef(1)], wait=True) == 1
    assert "starts again from the beginning" in said(capfd)[1]


def test_a_job_that_was_resumed_between_two_looks_did_not_fail(daemon):
    daemon.answers += [saving(0), running(suspensions=[span(1, 0)])]
    assert suspending.suspend([JobRef(1)], wait=True) == 0


@pytest.mark.parametrize("verb", ["suspend", "resume"])
def test_a_wait_fails_if_the_job_ends(daemon, capfd, verb):
    daemon.answers += [saving(0), running(state="cancelled", ended=NOW, reason="cancelled by bob")]
    assert getattr(suspending, verb)([JobRef(1)], wait=True) == 1
    assert said(capfd)[1] == f"cannot {verb} job 1: it has ended: cancelled by bob"


def test_cancel_says_which_jobs_cannot_save(daemon, capfd):
    cancelled = {"ref": "1", "was_live": True, "kind": "submit", "kept": True}
    daemon.answers += [cancelled | {"cannot_save": ["1.0", "1.3"]}, cancelled]
    assert cancelling.cancel(["1", "2"]) == 0
    assert said(capfd) == ["jobs 1.0, 1.3 are suspended, so they have no chance to save their work"]
    far = SimpleNamespace(
        target="far",
        listing=lambda **_: {"jobs": [suspended()]},
        cancel_mine=lambda ids, **_: {"jobs": ids, "kept": True, "cannot_save": ["1"]},
    )
    cancelling._all_of(far, None, queued=False, name=None, dry_run=False, force=False)
    assert said(capfd) == ["cancelled 1 job on far", "job far:1 is suspended, so it has no chance to save its work"]


def test_a_program_is_told_each_new_reason_once(daemon, capfd):
    daemon.answers += [in_line("job 2 runs"), in_line("job 2 runs"), AWAY, in_line("job 3 runs"), running()]
    assert gpuctl.resume()
    assert said(capfd) == ["job 1 is suspended: job 2 runs", "job 1 is suspended: job 3 runs", "job 1 runs again"]


@pytest.mark.parametrize(("cause", "verb"), [("idle", "resume"), ("request", "show")])
def test_a_program_asks_again_unless_a_person_has_suspended_it(daemon, cause, verb):
    anew = suspended()
    anew["suspension"]["cause"] = cause
    daemon.answers += [in_line(WHY), anew, running()]
    assert gpuctl.resume()
    assert daemon.verbs == ["resume", "show", verb]


@pytest.mark.parametrize("answer", [running(), Refusal("`verb` must be one of ask, ls", "", "protocol")])
def test_it_is_silent_if_the_job_runs_or_the_daemon_cannot_suspend(daemon, capfd, answer):
    daemon.answers.append(answer)
    assert gpuctl.resume()
    assert not said(capfd)


@pytest.mark.parametrize("variables", [{"GPUD_JOB_ID": ""}, {"GPUD_JOB_ID": "x"}, {"SLURM_JOB_ID": "1"}])
def test_outside_a_job_of_gpuds_nothing_is_asked(daemon, monkeypatch, variables):
    monkeypatch.delenv("GPUD_JOB_KEY", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpuctl.resume()
    with pytest.raises(Refusal, match="cannot tell which job"):
        suspending.this_job(None)
    assert not daemon.verbs


def test_a_daemon_that_stays_away_ends_the_wait_and_is_told_of_once(daemon, capfd, monkeypatch):
    monkeypatch.setattr(notebooks, "AWAY_SECONDS", 0)
    daemon.answers += [in_line(WHY), AWAY, AWAY]
    assert [gpuctl.resume(), gpuctl.resume()] == [False, False]
    _, trouble = said(capfd)
    assert trouble.startswith(AWAY.message)


def test_importing_gpuctl_loads_nothing_else():
    code = "import sys, gpuctl; print([name for name in sys.modules if name.startswith('gpuctl')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['gpuctl']\n"
