"""What a job inherits from its caller, and what it is given."""

import os
import subprocess
import sys

import pytest

from tests.support.harness import GPUCTL, assert_refused, line_from, need, need_program

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
TORCHRUN = {
    "RANK": "1",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "2",
    "MASTER_ADDR": "localhost",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "OMP_NUM_THREADS": "1",
}
LAUNCHERS = [
    TORCHRUN | {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
    {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "CROSS_RANK": "0", "LOCAL_SIZE": "2"},
    {"ACCELERATE_DYNAMO_MODE": "default", "ACCELERATE_MIXED_PRECISION": "bf16", "OMP_NUM_THREADS": "1"},
    {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "1", "PMI_SIZE": "2"},
    {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURMD_NODENAME": "node"},
]
LOGIN = {
    "DISPLAY": "localhost:10.0",
    "XAUTHORITY": "/x",
    "SSH_AUTH_SOCK": "/agent",
    "SSH_CONNECTION": "a 1 b 22",
    "SSH_TTY": "/dev/pts/1",
    "TMUX": "/tmux,1,0",
    "XDG_SESSION_ID": "4",
}
SETTINGS = {"NCCL_DEBUG": "INFO", "SLURM_CONF": "/c", "ACCELERATE_LOG_LEVEL": "info", "OMPI_MCA_btl": "self"}


@pytest.fixture(autouse=True)
def _started(gpud):
    ours = ("PYTHONUNBUFFERED", "SSH_AGENT_PID", *THREADS, *LOGIN)
    gpud.env = {name: value for name, value in gpud.env.items() if name not in ours}
    gpud.start(2)


def parsed(text):
    return dict(entry.split("=", 1) for entry in text.split("\0")[:-1])


def log_of(gpud, id):
    assert gpud.await_state(int(id), "done")
    with open(gpud.job(int(id))["log"]) as log:
        return log.read()


def seen_by(gpud, verb, *options, **given):
    """The environment of a job that is started with these variables."""
    said = gpud.ok(verb, *options, "env", "-0", env=gpud.env | given)
    return parsed(log_of(gpud, said) if verb == "submit" else said)


def threads(environment):
    return [environment.get(name) for name in THREADS]


def test_pythons_output_is_in_the_log_at_once(gpud):
    code = "print('loss'); import time; time.sleep(600)"
    for python in ([sys.executable], ["nice", sys.executable, "-I"], [sys.executable, "-BE"]):
        id = gpud.submit(*python, "-c", code)
        gpud.await_log(id, "loss")
        gpud.ok("cancel", id)
        assert gpud.job(id)["command"] == [*python, "-c", code]
    assert seen_by(gpud, "submit", PYTHONUNBUFFERED="")["PYTHONUNBUFFERED"] == ""


@pytest.mark.parametrize("verb", ["run", "submit"])
def test_no_job_inherits_a_launchers_variables(gpud, verb):
    for launcher in LAUNCHERS:
        found = seen_by(gpud, verb, **launcher, **SETTINGS)
        assert (found.keys() & launcher.keys(), found.items() >= SETTINGS.items()) == (set(), True)
    found = seen_by(gpud, verb, "--env", "RANK=5", **TORCHRUN | {"OMP_NUM_THREADS": "3", "MASTER_PORT": "29500"})
    assert (found["RANK"], found["OMP_NUM_THREADS"], found["MASTER_PORT"]) == ("5", "3", found["GPUD_PORT"])
    assert seen_by(gpud, verb, RANK="16")["RANK"] == "16"


def test_a_rank_that_is_typed_stays_and_one_that_a_script_inherited_does_not(gpud):
    need_program("bash")
    (gpud.folder / "inner").write_text("gpuctl submit env -0; :")
    typed = gpud.run(["bash", "-c", "export RANK=1 LOCAL_RANK=1 WORLD_SIZE=2; sh inner; :"])
    assert parsed(log_of(gpud, typed.stdout))["WORLD_SIZE"] == "2"
    inherited = gpud.run(["bash", "-c", "sh inner; :"], env=gpud.env | {"RANK": "1", "WORLD_SIZE": "2"})
    assert "WORLD_SIZE" not in parsed(log_of(gpud, inherited.stdout))
    assert "give them with --env" in inherited.stderr

    (gpud.folder / "torchrun").write_text("import subprocess, sys; subprocess.run(sys.argv[1:])")
    as_rank = gpud.run([sys.executable, "torchrun", GPUCTL, "run", "printenv", "RANK"], env=gpud.env | TORCHRUN)
    assert as_rank.stdout == "1\n"


def test_a_submitted_job_leaves_its_login_behind(gpud):
    assert not seen_by(gpud, "submit", **LOGIN).keys() & LOGIN.keys()
    assert seen_by(gpud, "run", **LOGIN).items() >= LOGIN.items()
    own = {"DISPLAY": ":99", "SSH_AUTH_SOCK": "/agent", "SSH_AGENT_PID": "1", "XDG_RUNTIME_DIR": "/run/user/1"}
    assert seen_by(gpud, "submit", **own).items() >= own.items()


def test_a_rank_submits_through_the_api(gpud):
    code = "import gpuctl; print(gpuctl.submit(['env', '-0'], cpus=1, env={'NODE_RANK': '3'}).id)"
    found = parsed(log_of(gpud, gpud.run([sys.executable, "-c", code], env=gpud.env | TORCHRUN | LOGIN).stdout))
    assert found.keys() & {*TORCHRUN, *LOGIN} == {"OMP_NUM_THREADS"}
    assert (found["NODE_RANK"], found["PYTHONUNBUFFERED"], threads(found)) == ("3", "1", ["1"] * 4)


def test_thread_counts_follow_cpus(gpud):
    need(len(os.sched_getaffinity(0)) >= 2, "two processors")
    assert threads(seen_by(gpud, "submit", "--cpus", 2)) == ["2"] * 4
    assert threads(seen_by(gpud, "submit", "--cpus", 2, **TORCHRUN)) == ["2"] * 4
    assert threads(seen_by(gpud, "run")) == [None] * 4
    assert threads(seen_by(gpud, "run", "--cpus", 2, MKL_NUM_THREADS="7")) == ["2", "7", "2", "2"]
    assert threads(seen_by(gpud, "run", "--cpus", 2, OMP_NUM_THREADS="7")) == ["7", None, None, None]
    assert threads(seen_by(gpud, "run", "--cpus", 2, "env", "OMP_NUM_THREADS=7")) == ["7", None, None, None]

    for options, count in ((["--cpus", 2], "2"), ([], None)):
        inner = gpud.ok("run", "-n0", "--cpus", 1, GPUCTL, "submit", *options, "env", "-0")
        assert threads(parsed(log_of(gpud, inner))) == [count] * 4

    (gpud.folder / "torchrun").write_text("#!/bin/sh\necho $OMP_NUM_THREADS\n")
    (gpud.folder / "torchrun").chmod(0o755)
    assert gpud.ok("run", "--cpus", 2, "./torchrun", "--nproc-per-node=2", "train.py") == "1\n"
    held = gpud.hold("--cpus", 2)
    assert gpud.ok("exec", held.job, "printenv", "MKL_NUM_THREADS") == "2\n"


def test_a_script_without_a_first_line_runs_in_the_shell_that_it_was_typed_in(gpud):
    need_program("bash")
    (gpud.folder / "settings").write_text("words=(as typed)\n")
    (gpud.folder / "plain").write_text('source ./settings; echo "${words[@]}"\n')
    (gpud.folder / "plain").chmod(0o755)
    in_bash = gpud.run(["bash", "-c", "gpuctl run ./plain; gpuctl submit ./plain; :"], env=gpud.env | {"SHELL": "sh"})
    assert in_bash.stderr == ""
    ran, id = in_bash.stdout.splitlines()
    assert (ran, log_of(gpud, id)) == ("as typed", "as typed\n")
    assert gpud.ok("run", "./plain", env=gpud.env | {"SHELL": "/bin/bash"}) == "as typed\n"


SECOND_LEASES = """
import gpuctl, os, threading

def second():
    try:
        with gpuctl.lease():
            print("granted", flush=True)
    except gpuctl.Refused as error:
        print(error.hint, flush=True)

with gpuctl.lease(cpus=1):
    before = dict(os.environ)
    second()
    (thread := threading.Thread(target=second)).start()
    thread.join()
    print(os.environ == before, os.environ.get("OMP_NUM_THREADS"), os.environ["MASTER_PORT"], flush=True)
    if not (child := os.fork()):
        second()
        os._exit(0)
    os.waitpid(child, 0)
second()
"""


def test_a_second_lease_at_once_in_one_process_is_refused(gpud):
    python = gpud.popen(
        [sys.executable, "-c", SECOND_LEASES], env=gpud.env | {"MASTER_PORT": "9"}, stderr=subprocess.STDOUT
    )
    nested, threaded, kept, forked, later = (line_from(python.stdout) for _ in range(5))
    assert "a process of its own" in nested
    assert (threaded, kept, forked, later) == (nested, "True 1 9", "granted", "granted")


def test_run_takes_a_folder_and_variables(gpud):
    assert gpud.ok("run", "--chdir", "/usr", "--env", "X=a b", "sh", "-c", 'echo "$X" $(pwd -P)') == "a b /usr\n"
    assert_refused(gpud.ctl("run", "--chdir", "/nowhere", "true"), 125, "/nowhere")
