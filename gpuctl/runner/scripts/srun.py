"""`srun` in a script: starts a step's tasks on this machine, each with its rank and its GPUs."""

import os
import signal
import subprocess
from dataclasses import dataclass
from typing import NoReturn

from gpuctl import terminal
from gpuctl.client.scripts import slurm_options, slurm_values
from gpuctl.client.scripts.slurm_values import positive, typed_count
from gpuctl.protocol.units import count
from gpuctl.protocol.wire import Refusal
from gpuctl.runner import command
from gpuctl.runner.scripts import steps

Environment = dict[bytes, bytes]

# Any other option that this module does not read only says where or how fast a step runs.
_REFUSED = "multi-prog het-group container container-id jobid prolog epilog task-prolog task-epilog test-only uid gid"
_NAMED_AS_IGNORED = ("time", "signal", "dependency", "begin")
_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_IN_FILE_NAMES = {"x": b"SLURM_JOB_NAME", "N": b"SLURMD_NODENAME", "u": b"SLURM_JOB_USER"}


@dataclass(frozen=True)
class Step:
    id: int
    options: dict[str, str]
    argv: list[bytes]
    tasks: int
    cpus_per_task: int
    gpus_per_task: int  # 0 if each task sees all of `gpus`
    gpus: list[bytes]  # as CUDA_VISIBLE_DEVICES names them


def run(files: str, arguments: list[str], environment: Environment) -> int:
    try:
        given, end = slurm_options.SRUN.parse(arguments)
        step = _plan(files, {option.name: option.value for option in given}, arguments[end:], environment)
    except Refusal as refusal:
        raise Refusal(f"cannot run `srun {' '.join(arguments)}`: {refusal.message}", refusal.hint) from None
    environment = _without_own_srun(os.fsencode(files), environment)
    _prepare_files(step, environment)
    if step.tasks == 1 and "label" not in step.options:
        _become_task(step, 0, environment, _open_streams(step, 0, environment))
    return _supervise(step, environment)


def _without_own_srun(files: bytes, environment: Environment) -> Environment:
    """A task that looks for srun should not find one, unless this one has to hide a real one."""
    if b"PATH" not in environment:
        return environment
    folders = [folder for folder in environment[b"PATH"].split(b":") if folder != files + b"/srun"]
    if any(os.access(folder + b"/srun", os.X_OK) for folder in folders):
        return environment
    return environment | {b"PATH": b":".join(folders)}


def _plan(files: str, options: dict[str, str], words: list[str], environment: Environment) -> Step:
    """It returns when the step has its processors and GPUs."""

    def of_job(name: bytes) -> str:
        return os.fsdecode(environment.get(b"SLURM_" + name, b""))

    visible = list(filter(None, environment.get(b"CUDA_VISIBLE_DEVICES", b"").split(b",")))
    is_nested = bool(of_job(b"STEP_ID"))
    tasks = positive(options.get("ntasks") or options.get("ntasks-per-node") or of_job(b"TASKS_PER_NODE") or "1")
    _check(options, words, tasks)
    cpus_per_task = positive(options.get("cpus-per-task") or of_job(b"CPUS_PER_TASK") or "1")
    gpus = _gpus_asked(options)
    per_task = options.get("gpus-per-task") or (of_job(b"GPUS_PER_TASK") if gpus is None else "")
    gpus_per_task = typed_count(per_task)[1] if per_task else 0
    if gpus_per_task:
        gpus = max(gpus or 0, gpus_per_task * tasks)
    if (gpus or 0) > len(visible):
        why = f"it needs {count(gpus or 0, 'GPU')}, and the job has {len(visible)}"
        raise Refusal(why, "ask for more in the script's #SBATCH lines, or for fewer here")

    places = list(range(len(visible) if gpus is None else gpus))
    if "overlap" not in options and not is_nested:
        of_cpus = positive(of_job(b"CPUS_ON_NODE") or "1")
        cpus = min(of_cpus, tasks * cpus_per_task)
        taken = steps.take(files, cpus=cpus, of_cpus=of_cpus, gpus=gpus or 0, of_gpus=len(visible))
        places = taken or places
    if options.get("gpu-bind") == "none":
        gpus_per_task = 0
    argv, own_gpus = list(map(os.fsencode, words)), [visible[place] for place in places]
    return Step(steps.next_id(files), options, argv, tasks, cpus_per_task, gpus_per_task, own_gpus)


def _check(options: dict[str, str], words: list[str], tasks: int) -> None:
    if not words:
        raise Refusal("it names no command", "write srun COMMAND")
    if ":" in words:
        raise Refusal("gpud cannot run a heterogeneous step", "give each part an srun of its own")
    if refused := [name for name in _REFUSED.split() if name in options]:
        raise Refusal(f"gpud has no --{refused[0]}", "leave it out")
    if slurm_values.least_nodes(options.get("nodes") or "1") > 1:
        raise Refusal("the job has one node", "write --nodes=$SLURM_JOB_NUM_NODES")
    if tasks > 1 and options.get("mpi", "none") != "none":
        raise Refusal("gpud's srun sets up no MPI", "start the program with mpirun")
    for name in _NAMED_AS_IGNORED:
        if name in options:
            terminal.say(f"ignoring srun's --{name}: gpud has that only for a whole job")
    if options.get("gpu-bind", "none") != "none":
        terminal.say("ignoring srun's --gpu-bind: only --gpus-per-task gives a task GPUs of its own")


def _gpus_asked(options: dict[str, str]) -> int | None:
    """None if the step does not say. It then sees all of the job's."""
    text = options.get("gpus") or options.get("gpus-per-node")
    if text is None and "gres" in options:
        text = dict(slurm_values.resources(options["gres"])).get("gpu", "0")
    return None if text is None else typed_count(text)[1]


