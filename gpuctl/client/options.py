"""The one table of options for the verbs that have a short path, and that path's parser.

typer builds its options from the same table. The short parser takes only what is well formed, and leaves
the rest to typer, which explains mistakes.
"""

from __future__ import annotations

import _signal
import os
import time

from gpuctl.client import linux
from gpuctl.client.job_request import LAST, JobRef, JobRequest, mail_addresses, webhook_url
from gpuctl.protocol.units import comma_list, is_whole, parse_size, parse_time, valid_text
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gpuctl.client.job_request import Spans

    Given = dict[str, Any]  # by an option's name: its text, its texts if it may be repeated, or True for a flag


class Option:
    """`read` turns the text into a value. An option without it is a flag.

    One with `many` may be repeated. Its `read` gives a list, and the lists are joined.
    """

    def __init__(
        self, flags: str, help: str, metavar: str = "", read: Callable[[str], Any] | None = None, many: bool = False
    ) -> None:
        self.flags = flags.split()
        self.name = self.flags[-1][2:].replace("-", "_")
        self.help, self.metavar, self.read, self.many = help, metavar, read, many


def whole(text: str) -> int:
    if not is_whole(text.strip()):
        raise Refusal(f"cannot read {text!r} as a whole number", "write digits only, such as 2", "usage")
    return int(text)


def port_number(text: str, option: str) -> int:
    if not (is_whole(text.strip()) and int(text) < 1 << 16):
        raise Refusal(f"{option}: cannot read {text!r} as a port", "give a number up to 65535, or 0 for any", "usage")
    return int(text)


def gpu_ids(text: str) -> list[str]:
    ids = [str(int(word)) if is_whole(word) else word for item in comma_list(text) for word in item.split()]
    for id in ids:
        if not (is_whole(id.replace(":", "", 1)) or id.upper().startswith(("GPU-", "MIG-"))):
            raise Refusal(f"cannot read {id!r} as a GPU", "give numbers from `gpuctl ls`, or UUIDs: 0,2", "usage")
    return ids


def job_id(text: str) -> dict[str, Any]:
    """The fields by which a request names job 12, or task 3 of sweep 12: "12.3"."""
    job, dot, task = text.strip().removeprefix("#").partition(".")
    if not (is_whole(job) and (is_whole(task) or not dot)):
        is_slurms = is_whole(job.replace("_", "", 1)) and not dot
        hint = f"a task is written {job.replace('_', '.')}" if is_slurms else "see the ids with `gpuctl ls`"
        raise Refusal(f"cannot read {text!r} as a job id", hint, "usage")
    return {"job": int(job), "task": int(task) if dot else None}


def job_refs(text: str) -> list[JobRef]:
    """The jobs in a list such as "12,13.4,gpu2:7,last"."""
    refs = []
    for item in comma_list(text):
        for word in item.split():
            on, colon, id = word.removeprefix("#").rpartition(":")
            job, dot, task = id.partition(".")
            if job.lower() == "last":
                fields = job_id(f"0{dot}{task}")  # only the task is read
                fields["job"] = LAST
            else:
                fields = job_id(id)
            refs.append(JobRef(**fields, target=target(on) if colon else None))
    return refs


def target(text: str) -> str:
    """A name that is safe to hand to ssh, or several with commas. Only remote/targets.py knows what it stands for."""
    names = text.strip().split(",")
    for name in names:
        plain = name.isascii() and all(c.isalnum() or c in "._-@:+" for c in name)
        if not (name and plain) or name.startswith("-") or "@-" in name:
            hint = "give an SSH host or a name from targets.toml; it cannot begin with a dash, or hold a space"
            raise Refusal(f"cannot use {name!r} as a target", hint, "usage")
    return ",".join(dict.fromkeys(names))


def slurm_argument(text: str) -> str:
    if not (text.startswith("-") and text.isprintable()):
        raise Refusal(f"cannot pass on {text!r}", "give one option whole, as in --slurm-arg=--qos=high", "usage")
    return text


def _slurm_arguments(text: str) -> list[str]:
    return [slurm_argument(text)]


def _one(text: str) -> list[str]:
    return [text]


def integer(text: str) -> int:
    bare = text.strip()
    if bare.startswith("-"):
        return -whole(bare[1:])
    return whole(bare.removeprefix("+"))


def _gpu_range(text: str) -> tuple[int, int | None]:
    least, dash, most = text.partition("-")
    if least.strip() and dash:
        return whole(least), whole(most)
    return whole(text), None


def _line_count(text: str) -> int:
    return whole(text.strip().removeprefix("+"))


