"""Turns the keywords of the Python API into the values of a `JobRequest`.

Text is read as the option of that name reads it. Any other value is checked, and taken as it is.
"""

import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from gpuctl.client import options, when
from gpuctl.client.job_request import JobRef
from gpuctl.client.options import Option
from gpuctl.protocol.units import MAX_SIZE, MAX_TIME, parse_time
from gpuctl.protocol.wire import Refusal

MAX_NUMBER = 10**18 - 1  # as on the command line


def read(verb: str, keywords: Mapping[str, object]) -> dict[str, Any]:
    values = {}
    for option in options.OPTIONS[verb]:
        value = keywords.get(option.name)
        if value is None or (option.many and not value):
            continue
        try:
            values[option.name] = _value(option, value)
        except Refusal as error:
            raise options.mistake(option, error) from None
    return values


def _value(option: Option, value: Any) -> Any:
    if option.read is None:
        return bool(value)
    if isinstance(value, str | bytes | os.PathLike):
        return option.read(os.fsdecode(value))
    if option.name in _CONVERTERS:
        return _CONVERTERS[option.name](value)
    if option.name in _LISTS:
        items = as_list(value)
        if not items:
            raise Refusal("cannot use an empty list", "give one item or more, or None", "usage")
        return [found for item in items for found in option.read(str(item))]
    return option.read(str(value))  # a name, which may be anything


def as_list(value: Any) -> list[Any]:
    """For a keyword that takes one item, or several."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [value]


def whole(value: Any, least: int = 0, most: int = MAX_NUMBER) -> int:
    """It may be one of NumPy's integers."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise Refusal(f"cannot use {value!r}", f"give a whole number from {least} to {most}", "usage")
    return operator.index(value)


def seconds(value: object) -> float:
    if isinstance(value, str):
        return parse_time(value)
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(number, int | float) or not 0 <= number <= MAX_TIME:
        hint = 'give up to ten years: as seconds, a timedelta, or text such as "90m"'
        raise Refusal(f"cannot use {value!r} as a time", hint, "usage")
    return float(number)


def _start(value: object) -> float:
    """A datetime with no zone is in the caller's."""
    if not isinstance(value, datetime):
        raise Refusal(f"cannot use {value!r} as a time", 'give a datetime, or text such as "thu 09:00"', "usage")
    return when.start(value.isoformat(), time.time())


def count(value: Any) -> int:
    """A whole number, or its text."""
    return options.whole(value) if isinstance(value, str) else whole(value)


def _gpus(value: Any) -> tuple[int, int | None]:
    if not isinstance(value, tuple):
        return whole(value), None
    if len(value) not in (1, 2):
        raise Refusal(f"cannot use {value!r}", "give a number, or the least and the most, as in (2, 8)", "usage")
    least = count(value[0])
    most = count(value[1]) if len(value) == 2 else None
    return least, most


def _size(value: Any) -> int:
    return whole(value, most=MAX_SIZE)


def _needs(value: Any) -> list[tuple[str, int]]:
    if isinstance(value, Mapping):
        return [(str(name), count(number)) for name, number in value.items()]
    if isinstance(value, Sequence):
        return [need for item in value for need in options.needs(str(item))]
    raise Refusal(f"cannot use {value!r}", 'give names and counts, as in {"licence": 1}', "usage")


def _variables(value: Any) -> list[tuple[bytes, bytes]]:
    if not isinstance(value, Mapping):
        raise Refusal(f"cannot use {value!r}", 'give names and values, as in {"SEED": "1"}', "usage")
    return [options.variable(os.fsencode(str(name)), os.fsencode(str(text))) for name, text in value.items()]


def _array(value: Any) -> tuple[list[tuple[int, int, int]], int | None]:
    if isinstance(value, range):
        if value.stop <= 0 or value.step < 0:
            raise Refusal(f"cannot use {value!r} as tasks", "give one that counts up, such as range(100)", "usage")
        return [(whole(value.start), whole(value.stop - 1), value.step)], None
    spans = []
    for item in as_list(value):
        if isinstance(item, str):
            spans += options.array(item)[0]
        else:
            spans.append((whole(item), whole(item), 1))
    if not spans:
        raise Refusal("cannot use an empty list as tasks", "give a range, such as range(100)", "usage")
    return sorted(spans), None


def param_values(grid: Mapping[Any, Any]) -> dict[str, list[str] | range]:
    """A text or a number alone is one value."""
    values: dict[str, list[str] | range] = {}
    for name, given in grid.items():
        is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
        items = [given] if is_one else given
        values[str(name)] = items if isinstance(items, range) else list(map(_text, items))
    return values


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _earlier_jobs(value: Any) -> list[JobRef]:
    refs = []
    for item in as_list(value):
        if isinstance(item, JobRef):
            refs.append(item)
        elif isinstance(item, str):
            refs += options.job_refs(item)
        else:
            refs.append(JobRef(whole(item)))
    return refs


_LISTS = ("gpu_ids", "type", "notify", "mail", "slurm_arg", "param")  # each item is a text
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "gpus": _gpus,
    "gpu_mem": _size,
    "max_util": whole,
    "window": seconds,
    "cpus": whole,
    "ram": _size,
    "res": _needs,
    "priority": lambda value: whole(value, least=-MAX_NUMBER),
    "idle": seconds,
    "time": seconds,
    "grace": seconds,
    "max_wait": seconds,
    "env": _variables,
    "nodes": whole,
    "after": _earlier_jobs,
    "after_any": _earlier_jobs,
    "begin": _start,
    "array": _array,
    "retries": whole,
    "max_failures": whole,
}
