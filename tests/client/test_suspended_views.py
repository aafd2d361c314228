"""How suspended jobs are shown, from replies whose times are fixed."""

import json
from types import SimpleNamespace

import pytest

from gpuctl.cli import metrics, reporting
from gpuctl.protocol.units import GIB
from gpuctl.remote.slurm import nodes, shapes
from gpuctl.remote.slurm.records import Record
from gpuctl.views import job as job_view
from gpuctl.views import limits, listing, overview, reports
from gpuctl.views.text import progress
from gpuctl.web import shapes as page
from tests.client.test_views import HOUR, NOW, job

WHY = "it was idle, and job 2 needed its GPU"
RULES = {"jobs": "marked", "ram": 64 * GIB, "ram_used": 20 * GIB, "slice": 1800, "max_wait": 4 * HOUR, "problem": None}


def span(hours_ago, until_hours_ago):
    return {"begun": NOW - hours_ago * HOUR, "ended": NOW - until_hours_ago * HOUR, "gpus": [0]}


def suspended(id=1, step="suspended", progress=None, **fields):
    """It started three hours ago, and has had no GPU for the last two."""
    suspension = {"step": step, "cause": "idle", "gpu": 0, "memory": 20 * GIB, "progress": progress, "wanted": False}
    known = {
        "state": "running",
        "submitted": NOW - 4 * HOUR,
        "started": NOW - 3 * HOUR,
        "stints": [span(3, 2)],
        "suspensions": [span(2, 0)],
        "suspension": suspension,
        "gpus": [] if step == "suspended" else [0],
        "reason": WHY,
    }
    return job(id, **known | fields)


def gpu(index, **fields):
    (blank,) = nodes.gpus(nodes.Group("here", "H100", range(index, index + 1), set(), "free", ""), "here")
    del blank["target"]
    return blank | fields


def machine(gpus, jobs, /, **rules):
    empty = {name: [] for name in ("warnings", "lapses", "notes", "reservations")}
    return {"now": NOW, "gpus": gpus, "jobs": jobs, "more": 0, "suspend": RULES | rules, **empty}


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_ls_names_a_suspended_job_on_its_gpu_and_does_not_count_the_time():
    other = job(2, user="bob", state="running", started=NOW - 60, gpus=[0])
    leased = gpu(0, state="leased", jobs=[2], users=["bob"], suspended=[1, 7])
    lines = words(listing.render(machine([leased], [suspended(), other]), 80))
    assert lines[1] == "0 H100 ? ? leased bob #2; suspended: alice #1, #7"  # --mine does not list job 7
    assert lines[4:] == ["1 alice suspended - 1h train", WHY, "2 bob running 0 1m train"]


@pytest.mark.parametrize(
    ("step", "progress", "state"),
    [("suspending", 0.4, "suspending 40%"), ("resuming", 0.7, "resuming 70%"), ("resuming", None, "resuming")],
)
def test_memory_that_moves_has_its_progress(step, progress, state):
    moving = suspended(step=step, progress=progress)
    reply = machine([gpu(0, state="leased", jobs=[1], users=["alice"], suspended=[1])], [moving])
    lines = words(listing.render(reply, 80))
    assert (lines[1], lines[4]) == ("0 H100 ? ? leased alice #1", f"1 alice {state} 0 1h train")
    assert dict(job_view.facts(moving, NOW))["state"] == page.row(moving)["shown_state"] == state


def test_a_job_that_is_being_ended_says_so_even_if_it_is_suspended():
    assert dict(job_view.facts(suspended(state="ending"), NOW))["state"] == "ending"


def test_a_crowded_table_gives_up_the_progress_to_fit_80_columns():
    wide = job(12346, user="a-long-user-name", state="running", started=NOW - 4000, gpus=list(range(8)), name="x" * 40)
    lines = listing.job_table([suspended(12345, "suspending", 0.4, time_left=40000), wide], NOW, 80)
    assert max(map(len, lines)) <= 80
    assert lines[1].split()[2] == "suspending"


def test_a_suspended_task_has_a_row_of_its_own():
    running = job(3, sweep=1, task=1, state="running", started=NOW, gpus=[1])
    assert [each["id"] for each in listing.in_order([suspended(2, sweep=1, task=0), running])] == [2]


def test_a_gpu_that_a_job_will_go_on_with_is_not_offered_to_scripts():
    reply = machine([gpu(0, suspended=[1]), gpu(1)], [suspended()])
    assert listing.free(reply["gpus"]) == "1"
    assert overview.free({"far": reply}, alone=False) == "far 1\n"


@pytest.mark.parametrize(
    ("jobs", "is_marked", "is_noted"), [("marked", False, False), ("marked", True, True), ("all", False, True)]
)
def test_ls_says_why_gpud_cannot_suspend_only_where_that_matters(jobs, is_marked, is_noted):
    waiter = job(1)
    waiter["demand"]["suspendable"] = is_marked
    assert listing.notes(machine([gpu(0)], [waiter], jobs=jobs)) == []
    notes = listing.notes(machine([gpu(0)], [waiter], jobs=jobs, problem="there is no fence"))
    assert any("there is no fence" in note for note in notes) == is_noted


