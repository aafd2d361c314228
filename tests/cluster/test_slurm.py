import json
import signal

import pytest

from tests.cluster import slurm
from tests.cluster.support import check_arrival, check_cuts
from tests.support.harness import PATIENCE, assert_refused, line_from, until

pytestmark = pytest.mark.cluster

ON = ("--on", "hpc")
FORGETFUL = "MinJobAge=2\n"


def test_run(hpc):
    script = "echo $(id -un) $(hostname) $CUDA_VISIBLE_DEVICES $GPUD_GPUS $GPUD_JOB_ID $PWD; tr a-z A-Z; exit 7"
    hpc.write("/home/alice/.profile", "echo welcome\n", "alice")
    result = hpc.ctl("run", *ON, "-n", "2", "--type", "H1", "sh", "-c", script, input="typed\n")
    assert (result.returncode, result.stdout) == (7, "alice n3 0,1 0,1 1 /home/alice\nTYPED\n")
    result = hpc.ctl("run", "--on", "slurm", "--env", "X=1", "printenv", "X", on="login")
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")
    assert hpc.ctl("run", *ON, "--slurm-arg=--partition=hidden", "sh", "-c", "exit 7").returncode == 7
    assert hpc.ok("gpuctl run --on hpc yes | head -n 1; echo ${PIPESTATUS[0]}", user="alice") == "y\n141\n"
    assert hpc.ctl("run", *ON, "no-such-program").returncode == 127
    hpc.await_state(hpc.gated(*ON, "-n", "2", "--type", "h100"), "running")
    assert hpc.ctl("run", *ON, "--type", "h100", "--max-wait", "0", "true").returncode == 75


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_ends_with_its_gpuctl(hpc, number):
    running = hpc.spawn("run", *ON, "-n", "2", "--type", "h100", "sh", "-c", "echo begun; exec sleep 999")
    assert line_from(running.stdout) == "begun"
    waiting = hpc.spawn("run", *ON, "--type", "h100", "touch", "ran")
    assert "queued and waiting" in line_from(waiting.stderr)
    for process, left in ((waiting, 1), (running, 0)):
        hpc.signal(process, number)
        assert process.wait(PATIENCE) == -number
        until(lambda left=left: len(hpc.listing("hpc")["jobs"]) == left, "its end")
    assert not hpc.path("/home/alice/ran").exists()


def test_a_shell_on_a_terminal(hpc):
    with hpc.terminal() as shell:
        shell.sendline("gpuctl shell --on hpc --type h100; echo back with $?")
        shell.expect("alice@n3")
        shell.sendline("exit 6")
        shell.expect("back with 6")


def test_submit_show_logs_and_cancel(hpc):
    demand = ("-n", "2", "--cpus", "3", "--ram", "1.5G", "--time", "90s", "--name", "mine", "--notify", "start")
    id = hpc.out("submit", *ON, *demand, "--mail", "me@lab.example", "sh", "-c", "seq 3; exec sleep 999")
    assert id == "hpc:1"
    follower = hpc.spawn("logs", "-f", id)
    assert [line_from(follower.stdout) for _ in range(3)] == ["1", "2", "3"]
    assert hpc.out("logs", "--tail", "1", id) == "3"
    seen = hpc.ok("scontrol show job 1").split()
    for setting in ("JobName=mine", "CPUs/Task=3", "MinMemoryNode=1.50G", "TimeLimit=00:02:00"):
        assert setting in seen
    assert "TresPerNode=gres:gpu:2" in seen or "TresPerNode=gres/gpu:2" in seen
    until(lambda: "me@lab.example" in hpc.run("cat /tmp/mail").stdout, "Slurm's mail")

    table = hpc.out("ls", *ON)
    assert [line.split() for line in table.splitlines()[1:3]] == [
        ["n1", "a100", "0/2", "mixed"],
        ["n2", "a100", "2/2", "idle"],
    ]
    assert table.splitlines()[-1].split()[:6] == ["hpc:1", "alice", "running", "2", "on", "n1"]
    hpc.ok("scontrol update NodeName=n2 State=DRAIN Reason=fan")
    assert [gpu["state"] for gpu in hpc.listing("hpc")["gpus"]] == ["leased"] * 2 + ["drained"] * 2 + ["free"] * 2
    assert hpc.out("ls", *ON, "--free") == "n3 0,1"
    assert "sh -c 'seq 3; exec sleep 999'" in hpc.out("show", id)

    hpc.out("update", id, "--time", "1m")
    assert hpc.job(id)["demand"]["time"] == 60
    assert_refused(hpc.ctl("cancel", id, user="bob"), 1, "denied")
    assert_refused(hpc.ctl("logs", id, user="bob"), 1, "belongs to alice")
    hpc.out("cancel", id)
    assert follower.wait(PATIENCE) == 0
    assert hpc.job(id)["state"] == "cancelled"
    assert_refused(hpc.ctl("cancel", "hpc:99"), 1, "cannot find job hpc:99")


