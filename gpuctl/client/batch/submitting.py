"""`submit`: packs up a command with all that it needs to run later as if typed here."""

from __future__ import annotations

import os

from gpuctl.client import linux, programs
from gpuctl.client.batch import logpath, payloads
from gpuctl.client.commands import cautions, commandline, inheritance
from gpuctl.protocol import templates
from gpuctl.protocol.units import readable
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.job_request import JobRequest, Spans
    from gpuctl.client.notes import Note, OnNote
    from gpuctl.protocol.replies import Message

SAMPLED_LINES = 50  # the first lines of a --file stand for all in warnings and thread counts
_OF_THIS_PROCESS = ("/dev/std", "/dev/tty", "/dev/fd/", "/proc/self/")


def import_everything() -> None:
    """Load what `submit` loads only on demand. A process that lives long must: an upgrade may replace the files."""
    from gpuctl.client import when  # noqa: F401
    from gpuctl.client.batch import params, scriptpack, taskfile, tasklines  # noqa: F401
    from gpuctl.client.commands import placeholders  # noqa: F401
    from gpuctl.client.snapshots import freezing  # noqa: F401


def tasks(request: JobRequest, on_note: OnNote) -> tuple[bytes | None, Spans | None]:
    """The first step, taken on the caller's machine: check the command, and read a --file or a grid.

    Returns the packed commands of a --file, and a sweep's task numbers. A grid goes in `request.axes`.
    """
    argv = request.command
    if bool(argv) == (request.file is not None):
        hint = "name a command, as in `gpuctl submit -- python train.py`, or a --file of them"
        raise Refusal("cannot submit both a command and a file" if argv else "cannot submit nothing", hint, "usage")
    for output in filter(None, (request.output, request.error)):
        if output == "-" or output.startswith(_OF_THIS_PROCESS):
            hint = "name a file, and use `gpuctl logs -f`"
            raise Refusal(f"cannot send the output to {output}", hint, "usage", "output-not-a-file")
    if request.file is not None and request.is_grid:
        hint = "name a command, as in `gpuctl submit --param lr=1e-3,3e-4 -- python train.py --lr {lr}`"
        raise Refusal("cannot submit both a grid and a --file", hint, "usage")
    if request.max_failures is not None and not (request.is_grid or request.array or request.file):
        hint = "it is for --array, --param, --params and --file; --retries runs one job again"
        raise Refusal("cannot use --max-failures: the job is no sweep", hint, "usage")
    if request.begin is not None and request.all_or_nothing:
        why = "--all-or-nothing starts every task now, or none"
        raise Refusal(f"cannot use --begin: {why}", "leave out one of them, or book the GPUs with `reserve`", "usage")
    _refuse_lost_input([b"script", *argv[1:]] if request.script else argv, request.tty)
    if request.file is not None:
        lines, spans = _read_file(request, request.file, on_note)
        for note in cautions.of_submitted(request, [[b"sh", b"-c", line] for line in _first_lines(lines)], True):
            on_note(note)
        return lines, spans
    numbers = _read_grid(request, on_note) if request.is_grid else request.spans
    if request.array and not numbers:
        raise Refusal("--array: cannot tell which tasks to run", "give a range too, as in 0-99%4", "usage")
    for note in cautions.of_submitted(request, [argv], is_sweep=bool(numbers)):
        on_note(note)
    if request.script:
        from gpuctl.client.batch import scriptpack

        request.script_content["spans"] = numbers
        for note in scriptpack.warnings(request, is_sweep=bool(numbers)):
            on_note(note)
    return None, numbers


def _read_grid(request: JobRequest, on_note: OnNote) -> Spans:
    """With a grid, --array picks among its combinations."""
    from gpuctl.client.batch import params  # only now, because it imports `re` and `dataclasses`

    axes = params.axes_of(request, on_note)
    request.axes = params.packed(axes)
    return request.spans or [(0, params.combinations(axes) - 1, 1)]


def _read_file(request: JobRequest, name: str, on_note: OnNote) -> tuple[bytes, Spans]:
    from gpuctl.client.batch import taskfile  # only now, because it imports `re` and `subprocess`

    shell = programs.user_shell(request.environment_with_env())
    if request.form_lines is not None:
        return taskfile.pack(None, request.form_lines, shell, request.spans, on_note)
    return taskfile.pack(name, taskfile.read(name), shell, request.spans, on_note)


