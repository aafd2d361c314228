"""Tells what a command does with its words: which it runs, reads or writes as files.

A Python's arguments have no role. They stay as typed, and in_job/files.py sees what is done with each.
"""

from __future__ import annotations

import re

from gpuctl.client.commands import commandline, launchers
from gpuctl.client.snapshots import kinds

# The first three are also the verbs of in_job/locate.sh.
RUN, READ, WRITE, SHELL_TEXT = b"run", b"read", b"write", b"text"
OTHER_INTERPRETERS = b"Rscript julia node perl ruby lua php octave fish csh tcsh".split()
_READ_THEIR_LAST_WORD = b"awk grep head jq sed tail yq".split()
_SETTINGS_OPTION = re.compile(rb"-c|--?(?:cfg|conf|config|params|settings)(?:[-_](?:file|path))?")


def starts_python(argv: list[bytes]) -> bool:
    name = commandline.program(argv)
    is_variable = name.startswith(b"$") and b"PY" in name.upper()
    return commandline.is_python(name) or name.endswith(b".py") or is_variable or bool(launchers.launcher(argv))


def of(argv: list[bytes]) -> dict[int, bytes]:
    """The role of each word that has one, by its index."""
    chain = commandline.chain(argv)
    found = {}
    for inner in chain:
        if b"/" in inner[0] or (inner is not argv and inner[0].endswith(b".py")):  # as in `uv run train.py`
            found[len(argv) - len(inner)] = RUN
    if chain:
        first = len(argv) - len(chain[-1])
        found |= {first + at: role for at, role in _of_arguments(chain[-1]).items()}
    return found


def _of_arguments(argv: list[bytes]) -> dict[int, bytes]:
    name = commandline.program(argv)
    if name in commandline.POSIX_SHELLS:
        options, operands = commandline.shell_options(argv)
        if not operands or b"-s" in options:
            return {}
        return {len(argv) - len(operands): SHELL_TEXT if b"-c" in options else RUN}
    if argv[0] in (b"source", b"."):
        return {1: RUN} if argv[1:] else {}
    if starts_python(argv) or name.endswith(kinds.SHELL_SUFFIXES):
        return {}
    found = _of_file_tool(argv) or _settings(argv)
    if name in OTHER_INTERPRETERS:
        scripts = [at for at, word in enumerate(argv) if at and word.endswith(kinds.CODE_SUFFIXES)]
        found |= dict.fromkeys(scripts[:1], RUN)
    return found


def _of_file_tool(argv: list[bytes]) -> dict[int, bytes]:
    name = commandline.program(argv)
    operands = [at for at, word in enumerate(argv) if at and not word.startswith(b"-")]
    letters = b"".join(word for word in argv if word.startswith(b"-") and not word.startswith(b"--"))
    if not operands:
        return {}
    if name in (b"sed", b"yq") and (b"i" in letters or any(word.startswith(b"--in") for word in argv)):
        return dict.fromkeys(operands, WRITE)
    if name in (b"tee", b"mv", b"rm"):
        return dict.fromkeys(operands, WRITE)
    if name == b"cp" and set(letters) <= set(b"-afprRv") and not any(word.startswith(b"--") for word in argv):
        return dict.fromkeys(operands[:-1], READ) | {operands[-1]: WRITE}
    if name == b"cat":
        return dict.fromkeys(operands, READ)
    if name in _READ_THEIR_LAST_WORD and (len(operands) > 1 or name in (b"head", b"tail")):
        return {operands[-1]: READ}
    return {}


def _settings(argv: list[bytes]) -> dict[int, bytes]:
    """Only an option such as --config shows that a file is read. Any other argument may name an output."""
    found = {}
    for at, word in enumerate(argv):
        option, equals, _ = word.partition(b"=")
        if _SETTINGS_OPTION.fullmatch(option):
            if equals:
                found[at] = READ
            elif at + 1 < len(argv):
                found[at + 1] = READ
    return found


def option_length(word: bytes) -> int:
    """Of the --config= before a path, if the word has one."""
    return word.index(b"=") + 1 if word.startswith(b"-") and b"=" in word else 0
