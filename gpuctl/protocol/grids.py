"""A grid: the values that a sweep's tasks get for their parameters. `Axis` is part of the wire and of the stored state.

The combinations are never listed. A task's values follow from its number, as in nested loops whose innermost is the
last axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpuctl.protocol import templates
from gpuctl.protocol.units import format_size
from gpuctl.protocol.wire import Refusal

MAX_BYTES = 1 << 20  # of all values that are listed
MAX_TASK_BYTES = 1 << 15  # of one task's values
MAX_NAMES, MAX_NAME = 256, 64


@dataclass(frozen=True)
class Axis:
    """One --param, or the rows of a --params file. It has `cells`, or else `numbers`."""

    names: tuple[str, ...]
    cells: bytes = b""  # row after row, with a NUL between two cells
    numbers: tuple[int, ...] = ()  # the first, the last and the step
    width: int = 0  # to which a number is filled with zeros

    @cached_property
    def _cells(self) -> list[bytes]:
        return self.cells.split(b"\0")

    @property
    def size(self) -> int:
        if self.numbers:
            first, last, step = self.numbers
            return len(range(first, last + 1, step))
        return len(self._cells) // len(self.names)

    def row(self, number: int) -> list[bytes]:
        if self.numbers:
            first, _, step = self.numbers
            return [(b"%d" % (first + number * step)).zfill(self.width)]
        start = number * len(self.names)
        return self._cells[start : start + len(self.names)]

    @cached_property
    def longest(self) -> list[bytes]:
        """Each parameter's longest value."""
        if self.numbers:
            return self.row(self.size - 1)
        return [max(self._cells[column :: len(self.names)], key=len) for column in range(len(self.names))]

    @property
    def is_well_formed(self) -> bool:
        if not self.numbers:
            return bool(self.names) and len(self._cells) % len(self.names) == 0
        if len(self.numbers) != 3 or len(self.names) != 1 or not 0 <= self.width <= MAX_NAME:
            return False
        first, last, step = self.numbers
        return 0 <= first <= last < 1 << 62 and step > 0


def size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def names(axes: Sequence[Axis]) -> list[str]:
    return [name for axis in axes for name in axis.names]


def values(axes: Sequence[Axis], task: int) -> dict[str, bytes]:
    found: list[bytes] = []
    for axis in reversed(axes):
        task, row = divmod(task, axis.size)
        found = axis.row(row) + found
    return dict(zip(names(axes), found, strict=True))


def longest_values(axes: Sequence[Axis]) -> dict[str, bytes]:
    return dict(zip(names(axes), (value for axis in axes for value in axis.longest), strict=True))


def check(axes: Sequence[Axis]) -> None:
    if len(names(axes)) > MAX_NAMES:
        raise Refusal(f"cannot use over {MAX_NAMES} parameters", "put some of them in a config file", "usage")
    if sum(len(axis.cells) for axis in axes) > MAX_BYTES:
        raise too_large()
    if not all(axis.is_well_formed for axis in axes):
        raise Refusal("cannot use the grid: an axis is malformed", "see the protocol", "usage")
    by_variable: dict[bytes, str] = {}
    for name in names(axes):
        check_name(name)
        variable = templates.variable(name)
        if variable in by_variable:
            why = f"both would be {variable.decode()}" if by_variable[variable] != name else "it is there already"
            raise Refusal(f"cannot use the parameter {name!r}: {why}", "give each a name of its own", "usage")
        by_variable[variable] = name
    if sum(map(len, longest_values(axes).values())) > MAX_TASK_BYTES:
        why = f"a task's values can come to over {MAX_TASK_BYTES} bytes"
        raise Refusal(f"cannot use the grid: {why}", "put long texts in files, and give their names", "usage")


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME and name.isprintable()) or set(name) & set("{}="):
        hint = f"a name has 1 to {MAX_NAME} visible characters, and no brace or ="
        raise Refusal(f"cannot use {name[: 2 * MAX_NAME]!r} as a parameter's name", hint, "usage")


def too_large() -> Refusal:
    why = f"its values come to over {format_size(MAX_BYTES)}"
    return Refusal(f"cannot use the grid: {why}", "split it up, or use a range such as seed=0-99999", "usage")
