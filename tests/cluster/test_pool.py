"""Three hosts as one."""

import json
import signal

import pytest

from tests.support.harness import PATIENCE, assert_refused, line_from, until

pytestmark = pytest.mark.cluster


def fill(pool):
    """Take every GPU. Each host's job has a gate of its name."""
    ids = [pool.gated("--on", host, "-n", gpus, gate=host) for host, gpus in (("a", 2), ("b", 2), ("c", 1))]
    for id in ids:
        pool.await_state(id, "running")


def all_jobs(pool, target="lab"):
    return pool.listing(target)["jobs"] + json.loads(pool.out("history", "--json", "--on", target))["jobs"]


def test_a_job_goes_where_it_fits(pool):
    for demand, host in (("--type h100", "b"), ("--type 3090", "c"), ("--gpu-mem 50G", "b"), ("-n 2", "a")):
        result = pool.ctl("run", "--on", "lab", *demand.split(), "hostname")
        assert (result.stdout, result.stderr) == (f"{host}\n", "")
    assert_refused(pool.ctl("submit", "--on", "lab", "--type", "b200", "true"), 1, "on a:", "on b:", "on c:", "b200")
    assert [pool.gated("--on", "lab", "-n", "2").partition(":")[0] for _ in range(4)] == ["a", "b", "a", "b"]
    assert pool.out("submit", "--on", "lab", "--dry-run", "true") == "c"
    assert pool.out("ls", "--on", "lab", "--free") == "c 0"
    assert pool.out("ls", "--on", "c", "--free") == "0"
    table = pool.out("ls", "--on", "lab")
    assert max(map(len, table.splitlines())) <= 80
    assert [line.split()[0] for line in table.splitlines()[:6]] == ["HOST", "a", "a", "b", "b", "c"]
    assert "alice #b:3" in table
    pool.out("cancel", "--mine", "--on", "lab")
    until(lambda: not pool.listing("lab")["jobs"], "every job to end")
    (row,) = json.loads(pool.out("report", "--json", "--on", "lab"))["rows"]
    assert row["jobs"] >= 6
    assert row["gpu_seconds_unleased"] == 0


def test_cpus_count_too(pool):
    cpus = pool.ok("nproc").strip()
    assert [pool.gated("--on", "lab", "-n", "0", "--cpus", cpus) for _ in range(3)] == ["a:1", "b:1", "c:1"]


def test_a_waiting_run_takes_the_first_host_that_frees_up(pool):
    fill(pool)
    assert_refused(pool.ctl("run", "--on", "lab", "--max-wait", "0", "true"), 75, "cannot start now")
    job = pool.spawn("run", "--on", "lab", "hostname")
    assert "also waiting on b, c" in line_from(job.stderr)
    until(lambda: len(pool.listing("lab")["jobs"]) == 6, "it to queue everywhere")
    pool.open_gate("c")
    assert job.communicate(timeout=PATIENCE)[0] == "c\n"
    until(lambda: len(pool.listing("lab")["jobs"]) == 2, "it to leave the other queues")


def test_runs_that_are_offered_several_hosts_at_once_run_once(pool):
    fill(pool)
    jobs = [pool.spawn("run", "--on", "lab", "sh", "-c", f"echo {n} >>ran") for n in range(4)]
    until(lambda: len(pool.listing("lab")["jobs"]) == 3 + 4 * 3, "each to queue everywhere")
    pool.ok("touch /tmp/a /tmp/b /tmp/c")
    assert [job.wait(PATIENCE) for job in jobs] == [0] * 4
    until(lambda: not pool.listing("lab")["jobs"], "the queues to empty")
    assert sorted(pool.path("/home/alice/ran").read_text().split()) == list("0123")


def test_a_sweep_is_spread_over_all_three(pool):
    script = "echo task {task} on $(hostname) as $(id -un); test {task} != 9"
    id = pool.out("submit", "--on", "lab", "--array", "0-9", "sh", "-c", script)
    assert id == "a:1,b:1,c:1"
    assert pool.ctl("wait", id).returncode == 1
    said = [line for line in pool.out("logs", id).splitlines() if line.startswith("task")]
    assert said == [f"task {task} on {host} as alice" for task, host in enumerate("aaaabbbbcc")]
    assert pool.out("logs", "c:1.8") == said[8]
    assert pool.out("retry", id).startswith("c:")

    lines = pool.out("submit", "--on", "lab", "--file", "-", input="".join(f"echo {n} >>lines\n" for n in "vwxyz"))
    pool.out("wait", lines)
    assert sorted(pool.path("/home/alice/lines").read_text().split()) == list("vwxyz")

    limited = pool.gated("--on", "lab", "--array", "0-19%2")
    parts = [json.loads(line)["tasks"] for line in pool.out("show", "--json", limited).splitlines()]
    assert (sum(part["limit"] for part in parts), sum(part["total"] for part in parts)) == (2, 20)
    pool.out("cancel", limited)
    until(lambda: not pool.listing("lab")["jobs"], "the sweep to end")


