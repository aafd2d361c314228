"""Reads the values of Slurm's options. Its units are not gpuctl's: 30 is minutes or megabytes, and 12:00 is minutes."""

import math
import re
import signal

from gpuctl.client.job_request import JobRef
from gpuctl.protocol import sweep_rules
from gpuctl.protocol.units import GIB, KIB, MAX_SIZE, MAX_TIME, MIB, TIB, is_whole
from gpuctl.protocol.wire import Refusal

NO_TASK = "4294967294"  # what Slurm puts for %a in a job that is no array
MAX_WIDTH = 10
DEFAULT_WARNING_SECONDS = 60
_BYTES = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER = r"([0-9]{1,12})"
# The seconds in each number of a time, by whether it has days, and by how many numbers follow those.
_SECONDS = {
    (False, 1): (60,),
    (False, 2): (60, 1),
    (False, 3): (3600, 60, 1),
    (True, 0): (86400,),
    (True, 1): (86400, 3600),
    (True, 2): (86400, 3600, 60),
    (True, 3): (86400, 3600, 60, 1),
}


def unreadable(what: str, hint: str) -> Refusal:
    return Refusal(f"it is not {what}", hint, "usage")


def positive(text: str) -> int:
    if not is_whole(text) or int(text) == 0:
        raise unreadable("a number above 0", "write digits only, such as 2; a directive cannot use a variable")
    return int(text)


