"""Docker in a job. GPUs 0 to 3 have the minors 2, 0, 3 and 1."""

import json

import pytest

from tests.support.harness import assert_refused, line_from, until
from tests.system.containers import support
from tests.system.containers.support import EVERY_DEVICE

pytestmark = pytest.mark.system

OUT = "-v /srv/out:/out"


def start(box, options, command, user="alice"):
    """A `gpuctl run` whose container is named for its user and has said that it is ready. It has its pid as `inner`."""
    process = box.start(f"echo $$; exec gpuctl run {options} -- {command}", user)
    process.inner = int(line_from(process.stdout))
    until(lambda: "ready" in box.run(f"docker logs {user}").stdout, "the container")
    return process


def ended(box, id):
    return until(lambda: (job := box.job(id))["ended"] and job, f"job {id} to end")


def test_only_the_jobs_devices_open(docker):
    def run(demand, options, program="opens"):
        result = docker.run(f"gpuctl run {demand} -- docker run --rm {options} box {program}", "alice")
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    assert docker.ok(f"docker run --rm {EVERY_DEVICE} box opens", "alice") == "0123\n"
    assert run("--gpu-ids 0", EVERY_DEVICE) == "2"
    assert run("--gpu-ids 2,3", f"--device-cgroup-rule 'c 195:* rwm' {EVERY_DEVICE}") == "13"
    assert run("-n 0", EVERY_DEVICE) == ""
    assert run("--gpu-ids 2,3", "--gpus all", "sh -c 'sees; opens'") == "13\n13"
    assert run("--gpu-ids 3", "", "sh -c 'sees; opens'") == "1\n1"
    assert run("--gpu-ids 2,3", "--gpus 1", "sees") == "3"
    assert run("-n 0", "--gpus all", "sees") == ""

    script = "docker container run --rm --gpus all box sh -c 'opens; echo $GPUD_TASK_ID; exit 7'"
    docker.write("/srv/job.sh", script)
    sweep = int(docker.ok("gpuctl submit --gpu-ids 1 --array 5 -o log sh /srv/job.sh", "alice"))
    assert docker.run(f"gpuctl wait {sweep}", "alice").returncode != 0
    assert (docker.ok("cat log", "alice"), docker.job(f"{sweep}.5")["exit_code"]) == ("0\n5\n", 7)

    old_recipe = """sh -c 'exec docker run --rm --gpus "$GPUD_DOCKER_GPUS" box opens'"""
    assert docker.ok(f"gpuctl run --gpu-ids 0,1 -- {old_recipe}", "alice") == "02\n"
    held = docker.hold("--gpu-ids 2")
    assert docker.ok(f"gpuctl exec {held.job} -- docker run --rm {EVERY_DEVICE} box opens", "alice") == "3\n"


def test_a_login_shell_keeps_it_in_the_job_and_lost_variables_are_warned_of(docker):
    command = "docker run --rm --gpus all box opens"
    assert docker.ok(f"gpuctl run --gpu-ids 0 -- bash -lc '{command}'", "alice") == "2\n"
    result = docker.run(f"gpuctl run --gpu-ids 0 -- sh -c 'env -i PATH=$PATH {command}'", "alice")
    assert (result.stdout, "cannot tell which job it is in" in result.stderr) == ("0123\n", True)


def test_variables_of_the_image_and_of_a_file_stay_and_those_of_an_earlier_job_do_not(docker):
    def variables(demand, arguments):
        lines = docker.ok(f"gpuctl run {demand} -- docker run {arguments} env", "alice").splitlines()
        return dict(line.split("=", 1) for line in lines)

    sharer, fraction = "--share --gpu-mem 5G --cpus 2", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    docker.write("/srv/variables", "\N{BYTE ORDER MARK}OMP_NUM_THREADS=7\r\n# a note\r\n")
    found = variables(sharer, "--name first --env-file /srv/variables box")
    assert (found["OMP_NUM_THREADS"], found[fraction]) == ("7", "0.053676")

    docker.ok("docker commit first saved && docker import --change 'ENV XLA_CLIENT_MEM_FRACTION=.3' /srv/image.tar own")
    found = variables("", "--rm saved")
    assert (found["OMP_NUM_THREADS"], found["GPUD_JOB_ID"], fraction in found) == ("7", "2", False)
    assert fraction not in variables(sharer, "--rm own")

    docker.ok("docker create --name outside saved true")
    result = docker.run("gpuctl run -- docker start --attach outside", "alice")
    assert (result.returncode, "container outside is outside this job" in result.stderr) == (0, True)