def _percent(text: str) -> int:
    return whole(text.strip().removesuffix("%"))


def needs(text: str) -> list[tuple[str, int]]:
    parts = (item.partition("=") for item in comma_list(text))
    return [(name.strip(), whole(number) if equals else 1) for name, equals, number in parts]


def _warning(text: str) -> tuple[int, float]:
    name, _, before = text.strip().partition("@")
    name = name.upper().removeprefix("SIG")
    number = None
    if is_whole(name):
        number = int(name)
    elif name.isalnum():
        number = getattr(_signal, f"SIG{name}", None)
    if number is None or not before:
        raise Refusal(f"cannot read {text!r}", "write the signal, and how long before the limit: USR1@10m", "usage")
    return number, parse_time(before)


def _start(text: str) -> float:
    from gpuctl.client import when  # only now, because it imports dateutil

    return when.start(text, time.time())


def _occasions(text: str) -> list[str]:
    words = [word.lower() for word in comma_list(text)]
    if unknown := [word for word in words if word not in ("start", "end", "fail")]:
        raise Refusal(f"cannot notify on {unknown[0]!r}", "write start, end or fail, or several as start,end", "usage")
    return words


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise Refusal(f"cannot use {text!r} as a path", "check the variable that should hold it", "usage")
    return text


def variable(name: bytes, value: bytes) -> tuple[bytes, bytes]:
    if not name or b"=" in name or b"\0" in name + value:
        raise _not_a_variable(os.fsdecode(name + b"=" + value))
    return name, value


def _variables(text: str) -> list[tuple[bytes, bytes]]:
    name, equals, value = os.fsencode(text).partition(b"=")
    if not equals:
        raise _not_a_variable(text)
    if name != name.strip() or name.startswith((b"export ", b"ALL,", b"NONE,", b"'", b'"')):
        why = f"it would set a variable named {os.fsdecode(name)!r}"
        hint = "write only NAME=value, with nothing before the name and no space after it"
        raise Refusal(f"cannot use {text!r}: {why}", hint, "usage")
    return [variable(name, value)]


def _not_a_variable(text: str) -> Refusal:
    return Refusal(f"cannot read {text!r}", "write NAME=value; your own variables are passed on anyway", "usage")


def array(text: str) -> tuple[Spans, int | None]:
    """ "0-99", "1,4,10-20:2" or "0-99%4": the first, last and step of each range, and how many may run at once."""
    tasks, percent, limit = text.partition("%")
    spans = []
    only_a_limit = percent and not tasks.strip()  # as with --file, whose lines are the tasks
    items = [] if only_a_limit else comma_list(tasks)
    for item in items:
        bounds, colon, step = item.partition(":")
        first, dash, last = bounds.partition("-")
        numbers = [word.strip() for word in (first, last if dash else first, step if colon else "1")]
        if not all(map(is_whole, numbers)):
            raise Refusal(f"cannot read {item!r} as tasks", "write 0-99, 1,4,7 or 0-99:2, and %4 for a limit", "usage")
        spans.append((int(numbers[0]), int(numbers[1]), int(numbers[2])))
    return sorted(spans), whole(limit) if percent else None