def test_show_and_history_leave_out_the_time_suspended():
    twice = suspended(stints=[span(3, 2.5), span(2, 1.5)], suspensions=[span(2.5, 2), span(1.5, 0)])
    twice["demand"] |= {"suspendable": True, "idle": 600}
    facts = dict(job_view.facts(twice, NOW))
    assert facts["demand"] == "1 GPU, --suspendable, --idle 10m"
    assert facts["GPU state"] == "20G in RAM; it goes on with GPU 0"
    assert (facts["waited"], facts["ran"], facts["suspended"]) == ("1h", "1h", "2 times, for 2h in all")
    ended = twice | {"state": "done", "ended": NOW, "suspension": None}
    assert reports.history_table([ended], 80).splitlines()[1].split()[5] == "1h"
    assert dict(job_view.facts(job(1, cannot_suspend="it uses MPS"), NOW))["cannot suspend"] == "it uses MPS"


def test_an_earlier_attempts_suspension_is_neither_waiting_nor_taken_from_this_one():
    again = suspended(suspension=None, started=NOW - HOUR / 2, stints=[span(3, 2), span(0.5, 0)])
    facts = dict(job_view.facts(again | {"suspensions": [span(2, 1)]}, NOW))
    assert (facts["waited"], facts["ran"]) == ("1h30m", "30m")


def test_the_page_gets_what_it_needs_to_show_the_same():
    view = page.overview(machine([gpu(0, suspended=[1])], [suspended()]))
    assert [each["ref"] for each in view["gpus"][0]["suspended_jobs"]] == ["1"]
    assert view["jobs"][0]["time_suspended"] == pytest.approx(2 * HOUR)


def report(jobs, since, until, *, json=False, csv=False):
    added = reporting.add_up(jobs, [], "user", NOW - since * HOUR, NOW - until * HOUR)
    return reporting.text(added, json=json, csv=csv, total=False)


def test_a_report_cuts_the_hours_suspended_at_its_bounds():
    jobs = [suspended(gpu_seconds=HOUR)]
    heading, row = (line.split() for line in report(jobs, 2.5, 0.5).splitlines())
    assert (heading[-2:], row[1:3], row[-1]) == (["UNLEASED", "SUSPENDED"], ["1", "0.50"], "1.50")
    heading, row = (line.split(",") for line in report(jobs, 1, 0.5, csv=True).splitlines())
    assert (heading[-2:], row[1], row[-1]) == (["gpu_hours_unleased", "hours_suspended"], "0", "0.500000")
    total = json.loads(report(jobs, 4, 0, json=True))["total"]
    assert list(total.items())[-1] == ("seconds_suspended", pytest.approx(2 * HOUR))
    assert report(jobs, 4, 2.5).splitlines()[0].endswith("UNLEASED")


def test_limits_give_the_sites_rules():
    def shown(rules):
        return " ".join(cell for row in limits._suspending(rules) for cell in row)

    assert all(part in shown(RULES) for part in ("--suspendable", "30m", "4h", "64G of RAM, and takes 20G"))
    assert "there is no fence" in shown(RULES | {"problem": "there is no fence"})
    assert "30m" not in shown(RULES | {"jobs": "none"})
    assert shown(None) == ""


def test_metrics_do_not_count_a_suspended_job_as_a_lease():
    jobs = [suspended(idle=HOUR), suspended(2, "resuming", user="bob")]
    families = [*metrics._of_users(jobs, {}), *metrics._of_suspending(RULES)]
    values = {family.name: [sample.value for sample in family.samples] for family in families}
    assert values["gpud_leases"] == values["gpud_leased_gpus"] == [0, 1]
    assert (values["gpud_suspended_jobs"], values["gpud_idle_leases"]) == ([1, 0], [0, 0])
    assert (values["gpud_suspended_ram_bytes"], values["gpud_suspended_ram_limit_bytes"]) == ([20 * GIB], [64 * GIB])
    assert values["gpud_can_suspend"] == [1]
    for rules in (None, RULES | {"jobs": "none"}, RULES | {"problem": "there is no fence"}):
        assert next(metrics._of_suspending(rules)).samples[0].value == 0


def test_a_slurm_job_that_an_earlier_release_submitted_has_the_new_fields():
    shell = SimpleNamespace(target=SimpleNamespace(name="hpc"), uid=0)
    demand = shapes.job(shell, Record(1, 1, "queued"), {"demand": {"gpus": 2}})["demand"]
    assert (demand["gpus"], demand["suspendable"], demand["idle"]) == (2, False, None)


def test_history_names_the_gpu_of_a_job_that_ended_while_suspended():
    ended = suspended(state="cancelled", ended=NOW, suspension=None)
    assert reports.history_table([ended], 200).splitlines()[1].split()[6] == "0"


def test_a_sweep_counts_its_suspended_tasks_apart():
    tasks = {"total": 5, "done": 1, "failed": 0, "cancelled": 0, "running": 3, "suspended": 1}
    assert progress(tasks) == "1/5 done, 2 running, 1 suspended"
