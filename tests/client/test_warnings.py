"""What `run` and `submit` say of a command's words. They say it before they need the daemon."""

import shlex

import pytest

from gpuctl.cli.dispatch import dispatch
from gpuctl.client import options
from gpuctl.client.commands import escapes, inheritance
from gpuctl.protocol.wire import Refusal
from gpuctl.runner import front


@pytest.fixture
def said(folder, monkeypatch, capfd):
    """What `gpuctl submit` says of these arguments before it finds that there is no daemon or program."""
    monkeypatch.setenv("GPUD_SOCKET", str(folder / "none"))
    monkeypatch.setattr("gpuctl.client.connection.REBIND_SECONDS", 0)
    monkeypatch.chdir(folder)

    def submit(arguments):
        with pytest.raises(Refusal) as caught:
            dispatch(*options.parse(["submit", *shlex.split(arguments)]))
        assert caught.value.code in ("away", "not-found")
        return capfd.readouterr().err

    return submit


WARNED = {
    "sudo -i python x.py": "sudo -i leaves the job's fence",
    "sudo -Eiu bob python x.py": "sudo -i leaves",
    "nice -n 5 timeout -s INT 1h env A=1 sudo -u bob --login x": "sudo -i leaves",
    "sudo -u bob su carol": " leaves the job's fence",
    "nohup su - bob": "su leaves",
    "runuser -l bob -c x": "runuser -l leaves",
    "machinectl shell bob@ /bin/x": "machinectl shell leaves",
    "ssh -p 22 -t me@localhost x": "ssh leaves",
    "sh -c 'cd x && echo y | at now'": "at runs its command later",
    "sh -c 'A=1 /usr/bin/docker run x'": "docker is named by its path, so its container is outside the job",
    "sudo -n podman run x": "sudo gives podman another PATH",
    "accelerate launch --multi_gpu x.py": "accelerate launch --main_process_port $GPUD_PORT",
    "-n 2 uv run --with y accelerate launch x.py": "--main_process_port $GPUD_PORT",
    "python -m accelerate.commands.launch --num-processes=2 x.py": "--main_process_port",
    "bash -lc 'conda activate x; deepspeed x.py'": "deepspeed --master_port $GPUD_PORT",
    "--array 0-2 -o out-%a.log true": "%a in --output is not replaced, so every task writes to the same file",
    "-o slurm-%j.out true": "%j in --output is not replaced",
    "--array 0-2 -o {task_id}.log true": "{task_id} in --output",
    "--array 0-2 -o '$GPUD_TASK_ID.log' true": "$GPUD_TASK_ID in --output",
    "-o {task}.log true": "{task} in --output",
    "--array 0-2 echo --seed={task_id}": "{task_id} in the command is not replaced",
    "--array 0-2 echo {task} {task:03d}": "{task:03d} in the command",
    "--array 0-2 echo {}": "{} in the command",
    "--array 0-2 echo --seed %a": "%a in the command",
    "--array 0-2 sh -c 'echo $SLURM_ARRAY_TASK_ID'": "set only on Slurm",
    "--array 0-2 --env SEED={task} true": "{task} in --env SEED",
    "echo {task}": "the job is not a sweep",
    "echo --port '$GPUD_PORT'": "no shell reads the command",
    "sh -c 'python3 -I x.py'": "ignores PYTHONUNBUFFERED",
    "echo \u2013lr 1": "a long dash",
    "--env A=1,MY_B=2 true": "sets only A, to '1,MY_B=2'",
    "--env 'A=1 B=2' true": "sets only A, to '1 B=2'",
    "--env CUDA_VISIBLE_DEVICES=0,1 true": "--gpu-ids",
    "-e A=1 true": "set a variable with --env",
}
QUIET = [
    "ssh -l localhost elsewhere.invalid x",
    "machinectl list",
    "--env A= --env B=C=1 --env 'XLA_FLAGS=--a=1 --b=2' --env TAGS=a=1,b=2 -e lr=1.err true",
    "echo su at docker",
    "sh -c 'A=1 docker run x'",
    "sh -c 'echo \"a; su b\" # ; at now'",
    "sh -c 'exec docker run --rm --gpus \"$GPUD_DOCKER_GPUS\" IMAGE'",
    "accelerate launch x.py",
    "-n 2 accelerate config",
    "-n 2 sh -c 'exec accelerate launch --multi_gpu --main-process-port $GPUD_PORT x.py'",
    "deepspeed --master_port=20001 x.py",
    "-n 2 torchrun --nproc-per-node 2 x.py",
    "--array 0-2 -o runs/{task}.log sh -c 'date +%a; echo {task} ${id} {a,b}; find -exec x {} +'",
    "-o 100%.log python3 -c 'print({})'",
    "env - A=1 python3 -I x.py",
    "python3 -m pdb",
    "bash --version",
    "bash -o pipefail x.sh",
]


@pytest.mark.parametrize(("arguments", "words"), WARNED.items())
def test_it_is_warned_of_with_a_hint(said, arguments, words):
    warning, hint = said(arguments).splitlines()
    assert (warning.startswith("gpuctl: warning: "), hint.startswith("hint: ")) == (True, True)
    assert words in warning + hint


@pytest.mark.parametrize("arguments", QUIET)
def test_it_is_not_warned_of(said, arguments):
    assert said(arguments) == ""


def test_the_lines_of_a_file_are_warned_of_once(said, folder):
    (folder / "jobs").write_text("deepspeed x.py --seed {task_id}\n" * 3)
    text = said("--file jobs")
    assert (text.count("29500"), text.count("{task_id}")) == (1, 1)


def test_runs_shortcut_misses_no_warning_and_no_launcher():
    for arguments, words in WARNED.items():
        _, _, command = options.parse(["submit", *shlex.split(arguments)])
        if any(sign in words for sign in ("leaves", "_port", "runs its command", "container", "long dash")):
            assert front._may_need_warning([word.encode() for word in command]), arguments
    assert not front._may_need_warning([b"python", b"train.py", b"--lr", b"1"])
    assert all(mark.startswith(front.LAUNCHER_PREFIXES) for mark in inheritance._MARKS)


def test_run_warns_too(gpud):
    (gpud.folder / "sudo").write_text("#!/bin/sh\necho ran\n")
    (gpud.folder / "sudo").chmod(0o755)
    result = gpud.start(1).ctl("run", "--", "./sudo", "-i", "true")
    assert (result.stdout, "warning: sudo -i leaves the job's fence" in result.stderr) == ("ran\n", True)
    result = gpud.ctl("run", "--env", "CUDA_VISIBLE_DEVICES=7", "printenv", "CUDA_VISIBLE_DEVICES")
    assert (result.stdout, "has no effect" in result.stderr) == ("0\n", True)


def test_plain_sudo_leaves_the_job_only_where_pam_gives_it_a_session(folder):
    services = {
        "debian": "@include noninteractive\n# session optional pam_systemd.so\n",
        "noninteractive": "session required pam_unix.so\n@include debian\n",
        "redhat": "auth include noninteractive\nsession include system-auth\n",
        "system-auth": "-session optional pam_systemd.so\n",
    }
    for name, text in services.items():
        (folder / name).write_text(text)
    opened = [escapes.opens_session(name, (bytes(folder),)) for name in (b"debian", b"redhat", b"missing")]
    assert opened == [False, True, False]
