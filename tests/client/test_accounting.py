import time
from datetime import datetime

import pytest

from gpuctl.cli import reporting
from gpuctl.client import history
from gpuctl.client.backend import Backend
from gpuctl.remote import backends

HOUR = 3600


@pytest.fixture(autouse=True)
def _central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(text).timestamp()


def job(*stints, waited=0, use=0.5):
    stints = [{"begun": at(begun), "ended": at(ended), "gpus": gpus} for begun, ended, gpus in stints]
    held = sum((stint["ended"] - stint["begun"]) * len(stint["gpus"]) for stint in stints)
    figures = {"gpu_seconds": held, "gpu_seconds_used": use and held * use, "energy": None}
    unknown = {"name": None, "peak_gpu_memory": None, "peak_ram": None}
    return {"user": "ada", "submitted": stints[0]["begun"] - waited, "stints": stints, **figures, **unknown}


def report(jobs, by, since, until):
    return history.reports(jobs, (by,), since, until)[by]


def hours(jobs, by, since="2026-01-01", until="2027-01-01"):
    return {row.period: row.gpu_seconds / HOUR for row in report(jobs, by, at(since), at(until))}


def test_a_job_is_split_at_local_midnights_even_when_the_clocks_change():
    jobs = [job(("2026-03-28 22:00", "2026-03-30 01:00", [0, 1]), ("2026-04-01 10:00", "2026-04-01 11:00", [0]))]
    assert hours(jobs, "day") == {"2026-03-28": 4, "2026-03-29": 46, "2026-03-30": 2, "2026-04-01": 1}
    assert hours(jobs, "week") == {"2026-W13": 50, "2026-W14": 3}
    assert hours(jobs, "month") == {"2026-03": 52, "2026-04": 1}
    assert hours(jobs, "user", "2026-03-30", "2026-04-01 10:30") == {None: 2.5}


def test_a_wait_counts_once_and_unknown_use_is_not_zero():
    stint = ("2026-05-01 23:00", "2026-05-02 01:00", [0])
    first, second = report([job(stint, waited=60)], "day", 0, at("2027-01-01"))
    assert (first.waits, second.waits, second.gpu_seconds_used) == ([60], [], HOUR / 2)
    (row,) = report([job(stint, use=None)], "user", 0, at("2027-01-01"))
    assert (row.gpu_seconds_used, row.energy) == (None, None)


def unleased(user, begun, ended, gpus=1):
    return {"user": user, "begun": at(begun), "ended": at(ended), "gpu_seconds": (at(ended) - at(begun)) * gpus}


def test_idle_and_unleased_hours_are_split_by_period_and_added_up():
    jobs = [job(("2026-05-01 23:00", "2026-05-02 03:00", [0])) | {"gpu_seconds_idle": 2 * HOUR}]
    spans = [unleased("eve", "2026-04-30 12:00", "2026-05-02 01:00", gpus=2)]
    report = reporting.add_up(jobs, spans, "day", at("2026-05-01 20:00"), at("2027-01-01"))
    lines = [line.split() for line in reporting.text(report, json=False, csv=False, total=False).splitlines()]
    assert [[*line[:4], *line[-2:]] for line in lines] == [
        ["PERIOD", "USER", "JOBS", "GPU-H", "IDLE", "UNLEASED"],
        ["2026-05-01", "ada", "1", "1.00", "0.50", "0.00"],
        ["2026-05-01", "eve", "0", "0.00", "-", "8.00"],
        ["2026-05-02", "ada", "1", "3.00", "1.50", "0.00"],
        ["2026-05-02", "eve", "0", "0.00", "-", "2.00"],
        ["-", "(total)", "1", "4.00", "2.00", "10.00"],
    ]
    assert "(total)" not in reporting.text(report, json=False, csv=True, total=False)


def test_a_report_by_day_fits_a_terminal_of_80_columns(monkeypatch):
    monkeypatch.setattr(reporting.terminal, "width", lambda _: 80)
    jobs = [job(("2026-05-01 23:00", "2026-05-02 03:00", [0]))]
    report = reporting.add_up(jobs, [], "day", 0, at("2027-01-01"))
    lines = reporting.text(report, json=False, csv=False, total=False).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[:3] for line in lines if line] == [
        ["USER", "JOBS", "GPU-H"],
        ["2026-05-01:"],
        ["ada", "1", "1.00"],
        ["2026-05-02:"],
        ["ada", "1", "3.00"],
        ["(total)", "1", "4.00"],
    ]


class Host(Backend):
    """It has one span on each page."""

    def __init__(self, *spans):
        self.spans = spans

    def unleased(self, *, user, since, after=None):
        first, *rest = (span for span in self.spans if span["user"] > (after or ""))
        return {"spans": [first], "after": first["user"] if rest else None}


def test_a_pools_unleased_use_is_known_only_if_every_host_measures_it(monkeypatch, capfd):
    spans = [unleased(user, "2026-05-01", "2026-05-02") for user in ("ada", "eve", "ada")]
    pool, old, hosts = Backend(), Backend(), [Host(*spans[:2]), Host(spans[2])]
    pool.members, old.target = lambda: hosts, "gpu9"
    monkeypatch.setattr(backends, "find", lambda on: pool)
    assert reporting.unleased_use("lab", None, 0) == spans
    hosts.append(old)
    assert reporting.unleased_use("lab", None, 0) is None
    assert "too old on gpu9" in capfd.readouterr().err