def test_through_sudo_and_with_the_cgroupfs_driver(docker):
    docker.write("/etc/sudoers.d/alice", "alice ALL=(ALL) NOPASSWD: ALL\n")
    plain = docker.run(f"gpuctl run --gpu-ids 0 -- sudo docker run --rm {EVERY_DEVICE} box opens", "alice")
    assert (plain.stdout, "outside the job" in plain.stderr) == ("0123\n", True)
    hinted = plain.stderr.partition("variables on: ")[2].strip().replace("...", f"run --rm {EVERY_DEVICE} box opens")
    result = docker.run(hinted.replace("gpuctl run", "gpuctl run --gpu-ids 0"), "alice")
    assert (result.stdout, result.stderr) == ("2\n", "")

    support.restart_docker(docker, exec_opts=["native.cgroupdriver=cgroupfs"])
    process = start(docker, "--gpu-ids 3", f"docker run -d --name alice {EVERY_DEVICE} box idles")
    assert docker.ok("docker exec alice opens") == "1\n"
    docker.ok(f"kill -9 {process.inner}")
    until(lambda: not support.running(docker) and not support.slices(docker), "the end of the container")


@pytest.mark.parametrize("detach", ["", "-d"])
def test_each_ending_reaches_the_container_once(docker, detach):
    docker.ok(f"docker run -d --name stranger {OUT} box idles", "bob")
    stranger = support.pid_of(docker, "stranger")
    endings = [
        ("gpuctl cancel {job}", "cancelled"),
        ("gpuctl wait {job}", "timeout"),
        ("kill -9 {pid}", "lost"),
    ]
    for how, state in endings:
        docker.write("/srv/out/log", "")
        limit = "--time 10s" if state == "timeout" else ""
        process = start(docker, f"--gpu-ids 0 {limit}", f"docker run --name alice {detach} {OUT} box train")
        if detach:
            assert " goes on while its containers run" in line_from(process.stderr)
        after = int(docker.ok("gpuctl submit --gpu-ids 0 -o next cat /srv/out/log", "bob"))
        docker.run(how.format(job=after - 1, pid=process.inner), "alice")
        assert ended(docker, after - 1)["state"] == state
        assert ended(docker, after)["state"] == "done"
        assert docker.ok("cat next; rm next", "bob") == "term\nsaved\n"
        status = process.wait()
        assert status != 0 or (state, detach) == ("cancelled", "")
        docker.ok("docker wait alice && docker rm alice")
    assert (support.running(docker), support.pid_of(docker, "stranger")) == (["stranger"], stranger)


def test_a_first_process_with_no_handler_does_not_sit_out_the_grace(docker):
    process = start(docker, "--grace 5m", "docker run --name alice box idles")
    docker.ok("gpuctl cancel 1", "alice")
    assert process.wait(timeout=60) == 137

    docker.ok("docker rm alice")
    process = start(docker, "--grace 5m", f"docker run --name alice {OUT} box sh -c 'train; sleep 3600'")
    docker.ok("gpuctl cancel 2", "alice")
    process.wait(timeout=60)
    assert docker.path("/srv/out/log").read_text() == "term\nsaved\n"


