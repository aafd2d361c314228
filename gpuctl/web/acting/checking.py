"""Looks for mistakes in the submit form before anything is queued.

What cannot work is refused. What may be meant is a doubt: the page shows it, and the user can submit anyway.
"""

import os
import re
from collections.abc import Iterable

from gpuctl.client.batch import params, submitting
from gpuctl.client.commands import cautions
from gpuctl.client.job_request import JobRequest
from gpuctl.client.notes import Note, warning
from gpuctl.protocol import templates
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal

MAX_NAMED_LINES = 5
_PARAMETER = re.compile(r"[A-Za-z_][\w.-]*")
_ONLY_AN_ASSIGNMENT = re.compile(rb"\w+=[\w./,:-]*")


def doubts_of_request(request: JobRequest, is_remote: bool) -> list[Note]:
    """The refusals and warnings of `gpuctl submit`, as far as they are known without the daemon."""
    notes: list[Note] = []
    submitting.tasks(request.copy(), notes.append)
    if not is_remote:
        folder = os.fsencode(request.chdir or "")
        submitting.check_now(request, folder, request.environment_with_env())
        if request.command:
            notes += cautions.of_scripts(request.command, folder) + cautions.of_first_line(request.command[0], folder)
    return notes


def doubts_of_lines(jobs: dict[int, JobRequest], is_remote: bool, *, is_one_sweep: bool) -> list[Note]:
    """`jobs` is by the number of the line. A doubt names its lines, unless it is about all of them."""
    lines_by_doubt: dict[tuple[str, str], list[int]] = {}
    for number, job in jobs.items():
        try:
            notes = _of_line(job, is_remote, is_one_sweep)
        except Refusal as refusal:
            if len(jobs) == 1:
                raise
            hint = f"{refusal.hint}; nothing was submitted"
            raise Refusal(f"line {number}: {refusal.message}", hint, refusal.code, refusal.kind) from None
        if len(jobs) > 1 and job.command[1:-1] == [b"-c"] and _ONLY_AN_ASSIGNMENT.fullmatch(job.command[-1]):
            hint = "put it before each command, as in `NAME=value CMD`"
            notes.append(warning("it runs by itself, and sets no variable for the other lines", hint))
        for note in notes:
            lines_by_doubt.setdefault((note.text, note.hint), []).append(number)
    doubts = []
    for (text, hint), numbers in lines_by_doubt.items():
        if len(numbers) < len(jobs):
            text = f"{_lines_in_words(numbers)}: {text.removeprefix('warning: ')}"
        doubts.append(Note(text, hint))
    return doubts


def without_doubts(notes: list[Note], doubts: list[Note]) -> list[Note]:
    """The notes that the user has not seen yet. A doubt goes by its hint, as its text may have gained a line number."""
    seen = {doubt.hint or doubt.text for doubt in doubts}
    return [note for note in notes if (note.hint or note.text) not in seen]


def _of_line(job: JobRequest, is_remote: bool, is_one_sweep: bool) -> list[Note]:
    if not is_one_sweep:
        return doubts_of_request(job, is_remote) + _of_placeholders(job)
    if not is_remote:  # the sweep has been checked as a whole, but not for misspelt programs
        submitting.check_now(job, os.fsencode(job.chdir or ""), job.environment_with_env())
    return _of_placeholders(job)


def _lines_in_words(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    others = len(numbers) - MAX_NAMED_LINES
    return f"lines {commas(numbers[:MAX_NAMED_LINES])}" + (f" and {others} more" if others > 0 else "")


def _of_placeholders(job: JobRequest) -> list[Note]:
    """With a grid, and for {task}, `gpuctl submit` has warnings of its own."""
    names = [os.fsdecode(name) for word in job.command for name in templates.names_in(word)]
    unfilled = [name for name in names if name != "task" and _PARAMETER.fullmatch(name)]
    if job.is_grid or not unfilled:
        return []
    hint = f"give its values there, as in {unfilled[0]}=1,2, unless the braces are meant"
    return [warning(f"{{{unfilled[0]}}} is not replaced, because --param is empty", hint)]


def doubts_of_grid(lines: Iterable[str]) -> list[Note]:
    """For lists that are written as in Python, YAML or a shell."""
    notes = []
    for line in lines:
        axis = params.from_option(line)
        (name,), values = axis.names, axis.cells.decode().split("\0")
        for value in values:
            if hint := _hint_for_value(name, value, is_alone=len(values) == 1):
                notes.append(warning(f"--param gives {name} the text {value!r} as one value", hint))
                break
    return notes


def _hint_for_value(name: str, value: str, is_alone: bool) -> str | None:
    """None if the value is likely to be meant."""
    if re.search(r"[\s;][\w.-]+ *=", value):
        return "write each parameter on a line of its own"
    if value.startswith(("'", '"')):
        return "leave out the quotes, or they are passed on"
    if is_alone and re.search(r"[\s;(\[{]", value):
        return f"for several values, write them with commas and no brackets, as in {name}=1,2,3 or {name}=0-4"
    return None