DEMAND = (
    Option("-n --gpus", "How many GPUs. Default: 1. 2-8 takes as many as are free, at least 2.", "N", _gpu_range),
    Option("--gpu-ids", "These GPUs, by nvidia-smi index or UUID.", "0,2", gpu_ids),
    Option(
        "--type", "Only models or MIG profiles that contain TEXT. Commas separate alternatives.", "TEXT", comma_list
    ),
    Option("--gpu-mem", "Only GPUs with this much memory, such as 20G.", "SIZE", parse_size),
    Option("--share", "May sit beside other sharers. With --gpu-mem, that much is set aside."),
    Option("--max-util", "Only GPUs whose use is at most this.", "PCT", _percent),
    Option("--window", "Judge use and memory by their average over this long.", "TIME", parse_time),
    Option("--cpus", "Set aside this many processors.", "N", whole),
    Option("--ram", "Set aside this much RAM.", "SIZE", parse_size),
    Option("--res", "Set aside something that the admin has named. May be repeated.", "NAME[=N]", needs, many=True),
    Option("--priority", "Higher goes first, among your own jobs. Default: 0.", "N", integer),
    Option("--preemptible", "Use idle GPUs beyond your limits, and make way when they are needed."),
    Option("--suspendable", "gpud may move its GPU state to RAM for a while, so that another job can run."),
    Option(
        "--idle",
        "Its own idle limit: when another job needs its GPU, it is suspended if it may be, else ended.",
        "TIME",
        parse_time,
    ),
    Option("--time", "End the job after this long, such as 90s, 1h30m or 2d.", "TIME", parse_time),
    Option("--signal", "Send a warning signal this long before the time limit.", "USR1@10m", _warning),
    Option("--grace", "The time from SIGTERM to SIGKILL when the job is ended.", "TIME", parse_time),
    Option("--max-wait", "Give up, with status 75, after waiting this long. 0: now or never.", "TIME", parse_time),
    Option("--name", "A name to show in `gpuctl ls`.", "TEXT", valid_text),
    Option("--notify", "Tell you when the job starts, ends, or ends badly.", "start,end,fail", _occasions),
    Option("--mail", "Tell these addresses. Default: $GPUD_MAIL, else your account.", "ADDRESS", mail_addresses),
    Option("--webhook", "Tell this address, by POST. Default: $GPUD_WEBHOOK.", "URL", webhook_url),
)
ON = Option("--on", "On this SSH host, pool of hosts or Slurm cluster.", "TARGET", target)
PLACE = (
    Option("--chdir", "Run it in this folder.", "DIR", _path),
    Option("--env", "Set a variable for it. May be repeated.", "K=V", _variables, many=True),
    ON,
    Option("--nodes", "On Slurm: run it once on each of N nodes. The demand is for each.", "N", whole),
    Option("--slurm-arg", "On Slurm: one more option. May be repeated.", "ARG", _slurm_arguments, many=True),
    Option("--dry-run", "With --on: only print the Slurm script, or the hosts that would get it."),
)
BATCH = (
    Option("-o --output", "Append its output here. Default: ~/.local/state/gpud/logs/HOST-ID.log.", "FILE", _path),
    Option("-e --error", "Send its stderr here, and not with its output.", "FILE", _path),
    Option("--overwrite", "Empty the files of -o and -e as it first starts."),
    Option("--after", "Start when these jobs have succeeded.", "ID[,ID]", job_refs, many=True),
    Option("--after-any", "Start when these jobs have ended.", "ID[,ID]", job_refs, many=True),
    Option("--begin", 'Do not start before then: 22:00, "thu 09:00" or +2h.', "WHEN", _start),
    Option("--array", "Run it once for each task number, at most 4 at a time with %4.", "0-99[%4]", array),
    Option("--file", "Run each line of FILE as a shell command. - is stdin.", "FILE", _path),
    Option("--script", "CMD is a batch script and its arguments: copy it, and obey its #GPUD and #SBATCH lines."),
    Option("--param", "Run it for each value, in place of {NAME}. Repeat it for a grid.", "NAME=A,B", _one, many=True),
    Option("--params", "Run it for each row of a CSV file, whose first row has the names.", "FILE", _path),
    Option("--max-failures", "Hold a sweep once N tasks have failed.", "N", whole),
    Option("--snapshot", "Run the code as it is now, whatever you edit meanwhile."),
    Option("--hold", "Keep it from starting until `gpuctl update ID --unhold`."),
    Option("--retries", "Run it up to N more times if it fails.", "N", whole),
    Option("--no-restart", "Do not start it again after a reboot."),
    Option("--tty", "Give it a terminal, for `gpuctl attach`. It needs tmux."),
    Option("--all-or-nothing", "Start every task now, or else none, with status 75."),
)
JSON = Option("--json", "Print JSON.")
WAIT = Option("--wait", "Return when it has ended, with its exit status.")

OPTIONS: dict[str, tuple[Option, ...]] = {
    "run": (*DEMAND, *PLACE),
    "shell": (*DEMAND, *PLACE),
    "submit": (*DEMAND, *BATCH, *PLACE, WAIT, JSON),
    "request": (*DEMAND, Option("--pid", "Hold the GPUs until this process of yours ends.", "PID", whole), ON),
    "release": (Option("--job", "Release this lease of yours, whichever script holds it.", "ID", whole), ON),
    "ls": (
        JSON,
        Option("--mine", "List only your own jobs."),
        Option("--user", "List only this user's jobs.", "NAME", valid_text),
        Option("--free", "Print only the numbers of the free GPUs."),
        Option("--all", "List the whole queue, however long."),
        Option("--watch", "Keep the screen up to date, with bars and sparklines. q quits."),
        ON,
    ),
    "show": (
        JSON,
        Option("--env", "Print only the variables that it was submitted with."),
        Option("--command", "Print only its command, ready to paste."),
        ON,
    ),
    "logs": (
        Option("-f --follow", "Go on until the job has ended."),
        Option("--tail", "Begin with the last N lines.", "N", _line_count),
        Option("--failed", "Only the tasks that failed, and are not mended."),
        ON,
    ),
    "wait": (
        Option("--timeout", "Stop waiting then, with status 75. The jobs go on.", "TIME", parse_time),
        Option("--json", "Print each job as JSON, on a line of its own."),
        ON,
    ),
    "cancel": (
        Option("--mine", "All of your jobs, or those that --queued and --name pick."),
        Option("--user", "For admins: as --mine, of this user.", "NAME", valid_text),
        Option("--queued", "Only those that have not started."),
        Option("--name", "Only those of this name; * matches all.", "TEXT", valid_text),
        Option("--dry-run", "Only list them."),
        Option("--force", "Skip the grace period. An admin's also ends a script's lease."),
        ON,
    ),
}
TAKE_COMMAND = ("run", "submit")
# The least and the most words that a verb takes beside its options. One that is not here takes none.
_ANY = 1 << 31
_OPERANDS = {"release": (0, _ANY), "show": (1, 1), "logs": (1, 1), "wait": (1, _ANY), "cancel": (0, _ANY)}