def _first_lines(lines: bytes) -> list[bytes]:
    from gpuctl.client.batch import tasklines

    return tasklines.unpack(lines, 0, SAMPLED_LINES)


def _refuse_lost_input(argv: list[bytes], has_terminal: bool) -> None:
    """Refuse a command that needs stdin or a pipe of this process, since a submitted job gets neither."""
    if commandline.reads_program_from_stdin(argv) and not has_terminal:
        name = commandline.program(commandline.chain(argv)[-1])
        hint = "put the program in a file, and submit that"
        if name in commandline.POSIX_SHELLS or commandline.is_python(name):
            hint = f'put the program in a file, or pass your input as text: {readable(name)} -c "$(cat)"'
        why = "it would read its program from stdin, and a submitted job has no input"
        raise Refusal(f"cannot submit {readable(b' '.join(argv))!r}: {why}", hint, "usage")
    for word in argv:
        folder, _, number = word.rpartition(b"=")[2].rpartition(b"/")
        # Shells give a <(...) a descriptor from 10 up.
        if folder in (b"/dev/fd", b"/proc/self/fd") and number.isdigit() and len(number) > 1:
            why = f"{readable(word)} names a pipe of your shell's, which will be gone when the job starts"
            raise Refusal(f"cannot submit it: {why}", "put the <(...) inside bash -c '...', or use a file", "usage")


def prepare(request: JobRequest, lines: bytes | None, spans: Spans | None, on_note: OnNote) -> Message:
    """The second step, taken on the machine that is to run the job: make the fields of a `submit`."""
    folder = _folder(request.chdir)
    environment = request.environment
    if request.chdir:
        environment = environment | {b"PWD": folder}
    sample = request.command if lines is None else [b"sh", b"-c", b"\n".join(_first_lines(lines))]
    environment = inheritance.for_submit(request, environment, sample, on_note)
    if request.script:
        from gpuctl.client.batch import scriptpack

        environment = scriptpack.exported(request, environment)
    check_now(request, folder, environment)
    if request.tty:
        _require_tmux(environment)

    work: Message
    if request.script:
        fields, contact = request.fields(request.command)
        work = {"command": request.command, "script": scriptpack.for_keeper(request, folder)}
    elif lines is None:
        fields, contact = request.fields(request.command)
        work = {"script_shell": programs.script_shell(environment)}
        argv = _unbuffered(request.command, environment)
        if argv != fields["command"] or request.axes:
            work["command"] = argv
    else:
        fields, contact = request.fields(shown_command(request))
        work = {"shell": programs.user_shell(environment), "lines": lines}
    cpus = sorted(os.sched_getaffinity(0))
    payload = {"environment": environment, "cpus": cpus, "threads_for": request.cpus, **work, **contact}
    log = os.path.join(folder, os.fsencode(request.output)) if request.output else logpath.prefix(environment)
    code = payloads.record_code(payload, fields["command"], folder, request.snapshot, on_note)
    batch = {
        "log": log,
        "own_log": not request.output,
        "retries": request.retries,
        "restart": not request.no_restart,
        "tty": request.tty,
        "max_wait": request.max_wait,
        "whole": request.all_or_nothing,
        "sweep": _sweep(request, spans, len(cpus)) if spans else None,
    }
    newer = {
        "begin": request.begin,
        "fills_logs": _fills_logs(request) or request.script,  # an older daemon must not take a script for a command
        "hold": request.hold,
        "error_log": request.error and os.path.join(folder, os.fsencode(request.error)),
        "overwrite": request.overwrite,
        "snapshot": code["snapshot"],
    }
    batch |= {name: value for name, value in newer.items() if value}  # an older daemon refuses even a default
    if code["commit"]:
        batch |= {"commit": code["commit"], "dirty": code["dirty"]}
    after, after_any = [ref.fields() for ref in request.after], [ref.fields() for ref in request.after_any]
    fields["payload"] = payloads.packed(payload)
    return fields | {"cwd": folder, "batch": batch, "after": after, "after_any": after_any}


