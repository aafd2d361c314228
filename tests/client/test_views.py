"""What `ls` and `show` say of waits and bookings, from replies whose times are fixed."""

import re
import time
from types import SimpleNamespace

import pytest

from gpuctl import terminal
from gpuctl.client import labels
from gpuctl.protocol import mentions
from gpuctl.remote.slurm import shapes
from gpuctl.remote.slurm.records import Record
from gpuctl.views import bookings, limits, listing, text
from gpuctl.views import job as job_view

NOW, HOUR = time.time(), 3600
CLOCK = r"[\w ]*\d\d:\d\d"


def job(id, **fields):
    shell = SimpleNamespace(target=SimpleNamespace(name="here"), uid=0)
    blank = shapes.job(shell, Record(id, id, "queued", user="alice", name="train", gpus=1, submitted=NOW - HOUR), {})
    del blank["target"], blank["nodes"]
    return blank | fields


def facts(**fields):
    return dict(job_view.facts(job(1, **fields), NOW))


def test_only_an_estimate_is_promised():
    jobs = [
        job(1, place=1, reason="needs 4 GPUs", estimate=NOW + HOUR, passable_until=NOW + 60),
        job(2, place=2, reason="needs 4 GPUs", guess=NOW + 2 * HOUR, place_is_guess=True),
        job(3, place=3, reason="needs 4 GPUs", place_is_guess=True),
    ]
    lines = listing.job_table(jobs, NOW, 200)
    assert re.fullmatch(
        f" +next; needs 4 GPUs; should start by {CLOCK}; smaller jobs may pass it until {CLOCK}", lines[2]
    )
    assert re.fullmatch(rf" +place 2 \(a guess\); might start around {CLOCK} \(a guess\)", lines[4])
    assert [line.strip() for line in lines[6:]] == ["place 3 (a guess)"]
    assert "guess" not in str(job_view.facts(jobs[0], NOW))
    shown = dict(job_view.facts(jobs[1], NOW))
    assert (shown["state"], shown["start"]) == ("queued, place 2 (a guess)", lines[4].partition("; ")[2])


def remarks(jobs, brief=False):
    lines = listing.job_table(jobs, NOW, 200, brief)
    return [re.sub(rf"(by|around) {CLOCK}", r"\1 T", line.strip()) for line in lines if line.startswith(" ")]


def running_sweep(waiting, **fields):
    tasks = {"total": 3 + waiting, "waiting": waiting, "running": 3, "done": 0, "failed": 0, "cancelled": 0}
    return job(1, state="running", started=NOW - 60, gpus=[0, 1, 2], tasks=tasks, **fields)


def test_a_running_sweep_tells_of_its_waiting_tasks_and_hides_no_reason():
    sweep = running_sweep(3, place=2, place_is_guess=True, reason="none free", estimate=NOW + 2 * HOUR)
    other = job(2, place=1, reason="none free", estimate=NOW + HOUR)
    assert remarks([sweep, other]) == [
        "3 tasks waiting; place 2 (a guess); none free; should start by T",
        "next; none free; should start by T",
    ]
    assert remarks([running_sweep(0, reason="none free"), other]) == ["next; none free; should start by T"]


def test_a_brief_table_shows_where_the_guesses_begin():
    jobs = [job(place, place=place, place_is_guess=place > 2, reason="none free") for place in (1, 2, 3, 4)]
    assert remarks(jobs, brief=True) == ["next; none free", "place 3 (a guess)"]


def test_a_job_that_is_not_in_line_is_listed_where_it_starts():
    jobs = [
        job(1, reason="it is held"),
        job(2, estimate=NOW + 2 * HOUR),
        job(3, place=5),
        job(4, place=4, guess=NOW + 3 * HOUR),
        job(5, place=2, estimate=NOW + HOUR),
        job(6, estimate=NOW + 60),
        job(7, state="running", started=NOW),
    ]
    assert [each["id"] for each in listing.in_order(jobs)] == [7, 6, 5, 2, 4, 3, 1]


def test_a_guess_is_shown_beside_an_estimate_if_it_is_earlier():
    waiter = job(1, place=1, reason="none free", estimate=NOW + 2 * HOUR, guess=NOW + HOUR)
    assert remarks([waiter]) == ["next; none free; should start by T; might start around T (a guess)"]
    shown = dict(job_view.facts(waiter, NOW))["start"]
    assert re.fullmatch(rf"should start by {CLOCK}; might start around {CLOCK} \(a guess\)", shown)
    assert remarks([waiter | {"guess": waiter["estimate"]}]) == ["next; none free; should start by T"]


def test_a_log_gets_no_new_line_for_a_new_guess(capfd):
    waits = [
        "job 4 is waiting, place 2: none free; should start by 14:00",
        "job 4 is waiting, place 2 (a guess): none free; should start by 14:00; might start around 12:00 (a guess)",
        "job 4 is waiting, place 2: none free; should start by 14:00; might start around 12:30 (a guess)",
        "job 4 is waiting, place 2: none free; should start by 15:00; might start around 12:30 (a guess)",
    ]
    line = terminal.StatusLine()
    for wait in waits:
        line.show(wait)
    assert capfd.readouterr().err.splitlines() == [f"gpuctl: {waits[0]}", f"gpuctl: {waits[3]}"]


