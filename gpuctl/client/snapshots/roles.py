"""Tells what a command does with its words: which it runs, reads or writes as files.

A Python's arguments have no role. They stay as typed, and in_job/files.py sees what is done with each.
"""

from __future__ import annotations

import re

from gpuctl.client.commands import commandline, launchers
from gpuctl.client.snapshots import kinds

# The first four are also the verbs of in_job/locate.sh. An edit is a write that keeps some of what the file had.
RUN, READ, WRITE, EDIT, SHELL_TEXT = b"run", b"read", b"write", b"edit", b"text"
START_OTHERS = (b"xargs", b"find", b"parallel")
# Programs that read each operand, with their options that take a value.
FILTERS = {
    b"cat": b"",
    b"comm": b"",
    b"cut": b"-b -c -d -f --bytes --characters --delimiter --fields --output-delimiter",
    b"join": b"-1 -2 -a -e -j -o -t -v",
    b"nl": b"-b -d -f -h -i -l -n -s -v -w",
    b"paste": b"-d --delimiters",
    b"shuf": b"-i -n -o --head-count --output --random-source",
    b"sort": b"-k -o -S -t -T --key --output --field-separator",
    b"tac": b"-s --separator",
    b"uniq": b"-f -s -w",
    b"wc": b"",
}
OTHER_INTERPRETERS = b"Rscript julia node perl ruby lua php octave fish csh tcsh".split()
_READ_THEIR_LAST_WORD = b"awk grep head jq sed tail yq".split()
_SETTINGS_OPTION = re.compile(rb"-c|--?(?:cfg|conf|config|params|settings)(?:[-_](?:file|path))?")


def starts_python(argv: list[bytes]) -> bool:
    name = commandline.program(argv)
    is_variable = name.startswith(b"$") and b"PY" in name.upper()
    return commandline.is_python(name) or name.endswith(b".py") or is_variable or bool(launchers.launcher(argv))


def is_script_of_uv(chain: list[list[bytes]]) -> bool:
    """As in `uv run train.py`. Given the copy, uv would take the snapshot for the project, and install there."""
    return len(chain) > 1 and commandline.program(chain[-2]) == b"uv" and chain[-1][0].endswith(b".py")


def of(argv: list[bytes]) -> dict[int, bytes]:
    """The role of each word that has one, by its index."""
    chain = commandline.chain(argv)
    found = {}
    for inner in chain[:-1] if is_script_of_uv(chain) else chain:
        if b"/" in inner[0]:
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


def operands(argv: list[bytes], with_value: bytes = b"") -> list[int]:
    """The indexes of the words that are neither options nor their values. Options may come anywhere."""
    found, is_value = [], False
    for at, word in enumerate(argv[1:], 1):
        if is_value:
            is_value = False
        elif word.startswith(b"-") and word != b"-":
            is_value = not commandline.split_options([word, b"value"], with_value)[1]
        else:
            found.append(at)
    return found


def _of_file_tool(argv: list[bytes]) -> dict[int, bytes]:
    name = commandline.program(argv)
    files = operands(argv, FILTERS.get(name, b""))
    letters = b"".join(word for word in argv if word.startswith(b"-") and not word.startswith(b"--"))
    if not files:
        return {}
    if name in (b"sed", b"yq") and (b"i" in letters or any(word.startswith(b"--in") for word in argv)):
        return dict.fromkeys(files, EDIT)
    if name == b"tee" and (b"a" in letters or b"--append" in argv):
        return dict.fromkeys(files, EDIT)
    if name in (b"tee", b"rm"):
        return dict.fromkeys(files, WRITE)
    if name == b"mv":
        return dict.fromkeys(files[:-1], EDIT) | {files[-1]: WRITE}
    if name == b"cp" and set(letters) <= set(b"-afprRv") and not any(word.startswith(b"--") for word in argv):
        # A folder is copied live, and files that go with it must be of the same time.
        may_copy_folder = not set(letters).isdisjoint(b"arR") and not all(_is_file(argv[at]) for at in files[:-1])
        return dict.fromkeys([] if may_copy_folder else files[:-1], READ) | {files[-1]: WRITE}
    if name in FILTERS:
        return _of_filter(argv, files, letters)
    if name in _READ_THEIR_LAST_WORD and (len(files) > 1 or name in (b"head", b"tail")):
        return {files[-1]: READ}
    return {}


def _is_file(word: bytes) -> bool:
    """As far as its name tells."""
    return word.endswith((*kinds.CODE_SUFFIXES, b".json", b".txt")) or kinds.is_settings(word)


def _of_filter(argv: list[bytes], files: list[int], letters: bytes) -> dict[int, bytes]:
    name, found = commandline.program(argv), dict.fromkeys(files, READ)
    if name == b"shuf" and (b"e" in letters or b"--echo" in argv):
        return {}  # its operands are the lines themselves
    if name == b"uniq":
        return found | dict.fromkeys(files[1:], WRITE)
    if name in (b"sort", b"shuf"):
        for at, word in enumerate(argv):
            if word.startswith(b"--output=") or re.fullmatch(rb"-[a-z]*o|--output", argv[at - 1]):
                # A file that is sorted onto itself must keep the lines that were added since the submit.
                same = [other for other in files if argv[other] == word[option_length(word) :]]
                found |= dict.fromkeys([at, *same], EDIT if same else WRITE)
    return found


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
