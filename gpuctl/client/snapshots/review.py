"""Finds what a snapshot cannot freeze. The command itself is refused for it, and a line of a script gets a warning."""

from __future__ import annotations

import os

from gpuctl.client import programs
from gpuctl.client.commands import commandline, launchers
from gpuctl.client.notes import Note, warning
from gpuctl.client.snapshots import command, kinds, roles, shell_text, shell_words, store
from gpuctl.client.snapshots.copiers import Copiers
from gpuctl.client.snapshots.listing import IGNORE_FILE, Tree, shown, some_of
from gpuctl.protocol.wire import Refusal

_START_ELSEWHERE = b"sudo doas su runuser ssh docker podman sbatch systemd-run".split()
_CONTAINERS = (b"apptainer", b"singularity", b"enroot")
_BUILD_TOOLS = b"make just cargo go npm bazel cmake ninja mvn".split()
_PROJECT_TOOLS = {
    b"uv": "installs packages from the live pyproject.toml and source",
    b"pixi": "installs packages from its live manifest",
    b"poetry": "reads the live pyproject.toml",
}
_ONLY_NAME_FILES = b"echo printf test [ [[ for chmod ls dirname basename realpath readlink git gpuctl".split()
_RUN_IT_YOURSELF = "submit the command that it runs, or leave out --snapshot"