def test_arrays_and_dependencies(hpc):
    task = "until [ -e /tmp/followed ]; do sleep 0.05; done; echo {task} $GPUD_TASK_ID; exit $(({task} == 4))"
    sweep = hpc.out("submit", *ON, "--array", "0-6:2%2", "sh", "-c", task)
    doomed = hpc.out("submit", *ON, "--after", sweep, "true")
    regardless = hpc.out("submit", *ON, "--after-any", sweep, "--file", "-", input="echo 'a  b'\necho c | tr c d\n")
    hpc.open_gate("followed")
    assert hpc.ctl("wait", sweep).returncode == 1
    assert hpc.out("logs", sweep).splitlines() == [
        x for n in (0, 2, 4, 6) for x in (f"==> {sweep}.{n} <==", f"{n} {n}")
    ]
    tasks = hpc.job(sweep)["tasks"]
    assert (tasks["total"], tasks["done"], tasks["failed"], tasks["limit"]) == (4, 3, 1, 2)
    assert hpc.job(f"{sweep}.4")["exit_code"] == 1
    hpc.await_state(doomed, "cancelled")
    hpc.out("wait", regardless)
    assert [hpc.out("logs", f"{regardless}.{task}") for task in (0, 1)] == ["a  b", "d"]
    assert_refused(hpc.ctl("submit", *ON, "--after", sweep, "true"), 1, "nothing was submitted")

    first = hpc.gated(*ON)
    second = hpc.out("submit", *ON, "--after", first, "true")
    until(lambda: "Dependency" in hpc.job(second)["reason"], "Slurm's reason")
    hpc.open_gate()
    hpc.out("wait", second)
    hpc.gated(*ON, "--array", "0-9", gate="never")
    until(lambda: "[6 running, 4 waiting]" in hpc.out("ls", *ON), "the array in ls")
    hpc.out("cancel", "--mine", *ON)
    until(lambda: not hpc.listing("hpc")["jobs"], "the array to end")


def test_a_job_on_two_nodes(hpc):
    script = "echo $(hostname) $GPUD_NODE_RANK/$GPUD_NODES $CUDA_VISIBLE_DEVICES $MASTER_ADDR:$MASTER_PORT"
    job = (*ON, "--nodes", "2", "-n", "2", "--type", "a100", "sh", "-c", script)
    assert sorted(hpc.out("run", *job).splitlines()) == ["n1 0/2 0,1 n1:20001", "n2 1/2 0,1 n1:20001"]
    hpc.out("wait", id := hpc.out("submit", *job))
    assert sorted(hpc.out("logs", id).splitlines()) == ["n1 0/2 0,1 n1:20002", "n2 1/2 0,1 n1:20002"]


def test_a_job_that_a_job_submits_has_nothing_of_its_parent(hpc):
    inner = ("gpuctl", "submit", "--on", "slurm", "--nodes", "1", "--type", "a100", "-o", "child", "env")
    hpc.out(
        "wait", hpc.out("submit", "--on", "slurm", "--nodes", "1", "--type", "h100", "--array", "7", *inner, on="login")
    )
    hpc.out("wait", "hpc:2")
    seen = dict(line.partition("=")[::2] for line in hpc.path("/home/alice/child").read_text().splitlines())
    assert (seen["MASTER_ADDR"], seen["MASTER_PORT"]) == ("n1", "20002")
    assert not seen.keys() & {"GPUD_TASK_ID", "GPUD_SWEEP_ID", "SLURM_ARRAY_TASK_ID"}
    assert_refused(hpc.run("SLURM_JOB_ID=1 gpuctl run --on slurm true", user="alice"), 125, "wait for itself")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("accounting", [False, True], ids=["receipts", "sacct"])
