"""Puts a task's values in its command. Each stays one argument, also within the text of a `sh -c`."""

from __future__ import annotations

from gpuctl.client.commands import commandline
from gpuctl.protocol import templates

_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789@%+:,./_-")
# How a variable is named so that the shell neither splits nor expands it, by the quote that is open there.
_REFERENCES = {b"": b'"${%s}"', b"(": b'"${%s}"', b'"': b"${%s}", b"'": b"'\"${%s}\"'", b"#": b"${%s}"}


def fill_command(argv: list[bytes], values: dict[bytes, bytes]) -> list[bytes]:
    texts = _places_of_shell_texts(argv)
    return [_fill_text(word, values) if at in texts else templates.fill(word, values) for at, word in enumerate(argv)]


def _places_of_shell_texts(argv: list[bytes]) -> set[int]:
    """The shell may come after any wrapper, as in `apptainer exec IMAGE bash -c TEXT`."""
    places = set()
    for at in range(len(argv)):
        if commandline.program(argv[at : at + 1]) in commandline.POSIX_SHELLS:
            options, operands = commandline.shell_options(argv[at:])
            if b"-c" in options and operands:
                places.add(len(argv) - len(operands))
    return places


def _fill_text(text: bytes, values: dict[bytes, bytes]) -> bytes:
    """A value that the shell would interpret is put in a variable first, so that it is never read as code."""
    quotes, filled = _Quotes(), []
    assignments: list[bytes] = []
    for piece, name in templates.pieces(text):
        value = values.get(name or b"")
        if value is None:
            quotes.read(piece)
            filled.append(piece)
        elif value and _PLAIN.issuperset(value):
            quotes.read(value)
            filled.append(value)
        else:
            variable = b"gpud_value%d" % len(assignments)
            assignments.append(b"%s='%s'; " % (variable, value.replace(b"'", b"'\\''")))
            filled.append(_REFERENCES[quotes.innermost] % variable)
            quotes.read(b"_")
    return b"".join(assignments + filled)


class _Quotes:
    """Follows which quotes, comments and $(...) are open in a shell's text."""

    def __init__(self) -> None:
        self._open = [b""]
        self._last = b"\n"

    @property
    def innermost(self) -> bytes:
        return self._open[-1]

    def read(self, text: bytes) -> None:
        for number in text:
            character = bytes([number])
            if self._last == b"\\" and self.innermost not in (b"'", b"#"):
                self._last = b"_"
                continue
            if character == {b"(": b")", b"#": b"\n"}.get(self.innermost, self.innermost):
                self._open.pop()
            elif self._opens(character):
                self._open.append(character)
            self._last = character

    def _opens(self, character: bytes) -> bool:
        if self.innermost == b'"':
            return self._last + character == b"$("
        if self.innermost in (b"'", b"#"):
            return False
        return character in b"'\"(" or (character == b"#" and self._last.isspace())
