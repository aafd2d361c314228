"""`--param` and `--params`: from what people type or save to the axes of a grid."""

import csv
import io
import re
from dataclasses import asdict

from gpuctl.client.batch import taskfile
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import OnNote, warning
from gpuctl.protocol import grids, sweep_rules
from gpuctl.protocol.grids import Axis
from gpuctl.protocol.replies import Message
from gpuctl.protocol.wire import Refusal

_RANGE = re.compile(r"([0-9]{1,18})-([0-9]{1,18})(?::([0-9]{1,18}))?")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_INVISIBLE = re.compile(r"[\xa0\u200b\ufeff\x1b]")  # pasting brings them: odd spaces, and colour codes
_DELIMITERS = ",;\t"
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?")


def axes_of(request: JobRequest, on_note: OnNote) -> list[Axis]:
    """The rows of the file change slowest, and the last --param fastest."""
    axes = [] if request.params is None else [from_file(request.params, taskfile.read(request.params), on_note)]
    axes += [from_values(name, values) for name, values in request.param_values.items()]
    axes += map(from_option, request.param)
    grids.check(axes)
    for axis in axes:
        if pasted := next(filter(_INVISIBLE.search, axis.cells.decode(errors="replace").split("\0")), None):
            text = f"the value {pasted[:100]!r} has an invisible character, which is passed on"
            on_note(warning(text, "type it again, unless that is meant"))
    return axes


def combinations(axes: list[Axis]) -> int:
    size = grids.size(axes)
    if size > sweep_rules.MAX_TASKS:
        sizes = " x ".join(str(axis.size) for axis in axes)
        hint = f"the limit is {sweep_rules.MAX_TASKS}; use fewer values, or pick some combinations with --array"
        raise Refusal(f"cannot queue a grid of {sizes} tasks", hint, "usage")
    return size


def packed(axes: list[Axis]) -> list[Message]:
    return list(map(asdict, axes))


def _cells(values: list[str]) -> bytes:
    return "\0".join(values).encode(errors="surrogateescape")


def from_values(name: str, values: list[str] | range) -> Axis:
    """For the Python API, whose values are taken as they are."""
    if isinstance(values, range) and values and values.step > 0 and values.start >= 0:
        return Axis((name,), numbers=(values[0], values[-1], values.step))
    if len(values) > grids.MAX_BYTES:
        raise grids.too_large()
    texts = list(map(str, values))
    if not texts or any("\0" in text for text in texts):
        raise Refusal(f"cannot use the values of {name!r}", "give one or more, and none with a NUL", "usage")
    return Axis((name,), _cells(texts))


def from_option(text: str) -> Axis:
    """Such as "lr=1e-3,3e-4" or "seed=0-4"."""
    name, equals, listed = text.partition("=")
    if not equals:
        raise _bad_option(text, "it has no =", "write NAME=VALUE,VALUE, as in --param lr=1e-3,3e-4")
    name, items = name.strip(), _items(text, listed)
    values: list[str] = []
    for item in items:
        found = _RANGE.fullmatch(item)
        if not found:
            values.append(item.replace("\\,", ",").replace("\\-", "-"))
            continue
        first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
        if first > last or not step:
            hint = f"a range counts up, as in 0-4 or 0-10:2; for this very text, write '{found[1]}\\-...'"
            raise _bad_option(text, f"{item} is an empty range", hint)
        width = len(found[1]) if found[1].startswith("0") else 0
        if len(items) == 1:
            return Axis((name,), numbers=(first, last, step), width=width)
        if len(values) + (last - first) // step > grids.MAX_BYTES:
            raise grids.too_large()
        values += (str(number).zfill(width) for number in range(first, last + 1, step))
    return Axis((name,), _cells(values))


def _items(text: str, listed: str) -> list[str]:
    """A comma within brackets or after a backslash belongs to its value."""
    items = [""]
    closers: list[str] = []
    for character in listed:
        if character == "," and not closers and not items[-1].endswith("\\"):
            items.append("")
            continue
        items[-1] += character
        if character in _CLOSERS:
            closers.append(_CLOSERS[character])
        elif closers[-1:] == [character]:
            closers.pop()
    if closers:
        raise _bad_option(
            text, f"it lacks a {closers[-1]}", "close the bracket, or put such a value in a --params file"
        )
    items = [item.strip() for item in items]
    if not all(items):
        hint = "write no space after a comma, and no comma at the end; a --params file may have empty values"
        raise _bad_option(text, "a value is empty", hint)
    return items


