"""Sizes, times and text as people type and read them. Parsed by hand, because `re` is slow to import."""

from __future__ import annotations

import time

from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from gpuctl.protocol.replies import Job, Waiting

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
MAX_SIZE = 1024 * TIB
MAX_SHOWN = 1 << 16  # bytes of a command
MAX_TIME = 3650 * 86400
MAX_MOMENT = 1 << 37  # seconds since 1970; it is still a year of four digits

_BYTES = {
    prefix + suffix: size
    for prefix, size in (("k", KIB), ("m", MIB), ("g", GIB), ("t", TIB))
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}


def is_whole(text: str) -> bool:
    """Whether `text` is a plain whole number, small enough for the wire."""
    return text.isascii() and text.isdigit() and len(text) <= 18


def _terms(text: str) -> list[tuple[float, str]]:
    """Split "1h 30m" into [(1, "h"), (30, "m")]. Empty if a term lacks its number."""
    terms = []
    rest = text.strip().lower()
    while rest:
        after_number = rest.lstrip("0123456789.")
        number = rest[: len(rest) - len(after_number)]
        if not is_whole(number.replace(".", "", 1)):
            return []
        after_number = after_number.lstrip()
        rest = after_number.lstrip("abcdefghijklmnopqrstuvwxyz")
        terms.append((float(number), after_number[: len(after_number) - len(rest)]))
        rest = rest.lstrip()
    return terms


def parse_size(text: str) -> int:
    """Bytes in "20G", "20gb", "20 GiB" or "1.5G". All units are binary, as in nvidia-smi."""
    terms = _terms(text)
    why, hint = "", "write a size such as 20G, 1.5G or 5000M"
    if len(terms) == 1:
        number, unit = terms[0]
        if number == 0 and not unit:
            return 0
        if not unit:
            why, hint = ": it has no unit", f"write {text.strip()}G or {text.strip()}M"
        elif unit in _BYTES:
            if number * _BYTES[unit] <= MAX_SIZE:
                return int(number * _BYTES[unit])
            why = ": it is too large"
    raise Refusal(f"cannot read {text!r} as a size{why}", hint, "usage")


def _clock_seconds(text: str) -> int | None:
    days, dash, clock = text.rpartition("-")
    parts = [days if dash else "0", *clock.split(":")]
    if len(parts) != 4 or not all(map(is_whole, parts)):
        return None
    d, h, m, s = map(int, parts)
    return ((d * 24 + h) * 60 + m) * 60 + s if m < 60 and s < 60 else None


def parse_time(text: str) -> float:
    """Seconds in "90s", "1h30m", "2d", "01:30:00" or "1-12:00:00"."""
    bare = text.strip()
    terms = _terms(bare)
    seconds: float | None = _clock_seconds(bare)
    if terms == [(0, "")]:
        return 0
    if terms and all(unit in _SECONDS for _, unit in terms):
        seconds = sum(number * _SECONDS[unit] for number, unit in terms)
    if seconds is not None and seconds <= MAX_TIME:
        return seconds

    # Schedulers disagree on what "30" and "12:00" mean, so a guess would be wrong for someone.
    why, hint = "", "write a time such as 90s, 30m, 1h30m, 2d or 01:30:00"
    left, _, right = bare.partition(":")
    if seconds is not None:
        why = ": it is over ten years"
    elif len(terms) == 1 and not terms[0][1]:
        why, hint = ": it has no unit", f"write {bare}s, {bare}m or {bare}h"
    elif is_whole(left) and is_whole(right):
        why, hint = ": it could be hours or minutes", f"write {left}h{right}m or {left}m{right}s"
    raise Refusal(f"cannot read {text!r} as a time{why}", hint, "usage")


def format_size(size: int) -> str:
    return f"{size / GIB:.1f}G".replace(".0G", "G") if size >= GIB else f"{size / MIB:.0f}M"


def format_time(seconds: float) -> str:
    """The two largest units: "45s", "12m", "3h02m", "2d04h"."""
    if 0 < seconds < 1:
        return f"{seconds:.2g}s"
    minutes, s = divmod(max(0, int(seconds)), 60)
    hours, m = divmod(minutes, 60)
    d, h = divmod(hours, 24)
    for large, large_unit, small, small_unit in ((d, "d", h, "h"), (h, "h", m, "m"), (m, "m", s, "s")):
        if large:
            return f"{large}{large_unit}" + (f"{small:02}{small_unit}" if small else "")
    return f"{s}s"


def format_moment(seconds: float) -> str:
    """In this process's zone: "Thu 7 Jan 09:00". It names another year, and the offset of a time that comes twice."""
    seconds = min(seconds, MAX_MOMENT)
    then = time.localtime(seconds)
    year = "" if then.tm_year == time.localtime().tm_year else "%Y "
    words = time.strftime(f"%a {then.tm_mday} %b {year}%H:%M", then)
    if any(time.localtime(seconds + shift)[:5] == then[:5] for shift in (-3600, -1800, 1800, 3600)):
        offset = time.strftime("%z", then)
        return f"{words}{offset[:3]}:{offset[3:]}"
    return words


def _clock(seconds: float) -> str:
    """As `format_moment`, without the day if that is today."""
    words = format_moment(seconds)
    return words.split()[-1] if time.localtime(min(seconds, MAX_MOMENT))[:3] == time.localtime()[:3] else words


def estimate(seconds: float) -> str:
    return f"should start by {_clock(seconds + 59)}"


def forecast(job: Job | Waiting) -> list[str]:
    """What can be said of when a waiting job starts. Only an estimate follows from time limits."""
    parts = []
    if job["estimate"]:
        parts.append(estimate(job["estimate"]))
    elif guess := job.get("guess"):
        parts.append(f"might start around {_clock(guess)} (a guess)")
    if passable_until := job.get("passable_until"):
        parts.append(f"smaller jobs may pass it until {_clock(passable_until)}")
    return parts


def count(number: int, noun: str) -> str:
    """ "1 GPU", "2 GPUs", "3 processes"."""
    if number == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{ending}"


def commas(numbers: Iterable[object]) -> str:
    return ",".join(map(str, numbers))


def readable(raw: bytes) -> str:
    """Arguments and paths as valid text, with the bytes that are not UTF-8 written out."""
    return raw.decode(errors="backslashreplace")


def printable(text: str) -> str:
    """`text` with control characters written out, so that it cannot drive someone else's terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(command: list[bytes]) -> list[bytes]:
    """The part of a command that is sent to the daemon: its first MAX_SHOWN bytes."""
    room = MAX_SHOWN
    for number, word in enumerate(command):
        if len(word) >= room:
            return [*command[:number], word[:room] + b"..."]
        room -= len(word) + 1
    return command


def shorten(text: str, room: int) -> str:
    """Cut `text` to `room` characters, ending in "..." if anything was left out."""
    if len(text) <= room:
        return text
    return text[: max(0, room - 3)] + "..."


def valid_text(text: str) -> str:
    """An argument as valid UTF-8, with any other bytes written out."""
    return text.encode(errors="backslashreplace").decode()


def comma_list(text: str) -> list[str]:
    """The items of "A,B"."""
    items = [item.strip() for item in valid_text(text).split(",") if item.strip()]
    if not items:
        raise Refusal(f"cannot read {text!r} as a list: it is empty", "give one item, or several as A,B", "usage")
    return items
