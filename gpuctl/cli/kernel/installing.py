"""`gpuctl kernel install`."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuctl import terminal
from gpuctl.cli.kernel import job
from gpuctl.client import connection, daemons, options
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import Note, warning
from gpuctl.protocol.units import count, format_time
from gpuctl.protocol.wire import Refusal

if TYPE_CHECKING:
    from gpuctl.client.options import Given

_NOT_IN_NAMES = re.compile(r"[^a-z0-9._-]+")  # Jupyter's rule
_SHOWN_IN_NAME = ("gpu_ids", "type", "gpu_mem", "share")

ENV = next(option for option in options.PLACE if option.name == "env")
OPTIONS = (
    *options.DEMAND,
    ENV,
    options.Option(job.NO_SUSPEND, "Do not make a kernel with one whole GPU --suspendable."),
    options.Option("--python", "The kernel's Python. Default: that of the active environment.", "PATH", str),
    options.Option("--kernel-name", "Jupyter's name for it. Default: from the environment and demand.", "NAME", str),
    options.Option("--display-name", "What Jupyter's menus call it.", "TEXT", str),
    options.Option("--prefix", "Install it in DIR/share/jupyter, and not among your own kernels.", "DIR", str),
)


def install(given: Given) -> None:
    request = options.read_job("run", given, [])
    no_suspend = bool(given.get("no_suspend"))
    if no_suspend and request.suspendable:
        raise Refusal(f"cannot use both --suspendable and {job.NO_SUSPEND}", "leave one out", "usage")
    python = _chosen_python(given["python"]) if given.get("python") is not None else _present_python()
    name, display_name = _names(python, request, given)
    notes = _check_demand(request, no_suspend)
    start = [*_own_command(), "kernel", "start", *([job.NO_SUSPEND] if no_suspend else []), *_words(given), "--"]
    order = {
        "python": python,
        "name": name,
        "display_name": display_name,
        "prefix": os.path.abspath(given["prefix"]) if given.get("prefix") else None,
        "may_replace_any": given.get("kernel_name") is not None,
        "start": start,
    }
    answer = _write_spec(python, order)
    done = "replaced" if answer["is_replaced"] else "installed"
    terminal.say(f'{done} the kernel "{display_name}" for {python}, in {answer["folder"]}')
    for note in notes:
        terminal.show_note(note)
    terminal.emit(f"{name}\n")


def _chosen_python(text: str) -> str:
    """Links are kept: a virtual environment's Python is known by the link's own place."""
    found = shutil.which(os.path.join(text, "bin", "python") if os.path.isdir(text) else text)
    if found is None:
        raise Refusal(f"--python: cannot find {text!r}", "name a Python, or the folder of an environment", "usage")
    return os.path.abspath(found)


def _present_python() -> str:
    """Of a venv and a conda environment that are both active, the one that comes first on the PATH."""
    active = [os.path.join(folder, "bin") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (folder := os.getenv(name))]
    path = os.get_exec_path()
    active.sort(key=lambda folder: path.index(folder) if folder in path else len(path))
    hint = "activate an environment that has Python and ipykernel, or name one with --python"
    if active:
        found = shutil.which("python", path=active[0])
        if found is None:
            raise Refusal(f"cannot install a kernel: the active environment has no {active[0]}/python", hint)
    elif sys.prefix != sys.base_prefix and find_spec("ipykernel"):
        found = sys.executable  # as in `.venv/bin/gpuctl kernel install`
    else:
        found = shutil.which("python") or shutil.which("python3")
        if found is None:
            raise Refusal("cannot install a kernel: there is no Python on your PATH", hint)
    return os.path.abspath(found)


def _environment_name(python: str) -> str:
    folder = Path(python).parent.parent
    if folder.name in (".venv", "venv", ".env", "env", ".conda"):
        folder = folder.parent  # the project's
    return "system" if str(folder) in ("/", "/usr", "/usr/local") else folder.name


def _names(python: str, request: JobRequest, given: Given) -> tuple[str, str]:
    """Jupyter's name for the kernel, and the one that it shows. Each demand gets a kernel of its own."""
    least, most = request.gpu_range
    parts = [f"{least}-{most} GPUs" if most else count(least, "GPU")]
    for option in _SHOWN_IN_NAME:
        if value := given.get(option):
            parts.append("shared" if value is True else value)
    environment = _environment_name(python)
    name = given.get("kernel_name")
    if name is None:
        words = ["gpud", environment, *(part.replace(" ", "") for part in parts)]
        name = _NOT_IN_NAMES.sub("-", "-".join(words).lower())
    elif not name.strip(".") or _NOT_IN_NAMES.search(name.lower()):
        hint = "use letters, digits, dots, dashes and underscores; --display-name takes any text"
        raise Refusal(f"--kernel-name: cannot use {name!r}", hint, "usage")
    return name.lower(), given.get("display_name") or f"Python ({environment}, {', '.join(parts)})"


