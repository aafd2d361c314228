"""Finding what failed, and running it again with changes."""

import json
import shlex
import subprocess

import pytest

from tests.support.harness import assert_refused, need_program, until

FAIL_UNLESS_MENDED = """
[ -e mended ] && exit
case {task} in
1|2) echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1;;
3) echo "ValueError: bad $WORD" >&2; exit 1;;
esac"""
OOM_ONCE = "{ mkdir tried 2>/dev/null || exit 0; echo CUDA out of memory; exit 1; }"


def shown(gpud, id):
    return json.loads(gpud.ok("show", id, "--json"))


def groups(gpud, id):
    return {group["cause"]: group["jobs"] for group in shown(gpud, id)["failures"]["groups"]}


def test_retries_are_remembered_through_a_restart_and_add_up(gpud):
    sweep = gpud.start(2).submit("--array", "0-4", "--env", "WORD=one", "sh", "-c", FAIL_UNLESS_MENDED)
    summary = gpud.submit("--after", "last", "true")
    plot = gpud.submit("--after", summary, "true")
    assert gpud.ctl("wait", plot).returncode == 125
    assert groups(gpud, sweep) == {"cuda-oom": ["1.1", "1.2"], "ValueError: bad one": ["1.3"]}
    assert gpud.ok("logs", sweep, "--failed").count("==> ") == 3
    assert [job["task"] for job in json.loads(gpud.ok("history", sweep, "--failed", "--json"))["jobs"]] == [1, 2, 3]
    assert_refused(gpud.ctl("retry", sweep, "--cause", "ram"), 1, "'cuda-oom', 'ValueError'")

    again = gpud.ctl("retry", sweep, "--cause", "valueerror", "--env", "WORD=two", "--with-dependants", "--wait")
    assert f"job {summary} is not queued again yet: job {sweep} has " in again.stderr
    second = int(again.stdout)
    gpud.stop()  # the history has them from here on
    gpud.start()
    assert (shown(gpud, sweep)["retried_as"], shown(gpud, second)["retry_of"]) == ([second], sweep)
    assert groups(gpud, sweep)["ValueError: bad two"] == [f"{second}.3"]
    assert f"gpuctl retry {second} --cause ValueError --with-dependants\n" in gpud.ok("show", sweep)
    assert "WORD=two\n" in gpud.ok("show", second, "--env")

    (gpud.folder / "mended").touch()
    gpud.ok("retry", f"{sweep}.1", "--wait")
    last = gpud.ctl("retry", sweep, "--with-dependants", "--wait", "--json")
    assert f"not the changes of job {second}, which ran it last" in last.stderr
    rest, new_summary, new_plot = map(json.loads, last.stdout.splitlines())
    assert rest["tasks"]["spans"] == [[2, 3, 1]]
    assert (new_summary["retry_of"], new_plot["retry_of"]) == (summary, plot)
    assert rest["ended"] <= new_summary["started"] < new_summary["ended"] <= new_plot["started"]
    assert "3 tasks did not succeed: 3 mended by a retry" in gpud.ok("show", sweep)
    assert_refused(gpud.ctl("retry", sweep, "--with-dependants"), 1, "nothing of it is left")
    assert "has been retried with success already" in gpud.ctl("retry", sweep).stderr


@pytest.mark.parametrize(("had", "twice"), [("1000M", "2000M"), ("1536M", "3G")])
def test_the_remedy_for_a_share_is_twice_its_size(gpud, had, twice):
    id = gpud.start(1).submit("--share", "--gpu-mem", had, "sh", "-c", OOM_ONCE)
    gpud.await_state(id, "failed")
    assert f"--gpu-mem {twice}" in gpud.ok("show", id)


def test_a_dependant_of_a_sweep_that_is_mended_as_it_runs_is_not_forgotten(gpud):
    sweep = gpud.start(2).gated(
        "--array", "0-1", "--share", "--gpu-mem", "1G", script=f"[ {{task}} = 0 ] && {OOM_ONCE}"
    )
    plot = gpud.submit("--after", sweep, "true")
    until(lambda: gpud.job(sweep)["tasks"]["failed"])
    early = gpud.ctl("retry", sweep, "--cause", "oom", "--with-dependants", "--wait")
    assert f"job {plot} waits for job {sweep}, and will be cancelled" in early.stderr
    gpud.open_gate(shown(gpud, f"{sweep}.1")["id"])
    gpud.await_state(plot, "cancelled")
    assert f"`gpuctl retry {sweep} --with-dependants` queues it again" in " ".join(gpud.ok("show", sweep).split())

    both = [gpud.spawn("retry", sweep, "--with-dependants", "--wait") for _ in range(2)]
    assert sorted(each.wait() for each in both) == [0, 1]
    (again,) = shown(gpud, plot)["retried_as"]
    assert gpud.job(again)["state"] == "done"
    assert "another retry" in gpud.call("retry", key="late", job=plot, after=[], once=True)["error"]["message"]