def test_two_names_for_one_host_lose_no_task(pool):
    pool.out("wait", pool.out("submit", "--on", "a,alice@a,b", "--array", "0-5", "sh", "-c", "echo {task} >>ran"))
    assert sorted(pool.path("/home/alice/ran").read_text().split()) == list("012345")


def test_a_sweep_is_changed_as_one_though_a_part_has_ended(pool):
    id = pool.out("submit", "--on", "lab", "--array", "0-9", "sh", "-c", "[ {task} -lt 4 ] && exit 1; exec sleep 999")
    assert pool.ctl("wait", "a:1").returncode == 1
    assert_refused(pool.ctl("retry", id), 1, "b:1 has not ended")
    pool.out("update", "--hold", id)
    assert [job["state"] for job in pool.listing("lab")["jobs"] if job["tasks"]] == ["held", "held"]
    pool.await_state(pool.gated("--on", "a", "-n", "2"), "running")
    assert_refused(pool.ctl("submit", "--on", "lab", "--max-wait", "0", "--array", "0-5", "true"), 75, "no host")


def test_all_or_nothing(pool):
    whole = ("--on", "lab", "--all-or-nothing", "--array")
    assert_refused(pool.ctl("submit", *whole, "0-5", "true"), 75, "6 tasks", "room for 5")
    assert not all_jobs(pool)
    assert pool.gated(*whole, "0-4") == "a:1,b:1,c:1"
    until(lambda: [gpu["state"] for gpu in pool.listing("lab")["gpus"]] == ["leased"] * 5, "all five to run")


def test_a_batch_that_one_host_refuses_at_the_last_moment_starts_nowhere(pool):
    pool.ok("mount -t tmpfs -o ro tmpfs $(mkdir -p /run/lab/c/state/launches; echo $_)")
    result = pool.ctl("submit", "--on", "lab", "--all-or-nothing", "--array", "0-4", "touch", "ran")
    assert_refused(result, 1, "on c:", "nothing was started")
    assert {(job["state"], job["started"]) for job in all_jobs(pool)} == {("cancelled", None)}
    assert pool.out("run", "--on", "a", "-n", "2", "--max-wait", "0", "ls") == ""


@pytest.mark.parametrize("fault", ["refuses", "unplugged", "sshd hangs", "gpud hangs", "unplugged while connected"])
def test_a_host_that_is_down_or_hangs_is_unknown_and_left_out(pool, fault):
    """Only b has a short deadline. Were any other deadline spent on it, the test's own would pass first."""
    pool.write("/home/alice/.config/gpud/targets.toml", '[b]\ntimeout = "3s"\n', "alice")
    if fault == "unplugged while connected":
        until(lambda: pool.ctl("ls", "--on", "b").returncode == 0, "a shared connection")
    if fault.startswith("unplugged"):
        pool.ok("ip link set dev b down")
    else:
        victim = pool.daemons["b"] if fault == "gpud hangs" else pool.sshd["b"]
        pool.signal(victim, signal.SIGKILL if fault == "refuses" else signal.SIGSTOP)
    listing = json.loads(pool.out("ls", "--json", "--on", "lab", patience=25))
    assert [target["known"] for target in listing["targets"]] == [True, False, True]
    assert [gpu["target"] for gpu in listing["gpus"]] == ["a", "a", "c"]
    assert ["b", "?", "?", "?", "?", "unknown"] in [
        line.split()[:6] for line in pool.out("ls", "--on", "lab").split("\n")
    ]
    result = pool.ctl("submit", "--on", "lab", "--array", "0-5", "true", patience=25)
    assert result.stdout == "a:1,c:1\n"
    assert result.stderr.count("\n") == result.stderr.count("cannot reach b") == 1
    assert_refused(pool.ctl("run", "--on", "b", "true", patience=25), 125, "cannot reach b")


def test_a_grid_is_spread_and_its_failures_are_retried_by_cause(pool):
    script = '[ -n "$MENDED" ] || [ {n} != 4 ] || { echo KeyError: 4; exit 1; }; echo {n} {word} >>ran'
    grid = ["--param", "n=0-4", "--param", "word=a  b", "sh", "-c", script]
    parts = pool.out("submit", "--on", "lab", *grid)
    assert len(parts.split(",")) == 3
    assert pool.ctl("wait", parts).returncode == 1
    assert "gpuctl retry c:1 --cause KeyError" in pool.out("show", parts)
    assert pool.out("retry", parts, "--cause", "keyerror", "--env", "MENDED=1", "--wait") == "c:3"
    assert sorted(pool.path("/home/alice/ran").read_text().splitlines()) == [f"{n} a  b" for n in range(5)]
    assert "n=4 word='a  b'" in pool.out("history", "c:last")
