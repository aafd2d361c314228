"""Likely mistakes on a command line, for which typer's own message would name no next step, or a wrong one."""

import difflib
import shutil

from gpuctl.cli.words import other_tools, scanning
from gpuctl.client import when
from gpuctl.protocol.wire import Refusal

_JOB_VERBS = ("run", "shell", "submit", "request", "kernel install")
_BOOKING_VERBS = ("reserve", "update", "drain")
_VERBS_WITH_TIMES = (*_BOOKING_VERBS, "history", "report", "events")
_TIME_FLAGS = ("--from", "--until", "--since")


def refuse(arguments: list[str]) -> None:
    """Returns if the arguments have none of these mistakes."""
    if arguments[:1] == ["help"]:
        _refuse_verb([word for word in arguments[1:] if not word.startswith("-")])
        return
    _refuse_verb(arguments)
    verb, words = scanning.split_verb(arguments)
    if not verb or scanning.typer_command(verb) is None:
        return
    known = scanning.flags_of(verb)
    for flag, values in scanning.scan(verb, words).options:
        if flag not in known and (hint := _hint(verb, flag, values)):
            raise Refusal(f"cannot use {flag} with {verb}: there is no such option", hint, "usage")
        takes_time = verb in _VERBS_WITH_TIMES and flag in _TIME_FLAGS
        if takes_time and values and (text := when.unquoted(values[0], values[1:])):
            raise when.missing_quotes(flag, text)


def help_hint(arguments: list[str]) -> str:
    verb, _ = scanning.split_verb(arguments)
    return f"see `gpuctl help {verb}`" if scanning.typer_command(verb) else "see `gpuctl help`"


def _refuse_verb(arguments: list[str]) -> None:
    if not arguments:
        return
    verb, hint = arguments[0], None
    if verb == "kernel" and arguments[1:]:
        verb, hint = f"kernel {arguments[1]}", other_tools.KERNEL_VERBS.get(arguments[1])
    elif verb.startswith("-"):
        flag = verb.partition("=")[0]
        if flag in scanning.flags_of("submit") or flag == "--json":
            hint = f"put the command first, as in `gpuctl {'ls' if flag == '--json' else 'submit'} {flag} ...`"
            raise Refusal(f"cannot use {flag} before the command", hint, "usage")
    elif scanning.typer_command(verb) is None:
        hint = other_tools.VERBS.get(verb) or _hint_for_program(verb)
    if hint:
        raise Refusal(f"cannot run `gpuctl {verb}`: there is no such command", hint, "usage")


def _hint_for_program(word: str) -> str | None:
    """As in `gpuctl python train.py`. typer has the better guess for what looks like a slip of the finger."""
    is_slip = difflib.get_close_matches(word, scanning.typer_command("").commands, cutoff=0.75)
    if shutil.which(word) and not is_slip:
        return f"run a program on a GPU with `gpuctl run -- {word} ...`, or queue it with `gpuctl submit`"
    return None


def _hint(verb: str, flag: str, values: list[str]) -> str | None:
    """For an option that the verb lacks."""
    if verb in _BOOKING_VERBS and flag in ("--to", "--end"):
        return "give the end with --until"
    if verb == "reserve" and flag in ("--begin", "--start"):
        return "give the start with --from"
    if verb == "reserve" and flag == "--cancel":
        return f"give a booking back with `gpuctl cancel {' '.join(values) or 'ID'}`"
    if verb in _JOB_VERBS and flag == "--begin":
        return "queue a job for later with `gpuctl submit --begin WHEN`"
    if verb == "run" and flag == "-e":
        return "set a variable with `--env K=V`; to send stderr to a file, use `2>FILE`"
    if verb in ("run", "shell") and flag in scanning.flags_of("submit"):
        return f"only a queued job takes it: use `gpuctl submit {flag}`"
    return other_tools.hint_for_option(verb, flag, values, describes_job=verb in _JOB_VERBS)
