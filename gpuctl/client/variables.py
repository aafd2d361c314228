"""The environment variables that a job gets. docs/jobs.md lists them."""

from __future__ import annotations

import _socket
import os
import sys

from gpuctl.protocol.units import commas

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from gpuctl.protocol.replies import Grant

MAX_NUMEXPR_THREADS = 64  # numexpr prints an error if it is asked for more
_PORTS = (b"MASTER_PORT", b"PET_MASTER_PORT")
_OF_JOBS = b"JOB_ID JOB_KEY GPUS GPU_UUIDS DOCKER_GPUS ATTEMPT PORT SWEEP_ID TASK_ID SCRIPT PYTHON STAND_INS"
SCRIPT_FILES, OUTER_BASH_ENV = b"GPUD_SCRIPT_FILES", b"GPUD_OUTER_BASH_ENV"
SLURM_SETTINGS = (b"SLURM_CONF", b"SLURM_CONF_SERVER", b"SLURM_JWT", b"SLURM_CLUSTERS", b"SLURM_TIME_FORMAT")
ENGINES = (b"docker", b"docker-compose", b"podman", b"apptainer", b"singularity", b"enroot")
# A folder in here has the stand-in for one of them. runner/containers describes them.
_STAND_INS = b"/gpuctl/runner/containers/bin/"
_SHARE_DEFAULTS = b"GPUD_SHARE_DEFAULTS"
_JAX_FRACTION, _NEWER_JAX_FRACTION = b"XLA_PYTHON_CLIENT_MEM_FRACTION", b"XLA_CLIENT_MEM_FRACTION"
_THREADS = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"NUMEXPR_NUM_THREADS")


