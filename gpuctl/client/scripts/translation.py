"""Makes an ordinary request of one with --script. This is done on the caller's machine.

The command line comes before the script's #GPUD lines, and those before its #SBATCH lines.
"""

import os
from dataclasses import asdict
from typing import Any

from gpuctl.client.batch.scriptpack import is_for_a_shell
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import Note, OnNote, warning
from gpuctl.client.options import OPTIONS
from gpuctl.client.scripts import body, gpud_lines, resources, scriptfile, settings
from gpuctl.client.scripts.sbatch_lines import SbatchLines
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

# Options that say the same thing. If the command line has one of a group, the script's others do not count.
_GROUPS = (("gpus", "gpu_ids"), ("after", "after_any"))
_PATHS = ("output", "error", "chdir", "params")
_SURELY_OURS = b"--snapshot --param --array --hold --after --after-any --gpu-mem --max-failures".split()


def translate(request: JobRequest, on_note: OnNote) -> JobRequest:
    if not request.command or request.file is not None:
        hint = "name one file, as in `gpuctl submit --script job.sh`, and give no --file"
        raise Refusal("cannot tell which script to submit", hint, "usage")
    path, *arguments = request.command
    if arguments[:1] == [b"--"]:
        del arguments[0]
    script = scriptfile.read(os.fsdecode(path))
    options = _merged(gpud_lines.read(script), _given(request))
    says_gpus = "gpus" in options or "gpu_ids" in options

    lines = SbatchLines(script)
    layout = resources.translate(lines, options)
    is_grid = bool(request.param_values) or "param" in options or "params" in options
    if is_grid and "array" in lines and "array" not in options:
        hint = "leave out that line, or put --array before --script to pick among the combinations"
        raise lines.mistake("array", "it would run only some of the grid", hint)
    settings.translate(lines, options)
    options.setdefault("name", readable(os.fsencode(os.path.basename(script.name))))
    is_sweep = is_grid or "array" in options
    if script.sbatch:
        settings.logs(lines, options, is_sweep)
    content = {
        "text": script.text,
        "input": os.fsencode(settings.path(lines, "input", is_sweep) or os.devnull),
        "exported": settings.export(lines, options),
        **asdict(layout),
    }
    lines.ignore_the_rest()
    if not options.get("on"):
        _expand_homes(options)
    lacks_modules = not (options.get("on") or body.has_modules(request.environment))
    body.remark_on_commands(script, layout.tasks, lacks_modules)

    translated = request.copy()
    vars(translated).pop("nodes", None)
    vars(translated).update(options, command=[path, *arguments], script_content=content)
    for note in script.notes() + _of_arguments(script, arguments):
        on_note(note)
    if not says_gpus and translated.gpu_range[0] == 0:
        on_note(Note(f"{script.name} asks for no GPU, and gets none", "if it needs one, put -n 1 before --script"))
    return translated


def _given(request: JobRequest) -> dict[str, Any]:
    """The options that the caller gave. typer gives every flag, and the Python API its defaults too."""
    given = {}
    for option in OPTIONS["submit"]:
        value = vars(request).get(option.name)
        is_default = value == getattr(JobRequest, option.name)
        was_typed = request.from_shell and option.read is not None and option.name in vars(request)
        if value not in (None, []) and (was_typed or not is_default):
            given[option.name] = value
    return given


def _merged(of_script: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    options = dict(of_script)
    for group in _GROUPS:
        if any(name in given for name in group):
            options = {name: value for name, value in options.items() if name not in group}
    options |= given
    if "env" in of_script and "env" in given:
        options["env"] = [*of_script["env"], *given["env"]]
    if "param" in of_script and "param" in given:
        names = {text.partition("=")[0] for text in given["param"]}
        options["param"] = [text for text in of_script["param"] if text.partition("=")[0] not in names] + given["param"]
    return options


def _expand_homes(options: dict[str, Any]) -> None:
    """No shell reads a directive. A folder that is called ~ would be a trap for whoever removes it."""
    for name in _PATHS:
        if isinstance(options.get(name), str) and options[name].partition("/")[0] == "~":
            options[name] = os.path.expanduser(options[name])


def _of_arguments(script: scriptfile.ScriptFile, arguments: list[bytes]) -> list[Note]:
    hint = "put gpuctl's own options before the script's name"
    if arguments and is_for_a_shell(script.text) and not body.reads_arguments(script):
        return [warning(f"{readable(arguments[0])} goes to {script.name}, which reads no arguments", hint)]
    if ours := [word for word in arguments if word.partition(b"=")[0] in _SURELY_OURS]:
        return [warning(f"{readable(ours[0])} goes to {script.name}, and not to gpuctl", hint)]
    return []
