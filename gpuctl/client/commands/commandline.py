"""Reads a command far enough to tell which programs it starts. Nothing here changes how it runs."""

from __future__ import annotations

import os

POSIX_SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"mksh", b"ash")
STDIN_NAMES = (b"-", b"/dev/stdin", b"/dev/fd/0", b"/proc/self/fd/0")
MAX_SHELL_TEXT = 4096  # of `sh -c TEXT`, only this much is read

_CONDA_OPTIONS = b"-n --name -p --prefix --cwd"
_SRUN_OPTIONS = (
    b"-n --ntasks -N --nodes -c --cpus-per-task -G --gpus --gres --gpus-per-task --gpus-per-node --ntasks-per-node "
    b"--mem --mem-per-cpu -o --output -e --error -i --input -t --time -J --job-name -p --partition -A --account "
    b"-D --chdir -w --nodelist --export --mpi --cpu-bind --gpu-bind"
)
# Programs that run the rest of their arguments: the options that take a value, and the operands before the command.
_WRAPPERS = {
    b"chrt": (b"", 1),
    b"conda run": (_CONDA_OPTIONS, 0),
    b"doas": (b"-u -C", 0),
    b"env": (b"-u --unset -C --chdir -S --split-string", 0),
    b"exec": (b"-a", 0),
    b"flock": (b"-w --timeout -E", 1),
    b"ionice": (b"-c --class -n --classdata", 0),
    b"mamba run": (_CONDA_OPTIONS, 0),
    b"micromamba run": (_CONDA_OPTIONS, 0),
    b"nice": (b"-n --adjustment", 0),
    b"nohup": (b"", 0),
    b"numactl": (b"-N -m -C -i -p", 0),
    b"pixi run": (b"-e --environment --manifest-path", 0),
    b"poetry run": (b"", 0),
    b"runuser": (b"-u --user -g --group -G -c --command -s --shell", 0),
    b"setsid": (b"", 0),
    b"srun": (_SRUN_OPTIONS, 0),
    b"stdbuf": (b"-i -o -e", 0),
    b"sudo": (b"-u --user -g --group -C -D --chdir -h --host -p --prompt -R -r -t -T -U", 0),
    b"taskset": (b"", 1),
    b"time": (b"-f --format -o --output", 0),
    b"timeout": (b"-s --signal -k --kill-after", 1),
    b"uv run": (b"--with --with-requirements -p --python --project --directory --extra --group --env-file", 0),
    b"xvfb-run": (b"-n -s -e -f -w", 0),
}
_SHELL_KEYWORDS = (b"if", b"then", b"else", b"do", b"!", b"{")
_OTHER_INTERPRETERS = b"perl ruby node julia lua php R Rscript ipython fish csh tcsh".split()


def program(argv: list[bytes]) -> bytes:
    return os.path.basename(argv[0])


def is_python(name: bytes) -> bool:
    return name.rstrip(b"0123456789.") in (b"python", b"pypy")


def split_options(words: list[bytes], with_value: bytes) -> tuple[list[bytes], list[bytes]]:
    """The leading options, one letter each and without their values, and the words that follow them."""
    takes_value, options, at = with_value.split(), [], 0
    while at < len(words) and words[at].startswith(b"-") and words[at] != b"-":
        word = words[at]
        at += 1
        if word == b"--":
            break
        if word.startswith(b"--"):
            options.append(word.partition(b"=")[0])
            if word in takes_value:
                at += 1
            continue
        for position in range(1, len(word)):
            options.append(b"-" + word[position : position + 1])
            if options[-1] in takes_value:
                if position == len(word) - 1:
                    at += 1  # otherwise the rest of the word is the value
                break
    return options, words[at:]


def wrapper_options(argv: list[bytes]) -> list[bytes]:
    return split_options(argv[1:], _WRAPPERS[program(argv)][0])[0]


