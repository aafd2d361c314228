"""`submit --file`: one shell command a line, as people's editors save it.

The page's form takes the same lines. Those have no file's `name`, and mistakes in them are worded to suit.
"""

from __future__ import annotations

import codecs
import io
import os
import re
import subprocess
import unicodedata
from itertools import chain
from typing import TYPE_CHECKING

from gpuctl.client.batch import tasklines
from gpuctl.client.notes import warning
from gpuctl.protocol import sweep_rules, syscalls
from gpuctl.protocol.units import count, format_size
from gpuctl.protocol.wire import MAX_REQUEST, Refusal

if TYPE_CHECKING:
    from gpuctl.client.job_request import Spans
    from gpuctl.client.notes import OnNote

MAX_FILE = 1 << 28
MAX_LINES = sweep_rules.MAX_TASKS
MAX_LINE = (1 << 17) - 64  # Linux allows no longer argument
# The comments become a syntax error if a quote is still open, which the next line might otherwise close.
_ENCLOSED = b"(\n%s\n)\n#\")))\n#')))\n#`)))\n"
_CHECKED_SHELLS = (b"sh", b"bash", b"dash", b"ksh", b"zsh")
# What a shell does not interpret: escaped characters, quoted text and a comment.
_LITERAL = re.compile(r"""\\[ -~]|'[^']*'|"(?:[^"\\]|\\.)*"|(?<![^ \t])#.*""")
# What word processors put for quotes and for an option's dashes. An apostrophe within a word does no harm.
_TYPOGRAPHY = re.compile(r"[\u2018\u201a-\u201f]|(?<!\w)\u2019|\u2019(?!\w)|(?<![^ \t-])[\u2010-\u2015\u2212](?=[\w-])")
_SETUP = re.compile(rb"(?:cd|export|(?:source|\.) \S*activate|conda activate|module load)(?: [^;&|]*)?")
_INVISIBLE = ("Cc", "Cf", "Zs", "Zl", "Zp")


def pack(name: str | None, data: bytes, shell: bytes, spans: Spans | None, on_note: OnNote) -> tuple[bytes, Spans]:
    """The commands as a payload holds them, and the tasks. They are numbered from 0, and `spans` picks among them."""
    commands = numbered_commands(name, data)
    if not commands:
        hint = "write one shell command on each line"
        raise Refusal(f"cannot submit {name or 'it'}: it holds no command", hint, "usage")
    if spans and spans[-1][1] >= len(commands):
        source = f"{name} has" if name else "you gave"
        why = f"{source} only {count(len(commands), 'command')}"
        raise Refusal(f"cannot run task {spans[-1][1]}: {why}", "tasks are counted from 0", "usage")
    lines = tasklines.pack(text for _, text in commands)
    if len(lines) > MAX_REQUEST:
        raise _too_large(name, f"{format_size(MAX_REQUEST)} even when compressed")
    if os.path.basename(shell) in _CHECKED_SHELLS:
        _check_syntax(name, shell, commands)
    _warn_of_setup(name, commands, on_note)
    return lines, spans or [(0, len(commands) - 1, 1)]


def read(name: str) -> bytes:
    """The content of a file, or of stdin for "-". Reading stops at a limit, so a huge file costs no time or memory."""
    content, newlines, returns = io.BytesIO(), 0, 0
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            while block := file.read(1 << 20):
                newlines, returns = newlines + block.count(b"\n"), returns + block.count(b"\r")
                if max(newlines, returns) > MAX_LINES:
                    raise _too_large(name, f"{MAX_LINES} lines")
                content.write(block)
                if content.tell() > MAX_FILE:
                    raise _too_large(name, format_size(MAX_FILE))
    except OSError as error:
        raise Refusal(f"cannot read {name}: {error.strerror}", "check the path", "usage") from None
    data = content.getvalue()
    # Commands are bytes for a shell, and are not decoded. Only UTF-16, which PowerShell writes, is no use to one.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return data.decode("utf-16").encode()
        except UnicodeError:
            raise Refusal(f"cannot read {name}: it is damaged UTF-16", "save it as UTF-8", "usage") from None
    return data


def _warn_of_setup(name: str | None, commands: list[tuple[int, bytes]], on_note: OnNote) -> None:
    for number, text in commands:
        if _SETUP.fullmatch(text):
            line = f"line {number} of {name}" if name else f"line {number}"
            hint = "do it before you submit, or put it on each line, as in `cd DIR && CMD`"
            on_note(warning(f"{line} is a task of its own, and changes nothing for the other lines", hint))
            return