class Review:
    def __init__(self, tree: Tree, folder: bytes, environment: dict[bytes, bytes]) -> None:
        self._tree, self._folder, self._environment = tree, folder, environment
        self._scripts: dict[bytes, list[bytes]] = {}  # by the last part of their paths
        for name, found in tree.files.items():
            if kinds.may_be_shell_script(name, found.st_mode):
                self._scripts.setdefault(os.path.basename(name), []).append(name)
        self._copiers = Copiers(tree, folder)
        self._warnings: dict[str, Note] = {}
        self.named: dict[bytes, None] = {}  # the frozen files that the command names, in their order
        self.pythons: dict[bytes, None] = {}  # the programs that may be a Python, or have one in their #! line

    @property
    def warnings(self) -> list[Note]:
        return list(self._warnings.values())

    def _warn(self, text: str, hint: str = "") -> None:
        self._warnings.setdefault(text, warning(text, hint))

    def _name_of(self, word: bytes) -> bytes | None:
        return self._tree.name_of(os.path.join(self._folder, word))

    def _locate(self, program: bytes) -> bytes | None:
        try:
            return programs.locate(program, self._environment, self._folder)
        except Refusal:
            return None

    def of_command(self, argv: list[bytes]) -> None:
        if obstacle := self._obstacle(argv) or self._unfrozen_script(argv):
            raise Refusal(f"cannot use --snapshot: {obstacle[0]}", obstacle[1])
        self._of_any_command(argv)

    def of_arguments(self, words: list[bytes]) -> None:
        for word in words:
            path = word.rpartition(b"=")[2].removeprefix(b"@")
            name = self._name_of(path) if path and b"\0" not in path else None
            if name in self._tree.files:
                self.named[name] = None
            elif kinds.is_settings(path) and os.path.isfile(os.path.join(self._folder, path)):
                why = "it is outside" if name is None else "it is ignored in"
                self._warn(f"{shown(path)} is not frozen, since {why} {shown(self._tree.root)}")

    def of_text(self, text: bytes, where: str) -> None:
        """`where` names the text in warnings."""
        try:
            commands = shell_words.parse(text).commands
        except shell_words.Unreadable:
            self._warn(f"cannot follow the quotes of {where}, so the scripts that it starts may run live")
            return
        for words in commands:
            argv = [word.bare for word in shell_text.command_of(words)]
            if not argv:
                continue
            # An earlier line may have changed the folder, so only a file that is here now is surely the one meant.
            if obstacle := self._obstacle(argv) or self._unfrozen_script(argv, only_existing=True):
                self._warn(f"in {where}, {obstacle[0]}", obstacle[1])
            self._of_any_command(argv)

    def _of_any_command(self, argv: list[bytes]) -> None:
        chain, found = commandline.chain(argv), roles.of(argv)
        inner = chain[-1]
        self.of_arguments([word for at, word in enumerate(argv) if at or b"/" in word])
        for each in chain:
            self._of_tool(each)
        if path := self._locate(inner[0]):
            self.pythons[path] = None
            if self._name_of(path) in self._tree.files:
                self._of_script(os.path.basename(path))
        for at, role in found.items():
            if role == roles.SHELL_TEXT:
                self.of_text(argv[at], "the shell's text")
            elif role == roles.RUN:
                self._of_script(os.path.basename(argv[at]))
        if targets := self._copiers.frozen_targets(inner):
            text = f"{shown(inner[0])} copies onto {some_of(targets)}, but the job still reads the frozen files there"
            self._warn(text, "name what the job makes in .gitignore or .gpudignore")
        if sources := self._copiers.live_sources(inner):
            self._warn_of_live_copy(inner, sources)
        elif path and not self._sees_the_snapshot(inner, path):
            self._of_foreign_arguments(argv, len(argv) - len(inner), found)

    def _warn_of_live_copy(self, argv: list[bytes], sources: list[bytes]) -> None:
        for word in sources:
            self.named.pop(self._name_of(word) or b"", None)
        text = f"`{shown(b' '.join(argv))}` copies files as they are when the job runs, so that copy is not frozen"
        self._warn(text, 'run your code in its own folder, or copy it from "$GPUD_SNAPSHOT"/files')

    def _of_script(self, last_part: bytes) -> None:
        for name in self._scripts.pop(last_part, ()):
            text = store.read(self._tree.root + b"/" + name)
            if kinds.is_shell_script(name, self._tree.files[name].st_mode, text):
                self.of_text(text, shown(name))
                continue
            words = kinds.interpreter_words(text)
            if words and not commandline.is_python(commandline.program(words)) and not name.endswith(b".py"):
                self._warn_of_other_language(commandline.program(words))

    def _warn_of_other_language(self, name: bytes) -> None:
        text = f"{shown(name)} is given the copy of its script, but what that loads by a relative path is not frozen"
        self._warn(text, "what it writes beside its own script lands in $GPUD_SNAPSHOT/files")

    def _of_tool(self, argv: list[bytes]) -> None:
        name = commandline.program(argv)
        if name in _BUILD_TOOLS:
            text = f"{shown(name)} reads its files as they are when the job runs"
            self._warn(f"{text}; only the Python and bash scripts that it starts are frozen")
        elif name in _CONTAINERS:
            self._warn(f"the code in {shown(name)} is frozen only if it gets your home folder and your PYTHONPATH")
        elif name in roles.OTHER_INTERPRETERS and roles.RUN in roles.of(argv).values():
            self._warn_of_other_language(name)
        elif name in _PROJECT_TOOLS and argv[1:2] == [b"run"] and not {b"--no-sync", b"--no-project"} & set(argv):
            hint = "add --no-sync to keep the packages that are installed" if name == b"uv" else ""
            self._warn(f"`{shown(name)} run` {_PROJECT_TOOLS[name]} when the job starts", hint)

    def _sees_the_snapshot(self, argv: list[bytes], path: bytes) -> bool:
        """Whether the program is a Python or a shell, or a script of one."""
        name = commandline.program(kinds.interpreter_words(programs.head(path)) or argv)
        return roles.starts_python(argv) or commandline.is_python(name) or name in commandline.POSIX_SHELLS

    def _of_foreign_arguments(self, argv: list[bytes], first: int, found: dict[int, bytes]) -> None:
        name = os.path.basename(argv[first])
        if name in _ONLY_NAME_FILES or any(commandline.is_python(os.path.basename(word)) for word in argv):
            return
        for at in range(first + 1, len(argv)):
            path = argv[at].rpartition(b"=")[2]
            is_input = kinds.is_settings(path) or path.endswith(kinds.SHELL_SUFFIXES)
            if at not in found and is_input and (file := self._name_of(path)) in self._tree.files:
                self.named.pop(file, None)
                hint = f'if it only reads the file, give it "$GPUD_SNAPSHOT"/files/{shown(file)} in a sh -c'
                self._warn(f"{shown(name)} is given the live {shown(path)}, since that may be an output", hint)

    def _obstacle(self, argv: list[bytes]) -> tuple[str, str] | None:
        """Why the command would not see the snapshot, and what to do."""
        chain = commandline.chain(argv)
        for inner in chain:
            name = commandline.program(inner)
            if name in _START_ELSEWHERE:
                return f"what {shown(name)} starts does not get the job's variables, so it runs live", _RUN_IT_YOURSELF
            if name == b"env" and _drops_python_path(inner):
                return "`env` removes PYTHONPATH, so Python runs the live code", "keep that variable"
        python, whose = chain[-1], ""
        if path := self._locate(python[0]):
            first_line = kinds.interpreter_words(programs.head(path))
            if first_line and commandline.is_python(commandline.program(first_line)):
                python, whose = first_line, f" in the #! line of {shown(path)}"
        if not commandline.is_python(commandline.program(python)):
            return None
        if commandline.program(python).startswith(b"python2"):
            return f"python2{whose} runs the live code", "use Python 3.7 or later"
        for option in commandline.python_options(python)[0]:
            if option in (b"-I", b"-E", b"-S"):
                return f"`python {option.decode()}`{whose} runs the live code", f"leave out {option.decode()}"
        return None

    def _unfrozen_script(self, argv: list[bytes], only_existing: bool = False) -> tuple[str, str] | None:
        """Why the code that the command names is not in the snapshot, and what to do."""
        if command.changes_folder(argv):
            return None
        for word in _scripts_of(argv):
            path = os.path.join(self._folder, word)
            name = self._tree.name_of(path)
            if b"{" in word or name in self._tree.files or _is_installed(path):
                continue
            is_code = word.endswith(kinds.CODE_SUFFIXES)
            if not os.path.exists(path):
                if is_code and not only_existing:
                    return f"{shown(word)} is not there, so it cannot be frozen", "check its name"
            elif name is not None:
                hint = f"take it out of .gitignore or {shown(IGNORE_FILE)}, or leave out --snapshot"
                return f"{shown(word)} is ignored, so it is not frozen", hint
            elif is_code and argv[0] not in (b"source", b"."):  # that is a site's or conda's set-up
                hint = "submit from the folder that has the code, or name that with --chdir"
                return f"{shown(word)} lies outside {shown(self._tree.root)}, so it is not frozen", hint
        return None


