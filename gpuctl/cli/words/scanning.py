"""Tells gpuctl's own options from a job's command, on a line that may be unfinished or wrong.

typer can parse only a line that is right. It is loaded here only for a verb that is not in the options table.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from gpuctl.client import options

# These take no value with any verb, so Tab after one of them need not load typer.
_ALWAYS_FLAGS = ("-h", "--help", "--json", "-f", "--follow", "--wait", "--force")


class Line:
    """The words after a verb."""

    def __init__(self) -> None:
        self.options: list[tuple[str, list[str]]] = []  # each flag, with the words up to the next one
        self.operands: list[str] = []
        self.awaits_value: str | None = None  # the flag at the end, if its value has yet to come
        self.has_command = False  # the job's command has begun, or `--` has ended the options


def split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    """The verb, which may be of two words, and the rest."""
    length = 2 if arguments[:2] == ["kernel", "install"] else 1
    return " ".join(arguments[:length]), arguments[length:]


@cache
def typer_command(verb: str) -> Any:
    """None if there is no such verb. The empty one is gpuctl itself."""
    if verb:
        parent, _, name = verb.rpartition(" ")
        return getattr(typer_command(parent), "commands", {}).get(name)
    from typer.main import get_command

    from gpuctl.cli import app

    return get_command(app.app)


def flags_of(verb: str) -> dict[str, bool]:
    """Whether each of its options takes a value. Empty if there is no such verb."""
    if verb in options.OPTIONS:
        return {flag: option.read is not None for option in options.OPTIONS[verb] for flag in option.flags}
    command = typer_command(verb)
    parameters = command.params if command else []
    return {flag: not each.is_flag for each in parameters for flag in each.opts if flag.startswith("-")}


def scan(verb: str, words: list[str]) -> Line:
    line, at = Line(), 0
    while at < len(words):
        word, rest = words[at], words[at + 1 :]
        at += 1
        is_option = word.startswith("-") and word != "-"
        is_after_id = verb == "exec" and bool(line.operands)
        if word == "--" or is_after_id or (verb in options.TAKE_COMMAND and not is_option):
            line.has_command = True
            break
        if not is_option:
            line.operands.append(word)
            continue
        flag, joined = _split(word)
        line.options.append((flag, ([] if joined is None else [joined]) + _up_to_option(rest)))
        if joined is None and _takes_next(verb, flag, rest):
            line.awaits_value = None if rest else flag
            at += 1
    return line


def _split(word: str) -> tuple[str, str | None]:
    """The flag, and the value that is joined to it, as in --gpus=2 or -n2."""
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return flag, value if equals else None
    return word[:2], word[2:] or None


def _up_to_option(words: list[str]) -> list[str]:
    end = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return words[:end]


def _takes_next(verb: str, flag: str, rest: list[str]) -> bool:
    if flag in _ALWAYS_FLAGS:
        return False
    takes_value = flags_of(verb).get(flag)
    if takes_value is None:  # a mistake; if `--` marks the command, the word after it is not that
        return "--" in rest and not rest[0].startswith("-")
    return takes_value


def asks_for_json(arguments: list[str]) -> bool:
    """A `--json` in the job's own command, or as another option's value, does not count."""
    verb, words = split_verb(arguments)
    return verb == "--json" or any(flag == "--json" for flag, _ in scan(verb, words).options)
