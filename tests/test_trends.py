"""The readings that the plots are drawn from."""

import pytest

from gpud.core.state.model import Sample
from gpud.server.trends import Trends

START = 1_800_000_000


def read(trends, at, use):
    trends.take_in({"a": Sample(0, None, utilization=use)}, START + at)


def uses(trends, since, now, points=1000):
    return trends.view(START + since, START + now, points, START + now)["gpus"]["a"]["utilization"]


def test_a_reading_fills_the_time_since_the_last_and_unknown_is_a_gap():
    trends = Trends()
    for at, use in ((0, 10), (1, 30), (6, 50), (8, None), (10, 70)):
        read(trends, at, use)
    trends.take_in({}, START + 12)
    read(trends, 16, 90)
    assert uses(trends, 0, 16) == [20, 50, 50, 50, None, 70, None, None, 90]


def test_older_times_come_from_coarser_tiers_and_nothing_wraps_round():
    trends, day = Trends(), 86400
    for at in range(0, 10 * day + 1, 200):
        read(trends, at, at // day)
    assert set(uses(trends, 10 * day - 600, 10 * day)) == {9, 10}
    week = uses(trends, 3 * day, 10 * day, points=7)
    assert week == sorted(week)
    assert week[0] == 3
    assert uses(trends, -1e18, 10 * day)[1] == 1
    assert set(uses(trends, 11 * day - 600, 11 * day)) == {None}


def test_a_clock_that_is_set_back_starts_afresh():
    trends = Trends()
    read(trends, 5000, 99)
    read(trends, 10, 1)
    assert set(uses(trends, -1000, 10)) == {None, 1}


def memory(trends, name, span, now):
    series = trends.view(START + now - span, START + now, 150, START + now)["gpus"]["a"][name]
    return [value for value in series if value is not None]


@pytest.mark.parametrize("span", [300, 1800, 8 * 3600, 86400, 7 * 86400])
def test_a_short_peak_of_memory_is_as_high_over_any_span(span):
    trends = Trends()
    for at in range(3600):
        trends.take_in({"a": Sample(0, None, memory_used=(70 if at == 3400 else 10) << 30)}, START + at)
    assert set(memory(trends, "memory_peak", span, 3600)) == {10 << 30, 70 << 30}
    assert 10 << 30 < max(memory(trends, "memory_used", span, 3600)) < 70 << 30