def _wrapped(argv: list[bytes]) -> list[bytes]:
    """The command that a wrapper such as `nice` runs. Empty for any other program."""
    name, rest = program(argv), argv[1:]
    if rest[:1] == [b"run"] and name not in _WRAPPERS:
        name, rest = name + b" run", rest[1:]
    if name not in _WRAPPERS:
        return []
    if name == b"env" and rest[:1] == [b"-"]:
        rest = rest[1:]  # it means -i
    with_value, operands = _WRAPPERS[name]
    return _without_assignments(split_options(rest, with_value)[1][operands:])


def _without_assignments(words: list[bytes]) -> list[bytes]:
    for at, word in enumerate(words):
        if b"=" not in word and word not in _SHELL_KEYWORDS:
            return words[at:]
    return []


def chain(argv: list[bytes]) -> list[list[bytes]]:
    """The command, then what it wraps, and so on: `nice env A=1 python x` gives three, and the last is `python x`."""
    found = []
    while argv:
        found.append(argv)
        argv = _wrapped(argv)
    return found


def commands(argv: list[bytes]) -> list[list[bytes]]:
    """As `chain`, and also the commands in the text of a `sh -c`."""
    found = chain(argv)
    if found and program(found[-1]) in POSIX_SHELLS:
        options, operands = shell_options(found[-1])
        if b"-c" in options and operands:
            for words in _split_text(operands[0][:MAX_SHELL_TEXT]):
                found += commands(_without_assignments(words))
    return found


def _split_text(text: bytes) -> list[list[bytes]]:
    """The words of each simple command. It knows quotes and comments, and no more of the shell's grammar."""
    found: list[list[bytes]] = [[]]
    word, closer = bytearray(), b""
    for number in text + b"\n":
        character = bytes((number,))
        if closer == b"\n" and character != b"\n":
            continue  # in a comment
        if closer in (b"'", b'"'):
            if character == closer:
                closer = b""
            else:
                word += character
        elif character in b"'\"":
            closer = character
        elif character == b"#" and not word:
            closer = b"\n"
        elif character in b" \t\n;&|()":
            if word:
                found[-1].append(bytes(word))
            word, closer = bytearray(), b""
            if character not in b" \t":
                found.append([])
        else:
            word += character
    return found


def shell_options(argv: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    return split_options(argv[1:], b"-o -O --rcfile --init-file")


def python_options(argv: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Python's own options end at -c or -m. What follows is the program's."""
    options, operands = split_options(argv[1:], b"-c -m -W -X --check-hash-based-pycs")
    for at, option in enumerate(options):
        if option in (b"-c", b"-m"):
            return options[: at + 1], operands
    return options, operands


def ignores_python_variables(argv: list[bytes]) -> bool:
    """Whether it is a Python that buffers its output whatever PYTHONUNBUFFERED says."""
    if not is_python(program(argv)):
        return False
    options = python_options(argv)[0]
    return (b"-I" in options or b"-E" in options) and b"-u" not in options


def reads_program_from_stdin(argv: list[bytes]) -> bool:
    """Whether it is an interpreter that has been given no program, as `bash` and `python -` are."""
    if not argv:
        return False
    *wrappers, inner = chain(argv)
    name = program(inner)
    if name in POSIX_SHELLS:
        options, operands = shell_options(inner)
        if operands[:1] == [b"-"]:
            operands = operands[1:]  # to a shell it means --
        if b"-s" in options:
            operands = []
        has_work = {b"-c", b"--version", b"--help"}.intersection(options)
    elif is_python(name):
        options, operands = python_options(inner)
        has_work = {b"-c", b"-m", b"-V", b"-h", b"--version"}.intersection(options)
        has_work.update(option for option in options if option.startswith(b"--help"))
    elif inner[0] in _OTHER_INTERPRETERS:
        has_work, operands = set(), inner[1:]
    else:
        return inner[0] == b"-" and any(program(outer) == b"uv" for outer in wrappers)
    return not has_work and (not operands or operands[0] in STDIN_NAMES)