def _bad_option(text: str, why: str, hint: str) -> Refusal:
    return Refusal(f"--param: cannot read {text[:200]!r}: {why}", hint, "usage")


def from_file(name: str, data: bytes, on_note: OnNote) -> Axis:
    """A CSV file whose first row names the parameters. Commas, semicolons or tabs may part the cells."""
    if len(data) > 4 * grids.MAX_BYTES:
        raise grids.too_large()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _bad_file(name, line, "it is not UTF-8", 'save the file as "CSV UTF-8"') from None
    if "\0" in text:
        raise _bad_file(name, 1, "it is not text", 'save the file as "CSV UTF-8"')
    delimiter, rows = _rows(name, text.removesuffix("\x1a"))
    if len(rows) < 2:
        hint = "its first row names the parameters, and each further row is a task"
        raise Refusal(f"cannot use {name}: it has no row of values", hint, "usage")
    names = _names(name, *rows[0])
    values: list[str] = []
    for line, row in rows[1:]:
        _check_row(name, line, row, names, delimiter)
        values += row[: len(names)]
    _warn_of_empty_cells(name, rows[1:], names, on_note)
    return Axis(tuple(names), _cells(values))


def _rows(name: str, text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and the rows that are not blank, each with the number of its line."""
    heading = next((line for line in text.splitlines() if line.strip()), "")
    unquoted = re.sub(r'"[^"]*"', "", heading).strip()
    delimiter = max(_DELIMITERS, key=unquoted.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            cells = [cell.strip().replace("\r\n", "\n") for cell in row]
            if any(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise _bad_file(
            name, line, f"it is not CSV ({error})", 'close its quotes, and write a " within them as ""'
        ) from None
    if rows and rows[0][1][0].lower() == "sep=":  # Excel's way to name the delimiter
        del rows[0]
    return delimiter, rows


def _names(name: str, line: int, heading: list[str]) -> list[str]:
    names = list(heading)
    while not names[-1]:
        names.pop()  # spreadsheets add empty columns
    if names[0].startswith("#"):
        raise _bad_file(name, line, "it is a comment", "remove it: the first row must name the parameters")
    if "" in names:
        hint = "name it, or remove it; pandas leaves it out with to_csv(index=False)"
        raise _bad_file(name, line, f"column {names.index('') + 1} has no name", hint)
    for each in names:
        if re.fullmatch(r"[-+.0-9][-+.,0-9eE]*", each):
            raise _bad_file(name, line, f"{each} is a value, not a name", "add a first row that names the parameters")
        try:
            grids.check_name(each)
        except Refusal as refusal:
            raise _bad_file(name, line, refusal.message, refusal.hint) from None
    return names


def _check_row(name: str, line: int, row: list[str], names: list[str], delimiter: str) -> None:
    if [cell.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}") for cell in row[: len(names)]] == names:
        raise _bad_file(name, line, "it repeats the first row, as in files that were joined", "remove it")
    if row[0].startswith("#") and not re.fullmatch(r"#[0-9a-fA-F]{3,8}", row[0]):
        raise _bad_file(name, line, "it looks like a comment, and CSV has none", "remove it")
    if len(row) < len(names) or any(row[len(names) :]):
        why = f"the first row has {len(names)} cells, and this has {len(row)}"
        hint = f"put quotes around a value that holds {delimiter!r}, and remove any title above the row of names"
        raise _bad_file(name, line, why, hint if len(row) > len(names) else "give each parameter a value")
    if delimiter == ";" and (number := next(filter(_DECIMAL_COMMA.fullmatch, row), None)):
        why = f"{number} may be a number with a decimal comma, or a list"
        raise _bad_file(name, line, why, f"write {number.replace(',', '.')}; for a list, part the cells by commas")


def _warn_of_empty_cells(name: str, rows: list[tuple[int, list[str]]], names: list[str], on_note: OnNote) -> None:
    for line, row in rows:
        if "" in row[: len(names)]:
            text = f"{name}, line {line}: {names[row.index('')]} is empty, and is passed on as an empty text"
            on_note(warning(text, "fill it in, unless that is meant"))
            return


def _bad_file(name: str, line: int, why: str, hint: str) -> Refusal:
    return Refusal(f"cannot use {name}, line {line}: {why}", f"{hint}; nothing was submitted", "usage")