def test_ends_are_known_before_and_after_slurm_forgets_them(slurm_lab, accounting):
    """Slurm's shortest time limit is a minute."""
    lab = slurm_lab
    slurm.start(lab, accounting, FORGETFUL)
    attached = lab.spawn("run", *ON, "--time", "1m", "sh", "-c", "trap 'exit 0' TERM; sleep 999 & wait")
    warned = "trap 'echo warned' USR1; while :; do sleep 0.2; done"
    ids = {
        "timeout": lab.out("submit", *ON, "--time", "1m", "--signal", "USR1@30s", "sh", "-c", warned),
        "done": lab.out("submit", *ON, "echo", "kept"),
        "failed": lab.out("submit", *ON, "--array", "0-2", "sh", "-c", "exit {task}"),
        "cancelled": lab.gated(*ON),
    }
    lab.await_state(ids["cancelled"], "running")
    unborn = lab.out("submit", *ON, "--after", ids["cancelled"], "true")
    until(lambda: len(list(lab.path("/home/alice").glob(f".local/state/gpud/slurm/lab/{ids['cancelled'][4:]}/task*"))))
    lab.out("cancel", ids["cancelled"])
    assert lab.ctl("wait", ids["timeout"], patience=200).returncode == 124
    assert attached.wait(PATIENCE) == 124
    assert "warned" in lab.out("logs", ids["timeout"])
    lab.ok('while [ -n "$(squeue -h -t all)" ]; do sleep 1; done', patience=150)
    assert lab.out("logs", ids["done"]) == "kept"
    if accounting:
        lab.ok("rm -r /home/alice/.local/state/gpud/slurm")
    assert {state: lab.job(id)["state"] for state, id in ids.items()} == {state: state for state in ids}
    assert lab.job(unborn)["state"] == "cancelled"
    assert lab.ctl("wait", f"{ids['failed']}.2").returncode == 2
    lab.out("wait", lab.out("submit", *ON, "--after", ids["done"], "true"))


def test_slurms_refusals_come_in_its_words(hpc):
    for arguments, words in (
        (["-n", "9"], "Requested node configuration is not available"),
        (["--slurm-arg=--partition=none"], "nvalid partition"),
        (["--slurm-arg=--nonsense"], "unrecognized option"),
    ):
        assert_refused(hpc.ctl("submit", *ON, *arguments, "true"), 1, words)
        result = hpc.ctl("run", *ON, *arguments, "true")
        assert result.returncode == 125
        assert words in result.stderr
    assert_refused(hpc.ctl("submit", *ON, "--type", "100", "true"), 2, "a100, h100")
    assert_refused(hpc.ctl("submit", *ON, "-o", "/etc/x", "true"), 1, "may not write its log")
    assert_refused(hpc.ctl("history", *ON), 2, "sacct")
    for verb in ("suspend", "resume"):
        assert_refused(hpc.ctl(verb, "hpc:1"), 2, "it is Slurm")
    assert_refused(hpc.ctl("exec", "hpc:1", "true"), 125, "srun --overlap")


def test_what_travels(hpc):
    check_arrival(hpc, "hpc")
    for option, value in (("--name", "a\nb"), ("-o", "a\nb"), ("-o", "a\\b"), ("--env", "A.B=1")):
        assert_refused(hpc.ctl("submit", *ON, option, value, "true"), 2, option)


def test_a_target_and_a_dry_run(hpc):
    target = """[quick]\nslurm = true\nhost = "login"\npartition = "short"\nfolder = "~/.ssh"
        preamble = ["load() { export WHAT=$1; }", "load cuda", "set -eu"]\n"""
    hpc.write("/home/alice/.config/gpud/targets.toml", target, "alice")
    hpc.write("/home/alice/.profile", "export SBATCH_PARTITION=main\n", "alice")
    name = 'it\'s "a" $b \\ #c'
    job = (
        "--on",
        "quick",
        "-n",
        "0",
        "--name",
        name,
        "-o",
        "5% o'ut",
        "sh",
        "-c",
        "echo $WHAT $PWD $SLURM_JOB_PARTITION",
    )
    script = hpc.out("submit", "--dry-run", *job)
    assert "#SBATCH --partition=short\n" in script
    assert not hpc.ok("squeue -h -t all")
    hpc.ok("sbatch --wait", user="alice", input=script)
    assert hpc.ok("squeue -h -t all -o %j") == f"{name}\n"
    hpc.out("wait", id := hpc.out("submit", *job))
    assert hpc.out("logs", id).splitlines() == ["cuda /home/alice/.ssh short"] * 2
    assert {gpu["host"] for gpu in json.loads(hpc.out("ls", "--json", "--on", "quick"))["gpus"]} == {"n3"}


def test_a_connection_cut_during_submit_never_gives_two_jobs(lab):
    slurm.start(lab)
    check_cuts(lab, "hpc", lambda: lab.ok("squeue -h -t all -o %j").split())