def _variables(step: Step, rank: int, environment: Environment) -> Environment:
    values = {"STEP_ID": step.id, "STEPID": step.id, "PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": step.tasks}
    values |= {"CPUS_PER_TASK": step.cpus_per_task, "NTASKS_PER_NODE": step.tasks}
    if step.gpus:
        values["GPUS_ON_NODE"] = len(step.gpus)
    # A lone task is to start its own workers, which Lightning does not do once it sees SLURM_NTASKS.
    if step.tasks > 1 or b"SLURM_NTASKS" in environment:
        values |= {"NTASKS": step.tasks, "NPROCS": step.tasks}
    variables = {b"SLURM_" + name.encode(): b"%d" % value for name, value in values.items()}
    variables[b"SLURM_STEP_NODELIST"] = environment.get(b"SLURM_JOB_NODELIST", b"")
    gpus = step.gpus[rank * step.gpus_per_task :][: step.gpus_per_task] if step.gpus_per_task else step.gpus
    variables[b"CUDA_VISIBLE_DEVICES"] = b",".join(gpus)
    for item in os.fsencode(step.options.get("export", "")).split(b","):
        name, equals, value = item.partition(b"=")
        if name and equals:
            variables[name] = value
    return environment | _lowered_threads(environment, step.cpus_per_task) | variables


def _lowered_threads(environment: Environment, threads: int) -> Environment:
    """The thread counts that gpud has set, lowered to one task's share. Those that the user has set stay."""
    defaults = dict(entry.partition(b"=")[::2] for entry in environment.get(b"GPUD_DEFAULTS", b"").split())
    counts = {
        name: b"%d" % min(int(value), threads)
        for name, value in defaults.items()
        if environment.get(name) == value and value.isdigit()
    }
    if not counts:
        return {}
    return counts | {b"GPUD_DEFAULTS": b" ".join(name + b"=" + value for name, value in counts.items())}


def _files(step: Step, rank: int, environment: Environment) -> dict[int, str]:
    """The paths that --input, --output and --error give a task, by descriptor."""
    job = {name: os.fsdecode(value) for name, value in environment.items()}
    id = job.get(b"SLURM_JOB_ID", "")
    numbers = {"j": id, "s": str(step.id), "t": str(rank), "n": "0", "A": job.get(b"SLURM_ARRAY_JOB_ID", id)}
    numbers["a"] = job.get(b"SLURM_ARRAY_TASK_ID", slurm_values.NO_TASK)
    texts = {letter: job.get(name, "") for letter, name in _IN_FILE_NAMES.items()} | {"J": f"{id}.{step.id}"}
    patterns = {0: step.options.get("input"), 1: step.options.get("output")}
    patterns[2] = step.options.get("error") or patterns[1]
    return {
        fd: os.devnull if pattern == "none" else slurm_values.file_name(pattern, numbers, texts)
        for fd, pattern in patterns.items()
        if pattern and pattern != "all" and not pattern.isdigit()
    }


def _prepare_files(step: Step, environment: Environment) -> None:
    """Enter the step's folder, and empty its logs before any task writes to them."""
    mode = "ab" if step.options.get("open-mode", "").startswith("a") else "wb"
    try:
        if "chdir" in step.options:
            os.chdir(step.options["chdir"])
        for rank in range(step.tasks):
            for fd, path in _files(step, rank, environment).items():
                open(path, mode if fd else "rb").close()
    except OSError as error:
        raise Refusal(f"srun cannot use {error.filename}: {error.strerror}", "check the path") from None


def _open_streams(step: Step, rank: int, environment: Environment) -> dict[int, int]:
    files = _files(step, rank, environment)
    return {fd: os.open(path, os.O_WRONLY | os.O_APPEND if fd else os.O_RDONLY) for fd, path in files.items()}


def _become_task(step: Step, rank: int, environment: Environment, streams: dict[int, int]) -> NoReturn:
    for target, fd in streams.items():
        os.dup2(fd, target)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    command.become(None, step.argv, _variables(step, rank, environment), b"/bin/sh")


def _start(step: Step, rank: int, environment: Environment, labellers: list[subprocess.Popen[bytes]]) -> int:
    """Returns the task's pid. For --label, a sed for each of its outputs is added to `labellers`."""
    streams = _open_streams(step, rank, environment)
    if "label" in step.options:
        for target in (1, 2):
            unlabelled, written = os.pipe()
            sed = ["sed", "-u", f"s/^/{rank}: /"]
            labellers.append(subprocess.Popen(sed, stdin=unlabelled, stdout=streams.get(target, target)))
            os.close(unlabelled)
            streams[target] = written
    pid = os.fork()
    if pid == 0:
        _become_task(step, rank, environment, streams)
    for fd in streams.values():
        os.close(fd)
    return pid


def _supervise(step: Step, environment: Environment) -> int:
    """Start the tasks, and pass on signals. The status is the highest of theirs, as with srun."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [*_PASSED_ON, signal.SIGCHLD])
    labellers: list[subprocess.Popen[bytes]] = []
    pids = {_start(step, rank, environment, labellers) for rank in range(step.tasks)}
    kills_on_failure = step.options.get("kill-on-bad-exit", "0") != "0"
    worst = 0
    while pids:
        number = signal.sigwait([*_PASSED_ON, signal.SIGCHLD])
        for pid in list(pids):
            if number != signal.SIGCHLD:
                os.kill(pid, number)
            elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
                pids.remove(pid)
                status = os.waitstatus_to_exitcode(ended[1])
                worst = max(worst, status if status >= 0 else 128 - status)
        if worst and kills_on_failure:
            kills_on_failure = False
            for pid in pids:
                os.kill(pid, signal.SIGTERM)
    for labeller in labellers:
        labeller.wait()
    return worst
