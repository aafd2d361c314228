"""Time slicing, in stories and over whole workloads."""

import random
from itertools import pairwise

import pytest

from gpud.core.state.policy import Policy, SuspendRules
from gpud.settings import Settings
from gpud.tools import replay
from tests.core.suspending.story import HOUR, Lab


def test_the_job_that_has_run_longest_makes_way_but_only_after_a_slice():
    lab = Lab(2, jobs="all")
    old = lab.starts()
    lab.passes("10m")
    young, short = lab.starts(), lab.ask("bob")
    assert lab.settles(after="19m") == []
    assert lab.table.next_round == lab.now.wall + 60
    assert (lab.settles(after="15m"), lab.phases(old, young)) == ([short], ["suspended", "running"])


@pytest.mark.parametrize(("time", "starts"), [(8 * HOUR, True), (9 * HOUR, False), (None, False)])
def test_a_job_that_cannot_be_suspended_needs_a_limit_within_max_wait(time, starts):
    lab = Lab()
    lab.starts(suspendable=True)
    lab.ask("bob", time=time)
    assert bool(lab.settles(after="1d")) == starts


def test_nothing_makes_way_without_consent():
    lab = Lab()
    lab.starts()
    lab.ask("bob", time=60, suspendable=True)
    assert lab.settles(after="1d") == []


def test_neither_for_its_own_sweep_nor_for_a_user_with_as_many_gpus():
    lab = Lab(2, jobs="all")
    lab.starts("bob")
    lab.submit(tasks=5)
    (task,) = lab.settles()
    lab.computes(task, "10G")
    assert lab.settles(after="1d") == []


@pytest.mark.parametrize(("waited", "first"), [("11h", "small"), ("13h", "large")])
def test_where_all_take_turns_a_large_job_goes_first_after_six_hours_for_each_small_one(waited, first):
    lab = Lab(2, jobs="all", overtake=Settings(suspend=SuspendRules("all")).policy.overtake)
    running = lab.starts("carol", gpus=2)
    large = lab.ask("bob", gpus=2)
    lab.passes(waited)
    small = [lab.ask(), lab.ask()]
    assert lab.ends(running) == {"small": small, "large": [large]}[first]


def test_the_forecast_sees_it_and_calls_it_a_guess():
    lab = Lab()
    lab.starts(suspendable=True)
    first, second = lab.ask("bob", time=HOUR), lab.ask("bob", time=HOUR)
    lab.reads()
    waits = lab.waits()
    assert [waits[job.id].guess - lab.now.wall for job in (first, second)] == [1800, 1800 + HOUR + 30 + 1800]
    assert waits[first.id].estimate is None


def replayed(tmp_path, rows, gpus):
    (tmp_path / "w.csv").write_text(
        "submit,user,gpus,duration\n" + "".join(f"{','.join(map(str, row))}\n" for row in rows)
    )
    return replay.run(tmp_path / "w.csv", gpus, Policy(suspend=SuspendRules("all")))


def test_a_replay_takes_a_minute_each_way(tmp_path):
    results = replayed(tmp_path, [(0, "ada", 1, 10 * HOUR), (HOUR, "bob", 1, 600)], gpus=1)
    stints = [[(stint["begun"], stint["ended"]) for stint in job["stints"]] for job in replay.as_json(results)["jobs"]]
    assert stints == [[(0, 3660), (4260, 10 * HOUR + 720)], [(3660, 4260)]]


@pytest.mark.parametrize("seed", range(2))
def test_a_whole_workload_keeps_every_rule(tmp_path, seed):
    rng, rows = random.Random(seed), []
    for _ in range(120):
        gpus, hours = rng.choice([1] * 12 + [2, 12]), rng.choice((0.1, 0.5, 1, 3, 30)) * rng.uniform(0.5, 1)
        rows.append((rng.randrange(40 * HOUR), rng.choice("abcd"), gpus, int(hours * HOUR)))
    results = replayed(tmp_path, rows, gpus=12)
    held = [(stint, result) for result in results for stint in result.stints]
    gaps = [(before.ended, after.begun, after.gpus) for result in results for before, after in pairwise(result.stints)]
    assert len(gaps) > 30
    for result in results:
        moves = 120 * (len(result.stints) - 1)
        assert sum(stint.ended - stint.begun for stint in result.stints) == pytest.approx(result.row.duration + moves)
        assert len({stint.gpus for stint in result.stints}) == 1
        assert all(stint.ended - stint.begun >= 1800 + 60 for stint in result.stints[:-1])
    for begun, ended, (gpu,) in gaps:
        assert ended - begun <= 8 * HOUR + 2 * (1800 + 180)
        assert sum(other <= begun < until for other, until, _ in gaps) <= replay.MOST_SUSPENDED
        meanwhile = [each for stint, each in held if gpu in stint.gpus and begun <= stint.begun < ended]
        assert all(each.row.gpus == 1 for each in meanwhile)
    for gpu in range(12):
        on_it = sorted((stint.begun, stint.ended) for stint, _ in held if gpu in stint.gpus)
        assert all(before[1] <= after[0] for before, after in pairwise(on_it))


def two_that_take_turns():
    lab = Lab(jobs="all")
    first = lab.starts()
    lab.passes("9h")
    second = lab.ask("bob")
    assert lab.settles() == [second]
    lab.computes(second, "10G")
    return lab, first, second


def test_three_long_jobs_share_a_gpu_and_a_fourth_is_told_that_a_short_one_gets_a_turn():
    lab, first, second = two_that_take_turns()
    third = lab.ask("carol")
    assert lab.settles(after="30m") == [third]
    lab.computes(third, "10G")
    endless, short = lab.ask("erin"), lab.ask("dan", time=600)
    assert lab.settles(after="30m") == [short]
    assert lab.phases(first, second, third, endless) == ["suspended", "suspended", "suspended", "queued"]
    lab.ends(short)
    assert lab.settles(after="1h") == []
    assert "with a --time of up to 8h, it could borrow" in lab.why(endless)


def test_no_short_job_gets_a_turn_before_one_that_is_overdue():
    lab, first, _ = two_that_take_turns()
    lab.passes("8h")
    short = lab.ask("carol", time=600)
    lab.settles()
    assert lab.phases(first, short) == ["running", "queued"]
