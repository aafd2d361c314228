"""A submitted job runs as if it had been typed."""

import os
import signal

import pytest

from tests.support.harness import GPUCTL, alive, assert_refused, finish, need_program, parent_of, pid_in, until

FACTS = """
import os, resource, sys
signals = [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "CapEff"))]
limits = [resource.getrlimit(number) for number in range(16)]
score, fds = open("/proc/self/oom_score_adj").read(), sorted(os.listdir("/proc/self/fd"))
print(sys.executable, sys.argv, os.getcwd(), os.umask(0), os.nice(0), os.sched_getaffinity(0))
print(limits, score, fds, signals)
"""


def output_of(gpud, *arguments, **options):
    id = gpud.submit(*arguments, **options)
    result = gpud.ctl("wait", id)
    assert result.returncode == 0, result.stderr + gpud.ok("logs", id)
    return gpud.ok("logs", id, text=False)


@pytest.mark.usefixtures("both_ways")
def test_it_is_as_if_typed_even_after_a_restart(gpud):
    gpud.prefix = [
        "sh",
        "-c",
        'trap "" HUP USR1; ulimit -Ss 4000; echo 700 > /proc/self/oom_score_adj; exec "$@" 7<.',
        "sh",
    ]
    held = gpud.start(1).hold()
    (gpud.folder / "here").mkdir()
    (gpud.folder / "here/facts.py").write_text(FACTS)
    cpu = min(os.sched_getaffinity(0))
    setting = "cd here; umask 027; ulimit -Sn 321; ulimit -c 0; echo 800 > /proc/self/oom_score_adj"
    script = ["sh", "-c", f'{setting}; exec nice -n 3 taskset -c {cpu} "$@"', "sh"]
    command = ["python", "facts.py", "a b", "", "$x", os.fsdecode(b"\xff\n")]
    typed = gpud.run([*script, *command]).stdout
    id = int(gpud.run([*script, GPUCTL, "submit", *command]).stdout)
    gpud.kill()
    gpud.start()
    finish(held)
    gpud.ok("wait", id)
    assert gpud.ok("logs", id) == typed
    assert "(321, " in typed


def test_the_environment_is_the_submitters_byte_for_byte(gpud):
    gpud.daemon_env["DAEMONS"] = "secret"
    given = {b"GPUD_SOCKET": bytes(gpud.socket), b"PATH": b"/usr/bin:/bin", b"ODD.name": b"\xff\n=", b"EMPTY": b""}
    outer = {b"GPUD_TASK_ID": b"7", b"GPUD_PORT": b"5", b"MASTER_PORT": b"5"}
    raw = output_of(gpud.start(2), "-o", "out", "--env", "A=b=c", "--env", "EMPTY=x", "env", "-0", env=given | outer)
    found = dict(entry.split(b"=", 1) for entry in raw.split(b"\0")[:-1])
    ours = (b"GPUD_", b"CUDA_", b"MASTER_", b"PET_")
    added = {name: found.pop(name) for name in list(found) if name.startswith(ours) and name not in given}
    assert found == given | {b"A": b"b=c", b"EMPTY": b"x", b"PYTHONUNBUFFERED": b"1"}
    assert (added[b"GPUD_JOB_ID"], added[b"GPUD_ATTEMPT"], added[b"CUDA_VISIBLE_DEVICES"]) == (b"1", b"1", b"0")
    assert (b"GPUD_TASK_ID" in added, added[b"MASTER_PORT"] == b"5") == (False, False)


def test_a_very_long_command_runs_whole(gpud):
    assert output_of(gpud.start(1), "sh", "-c", "echo $#", "sh", *["x" * 100] * 5000) == b"5000\n"


