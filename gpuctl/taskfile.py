"""`submit --file`: one shell command a line, as people's editors save it."""

import codecs
import os
import re
import subprocess
import zlib

from gpuctl.units import count
from gpuctl.wire import Refusal

Spans = list[tuple[int, int, int]]

MAX_FILE = 1 << 28
MAX_LINE = (1 << 17) - 64  # Linux allows no longer argument
# The comments become a syntax error if a quote is still open, which the next line might otherwise close.
_ENCLOSED = b"(\n%s\n)\n#\")))\n#')))\n#`)))\n"
_CHECKED_SHELLS = (b"sh", b"bash", b"dash", b"ksh", b"zsh")


def pack(name: str, shell: bytes, spans: Spans | None) -> tuple[bytes, Spans]:
    """The commands as a payload holds them, and the tasks. They are numbered from 0, and `spans` picks among them."""
    commands = _commands(name, _read(name))
    if not commands:
        raise Refusal(f"cannot submit {name}: it holds no command", "write one shell command on each line", "usage")
    if spans and spans[-1][1] >= len(commands):
        why = f"{name} has only {count(len(commands), 'command')}"
        raise Refusal(f"cannot run task {spans[-1][1]}: {why}", "tasks are counted from 0", "usage")
    if os.path.basename(shell) in _CHECKED_SHELLS:
        _check_syntax(name, shell, commands)
    lines = zlib.compress(b"\0".join(text for _, text in commands))
    return lines, spans or [(0, len(commands) - 1, 1)]


def _read(name: str) -> bytes:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise Refusal(f"cannot read {name}: {error.strerror}", "check the path", "usage") from None
    if len(data) > MAX_FILE:
        raise Refusal(f"cannot submit {name}: it is too large", "split it up", "usage")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return data.decode("utf-16").encode()
        except UnicodeError:
            raise Refusal(f"cannot read {name}: it is damaged UTF-16", "save it as UTF-8", "usage") from None
    return data


def _mistake(name: str, line: int, what: str, hint: str) -> Refusal:
    return Refusal(f"cannot submit {name}, line {line}: {what}", f"{hint}; nothing was submitted", "usage")


def _commands(name: str, data: bytes) -> list[tuple[int, bytes]]:
    """Each with the line on which it begins. A backslash at the end continues a line, as in a shell."""
    commands: list[tuple[int, bytes]] = []
    parts: list[bytes] = []
    for number, raw in enumerate(re.split(rb"\r\n|\r|\n", data), start=1):
        line = raw.removeprefix(codecs.BOM_UTF8)  # files that were joined have one each
        if b"\0" in line or b"\x1a" in line.removesuffix(b"\x1a"):
            raise _mistake(name, number, "it is not text", "save the file as UTF-8")
        if not parts and line.decode(errors="replace").strip().strip("\x1a")[:1] in ("", "#"):
            continue
        continued = (len(line) - len(line.rstrip(b"\\"))) % 2
        parts.append(line[: len(line) - continued])
        if not continued:
            commands.append((number - len(parts) + 1, re.sub(rb"(?<![\\ \t])[ \t]+$", b"", b"".join(parts).lstrip())))
            parts = []
            if re.fullmatch(rb"[^#]*[^#\\&]&", commands[-1][1]):
                raise _mistake(name, number, "it ends in &, so its task would end at once", "leave out the &")
            if len(commands[-1][1]) > MAX_LINE:
                raise _mistake(name, commands[-1][0], "it is too long for Linux", "put it in a script")
    if parts:
        raise _mistake(name, number, "it ends in a backslash, and no line follows", "is the file cut short?")
    return commands


def _check_syntax(name: str, shell: bytes, commands: list[tuple[int, bytes]]) -> None:
    """One look by the shell at all of them, and only if that fails, a search by halves."""

    def complaint(some: list[tuple[int, bytes]]) -> str | None:
        try:
            # From a pipe, a shell reads one byte at a time.
            with open(os.memfd_create("tasks"), "w+b") as script:
                script.writelines(_ENCLOSED % text for _, text in some)
                script.seek(0)
                result = subprocess.run([shell, "-n"], stdin=script, capture_output=True, check=False)
        except OSError as error:
            raise Refusal(f"cannot run {os.fsdecode(shell)}: {error.strerror}", "check SHELL") from None
        said = result.stderr.decode(errors="replace").partition("\n")[0]
        return re.sub(r"^.*?\d+: ", "", said) or "syntax error" if result.returncode else None

    while (said := complaint(commands)) and len(commands) > 1:
        half = commands[: len(commands) // 2]
        commands = half if complaint(half) else commands[len(half) :]
    if said:
        raise _mistake(name, commands[0][0], said, "each line must be a whole command")
