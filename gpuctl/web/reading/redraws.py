"""Leaves out of a piece of a log what its progress bars go on to overwrite. static/screen.js draws the rest."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

_MOVE = re.compile(rb"(\r+|\n|\x1b\[\d{0,4}[AF])")
_UNTRACKED_MOVE = re.compile(rb"\x1b\[(?:\d*[BE]|\d{5,}[AF])")
_COLOUR = re.compile(rb"\x1b\[[\d;:]*m")
_ERASE = re.compile(rb"\x1b\[[02]?K")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")
_RESETS = (b"\x1b[m", b"\x1b[0m")


@dataclass(slots=True)
class _Stroke:
    """What is written between two moves of the cursor."""

    text: bytes
    row: int
    from_edge: bool
    covers: float = 0  # columns
    seen: bool = True


def _measure(text: bytes) -> tuple[int, bool] | None:
    """Its width, and whether it erases the rest of its row. None if it is more than text in colours."""
    bare, erasures = _ERASE.subn(b"", _COLOUR.sub(b"", text.rstrip(b"\b")))
    return None if _CONTROL.search(bare) else (len(bare.decode(errors="replace")), bool(erasures))


def _strokes(data: bytes) -> list[_Stroke]:
    """The first begins in an unknown column, and the last leaves the cursor where the next piece expects it."""
    parts = _MOVE.split(data)
    strokes, row, at_edge = [_Stroke(parts[0], 0, from_edge=False)], 0, False
    showing: dict[int, list[_Stroke]] = defaultdict(list)  # those that may yet be overwritten, the widest first
    for at in range(1, len(parts), 2):
        move, text, last = parts[at], parts[at + 1], at + 2 == len(parts)
        if move.startswith(b"\x1b"):
            row -= int(move[2:-1] or 1) or 1
        elif move == b"\n":
            row += 1
        at_edge = at_edge or not move.endswith(b"A")
        if not (text or last):
            continue
        if not at_edge:
            showing[strokes[-1].row].clear()  # this one's column depends on that one
        stroke = _Stroke(text, row, at_edge)
        strokes.append(stroke)
        if measured := at_edge and _measure(text):
            width, erases = measured
            stroke.covers = math.inf if erases else width
            beneath = showing[row]
            while beneath and beneath[-1].covers <= stroke.covers:
                beneath.pop().seen = False
            beneath.append(stroke)
        at_edge = bool(measured and not measured[0])
    return strokes


def thinned(data: bytes) -> tuple[bytes, int]:
    """Bytes that draw the same, and by how many rows they move the cursor down."""
    if _UNTRACKED_MOVE.search(data):
        return data, data.count(b"\n")
    kept, colours, row = bytearray(), bytearray(), 0
    for stroke in _strokes(data):
        if not stroke.seen:
            for code in _COLOUR.findall(stroke.text):  # they outlast the text
                if code in _RESETS:
                    colours.clear()
                colours += code
            continue
        down, row = stroke.row - row, stroke.row
        if down > 0:
            kept += b"\n" * down
        elif stroke.from_edge:
            kept += b"\r"
        if down < 0:
            kept += b"\x1b[%dA" % -down
        kept += colours + stroke.text
        colours.clear()
    return bytes(kept), row
