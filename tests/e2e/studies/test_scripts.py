"""submit --script, with a real daemon. tests/cluster/test_scripts.py compares it with Slurm."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.harness import GPUCTL, assert_refused, need, parent_of, pid_in, until


@pytest.fixture
def write(gpud):
    gpud.start(4, cpus=8)

    def write(text, name="job.sh"):
        (gpud.folder / name).write_text(text)
        return name

    return write


def output(gpud, id, status=0):
    waited, logs = gpud.ctl("wait", id), gpud.ok("logs", id)
    assert waited.returncode == status, logs
    return logs


def test_the_copy_runs_with_variables_that_follow_the_demand_and_are_not_handed_on(gpud, write):
    script = write(f"""#!/bin/bash -eu
#SBATCH --gres=gpu:1 -c2 --mem=100 --hold -o out
echo "$0" >copy
echo $SLURM_NTASKS $SLURM_GPUS_ON_NODE $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $OMP_NUM_THREADS "$@"
printenv SLURM_NTASKS SLURM_PROCID || srun printenv SLURM_NTASKS || echo no cluster
{GPUCTL} submit -n 0 --wait -o inner env &>/dev/null
""")
    id = gpud.submit("--script", script, "-n", "two words")
    (gpud.folder / script).unlink()
    gpud.ok("update", id, "-n", "2", "--cpus", "3", "--unhold")
    assert output(gpud, id) == "1 2 3 100 3 -n two words\nno cluster\n"
    assert output(gpud, gpud.ok("retry", id, "--ram", "200M").strip()) == "1 2 3 200 3 -n two words\nno cluster\n"

    inner = (gpud.folder / "inner").read_text()
    variables = dict(line.partition("=")[::2] for line in inner.splitlines())
    for_containers = variables.get("GPUD_STAND_INS")  # on a machine that has Docker
    assert variables["PATH"] == ":".join(filter(None, [for_containers, gpud.env["PATH"]]))
    assert not [line for line in inner.splitlines() if line.startswith(("SLURM", "BASH_ENV", "GPUD_SCRIPT", "OMP_"))]
    copy = Path((gpud.folder / "copy").read_text().strip())
    assert copy.name == script
    until(lambda: not copy.parent.exists(), "the copy to be removed")


def test_a_grid_fills_in_the_arguments_of_a_script_for_any_interpreter(gpud, write):
    script = write(f"""#!{sys.executable} -I
#GPUD --param word=a,b -o {{word}}.log
#SBATCH --export=KEPT,SET=1
import os, sys
print(sys.argv[1:], *map(os.environ.get, ["SLURM_ARRAY_TASK_COUNT", "KEPT", "SET", "DROPPED"]))
""")
    result = gpud.ctl("submit", "--wait", "--script", script, "-{word}", env=gpud.env | {"KEPT": "k", "DROPPED": "d"})
    assert (result.returncode, result.stderr.splitlines()[0]) == (0, "gpuctl: job.sh asks for no GPU, and gets none")
    assert (gpud.folder / "b.log").read_text() == "['-b'] 2 k 1 None\n"

    piped = gpud.ctl("submit", "-n", "1", "--script", "-", input="[[ -n $BASH ]] && echo bash\n")
    assert (piped.stderr, output(gpud, piped.stdout.strip())) == ("", "bash\n")
    missing = gpud.ctl("submit", "-n", "1", "--script", write("#!/usr/bin/env nosuch\ntrue\n"))
    assert_refused(missing, 127, "'nosuch'")


def test_steps_take_turns_on_the_jobs_gpus(gpud, write):
    script = write("""#!/bin/sh
#SBATCH -n4 -G2 -o out
module load cuda || exit
for step in 1 2 3; do
    srun -n1 --gres=gpu:1 sh -c 'mkdir gpu$CUDA_VISIBLE_DEVICES && until grep -q waits out; do sleep 0.02; done &&
        rmdir gpu$CUDA_VISIBLE_DEVICES && echo ran' &
