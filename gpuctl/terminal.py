"""Output. Results go to stdout. gpuctl's own words go to stderr, and failing to say them never stops a job."""

from __future__ import annotations

import os
import sys

from gpuctl.client import linux
from gpuctl.protocol import mentions
from gpuctl.protocol.units import printable, shorten
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.notes import Note

# Under `gpuctl agent`, the name by which the user knows this host. The ids in what is said then get it.
target: str | None = None


def _unmarked(text: str) -> str:
    return printable(mentions.on_target(text, target) if target else mentions.plain(text))


def write(text: str) -> None:
    # If stderr was closed at start-up, descriptor 2 may now be the socket.
    if sys.stderr is not None:
        try:
            os.write(2, text.encode(errors="backslashreplace"))
        except OSError:
            pass


def say(text: str) -> None:
    """`text` may have the marks of mentions.py."""
    write(f"gpuctl: {_unmarked(text)}\n")


def show_note(note: Note) -> None:
    say(note.text)
    if note.hint:
        write(f"hint: {_unmarked(note.hint)}\n")


def _in_plain_words(refusal: Refusal) -> Refusal:
    if refusal.code == "protocol":  # `run` and `request` use no backend, so this may be in an old daemon's own words
        from gpuctl.client.daemons import if_too_old_for_demand

        refusal = if_too_old_for_demand(refusal, target)
    return Refusal(_unmarked(refusal.message), _unmarked(refusal.hint), refusal.code)


def complain(refusal: Refusal) -> None:
    write(_in_plain_words(refusal).explain("gpuctl") + "\n")


def emit_error(refusal: Refusal) -> None:
    """What `complain` says, as one line of JSON on stdout."""
    import json

    refusal = _in_plain_words(refusal)
    try:
        emit(json.dumps({"error": {"code": refusal.code, "message": refusal.message, "hint": refusal.hint}}) + "\n")
    except Refusal:
        pass  # stdout is what failed, and stderr has said so


def emit(text: str | bytes) -> None:
    """Print a result on stdout. A reader that has seen enough, as `head` has, ends gpuctl quietly."""
    data = memoryview(text.encode(errors="backslashreplace") if isinstance(text, str) else text)
    try:
        while data and sys.stdout is not None:
            data = data[os.write(1, data) :]
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        raise Refusal(f"cannot write the output: {error.strerror}", "check where it is sent") from None


def width(fd: int) -> int | None:
    """The terminal's columns, or None if `fd` is not a terminal."""
    try:
        return os.get_terminal_size(fd).columns or 80
    except OSError:
        return None


def _without_guesses(text: str) -> str:
    """It goes by the words, because a wait on another host arrives as a sentence."""
    parts = [part for part in text.split("; ") if not part.startswith("might start around ")]
    return "; ".join(parts).replace(" (a guess)", "")


class StatusLine:
    """One line that is rewritten on a terminal. Anywhere else there is a line for each change, except of a guess."""

    def __init__(self) -> None:
        self._text = ""
        self._drawn = False

    @property
    def live(self) -> bool:
        """Whether the line is redrawn in place. From the background that would spoil the shell's prompt."""
        return width(2) is not None and os.environ.get("TERM") != "dumb" and linux.is_foreground()

    def is_news(self, text: str) -> bool:
        return _without_guesses(text) != _without_guesses(self._text)

    def show(self, text: str, clock: str = "") -> None:
        if self.live:
            line = _unmarked(f"gpuctl: {clock} {text}" if clock else f"gpuctl: {text}")
            room = (width(2) or 80) - 1
            if len(line) > room:  # who is in the way comes last, and matters more than these words
                line = line.removeprefix("gpuctl: ").replace(" is waiting,", ",", 1)
            write(f"\r{shorten(line, room)}\x1b[K")
            self._drawn = True
        elif self.is_news(text):
            self._drawn = False
            say(text)
        self._text = text

    def warn(self, text: str) -> None:
        self.clear()
        say(f"warning: {text}")

    def clear(self) -> None:
        if self._drawn:
            write("\r\x1b[K")
        self._drawn = False
