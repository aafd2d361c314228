"""Obeys the #SBATCH lines that are not about resources: the name, logs, times, order, mail and variables."""

import getpass
import os
import time
from collections.abc import Callable
from typing import Any

from gpuctl.client import options as option_table
from gpuctl.client.job_request import mail_addresses
from gpuctl.client.scripts import slurm_dates, slurm_values
from gpuctl.client.scripts.sbatch_lines import SbatchLines
from gpuctl.protocol.units import MAX_TIME, format_time, readable
from gpuctl.protocol.wire import Refusal

_OCCASIONS = {"NONE": [], "BEGIN": ["start"], "END": ["end"], "FAIL": ["fail"], "ALL": ["start", "end"]}


def translate(lines: SbatchLines, options: dict[str, Any]) -> None:
    """Add to `options` what they do not have yet. A line that they overrule is not even read."""

    def obey(option: str, name: str, read: Callable[[str], Any]) -> None:
        if option in options:
            lines.drop(name)
        elif (value := lines.take(name, read)) is not None:
            options[option] = value

    obey("name", "job-name", lambda text: readable(os.fsencode(text)) or None)
    obey("time", "time", slurm_values.time_limit)
    obey("chdir", "chdir", lambda text: text or None)
    obey("array", "array", slurm_values.array)
    obey("begin", "begin", _future)
    obey("hold", "hold", lambda _: True)
    obey("wait", "wait", lambda _: True)
    obey("priority", "nice", lambda text: -option_table.integer(text or "100"))
    if lines.latest("requeue", "no-requeue") == "no-requeue":
        options.setdefault("no_restart", True)
    lines.drop("requeue", "no-requeue")
    _signal(lines, options)
    _dependencies(lines, options)
    _mail(lines, options)


def _future(text: str) -> float | None:
    now = time.time()
    moment = slurm_dates.begin(text, now)
    if moment > now + MAX_TIME * 10:
        raise Refusal("it is over a hundred years away", "check its unit", "usage")
    return moment if moment > now else None


def _signal(lines: SbatchLines, options: dict[str, Any]) -> None:
    if "signal" in options or "signal" not in lines:
        lines.drop("signal")
        return
    warning = lines.take("signal", slurm_values.warning)
    if not options.get("time"):
        lines.ignore("signal", "the job has no time limit")
    elif warning and warning[1] >= options["time"]:
        lines.ignore("signal", f"the time limit is only {format_time(options['time'])}")
    else:
        options["signal"] = warning


def _dependencies(lines: SbatchLines, options: dict[str, Any]) -> None:
    if lines.peek("kill-on-invalid-dep").lower() == "yes":
        lines.drop("kill-on-invalid-dep")  # gpud always does
    if "after" in options or "after_any" in options:
        lines.drop("dependency")
        return
    for kind, jobs in lines.take("dependency", slurm_values.dependencies) or ():
        options.setdefault("after_any" if kind == "afterany" else "after", []).extend(jobs)
        if kind == "aftercorr":
            lines.remark("dependency", "aftercorr is taken as afterok: every task waits for the whole of that sweep")


def _mail(lines: SbatchLines, options: dict[str, Any]) -> None:
    """On Slurm, an address alone brings no mail."""
    if "notify" in options:
        lines.drop("mail-type")
    elif "mail-type" in lines:
        kinds = (lines.take("mail-type", str.upper) or "NONE").split(",")
        if others := [kind for kind in kinds if kind not in _OCCASIONS]:
            lines.ignore("mail-type", "gpud tells of BEGIN, END and FAIL", part=",".join(others))
        occasions = [occasion for kind in kinds for occasion in _OCCASIONS.get(kind, ())]
        if occasions and "NONE" not in kinds:
            options["notify"] = list(dict.fromkeys(occasions))
    if "mail" in options or "mail-user" not in lines:
        lines.drop("mail-user")
    elif "notify" not in options:
        lines.ignore("mail-user", "no --mail-type asks for mail")
    else:
        try:
            options["mail"] = lines.take("mail-user", mail_addresses)
        except Refusal:
            lines.ignore("mail-user", "it is no address, so mail goes to your account")


def logs(lines: SbatchLines, options: dict[str, Any], is_sweep: bool) -> None:
    """For a script with #SBATCH lines. A log that Slurm would name is emptied first, as there."""
    mode = lines.take("open-mode", _open_mode)
    if mode == "truncate" or (mode is None and "output" not in options):
        options.setdefault("overwrite", True)
    if "output" not in options:
        default = "slurm-{sweep}_{task}.out" if is_sweep else "slurm-{job}.out"
        options["output"] = path(lines, "output", is_sweep) or default
    if "error" not in options and (error := path(lines, "error", is_sweep)) not in (None, options["output"]):
        options["error"] = error
    lines.drop("output", "error")


def _open_mode(text: str) -> str:
    for mode in ("append", "truncate"):
        if text[:1].lower() == mode[0]:
            return mode
    raise slurm_values.unreadable("a mode", "write append or truncate")


def path(lines: SbatchLines, name: str, is_sweep: bool) -> str | None:
    """A file's name, with gpud's placeholders for Slurm's."""

    def read(pattern: str) -> str:
        if pattern.lower() == "none":
            return os.devnull
        task = "{task}" if is_sweep else slurm_values.NO_TASK
        numbers = {"j": "{job}", "J": "{job}", "A": "{sweep}", "a": task, "n": "0", "t": "0"}
        return slurm_values.file_name(pattern, numbers, {"x": "{name}", "N": "{host}", "s": "batch", "u": _user()})

    return lines.take(name, read) or None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # the uid has no account
        return str(os.getuid())


def export(lines: SbatchLines, options: dict[str, Any]) -> list[bytes] | None:
    """Put the values of --export in `options`. Returns the names of the variables to pass on, or None for all."""
    items = (lines.take("export", str) or "ALL").split(",")
    settings = [os.fsencode(item).partition(b"=")[::2] for item in items if "=" in item[1:]]
    if settings:
        options["env"] = [*settings, *options.get("env", ())]
    names = [item for item in items if "=" not in item]
    if "ALL" in map(str.upper, names):
        return None
    return [os.fsencode(name) for name in names if name.upper() not in ("NONE", "NIL")]
