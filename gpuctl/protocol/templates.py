"""Fills in placeholders such as {task} and {lr}, in a job's command, its name and the paths of its logs."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

PARAM_PREFIX = b"GPUD_PARAM_"
# Those that a log's path may have, besides {task} and the parameters.
OF_LOGS = (b"id", b"job", b"sweep", b"name", b"host", b"params")
MAX_IN_PATH = 100  # bytes of one value; a file's whole name may have 255
_MARKS = b"".join(b"_" if byte < 32 or byte in b"/\x7f" else bytes([byte]) for byte in range(256))


def pieces(text: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """The text in pieces. Each comes with what is between its braces, if it could be a placeholder.

    `${task}` is a shell's variable, and so is none.
    """
    before, *parts = text.split(b"{")
    yield before, None
    for part in parts:
        name, brace, rest = part.partition(b"}")
        if brace and not before.endswith(b"$"):
            yield b"{" + name + b"}", name
            yield rest, None
        else:
            yield b"{" + part, None
        before = part


def names_in(text: bytes) -> list[bytes]:
    return [name for _, name in pieces(text) if name is not None]


def fill(text: bytes, values: Mapping[bytes, bytes]) -> bytes:
    """It goes through the text once, so that a value is never taken for a placeholder."""
    return b"".join(piece if name is None else values.get(name, piece) for piece, name in pieces(text))


def of_task(task: int | None, params: Mapping[str, bytes]) -> dict[bytes, bytes]:
    """The values for a command or a name. A parameter that is called `task` comes before the task's number."""
    values = {} if task is None else {b"task": b"%d" % task}
    return values | {name.encode(): value for name, value in params.items()}


def fill_path(path: bytes, values: Mapping[bytes, bytes]) -> bytes:
    """No value can lead to another folder. {task:3} is a number with at least three digits."""
    filled = []
    for piece, inside in pieces(path):
        name, _, width = (inside or b"").rpartition(b":")
        if inside is not None and inside in values:
            filled.append(_for_path(values[inside]))
        elif name in values and width.isdigit() and len(width) <= 2:
            filled.append(_for_path(values[name].zfill(int(width))))
        else:
            filled.append(piece)
    return b"".join(filled)


def _for_path(value: bytes) -> bytes:
    if not value.strip(b"."):
        return b"_" * min(max(1, len(value)), MAX_IN_PATH)
    if len(value) > MAX_IN_PATH:
        return value[:MAX_IN_PATH].decode(errors="ignore").encode().translate(_MARKS) + b"_"
    return value.translate(_MARKS)


def variable(name: str) -> bytes:
    """The environment variable that has a parameter's value: GPUD_PARAM_OPTIM_LR for optim.lr."""
    return PARAM_PREFIX + "".join(c if c.isalnum() else "_" for c in name).upper().encode()
