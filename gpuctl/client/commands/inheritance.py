"""The environment that a new job starts from: the caller's, without the variables of its job, launcher or login."""

from __future__ import annotations

import os

from gpuctl.client import linux
from gpuctl.client.commands import launchers
from gpuctl.client.notes import warning
from gpuctl.client.variables import SLURM_SETTINGS, thread_counts, without_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.client.job_request import JobRequest
    from gpuctl.client.notes import OnNote

    Environment = dict[bytes, bytes]

# In these lists, a name that ends in _ stands for all that begin so.
_OF_ACCELERATE = (
    b"ACCELERATE_USE_ ACCELERATE_DEEPSPEED_ ACCELERATE_DYNAMO_ ACCELERATE_GRADIENT_ ACCELERATE_FP8_ "
    b"ACCELERATE_MIXED_PRECISION ACCELERATE_CONFIG_DS_FIELDS ACCELERATE_CPU_AFFINITY ACCELERATE_DEBUG_MODE "
    b"FSDP_ MEGATRON_LM_ PARALLELISM_CONFIG_ FORK_LAUNCHED"
)
_OF_RANKS = (
    b"RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE LOCAL_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE "
    b"ROLE_RANK ROLE_NAME ROLE_WORLD_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR MASTER_PORT PET_ TORCHELASTIC_ "
    b"NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_ASYNC_ERROR_HANDLING " + _OF_ACCELERATE
)
_OF_MPI = (
    b"OMPI_COMM_ OMPI_UNIVERSE_SIZE OMPI_APP_CTX_NUM_PROCS OMPI_NUM_APP_CTX OMPI_FIRST_RANKS OMPI_ARGV OMPI_COMMAND "
    b"OMPI_FILE_LOCATION OMPI_WORLD_ OMPI_MCA_orte_ OMPI_MCA_ess OMPI_MCA_ess_ OMPI_MCA_pmix OMPI_MCA_initial_wdir "
    b"PMI_ PMIX_ PRTE_LAUNCHED HYDI_ MPI_LOCALRANKID MPI_LOCALNRANKS MV2_COMM_"
)
_OF_SLURM = b"SLURM_ SLURMD_ SRUN_DEBUG GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES PMI_ PMIX_"
_OF_LOGIN = (
    b"SSH_CLIENT SSH_CONNECTION SSH_TTY SSH_TUNNEL SSH_USER_AUTH SSH_ORIGINAL_COMMAND GPG_TTY "
    b"TMUX TMUX_PANE STY WINDOWID ZELLIJ ZELLIJ_PANE_ID ZELLIJ_SESSION_NAME "
    b"XDG_SESSION_ XDG_SEAT XDG_VTNR WAYLAND_DISPLAY SESSION_MANAGER VSCODE_IPC_HOOK_CLI JPY_PARENT_PID "
    b"NOTIFY_SOCKET INVOCATION_ID JOURNAL_STREAM LISTEN_FDS LISTEN_PID LISTEN_FDNAMES WATCHDOG_PID WATCHDOG_USEC"
)

# A variable that shows a launcher, and all that such a launcher sets. RANK alone shows none: it may be a LoRA's.
_MARKS = {
    b"TORCHELASTIC_RUN_ID": _OF_RANKS,
    b"LOCAL_RANK": _OF_RANKS,
    b"ACCELERATE_DYNAMO_MODE": _OF_ACCELERATE,
    b"OMPI_COMM_WORLD_RANK": _OF_MPI,
    b"OMPI_COMM_WORLD_SIZE": _OF_MPI,
    b"PMI_RANK": _OF_MPI,
    b"PMIX_RANK": _OF_MPI,
    b"MV2_COMM_WORLD_RANK": _OF_MPI,
    b"SLURM_JOB_ID": _OF_SLURM,
    b"SLURM_PROCID": _OF_SLURM,
}
_RANK_STARTERS = (b"orted", b"prted", b"prterun", b"orterun", b"hydra_pmi_proxy", b"slurmstepd", b"pt_elastic")
FIRST_FORWARDED_DISPLAY = 10  # sshd's X11DisplayOffset


def for_run(request: JobRequest) -> Environment:
    """The job stays at the caller's terminal, so it keeps the variables of the login."""
    return _completed(without_callers(request.environment), request, request.command)


