"""Tells of the commands in a script that do not work here as they do on a cluster."""

import re

from gpuctl.client.batch.scriptpack import is_for_a_shell
from gpuctl.client.scripts.scriptfile import ScriptFile, remark_on_typing

_COMMAND = r"(?:^|[;&|(`{]|\b(?:then|do|else|exec|time)\s)\s*"
_MODULE = re.compile(rf"{_COMMAND}(?:module|ml)(?:\s+[\w-]|$)")
_SRUN = re.compile(rf"{_COMMAND}srun\s")
_NEEDS_SLURM = re.compile(rf"{_COMMAND}(sbatch|salloc|scancel|scontrol\s+(?:requeue|update|hold|release))\s")
_OWN_FOLDER = re.compile(r"""(?:dirname|realpath|readlink)\b[^|;)]*\$\{?(?:0|BASH_SOURCE)|\$\{0%|\b__file__\b""")
_READS_ARGUMENTS = re.compile(r"\$\{?[1-9@*#]|getopts|\bsource\b|^\. ", re.MULTILINE)


def has_modules(environment: dict[bytes, bytes]) -> bool:
    """Lmod and Environment Modules both set the first."""
    return b"MODULESHOME" in environment or b"BASH_FUNC_module%%" in environment


def remark_on_commands(script: ScriptFile, tasks: int, lacks_modules: bool) -> None:
    for line, _ in _matches(script, _OWN_FOLDER)[:1]:
        text = "the job runs a copy of the script, as on Slurm, so the script's own path leads to no other file"
        script.remark(line, text, "use $SLURM_SUBMIT_DIR, or the folder in which the job starts")
    if not is_for_a_shell(script.text):
        return
    remark_on_typing(script)
    if lacks_modules:
        for line, found in _matches(script, _MODULE):
            why = "this machine has no modules, so the job uses the programs on your PATH"
            script.ignore(line, repr(found.string), why)
    for line, found in _matches(script, _NEEDS_SLURM):
        text = f"`{found[1]}` needs Slurm, so the job fails if it gets there"
        script.remark(line, text, "use `gpuctl submit --script`, `gpuctl cancel` or --retries in its place")
    if tasks > 1:
        for line, _ in _matches(script, _SRUN)[:1]:
            script.remark(line, f"srun starts up to {tasks} tasks here, but no MPI; start an MPI program with mpirun")


def _matches(script: ScriptFile, pattern: re.Pattern[str]) -> list[tuple[int, re.Match[str]]]:
    return [(line, found) for line, text in script.commands if (found := pattern.search(text))]


def reads_arguments(script: ScriptFile) -> bool:
    """For a shell's script."""
    return any(_READS_ARGUMENTS.search(text) for _, text in script.commands)
