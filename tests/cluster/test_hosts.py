"""One host at a time."""

import json
import signal
import sys

import pytest

from tests.cluster.support import check_arrival, check_cuts
from tests.support.harness import PATIENCE, assert_refused, line_from, need_program, until

pytestmark = pytest.mark.cluster


def test_a_run_is_the_callers_own_with_its_streams_and_status(pool):
    script = "echo $(id -un) $(hostname) $CUDA_VISIBLE_DEVICES $PWD; tr a-z A-Z; echo trouble >&2; exit 7"
    for user in ("alice", "bob"):
        result = pool.ctl("run", "--on", "b", "-n", "2", "sh", "-c", script, user=user, input="typed\n")
        assert (result.returncode, result.stderr) == (7, "trouble\n")
        assert result.stdout == f"{user} b 0,1 /home/{user}\nTYPED\n"
    assert [pool.job(f"b:{id}")["user"] for id in (1, 2)] == ["alice", "bob"]
    assert pool.ctl("run", "--on", "b", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert pool.ctl("run", "--on", "b", "--time", "0.2s", "sleep", "99").returncode == 124
    assert_refused(pool.ctl("run", "--on", "b", "no-such-program"), 127, "on b:", "command not found")
    assert_refused(pool.ctl("run", "--on", "b", "-n", "3", "true"), 125, "on b:", "this machine has 2")


def test_large_streams_and_a_reader_that_leaves(pool):
    copied = "head -c 30M /dev/urandom >data; gpuctl run --on a cat <data | cmp - data && echo same"
    assert pool.ok(copied, user="alice") == "same\n"
    assert pool.ok("gpuctl run --on a yes | head -n 1; echo ${PIPESTATUS[0]}", user="alice") == "y\n141\n"
    assert pool.ok("gpuctl run --on a sh -c 'for n in 1 2 3; do echo o$n; echo e$n >&2; done' 2>&1", user="alice") == (
        "o1\ne1\no2\ne2\no3\ne3\n"
    )
    assert pool.ok("gpuctl run --on a cat <&-; yes | gpuctl run --on a echo done", user="alice") == "done\n"


def test_ctrl_c_arrives_once_though_input_is_backed_up(pool):
    program = """import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [2, 15]); print("ready", flush=True)
print(signal.sigwait([2]), flush=True); signal.sigwait([15]); print(len(signal.sigpending())); exit(3)"""
    with open("/dev/zero") as endless:
        job = pool.spawn("run", "--on", "a", sys.executable, "-c", program, stdin=endless)
    assert line_from(job.stdout) == "ready"
    pool.signal(job, signal.SIGINT)
    assert line_from(job.stdout) == "2"
    pool.signal(job, signal.SIGTERM)
    assert (job.communicate(timeout=PATIENCE), job.returncode) == (("0\n", ""), 3)


def test_on_a_terminal(pool):
    with pool.terminal() as shell:
        shell.sendline("gpuctl shell --on b; echo back on $(hostname) with $?")
        shell.expect("alice@b")
        shell.sendline("echo size $(stty size) gpu $CUDA_VISIBLE_DEVICES; exit")
        shell.expect("size 24 200 gpu 0")
        shell.expect("back on laptop")
        shell.sendline("gpuctl run --on b sh -c 'echo $((6*7)); exec sleep 99'")
        shell.expect("42")
        shell.sendintr()
        pool.await_state("b:2", "failed")
        shell.expect(r"\$ ")
        shell.sendline("echo status $? $(stty -a | grep -c ' icanon')")
        shell.expect("status 130 1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_ends_with_its_gpuctl(pool, number):
    running = pool.spawn("run", "--on", "c", "sh", "-c", "echo begun; exec sleep 999")
    assert line_from(running.stdout) == "begun"
    waiting = pool.spawn("run", "--on", "c", "touch", "ran")
    said = line_from(waiting.stderr)
    assert said.startswith("gpuctl: job c:2 is waiting, next in line: needs 1 GPU, none is free; held by alice #c:1")
    for process, id in ((waiting, "c:2"), (running, "c:1")):
        pool.signal(process, number)
        assert process.wait(PATIENCE) == -number
        until(lambda id=id: pool.job(id)["ended"], "its end")
    assert pool.out("run", "--on", "c", "ls") == ""


def test_a_submitted_job_is_followed_by_its_id(pool):
    id = pool.out("submit", "--on", "a", "sh", "-c", "seq 3; until [ -e go ]; do sleep 0.05; done; echo last; exit 4")
    assert id == "a:1"
    after = pool.out("submit", "--on", "lab", "--after-any", id, "hostname")
    assert "waits for job a:1" in pool.job(after)["reason"]
    follower = pool.spawn("logs", "-f", id)
    assert [line_from(follower.stdout) for _ in range(3)] == ["1", "2", "3"]
    assert pool.out("logs", "--tail", "1", "--on", "a", "1") == "3"
    assert pool.out("exec", id, "sh", "-c", "echo $GPUD_JOB_ID $(hostname)") == "1 a"
    assert_refused(pool.ctl("logs", id, user="bob"), 1, "a:1", "belongs to alice")
    assert_refused(pool.ctl("cancel", id, user="bob"), 1, "job a:1", "belongs to alice")
    pool.ok("touch go", user="alice")
    assert follower.communicate(timeout=PATIENCE) == ("last\n", "")
    waited = pool.ctl("wait", id, after)
    assert waited.returncode == 4
    assert "job a:1 did not succeed" in waited.stderr
    assert pool.out("logs", after) == "a"
    assert pool.out("retry", after) == "a:3"
    assert "job a:1 (alice): exit status 4" in pool.out("events", "--on", "a")
    assert "a:1 " in pool.out("history", "--on", "lab")

    doomed = pool.gated("--on", "b")
    pool.out("update", doomed, "--time", "1h")
    pool.out("cancel", doomed)
    assert pool.await_state(doomed, "cancelled")["demand"]["time"] == 3600
    assert_refused(pool.ctl("submit", "--on", "b", "--after", id, "true"), 2, "for a job on a")
    assert_refused(pool.ctl("show", "b:99"), 1, "job b:99", "`gpuctl ls --on b`")
    assert_refused(pool.ctl("show", "lab:1"), 2, "a, b, c")


def test_attach_reaches_a_terminal_there(pool):
    need_program("tmux")
    id = pool.out("submit", "--on", "a", "--tty", "sh", "-c", "echo asking; read n; exit $n")
    with pool.terminal() as shell:
        shell.sendline(f"gpuctl attach {id}")
        shell.expect("asking")
        shell.sendline("5")
        assert pool.ctl("wait", id).returncode == 5


def test_what_travels(pool):
    check_arrival(pool, "a")
    assert pool.ok("MINE=1 gpuctl run --on a sh -c 'echo ${MINE-stays}'", user="alice") == "stays\n"
    assert_refused(pool.ctl("run", "--on", "a", "--chdir", "/nowhere", "true"), 125, "/nowhere", "files do not travel")
    # The laptop's home folder is not at the same path.
    moved = "mkdir -p work /tmp/h/work; cd /tmp/h/work; mount --bind /tmp/h /var/tmp; cd /var/tmp/work; "
    pool.ok("install -d -o alice /home/alice/work")
    inside = "HOME=/var/tmp exec setpriv --reuid=alice --regid=alice --init-groups gpuctl run --on a pwd"
    assert pool.ok(["unshare", "--mount", "sh", "-c", moved + inside], cwd="/tmp") == "/home/alice/work\n"


def test_a_target_sets_a_folder_and_a_preamble_and_noise_does_no_harm(pool):
    pool.write("/home/alice/.bashrc", "echo welcome; echo to the lab >&2\n", "alice")
    targets = """[mine]\nhost = "alice@b"\nfolder = "~/.ssh"
        preamble = "echo loading; test -e known_hosts && export WHAT=loaded; sleep 999 &"
        [broken]\nhost = "b"\npreamble = "module load cuda"\n[bare]\nhost = "b"\ngpuctl = "~/no where/gpuctl"\n"""
    pool.write("/home/alice/.config/gpud/targets.toml", targets, "alice")
    result = pool.ctl("run", "--on", "mine", "sh", "-c", "echo $WHAT $PWD $(hostname)")
    assert (result.stdout, result.stderr) == ("loaded /home/alice/.ssh b\n", "")
    assert_refused(pool.ctl("submit", "--on", "broken", "true"), 1, "preamble", "module: command not found")
    assert_refused(pool.ctl("ls", "--on", "bare"), 1, "cannot run gpuctl on bare", "/home/alice/no where")


def test_the_connection_is_reused_and_host_keys_are_checked(pool):
    for _ in range(3):
        pool.out("ls", "--on", "a")
    assert pool.log("a", "sshd").count("Accepted publickey") == 1
    pool.ok("echo '*' $(cat /run/lab/user_key.pub) >.ssh/known_hosts", user="alice")
    assert_refused(pool.ctl("run", "--on", "b", "true"), 125, "Host key verification failed")
    pool.ok("rm .ssh/known_hosts", user="alice")
    assert_refused(pool.ctl("run", "--on", "b", "true"), 125, "Host key verification failed")
    assert "Accepted" not in pool.log("b", "sshd")
    with pool.terminal() as shell:
        shell.sendline("gpuctl ls --on b")
        shell.expect("continue connecting")
        shell.sendline("yes")
        shell.expect("H100")


def test_a_shared_connection_that_has_died_is_given_up(pool):
    pool.write("/home/alice/.config/gpud/targets.toml", '[a]\ntimeout = "3s"\n', "alice")
    until(lambda: pool.ctl("ls", "--on", "a").returncode == 0, "a shared connection")
    pool.ok("ip address del 192.0.2.1/24 dev lan; ip address add 192.0.2.50/24 dev lan")
    assert_refused(pool.ctl("ls", "--on", "a"), 1, "no answer")
    until(lambda: pool.ctl("ls", "--on", "a").returncode == 0, "a new one")


def test_a_connection_cut_during_submit_never_gives_two_jobs(pool):
    def names():
        until(lambda: not json.loads(pool.out("ls", "--json", on="a"))["jobs"], "the jobs to end")
        return [job["name"] for job in json.loads(pool.out("history", "--json", on="a"))["jobs"]]

    check_cuts(pool, "a", names)


def test_a_wait_outlasts_the_hosts_absence(pool):
    id = pool.gated("--on", "a")
    waiter = pool.spawn("wait", id)
    assert "job a:1 is" in line_from(waiter.stderr)
    pool.signal(pool.daemons["a"], signal.SIGKILL)
    until(lambda: "cannot reach gpud" in line_from(waiter.stderr), "word of it")
    pool.open_gate()
    pool.start_gpud("a", "/run/lab/a/gpus.toml")
    assert waiter.wait(PATIENCE) == 0
