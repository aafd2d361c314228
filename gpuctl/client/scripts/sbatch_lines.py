"""The options of a script's #SBATCH lines. Each is taken by the code that obeys it, and those left over are named."""

from collections.abc import Callable
from typing import TypeVar

from gpuctl.client.scripts import slurm_options
from gpuctl.client.scripts.scriptfile import ScriptFile
from gpuctl.client.scripts.slurm_options import BadOption, Given
from gpuctl.protocol.units import shorten
from gpuctl.protocol.wire import Refusal

Value = TypeVar("Value")

_SEPARATORS = ("hetjob", "packjob", ":")
_NO_JOB = "with it, sbatch would not run the script", "leave it out"
_OTHER_USER = "a job runs as the user who submits it", "leave it out"
_NO_CONTAINER = "gpud starts no container", "start it in the script, as with `apptainer exec`"
# With these left out, the job would do something else than it does on Slurm.
_REFUSED = {
    "wrap": _NO_JOB,
    "test-only": _NO_JOB,
    "help": _NO_JOB,
    "usage": _NO_JOB,
    "version": _NO_JOB,
    "uid": _OTHER_USER,
    "gid": _OTHER_USER,
    "container": _NO_CONTAINER,
    "container-id": _NO_CONTAINER,
    "export-file": ("gpud reads no such file", "set the variables in the script, or with --env"),
    "bb": ("gpud stages no data", "copy the data in the script"),
    "bbf": ("gpud stages no data", "copy the data in the script"),
}
_WHY_IGNORED = {
    "partition": "gpud has no partitions",
    "account": "gpud has no accounts",
    "qos": "gpud has no QOS",
    "constraint": "to choose a GPU's model, add a line such as #GPUD --type a100",
    "nodelist": "to choose a host, use --on",
    "exclude": "to choose a host, use --on",
    "clusters": "to choose a host, use --on",
    "exclusive": "the job gets what its other lines ask for, and not the whole machine",
    "reservation": "your jobs use your bookings without being told to",
    "licenses": "to set one aside, add a line such as #GPUD --res NAME",
    "deadline": "to give up waiting, add a line such as #GPUD --max-wait 2h",
    "priority": "use --nice, or a line such as #GPUD --priority 1",
    "get-user-env": "the job has the variables that you submit it with",
    "parsable": "gpuctl prints only the id anyway",
}


class SbatchLines:
    def __init__(self, script: ScriptFile) -> None:
        self._script = script
        self._given: dict[str, Given] = {}
        for option in self._parse():
            if earlier := self._given.get(option.name):
                script.ignore(self._line(earlier), str(earlier), f"line {self._line(option)} gives it again")
            self._given[option.name] = option
        self._left = set(self._given)
        for name, (why, hint) in _REFUSED.items():
            if name in self:
                raise self.mistake(name, why, hint)

    def _parse(self) -> list[Given]:
        words = self._script.sbatch
        try:
            options, end = slurm_options.SBATCH.parse([word.text for word in words])
        except BadOption as error:
            raise self._script.mistake(words[error.at].line, error.message, error.hint) from None
        if end == len(words):
            return options
        stray = words[end]
        if stray.text.lower() in _SEPARATORS:
            hint = "submit each part as a job of its own"
            raise self._script.mistake(stray.line, "gpud cannot run a heterogeneous job", hint)
        hint = "write --option=value with no spaces, and put a # before a comment"
        raise self._script.mistake(stray.line, f"{shorten(stray.text, 60)!r} is not an option", hint)

    def _line(self, option: Given) -> int:
        return self._script.sbatch[option.at].line

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def peek(self, name: str) -> str:
        """An option's text, or nothing. It does not count as taken."""
        return self._given[name].value if name in self else ""

    def latest(self, *names: str) -> str | None:
        """Which of these options comes last."""
        return max((name for name in names if name in self), key=lambda name: self._given[name].at, default=None)

    def take(self, name: str, read: Callable[[str], Value]) -> Value | None:
        self.drop(name)
        if name not in self:
            return None
        try:
            return read(self._given[name].value)
        except Refusal as refusal:
            raise self.mistake(name, refusal.message, refusal.hint) from None

    def drop(self, *names: str) -> None:
        """These need no word: they are obeyed, or gpuctl's own options have taken their place."""
        self._left.difference_update(names)

    def ignore(self, name: str, why: str, part: str = "") -> None:
        self.drop(name)
        option = self._given[name]
        self._script.ignore(self._line(option), f"{part} in {option}" if part else str(option), why)

    def remark(self, name: str, text: str) -> None:
        self._script.remark(self._line(self._given[name]), text)

    def mistake(self, name: str, why: str, hint: str) -> Refusal:
        option = self._given[name]
        return self._script.mistake(self._line(option), f"{shorten(str(option), 60)}: {why}", hint)

    def ignore_the_rest(self) -> None:
        for name in sorted(self._left):
            self.ignore(name, _WHY_IGNORED.get(name, "gpud has nothing like it"))