def test_logs_go_where_they_are_told(gpud):
    gpud.start(1)
    assert output_of(gpud, "sh", "-c", "echo out; echo err >&2; cat") == b"out\nerr\n"
    log = gpud.folder / f"home/gpud/logs/{os.uname().nodename}-1.log"
    assert (gpud.job(1)["log"], log.stat().st_mode & 0o777) == (str(log), 0o600)

    (gpud.folder / "there").mkdir()
    for _ in range(2):
        output_of(gpud, "--chdir", "there", "-o", "new/out", "printenv", "PWD")
    assert (gpud.folder / "there/new/out").read_text() == f"{gpud.folder}/there\n" * 2


@pytest.mark.parametrize(
    ("script", "options", "state", "status"),
    [("exit 3", [], "failed", 3), ("kill -9 $$", [], "failed", 137), ("sleep 600", ["--time", "0.1s"], "timeout", 124)],
)
def test_wait_gives_the_first_failure(gpud, script, options, state, status):
    ids = [gpud.start(2).submit("true"), gpud.submit(*options, "sh", "-c", script), gpud.submit("false")]
    result = gpud.ctl("wait", *ids)
    assert (result.returncode, [gpud.job(id)["state"] for id in ids]) == (status, ["done", state, "failed"])
    assert "job 2 did not succeed" in result.stderr


def test_what_is_gone_by_the_start_is_named_in_the_reason(gpud):
    held = gpud.start(1).hold()
    (gpud.folder / "gone").mkdir()
    (gpud.folder / "prog").touch(0o755)
    os.mkfifo(gpud.folder / "fifo")
    ids = [gpud.submit(*words) for words in (["--chdir", "gone", "true"], ["./prog"], ["-o", "fifo", "true"], ["true"])]
    (gpud.folder / "gone").rmdir()
    (gpud.folder / "prog").unlink()
    finish(held)
    gpud.ok("wait", ids[3])
    until(lambda: gpud.job(ids[0])["reason"].startswith("cannot enter its folder: No such file or directory"))
    assert (gpud.job(ids[1])["exit_code"], "command not found" in gpud.ok("logs", ids[1])) == (127, True)
    assert gpud.job(ids[2])["reason"].startswith("cannot write its log")


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("tty", [[], ["--tty"]])
def test_python_under_bash_gets_the_warning_and_its_whole_grace_period(gpud, tty):
    if tty:
        need_program("tmux")
    (gpud.folder / "run.sh").write_text("echo $$ > bash; python train.py; echo never\n")
    (gpud.folder / "train.py").write_text(
        "import os, signal, time\n"
        "def save(*_):\n"
        "    print('term', flush=True)\n"
        "    while not os.path.exists('go'): time.sleep(0.02)\n"
        "    raise SystemExit('saved')\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('warned', flush=True))\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('ready', flush=True)\n"
        "time.sleep(600)\n"
    )
    id = gpud.start(1).submit(*tty, "--time", "2h", "--signal", "usr1@1h", "--grace", "5m", "bash", "run.sh")
    gpud.await_log(id, "ready")
    gpud.ok("update", id, "--time", "1h0.1s")
    gpud.await_log(id, "warned")
    assert alive(pid_in(gpud.folder / "bash"))

    # The limit is brought near, which also means a new warning.
    gpud.kill()
    gpud.start()
    assert gpud.ok("logs", id).count("warned") == 1
    until(lambda: "ok" in gpud.call("update", job=id, time=time_run(gpud, id) + 1))
    gpud.await_log(id, "term")
    until(lambda: gpud.job(id)["signal"] == signal.SIGTERM, "bash to have died")
    assert gpud.job(id)["state"] == "ending"
    (gpud.folder / "go").touch()
    assert gpud.ctl("wait", id).returncode == 124
    assert "saved" in gpud.ok("logs", id)
    assert "time limit" in gpud.ok("logs", id)


def time_run(gpud, id):
    return gpud.listing()["now"] - gpud.job(id)["started"]


def test_a_warning_reaches_a_run_too(gpud):
    script = "trap 'exit 9' USR2; while :; do sleep 0.02; done"
    assert gpud.start(1).ctl("run", "--time", "1h1s", "--signal", "USR2@1h", "sh", "-c", script).returncode == 9