def refuse_elsewhere(what: str, on: str | None) -> None:
    if on is not None:
        raise Refusal(f"cannot use --on with {what}: it acts only on this machine", f"log in to {on} first", "usage")


def read_values(verb: str, given: Given) -> dict[str, Any]:
    return read_options(OPTIONS[verb], given)


def read_options(table: tuple[Option, ...], given: Given) -> dict[str, Any]:
    """Convert the texts that either parser found. An option that was not given is left out."""
    values: dict[str, Any] = {}
    for option in table:
        text = given.get(option.name)
        if text is None:
            continue
        try:
            if option.read is None:
                values[option.name] = bool(text)
            elif option.many:
                values[option.name] = [value for each in text for value in option.read(each)]
            else:
                values[option.name] = option.read(text)
        except Refusal as error:
            raise mistake(option, error) from None
    return values


def mistake(option: Option, error: Refusal) -> Refusal:
    return Refusal(f"{option.flags[-1]}: {error.message}", error.hint, "usage")


def read_job(verb: str, given: Given, words: list[str]) -> JobRequest:
    """The job that a command line of this process describes."""
    if given.get("begin"):
        _refuse_unquoted_begin(given["begin"], words)
    return JobRequest(list(map(os.fsencode, words)), linux.original_environment(), read_values(verb, given))


def _refuse_unquoted_begin(text: str, command: list[str]) -> None:
    """Only a clock time is surely no command: `sat` or `at` may be a program."""
    from gpuctl.client import when  # only now, because it imports dateutil

    whole_text = when.unquoted(text, command)
    if whole_text and when.has_clock(whole_text) and not when.has_clock(text):
        raise when.missing_quotes("--begin", whole_text)


def parse(arguments: list[str]) -> tuple[str, Given, list[str]] | None:
    """The verb, the options' texts and the other words. None if typer has to read these arguments."""
    if not arguments or arguments[0] not in OPTIONS:
        return None
    verb, rest = arguments[0], arguments[1:]
    given: Given = {}
    words: list[str] = []
    at = 0
    while at < len(rest) and rest[at] != "--":
        if not rest[at].startswith("-"):
            if verb in TAKE_COMMAND:
                break
            words.append(rest[at])
            at += 1
            continue
        flag, text = _split_option(rest[at])
        at += 1
        option = _find_option(verb, flag)
        if option is None:
            return None
        if option.name == "script" and text:  # it is a flag, so that options end at the file, but reads as a value
            return verb, given | {"script": True}, [text, *rest[at:]]
        if option.read is None:
            if text is not None:
                return None
            given[option.name] = True
            continue
        if text is None:
            if at == len(rest):
                return None
            text = rest[at]
            at += 1
        if option.many:
            given.setdefault(option.name, []).append(text)
        else:
            given[option.name] = text

    if rest[at : at + 1] == ["--"]:
        at += 1
    words += rest[at:]
    least, most = _OPERANDS.get(verb, (0, 0))
    if verb in TAKE_COMMAND or least <= len(words) <= most:
        return verb, given, words
    return None


def _split_option(word: str) -> tuple[str, str | None]:
    """The flag, and the value that is joined to it, as in --gpus=2 or -n2."""
    if word.startswith("--"):
        flag, equals, text = word.partition("=")
        return flag, text if equals else None
    return word[:2], word[2:] or None


def _find_option(verb: str, flag: str) -> Option | None:
    for option in OPTIONS[verb]:
        if flag in option.flags:
            return option
    return None
