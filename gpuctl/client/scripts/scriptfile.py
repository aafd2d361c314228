"""Reads a batch script, and finds its directives: the #SBATCH and #GPUD lines that come before its first command."""

import codecs
import os
import re
from dataclasses import dataclass, field

from gpuctl.client.batch import taskfile
from gpuctl.client.notes import Note
from gpuctl.protocol.units import MIB, format_size, shorten
from gpuctl.protocol.wire import Refusal

MAX_SCRIPT = 2 * MIB
SBATCH, GPUD = "#SBATCH", "#GPUD"
_DIRECTIVE = re.compile(r"(#SBATCH|#GPUD)(?![A-Za-z0-9_])(.*)")
_LOOK_ALIKE = re.compile(r"\W*(S?BATCH|SBACTH|SBTACH|SBACH|SLURM|GPUD|GPUCTL):?\s*[-\u2010-\u2015]+\w", re.IGNORECASE)
_OF_OTHER_SCHEDULERS = re.compile(r"#(PBS|BSUB|\$)\s+-\w")
_QUOTED = r"""\\.|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
# To sbatch, any # outside quotes begins a comment. In a #GPUD line, as in a shell, only one that begins a word does.
_WORDS = {
    SBATCH: re.compile(rf"""(?:{_QUOTED}|[^ \t"'\\#])+"""),
    GPUD: re.compile(rf"""(?!#)(?:{_QUOTED}|[^ \t"'\\])+"""),
}


@dataclass(frozen=True)
class Word:
    text: str
    line: int


@dataclass
class ScriptFile:
    name: str  # as it was typed
    text: bytes
    sbatch: list[Word] = field(default_factory=list)
    gpud: list[list[Word]] = field(default_factory=list)  # line by line
    commands: list[tuple[int, str]] = field(default_factory=list)  # the lines that are no comment, by number
    _remarks: list[tuple[int, Note]] = field(default_factory=list)

    def remark(self, line: int, text: str, hint: str = "") -> None:
        self._remarks.append((line, Note(f"{self.name}, line {line}: {text}", hint)))

    def ignore(self, line: int, what: str, why: str) -> None:
        self.remark(line, f"ignoring {shorten(what, 60)}: {why}")

    def notes(self) -> list[Note]:
        return [note for _, note in sorted(self._remarks, key=lambda remark: remark[0])]

    def mistake(self, line: int, what: str, hint: str) -> Refusal:
        return Refusal(f"cannot submit {self.name}, line {line}: {what}", hint, "usage")


def read(name: str) -> ScriptFile:
    """The file of that name, or stdin for "-"."""
    return parse("stdin" if name == "-" else name, taskfile.read(name))


def parse(name: str, data: bytes) -> ScriptFile:
    script = ScriptFile(name, _as_unix_text(name, data))
    for number, line in enumerate(os.fsdecode(script.text).split("\n"), start=1):
        if directive := _DIRECTIVE.fullmatch(line):
            _take_directive(script, number, directive[1], directive[2])
            continue
        bare = line.strip()
        if _LOOK_ALIKE.match(bare) and "#" in bare.split()[0]:
            script.ignore(number, repr(bare), "a directive begins its line with exactly #SBATCH or #GPUD")
        elif _OF_OTHER_SCHEDULERS.match(bare):
            script.ignore(number, repr(bare), "it is for another scheduler")
        elif bare and not bare.startswith("#"):
            script.commands.append((number, bare))
    if not script.commands:
        raise Refusal(f"cannot submit {name}: it holds no command", "check that the file was saved", "usage")
    return script


def _as_unix_text(name: str, data: bytes) -> bytes:
    """The job runs a copy, which can do without the byte order mark and the line ends of other systems."""
    if b"\0" in data:
        hint = "--script takes a text file; leave it out to submit a program"
        raise Refusal(f"cannot submit {name}: it is not text", hint, "usage")
    if len(data) > MAX_SCRIPT:
        why = f"it is larger than {format_size(MAX_SCRIPT)}"
        raise Refusal(f"cannot submit {name}: {why}", "keep its data in a file of their own", "usage")
    text = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if b"\n" not in text:
        return text.replace(b"\r", b"\n")
    return re.sub(rb"\r+(\n|\Z)", b"\n", text)


def _take_directive(script: ScriptFile, number: int, mark: str, rest: str) -> None:
    if script.commands:
        why = f"it comes after the first command, on line {script.commands[0][0]}"
        script.ignore(number, repr(mark + rest), why)
        return
    words = [Word(text, number) for text in _split(script, number, mark, rest)]
    if mark == SBATCH:
        script.sbatch += words
    elif words:
        script.gpud.append(words)


def _split(script: ScriptFile, number: int, mark: str, rest: str) -> list[str]:
    """The words of a directive, without their quotes, up to its comment."""
    words = []
    while (rest := rest.lstrip(" \t")) not in ("", "\\") and not rest.startswith("#"):
        word = _WORDS[mark].match(rest)
        if word is None:
            raise script.mistake(number, "a quote is not closed", "close it, or put a # before a comment")
        if stray := taskfile.name_of_stray(word[0]):
            hint = "type that part again, or put it in plain quotes if you mean it"
            raise script.mistake(number, f"it has {stray}", hint)
        words.append(re.sub(_QUOTED, _unquoted, word[0]))
        rest = rest[word.end() :]
    return words


def _unquoted(found: re.Match[str]) -> str:
    inside = found[0] if found[0].startswith("\\") else found[0][1:-1]
    return re.sub(r"\\(.)", r"\1", inside)


def remark_on_typing(script: ScriptFile) -> None:
    """For a shell's script. Nothing is refused, since such a line may be part of a here-document."""
    lines = os.fsdecode(script.text).split("\n")
    typed = [(number, lines[number - 1]) for number, _ in script.commands]
    for number, line in typed:
        if stray := taskfile.name_of_stray(line):
            script.remark(number, f"it has {stray}, which a shell takes for part of a word", "type that part again")
            break
    for number, line in typed:
        if re.search(r" \\[ \t]+$", line):
            script.remark(number, "a space follows its backslash, so the line is not continued", "remove the space")