def test_the_job_lasts_while_its_containers_do_through_restarts(docker):
    # With these links, which the manual asks for, a --device lasts through a daemon-reload.
    docker.ok("mkdir -p /dev/char && for m in 0 1 2 3; do ln -s ../nvidia$m /dev/char/195:$m; done")
    process = start(docker, "--gpu-ids 0", f"docker run -d --name alice {OUT} {EVERY_DEVICE} box awaits")
    assert "goes on while its containers run; Ctrl-C ends them" in line_from(process.stderr)
    docker.driver.use(0, support.pid_of(docker, "alice"))
    waiter = docker.queue("--gpu-ids 0 true")
    for restart in ("restart gpud", "kill --signal KILL gpud", "restart docker", "daemon-reload", "stop 'gpud*'"):
        docker.run(f"systemctl {restart}")
        docker.ok("systemctl start gpud")
        assert docker.ok("docker exec alice opens") == "2\n"
        (gpu_process,) = docker.listing()["gpus"][0]["processes"]
        assert (gpu_process["job"], process.poll(), waiter.poll()) == (1, None, None)
    assert "its command has ended, and it goes on" in docker.ok("gpuctl show 1", "alice")
    assert "outside any job" not in docker.ok("gpuctl events")
    assert_refused(docker.run("gpuctl suspend 1", "alice"), 1, "containers")

    until(lambda: docker.job(1)["peak_gpu_memory"], "its use to be counted")
    docker.write("/srv/out/go", "")
    assert (process.wait(), waiter.wait()) == (0, 0)
    job = docker.job(1)
    assert (job["state"], job["peak_gpu_memory"], job["lingering"]) == ("done", 1 << 30, False)


def test_a_client_that_loses_dockerd_does_not_take_its_container_along(docker):
    process = start(docker, "--gpu-ids 0", f"docker run --name alice {OUT} box train")
    docker.ok("systemctl restart docker && systemctl restart gpud")
    until(lambda: docker.job(1)["lingering"], "the client to give up")
    assert support.running(docker) == ["alice"]
    docker.ok("gpuctl cancel 1", "alice")
    assert ended(docker, 1)["state"] == "cancelled"
    assert docker.path("/srv/out/log").read_text() == "term\nsaved\n"
    process.wait()


def test_ctrl_c_ends_them_and_a_hangup_does_not(docker):
    process = start(docker, "", "docker run -d --rm --name alice box idles")
    line_from(process.stderr)
    docker.ok(f"kill -INT {process.inner}")
    assert (process.wait(), docker.job(1)["state"]) == (130, "cancelled")

    process = start(docker, "", "docker run -d --name bob box idles", "bob")
    line_from(process.stderr)
    docker.ok(f"kill -HUP {process.inner}")
    assert process.wait() == 0
    docker.ok("systemctl restart gpud")
    assert (docker.job(2)["state"], support.running(docker)) == ("running", ["bob"])
    docker.ok("docker kill bob")
    assert ended(docker, 2)["state"] == "done"


def test_an_idle_container_is_reclaimed_and_a_busy_one_is_not(docker):
    docker.configure('poll = "200ms"')
    docker.driver.set(0, utilization=90)
    busy = start(docker, "--gpu-ids 0 --idle 1s", "docker run -d --name bob box idles", "bob")
    docker.driver.use(0, support.pid_of(docker, "bob"))
    idle = start(docker, "--gpu-ids 1 --idle 1s", "docker run -d --name alice box idles")
    line_from(idle.stderr)
    docker.ok("gpuctl submit --gpu-ids 0 true && gpuctl run --gpu-ids 1 true")
    assert idle.wait() != 0
    assert (docker.job(2)["cause"], support.running(docker), busy.poll()) == ("idle", ["bob"], None)


def test_containers_outside_any_job_are_unleased_use_and_are_left_alone(docker):
    docker.ok("gpuctl run --gpu-ids 0 -- docker create --name again box idles", "alice")
    until(lambda: not support.slices(docker), "the slice to go")
    docker.ok("docker start again", "alice")
    docker.ok("docker run -d --name stranger --label gpud.job=2/1 box idles", "bob")
    held = start(docker, "--gpu-ids 1", "docker run --name alice box idles")
    for gpu, name in enumerate(("again", "stranger")):
        docker.driver.use(gpu, support.pid_of(docker, name))
    assert "outside any job, is using GPU 1" in line_from(held.stderr)
    docker.ok("gpuctl cancel 2 && systemctl restart gpud")
    ended(docker, 2)
    until(lambda: len(support.slices(docker)) == 1, "the second job's slice to go")

    assert (support.running(docker), docker.states()[:2]) == (["again", "stranger"], ["busy", "stuck"])
    shown = " ".join(docker.ok("gpuctl ls", "bob").split())
    for id in docker.ok("docker ps --quiet").split():
        assert f"container {id}" in shown
    docker.ok("docker kill again")
    until(lambda: not support.slices(docker), "the slice that Docker made again to go")


