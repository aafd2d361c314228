"""Processes that gpud did not start: guests of a job, adopted ones, and trespassers."""

import signal

import pytest

from tests.support.harness import alive, assert_refused, finish, line_from, need_cgroups, pid_in, until


def sleeper(gpud):
    return gpud.popen(["sleep", "600"])


@pytest.mark.usefixtures("both_ways")
def test_exec_has_the_jobs_gpus_and_its_own_status(gpud):
    held = gpud.start(3).hold("--gpu-ids", "1,2")
    result = gpud.ctl("exec", held.job, "sh", "-c", "echo $GPUD_JOB_ID $CUDA_VISIBLE_DEVICES; exit 7")
    assert (result.stdout, result.returncode) == (f"{held.job} 1,2\n", 7)
    assert gpud.job(held.job)["state"] == "running"
    finish(held)
    assert_refused(gpud.ctl("exec", held.job, "true"), 125, "it is done")


@pytest.mark.usefixtures("both_ways")
def test_what_exec_started_ends_with_the_job(gpud):
    held = gpud.start(1).hold()
    guest = gpud.spawn("exec", held.job, "sh", "-c", "setsid sh -c 'echo $$ > pid; exec sleep 600' & exec sleep 600")
    stray = pid_in(gpud.folder / "pid")
    gpud.kill()
    gpud.start()
    finish(held)
    gpud.await_state(held.job, "done")
    assert (guest.wait(), alive(stray)) == (-signal.SIGTERM, False)


def test_an_adopted_process_holds_its_gpu_and_is_never_signalled(gpud, make_driver):
    driver, process = make_driver(2), sleeper(gpud)
    gpud.start(driver=driver, grace="0")
    assert_refused(gpud.ctl("adopt", process.pid), 1, f"gpuctl request --pid {process.pid}")
    driver.use(1, process.pid)
    assert gpud.ok("adopt", process.pid) == gpud.ok("adopt", process.pid) == "1\n"
    assert gpud.states() == ["free", "leased"]
    assert gpud.job(1)["command"] == ["sleep", "600"]
    gpud.ok("cancel", 1)
    gpud.kill()
    assert gpud.start().job(1)["state"] == "ending"
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == -signal.SIGUSR1
    gpud.await_gpus("free", "free")


def test_a_trespasser_cannot_adopt_anothers_gpu(gpud, make_driver):
    driver, process = make_driver(1), sleeper(gpud)
    gpud.start(driver=driver).hold()
    driver.use(0, process.pid)
    assert_refused(gpud.ctl("adopt", process.pid), 1, "GPU 0 is leased to")


@pytest.mark.usefixtures("both_ways")
def test_both_jobs_hear_when_one_strays_onto_the_others_gpu(gpud, make_driver):
    driver = make_driver(2)
    victim, culprit = gpud.start(driver=driver, poll="50ms", enforce="watch").hold(), gpud.hold()
    pid = gpud.job(culprit.job)["pid"]
    driver.use(0, pid)
    news = f"pid {pid}, of job {culprit.job}, is using GPU 0, which is leased to"
    for heard in (line_from(victim.stderr), line_from(culprit.stderr), gpud.ok("events"), gpud.log.read_text()):
        assert heard.count(news) == 1
    assert f"pid {pid}, 1G, job {culprit.job}" in gpud.ok("ls")
    finish(victim)
    finish(culprit)


def test_a_container_that_outlives_its_job_is_named_and_left_alone(gpud, make_driver):
    need_cgroups()
    driver, process = make_driver(1), sleeper(gpud)
    held = gpud.start(driver=driver, poll="50ms").hold()
    container = gpud.cgroups.path / f"docker-{'c0ffee12' * 8}.scope"
    container.mkdir(parents=True)
    (container / "cgroup.procs").write_text(str(process.pid))
    driver.use(0, process.pid)
    assert f"pid {process.pid} in container c0ffee12c0ff, outside any job" in line_from(held.stderr)
    assert "container c0ffee12c0ff" in gpud.ok("ls")

    waiter = gpud.queue("true")
    finish(held)
    until(lambda: "container c0ffee12c0ff, still there after job 1" in (gpud.listing()["gpus"][0]["reason"] or ""))
    assert (gpud.states(), waiter.poll(), process.poll()) == (["stuck"], None, None)
    process.kill()
    assert waiter.wait() == 0


@pytest.mark.parametrize(
    ("program", "hint"),
    [
        ("su", "put it first"),
        ("docker", "write only"),
        ("tmux", "start tmux first"),
        ("screen", "start screen"),
    ],
)
def test_a_program_whose_work_leaves_the_job_gets_a_warning_and_runs(gpud, program, hint):
    (gpud.folder / program).write_text("echo ran")
    (gpud.folder / program).chmod(0o755)
    result = gpud.start(1).ctl("run", f"./{program}")
    assert (result.stdout, result.returncode) == ("ran\n", 0)
    assert "warning" in result.stderr
    assert hint in result.stderr
