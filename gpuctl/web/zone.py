"""This process's time zone, which is the page's too: the daemon's sentences are written in it, and typed times read.

The browser gets a table of offsets. A name would not do, since TZ may be a rule and /etc/localtime a nameless copy.
"""

import json
import time
from bisect import bisect_left

from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import MAX_TIME

DAY = 86400


def _offset(moment: int) -> int:
    return time.localtime(moment).tm_gmtoff


def _period(begins: int) -> Message:
    return {"begins": begins, "offset": _offset(begins), "name": time.localtime(begins).tm_zone}


def _change_within(day: range) -> int:
    """The first second that has the offset of the last."""
    return day[bisect_left(day, True, key=lambda moment: _offset(moment) == _offset(day[-1]))]


def periods(now: int) -> list[Message]:
    """The stretches between changes of the clocks, as far as a booking can be ahead, and equally far back."""
    first, last = now - MAX_TIME, now + MAX_TIME
    found = [_period(first)]
    for moment in range(first, last, DAY):
        if _offset(moment + DAY) != _offset(moment):
            found.append(_period(_change_within(range(moment, moment + DAY + 1))))
    return found


def as_script() -> bytes:
    """A module for the page to import, so that it knows the zone before it draws anything."""
    return f"export const PERIODS = {json.dumps(periods(int(time.time())))};\n".encode()