@pytest.mark.usefixtures("both_ways")
def test_a_killed_keeper_loses_the_job_and_frees_its_gpu(gpud):
    id = gpud.start(1).gated(script="setsid sh -c 'echo $$ > pid; exec sleep 600' &")
    stray = pid_in(gpud.folder / "pid")
    os.kill(parent_of(gpud.job(id)["pid"]), signal.SIGKILL)
    assert (gpud.await_state(id, "lost")["reason"], alive(stray)) == ("its keeper was killed", False)


def test_retries_and_retry(gpud):
    id = gpud.start(1).submit(
        "--retries", 2, "--name", "n", "sh", "-c", "echo $GPUD_ATTEMPT $X; test -e ok", env=gpud.env | {"X": "x"}
    )
    assert gpud.ctl("wait", id).returncode == 1
    assert (gpud.ok("logs", id), gpud.job(id)["attempt"]) == ("1 x\n2 x\n3 x\n", 3)
    (gpud.folder / "ok").touch()
    again = int(gpud.ok("retry", id, cwd="/"))
    gpud.ok("wait", again)
    assert (gpud.ok("logs", again), gpud.job(again)["name"]) == ("1 x\n", "n")

    running = gpud.gated("--retries", 5)
    gpud.await_log(running, "attempt 1")
    assert_refused(gpud.ctl("retry", running), 1, "has not ended")
    gpud.ok("cancel", running)
    assert gpud.await_state(running, "cancelled")["attempt"] == 1


def test_dependencies(gpud):
    first = gpud.start(2).gated()
    after, chained = gpud.submit("--after", first, "./made-later"), gpud.submit("--after", 2, "true")
    anyway, both = gpud.submit("--after-any", "1,3", "true"), gpud.submit("--after", 4, "--after-any", 1, "true")
    assert (gpud.job(after)["reason"], gpud.job(anyway)["reason"]) == ("it waits for job 1", "it waits for job 1, 3")
    gpud.ok("run", "true")  # they are in nobody's way
    gpud.open_gate(first, 3)
    gpud.ok("wait", anyway, both)
    assert gpud.job(after)["reason"] == "it was to run after job 1, which failed"
    assert gpud.job(chained)["reason"] == "it was to run after job 2, which was cancelled"
    assert gpud.job(gpud.submit("--after", first, "true"))["state"] == "cancelled"
    assert gpud.ctl("wait", after).returncode == 125

    assert_refused(gpud.ctl("retry", chained), 1, "--after ID")
    gate = gpud.gated()
    assert gpud.job(int(gpud.ok("retry", chained, "--after", gate)))["reason"] == f"it waits for job {gate}"
    gpud.ok("wait", int(gpud.ok("retry", chained, "--alone")))
    assert "will not run" in gpud.ctl("submit", "--after", first, "true").stderr


def test_a_held_job_keeps_its_place(gpud):
    held = gpud.start(1).hold()
    first, attached = gpud.submit("sh", "-c", "echo first >> order"), gpud.queue("sh", "-c", "echo run >> order")
    last = gpud.submit("sh", "-c", "echo last >> order")
    for id in (first, attached.job):
        gpud.ok("update", id, "--hold")
    assert_refused(gpud.ctl("update", held.job, "--hold"), 1, "running")
    gpud.ok("update", held.job, "--unhold")
    warned = gpud.submit("--time", "8h", "--signal", "USR1@10m", "true")
    assert_refused(gpud.ctl("update", warned, "--time", "5m"), 2, "only 5m")
    gpud.kill()
    assert gpud.start().job(first)["state"] == "held"
    gpud.ok("update", first, "--unhold")
    finish(held)
    gpud.ok("wait", last)
    gpud.ok("update", attached.job, "--unhold")
    assert attached.wait() == 0
    assert (gpud.folder / "order").read_text().split() == ["first", "last", "run"]


