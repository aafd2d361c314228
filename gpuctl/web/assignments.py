"""Reads the box Variables. A line means what it does in a shell, or else it is refused."""

import io
import re
import shlex

from gpuctl.client.batch import taskfile
from gpuctl.protocol.wire import Refusal

_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_EXPANDED = re.compile(r"[$`]")  # also within double quotes
_SPECIAL = re.compile(r"[;&|<>()]|(?<=[=:])~")  # only outside quotes


def read(text: str) -> list[str]:
    """Each variable as NAME=value, with no quotes."""
    found = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            found += _assignments(line.strip())
        except Refusal as refusal:
            raise Refusal(f"--env, line {number}: {refusal.message}", refusal.hint, "usage") from None
    return found


def _assignments(line: str) -> list[str]:
    if line.startswith("#"):
        return []
    if stray := taskfile.name_of_stray(line):
        raise Refusal(f"it has {stray}", "type that part again, or put it in plain quotes if you mean it")
    words, code = _split(line)
    _refuse_shell_syntax(code)
    if words[:1] == ["export"]:
        words = words[1:]
    for word in words:
        if not _ASSIGNMENT.match(word):
            hint = "write NAME=value with no space around the =, and put quotes around a value that has spaces"
            raise Refusal(f"{word!r} is not NAME=value", hint)
    return words


def _split(line: str) -> tuple[list[str], str]:
    """The words, and the line without its comment. shlex itself would take the # of a#b for a comment."""
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words, end = [], 0
    try:
        for word in lexer:
            if word.startswith("#"):
                break
            words.append(word)
            end = stream.tell()
    except ValueError:
        raise Refusal("a quote is not closed, or it ends in a backslash", "write each value on one line") from None
    return words, line[:end]


def _refuse_shell_syntax(code: str) -> None:
    """No shell reads the line, and the variables that it could name are the job's and not this server's."""
    not_single_quoted = _QUOTED.sub(lambda quoted: "" if quoted[0].startswith("'") else quoted[0], code)
    found = _EXPANDED.search(not_single_quoted) or _SPECIAL.search(_QUOTED.sub("x", code))
    if found:
        hint = "write the value out in full, or put it in single quotes to keep it as it is"
        raise Refusal(f"its {found[0]} needs a shell, and none reads these lines", hint)