def without_callers(environment: Environment) -> Environment:
    """Take out the variables of the job and the launcher that this process is in."""
    marks = [mark for mark in _MARKS if mark in environment]
    if marks and _is_started_by_launcher():
        marks = []  # as in `mpirun gpuctl run -- CMD`, where the command is meant to be the rank
    marks = [mark for mark in marks if not _was_typed(mark)]
    return _without_launchers(without_job(environment), [_MARKS[mark] for mark in marks])


def for_submit(request: JobRequest, environment: Environment, argv: list[bytes], on_note: OnNote) -> Environment:
    """`argv` is the command, or a sample of the commands of a --file."""
    marks = dict(_MARKS)
    if b"RANK" in environment:
        marks[b"WORLD_SIZE"] = _OF_RANKS
    found = [mark for mark in marks if mark in environment and not (request.from_shell and _was_typed(mark))]
    if found == [b"WORLD_SIZE"] and b"WORLD_SIZE" not in dict(request.env):
        text = "the job does not get RANK and WORLD_SIZE, which belong to the program that submits it"
        on_note(warning(text, "if they are meant for the job, give them with --env"))
    environment = without_login(_without_launchers(without_job(environment), [marks[mark] for mark in found]))
    # Python holds back what it prints to a file, and loses it when it is killed.
    return _completed({b"PYTHONUNBUFFERED": b"1"} | environment, request, argv)


def _completed(environment: Environment, request: JobRequest, argv: list[bytes]) -> Environment:
    """Add the variables of --env, and the thread counts for --cpus."""
    environment = environment | dict(request.env)
    if not request.cpus:
        return environment
    set_by_command = any(b"OMP_NUM_THREADS=" in word for word in argv)  # the other counts must not overrule that
    return environment | thread_counts(threads_of_each(request, argv), environment, only_openmp=set_by_command)


def threads_of_each(request: JobRequest, argv: list[bytes]) -> int:
    """A launcher's processes share the job's --cpus."""
    gpus, _ = request.gpu_range
    return max(1, (request.cpus or 0) // launchers.processes(argv, gpus))


def _without(environment: Environment, listed: bytes) -> Environment:
    names = set(listed.split())
    prefixes = tuple(name for name in names if name.endswith(b"_"))
    return {
        name: value
        for name, value in environment.items()
        if name in SLURM_SETTINGS or not (name in names or name.startswith(prefixes))
    }


def _without_launchers(environment: Environment, lists: list[bytes]) -> Environment:
    if not lists:
        return environment
    environment = _without(environment, b" ".join(lists))
    # torchrun and accelerate set this to 1 where the user has not set it.
    if (_OF_RANKS in lists or _OF_ACCELERATE in lists) and environment.get(b"OMP_NUM_THREADS") == b"1":
        del environment[b"OMP_NUM_THREADS"]
    return environment


def without_login(environment: Environment) -> Environment:
    names = [_OF_LOGIN]
    if b"SSH_AGENT_PID" not in environment:  # an agent that the user started outlives the login
        names.append(b"SSH_AUTH_SOCK")
    if b"STY" in environment:
        names.append(b"WINDOW")
    if b"VSCODE_GIT_IPC_HANDLE" in environment:
        names.append(b"VSCODE_GIT_ GIT_ASKPASS")
    if _is_forwarded(environment.get(b"DISPLAY", b"")):
        names.append(b"DISPLAY XAUTHORITY")
    return _without(environment, b" ".join(names))


def _is_forwarded(display: bytes) -> bool:
    """Whether sshd forwards this DISPLAY, as with localhost:10.0. :99 is a local server, which a job may need."""
    host, _, screen = display.rpartition(b":")
    number = screen.partition(b".")[0]
    here = (b"localhost", b"127.0.0.1", b"::1", os.fsencode(os.uname().nodename))
    return host in here and number.isdigit() and int(number[:9]) >= FIRST_FORWARDED_DISPLAY


def _was_typed(name: bytes) -> bool:
    """Whether a shell above this process set the variable itself, with only shells in between."""
    pid = os.getppid()
    while linux.shell_of(pid):
        if name not in linux.environment_of(pid):
            return True
        fields = linux.stat(pid)[1]
        pid = int(fields[4]) if fields else 0
    return False


def _is_started_by_launcher() -> bool:
    argv = linux.read(f"/proc/{os.getppid()}/cmdline").split(b"\0")
    name = linux.stat(os.getppid())[0]
    return name in _RANK_STARTERS or name.startswith((b"mpirun", b"mpiexec")) or bool(launchers.launcher(argv))