def without_job(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The environment without the variables of the job that the caller runs in, if any."""
    if SCRIPT_FILES in environment:
        environment = _without_script(environment)
    if b"GPUD_PYTHON" in environment:
        environment = without_stand_ins(environment)
    if _SHARE_DEFAULTS in environment:
        environment = _without_defaults(environment, _SHARE_DEFAULTS)
    ours = {b"GPUD_" + name for name in _OF_JOBS.split()}
    ours.update(name for name in environment if name.startswith(b"GPUD_PARAM_"))
    ours.update(name for name in _PORTS if environment.get(name) == environment.get(b"GPUD_PORT"))
    return {name: value for name, value in without_thread_counts(environment).items() if name not in ours}


def with_stand_ins(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Put a stand-in on the PATH for each container engine that is there, and for no other."""
    folders = environment[b"PATH"].split(b":") if b"PATH" in environment else []
    present = [name for name in ENGINES if any(os.access(folder + b"/" + name, os.X_OK) for folder in folders)]
    if not present:
        return environment
    installed_in = os.fsencode(os.path.abspath(__file__)).rsplit(b"/", 3)[0]
    stand_ins = b":".join(installed_in + _STAND_INS + name for name in present)
    ours = {b"GPUD_STAND_INS": stand_ins, b"GPUD_PYTHON": os.fsencode(sys.executable)}
    return environment | ours | {b"PATH": b":".join([stand_ins, *folders])}


def without_stand_ins(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    if b"PATH" not in environment:
        return environment
    folders = [folder for folder in environment[b"PATH"].split(b":") if _STAND_INS not in folder]
    return environment | {b"PATH": b":".join(folders)}


def _without_script(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Undo what runner/scripts did for the job of a `submit --script`."""
    kept = {name: environment[name] for name in environment if name in SLURM_SETTINGS or not name.startswith(b"SLURM")}
    files, outer_bash_env = kept.pop(SCRIPT_FILES) + b"/", kept.pop(OUTER_BASH_ENV, None)
    if b"PATH" in kept:
        kept[b"PATH"] = b":".join(folder for folder in kept[b"PATH"].split(b":") if not folder.startswith(files))
    if kept.get(b"BASH_ENV", b"").startswith(files):
        del kept[b"BASH_ENV"]
        if outer_bash_env is not None:
            kept[b"BASH_ENV"] = outer_bash_env
    return kept


def without_thread_counts(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The environment without what `thread_counts` added."""
    return _without_defaults(environment, b"GPUD_DEFAULTS")


def _without_defaults(environment: dict[bytes, bytes], listed_in: bytes) -> dict[bytes, bytes]:
    ours = {listed_in}
    for entry in environment.get(listed_in, b"").split():
        name, _, value = entry.partition(b"=")
        if environment.get(name) == value:  # otherwise the user has changed it since
            ours.add(name)
    return {name: value for name, value in environment.items() if name not in ours}


def thread_counts(
    threads: int | None, environment: dict[bytes, bytes], only_openmp: bool = False
) -> dict[bytes, bytes]:
    """The counts that the user has not set. GPUD_DEFAULTS lists them, so that a job started from this one can tell."""
    # Every library falls back on OMP_NUM_THREADS, so setting another beside the user's would overrule it.
    if not threads or b"OMP_NUM_THREADS" in environment:
        return {}
    names = _THREADS[:1] if only_openmp else _THREADS
    counts = {name: b"%d" % threads for name in names if name not in environment}
    if threads > MAX_NUMEXPR_THREADS:
        counts.pop(b"NUMEXPR_NUM_THREADS", None)
    return counts | {b"GPUD_DEFAULTS": b" ".join(name + b"=" + value for name, value in counts.items())}


def share_defaults(grant: Grant, environment: dict[bytes, bytes], command: Iterable[bytes] = ()) -> dict[bytes, bytes]:
    """A sharer's variables, less those that the user has set. protocol/shares.py says what they are.

    They have a list of their own, since GPUD_DEFAULTS is rewritten whenever the thread counts change.
    """
    offered = {name.encode(): value.encode() for name, value in grant.get("share_variables", {}).items()}
    if not offered:
        return {}
    # JAX refuses to start with both names of its fraction.
    if _NEWER_JAX_FRACTION in environment or any(_NEWER_JAX_FRACTION in word for word in command):
        offered.pop(_JAX_FRACTION, None)
    defaults = {name: value for name, value in offered.items() if name not in environment}
    return defaults | {_SHARE_DEFAULTS: b" ".join(name + b"=" + value for name, value in defaults.items())}


def job_variables(job: int, key: str, grant: Grant, outer: dict[bytes, bytes]) -> dict[bytes, bytes]:
    variables = {
        "CUDA_VISIBLE_DEVICES": commas(grant["visible"]),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUD_JOB_ID": str(job),
        "GPUD_JOB_KEY": key,
        "GPUD_GPUS": commas(grant["gpus"]),
        "GPUD_GPU_UUIDS": commas(grant["uuids"]),
        # Docker reads this as CSV, so a list needs the inner quotes.
        "GPUD_DOCKER_GPUS": f'"device={commas(grant["uuids"]) or "none"}"',
        "GPUD_ATTEMPT": str(grant["attempt"]),
    }
    if grant["sweep"] is not None:
        variables["GPUD_SWEEP_ID"] = str(grant["sweep"])
    if grant["task"] is not None:
        variables["GPUD_TASK_ID"] = str(grant["task"])
    result = {name.encode(): value.encode() for name, value in variables.items()}
    if grant["ports"]:
        # A port that an outer job was given is not the user's choice, and its other children have it too.
        chosen = {name: outer[name] for name in _PORTS if name in outer and outer[name] != outer.get(b"GPUD_PORT")}
        result[b"GPUD_PORT"] = b"%d" % _free_port(grant["ports"])
        # A user who has set one of the two variables gets that port in both.
        fallback = next(iter(chosen.values()), result[b"GPUD_PORT"])
        for name in _PORTS:
            result[name] = chosen.get(name, fallback)
    return result


def _free_port(ports: list[int]) -> int:
    """The first of the job's ports that is not in use. No other job has them, but some other program may."""
    for port in ports:
        try:
            probe = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
            try:
                probe.bind(("", port))
            finally:
                probe.close()
        except OSError:
            continue
        return port
    return ports[0]