def time_limit(text: str) -> float | None:
    """Seconds, rounded up to whole minutes. None for no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    days, dash, clock = text.rpartition("-")
    parts = clock.split(":") if clock else []
    numbers = [days, *parts] if dash else parts
    units = _SECONDS.get((bool(dash), len(parts)))
    if units is None or not all(map(is_whole, numbers)):
        raise unreadable("a time as Slurm writes it", "write minutes, HH:MM:SS or D-HH:MM:SS, as in 90 or 1-12:00:00")
    seconds = sum(int(number) * unit for number, unit in zip(numbers, units, strict=True))
    if seconds > MAX_TIME:
        return None
    return math.ceil(seconds / 60) * 60.0 or None


def size(text: str) -> int:
    """Bytes, rounded up to whole megabytes."""
    found = re.fullmatch(rf"{_NUMBER}(?:([kmgt])b?)?", text.lower())
    if not found or int(found[1]) * _BYTES[found[2] or "m"] > MAX_SIZE:
        raise unreadable("a size as Slurm writes it", "write a whole number with K, M, G or T, as in 16G or 1500M")
    return math.ceil(int(found[1]) * _BYTES[found[2] or "m"] / MIB) * MIB


def least_nodes(text: str) -> int:
    """Of "2", "1-4" or "1,2,4"."""
    numbers = re.split("[-,:]", text)
    if not all(map(is_whole, numbers)):
        raise unreadable("a number of nodes", "write --nodes=1")
    return int(numbers[0])


def typed_count(text: str) -> tuple[str, int]:
    """The model, if any, and the number in "a100:2", "a100", "2" or ""."""
    model, _, last = text.replace("=", ":").rpartition(":")
    if not (is_whole(last) or model):
        model, last = last, "1"
    if not (is_whole(last) and re.fullmatch(r"(\w[\w.+-]*)?", model)):
        raise unreadable("a number of GPUs", "write a number, or a type and a number, as in a100:2")
    return model, int(last)


def resources(text: str) -> list[tuple[str, str]]:
    """Each name in "gpu:a100:2,tmp:10G" or "cpu=4,gres/gpu=1", with what follows it."""
    found = []
    for item in text.split(","):
        name, *rest = re.split("[:=]", item.removeprefix("gres/").removeprefix("gres:"), maxsplit=1)
        if name not in ("", "none"):
            found.append((name, "".join(rest)))
    return found


def array(text: str) -> tuple[list[tuple[int, int, int]], int | None]:
    """As `options.array`. To Slurm, a limit of 0 is none, and a task may be named twice."""
    tasks, percent, limit = text.partition("%")
    hint = "write 0-99, 1,4,7 or 0-99:2, and %4 for a limit"
    if percent and not is_whole(limit):
        raise unreadable("a list of tasks", hint)
    ranges = []
    for item in tasks.removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(rf"{_NUMBER}(?:-{_NUMBER}(?::{_NUMBER})?)?", item)
        if not found:
            raise unreadable("a list of tasks", hint)
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or step == 0:
            raise unreadable("a list of tasks", hint)
        ranges.append(range(first, last + 1, step))
    if len(ranges) > 1 and sum(map(len, ranges)) <= sweep_rules.MAX_TASKS:
        ranges = _joined(sorted(set().union(*ranges)))
    return [(each[0], each[-1], each.step) for each in ranges], int(limit or 0) or None


def _joined(tasks: list[int]) -> list[range]:
    """Ranges that do not overlap. Each goes on for as long as its step holds."""
    ranges: list[range] = []
    for task in tasks:
        if ranges and len(ranges[-1]) == 1:
            first = ranges[-1].start
            ranges[-1] = range(first, task + 1, task - first)
        elif ranges and task == ranges[-1][-1] + ranges[-1].step:
            ranges[-1] = range(ranges[-1].start, task + 1, ranges[-1].step)
        else:
            ranges.append(range(task, task + 1))
    return ranges


def warning(text: str) -> tuple[int, float]:
    """The signal and the seconds in "B:USR1@90"."""
    found = re.fullmatch(rf"(?:[RB]{{1,2}}:)?(?:SIG)?([A-Z0-9]{{1,8}})(?:@{_NUMBER})?", text.upper())
    number = None
    if found:
        number = int(found[1]) if is_whole(found[1]) else signal.Signals.__members__.get(f"SIG{found[1]}")
    if not (found and number):
        raise unreadable("a signal", "write the signal and the seconds before the limit, as in USR1@90")
    return int(number), float(found[2] or DEFAULT_WARNING_SECONDS)


def dependencies(text: str) -> list[tuple[str, list[JobRef]]]:
    """Each kind in "afterok:12:13_4,afterany:15", with its jobs. An id with no kind is an afterany."""
    if "?" in text:
        raise Refusal("gpud cannot wait for just one of several jobs", "wait for all, with commas", "usage")
    found = []
    for item in filter(None, text.split(",")):
        kind, *ids = item.split(":") if item[0].isalpha() else ["afterany", item]
        if kind.lower() not in ("afterok", "afterany", "aftercorr"):
            hint = "gpud has afterok and afterany; --after or --after-any on the command line takes this line's place"
            raise Refusal(f"gpud has no {kind!r}", hint, "usage")
        found.append((kind.lower(), [_job(id) for id in ids or [""]]))
    return found


def _job(text: str) -> JobRef:
    found = re.fullmatch(rf"{_NUMBER}(?:_{_NUMBER}|_\*)?", text)
    if not found:
        raise unreadable("a list of jobs", "write ids, as in afterok:12:13; a directive cannot use a variable")
    return JobRef(int(found[1]), int(found[2]) if found[2] else None)


def file_name(pattern: str, numbers: dict[str, str], texts: dict[str, str]) -> str:
    """Fill in the %j and the like of a log's name. A number may be one of gpud's placeholders, such as {job}."""
    if "\\" in pattern:
        return pattern.replace("\\", "")  # that is how Slurm is told to fill in nothing

    def fill(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), MAX_WIDTH), found[2]
        if letter == "%":
            return "%"
        if letter == "b":
            raise Refusal("gpud cannot fill in %b", "use %a, the task's whole number", "usage")
        if letter not in numbers:
            return texts.get(letter, found[0])
        if width and numbers[letter].startswith("{"):
            return f"{numbers[letter][:-1]}:{width}}}"
        return numbers[letter].zfill(width)

    return re.sub(r"%([0-9]{0,9})(.)", fill, pattern)