done
wait
srun -n2 --gpus-per-task=1 -o rank%t printenv SLURM_PROCID SLURM_NTASKS CUDA_VISIBLE_DEVICES OMP_NUM_THREADS
""")
    said = output(gpud, gpud.submit("--script", script)).splitlines()
    assert said[0] == "gpuctl: ignoring `module load cuda`: this machine has no modules"
    assert said[2:] == ["ran"] * 3
    assert (gpud.folder / "rank1").read_text().split() == ["1", "2", "1", "1"]


def test_a_job_fails_if_slurm_was_needed_even_though_its_script_goes_on(gpud, write):
    script = write("#SBATCH -G1\nsrun -N2 echo ran\nPATH=/nowhere\nscontrol requeue $SLURM_JOB_ID\necho the end\n")
    said = output(gpud, gpud.submit("--script", script), status=125)
    assert "cannot run `srun -N2 echo ran`: the job has one node" in said
    assert "cannot run `scontrol requeue 1`" in said
    assert said.endswith("the end\n")


def test_each_task_hears_a_cancel_once(gpud, write):
    task = "trap 'echo saved >>saved; exit' TERM; touch ready$SLURM_PROCID; while :; do sleep 0.02 & wait; done"
    write(task, "task.sh")
    id = gpud.submit("--script", write("#SBATCH -n2\nsrun sh task.sh\necho too far >>saved\n"))
    until(lambda: len(list(gpud.folder.glob("ready?"))) == 2)
    gpud.ok("cancel", id)
    gpud.await_state(id, "cancelled")
    assert (gpud.folder / "saved").read_text() == "saved\nsaved\n"


def test_the_copy_of_a_killed_keeper_goes_when_the_next_script_starts(gpud, write):
    script = write('dirname "$0" >copy$1; echo $$ >pid$1; exec sleep 600\n')
    ids = [gpud.submit("--script", script, number) for number in "12"]
    keeper, _ = (parent_of(pid_in(gpud.folder / f"pid{number}")) for number in "12")
    abandoned, in_use = (Path((gpud.folder / f"copy{number}").read_text().strip()) for number in "12")
    os.kill(keeper, signal.SIGKILL)
    gpud.await_state(ids[0], "lost")
    for folder in (in_use, abandoned):
        os.utime(folder, (0, 0))
    gpud.ok("submit", "--wait", "--script", write("true\n"))
    assert (abandoned.exists(), in_use.exists()) == (False, True)
    gpud.ok("cancel", ids[1])
    until(lambda: not in_use.exists(), "the copy to be removed")


def test_bash_finds_srun_where_a_library_that_looks_for_a_cluster_does_not(gpud):
    """submitit chooses Slurm if srun is on the PATH."""
    if real := shutil.which("srun"):
        need(gpud.run(["unshare", "--mount", "true"]).returncode == 0, "root, to hide the real srun")
        gpud.prefix = ["unshare", "--mount", "sh", "-c", f'mount --bind /dev/null {real} && exec "$@"', "sh"]
    # To bash, a file on the PATH that cannot be executed is an error, and not the lack of a command.
    (gpud.folder / "look.py").write_text("import shutil; print(shutil.which('srun'))")
    looks = f"{sys.executable} look.py"
    (gpud.folder / "job.sh").write_text(f"#!/bin/bash\nPATH=${{PATH%%:*}}\n{looks}\nsrun {looks}\n")
    (gpud.folder / "exec.sh").write_text(f"#!/bin/bash\nexec srun {looks}\n")
    gpud.start(1)
    assert output(gpud, gpud.submit("--script", "job.sh")) == "None\nNone\n"
    assert output(gpud, gpud.submit("--script", "exec.sh")) == "None\n"


def test_a_snapshot_freezes_what_a_script_runs(gpud, write):
    (gpud.folder / "code").mkdir()
    write("import helper\n", "code/train.py")
    write("print('as submitted')\n", "code/helper.py")
    write("echo as submitted\n", "code/step.sh")
    write(f"#!/bin/bash\n#SBATCH -H -G1\nsrun {sys.executable} train.py\nsrun -n 1 sh step.sh\n", "code/job.sh")
    places = {"cwd": gpud.folder / "code", "env": gpud.env | {"XDG_CACHE_HOME": str(gpud.folder / "cache")}}
    id = gpud.submit("--snapshot", "--script", "job.sh", **places)
    for name in ("train.py", "helper.py", "step.sh", "job.sh"):
        write("half saved (\n", f"code/{name}")
    gpud.ok("update", id, "--unhold")
    assert output(gpud, id) == "as submitted\n" * 2


def test_directives_in_a_plain_command_get_a_warning(gpud, write):
    script = write("#!/bin/sh\n" + "# a long header\n" * 40 + "#SBATCH --time=5\ntrue\n")
    shutil.copymode(GPUCTL, gpud.folder / script)
    for arguments in (["submit", "bash", script], ["run", f"./{script}"]):
        result = gpud.ctl(*arguments)
        assert result.returncode == 0
        assert "job.sh has #SBATCH lines, which are only comments without --script" in result.stderr


def test_what_would_go_unnoticed_gets_a_warning(gpud, write):
    script = write('#!/bin/sh\n#SBATCH -a 0-1 -o same.out\necho "$@"; exit 1\n')
    first = gpud.ctl("submit", "--wait", "--script", script, "--snapshot")
    assert "--snapshot goes to job.sh, and not to gpuctl" in first.stderr
    assert "same.out, and empties it as it starts" in first.stderr
    write("#!/bin/sh\ntrue\n")
    assert "job.sh has been edited, but the retry runs it as it was" in gpud.ctl("retry", 1, "--env", "A=b").stderr