def test_max_failures_holds_a_sweep_until_it_is_let_go(gpud):
    sweep = gpud.start(1).submit("--array", "0-99", "--max-failures", "2", "false")
    assert "2 tasks failed, and --max-failures is 2" in gpud.await_state(sweep, "held")["reason"]
    timed_out = gpud.ctl("wait", sweep, "--timeout", "0")
    assert_refused(timed_out, 75, "is held", "--unhold")

    # What has failed may be retried meanwhile.
    assert_refused(gpud.ctl("retry", sweep), 1, "--cause")
    assert json.loads(gpud.ctl("retry", sweep, "--cause", "exit", "--wait", "--json").stdout)["tasks"]["failed"] == 2
    gpud.kill()
    gpud.start().ok("update", sweep, "--unhold")
    until(lambda: "4 tasks failed" in (gpud.job(sweep)["reason"] or ""))
    assert gpud.job(sweep)["tasks"]["waiting"] == 96


def test_a_waiting_job_is_changed_in_its_place(gpud):
    first = gpud.start(2).gated("-n", "2")
    changed = gpud.submit("--cpus", "1", "sh", "-c", "echo $GPUD_GPUS $OMP_NUM_THREADS")
    later = gpud.submit("-n", "2", "true")
    gpud.await_state(first, "running")
    assert_refused(gpud.ctl("update", changed, "-n", "3"), 1, "cannot grant 3 GPUs")
    assert_refused(gpud.ctl("update", first, "-n", "1"), 1, "it is running")
    assert_refused(gpud.ctl("update", changed, "--array", "%2"), 2, "only a sweep")
    job = json.loads(gpud.ok("update", changed, "-n", "2", "--cpus", "2", "--name", "new", "--json"))
    assert (job["demand"]["gpus"], job["name"], job["place"]) == (2, "new", 1)
    gpud.kill()
    gpud.start().open_gate(first)
    gpud.ok("wait", changed, later)
    assert gpud.ok("logs", changed) == "0,1 2\n"


def test_a_job_records_its_commit_and_says_when_that_changed(gpud):
    def git(*words):
        return subprocess.check_output(
            ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *words], cwd=code, text=True
        )

    def run_after(change):
        id = gpud.submit("--hold", "true", cwd=code)
        change()
        gpud.ok("update", id, "--unhold")
        return gpud.await_state(id, "done")

    need_program("git")
    (code := gpud.folder / "code").mkdir()
    (code / "train.py").write_text("1")
    for line in ("init -q", "add .", "commit -qm one"):
        git(*shlex.split(line))
    commit = git("rev-parse", "HEAD").strip()
    gpud.start(1)
    job = run_after((code / "output").touch)
    assert (job["commit"], job["dirty"], job["code_changed"]) == (commit, False, None)
    assert "edited" in run_after(lambda: (code / "train.py").write_text("22"))["code_changed"]
    job = run_after(lambda: (code / "train.py").write_text("333"))
    assert (job["dirty"], job["code_changed"]) == (True, "tracked files were edited while it waited")
    job = run_after(lambda: git("commit", "-qam", "two"))
    newer = git("rev-parse", "HEAD").strip()
    assert f"moved to {newer[:10]}" in gpud.ok("show", job["id"])
    assert json.loads(gpud.ok("retry", job["id"], "--json"))["commit"] == newer

    (gpud.folder / "git").write_text("#!/bin/sh\nexec sleep 1000\n")
    (gpud.folder / "git").chmod(0o755)
    hanging = gpud.env | {"PATH": f"{gpud.folder}:{gpud.env['PATH']}"}
    assert gpud.await_state(gpud.submit("true", cwd=code, env=hanging), "done")["commit"] is None


def test_history_says_when_it_is_cut_and_filters(gpud):
    gpud.start(4).ok("submit", "--wait", "--array", "0-50", "--name", "many", "true")
    gpud.ctl("submit", "--wait", "--name", "bad one", "false")
    cut = gpud.ctl("history", "--tasks")
    assert (len(cut.stdout.splitlines()), "the last 50" in cut.stderr) == (51, True)
    assert len(gpud.ok("history", 1).splitlines()) == 52
    for picked in (["--failed"], ["--name", "bad*"], ["--mine", "--failed", "--tasks"]):
        assert [line.endswith("bad one") for line in gpud.ok("history", *picked).splitlines()] == [False, True]