def _fills_logs(request: JobRequest) -> bool:
    """Whether its logs or its name have placeholders that releases before 0.4.0 left alone."""
    paths = os.fsencode(f"{request.output}/{request.error}")
    of_paths = [name.partition(b":")[0] for name in templates.names_in(paths) if name != b"task"]
    is_new = any(name in (b"task", *templates.OF_LOGS) for name in of_paths)
    return is_new or bool(request.axes) or "{task}" in (request.name or "")


def shown_command(request: JobRequest) -> list[bytes]:
    """What `ls` shows as the job's command."""
    if request.file is not None:
        return [b"--file", os.fsencode(request.file)]
    return request.command


def _sweep(request: JobRequest, spans: Spans, cpus: int) -> Message:
    limit = request.task_limit
    gpus, _ = request.gpu_range
    if limit is None and not gpus and not request.all_or_nothing:
        limit = cpus  # nothing else would keep all the tasks from starting at once
    sweep = {"spans": [{"first": first, "last": last, "step": step} for first, last, step in spans], "limit": limit}
    newer = {"axes": request.axes or None, "max_failures": request.max_failures}
    return sweep | {name: value for name, value in newer.items() if value is not None}


def warnings_of_files(request: JobRequest, fields: Message) -> list[Note]:
    """About the script and the log of a job on this machine. `fields` are those from `prepare`."""
    notes = []
    if request.command and not request.script:
        notes += cautions.of_scripts(request.command, fields["cwd"])
        notes += cautions.of_first_line(request.command[0], fields["cwd"])
    if not request.output:
        notes += logpath.locked_out_warnings(fields["batch"]["log"], request.environment)
    return notes


def _unbuffered(argv: list[bytes], environment: dict[bytes, bytes]) -> list[bytes]:
    """Give -u to a Python that is told to ignore PYTHONUNBUFFERED."""
    inner = commandline.chain(argv)[-1]
    if not (environment.get(b"PYTHONUNBUFFERED") and commandline.ignores_python_variables(inner)):
        return argv
    at = len(argv) - len(inner) + 1
    return [*argv[:at], b"-u", *argv[at:]]


def _folder(chdir: str | None) -> bytes:
    wanted = os.fsencode(chdir or "")
    if not os.path.isabs(wanted):
        if (here := linux.current_folder()) is None:
            raise Refusal("cannot submit from a folder that has been removed", "`cd` to another, or give --chdir")
        wanted = os.path.join(here, wanted) if wanted else here
    return os.path.realpath(wanted) if chdir else wanted


def check_now(request: JobRequest, folder: bytes, environment: dict[bytes, bytes]) -> None:
    """Refuse a mistyped log, folder or program at once, and not when the job's turn comes."""
    argv = request.command
    for output in filter(None, (request.output, request.error)):
        _check_log(os.path.join(folder, os.fsencode(output)), folder, argv)
    if request.after or request.after_any:
        return  # an earlier job may make the folder or the program
    programs.require_folder(folder)
    if request.script:
        from gpuctl.client.batch import scriptpack

        scriptpack.check(request, folder, environment)
    elif argv and not templates.names_in(argv[0]):
        programs.locate(argv[0], environment, folder)


def _check_log(log: bytes, folder: bytes, argv: list[bytes]) -> None:
    why, above = None, os.path.dirname(log)
    while not os.path.lexists(above):
        above = os.path.dirname(above)
    scripts = [*argv[:1], *(word for word in argv if word.endswith((b".py", b".sh")))]
    if os.path.isdir(log) or log.endswith(b"/"):
        why = "it is a folder"
    elif os.path.isfile(above):
        why = f"{readable(above)} is a file"
    elif os.path.isfile(log) and os.path.realpath(log) in [os.path.realpath(os.path.join(folder, s)) for s in scripts]:
        why = "it is the job's own script"
    if why:
        raise Refusal(
            f"cannot send the output to {readable(log)}: {why}", "name a file, as in -o logs/run.log", "usage"
        )


def _require_tmux(environment: dict[bytes, bytes]) -> None:
    try:
        programs.locate(b"tmux", environment)
    except Refusal:
        raise Refusal("cannot use --tty: tmux is not installed", "ask an admin for it, or leave out --tty") from None
