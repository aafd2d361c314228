"""A script's #GPUD lines, which hold the options of `gpuctl submit`."""

from typing import Any

from gpuctl.client import options
from gpuctl.client.scripts.scriptfile import ScriptFile, Word
from gpuctl.protocol.wire import Refusal

_NOT_IN_A_SCRIPT = ("script", "file")
_BY_NAME = {option.name: option for option in options.OPTIONS["submit"]}


def read(script: ScriptFile) -> dict[str, Any]:
    """The options' values. As on a command line, the last wins, unless the option may be repeated."""
    values: dict[str, Any] = {}
    line_of: dict[str, int] = {}
    for words in script.gpud:
        line = words[0].line
        for name, value in _read_line(script, words).items():
            if name in values and _BY_NAME[name].many:
                value = values[name] + value
            elif name in values:
                script.ignore(line_of[name], _BY_NAME[name].flags[-1], f"line {line} gives it again")
            values[name], line_of[name] = value, line
    return values


def _read_line(script: ScriptFile, words: list[Word]) -> dict[str, Any]:
    line, texts = words[0].line, [word.text for word in words]
    parsed = options.parse(["submit", *texts])
    if parsed is None:
        hint = "a #GPUD line takes the options of `gpuctl submit --help`, and a #SBATCH line those of sbatch"
        raise script.mistake(line, _why_unreadable(texts), hint)
    _, given, rest = parsed
    for name in _NOT_IN_A_SCRIPT:
        if name in given:
            raise script.mistake(line, f"a script cannot have --{name}", "leave it out")
    if rest:
        hint = "put quotes around a value with spaces, and a # before a comment"
        raise script.mistake(line, f"{rest[0]!r} is not an option", hint)
    try:
        return options.read_values("submit", given)
    except Refusal as refusal:
        raise script.mistake(line, refusal.message, refusal.hint) from None


def _why_unreadable(texts: list[str]) -> str:
    known = {flag for option in _BY_NAME.values() for flag in option.flags}
    for text in texts:
        flag = text.partition("=")[0] if text.startswith("--") else text[:2]
        if flag.lstrip("-")[:1].isalpha() and flag.startswith("-") and flag not in known:
            return f"gpuctl submit has no option {flag}"
    return "an option lacks its value, or has one that it does not take"