def test_a_container_that_starts_just_after_its_job_is_ended(docker):
    script = "gpuctl run -- docker create --name late box idles && echo made && docker start --attach late"
    result = docker.run(script, "alice")
    assert ("made" in result.stdout, result.returncode != 0, support.running(docker)) == (True, True, [])


def test_what_would_escape(docker):
    def run(command, demand="--gpu-ids 2"):
        return docker.run(f"gpuctl run {demand} -- docker {command}", "alice")

    assert_refused(run("run --restart always box true"), 125, "--restart always")
    assert_refused(run("run --cgroup-parent mine.slice box true"), 125, "--cgroup-parent")
    assert_refused(run("run --gpus device=1 box true"), 125, "has GPU 2")
    assert_refused(run("run --gpus 2 box true"), 125, "-n 2")
    assert run("create --name old box true").returncode == 0
    assert_refused(run("start old"), 125, "made for job 5")
    assert run("run --rm box sh -c 'echo $0' --restart").stdout == "--restart\n"

    assert "-it needs a terminal" in run("run --rm -it box true").stderr
    assert "counts the job's GPUs from 0" in run("run --rm -e CUDA_VISIBLE_DEVICES=2 box true").stderr

    docker.ok("docker run -d --name mine box idles", "alice")
    result = run("exec mine true")
    assert (result.returncode, "container mine is outside this job" in result.stderr) == (0, True)

    docker.ok("gpuctl run -- sh -c 'export -p > variables'", "alice")
    assert_refused(docker.run(". ./variables; docker run box true", "alice"), 125, "it is done")
    docker.ok("systemctl stop docker docker.socket")
    assert_refused(run("run box true"), 125, "cannot reach Docker")


def test_a_remote_engine_is_warned_of(docker):
    docker.write("/etc/systemd/system/docker.service.d/far.conf", "[Service]\nProtectHostname=yes\n")
    docker.ok("systemctl daemon-reload && systemctl restart docker && hostname here")
    result = docker.run("gpuctl run -- docker run --rm box sh -c 'echo $GPUD_JOB_ID'", "alice")
    assert (result.returncode, result.stdout) == (0, "\n")
    assert "the engine is a remote one" in result.stderr


def test_a_stopped_daemon_is_waited_for(docker):
    script = f"echo begun; read go; docker run --rm {EVERY_DEVICE} box opens"
    process = docker.start(f"gpuctl run --gpu-ids 0 -- sh -c '{script}'", "alice")
    line_from(process.stdout)
    docker.ok("systemctl stop gpud")
    print(file=process.stdin, flush=True)
    assert "waiting up to 1m for gpud" in line_from(process.stderr)
    docker.ok("systemctl start gpud")
    assert process.communicate()[0] == "2\n"


@pytest.mark.parametrize("release", ["debian12"], indirect=True)
def test_nothing_leaks_over_200_jobs(docker):
    def cgroups():
        folders = docker.ok("find /sys/fs/cgroup/gpud.slice -type d").split()
        return [folder for folder in folders if not folder.endswith("/keepers")]

    before = cgroups()
    sweep = int(docker.ok("gpuctl submit --array 1-200 -o /dev/null docker run --rm --device /dev/nvidia0 box true"))
    until(lambda: docker.job(sweep)["tasks"]["done"] >= 20, "some tasks to end")
    docker.ok("systemctl kill --signal KILL gpud && systemctl start gpud")
    assert docker.start(f"gpuctl wait {sweep}").wait(timeout=500) == 0
    tasks = json.loads(docker.ok(f"gpuctl history --json {sweep}"))
    assert len({task["containers_cgroup"] for task in tasks["jobs"]} - {None}) == 200
    until(lambda: not support.slices(docker) and cgroups() == before, "the cgroups to go")
