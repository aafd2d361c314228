"""Warns of text that looks as if gpud would fill it in, and of a parameter that is filled in nowhere."""

import os
import re

from gpuctl.client.commands import commandline
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import Note, warning
from gpuctl.protocol import templates

_NAMES = r"\w*task\w*|task-id|\w*job\w*|array\w*|id|i|n|index|idx|\d?"
_BRACES = re.compile(rf"(?<!\$)\{{ *(?:{_NAMES})(?::\w+)? *\}}", re.IGNORECASE)
_IN_OUTPUT = re.compile(r"%\d*[aAjJxNutd]|\$\{?\w+\}?|\{[^{}/]*\}")
_SLURM_ARGUMENT = re.compile(r"(?:^|[=/_-])(%\d*[aAj])(?![A-Za-z])")
_NAME = re.compile(r"[\w.-]+(?::[.\d]*[defs])?")  # with a format, as in {lr:.2f}
_JOB_VARIABLE = re.compile(r"\$\{?GPUD_\w+\}?")
_OF_EACH_TASK = ("id", "job", "params")  # these differ from task to task, as {task} does
_HOW = "write {task} for a task's number, or read $GPUD_TASK_ID in the job"


def warnings(request: JobRequest, argvs: list[list[bytes]], is_sweep: bool) -> list[Note]:
    """`argvs` has the command, or the first commands of a --file."""
    params = [name for axis in request.axes for name in axis["names"]]
    filled = [*params, "task"] if is_sweep else []
    notes = _in_output("--output", request.output or "", filled) + _in_output("--error", request.error or "", filled)
    if is_sweep and request.overwrite:
        for path in filter(None, (request.output, request.error)):
            if path != os.devnull and _is_same_for_all_tasks(path, filled):
                hint = "put {task} in its name; in a #SBATCH line, %a"
                notes.append(warning(f"every task writes to {path}, and empties it as it starts", hint))
    for name, value in request.env:
        for found in set(filled).intersection(map(os.fsdecode, templates.names_in(value))):
            variable = os.fsdecode(templates.variable(found)) if found in params else "GPUD_TASK_ID"
            text = f"{{{found}}} in --env {os.fsdecode(name)} is not replaced"
            notes.append(
                warning(text, f"read ${variable} in the job, or begin the command with `env NAME={{{found}}}`")
            )
    if params:
        return notes + _of_params(params, request.command, request.script_content.get("text", b""))
    for argv in argvs:
        if problem := _in_command(argv, is_sweep, elsewhere=bool(request.on)):
            notes.append(warning(*problem))
            break
    return notes


def _is_same_for_all_tasks(path: str, of_tasks: list[str]) -> bool:
    names = {os.fsdecode(name).partition(":")[0] for name in templates.names_in(os.fsencode(path))}
    return names.isdisjoint([*of_tasks, *_OF_EACH_TASK])


def _in_output(option: str, output: str, of_tasks: list[str]) -> list[Note]:
    """`of_tasks` names the placeholders that only a sweep has."""
    known = [*of_tasks, *map(os.fsdecode, templates.OF_LOGS)]
    for found in _IN_OUTPUT.findall(output):
        if not found.startswith("{") or re.sub(r":\d\d?$", "", found[1:-1]) not in known:
            effect = "it stays in the log's name"
            if of_tasks and _is_same_for_all_tasks(output, of_tasks):
                effect = "every task writes to the same file"
            hint = "write {id} for the job's id, or in a sweep {task} for the task's number"
            return [warning(f"{found} in {option} is not replaced, so {effect}", hint)]
    return []


def _of_params(params: list[str], argv: list[bytes], script: bytes) -> list[Note]:
    """A misspelt name is the likely cause of either warning."""
    text = b" ".join([*argv, script])
    present = [os.fsdecode(name) for word in argv for name in templates.names_in(word)]
    unused = [name for name in params if name not in present and templates.variable(name) not in text]
    unknown = [name for name in present if name not in (*params, "task") and _NAME.fullmatch(name)]
    notes = []
    if unknown:
        hint = "the parameters are " + ", ".join(params)
        listed = ", ".join(f"{{{name}}}" for name in dict.fromkeys(unknown))
        notes.append(warning(f"{listed} in the command is not replaced", hint))
    if unused:
        variable = os.fsdecode(templates.variable(unused[0]))
        listed = ", ".join(f"{{{name}}}" for name in unused)
        notes.append(warning(f"the command has no {listed}", f"add it, unless the job reads ${variable}"))
    return notes


def _in_command(argv: list[bytes], is_sweep: bool, elsewhere: bool) -> tuple[str, str] | None:
    words = list(map(os.fsdecode, argv))
    text = " ".join(words)
    has_shell = any(commandline.program([word]).endswith(b"sh") for word in argv)
    if not has_shell and (found := _JOB_VARIABLE.search(text)):
        return f"{found[0]} is not replaced, because no shell reads the command", "put the command in sh -c '...'"
    if not is_sweep:
        if "{task}" in text.replace("${task}", ""):
            return "{task} is not replaced, because the job is not a sweep", "add --array, as in --array 0-9"
        return None
    if not elsewhere and "SLURM_ARRAY_TASK_ID" in text and "GPUD_TASK_ID" not in text:
        return "SLURM_ARRAY_TASK_ID is set only on Slurm", _HOW
    knows_its_number = "{task}" in text or "GPUD_TASK_ID" in text
    for braces in _BRACES.findall(text):
        if braces != "{task}" and ("task" in braces.lower() or not knows_its_number):
            return f"{braces} in the command is not replaced", _HOW
    for word in words:
        if found := _SLURM_ARGUMENT.search(word):
            return f"{found[1]} in the command is not replaced", _HOW
    return None