def _scripts_of(argv: list[bytes]) -> list[bytes]:
    scripts = [argv[at] for at, role in roles.of(argv).items() if role == roles.RUN]
    inner = commandline.chain(argv)[-1]
    if inner[0].endswith(b".py"):
        return [*scripts, inner[0]]
    if launchers.launcher(inner):
        return scripts + [word for word in inner[1:] if word.endswith(b".py")][:1]
    if commandline.is_python(commandline.program(inner)):
        options, operands = commandline.python_options(inner)
        if operands and operands[0].endswith(b".py") and not {b"-c", b"-m"} & set(options):
            scripts.append(operands[0])
    return scripts


def _is_installed(path: bytes) -> bool:
    """Whether it belongs to a virtual or a conda environment."""
    prefix = os.path.dirname(os.path.dirname(path))
    return b"/site-packages/" in path or any(os.path.exists(prefix + mark) for mark in (b"/pyvenv.cfg", b"/conda-meta"))


def _drops_python_path(argv: list[bytes]) -> bool:
    """For an `env`. Only its own words count, and not those of the command that it runs."""
    chain = commandline.chain(argv)
    if len(chain) < 2:
        return False
    own = argv[1 : len(argv) - len(chain[1])]
    return any(word in (b"-", b"-i", b"--ignore-environment") or word.endswith(b"PYTHONPATH") for word in own)
