"""The one table of options for the verbs that have a short path, and that path's parser.

typer builds its options from the same table. The short parser takes only what is well formed, and leaves
the rest to typer, which has the words for it.
"""

from __future__ import annotations

from gpuctl.units import is_whole, parse_size, parse_time
from gpuctl.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Values = dict[str, Any]


class Option:
    """`read` turns the text into a value. An option without it is a flag."""

    def __init__(self, flags: str, help: str, metavar: str = "", read: Callable[[str], object] | None = None):
        self.flags = flags.split()
        self.name = self.flags[-1][2:].replace("-", "_")
        self.help, self.metavar, self.read = help, metavar, read


def whole(text: str) -> int:
    if not is_whole(text.strip()):
        raise Refusal(f"cannot read {text!r} as a whole number", "write digits only, such as 2", "usage")
    return int(text)


def valid_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _items(text: str) -> list[str]:
    items = [item.strip() for item in valid_text(text).split(",") if item.strip()]
    if not items:
        raise Refusal(f"cannot read {text!r} as a list: it is empty", "give one item, or several as A,B", "usage")
    return items


def gpu_ids(text: str) -> list[str]:
    ids = [str(int(word)) if is_whole(word) else word for item in _items(text) for word in item.split()]
    for id in ids:
        if not (is_whole(id) or id.upper().startswith("GPU-")):
            raise Refusal(f"cannot read {id!r} as a GPU", "give numbers from `gpuctl ls`, or UUIDs: 0,2", "usage")
    return ids


DEMAND = (
    Option("-n --gpus", "How many GPUs. Default: 1.", "N", whole),
    Option("--gpu-ids", "These GPUs, by nvidia-smi index or UUID.", "0,2", gpu_ids),
    Option("--type", "Only models whose name contains TEXT. Commas separate alternatives.", "TEXT", _items),
    Option("--gpu-mem", "Only GPUs with this much memory, such as 20G.", "SIZE", parse_size),
    Option("--time", "End the job after this long, such as 90s, 1h30m or 2d.", "TIME", parse_time),
    Option("--grace", "The time from SIGTERM to SIGKILL when the job is ended.", "TIME", parse_time),
    Option("--max-wait", "Give up, with status 75, after waiting this long. 0: now or never.", "TIME", parse_time),
    Option("--name", "A name to show in `gpuctl ls`.", "TEXT", valid_text),
)
JSON = Option("--json", "Print JSON.")

OPTIONS: dict[str, tuple[Option, ...]] = {
    "run": DEMAND,
    "shell": DEMAND,
    "request": (*DEMAND, Option("--pid", "Hold the GPUs until this process of yours ends.", "PID", whole)),
    "release": (Option("--job", "Release this lease of yours, whichever script holds it.", "ID", whole),),
    "ls": (
        JSON,
        Option("--mine", "List only your own jobs."),
        Option("--free", "Print only the numbers of the free GPUs."),
        Option("--all", "List the whole queue, however long."),
    ),
}
TAKE_WORDS = ("run", "release")


def read_values(verb: str, given: Values) -> Values:
    """Convert the texts that either parser found. An option that was not given is None, or False."""
    values: Values = {}
    for option in OPTIONS[verb]:
        text = given.get(option.name)
        try:
            values[option.name] = bool(text) if option.read is None else None if text is None else option.read(text)
        except Refusal as error:
            raise Refusal(f"{option.flags[-1]}: {error.message}", error.hint, "usage") from None
    return values


def parse(arguments: list[str]) -> tuple[str, Values, list[str]] | None:
    """The verb, the options' texts and the other words, or None if this is one for typer."""
    if not arguments or arguments[0] not in OPTIONS:
        return None
    verb, rest = arguments[0], arguments[1:]
    by_flag = {flag: option for option in OPTIONS[verb] for flag in option.flags}
    given: Values = {}
    at = 0
    while at < len(rest) and rest[at].startswith("-") and rest[at] != "--":
        word = rest[at]
        flag, joined, text = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        option = by_flag.get(flag)
        at += 1
        if option is None or (joined if option.read is None else not joined and at == len(rest)):
            return None
        if option.read and not joined:
            text, at = rest[at], at + 1
        given[option.name] = text if option.read else True

    words = rest[at + 1 :] if rest[at : at + 1] == ["--"] else rest[at:]
    if verb != "run" and any(word.startswith("-") for word in words):
        return None
    return (verb, given, words) if verb in TAKE_WORDS or not words else None
