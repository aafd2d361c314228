"""Reads the value of sbatch's --begin. Its forms are not those of gpuctl's WHEN: 01/02 is in January, for one."""

import re
from datetime import date, datetime, time, timedelta

from gpuctl.client.scripts.slurm_values import unreadable

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_FROM_NOW = re.compile(rf"now *(?:([+-][0-9]{{1,9}}) *(?:({'|'.join(_SECONDS)})s?)?)?")
_CLOCK = re.compile(rf"([0-9]{{1,2}}):([0-9]{{2}})(?::([0-9]{{2}}))? *([ap]m)?|{'|'.join(_HOURS)}")


def begin(text: str, now: float) -> float:
    """Seconds since 1970. It may be in the past."""
    text = text.strip().lower()
    if found := _FROM_NOW.fullmatch(text):
        return now + int(found[1] or 0) * _SECONDS[found[2] or "second"]
    clock = _CLOCK.search(text)
    day_text = _CLOCK.sub("", text, count=1).strip(" -").removesuffix("t")
    today = date.fromtimestamp(now)
    try:
        time_of_day = _time_of_day(clock) if clock else time()
        if day_text or not clock:
            return datetime.combine(_day(day_text, today), time_of_day).timestamp()
    except (ValueError, OverflowError):
        hint = "write now+2hours, 16:00 or 2027-01-20T09:00, or give gpuctl's own --begin"
        raise unreadable("a date or time as Slurm writes it", hint) from None
    moment = datetime.combine(today, time_of_day)
    if moment.timestamp() < now:
        moment += timedelta(days=1)
    return moment.timestamp()


def _time_of_day(clock: re.Match[str]) -> time:
    if clock[0] in _HOURS:
        return time(_HOURS[clock[0]])
    hour = int(clock[1])
    if clock[4] == "pm" and hour < 12:
        hour += 12
    elif clock[4] == "am" and hour == 12:
        hour = 0
    return time(hour, int(clock[2]), int(clock[3] or 0))


def _day(text: str, today: date) -> date:
    if text == "today":
        return today
    if text == "tomorrow":
        return today + timedelta(days=1)
    found = re.fullmatch(r"([0-9]{1,2})[/.]?([0-9]{1,2})(?:[/.]?([0-9]{2}))?", text)
    if not found:
        return datetime.strptime(text, "%Y-%m-%d").date()
    month, day = int(found[1]), int(found[2])
    if found[3]:
        return date(2000 + int(found[3]), month, day)
    has_passed = (month, day) < (today.month, today.day)
    return date(today.year + 1 if has_passed else today.year, month, day)