def _too_large(name: str | None, limit: str) -> Refusal:
    hint = "split it up, or let one script choose its work by {task}, with --array"
    return Refusal(f"cannot submit {name or 'it'}: it is too large, over the limit of {limit}", hint, "usage")


def _mistake(name: str | None, line: int, what: str, hint: str) -> Refusal:
    where = f"{name}, line {line}" if name else f"line {line}"
    return Refusal(f"cannot submit {where}: {what}", f"{hint}; nothing was submitted", "usage")


def numbered_commands(name: str | None, data: bytes) -> list[tuple[int, bytes]]:
    """Each command, with the number of its first line. A backslash at the end continues a line, as in a shell."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    commands: list[tuple[int, bytes]] = []
    parts: list[bytes] = []
    last = [b""] if data.endswith(b"\n") else []  # it ends a command whose line ends in a backslash
    for number, raw in enumerate(chain(io.BytesIO(data), last), start=1):
        line = raw.removesuffix(b"\n")
        line = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")  # files that were joined have one of each
        if b"\0" in line or b"\x1a" in line:
            raise _mistake(name, number, "it is not text", "save the file as UTF-8" if name else "type it again")
        if not parts and line.decode(errors="replace").strip()[:1] in ("", "#"):
            continue
        backslashes = len(line) - len(line.rstrip(b"\\"))
        continued = backslashes % 2 == 1
        parts.append(line[:-1] if continued else line)
        if not continued:
            text = re.sub(rb"(?<![\\ \t])[ \t]+$", b"", b"".join(parts).lstrip())
            commands.append((number - len(parts) + 1, text))
            parts = []
            _check_command(name, *commands[-1])
    if parts:
        hint = "is the file cut short?" if name else "leave out the backslash"
        raise _mistake(name, number, "it ends in a backslash, and no line follows", hint)
    return commands


def _check_command(name: str | None, number: int, text: bytes) -> None:
    if len(text) > MAX_LINE:
        raise _mistake(name, number, "it is too long for Linux", "put it in a script")
    if re.fullmatch(rb"[^#]*[^#\\&]&", text):
        raise _mistake(name, number, "it ends in &, so its task would end at once", "leave out the &")
    if stray := name_of_stray(text.decode(errors="surrogateescape")):
        hint = "type that part again, or put it in plain quotes if you mean it"
        raise _mistake(name, number, f"it has {stray}, which a shell takes for part of a word", hint)


def name_of_stray(text: str) -> str | None:
    """Such as "U+00A0 (no-break space)". Web pages and word processors put those for spaces, quotes and dashes."""
    character = _stray_character(text)
    if character is None:
        return None
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"


def _stray_character(text: str) -> str | None:
    """A character outside quotes that is invisible, or only looks like a space, a quote or a dash."""
    if text.isascii() and text.isprintable():
        return None
    bare = _LITERAL.sub("x", text)
    for character in dict.fromkeys(bare):
        if character not in " \t" and unicodedata.category(character) in _INVISIBLE:
            return character
    if re.search(r"[ -~]\udca0", bare):
        return "\N{NO-BREAK SPACE}"  # as a file saved in Latin-1 has it
    found = _TYPOGRAPHY.search(bare)
    return found[0] if found else None


def _check_syntax(name: str | None, shell: bytes, commands: list[tuple[int, bytes]]) -> None:
    """Have the shell check all commands at once. If that fails, find the first bad one by halving."""

    def complaint(some: list[tuple[int, bytes]]) -> str | None:
        try:
            # From a pipe, a shell reads one byte at a time.
            with open(syscalls.memfd_create("tasks"), "w+b") as script:
                script.writelines(_ENCLOSED % text for _, text in some)
                script.seek(0)
                result = subprocess.run([shell, "-n"], stdin=script, capture_output=True, check=False)
        except OSError as error:
            raise Refusal(f"cannot run {os.fsdecode(shell)}: {error.strerror}", "check SHELL") from None
        if result.returncode == 0:
            return None
        said = result.stderr.decode(errors="replace").partition("\n")[0]
        return re.sub(r"^.*?\d+: ", "", said) or "syntax error"

    while (said := complaint(commands)) and len(commands) > 1:
        half = commands[: len(commands) // 2]
        commands = half if complaint(half) else commands[len(half) :]
    if not said:
        return
    number, text = commands[0]
    if name is None:
        hint = "check its quotes and brackets; each line runs by itself, so write a loop on one line"
        raise _mistake(name, number, "it is not a whole shell command", hint)
    if ")" in said and b")" not in text:  # the shell speaks of the brackets in which the line was checked
        said = "it is not a whole command"
    raise _mistake(name, number, said, "each line must be a whole command")