def _check_demand(request: JobRequest, no_suspend: bool) -> list[Note]:
    """Refuses what this machine could never give. The notes say what becomes of an idle kernel."""
    try:
        connection.call("fit", {"demand": request.demand()})
        why_not = job.why_never_suspended(request) or job.why_not_suspended_here(daemons.LocalBackend())
    except connection.Away as away:
        return [warning(f"its demand was not checked: {away.message}", away.hint)]
    except Refusal as refusal:
        raise daemons.if_too_old_for_demand(refusal, None) from None
    if request.gpu_range == (0, None):
        return []
    if no_suspend:
        why_not = f"you gave {job.NO_SUSPEND}"
    if why_not is None:
        return [Note("it may be suspended while another job needs its GPU, and asks for that before each cell")]
    if request.idle:
        fate = f"after {format_time(request.idle)} idle it is ended, with its variables, if another job needs its GPU"
        return [warning(f"it will not be suspended, since {why_not}; {fate}", "leave out --idle to keep it")]
    return [Note(f"it keeps its GPUs while it is idle, and is not suspended, since {why_not}")]


def _words(given: Given) -> list[str]:
    """The job's options, as they were typed."""
    words = []
    for option in (*options.DEMAND, ENV):
        value, flag = given.get(option.name), option.flags[-1]
        if value is True:
            words.append(flag)
        elif isinstance(value, str):
            words.append(f"{flag}={value}")
        elif value:
            words += [f"{flag}={each}" for each in value]
    return words


def _own_command() -> list[str]:
    """By its whole path, since Jupyter's server may have another PATH."""
    if os.path.basename(sys.argv[0]) == "__main__.py":
        return [sys.executable, "-m", "gpuctl"]
    return [os.path.abspath(sys.argv[0])]


def _write_spec(python: str, order: dict[str, Any]) -> dict[str, Any]:
    what = f"cannot install a kernel for {python}"
    writer = Path(__file__).with_name("spec_writer.py")
    with tempfile.NamedTemporaryFile() as answer_file:
        argv = [python, str(writer), json.dumps(order), answer_file.name]
        try:
            result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Refusal(f"{what}: {error.strerror}", "name a working Python with --python") from None
        written = answer_file.read()
    if not written:
        last_lines = result.stderr.strip().splitlines() or [f"it gave no answer, and the status {result.returncode}"]
        raise Refusal(f"{what}: {last_lines[-1]}", "name a working Python, 3.8 or later, with --python")
    answer: dict[str, Any] = json.loads(written)
    if "missing" in answer:
        hint = f"run `{python} -m pip install ipykernel`, or activate another environment"
        raise Refusal(f"{what}: it has no working ipykernel ({answer['missing']})", hint)
    if "taken" in answer:
        hint = f"choose another name with --kernel-name, or replace that one with --kernel-name {order['name']}"
        raise Refusal(f"{what}: {answer['taken']} is the kernel of another Python", hint)
    if "unwritable" in answer:
        hint = "check that you may write there, or choose another place with --prefix"
        raise Refusal(f"{what}: cannot write {answer['unwritable']}: {answer['why']}", hint)
    return answer
