"""Keeps the programs that a Python starts inside the snapshot, even if it gives them an environment of their own."""

from __future__ import annotations

import os
import sys

from . import view
from .wrapping import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_VARIABLES = ("GPUD_SNAPSHOT", "GPUD_SNAPSHOT_TIME", "GPUD_SNAPSHOT_BASH_ENV", "BASH_ENV")
_inherited = {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def install() -> None:
    wrap(os, "putenv", _putenv)
    wrap(os, "system", _system)
    if "subprocess" in sys.modules:
        _wrap_popen(sys.modules["subprocess"])
    else:
        sys.meta_path.insert(0, _SubprocessFinder())


class _SubprocessFinder:
    """Waits for the job to import subprocess. Importing it here would slow every Python, and hide a job's signal.py."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != "subprocess":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(fullname, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            _wrap_popen(module)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap_popen(subprocess: Any) -> None:
    if not hasattr(subprocess, "Popen"):
        return  # it is a module of the job's own
    original = subprocess.Popen.__init__

    def __init__(self: Any, args: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("env") is not None:
            keywords["env"] = _with_snapshot(keywords["env"])
        folder = view.absolute(keywords.get("cwd") or ".") or "/"
        command = args
        if keywords.get("shell"):
            command = _frozen_text(args, folder)
        elif isinstance(args, (list, tuple)):
            command = _frozen_command(list(args), folder)
        elif isinstance(args, (str, bytes, os.PathLike)):
            command = _frozen_command([args], folder)
        original(self, command, *arguments, **keywords)
        self.args = args

    __init__.__wrapped__ = original  # type: ignore[attr-defined]  # for inspect.signature
    subprocess.Popen.__init__ = __init__


def _python_path(value: str) -> str:
    others = [entry for entry in value.split(":") if entry != view.PYTHON_PATH] if value else []
    return ":".join([view.PYTHON_PATH, *others])


def _with_snapshot(environment: Any) -> dict[str, str]:
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    return {**_inherited, **given, "PYTHONPATH": _python_path(given.get("PYTHONPATH", ""))}


def _putenv(original: Any, name: Any, value: Any) -> Any:
    if name in ("PYTHONPATH", b"PYTHONPATH"):
        value = _python_path(os.fsdecode(value))
    return original(name, value)


def _system(original: Any, command: Any) -> Any:
    return original(_frozen_text(command, view.absolute(".") or "/"))


def _copy_to_run(word: Any, folder: str) -> str | None:
    name = view.frozen_file(os.path.join(folder, os.fsdecode(word)))
    if name is None:
        return None
    return view.SHELL_SCRIPTS + name if view.status(view.SHELL_SCRIPTS + name) else view.FILES + name


def _frozen_command(argv: list[Any], folder: str) -> list[Any]:
    """The program, or the script of a shell, is turned to its copy."""
    if not argv or not all(isinstance(word, (str, bytes, os.PathLike)) for word in argv):
        return argv  # Popen will say what is wrong
    program = os.fsdecode(argv[0])
    if os.path.basename(program) in _SHELLS and len(argv) > 1:
        argv[1] = _copy_to_run(argv[1], folder) or argv[1]
    elif "/" in program:
        argv[0] = _copy_to_run(program, folder) or argv[0]
    return argv


def _frozen_text(text: Any, folder: str) -> Any:
    """A command for sh. Only its first words are looked at, and any PYTHONPATH that it sets."""
    if not isinstance(text, str):
        return text
    import re
    import shlex

    text = re.sub(r"""(?<![\w$'"{])PYTHONPATH=(?=[^\s;])""", 'PYTHONPATH="$GPUD_SNAPSHOT"/python:', text)
    start = re.match(rf"\s*((?:{'|'.join(_SHELLS)}) +)?([\w./-]+)(?=\s|;|$)", text)
    copy = _copy_to_run(start[2], folder) if start and (start[1] or "/" in start[2]) else None
    if start and copy:
        return text[: start.start(2)] + shlex.quote(copy) + text[start.end(2) :]
    return text