def test_max_wait(gpud):
    assert output_of(gpud.start(1, poll="50ms"), "--max-wait", 0, "echo", "now") == b"now\n"
    held = gpud.hold()
    assert_refused(gpud.ctl("submit", "--max-wait", 0, "true"), 75, "now")
    assert gpud.await_state(gpud.submit("--max-wait", "0.2s", "true"), "cancelled")["reason"] == "--max-wait ran out"
    finish(held)


def test_cancel_mine(gpud):
    running = gpud.start(1).gated("--name", "exp-a")
    gpud.await_state(running, "running")
    ids = [running, *(gpud.submit("--name", name, "touch", "ran") for name in ("exp-a", "exp-ab", "other"))]

    def states():
        return [gpud.job(id)["state"] for id in ids]

    assert sorted(gpud.ok("cancel", "--mine", "--name", "exp*", "--dry-run").split()[::3]) == ["1", "2", "3"]
    gpud.ok("cancel", "--mine", "--queued", "--name", "exp-a")
    assert states() == ["running", "cancelled", "queued", "queued"]
    gpud.ok("cancel", "--mine")
    until(lambda: states() == ["cancelled"] * 4)
    assert not (gpud.folder / "ran").exists()


def test_two_jobs_bind_their_own_ports(gpud):
    bind = "import os, socket, time; s = socket.create_server(('', int(os.environ['MASTER_PORT']))); print('bound')"
    for id in [gpud.start(2).submit("python", "-uc", f"{bind}; time.sleep(600)"), gpud.submit("python", "-c", bind)]:
        gpud.await_log(id, "bound")


BAD = [
    ([], 2, "nothing"),
    (["no-such-program"], 127, "not found"),
    (["--chdir", "nowhere", "true"], 1, "folder"),
    (["--env", "A", "true"], 2, "NAME=value"),
    (["--env", "export A=1", "true"], 2, "a variable named 'export A'"),
    (["--env", "ALL,A=1", "true"], 2, "a variable named 'ALL,A'"),
    (["--env", '"A=1"', "true"], 2, "a variable named '\"A'"),
    (["--env", "A = 1", "true"], 2, "a variable named 'A '"),
    (["-o", "", "true"], 2, "path"),
    (["-o", "/dev/stderr", "true"], 2, "logs -f"),
    (["--after", "99", "true"], 1, "cannot find job 99"),
    (["--after", "x", "true"], 2, "job id"),
    (["--array", "5-1", "true"], 2, "backwards"),
    (["--array", "0-5,3", "true"], 2, "overlap"),
    (["--array", "0-9%0", "true"], 2, "at a time"),
    (["--array", "%4", "true"], 2, "range"),
    (["--array", "0..9", "true"], 2, "0-99"),
    (["--array", "0-99999999999", "true"], 2, "split it"),
    (["--file", "nothing"], 2, "cannot read"),
    (["--file", "-", "true"], 2, "both"),
    (["--signal", "USR1@10m", "true"], 2, "there is none"),
    (["--signal", "USR1@10m", "--time", "5m", "true"], 2, "only 5m"),
    (["--signal", "USR9@1m", "true"], 2, "USR1@10m"),
    (["--notify", "begin", "true"], 2, "start, end or fail"),
    (["--mail", "a@b\nBcc: c", "true"], 2, "address"),
    (["--webhook", "file:///x", "true"], 2, "https://"),
    (["--retries", "99999", "true"], 2, "--retries"),
    (["-n", "3", "true"], 1, "has 2"),
]


def test_bad_input_queues_nothing(gpud):
    gpud.start(2)
    for arguments, status, words in BAD:
        assert_refused(gpud.ctl("submit", *arguments), status, words)
    for arguments in (["cancel"], ["cancel", 1, "--mine"], ["report", "--by", "x"], ["history", "--json", "--csv"]):
        assert_refused(gpud.ctl(*arguments), 2)
    assert_refused(gpud.ctl("wait", 1), 125, "cannot find job 1")