@pytest.mark.parametrize(
    ("value", "is_admin", "words"),
    [
        (None, False, "not set - only admins may book"),
        (0, False, "0 GPU-hours - only admins may book"),
        (HOUR * 96, False, "96 GPU-hours - booked at one time"),
        (None, True, "not set - admins may book any amount"),
    ],
)
def test_limits_say_who_may_book(value, is_admin, words):
    times = dict.fromkeys(("grace", "max_grace", "overtake", "idle_warn", "horizon"), HOUR)
    reply = {
        "user": "alice",
        "is_admin": is_admin,
        "gpus_held": 0,
        "gpu_seconds_booked": 0,
        "fair_share": {"gpu_seconds": 0, "part": 0, "rank": 1, "users": 1},
        "limits": {"reserve": {"value": value, "source": None}},
        "site": times | dict.fromkeys(("idle_reclaim", "no_show", "short_gpus")),
    }
    assert f"reserve {words}" in [" ".join(line.split()) for line in limits.render(reply).splitlines()]


def test_only_this_moment_is_now():
    assert text.with_zone(NOW - 30, NOW).endswith(" (30s ago)")
    assert text.with_zone(NOW - 0.7, NOW).endswith(" (now)")


def test_a_time_that_comes_twice_keeps_its_offset(monkeypatch):
    written = {1: "Sun 31 Oct 2027 02:30+02:00", 2: "Sun 31 Oct 2027 02:30+01:00"}
    for module in (bookings, text):
        monkeypatch.setattr(module, "format_moment", written.get)
    booking = {"id": "R1", "user": "alice", "state": "upcoming", "begins": 1, "ends": 2, "reason": "", "at_risk": False}
    booking["demand"] = {"gpus": 1, "gpu_ids": None, "type": None}
    assert bookings.calendar([booking], 80)[1].endswith("Sun 31 Oct 2027 02:30+02:00  02:30+01:00")
    assert text.with_zone(1) == written[1]


def test_time_left_has_a_column_only_if_a_job_has_a_limit():
    endless, limited = (job(id, state="running", started=NOW - 60, gpus=[id]) for id in (1, 2))
    limited["time_left"] = 2 * HOUR
    assert "LEFT" not in listing.job_table([endless], NOW, 80)[0]
    assert [line.split()[5] for line in listing.job_table([endless, limited], NOW, 80)] == ["LEFT", "-", "2h"]


@pytest.mark.parametrize(
    ("fields", "minutes"),
    [
        ({}, 60),
        ({"begin": NOW - 600}, 10),
        ({"begin": NOW + 600}, 0),
        ({"stints": [(3000, 1200)]}, 30),
        ({"stints": [(3000, 1200), (600, 0)], "started": NOW - 600}, 20),
        ({"stints": [(3000, 1200), (1200, 0)], "started": NOW - 3000}, 10),  # it gave back one of its GPUs
    ],
)
def test_time_waited_is_only_time_in_the_queue(fields, minutes):
    stints = [{"begun": NOW - begun, "ended": NOW - ended, "gpus": [0]} for begun, ended in fields.get("stints", ())]
    assert facts(**fields | {"stints": stints})["waited"] == {0: "0s", 60: "1h"}.get(minutes, f"{minutes}m")


def test_a_crowded_calendar_fits_80_columns_and_cannot_drive_a_terminal():
    booking = {
        "id": "R1234",
        "target": "gpu-server-2",
        "user": "a-very-long-user-name",
        "state": "upcoming",
        "begins": NOW + 400 * 86400,
        "ends": NOW + 402 * 86400,
        "demand": {"gpus": 8, "gpu_ids": list(range(8)), "type": None},
        "reason": "\x1b[2J" + "a paper " * 20,
        "at_risk": True,
        "risk": "job 7 has no time limit",
    }
    lines = bookings.calendar([booking], 80)
    assert max(map(len, lines)) <= 80
    assert all(map(str.isprintable, lines))
    begins, ends = mentions.time(booking["begins"]), mentions.time(booking["ends"])
    assert lines[2].strip() == mentions.plain(f"from {begins} until {ends}")
    assert lines[-1].strip() == "at risk: job 7 has no time limit"


@pytest.mark.parametrize("target", [None, "far"])
def test_a_time_in_a_sentence_is_written_anew_for_its_reader(target):
    def sent(field):
        mention = {"field": field, "at": 3, "job": None, "time": NOW, "length": 10}
        return {field: "at their time.", "mentions": [mention]}

    reply = {"jobs": [sent("waited_for")], "reservations": [sent("risk")], "reservation": sent("risk")}
    labels.label(reply, target)
    said = {reply["jobs"][0]["waited_for"], reply["reservations"][0]["risk"], reply["reservation"]["risk"]}
    assert said == {mentions.plain(f"at {mentions.time(NOW)}.")}
